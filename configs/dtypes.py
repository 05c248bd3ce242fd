"""Element types and their many spellings."""

from __future__ import annotations

from enum import StrEnum
from functools import cached_property
from typing import Any

import numpy as np

from ascendsim.configs.errors import InputError, unknown


class DType(StrEnum):
    """An element type. `kind` is f (float), i (signed), u (unsigned) or b (bool)."""

    bits: int
    kind: str
    numpy_name: str

    FP32 = "fp32", 32, "f", "float32"
    FP16 = "fp16", 16, "f", "float16"
    BF16 = "bf16", 16, "f", "bfloat16"
    INT8 = "int8", 8, "i", "int8"
    UINT8 = "uint8", 8, "u", "uint8"
    INT16 = "int16", 16, "i", "int16"
    UINT16 = "uint16", 16, "u", "uint16"
    INT32 = "int32", 32, "i", "int32"
    UINT32 = "uint32", 32, "u", "uint32"
    INT64 = "int64", 64, "i", "int64"
    UINT64 = "uint64", 64, "u", "uint64"
    BOOL = "bool", 8, "b", "bool"
    FP8E4M3 = "fp8e4m3", 8, "f", "float8_e4m3fn"
    FP8E5M2 = "fp8e5m2", 8, "f", "float8_e5m2"
    FP8E8M0 = "fp8e8m0", 8, "f", "float8_e8m0fnu"
    HF8 = "hf8", 8, "f", "hifloat8"
    FP4_E2M1 = "fp4_e2m1", 4, "f", "float4_e2m1fn"
    INT4 = "int4", 4, "i", "int4"

    def __new__(cls, name: str, bits: int, kind: str, numpy_name: str) -> DType:
        member = str.__new__(cls, name)
        member._value_ = name
        member.bits, member.kind, member.numpy_name = bits, kind, numpy_name
        return member

    def __repr__(self) -> str:
        return repr(self.value)

    @cached_property
    def size_bytes(self) -> int:
        """What one element takes on its own, as in an array. The chip packs those of 4 bits."""
        return self.bytes_of(1)

    def bytes_of(self, elements: int) -> int:
        return -(-elements * self.bits // 8)

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is DType.HF8:  # No library has it, so its arrays hold the bytes under its name.
            return np.dtype([(self.numpy_name, np.uint8)])
        if self is DType.BF16 or self.is_low_precision:
            import ml_dtypes  # Slow to import, and a run on specs never gets here.

            found: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.numpy_name))
            return found
        return np.dtype(self.numpy_name)

    @cached_property
    def is_low_precision(self) -> bool:
        """Such types are only moved, cast and multiplied on the cube."""
        return self.bits < (16 if self.kind == "f" else 8)

    @cached_property
    def lanes(self) -> DType:
        """The type whose instructions move this one: sign and truth make no difference."""
        if self.is_low_precision:  # They move as bytes.
            return DType.INT8
        return self if self.kind == "f" else parse_dtype(f"int{self.bits}")

    @cached_property
    def limits(self) -> tuple[float, float]:
        """The lowest and the highest finite value."""
        if self is DType.BOOL:
            return 0, 1
        if self.is_low_precision:
            return _LOW_PRECISION_LIMITS[self]
        if self is DType.BF16:
            highest = (2 - 2.0**-7) * 2.0**127
            return -highest, highest
        if self.kind == "f":
            return float(np.finfo(self.numpy).min), float(np.finfo(self.numpy).max)
        return np.iinfo(self.numpy).min, np.iinfo(self.numpy).max


_LOW_PRECISION_LIMITS = {
    DType.FP8E4M3: (-448.0, 448.0),
    DType.FP8E5M2: (-57344.0, 57344.0),
    DType.FP8E8M0: (2.0**-127, 2.0**127),
    DType.HF8: (-32768.0, 32768.0),
    DType.FP4_E2M1: (-6.0, 6.0),
    DType.INT4: (-8, 7),
}
_SPELLINGS = {
    **{dtype.value: dtype for dtype in DType},
    **{dtype.numpy_name: dtype for dtype in DType},
    "half": DType.FP16,
    "float": DType.FP32,
    "f16": DType.FP16,
    "f32": DType.FP32,
    **dict.fromkeys(("fp8_e4m3", "fp8e4m3fn", "fp8_e4m3fn"), DType.FP8E4M3),
    "fp8_e5m2": DType.FP8E5M2,
    **dict.fromkeys(("fp8_e8m0", "float8_e8m0"), DType.FP8E8M0),
    "hif8": DType.HF8,
    # Packed pairs are the same elements, and a shape here counts elements.
    **dict.fromkeys(("fp4e2m1", "float4_e2m1", "fp4_e2m1x2", "float4_e2m1fn_x2"), DType.FP4_E2M1),
}


def parse_dtype(given: object) -> DType:
    """The dtype for one of our names, a NumPy or torch type, or PyPTO's DT_ spelling."""
    if isinstance(given, DType):
        return given
    if isinstance(given, np.dtype) and given.names == (DType.HF8.numpy_name,):
        return DType.HF8
    name = given.name if isinstance(given, np.dtype) else getattr(given, "__name__", str(given))
    name = name.strip().lower().rpartition(".")[2].removeprefix("dt_")
    if name in _SPELLINGS:
        return _SPELLINGS[name]
    if name in ("float64", "fp64", "double"):
        raise InputError("Ascend cores have no float64. Use fp32, as in x.astype('float32').")
    raise unknown("dtype", name, _SPELLINGS, f"Choose from: {', '.join(DType)}.")


def dtypes(names: str) -> tuple[DType, ...]:
    """The dtypes in a list separated by spaces."""
    return tuple(_SPELLINGS[name] for name in names.split())
