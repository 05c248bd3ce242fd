"""The dense MLP."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ascendsim.models.layouts import Cut
from ascendsim.models.served.linear import joined, linear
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

    def term(self, w: Writer, x: Tensor) -> Tensor:
        """This die's, of the sum over its tensor-parallel group."""
        both = joined(w, x, dict.fromkeys(("gate_proj", "up_proj"), self.width), self.bias)
        return linear(w, w(self.activation, both, dim=-1), "down_proj", x.shape[1], self.bias)
