"""Triton's types, and its rules for promoting them."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Any

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import InputError, excerpt

_KINDS = "buf"  # In the order in which a Python number of that kind gives way to a tensor.


@dataclass(frozen=True)
class dtype:
    name: str

    @property
    def held_as(self) -> DType:
        if self.name not in _HELD_AS:
            raise InputError(f"Ascend cores have no {self.name}. Use tl.float32.")
        return _HELD_AS[self.name]

    @property
    def scalar(self) -> dtype:
        return self

    @property
    def primitive_bitwidth(self) -> int:
        return {"int1": 1, "fp64": 64}.get(self.name) or self.held_as.bits

    int_bitwidth = primitive_bitwidth

    @property
    def itemsize(self) -> int:
        return max(1, self.primitive_bitwidth // 8)

    def get_int_max_value(self) -> int:
        return int(self.held_as.limits[1])

    def get_int_min_value(self) -> int:
        return int(self.held_as.limits[0])

    def __getattr__(self, question: str) -> Any:
        """Such as is_floating() or is_fp16()."""
        asked = question.removeprefix("is_")
        if asked == question:
            raise AttributeError(f"a dtype has no {question}")
        return lambda: self.name.startswith(_FAMILIES.get(asked, ())) or asked == self.name

    def __repr__(self) -> str:
        return self.name


_FAMILIES: dict[str, str | tuple[str, ...]] = {
    "floating": ("fp", "bf"), "standard_floating": ("fp16", "fp32", "fp64", "bf"), "fp8": "fp8",
    "int": ("int", "uint"), "int_signed": "int", "int_unsigned": "uint", "ptr": "pointer",
}  # fmt: skip
_HELD_AS: dict[str, DType] = {
    x.value: x for x in DType if not x.is_low_precision and x is not DType.BOOL
}
_HELD_AS |= {"int1": DType.BOOL, "fp8e4nv": DType.FP8E4M3, "fp8e5": DType.FP8E5M2}
DTYPES = {held: dtype(name) for name, held in _HELD_AS.items()}


class pointer_type(dtype):
    element_ty: dtype

    def __init__(self, element_ty: dtype, address_space: int = 1, const: bool = False) -> None:
        super().__init__(f"pointer<{element_ty}>")
        object.__setattr__(self, "element_ty", element_ty)

    @property
    def held_as(self) -> DType:
        return DType.INT64


class constexpr:
    """Marks a parameter or a global as known when the kernel is compiled.

    Inside a kernel such a value is a plain Python object.
    """

    def __init__(self, value: Any) -> None:
        self.value = unwrapped(value)

    def __eq__(self, other: object) -> bool:
        return bool(self.value == unwrapped(other))

    def __hash__(self) -> int:
        return hash(self.value)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __index__(self) -> int:
        return int(self.value)

    def __repr__(self) -> str:
        return f"constexpr[{self.value!r}]"


def _forwarding(name: str) -> Any:
    return lambda self, *others: getattr(self.value, name)(*map(unwrapped, others))


for _name in "add sub mul truediv floordiv mod pow lshift rshift and or xor".split():
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(constexpr, _method, _forwarding(_method))
for _name in "lt le gt ge neg float".split():
    setattr(constexpr, f"__{_name}__", _forwarding(f"__{_name}__"))


def unwrapped(given: Any) -> Any:
    return given.value if isinstance(given, constexpr) else given


class PropagateNan(Enum):
    NONE = 0
    ALL = 1


def need_dtype(given: Any) -> dtype:
    if not isinstance(given, dtype):
        raise InputError(f"{excerpt(given)} is no Triton dtype. Give one such as tl.float32.")
    return given


def type_of_number(number: bool | float) -> DType:
    if isinstance(number, bool):
        return DType.BOOL
    if isinstance(number, float):
        return DType.FP32
    for held in (DType.INT32, DType.UINT32, DType.INT64, DType.UINT64):
        if held.limits[0] <= number <= held.limits[1]:
            return held
    raise InputError(f"{excerpt(number)} does not fit into 64 bits.")


def _rank_of_kind(held: DType) -> int:
    return _KINDS.index(held.kind.replace("i", "u"))


def promoted(a: DType, b: DType, is_weak: tuple[bool, bool], divides: bool = False) -> DType:
    """A Python number is weak: it takes the other operand's type, unless its kind is higher."""
    if is_weak[0] != is_weak[1]:
        weak, strong = (a, b) if is_weak[0] else (b, a)
        a, b = (strong, strong) if _rank_of_kind(weak) <= _rank_of_kind(strong) else (a, b)
    if "f" in (a.kind, b.kind):
        if divides or DType.FP32 in (a, b):
            return DType.FP32
        if a is b:
            return a
        return DType.FP32 if DType.BF16 in (a, b) and DType.FP16 not in (a, b) else DType.FP16
    # Of equal width, the unsigned one wins.
    return max(a, b, key=lambda x: (x is not DType.BOOL, x.bits, x.kind == "u"))
