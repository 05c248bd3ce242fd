"""Holds `tune` of a kernel against an exhaustive grid, and against PyPTO's authors.

    python benchmarks/kernel_tuning.py [PYPTO_CHECKOUT]

With a checkout, which needs torch, it tunes five kernels of its models from plain tiles instead.
"""

import io
import runpy
import sys
import time
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from itertools import product
from pathlib import Path

import ascendsim as sim
from ascendsim.api.path import outcome
from ascendsim.api.profiles import Gate, rules_in_force
from ascendsim.host.scripts import named_kernel
from ascendsim.host.standins import stand_ins
from ascendsim.ops.ir.options import CubeTile
from ascendsim.ops.ir.sites import CUBE_TILE, VEC_TILE, Choices
from ascendsim.ops.ir.subject import Need, Subject
from ascendsim.ops.ir.trace import Trace
from ascendsim.pypto.editor import PyptoEditor

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from sample_kernels import ffn, flash, fused_norm

WITHIN, MOST_S = 1.02, 10
MODELS = {
    "deepseek_v32_exp/deepseekv32_lightning_indexer_prolog_quant.py": "test_b4_s1_2_s2_64k",
    "glm_v4_5/glm_ffn_shared_expert_quant.py": "test_ffn_share",
    "glm_v4_5/glm_gate.py": "test_select_experts_mm",
    "glm_v4_5/glm_attention_pre_quant.py": "test_quant_attention_pre",
    "glm_v4_5/glm_select_experts.py": "test_select_experts",
}


def specs(dtype, *shapes):
    return [sim.spec(shape, dtype) for shape in shapes]


def cubes(rows, depths, columns):
    return [((m, m), k, (n, n)) for m, k, n in product(rows, depths, columns)]


FFN_CUBES = cubes([32], [(32, 128), (64, 256), (128, 512)], [64, 128, 176, 256, 512])
# Each kernel with its operands, and the grid of each of its sites in turn.
CASES = [
    (
        ffn,
        specs("bf16", (32, 4096), (4096, 12288), (4096, 12288), (12288, 4096), (32, 4096)),
        [FFN_CUBES, [(32, 256), (16, 512), (4, 2048)], FFN_CUBES],
    ),
    (
        fused_norm,
        specs("bf16", (4096, 7168), (4096, 7168), (1, 7168), (4096, 7168)),
        [list(product([1, 2, 3, 4, 8, 16], [512, 1024, 1792, 3584, 7168]))],
    ),
    (
        flash,
        specs("fp16", *[(8, 2048, 128)] * 4),
        [cubes([64, 128], [(64, 128), (128, 128)], [64, 128]),
         list(product([32, 64, 128], [64, 128]))],
    ),
]  # fmt: skip


def against_grid(kernel, operands, grids, device):
    began = time.process_time()
    tuned = sim.tune(kernel, *operands, device=device)
    seconds, keys = (
        time.process_time() - began,
        [key for key in tuned.best.tile if key.endswith("_tile")],
    )
    times = []
    for tiles in product(*grids):
        with suppress(sim.RuleError):
            choices = dict(zip(keys, tiles, strict=True))
            times.append(sim.simulate(kernel, *operands, device=device, tile=choices).aicore_us)
    print(
        f"{kernel.__name__} on {device}: {tuned.own.aicore_us:.1f} us as written, {min(times):.1f} "
        f"as the best of {len(times)}, {tuned.best.aicore_us:.1f} tuned in {seconds:.0f} s",
        flush=True,
    )
    return tuned.best.aicore_us <= WITHIN * min(times) and seconds <= MOST_S


class FromPlain(Subject):
    """A launch as if its kernel had been written with the tiles `plain`."""

    editor = PyptoEditor()

    def __init__(self, retrace, plain):
        self.retrace, self.plain = retrace, plain

    def trace(self, device, choices, need):
        kernel = self.retrace(Choices(self.plain | (choices or {})), need)
        return Trace.of(replace(kernel, choices=choices))


def plain_tiles(traced, retrace, rules):
    """128 all round on the cube, and 16 x 128 on the vector cores, wherever that is legal."""
    plain = Choices()
    for site, tiles in traced.sites.items():
        if site.kind in (VEC_TILE, CUBE_TILE):
            rank = len(next(iter(tiles)))
            vector = (*[1] * rank, 16, 128)[-rank:]
            tile = CubeTile(*[(128, 128)] * 3) if site.kind == CUBE_TILE else vector
            check = rules.judge(retrace(trial := Choices(plain | {site.key: tile}), Need.TRIAL))
            if check.ok and len(check.findings) <= len(rules.findings(traced)):
                plain = trial
    return plain


def against_authors(path, test):
    sys.path.insert(0, str(path.parent))
    with stand_ins(), sim.profile() as profile, redirect_stdout(io.StringIO()):
        gate = profile.gate = Gate(only_checks=True, launches=[])
        with suppress(AssertionError):  # No values are computed.
            runpy.run_path(str(path))[test]()
        (traced, subject), rules = gate.launches[0], rules_in_force()

        def retrace(choices, need):
            return subject.trace(rules.device, choices, need).launches[0].kernel

        plain = plain_tiles(traced, retrace, rules)

        tuned = sim.tune(FromPlain(retrace, plain))
        authors = outcome(Trace.of(traced), rules.device)
    print(
        f"{traced.name}: {tuned.own.aicore_us:.1f} us on plain tiles, {tuned.best.aicore_us:.1f} "
        f"tuned in {tuned.tried} trials, {authors.aicore_us:.1f} as shipped",
        flush=True,
    )
    sys.path.pop(0)
    for name in [name for name in sys.modules if name.partition(".")[0] == "utils"]:
        del sys.modules[name]  # Each model has its own.


def the_guides_walk():
    """Does what the report of the flash example says."""
    x, library = (
        sim.spec((32, 4096, 128), "fp16"),
        {"layout": "BSH", "num_heads": 1, "causal": True},
    )
    with named_kernel(f"{Path(__file__).parent.parent}/examples/flash_kernel.py::flash") as kernel:
        report = sim.simulate(kernel, x, x, x, x, against=("attention", library)).to_dict()
        best = sim.tune(kernel, x, x, x, x, params=[report["next_step"]["constant"]]).best
    ratio = best.time_us / report["library"]["time_us"]
    before_us = report["time_us"]
    print(f"the example: {before_us:,.0f} us becomes {best.time_us:,.0f}, {ratio:.2f}x the library")
    return ratio <= 2


if __name__ == "__main__":
    if sys.argv[1:]:
        for file, test in MODELS.items():
            against_authors(Path(sys.argv[1]) / "models" / file, test)
    else:
        met = [against_grid(*case, on) for case in CASES for on in ("a2", "950dt")]
        sys.exit(not all([*met, the_guides_walk()]))
