"""What is asked of a model: the flags of `ascendsim model`, checked."""

from __future__ import annotations

from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from ascendsim.configs.errors import excerpt, need
from ascendsim.ops.ir.options import parse_choice, parse_count, parse_flag

DEFAULT_CONTEXT = 512
MAX_TOKENS = 1 << 30
MAX_DRAFTS = 15  # The library's decode kernels take 16 tokens of a sequence.
USUAL_ACCEPTANCE = 0.7  # Of each draft in turn. The vendor's recipes state it for the first.
_CHOICES = {
    "engine": ("server", "transformers"),
    "launch": ("graph", "eager"),
    "weights": ("bf16", "fp16", "fp32", "int8", "fp8", "int4", "fp4"),
    "kv": ("bf16", "int8", "fp8"),
}


@dataclass(frozen=True, kw_only=True)
class Asked:
    """What is None follows from the config, or from the engine."""

    batch: int = 1
    context: int | None = None
    tokens: int | None = None
    engine: str = "server"
    launch: str | None = None
    weights: str | None = None
    kv: str | None = None
    draft: int = 0
    accepted: float | None = None
    fused: bool = False

    @property
    def is_captured(self) -> bool:
        return self.launch == "graph" if self.launch else self.engine == "server"

    @property
    def accepted_drafts(self) -> float:
        usual = sum(USUAL_ACCEPTANCE**n for n in range(1, self.draft + 1))
        return usual if self.accepted is None else self.accepted

    def sized(self, positions: int | None, generates: bool = True) -> tuple[int, int]:
        """The context and the new tokens, for a model that was trained for so many positions."""
        least = (self.tokens or 1) + self.draft
        context = self.context or max(least, min(DEFAULT_CONTEXT, positions or DEFAULT_CONTEXT))
        need(least <= context, f"--context counts the new tokens too. Make it {least:,} or more.")
        return context, self.tokens or (1 if generates else context)


def parse_asked(**given: Any) -> Asked:
    known = {name: x for name, x in given.items() if x is not None}
    for name in known.keys() & {"batch", "context", "tokens", "draft"}:
        known[name] = parse_count(f"--{name}", known[name], 0 if name == "draft" else 1)
    for name in known.keys() & _CHOICES:
        known[name] = parse_choice(f"--{name}", known[name], _CHOICES[name])
    asked = Asked(**known)
    need(
        asked.batch * (asked.context or asked.tokens or DEFAULT_CONTEXT) <= MAX_TOKENS,
        f"batch x context is at most {MAX_TOKENS:,}. Take a smaller batch.",
    )
    need(asked.draft <= MAX_DRAFTS, f"--draft is at most {MAX_DRAFTS}. Take fewer.")
    if asked.draft and asked.tokens == 1 + asked.draft:  # The drafts were counted in.
        asked = replace(asked, tokens=1)
    need(
        not asked.draft or (asked.tokens or 1) == 1,
        "drafts belong to a decode step, and more --tokens make a prefill. Leave one of them out.",
    )
    if (accepted := asked.accepted) is not None:
        is_number = isinstance(accepted, Real) and not isinstance(accepted, bool)
        need(
            is_number and 0 <= accepted <= asked.draft,
            f"--accepted is how many of the {asked.draft} drafts pass on average, so it cannot be "
            f"{excerpt(accepted)}. Give a number from 0 to --draft.",
        )
        asked = replace(asked, accepted=float(accepted))
    return replace(asked, fused=parse_flag("fused", asked.fused))
