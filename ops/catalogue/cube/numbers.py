"""Keywords that are lists of whole numbers, such as lengths: timing needs them without values."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from ascendsim.configs.errors import InputError, excerpt
from ascendsim.ops.ir.op import Keyword
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.tensors import Shape, Spec, shape_text

_SHOWN = 8


@dataclass(frozen=True)
class Numbers:
    shape: Shape
    data: bytes

    @property
    def values(self) -> Array:
        return np.frombuffer(self.data, np.int64).reshape(self.shape)

    def __str__(self) -> str:
        if len(self.shape) == 1 and self.shape[0] <= _SHOWN:
            return str(self.values.tolist())
        return f"<{shape_text(self.shape)} numbers>"


def numbers_keyword(rank: int, example: str, required: bool = False) -> Keyword:
    def parse(name: str, given: Any) -> Numbers:
        if isinstance(given, Numbers):
            return given
        if isinstance(given, Spec):
            raise InputError(f"{name} steers the work, so give its numbers and not only its shape.")
        with suppress(ValueError, TypeError):
            values = np.array(given.tolist() if hasattr(given, "tolist") else given, ndmin=rank)
            if values.ndim == rank and values.size and values.dtype.kind in "iu":
                return Numbers(values.shape, values.astype(np.int64).tobytes())
        raise InputError(f"{name} must be whole numbers, such as {example}, not {excerpt(given)}.")

    return Keyword(None, parse, required)
