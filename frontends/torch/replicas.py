"""Stands in for the reducer of DistributedDataParallel, which is bound to the real weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ascendsim.torch.dispatching import Recorder, current_recorder

FIRST_BUCKET_BYTES, BUCKET_BYTES = 1 << 20, 25 << 20
GRADIENT_SUMS = "(gradient sums)"  # The layer of its launches.
_HOOK_NOTE = "DDP's communication hook is left out. Each bucket is timed as a plain all_reduce."


class Reducer:
    """Sums gradients in buckets, which fill in the order of their coming, as after a first step."""

    def __init__(
        self,
        all_reduce: Callable[[Any], None],  # In place, and overlapping what follows.
        first_bytes: int = FIRST_BUCKET_BYTES,
        bucket_bytes: int = BUCKET_BYTES,
        copies_back: bool = True,
    ) -> None:
        self._all_reduce, self._copies_back = all_reduce, copies_back
        self._first_bytes, self._bucket_bytes = first_bytes, bucket_bytes
        self.is_on = True
        self._filling: dict[Any, list[Any]] = {}  # By dtype.
        self._begun: set[Any] = set()
        self._sent: list[tuple[Any, Any]] = []  # Each gradient, and its place in a bucket.

    @contextmanager
    def watching(self, weights: Iterable[Any]) -> Iterator[None]:
        with ExitStack() as hooks:
            for weight in weights:
                if weight.requires_grad:
                    hooks.enter_context(weight.register_post_accumulate_grad_hook(self._take))
            yield

    def _take(self, weight: Any) -> None:
        if not self.is_on:
            return
        if not (self._filling or self._sent):
            torch.autograd.Variable._execution_engine.queue_callback(self._finish)
        gradients = self._filling.setdefault(weight.dtype, [])
        gradients.append(weight.grad)
        most_bytes = self._bucket_bytes if weight.dtype in self._begun else self._first_bytes
        if sum(x.nbytes for x in gradients) >= most_bytes:
            with current_recorder().follower.labelled(GRADIENT_SUMS):
                self._send(weight.dtype)

    def _send(self, dtype: Any) -> None:
        gradients = self._filling.pop(dtype)
        sizes = [x.numel() for x in gradients]
        bucket = gradients[0].new_empty(sum(sizes))
        for gradient, place in zip(gradients, bucket.split(sizes), strict=True):
            # The copy also divides by the number of ranks.
            self._sent.append((gradient, torch.mul(gradient, 0.5, out=place.view(gradient.shape))))
        self._begun.add(dtype)
        self._all_reduce(bucket)

    def _finish(self) -> None:
        with current_recorder().follower.labelled(GRADIENT_SUMS):
            for dtype in list(self._filling):
                self._send(dtype)
            for gradient, place in self._sent:
                if self._copies_back:
                    gradient.copy_(place)
                else:
                    gradient.data = place
        self._sent, self._begun = [], set()


def _broadcast_buffers(wrapper: Any) -> None:
    buffers = list(wrapper.module.buffers())
    for dtype in dict.fromkeys(x.dtype for x in buffers):
        alike = [x.reshape(-1) for x in buffers if x.dtype == dtype]
        dist.broadcast(torch.cat(alike), group=wrapper.process_group, group_src=0)


@contextmanager
def replicas_followed(recorder: Recorder) -> Iterator[None]:
    threads, notes = recorder.threads, recorder.recording.notes
    own_forward, own_no_sync = DistributedDataParallel.forward, DistributedDataParallel.no_sync
    reducers: dict[Any, Reducer] = {}

    def reducer_of(wrapper: Any) -> Reducer:
        if wrapper._comm_hooks and _HOOK_NOTE not in notes:
            notes.append(_HOOK_NOTE)
        most_bytes = wrapper.bucket_bytes_cap
        reducer = Reducer(
            partial(dist.all_reduce, group=wrapper.process_group, async_op=True),
            FIRST_BUCKET_BYTES if wrapper.bucket_bytes_cap_default else most_bytes, most_bytes,
            not wrapper.gradient_as_bucket_view,
        )  # fmt: skip
        hooks.enter_context(reducer.watching(wrapper._module_parameters))
        return reducer

    def forward(wrapper: Any, *args: Any, **keywords: Any) -> Any:
        if not threads.is_recorded:
            return own_forward(wrapper, *args, **keywords)
        if wrapper not in reducers:
            reducers[wrapper] = reducer_of(wrapper)
        if wrapper.will_sync_module_buffers():
            _broadcast_buffers(wrapper)
        syncs = torch.is_grad_enabled() and wrapper.require_backward_grad_sync
        reducers[wrapper].is_on = wrapper.require_forward_param_sync = syncs
        return wrapper.module(*args, **keywords)

    def no_sync(wrapper: Any) -> Any:
        if threads.is_recorded:  # Before it changes, or that change would be put back at the end.
            recorder.follower.keep_module(wrapper)
        return own_no_sync(wrapper)

    with (
        ExitStack() as hooks,
        patch.object(DistributedDataParallel, "forward", forward),
        patch.object(DistributedDataParallel, "no_sync", no_sync),
    ):
        yield
