"""Whether a cube core's two vector cores each take half of every block.

The compiler tries to cut each store in two, and to carry the cut back to the loads. If that fails
anywhere, one vector core does all the work on whole blocks.
"""

from __future__ import annotations

from ascendsim.ops.stacks.triton.code.flow import pointers_behind
from ascendsim.ops.stacks.triton.code.statements import Code, Statement
from ascendsim.ops.stacks.triton.compiler.machine import Folding, Steps, walk

_CANNOT_BE_CUT = ("scan", "sort", "gather", "flip", "histogram", "arg_reduce", "atomic", "split")


def _stops_the_cut(statement: Statement) -> bool:
    op = statement.op
    if op in ("load", "store"):
        access = statement.detail
        return bool(access.scattered or access.is_transposed or (op == "store" and access.mask))
    if op == "while":
        return any(x.shape for x in statement.results)
    return op in _CANNOT_BE_CUT or (op == "dot" and len(statement.results[0].shape) > 2)


def can_share(code: Code, steps: Steps) -> bool:
    own = [x for x in walk(steps) if not x.on_cube]
    accesses = {x.access for x in own if x.access and x.access.detail.shape}
    others = (x for x in code.statements if x.op not in ("load", "store"))
    if any(map(_stops_the_cut, (*accesses, *others))):
        return False
    pointers = pointers_behind(code)
    read, written = (
        {p for x in accesses if x.writes == writes for p in pointers[x.number]}
        for writes in (False, True)
    )
    folds = [x for step in own for x in step.work if isinstance(x, Folding)]
    # It can cut rows or columns, but not an axis that is summed over.
    is_summed_both_ways = len({(x.axis == len(x.shape) - 1) for x in folds}) > 1
    is_summed_whole = any(len(x.shape) == 1 for x in folds)
    return not (read & written or is_summed_both_ways or is_summed_whole)
