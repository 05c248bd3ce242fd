"""A config as its class in transformers runs it."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import torch

from ascendsim.configs.errors import need
from ascendsim.configs.model import Device
from ascendsim.models.asked import Asked
from ascendsim.models.building import build
from ascendsim.models.layouts import Cut
from ascendsim.models.memory import OnDie, usable_bytes
from ascendsim.models.precision import Precision
from ascendsim.models.remote_code import without_remote_code
from ascendsim.models.subject import Held, ModelStep
from ascendsim.models.traced.attention import serve
from ascendsim.models.traced.calling import OWN_STATE, StepCall
from ascendsim.models.traced.quantising import Quantiser
from ascendsim.models.traced.recording import recorded
from ascendsim.models.traced.splitting import cuts_of, objection, split
from ascendsim.models.traced.training import held_in_training, record_training, repeated
from ascendsim.ops.ir.subject import Need
from ascendsim.ops.ir.tensors import ceil_div
from ascendsim.ops.ir.trace import Issue, Pipeline, Trace
from ascendsim.reports.summary.model import Layout
from ascendsim.simulator.schedule.lifetimes import peak_activation_bytes
from ascendsim.torch.recording import Recording

_EXPERTS = "num_local_experts", "num_experts", "n_routed_experts"


@contextmanager
def _tracing() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"), torch.no_grad(), without_remote_code():
        yield


class TracedStep(ModelStep):
    """A model that generates takes `tokens` new ones, by default 1. Any other takes its context."""

    def __init__(self, source: str, config: Any, asked: Asked, precision: Precision) -> None:
        super().__init__(source, config, asked, replace(precision, cache=precision.dtype))
        served_only = "only a served step has {}, and this one is traced from transformers."
        need(not asked.draft, f"{served_only.format('drafts')} Leave --draft out.")
        need(asked.kv in (None, "bf16"), f"{served_only.format('an 8-bit cache')} Leave --kv out.")
        self._model = self._built(1)
        call = StepCall(self._model, asked.batch)
        self.name, (self.context, self.tokens) = type(self._model).__name__, call.sizes(asked)
        self.notes = call.notes
        if precision.cache is not precision.dtype and call.generates:
            self.notes.append(
                f"The config's {precision.cache} cache is timed in {precision.dtype}, since only a "
                "served step has one of 8 bits."
            )
        if asked.train:
            self.kind = "train"
        elif call.generates:
            self.kind = "decode" if self.tokens == 1 else "prefill"
        else:
            self.kind = "encode" if self.context else "images"
        self._recorded = cache(self._record)

    def _built(self, tp: int) -> Any:
        with _tracing():
            model = build(self.source, deepcopy(self.config), self.precision.dtype)
            serve(model)
            if tp > 1:
                split(model, tp)
        return model

    @cached_property
    def _against_tp(self) -> str:
        return (
            "a traced class trains with --dp alone" if self.asked.train else objection(self._model)
        )

    @cached_property
    def _cuts(self) -> list[Cut]:
        return cuts_of(self._model)

    def broken_rule(self, layout: Layout) -> str:
        if layout.pp > 1 or layout.ep > 1:
            return "only a served step has --pp and --ep, and this one is traced from transformers"
        if layout.tp == 1:
            return ""
        broken = (cut.broken_rule(layout.tp) for cut in self._cuts) if not self._against_tp else ()
        return next(filter(None, broken), self._against_tp)

    def _share(self, precision: Precision, layout: Layout) -> tuple[Recording, Held]:
        """One micro-batch on one die. Only in training does it matter what the others do."""
        count, sequences = self.asked.micro_batches(layout)
        others = (layout.dp, count > 1) if self.asked.train else (1, False)
        return self._recorded(precision, layout.tp, sequences, *others)

    def _record(
        self, precision: Precision, tp: int, sequences: int, replicas: int, accumulates: bool
    ) -> tuple[Recording, Held]:
        model = self._model if tp == 1 else self._built(tp)
        call = StepCall(model, sequences)
        with _tracing():
            quantiser = Quantiser(model, precision) if precision.matrices else None
            if self.asked.train:
                recording = record_training(call, self.context, replicas, accumulates)
            else:
                sizes = self.context, self.tokens
                keywords = call.generating(*sizes) if call.generates else call.encoding(sizes[0])
                recording = recorded(model, keywords, quantiser)[0]
        cache_bytes = call.served.size_bytes if call.served else 0
        if call.served and not cache_bytes:
            raise call.refusal(OWN_STATE)
        recording.notes += _notes(call, recording)
        weights = list(model.parameters())
        weight_bytes = sum(quantiser.held_bytes(x) if quantiser else x.nbytes for x in weights)
        return recording, Held(sum(x.numel() for x in weights), weight_bytes, cache_bytes)

    def _holding_of(self, precision: Precision, layout: Layout, sequences: int) -> Held:
        """With the cache of so many."""
        held, each = self._share(precision, layout)[1], self.asked.micro_batches(layout)[1]
        return held._replace(cache_bytes=held.cache_bytes * sequences // each)

    def held(self, precision: Precision) -> Held:
        uncut = Layout(dp=(self.asked.layout or Layout()).dp)
        return self._holding_of(precision, uncut, self.asked.batch)

    def _launched(self, precision: Precision, device: Device, layout: Layout) -> Trace:
        return self._share(precision, layout)[0].trace(device, None, Need.VERDICT)

    def on_die(self, precision: Precision, device: Device, layout: Layout) -> OnDie:
        held = self._holding_of(precision, layout, ceil_div(self.asked.batch, layout.dp))
        trace = self._launched(precision, device, layout)
        if self.asked.train:
            accumulates = self.asked.micro_batches(layout)[0] > 1
            return held_in_training(trace, held.weight_bytes, accumulates)
        return OnDie(held.weight_bytes, held.cache_bytes, peak_activation_bytes(trace))

    def fits(self, device: Device, layout: Layout) -> bool:
        """Each layout takes seconds to trace, so those that cannot fit are not."""
        held = self.held(self.precision.on(device))
        least_bytes = held.weight_bytes / layout.tp + held.cache_bytes / layout.dies
        return least_bytes <= usable_bytes(device, False) and super().fits(device, layout)

    def holding(self, device: Device) -> Layout | None:
        if self.asked.train:  # Each replica of DDP holds all that one die would.
            return Layout() if self.fits(device, Layout()) else None
        return super().holding(device)

    def _trace(self, precision: Precision, device: Device) -> Trace:
        layout = self.layout_on(device)
        trace, count = (
            self._launched(precision, device, layout),
            self.asked.micro_batches(layout)[0],
        )
        # The report's table of memory says what does not fit.
        findings = tuple(x for x in trace.findings if x.code not in ("size", "op-size"))
        if self.asked.train and count > 1:
            return replace(repeated(trace, count), findings=findings)
        launches = trace.launches
        if self.asked.is_captured:
            launches = tuple(
                x._replace(issue=Issue.CAPTURED if n else Issue.REPLAY, follows_read=False)
                for n, x in enumerate(launches)
            )
        pipeline = Pipeline(micro_batches=count)
        return replace(trace, launches=launches, findings=findings, pipeline=pipeline)


def _notes(call: StepCall, recording: Recording) -> Iterator[str]:
    yield from call.notes
    if any(x.name == "_grouped_mm" for x in recording.calls):
        yield "Tokens are routed evenly over the experts."
    elif any(isinstance(n := getattr(call.text, name, 0), int) and n > 1 for name in _EXPERTS):
        yield "This class sends every token through every expert, which a server does not."
    if call.served and call.served.is_latent:
        yield "The cache holds MLA's latents, and attention to earlier tokens reads them as such."
