"""The declaration of an op, and one call of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any, Literal, NamedTuple

from ascendsim.configs.dtypes import DType, dtypes
from ascendsim.configs.errors import SimError, unknown
from ascendsim.configs.model import Architecture, Device
from ascendsim.ops.ir.tensors import Scalar, Shape, Spec, round_up, shape_text

Argument = Spec | Scalar | None
DTypeTable = Mapping[Architecture, tuple[DType, ...]]


class MeaninglessCallError(SimError):
    """A call whose result has no shape, under any rules."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Keyword(NamedTuple):
    default: Any
    parse: Callable[[str, Any], Any]  # Takes the keyword's name and value; may raise InputError.
    required: bool = False


class Objection(NamedTuple):
    """What one op's own rule has against a call. See `Rule` for `level` and `basis`."""

    code: str
    message: str
    level: Literal["error", "warning"] = "error"
    basis: Literal["compiler", "docs"] = "docs"
    despite_force: bool = False  # It holds under `force` too.
    rule: str = ""  # The op's name, if it is empty.


PLAIN_SCALAR = "plain_scalar"  # The rule of objections that a scalar with a dtype would not draw.


class Geometry(NamedTuple):
    outputs: tuple[Spec, ...]
    space: Shape  # The shape that the TileShape cuts up.
    reduced: tuple[int, ...] = ()  # Axes of `space` along which tiles meet.


def everywhere(names: str, also_3510: str = "") -> DTypeTable:
    """The dtypes of all products, and those that the 950 adds."""
    return {"2201": dtypes(names), "3510": dtypes(f"{names} {also_3510}")}


@dataclass(frozen=True, kw_only=True)
class Page:
    """What PyPTO's documents allow."""

    dtypes: DTypeTable
    tolerated: tuple[DType, ...] = ()  # Not on the page, but PyPTO's source handles them.
    rank: tuple[int, int] = (1, 4)
    equal_ranks: bool = False
    single_axis_broadcast: bool = False
    takes_nz: bool = False
    any_size: bool = False  # PyPTO lacks the op, so its limit on elements does not hold.
    founding: bool = False  # Each rule of this page is an error, never a warning.
    ub_bytes: Callable[[Call, Shape, Device], tuple[int, str]] | None = None  # Below UB; how.
    tile_faults: Callable[[Call, Shape], Iterable[str]] | None = None  # Its other tile rules.


@dataclass(frozen=True, kw_only=True)
class Compiler:
    """What PyPTO 0.2.0's compiler does."""

    footprint: Callable[[Footprint], list[list[Term]]]  # What each of its instructions holds.
    rank: tuple[int, int] = (1, 4)
    mixes_dtypes: bool = False
    # What each extent of a tile must be a multiple of. Such an op is judged whole, not by parts.
    tile_units: Callable[[Call], Shape] | None = None
    tile_fault: Callable[[Call, Shape], str | None] | None = None  # Why it refuses a tile.
    # The call with the shapes that it broadcasts, if an operand is packed.
    as_broadcast: Callable[[Call], Call] = lambda call: call


# One row for each axis that tensors share, with its place in each of them.
Axes = Iterable[Sequence[int | None]]
Warn = Callable[[str, str, Literal["error", "warning"]], None]  # Takes a code and a message.


@dataclass(frozen=True, kw_only=True)
class InKernel:
    """What an op does with a kernel's tensors, which may be valid only in part.

    Functions here take the call on the nominal shapes, and then that on the valid parts.
    """

    axes: Callable[[Call], Axes] = lambda call: ()  # Each is valid as far as it is in all.
    adjusted: Callable[[Call, Call, Warn], Call] | None = None  # What runs, if not just that.
    judged: Callable[[Call, Call], Call] | None = None  # What the rules see, if not the nominal.
    updates: str = ""  # The operand that it writes, and gives back.
    in_memory: str = ""  # The operand that is only indexed, and so may have a DYNAMIC axis.
    short_tile: bool = False  # Axes that the tile leaves out are taken whole.


def broadcast_axes(call: Call) -> Axes:
    ranks = [len(tensor.shape) for tensor in call.tensors]
    return [[-n if n <= rank else None for rank in ranks] for n in range(1, 1 + max(ranks))]


BROADCASTS = InKernel(axes=broadcast_axes)


@dataclass(frozen=True, kw_only=True, eq=False)
class Op:
    """All that the simulator knows of one op. It has a `recipe`, or it `expand`s into others."""

    name: str
    family: str
    operands: tuple[str, ...]
    geometry: Callable[[Call], Geometry]
    page: Page
    compiler: Compiler | None = None
    order: tuple[str, ...] = ()  # PyPTO's parameter order, if not operands and then keywords.
    optional: tuple[str, ...] = ()  # Operands that may be left out.
    scalars: tuple[str, ...] = ()  # Operands that may be Python numbers.
    variadic: str = ""  # An operand that is a list of tensors: see `members`.
    uniform: tuple[str, ...] = ()  # Operands that share one dtype; the first names the call's.
    kinds: str = "fiub"  # The kinds of dtype on which the op means anything.
    keywords: Mapping[str, Keyword] = field(default_factory=dict)
    objections: Callable[[Call, Device], Iterable[Objection]] | None = None
    # Notes on how it takes the axes, for an op on which a mistake would still be a legal call.
    reading: Callable[[Call], tuple[str, ...]] = lambda call: ()
    recipe: Callable[..., Any] | None = None  # (emitter, call, *values) -> value or values
    expand: Callable[..., Any] | None = None  # (builder, *views, **keywords) -> view or views
    algorithm: Any = None  # Or an Algorithm, which is written in terms of this class.
    collective: Any = None  # Or a Collective, for an op between dies.
    mixes: Callable[[Call], bool] | None = None  # Whether its uniform operands may differ here.
    unit: Literal["vector", "cube"] = "vector"
    cube_tiled: bool = False  # It takes a cube tile, and not a vector one.
    cube_setter: str = ""  # The function of PyPTO's that sets that tile, if PyPTO has the op.
    in_kernel: InKernel = InKernel()
    fuses: bool = True  # False if it needs a stage to itself.
    listed: bool = True
    takes_first_tile: bool = False  # It has many stages, so only `tune` tries further tiles.
    general: bool = False  # One binary serves all shapes and strides, so it is slow to set up.

    @cached_property
    def parameters(self) -> tuple[str, ...]:
        operands = (name.partition("[")[0] for name in self.operands)
        return tuple(dict.fromkeys((*self.order, *operands, *self.keywords)))

    def __reduce__(self) -> tuple[Any, ...]:
        return _declared, (self.name,)


