"""The tensors of a profile's row, from the shapes in which the library stores them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from math import prod
from typing import NamedTuple

from ascendsim.configs.dtypes import parse_dtype
from ascendsim.configs.errors import InputError, excerpt
from ascendsim.ops.ir.tensors import MAX_RANK, Shape, Spec, shape_text, spec

_ABSENT = ("UNDEFINED", "DT_UNDEFINED", "NULL", "")
_TIMED_AS = {"FLOAT4_E1M2": "fp4_e2m1"}  # The 950's platform file gives both one rate.
_MOST_BYTES = 1 << 38  # No chip's memory holds more.
# For each format of images or weights, where [N, C, ...] lie in it.
_CHANNELS_SECOND = {
    "NHWC": (0, 3, 1, 2), "NDHWC": (0, 4, 1, 2, 3), "HWCN": (3, 2, 0, 1), "DHWCN": (4, 3, 0, 1, 2),
}  # fmt: skip
_SIZES = re.compile(r"\d{1,15}(,\d{1,15})*")


class Formatted(NamedTuple):
    logical: Spec  # With the padding of its blocks.
    layout: str = ""  # Empty unless it is blocked.
    block: int = 0


def shape_cell(cell: str) -> list[Shape]:
    """Tensors are separated by semicolons and axes by commas. An empty item is a scalar."""
    shapes = []
    for item in re.sub(r'["\s]', "", cell).split(";"):
        if item and not (_SIZES.fullmatch(item) and item.count(",") < 2 * MAX_RANK):
            raise InputError(f"the shape {excerpt(item)} is not a list of sizes")
        shapes.append(tuple(map(int, item.split(","))) if item else ())
    return shapes


def _logical_shape(shape: Shape, layout: str) -> Shape | None:
    """None if it is stored as it reads."""
    match shape:
        case (*batch, n1, k1, k0, n0) if re.fullmatch(r"(FRACTAL_)?NZ(_C0_\d+)?", layout):
            return *batch, k1 * k0, n1 * n0
        case (n, c1, h, w, c0) if layout == "NC1HWC0":
            return n, c1 * c0, h, w
        case (n, d, c1, h, w, c0) if layout == "NDC1HWC0":
            return n, c1 * c0, d, h, w
        case (depth, n1, n0, c0) if layout in ("FRACTAL_Z", "FRACTAL_Z_3D"):
            return n1 * n0, depth * c0  # Filters, and channels times taps.
    if len(shape) >= 4 and layout != "NC1HWC0" and re.search("FRACTAL|C0", layout):
        raise InputError(f"the format {excerpt(layout)} with the shape {shape} is not modelled")
    return None


def stored_tensors(
    cells: Mapping[str, str], side: str, as_images: bool = False
) -> list[Formatted | None]:
    """`side` is input or output. An absent operand is None, and so is a scalar of the host's.
    `as_images` puts the channels second."""
    shapes = shape_cell(cells.get(f"{side}shapes", ""))
    dtypes, formats = (
        [item.strip(' "').upper() for item in cells.get(f"{side}{what}", "").split(";")]
        for what in ("datatypes", "formats")
    )
    if len(dtypes) < len(shapes):
        raise InputError(f"it has {len(shapes)} {side} shapes but {len(dtypes)} dtypes")
    tensors: list[Formatted | None] = []
    for shape, dtype, given in zip(shapes, dtypes, formats + [""] * len(shapes), strict=False):
        if dtype in _ABSENT or (dtype.endswith("DOUBLE") and not shape):
            tensors.append(None)
            continue
        try:
            known = parse_dtype(_TIMED_AS.get(dtype.removeprefix("DT_"), dtype))
        except InputError:
            raise InputError(f"the dtype {excerpt(dtype)} is not modelled") from None
        layout = given.removeprefix("FORMAT_").partition(":")[0]
        if known.bytes_of(prod(shape)) > _MOST_BYTES:
            raise InputError(f"a tensor of {shape_text(shape)} is larger than any chip's memory")
        if as_images and len(order := _CHANNELS_SECOND.get(layout, ())) == len(shape):
            shape = tuple(shape[axis] for axis in order)
        if (logical := _logical_shape(shape, layout)) is None:
            tensors.append(Formatted(spec(shape, known)))
        else:
            tensor = spec(logical, known, "NZ" if "NZ" in layout else "ND")
            tensors.append(Formatted(tensor, layout, shape[-1]))
    return tensors
