"""Reading tables of measurements, replaying them and calibrating."""

import csv
import io
import json
from dataclasses import replace
from itertools import combinations, permutations, product
from statistics import median

import pytest
from support import DATA, ROOT, command

import ascendsim as sim
from ascendsim.configs.loader import with_figures
from ascendsim.ops.ir.form import COMPILED
from ascendsim.ops.ir.options import Options
from ascendsim.simulator.measured.calibration import folds_of
from ascendsim.simulator.measured.reading import own_workload, read_measurements
from ascendsim.simulator.measured.replay import predict, replay
from ascendsim.simulator.measured.scores import scores
from ascendsim.simulator.measured.workload import Workload

PROFILE = DATA / "kernel_details.csv"


def replayed(rows):
    return replay("", rows, {}, sim.device("a2"), None, lambda done, total: None).rows


@pytest.fixture(scope="module")
def silicon():
    rows = read_measurements(ROOT / "data" / "kernels.csv")
    return list(zip(rows, replayed([replace(row, measured_us=None) for row in rows]), strict=True))


def test_accuracy_does_not_regress(silicon):
    """With the shipped figures. docs/accuracy.md has the cross-validated errors, which are higher."""
    assert len(silicon) == 598
    assert all(ours.predicted_us for _, ours in silicon)
    for by, most in (("all", 0.085), ("family", 0.11), ("device", 0.14)):
        found = scores(
            (getattr(ours, by, "all"), ours.predicted_us, row.measured_us) for row, ours in silicon
        )
        assert all(score.median <= most for score in found.values() if score.rows >= 20), found
        assert by != "all" or found["all"].p90 <= 0.45


def test_hand_tiled_adds_come_in_their_measured_order(silicon):
    tiled = [pair for pair in silicon if pair[0].source == "asc-devkit"]
    pairs = [(a, b) for a, b in combinations(tiled, 2) if a[0].device == b[0].device]
    apart = [(a, b) for a, b in pairs if abs(a[0].measured_us / b[0].measured_us - 1) > 0.05]
    assert len(apart) > 20
    for (first, ours), (second, theirs) in apart:
        assert (ours.predicted_us < theirs.predicted_us) == (first.measured_us < second.measured_us)


def test_most_pairs_of_a_sweep_come_in_their_measured_order():
    path = ROOT / "data" / "tile_sweeps.csv"
    with path.open() as file:
        sweeps = [row["sweep"] for row in csv.DictReader(file)]
    rows = [
        x for x in zip(sweeps, replayed(read_measurements(path)), strict=True) if x[1].predicted_us
    ]
    right = [
        slow.predicted_us > fast.predicted_us
        for (one, slow), (other, fast) in permutations(rows, 2)
        if one == other and slow.measured_us > 1.1 * fast.measured_us
    ]
    assert len(right) == 29
    assert sum(right) >= 0.8 * len(right)


def test_pyptos_kernels_are_replayed_under_its_runtime():
    rows = replayed(read_measurements(ROOT / "data" / "pypto_kernels.csv"))
    score = scores(("all", row.predicted_us, row.measured_us) for row in rows)["all"]
    assert (score.rows, score.median < 0.12, score.p90 < 0.35) == (17, True, True)


def test_the_launch_is_no_one_sources_offset():
    total = Workload(
        "sum", (sim.spec(12288, "fp32"),), (("dim", 0),),
        Options(cores=48, cache="in-loop", force=True, form=COMPILED),
    )  # fmt: skip
    # As a GPT's training step measured it, compiled for its shape and with its code in L2.
    assert predict(total, sim.device("a2"), True).time_us < 2 * 3.68
    how = {"device": "950dt", "cache": "in-model"}
    int8, bf16 = (
        [sim.spec(x, dtype) for x in ((32, 7168), (7168, 4096))] for dtype in ("int8", "bf16")
    )
    scaled = sim.simulate("matmul", *int8, scale=sim.spec(4096, "fp32"), out_dtype="fp16", **how)
    assert scaled.time_us < 0.75 * sim.simulate("matmul", *bf16, **how).time_us


