"""Whether a cube core's two vector cores each take half of every block.

The compiler tries to cut each store in two, and to carry the cut back to the loads. If that fails
anywhere, one vector core does all the work on whole blocks.
"""

from __future__ import annotations

from ascendsim.ops.stacks.triton.code.flow import pointers_behind, spread
from ascendsim.ops.stacks.triton.code.statements import Code, Statement, Value
from ascendsim.ops.stacks.triton.compiler.machine import Folding, Steps, walk
from ascendsim.ops.stacks.triton.compiler.transfers import has_whole_rows, pattern_of

_CANNOT_BE_CUT = ("scan", "sort", "gather", "flip", "histogram", "arg_reduce", "atomic", "split")


def _stops_the_cut(statement: Statement, code: Code) -> bool:
    op = statement.op
    if op in ("load", "store"):
        access = statement.detail
        is_turned = op == "load" and len(access.shape) > 1 and pattern_of(access, code) == "strided"
        return bool(
            is_turned or access.scattered or access.is_transposed or (op == "store" and access.mask)
        )
    if op == "cast":
        return _is_a_masked_column(statement.operands[0], code)
    if op == "while":
        return any(x.shape for x in statement.results)
    return op in _CANNOT_BE_CUT or (op == "dot" and len(statement.results[0].shape) > 2)


def _is_a_masked_column(value: Value, code: Code) -> bool:
    """The cut does not pass from a cast column back to the masked row that was loaded for it."""
    reshape = code.makers.get(value)
    if not reshape or reshape.op != "reshape" or value.shape[-1:] != (1,) or value.elements == 1:
        return False
    load = code.makers.get(reshape.operands[0])
    if not load or load.op != "load" or len(load.detail.shape) != 1:
        return False
    return not has_whole_rows(load.detail, code)


def can_share(code: Code, steps: Steps) -> bool:
    own = [x for x in walk(steps) if not x.on_cube]
    accesses = {x.access for x in own if x.access and x.access.detail.shape}
    others = (x for x in code.statements if x.op not in ("load", "store"))
    if any(_stops_the_cut(x, code) for x in (*accesses, *others)):
        return False
    pointers = pointers_behind(code)
    read, written = (
        {p for x in accesses if x.writes == writes for p in pointers[x.number]}
        for writes in (False, True)
    )
    folds = [x for step in own for x in step.work if isinstance(x, Folding)]
    # It can cut rows or columns, but not an axis that is summed over.
    is_summed_both_ways = len({(x.axis == len(x.shape) - 1) for x in folds}) > 1
    products = spread(code, {x.results[0]: 0 for x in code.statements if x.op == "dot"}, False)
    reduced = (x.operands[0] for x in code.statements if x.op == "reduce")
    is_summed_whole = any(len(x.shape) == 1 and products[x] for x in reduced)
    return not (read & written or is_summed_both_ways or is_summed_whole)
