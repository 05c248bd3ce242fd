"""The collectives among the dies of a layout."""

from __future__ import annotations

from typing import Any, Literal

from ascendsim.models.served.writer import Tensor, Writer

Group = Literal["tp", "dp", "ep"]


def among(w: Writer, group: Group, op: str, x: Tensor, *more: Tensor, **keywords: Any) -> Tensor:
    """A server is taken to run its collectives on the vector cores, as its guides advise."""
    if (dies := getattr(w.layout, group)) == 1:
        return x
    stride = w.layout.tp if group == "dp" else 1
    return w(op, x, *more, dies=dies, stride=stride, aiv=not w.trains, **keywords)


def gathered(w: Writer, x: Tensor) -> Tensor:
    """A block's input. Between the blocks of a trainer, each die has only its share of the rows."""
    return among(w, "tp", "all_gather", x) if w.trains else x


def summed(w: Writer, x: Tensor) -> Tensor:
    """A block's output, of which each die has computed a term."""
    return among(w, "tp", "reduce_scatter" if w.trains else "all_reduce", x)


def send_on(w: Writer, x: Tensor, boundary: int) -> None:
    """To the die's counterpart in the stage that lies across the boundary with this number."""
    apart = w.layout.tp * w.layout.dp
    rank = boundary * apart
    # A boundary at a round number is also one between servers, however small a stage is.
    stride = max(apart, min(rank & -rank, w.system.dies // 2))
    with w.labelled("pipeline"):
        w("send", x, stride=stride, aiv=not w.trains, overlaps=True)
