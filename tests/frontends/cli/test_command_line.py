"""The command, as a hurried user types it."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import command, random_array

import ascendsim as sim
from ascendsim.cli import operands
from ascendsim.cli.main import main
from ascendsim.configs.files import replacing
from ascendsim.simulator.measured.formats import shape_cell


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """Runs a command line in this process, in an empty folder. Gives status, output and errors."""
    monkeypatch.chdir(tmp_path)

    def call(*words):
        monkeypatch.setattr(
            sys, "argv", ["ascendsim", *(words[0].split() if len(words) == 1 else words)]
        )
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or 0, *capsys.readouterr()

    return call


@pytest.mark.parametrize("dtype", ["int16", "bf16"])
def test_files_give_values(tmp_path, dtype):
    a, b = random_array(0, (100, 300), dtype), random_array(1, (100, 300), dtype)
    np.save(tmp_path / "a.npy", a)
    np.save(tmp_path / "b.npy", np.asfortranarray(b))
    for clash in ("ops", "configs"):  # A kernel writer's own packages must not shadow ours.
        (tmp_path / clash).mkdir()
        (tmp_path / clash / "__init__.py").write_text("raise SystemExit(9)")
    op, expected = ("bitwise_xor", a ^ b) if dtype == "int16" else ("add", a + b)
    done = command(
        "run",
        op,
        "a.npy",
        "b.npy",
        "--tile",
        "64,128",
        "--save",
        "y.npy",
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": "."},
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert " us, bound by " in done.stdout.splitlines()[0]
    assert len(done.stdout.splitlines()) <= 30
    assert np.load(tmp_path / "y.npy").tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    "words",
    [
        ("ADD", "4096X512:float16", "-2.5", "--tile", "[64, 128]"),
        ("add", "4096,512:DT_FP16", "other=-25e-1", "--tile=64x128", "-d", "Ascend910b1"),
        ("--tile", "(64,128)", "pypto.add", "(4096, 512):half:ND", "-2.50"),
    ],
)
def test_spellings(run, words):
    status, output, _ = run("run", *words, "--json")
    expected = sim.simulate("add", sim.spec((4096, 512), "fp16"), -2.5, tile=(64, 128))
    assert (status, json.loads(output)) == (0, expected.to_dict())


@pytest.mark.parametrize(
    "text",
    ["128,128/64,256/256,256", "[128, 128], [64, 256], [256, 256]", "128,128,64,256,256,256"],
)
def test_cube_tile_spellings(text):
    assert operands.cube_tile_argument(text) == ((128, 128), (64, 256), (256, 256))


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("run bitwise_xro 8:int16 1", "Did you mean 'bitwise_xor'"),
        ("run exp 8:fp32 -d 950pt", "Did you mean '950"),
        ("run exp 8:flaot16", "Did you mean 'float16'"),
        ("run exp 8:float64", "no float64"),
        ("run sum 8:fp32 dims=0", "Did you mean 'dim'"),
        ("run exp 8x8", "SHAPE:DTYPE"),
        ("run exp -4x8:fp32", "negative"),
        ("run exp 99999999999999999999:fp32", "limit"),
        ("run add 8:fp32", "needs other"),
        ("run exp 8:fp32 8:fp32", "operands"),
        ("run exp 8:fp32 --tiles 8", "unknown option"),
        ("run exp 8:fp32 --tile 8.5", "Write it as 64,128"),
        ("run exp 8:fp32 --cores 49", "48 vector cores"),
        ("run exp 8:fp32 --buffers 3", "1 (single) or 2"),
        ("run matmul 8x8:fp16 8x8:fp16 --tile 8,8", "--cube-tile"),
        ("run exp 8:fp32 --save y.npy", "needs values"),
        ("run exp 8:fp32 --report no/such/r.json", "folder does not exist"),
        ("run exp 8:fp32 --report r.pdf", ".html"),
        ("run exp missing.npy", "No such file"),
        ("run exp cut.npy", "not a whole .npy"),
        ("run exp pickled.npy", "not a whole .npy"),
        ("run exp x.npy --save x.npy", "also an input"),
        ("compare exp 8:fp32 --sweep Q=1,2", "size or device figure"),
        ("kernel missing.py", "cannot read the script"),
        ("show x.npy", "UTF-8"),
    ],
)
def test_unusable_input_gets_one_message(run, line, said):
    np.save("x.npy", np.ones(100, np.float32))
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-8])
    np.save("pickled.npy", np.array([{}], object))
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, output, errors = run(line)
    assert (status, output, len(errors.splitlines())) == (2, "", 1)
    assert said in errors
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("check exp 64x64:fp32 --tile 8,64", 0), ("check exp 64x64:fp32", 1),
        ("run exp 0x8:fp32", 1), ("run exp 9999999x9999999:fp32 --force", 1), ("run add 8:int8 300 --force", 1),
        ("tune bitwise_xor 8:int32 1", 1), ("compare bitwise_xor 8:int32 1", 0), ("compare bitwise_xor 8:fp32 1", 1),
    ],
)  # fmt: skip
def test_the_rules_decide_the_status(run, line, status):
    found, output, errors = run(f"{line} --json")
    assert (found, errors, json.loads(output)["schema_version"]) == (status, "", 1)


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    program = Path(sys.executable).with_name("ascendsim")
    done = subprocess.run([program, "devices"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert done.stderr == b""


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    (tmp_path / "r.json").write_text("old")
    with contextlib.suppress(KeyboardInterrupt), replacing(tmp_path / "r.json") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("r.json", "old")]


def test_a_run_on_specs_keeps_heavy_imports_off_its_path():
    code = (
        "import sys, ascendsim.cli.main, ascendsim as sim; print(sim.simulate('gelu', sim.spec(64, 'bf16')));"
        "sys.exit(' '.join({'ml_dtypes', 'scipy', 'jinja2', 'plotly', 'torch'} & set(sys.modules)) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_script_gets_its_arguments_and_keeps_its_status(tmp_path):
    (tmp_path / "s.py").write_text(
        "import sys, numpy as np, pypto, torch_npu\n"
        "@pypto.frontend.jit\n"
        "def k(x: pypto.Tensor(), out: pypto.Tensor()):\n"
        "    pypto.set_vec_tile_shapes(int(sys.argv[2]))\n"
        "    out[:] = x + x\n"
        "k(np.ones(65536, 'f'), np.ones(65536, 'f'))\n"
        "print(sys.argv[1], pypto.platform.npuarch)\n"
        "sys.exit(7)\n"
    )
    done = command("kernel", "--json", "-d", "a3,950pr", "s.py", "--json", "64", cwd=tmp_path)
    assert (done.returncode, done.stderr.split()) == (
        7,
        ["--json", "DAV_2201", "--json", "DAV_3510"],
    )
    assert [launch["product"] for launch in json.loads(done.stdout)["launches"]] == ["A3", "950PR"]
    refused = command("kernel", "s.py", "-", "65536", cwd=tmp_path)
    assert refused.returncode == 1
    assert "s.py:5: out[:] = x + x" in refused.stderr
    assert "set_vec_tile_shapes(24576)" in refused.stderr
    assert "Traceback" not in refused.stderr


typed = st.text('0123456789xX,:;/[]() .-=+e"fpNZk\u00b2\u0663\n\0', max_size=24) | st.text(
    max_size=8
)


@settings(max_examples=600)
@given(typed)
def test_the_parsers_give_a_value_or_a_message(text):
    for parse in (
        operands.tile_argument,
        operands.cube_tile_argument,
        operands.sweep_argument,
        shape_cell,
        lambda x: operands.parse_operands([x, f"{x}:fp16", f"dim={x}"]),
    ):
        with contextlib.suppress(sim.InputError):
            assert parse(text) is not None


@given(
    st.lists(st.integers(1, 10**9), min_size=1, max_size=8),
    st.sampled_from(["x", "X", ",", ", ", " x "]),
)
def test_shapes_are_read_back(shape, separator):
    text = separator.join(map(str, shape))
    assert operands.parse_operands([f"{text}:int8"])[0] == [sim.spec(shape, "int8")]
    assert operands.tile_argument(f"[{text}]") == tuple(shape)
    assert shape_cell(f'"{",".join(map(str, shape))};"') == [tuple(shape), ()]
