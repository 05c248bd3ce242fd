"""Holds the matrices of a model's layers narrow, and quantises what they multiply, by token."""

from __future__ import annotations

import re
from collections.abc import Hashable
from typing import Any

import torch

from ascendsim.configs.dtypes import DType
from ascendsim.models.building import torch_dtype
from ascendsim.models.precision import Narrow, Precision
from ascendsim.torch.rows import Row, storage_id


def _narrow_dtype(dtype: DType) -> Any:
    """On the meta device an element of 4 bits takes a byte, and only its name counts."""
    return torch.float4_e2m1fn_x2 if dtype is DType.FP4_E2M1 else torch_dtype(dtype)


def _checkpoint_name(parameter: str) -> str:
    """A class holds all experts in one tensor, and a checkpoint has a module for each."""
    name = parameter.replace("language_model.", "").removesuffix(".weight")
    return re.sub(r"\.experts\.(?=\D)", ".experts.0.", name).replace("0.gate_up_", "0.gate_")


class Quantiser:
    def __init__(self, model: Any, precision: Precision) -> None:
        head = getattr(model.get_output_embeddings(), "weight", None)
        self._weights = {
            storage_id(x): (x, narrow)
            for name, x in model.named_parameters()
            if x is not head and (narrow := precision.of(_checkpoint_name(name)))
        }
        self._wide = precision.dtype
        self._narrow: dict[int, Any] = {}
        self._held_bytes: dict[int, int] = {}
        self._last: tuple[Hashable, Any, Any] = None, None, None  # An input, its codes and scales.

    def held_bytes(self, weight: Any) -> int:
        """Only one that a matmul has read is narrow."""
        return self._held_bytes.get(storage_id(weight), int(weight.nbytes))

    def __call__(self, row: Row) -> list[Row]:
        if row.type not in ("MatMul", "GroupedMatmul"):
            return [row]
        x, w, *bias = row.inputs
        if (key := storage_id(w)) not in self._weights or row.attributes.get("a_trans"):
            return [row]
        whole, narrow = self._weights[key]
        if key not in self._narrow:
            self._narrow[key] = torch.empty_like(whole, dtype=_narrow_dtype(narrow.dtype))
            scales = narrow.scales(x.shape[-1], whole.numel() // x.shape[-1], self._wide)
            self._held_bytes[key] = narrow.dtype.bytes_of(whole.numel()) + scales.size_bytes
        w = self._narrow[key].as_strided(w.shape, w.stride(), w.storage_offset())
        if narrow.inputs:
            return self._on_codes(row, narrow, x, w, bias[0] if bias else None)
        steps = (
            x.shape[-1] // narrow.group if narrow.group and not x.shape[-1] % narrow.group else 1
        )
        scale = x.new_empty(*w.shape[:-2], steps, row.outputs[0].shape[-1])
        if row.type == "GroupedMatmul":
            return [row._replace(inputs=[x, w, scale])]
        inputs = x, w, scale, None, None, None, *bias
        return [row._replace(type="WeightQuantBatchMatmul", inputs=inputs)]

    def _on_codes(self, row: Row, narrow: Narrow, x: Any, w: Any, bias: Any) -> list[Row]:
        rows = []
        # Projections of one input, such as q, k and v, share its codes.
        if self._last[0] != (place := (storage_id(x), x.storage_offset(), x.shape)):
            codes = x.new_empty(x.shape, dtype=torch.int8)
            self._last = place, codes, x.new_empty(x.shape[:-1], dtype=torch.float32)
            rows.append(Row("dynamic_quant", "DynamicQuant", [x], self._last[1:]))
        _, codes, by_token = self._last
        inputs = [codes.view(_narrow_dtype(narrow.dtype)), w]
        if row.type == "GroupedMatmul":
            return [*rows, row._replace(inputs=inputs)]
        inputs += x.new_empty(row.outputs[0].shape[-1], dtype=torch.float32), None, bias, by_token
        return [*rows, row._replace(type="QuantBatchMatmul", inputs=inputs)]
