"""What PyPTO 0.2.0 takes to compile a kernel for A2, from the sizes of its graphs.

The rates are fitted to data/pypto_compiles.csv by benchmarks/compile_costs.py.
"""

from __future__ import annotations

from operator import mul

from ascendsim.ops.ir.bodies import Stretch, Tiled
from ascendsim.ops.ir.trace import Kernel
from ascendsim.ops.stacks.problem import OpKernel
from ascendsim.ops.stacks.pypto.compiler.expansion import Totals, expanded
from ascendsim.ops.stacks.stack import CompileCost

SECONDS_EACH = Totals(graphs=0.298, ops=2.77e-4, gathers=9.94e-4, rows=5.38e-3, pairs=4.93e-8)
BYTES_EACH = Totals(ops=27_700, gathers=10_800, rows=8_010)
BASE_BYTES = 229_000_000  # Python, with torch and PyPTO loaded.


def totals_of(kernel: Kernel) -> Totals | None:
    if isinstance(kernel, OpKernel) and kernel.tile and kernel.dataflow:
        call = kernel.problem.call
        return expanded([Stretch([Tiled(call, kernel.tile, len(call.tensors), None)])])
    return expanded(kernel.stretches) if kernel.stretches else None


def compile_cost(kernel: Kernel) -> CompileCost | None:
    if (totals := totals_of(kernel)) is None:
        return None
    return CompileCost(
        sum(map(mul, SECONDS_EACH, totals)), BASE_BYTES + round(sum(map(mul, BYTES_EACH, totals)))
    )