def test_calibration_recovers_a_boards_runtime(tmp_path):
    figures = {"startup_us": 20, "task_setup_us": 4}
    board = with_figures(sim.device("910B3"), {"runtime": figures}, "a test")
    for name, tiles in (("one.csv", (2, 16)), ("two.csv", (8, 64))):
        lines = ["op,inputs,dtypes,attrs,tile,median_us"]
        for rows, tile in product((8, 32, 128, 512, 2048, 4096, 8192, 16384), tiles):
            cells = {"op": "exp", "inputs": f"{rows}x256", "dtypes": "fp32"}
            cells |= {"attrs": '{"runtime":"pypto"}', "tile": f"{tile}x256"}
            lines.append(
                ",".join([*cells.values(), str(predict(own_workload(cells), board, True).time_us)])
            )
        (tmp_path / name).write_text("\n".join(lines))
    command("calibrate", "one.csv", "two.csv", "-d", "910B3", "--out", "board.toml", cwd=tmp_path)
    fitted = sim.device(tmp_path / "board.toml")
    assert {key: getattr(fitted.runtime, key) for key in figures} == pytest.approx(figures, rel=0.1)
    result = sim.simulate("exp", sim.spec((999, 256), "fp32"), device=fitted, runtime="pypto")
    assert "32 pypto kernels" in result._run.trust.basis


def test_instruction_costs_agree_with_the_measured_tiles():
    errors = []
    with (ROOT / "data" / "tile_instructions.csv").open() as file:
        for row in csv.DictReader(file):
            if row["origin"] == "silicon-inferred":
                tile = tuple(map(int, row["tile"].split("x")))
                x = sim.spec(tile, row["dtype"])
                busy_us = (
                    sim.simulate("add", x, x, tile=tile, force=True)._run.pipes["VECTOR"].busy_us
                )
                errors.append(abs(busy_us * 1850 / float(row["cycles"]) - 1))
    assert len(errors) == 403
    assert median(errors) < 0.03
    assert max(errors) < 0.25


def test_twins_and_tile_variants_share_a_fold(silicon):
    folds = dict(
        zip(
            (row.id for row, _ in silicon),
            folds_of([row.workload for row, _ in silicon]),
            strict=True,
        )
    )
    assert len({folds[row.id] for row, _ in silicon if row.source == "asc-devkit"}) == 1
    assert folds["k08f8b49a"] == folds["ka4c47c03"]  # abs in bf16 and in fp16.
    assert set(folds.values()) == set(range(5))


def test_a_profile_is_read_as_the_calls_it_records():
    rows = replayed(read_measurements(PROFILE))
    assert [row.call for row in rows[:6]] == [
        "rms_norm(2048x2048:bf16, gamma=1x2048:bf16)",
        "matmul(2048x2048:bf16, 5120x2048:bf16, out_dtype=bf16, b_trans=True)",
        "matmul(8x2048:int8, 2048x4096:int8:NZ, scale=4096:fp32, token_scale=8:fp32, out_dtype=bf16)",
        "mul(2048x512:fp32, 1)",
        "cast(4x3:int64, out_dtype=int32)",
        "sum(64x8x1024:fp32, dim=1)",
    ]
    for row, reason in zip(
        rows[6:],
        ("cannot be told", "do not multiply", "FlashAttention", "states its size"),
        strict=True,
    ):
        assert row.predicted_us is None
        assert reason in row.skipped


def test_the_command_states_coverage_and_compares_devices():
    report = json.loads(command("replay", PROFILE, "--device", "910B3,950dt", "--json").stdout)
    assert report["covered_share"] == pytest.approx(268 / 500)
    assert report["totals_us"]["950dt"] < report["totals_us"]["910B3"]
    assert {"id", "predicted_us", "measured_us", "skipped"} <= report["rows"][0].keys()


def saved_again(change_cell=str, delimiter=",", above="", ending="\r\n"):
    output = io.StringIO()
    header, *rows = csv.reader(PROFILE.read_text().splitlines())
    rows = [
        [
            change_cell(cell) if name == "Duration(us)" else cell
            for name, cell in zip(header, row, strict=True)
        ]
        for row in rows
    ]
    for row in (header, *rows):
        csv.writer(output, delimiter=delimiter, lineterminator="").writerow(row)
        output.write(ending)
    return above + output.getvalue()


