"""`triton.language`, in the dialect of Triton-Ascend. Its functions write a kernel's code."""

from __future__ import annotations

from typing import Any

from ascendsim.triton.failures import NotModelledError
from ascendsim.triton.language import directives, math, memory, random, reductions, shapes
from ascendsim.triton.language.tensors import METHODS, cast, tensor, to_tensor
from ascendsim.triton.language.types import PropagateNan, constexpr, dtype, pointer_type

__all__ = [
    "PropagateNan",
    "cast",
    "constexpr",
    "dtype",
    "math",
    "pointer_type",
    "tensor",
    "to_tensor",
]

FUNCTIONS: dict[str, Any] = math.IN_TL | {"cast": cast}
for _module in (directives, memory, random, reductions, shapes):
    FUNCTIONS |= {name: getattr(_module, name) for name in _module.__all__}
METHODS.update(FUNCTIONS)

TYPES = {name: dtype(name) for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")}
TYPES |= {f"float{bits}": dtype(f"fp{bits}") for bits in (16, 32, 64)}
TYPES |= {f"float8{kind}": dtype(f"fp8{kind}") for kind in ("e4nv", "e5", "e4b8", "e4b15", "e5b16")}
TYPES |= {"int1": dtype("int1"), "bfloat16": dtype("bf16")}
globals().update(FUNCTIONS, **TYPES)

const = block_type = tensor  # Only annotations name these.
TRITON_MAX_TENSOR_NUMEL = 1 << 20


def get_int_dtype(bitwidth: int, signed: bool) -> dtype:
    return dtype(f"{'int' if signed or bitwidth == 1 else 'uint'}{bitwidth}")


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    raise NotModelledError.of("triton.language", name, FUNCTIONS)
