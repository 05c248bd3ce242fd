"""The dense MLP."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ascendsim.configs.dtypes import DType
from ascendsim.models.layouts import Cut
from ascendsim.models.served.linear import Codes, joined, linear
from ascendsim.models.served.peers import gathered, summed
from ascendsim.models.served.writer import Pass, Tensor, Writer


@dataclass(frozen=True, kw_only=True)
class Dense:
    module: str = "mlp"
    width: int
    activation: str = "swiglu"
    bias: bool = False

    def cuts(self) -> list[Cut]:
        return [Cut("columns of an MLP", self.width)]

    def shard(self, tp: int) -> Dense:
        return replace(self, width=self.width // tp)

    def write(self, w: Writer, x: Tensor, at: Pass) -> Tensor:
        return summed(w, self.term(w, gathered(w, x)))

    def term(self, w: Writer, x: Tensor, is_shared_expert: bool = False) -> Tensor:
        """This die's, of the sum over its tensor-parallel group."""
        both = joined(w, x, dict.fromkeys(("gate_proj", "up_proj"), self.width), self.bias)
        takes_int8 = (down := w.narrow("down_proj")) and down.inputs is DType.INT8
        if is_shared_expert and takes_int8 and self.activation == "swiglu":
            inner: Tensor | Codes = Codes(*w.launch("swiglu_quant", both))
        else:
            inner = w(self.activation, both, dim=-1)
        return linear(w, inner, "down_proj", x.shape[1], self.bias)
