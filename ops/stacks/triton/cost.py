"""What Triton-Ascend takes to compile a kernel, up to CANN's last step.

The size of a block makes no difference. The length of the code does, which static_range multiplies.
The rates are fitted to data/triton_compiles.csv by benchmarks/compile_costs.py.
"""

from __future__ import annotations

from ascendsim.ops.stacks.stack import CompileCost
from ascendsim.ops.stacks.triton.code.statements import Code

BASE_S, STATEMENT_S = 0.335, 2.92e-3
BASE_BYTES = 90_100_000


def block_statements(code: Code) -> int:
    """Those on scalars cost next to nothing."""
    return sum(any(x.shape for x in (*s.results, *s.operands)) for s in code.statements)


def compile_cost(code: Code) -> CompileCost:
    return CompileCost(BASE_S + STATEMENT_S * block_statements(code), BASE_BYTES)
