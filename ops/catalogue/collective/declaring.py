"""What all collectives share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ascendsim.ops.catalogue.common import EVERY_DTYPE
from ascendsim.ops.ir.exchange import Collective
from ascendsim.ops.ir.op import Call, Geometry, Keyword, Op, Page, declare, everywhere
from ascendsim.ops.ir.options import parse_count, parse_flag
from ascendsim.ops.ir.tensors import MAX_RANK, Spec

_SUMMED = everywhere("int8 int16 int32 int64 fp16 bf16 fp32")
FAMILY = "collective"


def collective(
    name: str,
    operands: Sequence[str],
    result: Callable[[Call], Spec],
    does: Collective,
    **keywords: Any,
) -> None:
    """`stride` is how many ranks apart its dies lie, and `aiv` runs it on the vector cores."""
    shared = {
        "dies": Keyword(None, parse_count, required=True),
        "aiv": Keyword(False, parse_flag),
        "stride": Keyword(1, parse_count),
    }
    page = Page(dtypes=_SUMMED if does.sums else EVERY_DTYPE, rank=(0, MAX_RANK), any_size=True)
    declare(Op(
        name=name, family=FAMILY, operands=tuple(operands), page=page, collective=does,
        geometry=lambda call: Geometry((result(call),), ()), keywords=shared | keywords,
    ))  # fmt: skip
