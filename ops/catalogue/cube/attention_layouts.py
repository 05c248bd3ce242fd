"""How attention's tensors lie in memory, by the names of the library's `input_layout`.

A name lists the axes: Batch, Sequence, Number of heads, Depth of a head, and H for N times D.
After an underscore comes the layout of the result, if that differs.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from ascendsim.ops.ir.op import Keyword, MeaninglessCallError
from ascendsim.ops.ir.options import parse_choice, parse_count
from ascendsim.ops.ir.tensors import Shape, Spec, View, dense_strides

TRAINING_LAYOUTS = "BSND", "BNSD", "BSH", "SBH"
LAYOUTS = *TRAINING_LAYOUTS, "BNSD_BSND"
_BY_TOKEN = "BSND"
_WORDS = {"B": "batch", "S": "tokens", "N": "heads", "D": "head size", "H": "heads x head size"}


def layout_keywords(layouts: tuple[str, ...]) -> dict[str, Keyword]:
    return {
        "layout": Keyword(_BY_TOKEN, partial(parse_choice, choices=layouts)),
        "num_heads": Keyword(None, parse_count),
    }


@dataclass(frozen=True)
class Layout:
    name: str

    @property
    def axes(self) -> str:
        return self.name.partition("_")[0]

    @property
    def result(self) -> Layout:
        return Layout(self.name.rpartition("_")[2])

    @property
    def has_batch_first(self) -> bool:
        return self.axes[0] == "B"

    @property
    def _in_words(self) -> str:
        return f"[{', '.join(_WORDS[axis] for axis in self.axes)}]"

    @property
    def mend(self) -> str:
        """For extents that are wrong as they were read."""
        other = Layout({"BSND": "BNSD", "BSH": "SBH", "SBH": "BSH"}.get(self.axes, _BY_TOKEN))
        return (
            f"layout={self.name} reads {self._in_words}. If the operands are {other._in_words}, "
            f"give layout={other.name}."
        )

    def shape(self, batch: int, tokens: int, heads: int, depth: int) -> Shape:
        extents = {"B": batch, "S": tokens, "N": heads, "D": depth, "H": heads * depth}
        return tuple(extents[axis] for axis in self.axes)

    def with_heads_apart(self, tensor: Spec, heads: int) -> View:
        """With H as two axes. A spec is taken to be dense."""
        if not isinstance(tensor, View):
            tensor = View(tensor.shape, tensor.dtype, tensor.format, 0, dense_strides(tensor.shape))
        if "H" not in self.axes:
            return tensor
        *outer, hidden = tensor.shape
        view = tensor.reshaped((*outer, heads, hidden // heads)) if hidden % heads == 0 else None
        if view is None:
            raise MeaninglessCallError(
                "shape", f"The last axis of {tensor} does not hold {heads:,} equal heads. "
                "Check num_heads.",
            )  # fmt: skip
        return view

    def by_token(self, tensor: Spec, heads: int) -> View:
        """The same elements as [B, S, N, D]."""
        order = map(self.axes.replace("H", "ND").index, _BY_TOKEN)
        return self.with_heads_apart(tensor, heads).permuted(list(order))

    def operands(self, q: Spec, k: Spec, v: Spec, num_heads: int | None) -> tuple[View, ...]:
        """Each as [B, S, N, D]."""
        for tensor in (q, k, v):
            if len(tensor.shape) != len(self.axes):
                raise MeaninglessCallError(
                    "rank", f"layout={self.name} takes {self._in_words}, not {tensor}. Reshape it, "
                    "or give another layout: BSND and BNSD have 4 axes, and BSH and SBH have 3.",
                )  # fmt: skip
        if "H" in self.axes and num_heads is None:
            raise MeaninglessCallError(
                "attr", f"layout={self.name} does not show how many heads q has. Give num_heads."
            )
        queries = self.by_token(q, num_heads or 1)
        *_, heads, depth = queries.shape
        if num_heads not in (None, heads):
            message = f"num_heads is {num_heads:,}, and q has {heads:,}. {self.mend}"
            raise MeaninglessCallError("attr", message)
        if "H" in self.axes and k.shape[-1] % max(1, depth):
            raise MeaninglessCallError(
                "shape", f"The last axis of {k} does not hold whole heads of q's size, {depth:,}. "
                "Check num_heads.",
            )  # fmt: skip
        kv_heads = max(1, k.shape[-1] // max(1, depth))
        return queries, self.by_token(k, kv_heads), self.by_token(v, kv_heads)
