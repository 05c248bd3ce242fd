"""What the report of a model's step holds besides its runs. These fields are the JSON format."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from ascendsim.configs.units import size
from ascendsim.simulator.schedule.step import Split

Count = Annotated[int, Field(ge=1)]

_HOW = {
    ("server", "graph"): "served",
    ("server", "eager"): "served eagerly",
    ("transformers", "graph"): "in transformers, as a graph",
    ("transformers", "eager"): "in transformers",
}


@dataclass(frozen=True)
class Step:
    model: str
    kind: str  # decode, prefill, train, encode or images.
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
        kind = "training step" if self.kind == "train" else self.kind
        return f"{kind} of {self.batch:,} x {self.tokens:,} tokens{drafts}{context}"

    def __str__(self) -> str:
        held = f"{size(self.weight_bytes)} of {self.weights} weights"
        held += f", and {size(self.kv_cache_bytes)} of {self.kv} KV cache" * bool(
            self.kv_cache_bytes
        )
        is_trainer = (self.kind, self.engine) == ("train", "server")
        how = "as MindSpeed trains it" if is_trainer else _HOW[self.engine, self.launch]
        return f"{self.model}, {how}: {self._work()}; {held}"


@dataclass(frozen=True)
class Layout:
    """How a model is spread. Neighbouring dies differ in tp first, then in dp, and last in pp."""

    tp: Count = 1  # So many dies share each matrix,
    dp: Count = 1  # so many replicas share the batch,
    pp: Count = 1  # so many stages share the layers,
    ep: Count = 1  # and so many dies of a stage share the experts.
    dies: int = 0  # It follows from the first three.

    def __post_init__(self) -> None:
        object.__setattr__(self, "dies", self.tp * self.dp * self.pp)

    @property
    def ways(self) -> dict[str, int]:
        return {name: n for name, n in vars(self).items() if name != "dies" and n > 1}

    @property
    def flags(self) -> str:
        return " ".join(f"--{name} {n}" for name, n in self.ways.items())

    def __str__(self) -> str:
        return ", ".join(f"{name} {n:,}" for name, n in self.ways.items()) or "one die"


@dataclass(frozen=True)
class Memory:
    """Parts that add up to what the fullest die must have."""

    weight_bytes: int
    kv_cache_bytes: int
    activation_bytes: int  # At their peak.
    runtime_bytes: int  # The driver's.
    server_bytes: int  # Its margin.
    unused_page_bytes: int = 0
    gradient_bytes: int = 0
    optimiser_bytes: int = 0
    link_buffer_bytes: int = 0

    @property
    def total_bytes(self) -> int:
        return sum(vars(self).values())


MEMORY_PARTS = {
    "weight_bytes": "weights",
    "gradient_bytes": "gradients",
    "optimiser_bytes": "optimiser",
    "kv_cache_bytes": "KV cache",
    "unused_page_bytes": "its unused pages",
    "activation_bytes": "peak activations",
    "link_buffer_bytes": "collectives' buffers",
    "runtime_bytes": "runtime",
    "server_bytes": "server's margin",
}


@dataclass(frozen=True)
class Fit:
    """A step on one product. A report of an earlier release lacks the fields with a default."""

    tokens_per_s: float  # Or images, over all dies.
    fits: bool  # In the layout that was asked for, or else on one die.
    dies: Count  # Those of that layout, or else the fewest that hold it.
    hbm_bytes: int
    step_us: float | None = None
    bound: str | None = None  # device, host, links or bubble.
    memory: Memory | None = None
    layout: Layout = Layout()
    split: Split | None = None
    share_of_peak: float | None = None  # Of the step, what its products take at the cube's peak.

    @property
    def is_held(self) -> bool:
        """Whether the layout that was timed holds it."""
        return self.memory.total_bytes <= self.hbm_bytes if self.memory else self.fits
