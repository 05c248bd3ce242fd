"""Holds the matrices of a model's layers in 8 bits, and quantises what they multiply, by token."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

import torch

from ascendsim.torch.rows import Row, storage_id

NARROW = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}


class Quantiser:
    def __init__(self, weights: Iterable[Any], dtype: Any) -> None:
        self._weights, self._dtype = {storage_id(x): x for x in weights}, dtype
        self._narrow: dict[int, Any] = {}
        self._last: tuple[Hashable, Any, Any] = None, None, None  # An input, its codes and scales.

    def held(self, weight: Any) -> Any:
        """Only one that a matmul has read is narrow."""
        return self._narrow.get(storage_id(weight), weight)

    def __call__(self, row: Row) -> list[Row]:
        if row.type not in ("MatMul", "GroupedMatmul"):
            return [row]
        x, w, *bias = row.inputs
        if (key := storage_id(w)) not in self._weights or row.attributes.get("a_trans"):
            return [row]
        if key not in self._narrow:
            self._narrow[key] = torch.empty_like(self._weights[key], dtype=self._dtype)
        rows = []
        # Projections of one input, such as q, k and v, share its codes.
        if self._last[0] != (place := (storage_id(x), x.storage_offset(), x.shape)):
            codes = x.new_empty(x.shape, dtype=torch.int8)
            self._last = place, codes, x.new_empty(x.shape[:-1], dtype=torch.float32)
            rows.append(Row("dynamic_quant", "DynamicQuant", [x], self._last[1:]))
        _, codes, by_token = self._last
        narrow = self._narrow[key].as_strided(w.shape, w.stride(), w.storage_offset())
        inputs = [codes.view(self._dtype), narrow]
        if row.type == "GroupedMatmul":
            return [*rows, row._replace(inputs=inputs)]
        scale = x.new_empty(row.outputs[0].shape[-1], dtype=torch.float32)
        inputs += scale, None, bias[0] if bias else None, by_token
        return [*rows, row._replace(type="QuantBatchMatmul", inputs=inputs)]
