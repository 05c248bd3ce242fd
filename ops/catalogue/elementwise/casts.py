"""cast, and clone, which changes nothing."""

from __future__ import annotations

from collections.abc import Iterator

from ascendsim.configs.dtypes import DType
from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.common import EVERY_DTYPE, UNARY, dtype_keyword, enum_keyword
from ascendsim.ops.catalogue.elementwise.declaring import elementwise
from ascendsim.ops.ir.conversions import CAST_MODES, cast_route
from ascendsim.ops.ir.op import Call, Compiler, Footprint, Objection, Term
from ascendsim.ops.ir.recipes import Emitter, Value


def _cast(emit: Emitter, call: Call, x: Value) -> Value:
    keywords = call.keywords
    return emit.cast(x, keywords["out_dtype"], keywords["mode"], keywords["satmode"] == "ON")


def _footprint(at: Footprint) -> list[list[Term]]:
    source, target = at.call.dtype, at.call.keywords["out_dtype"]
    held = [at.buffer("input", source), at.buffer("output", target)._replace(promoted=False)]
    return [held[:1] if source.size_bytes == target.size_bytes else held]


def _objections(call: Call, device: Device) -> Iterator[Objection]:
    source, target = call.dtype, call.keywords["out_dtype"]
    route = cast_route(device, source, target)
    if len(route) > 2:
        mend = f"Go {' -> '.join(route)}."
    elif route or not {source, target} <= set(EVERY_DTYPE[device.architecture]):
        return  # A general rule speaks of a type that the product lacks.
    elif DType.FP8E8M0 in (source, target):
        mend = "View the scales as uint8: each is 2 to the power of its byte less 127."
    elif DType.INT4 in (source, target) and DType.INT4 not in device.vector.casts:
        mend = "Choose A2 or A3, or use int8."
    elif target is DType.BOOL:
        mend = "Compare with zero instead: ne(x, 0.0), on fp16 or fp32."
    elif source is DType.BOOL:
        mend = "Select instead: where(x, 1.0, 0.0) gives fp32."
    else:
        mend = "No chain of casts leads there; view the bits as a signed type and cast that."
    yield Objection("dtype", f"{device.product} has no cast from {source} to {target}. {mend}")


elementwise(
    "cast", UNARY, EVERY_DTYPE, _cast, Compiler(footprint=_footprint, rank=(1, 5)),
    result=lambda call: call.keywords["out_dtype"], objections=_objections,
    keywords={
        "out_dtype": dtype_keyword(required=True),
        "mode": enum_keyword("NONE", CAST_MODES, "CAST_"),
        "satmode": enum_keyword("OFF", ("OFF", "ON")),
    },
)  # fmt: skip
elementwise(
    "clone", UNARY, EVERY_DTYPE, lambda emit, call, x: x,
    lambda at: [[at.buffer("input", at.call.dtype)]],
)  # fmt: skip
