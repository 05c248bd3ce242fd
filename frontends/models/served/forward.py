"""One served step, from the tokens that come in to those that go out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace

from ascendsim.configs.dtypes import DType
from ascendsim.models.asked import Asked
from ascendsim.models.precision import Precision
from ascendsim.models.served.gated_delta import GatedDelta
from ascendsim.models.served.layer import Decoder, Layer, Stream
from ascendsim.models.served.linear import wide_linear
from ascendsim.models.served.writer import Pass, Tensor, Writer

_TELLING_MATRICES = "q_proj", "o_proj", "gate_proj", "experts.0.gate_proj"


def _embedded(w: Writer, model: Decoder, at: Pass) -> Tensor:
    with w.module("model.embed_tokens"):
        table = w.weight("weight", model.vocabulary, model.hidden)
        return w("index_select", table, w.given((at.rows,), DType.INT32), dim=0)


def _through(w: Writer, model: Decoder, layer: Layer, stream: Stream, at: Pass) -> Stream:
    for block in (layer.attention, layer.mlp):
        stream = model.residual.around(w, stream, block, at)
    return stream


def _kind(w: Writer, layer: Layer, number: int) -> Hashable:
    """Layers that are alike, and are quantised alike, launch the same."""
    modules = (layer.attention.module, layer.mlp.module) if w.precision.skipped else ()
    names = (f"model.layers.{number}.{x}.{name}" for x in modules for name in _TELLING_MATRICES)
    return layer, *map(w.precision.of, names)


def _layers(w: Writer, model: Decoder, stream: Stream, at: Pass) -> Stream:
    """A layer finds in L2 what the one before it left, so it is written once for each such pair."""
    numbers: dict[Hashable, int] = {}
    kinds = [numbers.setdefault(_kind(w, x, n), n) for n, x in enumerate(model.layers)]
    pairs = list(zip([None, *kinds], kinds, strict=False))
    counts, parts = Counter(pairs), dict[Hashable, int]()
    for number, (layer, pair) in enumerate(zip(model.layers, pairs, strict=True)):
        if pair not in parts:
            parts[pair] = w.new_part()
            with w.module(f"model.layers.{number}", "model.layers.*", counts[pair]):
                stream = _through(w, model, layer, stream, at)
        w.order.append(parts[pair])
    return stream


def _logits(w: Writer, model: Decoder, x: Tensor, rows: int) -> Tensor:
    """Of so many rows of x."""
    owner = "model.embed_tokens" if model.ties_head else "lm_head"
    with w.module(owner, "lm_head"):
        x = w("index_select", x, w.given((rows,), DType.INT32), dim=0)
        return wide_linear(w, x, "weight", model.vocabulary)


def _sample(w: Writer, logits: Tensor) -> None:
    """The server's default: no top-k or top-p. Its noise is drawn on a second stream."""
    with w.module("sampler"):
        wide = logits if logits.dtype is DType.FP32 else w("cast", logits, out_dtype=DType.FP32)
        odds = w("softmax", wide, dim=-1)
        w("argmax", w("div", odds, w.fresh(odds.shape, odds.dtype), into=(odds,)), dim=-1)


def _draft(w: Writer, model: Decoder, x: Tensor, at: Pass) -> Tensor:
    """One further layer guesses the next token, from the last one and the model's state."""
    layer = max(reversed(model.layers), key=lambda y: not isinstance(y.attention, GatedDelta))
    with w.labelled("drafts"):
        at = w.begin(at.sequences, at.tokens, at.context, decodes=True)
        embedded = _embedded(w, model, at)
        with w.module(f"model.layers.{len(model.layers)}"):
            w.norm(embedded, "enorm")
            x = w.norm(x.view(at.rows, model.hidden), "hnorm")
            both = w("clone", w.fresh((at.rows, 2 * model.hidden)))
            stream = model.residual.widened(w, wide_linear(w, both, "eh_proj", model.hidden))
            x = model.residual.final(w, _through(w, model, layer, stream, at))
        w("argmax", _logits(w, model, x, at.sequences), dim=-1)
    return x


def write_step(
    model: Decoder, precision: Precision, asked: Asked, context: int, tokens: int
) -> Writer:
    w = Writer(precision, asked.is_captured)
    at = w.begin(asked.batch, tokens + asked.draft, context, decodes=tokens == 1)
    w.order.append(w.new_part())
    stream = _layers(w, model, model.residual.widened(w, _embedded(w, model, at)), at)
    w.order.append(w.new_part())
    with w.module("model", "model.norm"):
        x = model.residual.final(w, stream)
    w.end()
    _sample(w, _logits(w, model, x, asked.batch * (1 + asked.draft)))
    if asked.draft:  # The first pass takes all of the step's tokens, and each later one its guess.
        x = _draft(w, model, x, at)
    if asked.draft > 1:
        w.order += [w.new_part()] * (asked.draft - 1)
        _draft(w, model, x, replace(at, tokens=1))
    return w
