"""The names that each release of PyPTO has, where they are fewer than ours."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from ascendsim.ops.ir.op import Op
from ascendsim.ops.ir.tensors import Shape, pad_rank
from ascendsim.ops.stacks.pypto.compiler.refusals import By, refuse
from ascendsim.ops.stacks.pypto.rules.old_release import NEW_OPS

_METHODS = """
    acosh add amax amin argmax argmin asinh axpy_ ceil clone cos cosh cumprod cumsum div erfc exp
    exp2 expand_clone expm1 fillpad floor fmod gather gathermask gcd greater hypot index_add
    index_add_ log log10 log1p log2 logical_not matmul maximum move mul pad permute prelu quant_mx
    reciprocal relu remainder reshape round rsqrt scatter scatter_ scatter_update sigmoid sign
    signbit sin sinh softmax sqrt sub sum tanh topk transpose tril triu trunc unsqueeze var view
""".split()
# What an op's first two parameters are called in 0.2.0 and in 9.2, if not as here.
_LEADING = {
    name: (old.split(), new.split())
    for names, old, new in (
        ("add sub mul", "input other", "input_tensor other"),
        ("abs neg reciprocal relu sign signbit tanh", "a", "a"),
        ("sin cos", "input", "self"),
        ("acos asin atan bitwise_not cbrt erf isfinite isnan prod", "self", "self"),
        ("bitwise_and hypot", "self other", "self other"),
        ("bitwise_or", "input1 input2", "input1 input2"),
        ("bitwise_xor", "first second", "first second"),
        ("pow", "input other", "base other"),
        ("pad", "input pad", "x padding"),
        ("prelu", "self weight", "self weight"),
        ("permute", "input_tensor dims", "input_tensor dims"),
        ("unpack", "input dtype", "input dtype"),
        ("pack", "input", "input"),
        ("lrelu", "other", "other"),
        ("tan", "x", "x"),
    )
    for name in names.split()
}
TORCH_ATTRIBUTES = {
    **dict.fromkeys(("T", "t", "mT"), "Use transpose(0, 1), or matmul's a_trans and b_trans."),
    **dict.fromkeys(("to", "float", "half", "bfloat16", "int"), "Call pypto.cast."),
    **dict.fromkeys(("size", "numel", "ndim"), "Use shape or dim."),
    **dict.fromkeys(("squeeze", "flatten"), "Use reshape."),
    **dict.fromkeys(("min", "max"), "Use amin and amax, or pypto.minimum and pypto.maximum."),
    "expand": "Call expand_clone.",
    "item": "Leave it out.",
    "contiguous": "Leave it out.",
}
_NEW_KEYWORDS = ("precision_type", "algo")
_ONE_AXIS = ("sum", "prod", "amax", "amin", "softmax")
_TENSOR_FIRST = """
    add sub mul div fmod pow eq ne lt le gt ge bitwise_and bitwise_or bitwise_xor gcd floor_div
    ceil_div
""".split()
_NEW_METHODS = ("remainder",)
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_BARE_NUMBERS = ("add", "sub", "mul", "div", "fmod", "pow")


def parameter_named(op: Op, keyword: str) -> str | None:
    """Ours, for what a release calls it. Says so if a release does not."""
    old, new = (
        dict(zip([*leading, *op.parameters[len(leading) :]], op.parameters, strict=True))
        for leading in _LEADING.get(op.name, ((), ()))
    )
    if op.name == "clip" and keyword in ("min_", "max_"):  # As in 0.1.0.
        refuse("call", f"clip has no keyword {keyword}. Write {keyword[:-1]}.", By.LATER)
        keyword = keyword[:-1]
    if keyword in old and keyword in new:
        return new[keyword]
    ours = (old | new).get(keyword) or (keyword if keyword in op.parameters else None)
    if ours is not None:
        by = By.OLD if keyword in new else By.NEW if keyword in old else By.BOTH
        refuse("call", f"{op.name} has no keyword {keyword}. Pass it by position.", by)
    return ours


def check_function(name: str) -> None:
    if name in NEW_OPS:
        refuse("missing", f"It has no {name}.", By.OLD)


def check_method(name: str) -> None:
    if name not in _METHODS or name in _NEW_METHODS:
        by = By.OLD if name in _NEW_METHODS else By.BOTH
        refuse("missing", f"Tensors have no method {name}. Call pypto.{name}(x, ...).", by)


def lacks_operator(symbol: str, function: str) -> None:
    for_masks = {"&": ", or logical_and for masks", "~": ", or logical_not for masks"}
    refuse(
        "missing", f"Tensors have no {symbol}. Call pypto.{function}{for_masks.get(symbol, '')}."
    )


def reshapes_in_place(before: Shape, after: Shape) -> bool:
    """Whether 0.2.0 reshapes a view without a copy: it only adds or drops leading axes of 1."""
    short, long = sorted((before, after), key=len)
    is_known = (len(short), len(long)) in ((2, 3), (2, 4), (3, 4))
    return is_known and long == pad_rank(short, len(long))


def check_tile(op: Op, given: Mapping[str, Any], tile: Shape | None) -> None:
    if op.name == "scatter_update" and tile and (shape := getattr(given.get("src"), "shape", ())):
        width, needed = tile[: len(shape)][-1], int(shape[-1])
        if width < needed:
            refuse(
                "tile", f"scatter_update needs whole rows. Widen the tile from {width} to {needed}."
            )


def check_call(op: Op, given: Mapping[str, Any], tensors: Collection[str], typed: bool) -> None:
    """`tensors` are the names of those among `given`, and `typed` says that one is an Element."""
    name = op.name
    check_function(name)
    for keyword in given.keys() & _NEW_KEYWORDS:
        refuse("call", f"{name} has no {keyword}. Leave it out.", By.OLD)
    if name == "pad" and len(given.get(op.parameters[1], ())) == 2 and given["input"].dim > 1:
        refuse("call", "pad wants the last two axes. Add 0, 0 for the one before.", By.OLD)
    if name in _ONE_AXIS and not isinstance(given.get("dim"), int):
        refuse("call", f"{name} needs dim, as one axis. For several, call it once for each.")
    if name in _TENSOR_FIRST and op.parameters[0] not in tensors:
        refuse("call", f"{name} takes the tensor first. Swap the operands, or use pypto.full.")
    elif name in _COMPARISONS and isinstance(other := given.get("other"), int):
        refuse("call", f"{name} compares with a float, not an int. Write {int(other)}.0.")
    elif name in _BARE_NUMBERS and typed:
        refuse("call", f"{name} takes a plain number, not an Element. Pass its value.")
