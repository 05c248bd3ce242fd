"""The mixture of experts."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from ascendsim.configs.dtypes import DType
from ascendsim.models.layouts import Cut
from ascendsim.models.precision import Narrow
from ascendsim.models.served.dispatch import (
    Routed,
    Way,
    by_exchanging,
    by_fused_kernels,
    by_permuting,
    group_sizes,
    way_of,
)
from ascendsim.models.served.linear import Codes, narrow_weights, quantised, wide_linear
from ascendsim.models.served.mlp import Dense
from ascendsim.models.served.peers import among, gathered, summed
from ascendsim.models.served.writer import Pass, Tensor, Writer
from ascendsim.ops.ir.tensors import ceil_div
from ascendsim.reports.summary.model import Layout

_WAYS = {"all_gather": by_permuting, "fused": by_fused_kernels, "all_to_all": by_exchanging}


def _slices(layout: Layout, trains: bool) -> int:
    """Of each expert. Where experts are not spread, a server cuts them over a whole stage."""
    return 1 if layout.ep > 1 else layout.tp * (1 if trains else layout.dp)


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

    def cuts(self) -> list[Cut]:
        return [Cut("columns of its shared expert", self.shared.width)] if self.shared else []

    def broken_rule(self, layout: Layout, trains: bool) -> str:
        if self.count % layout.ep:
            return f"ep must divide the {self.count:,} experts"
        if self.width % _slices(layout, trains):
            dies = "tp" if trains or layout.dp == 1 else "tp x dp"
            return f"with no --ep, {dies} must divide the {self.width:,} columns of an expert"
        return ""

    def shard(self, tp: int) -> Experts:
        return replace(self, shared=self.shared and self.shared.shard(tp))

    def write(self, w: Writer, x: Tensor, at: Pass) -> Tensor:
        way = way_of(w, at, self.count, self.top)
        if way == "all_gather":  # Routed and shared terms are summed over tp together.
            x = gathered(w, x)
            routed = self._routed(w, x, at, way)
            return summed(w, w("add", routed, self._shared(w, x)) if self.shared else routed)
        routed = self._routed(w, x.view(ceil_div(at.rows, w.layout.tp), x.shape[1]), at, way)
        routed = routed if w.trains else among(w, "tp", "all_gather", routed).view(*x.shape)
        if self.shared is None:
            return routed
        return w("add", routed, summed(w, self._shared(w, gathered(w, x))))

    def _shared(self, w: Writer, x: Tensor) -> Tensor:
        assert self.shared is not None
        with w.module(self.shared.module):
            shared = self.shared.term(w, x, is_shared_expert=True)
            shared = w.norm(shared, "after") if self.norms_branches else shared
            if self.gates_shared:
                shared = w("mul", shared, w("sigmoid", wide_linear(w, x, "gate", 1)))
            return shared

    def _routed(self, w: Writer, x: Tensor, at: Pass, way: Way) -> Tensor:
        pools = way == "all_gather" and not w.trains  # All replicas' tokens.

        def pooled(op: str, tensor: Tensor) -> Tensor:
            return among(w, "dp", op, tensor) if pools else tensor

        with w.module("gate"):
            logits = pooled("all_gather", self._logits(w, x))
            steering = w.given((self.count,), logits.dtype) if self.score == "sigmoid" else None
            weights, chosen = w.launch("moe_gating", logits, steering, k=self.top, score=self.score)
        with w.module("experts"):
            x = pooled("all_gather", w.norm(x, "before") if self.norms_branches else x)
            tokens = x.shape[0]
            if way != "all_gather":  # Padding is not sent.
                tokens = min(tokens * w.layout.ep, at.in_all)
            sizes = group_sizes(self.count, self.top, tokens, at.in_all, w.layout.ep)
            codes = _codes(w.narrow("0.gate_proj"))
            routed = Routed(x, chosen, weights, self.count, sum(sizes), codes)
            x = pooled("reduce_scatter", _WAYS[way](w, routed, partial(self._own, w, sizes)))
            return w.norm(x, "after") if self.norms_branches else x

    def _logits(self, w: Writer, x: Tensor) -> Tensor:
        x = w.norm(x, "scale") if self.norms_branches else x
        x = w("cast", x, out_dtype=DType.FP32) if self.routes_in_fp32 and x.dtype.bits < 32 else x
        return wide_linear(w, x, "weight", self.count, self.bias)

    def _own(self, w: Writer, sizes: tuple[int, ...], x: Tensor | Codes) -> Tensor:
        """What the die's experts make of their rows."""
        hidden = (x.values if isinstance(x, Codes) else x).shape[1]
        first, last = w.narrow("0.gate_proj"), w.narrow("0.down_proj")
        columns = 2 * self.width // _slices(w.layout, w.trains)
        is_fusable = self.activation == "swiglu" and not self.bias and first == last
        if first and first.dtype is DType.INT8 and isinstance(x, Codes) and is_fusable:
            weight, scales, _ = narrow_weights(
                w, "gate_up_proj", first, len(sizes), hidden, columns
            )
            operands = x.values, weight, scales, x.scales
            x = Codes(*w.launch("grouped_swiglu_quant", *operands, group_sizes=sizes))
        else:
            both = self._product(w, x, "gate_up_proj", first, columns, sizes)
            x = w(self.activation, both, dim=-1)
        return self._product(w, x, "down_proj", last, hidden, sizes)

    def _product(
        self,
        w: Writer,
        x: Tensor | Codes,
        name: str,
        narrow: Narrow | None,
        columns: int,
        sizes: tuple[int, ...],
    ) -> Tensor:
        if (codes := _codes(narrow)) and isinstance(x, Tensor):
            x = quantised(w, x, codes)
        rows = x.values if isinstance(x, Codes) else x
        bias = w.weight(f"{name} bias", len(sizes), columns) if self.bias else None
        common = {"bias": bias, "group_sizes": sizes, "out_dtype": w.dtype}
        if narrow is None:
            weight = w.weight(name, len(sizes), rows.shape[1], columns)
            return w("grouped_matmul", rows, weight, **common)
        weight, scales, layout = narrow_weights(w, name, narrow, len(sizes), rows.shape[1], columns)
        common |= layout
        if not isinstance(x, Codes):
            return w("grouped_matmul", rows, weight, scale=scales, **common)
        if narrow.dtype.kind == "f":
            return w("grouped_matmul", rows, weight, scale_a=x.scales, scale_b=scales, **common)
        return w("grouped_matmul", rows, weight, scale=scales, token_scale=x.scales, **common)


def _codes(narrow: Narrow | None) -> DType | None:
    """What experts take their inputs in, unless that is wide. Those of 4 bits take 8."""
    inputs = narrow.inputs if narrow else None
    return DType.FP8E4M3 if inputs and inputs.kind == "f" else inputs
