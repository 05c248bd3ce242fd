"""The forward pass through the stages, from the tokens that come in to the last layer's output."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from functools import cache
from itertools import accumulate, pairwise

from ascendsim.configs.dtypes import DType
from ascendsim.models.served.layer import Decoder, Layer, Stream
from ascendsim.models.served.peers import send_on, summed
from ascendsim.models.served.writer import Pass, Tensor, Writer


def stage_layers(layers: int, stages: int) -> list[range]:
    """As in vLLM, layers that are left over go to the stages before the last."""
    each, more = divmod(layers, stages)
    counts = (each + (stages - 1 - more <= n < stages - 1) for n in range(stages))
    return [range(*ends) for ends in pairwise(accumulate(counts, initial=0))]


def embedded(w: Writer, model: Decoder, at: Pass) -> Tensor:
    """A die looks up the tokens in its share of the vocabulary, and zeroes the others."""
    with w.module("model.embed_tokens"):
        table = w.weight("weight", model.vocabulary, model.hidden)
        x = w("index_select", table, w.given((at.rows,), DType.INT32), dim=0)
        return summed(w, w("mul", x, w.given((at.rows, 1)))) if w.layout.tp > 1 else x


def through(w: Writer, model: Decoder, layer: Layer, stream: Stream, at: Pass) -> Stream:
    for block in (layer.attention, layer.mlp):
        stream = model.residual.around(w, stream, block, at)
    return stream


def head_module(model: Decoder) -> str:
    return "model.embed_tokens" if model.ties_head else "lm_head"


def _kinds(w: Writer, model: Decoder, stream: Stream, at: Pass) -> Iterator[Hashable]:
    """Layers that are alike, and are quantised alike, launch the same."""

    @cache
    def matrices(layer: Layer) -> list[str]:
        trial = Writer(w.precision, w.asked, w.layout, w.system)
        through(trial, model, layer, stream, at)
        return list(trial.matrices)

    for number, layer in enumerate(model.layers):
        names = matrices(layer) if w.precision.varies else ()
        yield layer, *(w.precision.of(f"model.layers.{number}.{name}") for name in names)


def write_forward(w: Writer, model: Decoder, at: Pass) -> tuple[list[list[int]], Tensor]:
    """Each stage's parts, and the normed output. The last part is still open for the head.

    A layer finds in L2 what the one before it left, so it is written once for each such pair.
    """
    entry = w.new_part()
    stream, numbers = model.residual.widened(w, embedded(w, model, at)), dict[Hashable, int]()
    kinds = [numbers.setdefault(x, n) for n, x in enumerate(_kinds(w, model, stream, at))]
    pairs, parts = list(pairwise([None, *kinds])), dict[Hashable, int]()
    for number, (layer, pair) in enumerate(zip(model.layers, pairs, strict=True)):
        if pair not in parts:
            parts[pair] = w.new_part()
            with w.module(f"model.layers.{number}", "model.layers.*"):
                stream = through(w, model, layer, stream, at)
    stages = [[parts[pairs[n]] for n in own] for own in stage_layers(len(pairs), w.layout.pp)]
    stages[0].insert(0, entry)
    for boundary, stage in enumerate(stages[:-1], 1):
        stage.append(w.new_part())
        # A server passes the update and the residual apart, and a trainer their sum.
        for x in filter(None, stream[: 1 if w.trains else 2]):
            send_on(w, x, boundary)
        w.new_stage()
    stages[-1].append(w.new_part())
    with w.module("model", "model.norm"):
        return stages, model.residual.final(w, stream)
