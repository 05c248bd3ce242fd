"""A training step in plain torch: the class's own loss, DDP and AdamW."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch

from ascendsim.models.memory import OnDie
from ascendsim.models.traced.calling import StepCall
from ascendsim.models.traced.recording import recorded
from ascendsim.ops.ir.trace import Course, Pipeline, Trace
from ascendsim.simulator.schedule.lifetimes import peak_activation_bytes
from ascendsim.torch.collectives import collective_row
from ascendsim.torch.dispatching import BACKWARD, current_recorder
from ascendsim.torch.recording import Recording
from ascendsim.torch.replicas import GRADIENT_SUMS, Reducer

_OPTIMISER = "(optimiser)"
_MOMENTS = 2  # AdamW keeps them in the weights' own type.


@contextmanager
def _training(model: Any, accumulates: bool) -> Iterator[None]:
    for weight in model.train().parameters():
        weight.grad = torch.empty_like(weight) if accumulates and weight.requires_grad else None
    try:
        with torch.enable_grad():
            yield
    finally:
        model.eval().zero_grad()


def record_training(call: StepCall, context: int, replicas: int, accumulates: bool) -> Recording:
    """The last micro-batch, which `accumulates` onto the gradients of any before it."""
    model, optimiser = call.model, torch.optim.AdamW(call.model.parameters())

    def all_reduce(bucket: Any) -> None:
        current_recorder().note(collective_row("all_reduce", bucket, bucket, replicas, 1, True))

    def finish(result: Any) -> None:
        if (loss := getattr(result, "loss", None)) is None:
            raise call.lossless()
        with Reducer(all_reduce).watching(model.parameters() if replicas > 1 else ()):
            loss.backward()
        with current_recorder().follower.labelled(_OPTIMISER):
            optimiser.step()

    with _training(model, accumulates):
        return recorded(model, call.learning(context), finish=finish)[0]


def repeated(trace: Trace, micro_batches: int) -> Trace:
    """Each runs forward and backward. Only the last sums the gradients, and then it optimises."""
    runs = [list(own) for _, own in groupby(trace.launches, lambda x: x.layer)]
    first = next(n for n, own in enumerate(runs) if own[0].layer == BACKWARD)
    last = tuple(range(first, len(runs)))
    plain = tuple(n for n in last if runs[n][0].layer not in (GRADIENT_SUMS, _OPTIMISER))
    launches = (x._replace(part=n * (n >= first)) for n, own in enumerate(runs) for x in own)
    pipeline = Pipeline((Course((0,), plain, last),), micro_batches)
    return replace(trace, launches=tuple(launches), pipeline=pipeline)


def held_in_training(trace: Trace, weight_bytes: int, accumulates: bool) -> OnDie:
    """DDP's buckets are a second copy of the gradients, and they stay."""
    assert trace.storages
    storages = trace.storages
    buckets = {
        x.storage for launch in trace.launches if launch.overlaps for x in launch.writes if x
    }
    lasting = replace(storages, weights=storages.weights | buckets)
    peak_bytes = peak_activation_bytes(replace(trace, storages=lasting))
    # A single micro-batch makes its gradients as it frees its activations, so the peak has both.
    activation_bytes = peak_bytes if accumulates else max(0, peak_bytes - weight_bytes)
    gradient_bytes = weight_bytes + sum(storages.size_bytes[n] for n in buckets)
    return OnDie(
        weight_bytes, 0, activation_bytes, gradients=gradient_bytes,
        optimiser=_MOMENTS * weight_bytes,
    )  # fmt: skip
