"""What the report of a plan holds. These fields are the JSON format."""

from __future__ import annotations

from dataclasses import dataclass

from ascendsim.reports.summary.model import Count, Layout


@dataclass(frozen=True)
class Goal:
    max_dies: Count
    tpot_ms: float | None = None  # The most for each token after the first.
    ttft_ms: float | None = None  # The most for the first.
    batch: Count | None = None  # If it is not searched.


@dataclass(frozen=True)
class Choice:
    """A layout and a batch that were simulated."""

    dies: Count
    tp: Count
    dp: Count
    pp: Count
    ep: Count
    batch: Count
    micro_batch: Count | None  # If it is not the usual one.
    step_us: float
    tokens_per_s_per_die: float
    tpot_ms: float | None
    ttft_ms: float | None
    memory_bytes: int  # Of the fullest die.
    bound: str  # What takes most of the step: device, host, links or bubble.
    limit: str  # What keeps the batch from growing: latency, memory, no gain, or a given batch.
    command: str

    @property
    def layout(self) -> Layout:
        return Layout(self.tp, self.dp, self.pp, self.ep)


@dataclass(frozen=True)
class Estimate:
    """A point of the curve of throughput against latency."""

    layout: Layout
    batch: Count
    step_us: float
    tokens_per_s_per_die: float


@dataclass(frozen=True)
class ProductPlan:
    device: str
    product: str
    best: Choice | None = None
    runners_up: tuple[Choice, ...] = ()
    nearest: Choice | None = None  # If nothing meets the goal.
    cause: str = ""  # If there is not even that.
    frontier: tuple[Estimate, ...] = ()
    layouts: int = 0  # The legal ones that memory did not rule out at once.
    simulated: int = 0
