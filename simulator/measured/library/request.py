"""One kernel as its caller knows it, and what a rule of the table makes of that."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import InputError, need
from ascendsim.ops.ir.op import Argument
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.tensors import Shape, Spec, broadcast, pad_rank
from ascendsim.simulator.measured.workload import Assumption, Workload

_IN_A_MODEL = Options(cache="in-model", force=True)


@dataclass(frozen=True)
class Request:
    inputs: Sequence[Spec | None]
    outputs: Sequence[Spec]
    attributes: Mapping[str, Any]
    _assumed: list[Assumption] = field(default_factory=list)

    def optional(self, place: int) -> Spec | None:
        """None for an input that is absent or a scalar."""
        x = self.inputs[place] if place < len(self.inputs) else None
        return x if x is not None and x.shape else None

    def input(self, place: int, least_rank: int = 0) -> Spec:
        x = self.inputs[place] if place < len(self.inputs) else None
        if x is None:
            raise InputError(f"input {place + 1} is missing")
        if len(x.shape) < least_rank:
            raise InputError(f"input {place + 1} needs {least_rank} axes or more, and is {x}")
        return x

    @property
    def tensors(self) -> list[Spec]:
        return [x for x in self.inputs if x is not None and x.shape]

    @property
    def floats(self) -> list[Spec]:
        """Without the lists of sizes and axes that some kernels take as inputs."""
        return [x for x in self.tensors if x.dtype.kind == "f"]

    @property
    def output(self) -> Spec:
        if not self.outputs:
            raise InputError("its output is missing")
        return self.outputs[0]

    def alike(self, count: int) -> list[Spec]:
        """The first inputs, which must have one shape."""
        first, *others = (self.input(place) for place in range(count))
        return [first, *(shaped(x, *first.shape) for x in others)]

    def broadcasting(self, count: int) -> list[Spec]:
        """The first inputs, at one rank."""
        operands = [self.input(place) for place in range(count)]
        if (shape := broadcast([x.shape for x in operands])) is None:
            raise InputError("its input shapes do not broadcast")
        return [read_as(x, pad_rank(x.shape, len(shape))) for x in operands]

    def trial(self) -> Request:
        """A copy that goes by the shapes alone, and whose assumptions are forgotten."""
        return Request(self.inputs, self.outputs, {})

    def assume(self, attribute: str, default: Any, text: str) -> Any:
        """The attribute if it is known, and else `default`, which `text` explains."""
        given = self.attributes.get(attribute)
        said = text if given is None else f"{attribute}={_written(given)}, as given"
        self._assumed.append(Assumption(attribute, said, given is not None))
        return default if given is None else given

    def note(self, text: str) -> None:
        """An assumption that no attribute changes."""
        self._assumed.append(Assumption("", text))

    def call(self, op: str, /, *operands: Argument, **keywords: Any) -> Workload:
        pairs = tuple((k, tuple(x) if isinstance(x, list) else x) for k, x in keywords.items())
        return Workload(op, operands, pairs, _IN_A_MODEL, (), tuple(dict.fromkeys(self._assumed)))


Rule = Callable[[Request], Workload]
Rules = Mapping[str, Rule]  # A key is one or more op types, separated by spaces.


def _written(value: Any) -> str:
    """As on the command line."""
    items = value if isinstance(value, tuple | list) else [value]
    text = ",".join(str(x).lower() if isinstance(x, bool) else str(x) for x in items)
    return text if len(text) <= 60 else f"{text[:57]}..."


def as_tuple(given: int | Sequence[int]) -> tuple[int, ...]:
    return (given,) if isinstance(given, int) else tuple(given)


def read_as(x: Spec, shape: Sequence[int], dtype: DType | None = None) -> Spec:
    """`x`, or a part of it, in another shape or dtype. It is still the input that it was."""
    return replace(x, shape=tuple(shape), dtype=dtype or x.dtype, format="ND")


def shaped(x: Spec, *shape: int) -> Spec:
    """The same elements in another shape, in which one extent may be -1."""
    known = 1
    for extent in shape:
        known *= abs(extent)
    fits = known and (x.elements % known == 0 if -1 in shape else x.elements == known)
    need(fits, f"{x} cannot be read as the shape {shape}")
    return read_as(x, tuple(x.elements // known if n == -1 else n for n in shape))


def of_floats(x: Spec) -> Spec:
    need(x.dtype.kind == "f" and not x.dtype.is_low_precision, f"it does not take {x.dtype}")
    return x


def with_an_axis(x: Spec) -> Spec:
    return read_as(x, x.shape or (1,))


def as_rows(x: Spec) -> Spec:
    return shaped(x, -1, *x.shape[-1:] or (1,))


def axis_in(dim: int, shape: Shape) -> int:
    rank = max(1, len(shape))
    need(-rank <= dim < rank, f"dim {dim} is not an axis of {shape}")
    return dim % rank


def changed_axis(before: Shape, after: Shape) -> int:
    """The first on which they differ, or else the last."""
    pairs = enumerate(zip(before, after, strict=False))
    return next((axis for axis, (a, b) in pairs if a != b), -1)