def total_row():
    cells = {"Name": "Total", "Duration(us)": "500"}
    header = next(csv.reader(PROFILE.read_text().splitlines()))
    return ",".join(cells.get(name, "") for name in header)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + saved_again(),
        saved_again(lambda cell: cell.replace(".", ","), ";"),
        saved_again(delimiter="\t", ending="\r"),
        saved_again(above="Profile of step 1,,,\n\n", ending="\n,,,\n\n"),
        saved_again()
        .replace("Duration(us)", " TASK DURATION (us)")
        .replace("Block Dim", "block_num"),
        saved_again() + total_row(),
    ],
    ids=["bom", "decimal comma", "tabs", "title and empty rows", "other titles", "total"],
)
def test_a_file_as_spreadsheets_save_it(text, tmp_path):
    (tmp_path / "saved.csv").write_bytes(text.encode())
    assert read_measurements(tmp_path / "saved.csv") == read_measurements(PROFILE)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (saved_again(lambda cell: "1,234", ";").encode(), "decimals or thousands"),
        (saved_again(lambda cell: "fast").encode(), "line 2: 'fast' is not a time"),
        (saved_again(lambda cell: "-3").encode(), "is not a time"),
        (saved_again().replace("Duration(us)", "Duration(ms)").encode(), "times in us"),
        (saved_again().encode("utf-16"), "UTF-8"),
        (b"op,inputs,dtypes,median_us\nexp,64,fp32,1,5\n", "more cells than columns"),
        (b"op,inputs,dtypes,median_us\n", "no rows"),
    ],
)
def test_a_doubtful_file_is_refused_with_the_cause(content, said, tmp_path):
    (tmp_path / "saved.csv").write_bytes(content)
    with pytest.raises(sim.InputError, match=said):
        read_measurements(tmp_path / "saved.csv")


@pytest.mark.parametrize("sizes", ["16,256", "16.256", "16.000", "16 256", "4,096x64"])
@pytest.mark.parametrize("column", ["inputs", "tile"])
def test_a_thousands_mark_is_never_read_as_an_axis(column, sizes):
    cells = {"op": "exp", "inputs": "[64,512]", "dtypes": "fp32", "tile": "(16,256)"}
    assert own_workload(cells).tile == (16, 256)
    with pytest.raises(sim.InputError, match="no grouping"):
        own_workload(cells | {column: sizes})


def test_calibration_recovers_a_slower_board(tmp_path):
    built_in = sim.device("910B3")
    slower = built_in.bandwidth.hbm_efficiency * 0.7
    board = with_figures(
        built_in, {"bandwidth.hbm_efficiency": slower, "launch.base_us": 2.5}, "a test"
    )
    lines = ["op,inputs,dtypes,median_us"]
    for op in ("exp", "abs", "sqrt"):
        for rows in (1, 16, 700, 3000, 9000):
            cells = {"op": op, "inputs": f"{rows}x2048", "dtypes": "fp32"}
            lines.append(
                f"{op},{cells['inputs']},fp32,{predict(own_workload(cells), board, True).time_us}"
            )
    (tmp_path / "mine.csv").write_text("\n".join(lines))
    done = command(
        "calibrate", "mine.csv", "--device", "910B3", "--out", "board.toml", "--json", cwd=tmp_path
    )
    report, fitted = json.loads(done.stdout), sim.device(tmp_path / "board.toml")
    assert report["after"]["median"] < 0.03 < 0.2 < report["before"]["median"]
    assert fitted.bandwidth.hbm_efficiency == pytest.approx(slower, rel=0.05)
    assert fitted.cube == built_in.cube
    assert (
        "15 elementwise kernels"
        in sim.simulate("exp", sim.spec(64, "fp32"), device=fitted)._run.trust.basis
    )


def test_a_platform_ini_is_a_device(tmp_path):
    text = (DATA / "platform.ini").read_text()
    (tmp_path / "saved.INI").write_text(
        "\ufeff" + text.upper().replace("=", " = ").replace("\n", "\r\n  ")
    )
    for device in (sim.device(DATA / "platform.ini"), sim.device(tmp_path / "saved.INI")):
        assert (device.product, device.cube_cores, device.clock_mhz) == ("950PR", 30, 1700)
        assert (device.memory.ub_usable_bytes, device.memory.ub_bytes) == (253952, 262144)
    (tmp_path / "old.ini").write_text(text.replace("cube_core_cnt=30\n", ""))
    with pytest.raises(sim.InputError, match="cube_core_cnt"):
        sim.device(tmp_path / "old.ini")


