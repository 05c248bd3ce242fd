"""The dense MLP, and the mixture of experts."""

from __future__ import annotations

from dataclasses import dataclass

from ascendsim.configs.dtypes import DType
from ascendsim.models.precision import Narrow
from ascendsim.models.served.linear import (
    Codes,
    linear,
    narrow_weight,
    quantised,
    wide_linear,
)
from ascendsim.models.served.writer import Pass, Tensor, Writer
from ascendsim.ops.ir.tensors import Spec


@dataclass(frozen=True, kw_only=True)
class Dense:
    module: str = "mlp"
    width: int
    activation: str = "swiglu"
    bias: bool = False

    def write(self, w: Writer, x: Tensor, at: Pass) -> Tensor:
        both = linear(w, x, "gate_proj", 2 * self.width, self.bias)
        return linear(w, w(self.activation, both, dim=-1), "down_proj", x.shape[1], self.bias)


def group_sizes(experts: int, top: int, tokens: int) -> tuple[int, ...]:
    """Each token picks `top` experts at random. Those that get any, on average, share evenly."""
    rows = tokens * top
    used = min(rows, max(top, round(experts * (1 - (1 - top / experts) ** tokens))))
    return (*(rows // used + (n < rows % used) for n in range(used)), *[0] * (experts - used))


@dataclass(frozen=True, kw_only=True)
class Experts:
    module: str = "mlp"
    count: int
    top: int
    width: int
    score: str  # softmax or sigmoid.
    activation: str = "swiglu"
    bias: bool = False
    routes_in_fp32: bool = False
    shared: Dense | None = None
    gates_shared: bool = False
    norms_branches: bool = False  # As in Gemma 4: before the router, and round each branch.

    def write(self, w: Writer, x: Tensor, at: Pass) -> Tensor:
        with w.module("gate"):
            weights, chosen = self._route(w, x)
        with w.module("experts"):
            given = w.norm(x, "before") if self.norms_branches else x
            routed = self._routed(w, given, weights, chosen)
            routed = w.norm(routed, "after") if self.norms_branches else routed
        if self.shared is None:
            return routed
        with w.module(self.shared.module):
            shared = self.shared.write(w, x, at)
            shared = w.norm(shared, "after") if self.norms_branches else shared
            if self.gates_shared:
                shared = w("mul", shared, w("sigmoid", wide_linear(w, x, "gate", 1)))
            return w("add", routed, shared)

    def _route(self, w: Writer, x: Tensor) -> tuple[Tensor, ...]:
        x = w.norm(x, "scale") if self.norms_branches else x
        x = w("cast", x, out_dtype=DType.FP32) if self.routes_in_fp32 and x.dtype.bits < 32 else x
        logits = wide_linear(w, x, "weight", self.count, self.bias)
        steering = w.given((self.count,), logits.dtype) if self.score == "sigmoid" else None
        return w.launch("moe_gating", logits, steering, k=self.top, score=self.score)

    def _routed(self, w: Writer, x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        (tokens, hidden), narrow = x.shape, w.precision.of(w.name_of("0.gate_proj"))
        sizes, rows = group_sizes(self.count, self.top, tokens), tokens * self.top
        given: Tensor | Codes
        if narrow and narrow.inputs is DType.INT8:
            values, scales, order = w.launch("moe_permute_quant", x, chosen, routed=rows)
            given = Codes(values, scales)
        else:
            given, order = w.launch("moe_permute", x, chosen, routed=rows)
        is_fusable = self.activation == "swiglu" and not self.bias
        if narrow and narrow.dtype is DType.INT8 and isinstance(given, Codes) and is_fusable:
            weight, scales = self._narrow(w, "gate_up_proj", narrow, hidden, 2 * self.width)
            operands = given.values, weight, scales, given.scales
            given = Codes(*w.launch("grouped_swiglu_quant", *operands, group_sizes=sizes))
        else:
            both = self._product(w, given, "gate_up_proj", narrow, 2 * self.width, sizes)
            given = w(self.activation, both, dim=-1)
        results = self._product(w, given, "down_proj", narrow, hidden, sizes)
        return w("moe_unpermute", results, order.view(tokens, self.top), weights)

    def _narrow(
        self, w: Writer, name: str, narrow: Narrow, depth: int, columns: int
    ) -> tuple[Tensor, Tensor]:
        """With their scales."""
        each = narrow.scales(depth, columns, w.dtype)
        weight = narrow_weight(w, name, narrow, self.count, depth, columns)
        return weight, w.scales(name, Spec((self.count, *each.shape), each.dtype))

    def _product(
        self,
        w: Writer,
        x: Tensor | Codes,
        name: str,
        narrow: Narrow | None,
        columns: int,
        sizes: tuple[int, ...],
    ) -> Tensor:
        if narrow and narrow.inputs and isinstance(x, Tensor):
            # Experts of 4 bits take their inputs in 8.
            x = quantised(w, x, DType.FP8E4M3 if narrow.inputs.kind == "f" else narrow.inputs)
        rows = x.values if isinstance(x, Codes) else x
        bias = w.weight(f"{name} bias", self.count, columns) if self.bias else None
        common = {"bias": bias, "group_sizes": sizes, "out_dtype": w.dtype}
        if narrow is None:
            weight = w.weight(name, self.count, rows.shape[1], columns)
            return w("grouped_matmul", rows, weight, **common)
        weight, scales = self._narrow(w, name, narrow, rows.shape[1], columns)
        if not isinstance(x, Codes):
            return w("grouped_matmul", rows, weight, scale=scales, **common)
        if narrow.dtype.kind == "f":
            return w("grouped_matmul", rows, weight, scale_a=x.scales, scale_b=scales, **common)
        return w("grouped_matmul", rows, weight, scale=scales, token_scale=x.scales, **common)
