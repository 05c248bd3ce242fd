"""uniform and normal. Philox 4x32-10 makes each number from its place, so tiles are independent."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from numbers import Integral
from typing import Any

import numpy as np

from ascendsim.configs.dtypes import DType, dtypes
from ascendsim.configs.errors import InputError, excerpt
from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.common import dtype_keyword
from ascendsim.ops.catalogue.elementwise.creation import SIZE
from ascendsim.ops.catalogue.elementwise.unary import SINE_MIX
from ascendsim.ops.ir.op import (
    Call,
    Compiler,
    Footprint,
    Geometry,
    Keyword,
    Objection,
    Op,
    Page,
    Term,
    declare,
)
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.recipes import Emitter, Value
from ascendsim.ops.ir.tensors import Shape, Spec, dense_strides, pad_rank

# From Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
_MULTIPLIERS = np.uint64(0xD2511F53), np.uint64(0xCD9E8D57)
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_ROUNDS, _WORDS, _WORD = 10, 4, 0xFFFFFFFF
_PHILOX_NAMES = (1, 3)  # Values of alg. The second leaves the choice to PyPTO.
_MANTISSA_BITS = {DType.FP32: 23, DType.FP16: 10, DType.BF16: 7}
_LEAST_UNIFORM = np.float32(1e-7)  # Keeps the logarithm finite.

# Estimates, counted from the algorithms. For four words, a round has two products of two halves,
# four xors (priced as and, which every unit has) and two steps of the key.
_PHILOX_MIX = f"adds mul*{_ROUNDS} and*{_ROUNDS} adds*{_ROUNDS / 2} copy"
_FRACTION_MIX = "and*2 adds"
# A pair shares its radius and its angle, and is taken apart and put together again.
_BOX_MULLER_MIX = f"gather*2 maxs*0.5 ln*0.5 sqrt*0.5 muls mul {SINE_MIX}"


def _philox(blocks: Array, key: int, stream: int) -> Array:
    """Four words for each block, whose number is the counter's low half. `stream` is the high."""
    blocks = blocks.astype(np.uint64)
    a, b = blocks & _WORD, blocks >> 32
    c, d = (np.full_like(blocks, word) for word in (stream & _WORD, stream >> 32))
    keys = [key & _WORD, key >> 32]
    for _ in range(_ROUNDS):
        first, second = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, c = second >> 32 ^ b ^ keys[0], first >> 32 ^ d ^ keys[1]
        b, d = second & _WORD, first & _WORD
        keys = [word + step & _WORD for word, step in zip(keys, _KEY_STEPS, strict=True)]
    return np.stack([a, b, c, d], -1)


