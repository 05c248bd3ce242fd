"""A decoder layer: its attention and its MLP, and how each joins the residual stream."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Protocol

from ascendsim.configs.dtypes import DType
from ascendsim.models.layouts import Cut
from ascendsim.models.served.writer import Pass, Tensor, Writer
from ascendsim.ops.ir.tensors import ceil_div

Norms = Literal["before", "around", "after"]  # Each block.


class Block(Protocol):
    @property
    def module(self) -> str: ...

    def cuts(self) -> Iterable[Cut]: ...

    def shard(self, tp: int) -> Block:
        """What one of so many dies has of it."""

    def write(self, w: Writer, x: Tensor, at: Pass) -> Tensor: ...


class Stream(NamedTuple):
    """What one block hands the next. The next norm's kernel adds the two."""

    update: Tensor
    residual: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class Residual:
    norms: Norms = "before"
    adds_one: bool = False  # To the weights of each norm, in a kernel of its own.
    copies: int = 1  # With more, hyper-connections mix so many streams.
    iterations: int = 0  # Of the balancing of that mix.

    def widened(self, w: Writer, x: Tensor) -> Stream:
        if self.copies == 1:
            return Stream(x)
        rows, hidden = x.shape
        return Stream(w("expand_clone", x.view(rows, 1, hidden), shape=(rows, self.copies, hidden)))

    def normed(self, w: Writer, stream: Stream, name: str) -> tuple[Tensor, Tensor]:
        """With the sum that it norms."""
        gamma = w.weight(name, stream.update.shape[-1])
        gamma = w("add", gamma, 1) if self.adds_one else gamma
        if stream.residual is None:
            return w("rms_norm", stream.update, gamma), stream.update
        if w.trains:
            total = w("add", stream.update, stream.residual)
            return w("rms_norm", total, gamma), total
        x, total = w.launch("add_rms_norm", stream.update, stream.residual, gamma)
        return x, total

    def final(self, w: Writer, stream: Stream) -> Tensor:
        if self.copies > 1:
            rows, copies, hidden = stream.update.shape
            wide = w("cast", stream.update.view(rows, -1), out_dtype=DType.FP32)
            weight = w.weight("hc_head", copies, copies * hidden, dtype=DType.FP32)
            shares = w("sigmoid", w("matmul", w("rms_norm", wide), weight, b_trans=True))
            mixed = w("mul", wide.view(rows, copies, hidden), shares.view(rows, copies, 1))
            stream = Stream(w("cast", w("sum", mixed, dim=1), out_dtype=w.dtype))
        return self.normed(w, stream, "norm")[0]

    def around(self, w: Writer, stream: Stream, block: Block, at: Pass) -> Stream:
        def run(x: Tensor) -> Tensor:
            with w.module(block.module):
                return block.write(w, x, at)

        before, after = f"before {block.module}", f"after {block.module}"
        if self.copies > 1:
            kept = w("clone", stream.update)
            x, post, comb = self._mixed(w, kept, block.module)
            return Stream(w("hc_post", run(w.norm(x, before)), kept, post, comb))
        if self.norms == "after":
            return Stream(w("add", w.norm(run(stream.update), after), stream.update))
        x, residual = self.normed(w, stream, before)
        x = run(x)
        return Stream(
            self.normed(w, Stream(x), after)[0] if self.norms == "around" else x, residual
        )

    def _mixed(self, w: Writer, x: Tensor, name: str) -> tuple[Tensor, ...]:
        mixes = (2 + self.copies) * self.copies
        shapes = {"fn": (mixes, self.copies * x.shape[2]), "scale": (3,), "base": (mixes,)}
        weights = (w.weight(f"{name} {key}", *n, dtype=DType.FP32) for key, n in shapes.items())
        return w.launch("hc_pre", x, *weights, iterations=self.iterations)


@dataclass(frozen=True)
class Layer:
    attention: Block
    mlp: Block


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """A model, as its blocks."""

    hidden: int
    vocabulary: int
    ties_head: bool
    residual: Residual
    layers: tuple[Layer, ...]
    has_own_draft: bool

    def shard(self, tp: int) -> Decoder:
        shards = {x: Layer(x.attention.shard(tp), x.mlp.shard(tp)) for x in set(self.layers)}
        layers = tuple(shards[x] for x in self.layers)
        return replace(self, vocabulary=ceil_div(self.vocabulary, tp), layers=layers)
