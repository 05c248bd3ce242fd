"""What the report of a model's step holds besides its runs. These fields are the JSON format."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from ascendsim.configs.units import size
from ascendsim.ops.ir.tensors import ceil_div
from ascendsim.reports.summary.records import Run

_HOW = {
    ("server", "graph"): "served",
    ("server", "eager"): "served eagerly",
    ("transformers", "graph"): "in transformers, as a graph",
    ("transformers", "eager"): "in transformers",
}


@dataclass(frozen=True)
class Step:
    model: str
    kind: str  # decode, prefill, encode or images.
    batch: int
    context: int  # The new tokens among it.
    tokens: int  # New ones, for each sequence, without its drafts.
    weights: str
    parameters: int
    weight_bytes: int
    kv_cache_bytes: int
    kv: str = "bf16"
    engine: str = "transformers"
    launch: str = "eager"
    draft: int = 0
    accepted: float = 0

    def _work(self) -> str:
        if not self.context:
            return f"{self.batch:,} image{'s' * (self.batch > 1)}"
        context = f" in a context of {self.context:,}" * (self.context > self.tokens)
        drafts = f" with {self.draft} draft{'s' * (self.draft > 1)} each" * bool(self.draft)
        return f"{self.kind} of {self.batch:,} x {self.tokens:,} tokens{drafts}{context}"

    def __str__(self) -> str:
        held = f"{size(self.weight_bytes)} of {self.weights} weights"
        held += f", and {size(self.kv_cache_bytes)} of {self.kv} KV cache" * bool(
            self.kv_cache_bytes
        )
        return f"{self.model}, {_HOW[self.engine, self.launch]}: {self._work()}; {held}"


@dataclass(frozen=True)
class Memory:
    """Parts that add up to what a die must have."""

    weight_bytes: int
    kv_cache_bytes: int
    activation_bytes: int  # At their peak.
    runtime_bytes: int  # The driver's.
    server_bytes: int  # Its margin, and the unused ends of its pages.

    @property
    def total_bytes(self) -> int:
        return sum(vars(self).values())


MEMORY_PARTS = {
    "weight_bytes": "weights",
    "kv_cache_bytes": "KV cache",
    "activation_bytes": "peak activations",
    "runtime_bytes": "runtime",
    "server_bytes": "server's margin",
}


@dataclass(frozen=True)
class Fit:
    """A step on one product. A report of an earlier release lacks the fields with a default."""

    tokens_per_s: float  # Or images.
    fits: bool
    dies: Annotated[int, Field(ge=1)]  # That would hold it.
    hbm_bytes: int
    step_us: float | None = None
    bound: str | None = None  # host or device.
    memory: Memory | None = None


def fit_of(step: Step, run: Run, memory: Memory, hbm_bytes: int) -> Fit:
    assert run.step_us is not None
    kept_bytes = min(memory.runtime_bytes + memory.server_bytes, hbm_bytes * 3 // 4)
    dies = ceil_div(memory.total_bytes - kept_bytes, hbm_bytes - kept_bytes)
    rate = step.batch * (step.tokens + step.accepted) / run.step_us * 1e6
    return Fit(rate, dies == 1, dies, hbm_bytes, run.step_us, run.step_bound, memory)