def _fractions(call: Call, places: Array, dtype: DType) -> Array:
    """The low bits of each place's word, as a number below 1 that `dtype` holds exactly."""
    (key,), (_, stream) = call.keywords["key"], call.keywords["counter"]
    first, last = int(places.min()) // _WORDS, int(places.max()) // _WORDS
    if last - first < places.size:  # Neighbours share a block.
        words = _philox(np.arange(first, last + 1), key, stream).ravel()[places - first * _WORDS]
    else:
        blocks = _philox(places // _WORDS, key, stream)
        words = np.take_along_axis(blocks, places[..., None] % _WORDS, -1)[..., 0]
    steps = 1 << _MANTISSA_BITS.get(dtype, _MANTISSA_BITS[DType.FP32])
    return np.asarray((words % steps).astype(np.float32) / steps)


def _box_muller(call: Call, places: Array) -> Array:
    """Each even place and the next make two numbers, from the sine and from the cosine."""
    first, second = _fractions(call, np.stack([places & ~1, places | 1]), DType.FP32)
    radius = np.sqrt(-2 * np.log(np.maximum(first, _LEAST_UNIFORM)))
    angle = second * np.float32(2 * np.pi)
    return np.asarray(radius * np.where(places & 1, np.cos(angle), np.sin(angle)))


def _drawn(emit: Emitter, call: Call, draw: Callable[[Array], Array], mix: str) -> Value:
    """`draw` takes places in row-major order, and `mix` follows the generator's own."""
    shape = pad_rank(call.keywords["shape"], len(emit.space))
    indices = [emit.index(axis - len(shape), extent) for axis, extent in enumerate(shape)]

    def drawn(*at: Array) -> Array:
        pairs = zip(at, dense_strides(shape), strict=True)
        return draw(np.asarray(sum(index.astype(np.int64) * stride for index, stride in pairs)))

    mix = f"{_PHILOX_MIX} {mix}"
    return emit.map(call.op.name, drawn, indices, mix, dtype=DType.FP32, scratch_tiles=1)


def _uniform(emit: Emitter, call: Call) -> Value:
    draw = partial(_fractions, call, dtype=call.dtype)
    return emit.cast(_drawn(emit, call, draw, _FRACTION_MIX), call.dtype)


def _normal(emit: Emitter, call: Call) -> Value:
    mix = f"{_FRACTION_MIX} {_BOX_MULLER_MIX}"
    return emit.cast(_drawn(emit, call, partial(_box_muller, call), mix), call.dtype)


def _words_keyword(default: Shape) -> Keyword:
    def parse(name: str, given: Any) -> Shape:
        words = given if isinstance(given, list | tuple | np.ndarray) else (given,)
        if len(words) != len(default) or not all(
            isinstance(x, Integral) and -(1 << 63) <= int(x) < 1 << 64 for x in words
        ):
            raise InputError(
                f"{name} must be a list like {list(default)}, of whole numbers of at most 64 "
                f"bits, not {excerpt(given)}."
            )
        return tuple(int(x) % (1 << 64) for x in words)

    return Keyword(default, parse)


def _objections(call: Call, device: Device) -> Iterator[Objection]:
    name, (alg,) = call.op.name, call.keywords["alg"]
    if not 1 <= (rank := len(call.keywords["shape"])) <= 4:
        message = f"{name} makes 1 to 4 dimensions, and shape has {rank}. Reshape after it."
        yield Objection("rank", message)
    if alg not in _PHILOX_NAMES:
        message = f"{name} has only Philox, which is alg 1 or 3, not {alg}. Pass alg=[1]."
        yield Objection("attr", message, despite_force=True)
    if ignored := call.keywords["counter"][0]:
        message = f"PyPTO takes counter[0] as 0, not {ignored}. For other numbers, vary counter[1]."
        yield Objection("attr", message, "warning")


def _tile_faults(call: Call, tile: Shape) -> Iterator[str]:
    if prod(tile) % _WORDS:
        yield f"{call.op.name} draws {_WORDS} numbers at a time. Give the tile a multiple of that."


def _footprint(held_as: DType | None, at: Footprint) -> list[list[Term]]:
    """The tile is flattened. Its words take one temporary, or two on their way to 16 bits."""
    flat = (prod(at.tile),)
    dtype = held_as or at.call.dtype
    words = at.buffer("temporaries", DType.UINT32, (1 if dtype is DType.FP32 else 2, *flat))
    return [[at.buffer("output", dtype, flat), words]]


def _geometry(call: Call) -> Geometry:
    return Geometry((Spec(call.keywords["shape"], call.dtype),), call.keywords["shape"])


for _name, _recipe, _held_as in (("uniform", _uniform, None), ("normal", _normal, DType.FP32)):
    declare(
        Op(
            name=_name, family="creation", operands=(), geometry=_geometry, recipe=_recipe,
            page=Page(
                dtypes={"2201": (), "3510": dtypes("fp16 bf16 fp32")}, tile_faults=_tile_faults
            ),
            keywords={
                "shape": SIZE,
                "key": _words_keyword((0,)),
                "counter": _words_keyword((0, 0)),
                "alg": _words_keyword((1,)),
                "dtype": dtype_keyword(DType.FP32),
            },
            compiler=Compiler(footprint=partial(_footprint, _held_as)),
            objections=_objections, kinds="f",
        )
    )  # fmt: skip