HEADER, ROW = "op,inputs,dtypes,median_us,source\n", "exp,64x64,fp16,1.5,lab\n"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (HEADER + 'exp,64x64,fp16,1.5,"lab 3\n' + ROW * 50, "line 2: a quote is not closed"),
        (HEADER + ROW + ('exp,64x64,fp16,1.5,"lab 3\n' + ROW) * 2, "line 3: a quote is not closed"),
        (HEADER + 'exp,64x64,fp16,1.5,"lab 3\n' + ROW * 9000, "line 2: a quote is not closed"),
        (HEADER + ROW + ROW.replace(",", ";"), "line 3: the whole row is in one cell"),
        (HEADER + ",,,ms,\n" + ROW, "line 2: it gives the times in ms"),
        (HEADER + "-,elements,-,[NS],-\n" + ROW, "times in NS"),
        ("All times in milliseconds\n" + HEADER + ROW, "line 1: it gives the times in milliseconds"),
        (HEADER.replace("source", "Unit") + ROW.replace("lab", "ms"), "times in ms"),
        ("op;inputs;dtypes;median_us\n" + "".join(f"exp;64;fp16;{t}\n" for t in ("1.234", "980", "12.500")), "the point in '1.234'"),
        *((HEADER.replace("source", title) + ROW, f"'{title}' would not be read. Rename it to {meant}")
          for title, meant in (("attr", "attrs"), ("Attributes", "attrs"), ("tiles", "tile"), ("Tile shape", "tile"), ("core", "cores"), ("num_cores", "cores"), ("chip", "device"))),
        (HEADER.replace("source", "Runtime") + ROW, "'Runtime' would not be read. Give it in the column attrs"),
        (HEADER.replace("source", "dim") + "sum,64x64,fp32,1.5,0\n", "'dim' would not be read"),
        (HEADER.replace("source", "median_us") + ROW, "two columns named 'median_us'"),
        (HEADER.replace("_us", "_ms") + ROW, "'median_ms' would not be read"),
        (HEADER.replace("median_us", "Time (ms)") + ROW, "Rename it to median_us"),
        ("Name,Type,Accelerator Core,Duration(us),Block Dim\naclnnAdd,N/A,N/A,2.5,0\n", "Level 0. Profile again with record_shapes"),
        ("Name,Start Time(us),Duration(us)\naclnnAdd,1.0,2.5\n", "Level 0"),
        (HEADER + "\n" * 1_000_100, "over 1,000,000 rows"),
    ],
    ids=lambda text: text[-24:],
)  # fmt: skip
def test_what_would_be_misread_is_refused(text, said, tmp_path):
    (tmp_path / "saved.csv").write_text(text)
    with pytest.raises(sim.InputError, match=said):
        read_measurements(tmp_path / "saved.csv")


@pytest.mark.parametrize(
    "text",
    [
        HEADER + ",,,us,\n" + ROW * 2,
        "Run of 12 ms, on Monday, twice, by hand\n" + HEADER + ROW + "Then after lunch\n" + ROW,
        HEADER + ROW.replace("lab", '"lab,\nnext door"') + ROW,
        HEADER.replace("source", "notes,p90_us,samples") + ROW * 2,
        (HEADER + ROW * 2).replace(",", ";"),
    ],
)  # fmt: skip
def test_what_is_clear_is_read(text, tmp_path):
    (tmp_path / "saved.csv").write_text(text)
    assert [row.measured_us for row in read_measurements(tmp_path / "saved.csv")] == [1.5, 1.5]


def test_a_cell_is_not_half_read():
    cells = {"op": "exp", "inputs": "64", "dtypes": "fp32"}
    with pytest.raises(sim.InputError, match="cores is one number"):
        own_workload(cells | {"cores": "2x24"})
    skipped = predict(own_workload(cells | {"attrs": '{"exact": true}'}), sim.device("a2"), True)
    assert "unknown keyword 'exact'. The call is exp(" in skipped.skipped


def test_ddr_rate_scales_a_borrowed_bandwidth(tmp_path):
    text = (DATA / "platform.ini").read_text().replace("950PR_9589", "950DT_9578")
    rates = "[AICoreMemoryRates]\nddr_rate=54\n[VectorCoreMemoryRates]\nddr_rate=27\n"
    (tmp_path / "chip.ini").write_text(text + rates)
    device = sim.device(tmp_path / "chip.ini")
    assert device.bandwidth.hbm_peak_gb_s == 4000 * 54 / 80
    assert {device.provenance[f"bandwidth.{x}_peak_gb_s"].grade for x in ("hbm", "l2")} == {
        "derived"
    }


def test_a_row_that_only_a_later_device_cannot_run_is_explained(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("op,inputs,dtypes,median_us\nmatmul,64x64;64x64,fp8e4m3;fp8e4m3,7\n")
    report = json.loads(command("replay", path, "--device", "950pr,a2", "--json").stdout)
    assert report["whole"][1]["total_us"] == 7
    assert any(x.startswith("On a2, 1 more") and "fp8e4m3" in x for x in report["notes"])
