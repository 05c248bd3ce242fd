"""Verdicts on Triton kernels, against those of the real compiler."""

import json
import re
import sys

import pytest
from support import DATA
from triton_kernels import stored

import ascendsim as sim
from ascendsim.ops.ir.options import Options
from ascendsim.ops.stacks.triton.verdict import judge_launch
from ascendsim.triton.tracing import Settled

ROWS = [json.loads(x) for x in (DATA / "triton" / "verdicts.jsonl").read_text().splitlines()]
CHIPS = {"a2": "910B3", "a3": "910_9382"}
X = sim.spec(1 << 24, "fp32")


def argument(text):
    if text[0] == "*":
        name = re.sub(r"^(u?)i?(?=\d)", r"\1int", text[1:])
        return sim.spec(1, {"int1": "bool", "fp8e4nv": "fp8e4m3"}.get(name, name))
    return 1 << 40 if text == "i64" else 7 if text[0] == "i" else 0.5


def judged(row):
    """The rows have no sizes, so this leaves out what only a launch can show."""
    named = {x: argument(text) for x, text in row["signature"].items()} | row["constants"]
    launch = Settled(getattr(stored, row["kernel"]), named | row["options"], (4, 1, 1), Options())
    return judge_launch(launch.bare(), sim.device(CHIPS.get(row["target"], row["target"])))


def test_the_stored_verdicts_of_a2_and_a3():
    pairs = [(row, judged(row)) for row in ROWS if row["target"] in CHIPS]
    assert len(pairs) == 284
    assert sum(row["compiles"] == ours.compiles for row, ours in pairs) >= 281
    near = 0
    for row, ours in pairs:
        if row["required_bits"] and (found := [x for x in ours.findings if x.code == row["error"]]):
            bits = int(re.search(r"(\d+) bits", found[0].message)[1])
            near += abs(bits / row["required_bits"] - 1) < 0.01
        if row["compiles"] and ours.compiles and row["options"].get("multibuffer"):
            is_dropped = any(x.code == "multibuffer_dropped" for x in ours.findings)
            assert is_dropped == any("multi" in x for x in row["fallbacks"]), row["id"]
    assert near >= 125


def test_the_stored_verdicts_of_the_950():
    rows = [row for row in ROWS if row["target"] not in CHIPS]
    assert sum(row["compiles"] == judged(row).compiles for row in rows) >= 138 / 153 * len(rows)


def test_an_overflow_names_its_line_its_buffers_and_a_size_that_fits():
    (finding,) = sim.check(stored.add[(4,)], X, X, X, 1 << 18, BLOCK=65536).findings
    assert finding.code == "ub_overflow"
    assert re.match(r"kernels\.py:\d+", finding.message)
    assert f"requires {2 * 65536 * 4:,} B" in finding.message
    assert finding.message.count(f"65536 fp32, {65536 * 4:,} B") == 2
    assert "fits with BLOCK=16384" in finding.message  # Twice 64 KiB of the 192.


def test_the_limit_on_the_grid_and_its_way_out(monkeypatch):
    def codes(blocks):
        return [
            x.code for x in sim.check(stored.add[(blocks,)], X, X, X, 1 << 24, BLOCK=64).findings
        ]

    assert (codes(65535), codes(65536)) == ([], ["grid"])
    monkeypatch.setenv("TRITON_ALL_BLOCKS_PARALLEL", "1")
    assert codes(65536) == []


def test_work_that_turns_scalar_is_a_warning_with_its_cost():
    wide = sim.spec(4096, "int64")
    verdict = sim.check(stored.add[(4,)], wide, wide, wide, 4096, BLOCK=1024)
    (finding,) = verdict.findings
    assert (verdict.ok, finding.code) == (True, "scalar_work")
    assert re.search(r"1,024 elements one at a time, for about [\d.]+ us.*int32", finding.message)


def test_dropped_multibuffer_is_a_warning_with_its_cost_and_a_size_that_keeps_it():
    call = stored.add_loop[(48,)], X, X, X, 1 << 24
    (finding,) = sim.check(*call, BLOCK=16384, multibuffer=True).findings
    kept = int(
        re.search(r"costs about [\d.]+ us\. It is kept with BLOCK=(\d+)", finding.message)[1]
    )
    assert kept == 8192
    assert not sim.check(*call, BLOCK=kept, multibuffer=True).findings


@pytest.fixture
def answering(tmp_path, monkeypatch):
    """Puts a program in place of the compiler's Python, which answers as it is told to."""

    def install(**answer):
        (python := tmp_path / "python").write_text(
            f"#!{sys.executable}\nimport ast, glob\n"
            "[ast.parse(open(x).read()) for x in glob.glob('*.py')]\n"
            "assert 'def add(' in open('kernel_0.py').read()\n"
            f"open('answer.json', 'w').write({json.dumps({'release': 'ir 9'} | answer)!r})\n"
        )
        python.chmod(0o700)
        monkeypatch.setenv("ASCENDSIM_TRITON_PYTHON", str(python))

    return install


OVERFLOW = "error: ub overflow, requires 2097152 bits while 1572864 bits available!"


@pytest.mark.parametrize(
    ("block", "log", "codes", "said"),
    [
        (1024, "", [], "compiles it too"),
        (32768, "", [], "though the simulator expected ub_overflow"),
        (32768, OVERFLOW, ["ub_overflow"], "refuses it too"),
        (1024, OVERFLOW, ["ub_overflow"], "did not foresee"),
        (1024, "x: error: no such op", ["compiler_refusal"], "no such op"),
    ],
)
def test_the_real_compiler_outranks_the_model(answering, block, log, codes, said):
    answering(compiles=not log, log=log)
    verdict = sim.check(stored.add[(4,)], X, X, X, 4096, BLOCK=block, compiler=True)
    assert ([x.code for x in verdict.findings], verdict.compiles) == (codes, not log)
    assert said in " ".join(str(verdict).split())


def test_a_missing_compiler_is_named_with_the_mend(monkeypatch):
    for python in (sys.executable, "no-such-python"):
        monkeypatch.setenv("ASCENDSIM_TRITON_PYTHON", python)
        with pytest.raises(sim.SimError, match="Install triton-ascend and ascendnpu-ir"):
            sim.check(stored.add[(4,)], X, X, X, 4096, BLOCK=1024, compiler=True)
