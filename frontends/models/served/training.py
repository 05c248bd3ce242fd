"""One training step, as MindSpeed-LLM runs it on Megatron: forward, backward and the optimiser."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ascendsim.configs.dtypes import DType
from ascendsim.models.served.forward import head_module, write_forward
from ascendsim.models.served.gradients import Backward
from ascendsim.models.served.layer import Decoder
from ascendsim.models.served.linear import wide_linear
from ascendsim.models.served.peers import among, gathered, send_on
from ascendsim.models.served.writer import Tensor, Writer
from ascendsim.ops.ir.tensors import ceil_div, round_up
from ascendsim.ops.ir.trace import Course, Pipeline

_SHARE_ELEMENTS = 128  # Megatron pads its buffers, so that each die's share is aligned.


class Copies(NamedTuple):
    """Parameters that several dies hold alike. Each of those optimises one share."""

    parameters: int
    dies: int
    stride: int

    @property
    def share(self) -> int:
        return round_up(ceil_div(self.parameters, self.dies), _SHARE_ELEMENTS)


def copies_of(w: Writer, held: Counter[str]) -> Iterator[Copies]:
    tp, dp, ep = w.layout.tp, w.layout.dp, w.layout.ep
    spread = held["in experts"] * (ep > 1)
    both = Copies(held["parameters"] - spread, dp, tp), Copies(spread, tp * dp // ep, ep)
    return (x for x in both if x.parameters)


def _loss(w: Writer, logits: Tensor) -> Tensor:
    """Megatron's cross entropy over a split vocabulary, in fp32 and in place. Gives the odds."""
    x = logits if logits.dtype is DType.FP32 else w("cast", logits, out_dtype=DType.FP32)
    peak = among(w, "tp", "all_reduce", w("amax", x, dim=-1, keepdim=True))
    w("exp", w("sub", x, peak, into=(x,)), into=(x,))
    among(w, "tp", "all_reduce", w.fresh(peak.shape, peak.dtype))  # The right tokens' logits.
    return w("div", x, among(w, "tp", "all_reduce", w("sum", x, dim=-1, keepdim=True)), into=(x,))


def _loss_gradient(w: Writer, odds: Tensor) -> None:
    w("mul", odds, w.given((odds.shape[0], 1), odds.dtype), into=(odds,))
    if w.dtype is not odds.dtype:
        w("cast", odds, out_dtype=w.dtype)


def _sum_gradients(w: Writer, held: Counter[str]) -> int:
    """A part that does so for one layer, while the layers before it are still at work."""
    part = w.new_part()
    with w.labelled("gradient sums"):
        for x in (x for x in copies_of(w, held) if x.dies > 1):
            whole = w.given((x.share * x.dies,), DType.FP32)
            own = w.given((x.share, 1), DType.FP32)
            w("reduce_scatter", whole, into=(own,), dies=x.dies, stride=x.stride, overlaps=True)
    return part


def _optimise(w: Writer, held: Counter[str]) -> int:
    """A part that updates one layer's share, and gathers its new weights."""
    part = w.new_part()
    with w.labelled("optimiser"):
        for x in copies_of(w, held):
            state = [w.given((x.share, 1, *[1] * n), DType.FP32).view(-1) for n in range(4)]
            w("vector_norm", state[0], dim=0)  # For clipping.
            w("mul", state[0], 0.5, into=(state[0],))
            w.launch("adamw", *state[1:], state[0], into=tuple(state[1:]))
            new = state[1] if w.dtype is DType.FP32 else w("cast", state[1], out_dtype=w.dtype)
            if x.dies > 1:
                whole = w.given((x.share * x.dies,))
                w("all_gather", new, into=(whole,), dies=x.dies, stride=x.stride)
            whole = w.given((x.share * x.dies,), DType.FP32)
            w("zeros", size=whole.shape, dtype=whole.dtype, into=(whole,))
    return part


def write_training(w: Writer, model: Decoder, context: int) -> None:
    micro_batches, sequences = w.asked.micro_batches(w.layout)
    w.is_taping = True
    stages, x = write_forward(w, model, at := w.begin(sequences, context, context, decodes=False))
    with w.module(head_module(model), "lm_head"):
        logits = wide_linear(w, gathered(w, x), "weight", model.vocabulary)
    w.is_taping = False
    with w.labelled("loss"):
        odds = _loss(w, logits)
    writer, backward = Backward(w), w.backward
    for part in dict.fromkeys(part for stage in stages for part in stage):
        backward[part] = w.new_part()
        if part == stages[-1][-1]:
            with w.labelled("loss"):
                _loss_gradient(w, odds)
        writer.write(w.tapes[part])
    sums = {part: _sum_gradients(w, w.held[part]) for part in backward}
    updates = {part: _optimise(w, w.held[part]) for part in backward}
    courses = []
    for number, stage in enumerate(stages):
        sending = [w.new_part()] * bool(number)
        if number:
            send_on(
                w, w.fresh((at.rows // w.layout.tp, model.hidden * model.residual.copies)), number
            )
        plain = [backward[part] for part in reversed(stage)]
        last = [x for part in reversed(stage) for x in (backward[part], sums[part])]
        closing = tuple(updates[part] for part in stage)
        if number:  # It sends first, and sums its gradients while the stages before it finish.
            last, closing = plain, (*(sums[part] for part in stage), *closing)
        courses.append(Course(tuple(stage), (*plain, *sending), (*last, *sending), closing))
    w.pipeline = Pipeline(tuple(courses), micro_batches)
