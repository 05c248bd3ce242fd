"""The linear attention of Qwen3-Next and Qwen3.5, which keeps a state in place of keys."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from ascendsim.configs.dtypes import DType
from ascendsim.models.layouts import Cut
from ascendsim.models.served.linear import joined, linear, wide_linear
from ascendsim.models.served.peers import gathered, summed
from ascendsim.models.served.writer import Pass, Tensor, Writer


@dataclass(frozen=True, kw_only=True)
class GatedDelta:
    module: ClassVar[str] = "linear_attn"

    key_heads: int
    value_heads: int
    key_depth: int
    value_depth: int
    taps: int
    has_wide_state: bool  # In fp32.
    has_one_matrix: bool  # For q, k, v and the gate z.

    def cuts(self) -> list[Cut]:
        return [
            Cut("key heads of its linear attention", self.key_heads),
            Cut("value heads of its linear attention", self.value_heads),
        ]

    def shard(self, tp: int) -> GatedDelta:
        return replace(self, key_heads=self.key_heads // tp, value_heads=self.value_heads // tp)

    def write(self, w: Writer, x: Tensor, at: Pass) -> Tensor:
        keys, values = self.key_heads * self.key_depth, self.value_heads * self.value_depth
        x, columns = gathered(w, x), {"in_proj_qkv": 2 * keys + values, "in_proj_z": values}
        columns = {"in_proj_qkvz": sum(columns.values())} if self.has_one_matrix else columns
        qkvz = joined(w, x, columns)
        ba = wide_linear(w, x, "in_proj_b", 2 * self.value_heads)
        b, a = (w.columns(ba, self.value_heads) for _ in range(2))
        z, mixed = w.columns(qkvz, values), w("zeros", size=(at.rows, values), dtype=w.dtype)
        with w.between_graphs():
            qkv = self._convolved(w, at, w.columns(qkvz, 2 * keys + values))
            q, k, v = (w.columns(qkv, n) for n in (keys, keys, values))
            rates = (w.weight(name, self.value_heads) for name in ("A_log", "dt_bias"))
            gates = w.launch("delta_gates", a, b, *rates, triton=True)
            q, k = (w("l2_norm", y.view(-1, self.key_depth), triton=True) for y in (q, k))
            scanned = self._scan(w, at, q, k, v, *gates)
            w("clone", scanned.view(-1, values), into=(mixed,))
        rows, gate = (y.view(-1, self.value_depth) for y in (mixed, z))
        mixed = w("gated_rms_norm", rows, gate, w.weight("norm", self.value_depth), triton=True)
        return summed(w, linear(w, mixed.view(at.rows, values), "out_proj", x.shape[1]))

    def _convolved(self, w: Writer, at: Pass, qkv: Tensor) -> Tensor:
        channels = qkv.shape[1]
        state = w.state("conv state", (at.sequences, self.taps - 1, channels), w.dtype)
        weight, tokens = w.weight("conv1d", self.taps, channels), at.by_sequence(qkv, channels)
        return w("causal_conv1d", tokens, weight, state, into=(None, state)).view(-1, channels)

    def _scan(self, w: Writer, at: Pass, q: Tensor, k: Tensor, v: Tensor, *gates: Tensor) -> Tensor:
        shape = at.sequences, self.value_heads, self.value_depth, self.key_depth
        dtype = DType.FP32 if self.has_wide_state else w.dtype
        state = w.state("state", shape, dtype)
        operands = (
            *(at.by_sequence(y, self.key_heads, self.key_depth) for y in (q, k)),
            at.by_sequence(v, self.value_heads, self.value_depth),
            *(at.by_sequence(y, self.value_heads) for y in gates),
        )
        if at.decodes:
            # It keeps the state after each token, to go back to if a draft is rejected.
            w.state("later states", (at.tokens - 1, *shape), dtype)
            how: dict[str, Any] = {"into": (None, state), "every_state": at.tokens > 1}
            return w("recurrent_gated_delta_rule", *operands, state, **how)
        # The states are gathered, those of new sequences are cleared, and the kernel takes 16 bits.
        cleared = w("mul", w("clone", state), 0, triton=True)
        narrow = w("cast", cleared, out_dtype=w.dtype) if dtype is not w.dtype else cleared
        mixed, new = w.launch("chunk_gated_delta_rule", *operands, narrow)
        w("clone", w("cast", new, out_dtype=dtype) if dtype is not w.dtype else new, into=(state,))
        return mixed
