"""One served step: the forward pass, the head, sampling and any drafts."""

from __future__ import annotations

from dataclasses import replace

from ascendsim.configs.dtypes import DType
from ascendsim.models.served.forward import embedded, head_module, through, write_forward
from ascendsim.models.served.gated_delta import GatedDelta
from ascendsim.models.served.layer import Decoder
from ascendsim.models.served.linear import wide_linear
from ascendsim.models.served.peers import among
from ascendsim.models.served.writer import Pass, Tensor, Writer
from ascendsim.ops.ir.trace import Course, Pipeline


def _logits(w: Writer, model: Decoder, x: Tensor, rows: int) -> Tensor:
    """Of so many rows of x."""
    with w.module(head_module(model), "lm_head"):
        x = w("index_select", x, w.given((rows,), DType.INT32), dim=0)
        x = wide_linear(w, x, "weight", model.vocabulary)
        if w.layout.tp == 1:
            return x
        # The shares arrive one after another, and a copy puts each row's together.
        return w("clone", among(w, "tp", "all_gather", x)).view(rows, -1)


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
        tokens = embedded(w, model, at)
        with w.module(f"model.layers.{len(model.layers)}"):
            w.norm(tokens, "enorm")
            x = w.norm(x.view(at.rows, model.hidden), "hnorm")
            both = w("clone", w.fresh((at.rows, 2 * model.hidden)))
            stream = model.residual.widened(w, wide_linear(w, both, "eh_proj", model.hidden))
            x = model.residual.final(w, through(w, model, layer, stream, at))
        w("argmax", _logits(w, model, x, at.sequences), dim=-1)
    return x


def write_serving(w: Writer, model: Decoder, context: int, tokens: int) -> None:
    drafts, (micro_batches, sequences) = w.asked.draft, w.asked.micro_batches(w.layout)
    at = w.begin(sequences, tokens + drafts, context, decodes=tokens == 1)
    stages, x = write_forward(w, model, at)
    w.end()
    _sample(w, _logits(w, model, x, sequences * (1 + drafts)))
    if drafts:  # The first pass takes all of the step's tokens, and each later one its guess.
        x = _draft(w, model, x, at)
    if drafts > 1:
        stages[-1] += [w.new_part()] * (drafts - 1)
        _draft(w, model, x, replace(at, tokens=1))
    w.pipeline = Pipeline(tuple(Course(tuple(x)) for x in stages), micro_batches, at.decodes)