def members(name: str, most: int) -> tuple[str, ...]:
    """The operands that a list of up to `most` tensors is spread over, so that calls stay flat."""
    return (name, *(f"{name}[{number}]" for number in range(1, most)))


@dataclass(frozen=True, slots=True)
class Call:
    op: Op
    arguments: tuple[Argument, ...]  # One for each of op.operands.
    keywords: Mapping[str, Any]  # Parsed, with defaults filled in.

    @property
    def tensors(self) -> list[Spec]:
        return [argument for argument in self.arguments if isinstance(argument, Spec)]

    @property
    def uniform(self) -> list[Argument]:
        pairs = zip(self.op.operands, self.arguments, strict=True)
        return [argument for name, argument in pairs if name in self.op.uniform]

    @property
    def dtype(self) -> DType:
        """The dtype that the op's page lists."""
        for argument in self.uniform if self.op.uniform else self.arguments:
            if isinstance(argument, Spec):
                return argument.dtype
        dtype: DType = self.keywords.get("dtype") or DType.FP32
        return dtype

    @property
    def scalar(self) -> Scalar | None:
        return next((a for a in self.arguments if isinstance(a, int | float)), None)

    @property
    def reading(self) -> tuple[str, ...]:
        return self.op.reading(self)

    def __str__(self) -> str:
        parts = [
            f"{name}={argument}" if name in self.op.optional and "[" not in name else str(argument)
            for name, argument in zip(self.op.operands, self.arguments, strict=True)
            if argument is not None
        ]
        for name, value in self.keywords.items():
            if name not in self.op.keywords or value != self.op.keywords[name].default:
                single = isinstance(value, tuple) and len(value) == 1
                parts.append(f"{name}={value[0] if single else value}")
        return f"{self.op.name}({', '.join(parts)})"


REGISTRY: dict[str, Op] = {}
PARTS: dict[str, Op] = {}  # Parts of ops. Only an `expand` can call them, with `Builder.place`.


def _declared(name: str) -> Op:
    return PARTS.get(name) or find_op(name)


def declare(op: Op) -> Op:
    REGISTRY[op.name] = op
    return op


def op_names() -> list[str]:
    """The name of every op that can be simulated."""
    return sorted(name for name, op in REGISTRY.items() if op.listed)


def find_op(name: object) -> Op:
    key = str(name).strip().lower().removeprefix("pypto.")
    if key not in REGISTRY:
        raise unknown("op", name, op_names(), "`ascendsim ops` lists them.")
    return REGISTRY[key]


class Term(NamedTuple):
    """One buffer of the sum."""

    name: str
    size_bytes: int
    shape: Shape = ()
    dtype: DType | None = None
    promoted: bool = False

    def __str__(self) -> str:
        if self.dtype is None:
            return f"{self.name} {self.size_bytes:,} B"
        padding = self.size_bytes - prod(self.shape) * self.dtype.size_bytes
        held = f"promoted to {self.dtype}" if self.promoted else self.dtype
        padded = f", {padding:,} B of it row padding" if padding > 0 else ""
        return f"{self.name} {self.size_bytes:,} B ({shape_text(self.shape)} {held}{padded})"


@dataclass(frozen=True, slots=True)
class Footprint:
    """One call on one tile. Only the hungriest instruction counts, so each is listed apart."""

    call: Call
    space: Shape
    reduced: tuple[int, ...]
    tile: Shape  # Clipped to the space.
    device: Device

    def row_bytes(self, dtype: DType, columns: int) -> int:
        return round_up(columns * dtype.size_bytes, self.device.memory.block_bytes)

    def buffer(self, name: str, dtype: DType, shape: Shape | None = None) -> Term:
        shape = shape or self.tile or (1,)
        size_bytes = prod(shape[:-1]) * self.row_bytes(dtype, shape[-1])
        promoted = dtype is DType.FP32 and self.call.dtype is not DType.FP32
        return Term(name, size_bytes, shape, dtype, promoted)

    def working_dtype(self, in_fp32: bool = False) -> DType:
        dtype = self.call.dtype
        narrow = in_fp32 and dtype.size_bytes < 4
        return DType.FP32 if narrow or dtype is DType.BF16 else dtype

    def conversion(self, working: DType) -> list[list[Term]]:
        """The cast that the compiler puts in front, if any."""
        if working is self.call.dtype:
            return []
        return [[self.buffer("input", self.call.dtype), self.buffer("its copy", working)]]
