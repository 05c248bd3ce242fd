"""A config as its class in transformers runs it."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from ascendsim.configs.errors import need
from ascendsim.configs.model import Device
from ascendsim.models.asked import Asked
from ascendsim.models.building import build
from ascendsim.models.precision import Precision
from ascendsim.models.remote_code import without_remote_code
from ascendsim.models.subject import Held, ModelStep
from ascendsim.models.traced.attention import serve
from ascendsim.models.traced.calling import OWN_STATE, StepCall
from ascendsim.models.traced.quantising import Quantiser
from ascendsim.models.traced.recording import recorded
from ascendsim.ops.ir.subject import Need
from ascendsim.ops.ir.trace import Issue, Trace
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
        with _tracing():
            self._model = build(source, config, precision.dtype)
            serve(self._model)
        call = StepCall(self._model, asked.batch)
        self.name, (self.context, self.tokens) = type(self._model).__name__, call.sizes(asked)
        self.notes = call.notes
        if precision.cache is not precision.dtype and call.generates:
            self.notes.append(
                f"The config's {precision.cache} cache is timed in {precision.dtype}, since only a "
                "served step has one of 8 bits."
            )
        if call.generates:
            self.kind = "decode" if self.tokens == 1 else "prefill"
        else:
            self.kind = "encode" if self.context else "images"
        self._recorded = cache(self._record)

    def _record(self, precision: Precision) -> tuple[Recording, Held]:
        model, call = self._model, StepCall(self._model, self.asked.batch)
        with _tracing():
            quantiser = Quantiser(model, precision) if precision.matrices else None
            sizes = self.context, self.tokens
            keywords = call.generating(*sizes) if call.generates else call.encoding(self.context)
            recording = recorded(model, keywords, quantiser)[0]
        cache_bytes = call.served.size_bytes if call.served else 0
        if call.served and not cache_bytes:
            raise call.refusal(OWN_STATE)
        recording.notes += _notes(call, recording)
        weights = list(model.parameters())
        weight_bytes = sum(quantiser.held_bytes(x) if quantiser else x.nbytes for x in weights)
        return recording, Held(sum(x.numel() for x in weights), weight_bytes, cache_bytes)

    def held(self, precision: Precision) -> Held:
        return self._recorded(precision)[1]

    def _trace(self, precision: Precision, device: Device) -> Trace:
        trace = self._recorded(precision)[0].trace(device, None, Need.VERDICT)
        # The report's table of memory says what does not fit.
        findings = tuple(x for x in trace.findings if x.code not in ("size", "op-size"))
        launches = trace.launches
        if self.asked.is_captured:
            launches = tuple(
                x._replace(issue=Issue.CAPTURED if n else Issue.REPLAY)
                for n, x in enumerate(launches)
            )
        return replace(trace, launches=launches, findings=findings)


def _notes(call: StepCall, recording: Recording) -> Iterator[str]:
    yield from call.notes
    if any(x.name == "_grouped_mm" for x in recording.calls):
        yield "Tokens are routed evenly over the experts."
    elif any(isinstance(n := getattr(call.text, name, 0), int) and n > 1 for name in _EXPERTS):
        yield "This class sends every token through every expert, which a server does not."
    if call.served and call.served.is_latent:
        yield "The cache holds MLA's latents, and attention to earlier tokens reads them as such."
