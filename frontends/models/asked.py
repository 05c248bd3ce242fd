"""What is asked of a model: the flags of `ascendsim model`, checked."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any

from ascendsim.configs.errors import InputError, excerpt, need, unknown
from ascendsim.configs.system import MAX_DIES
from ascendsim.ops.ir.options import parse_choice, parse_count, parse_flag
from ascendsim.ops.ir.tensors import ceil_div, round_up
from ascendsim.reports.summary.model import Layout

DEFAULT_CONTEXT = 512
DEFAULT_MAX_DIES = 64  # Of a plan.
_MICRO_BATCH_TOKENS = 2048  # vLLM's usual budget for one pass.
MAX_TOKENS = 1 << 30
MAX_DRAFTS = 15  # The library's decode kernels take 16 tokens of a sequence.
USUAL_ACCEPTANCE = 0.7  # Of each draft in turn. The vendor's recipes state it for the first.
WAYS = "tp", "dp", "pp", "ep"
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
    layout: Layout | None = None
    train: bool = False
    micro_batch: int | None = None

    @property
    def is_captured(self) -> bool:
        return self.launch == "graph" if self.launch else self.engine == "server" and not self.train

    @property
    def accepted_drafts(self) -> float:
        usual = sum(USUAL_ACCEPTANCE**n for n in range(1, self.draft + 1))
        return usual if self.accepted is None else self.accepted

    def micro_batches(self, layout: Layout) -> tuple[int, int]:
        """How many the fullest replica takes, and the sequences of the largest.

        A decode has one for each stage. The stages fill sooner if those of a prefill are short.
        """
        sequences, count = ceil_div(self.batch, layout.dp), layout.pp
        if self.micro_batch or self.train:
            count = ceil_div(sequences, self.micro_batch or 1)
        elif layout.pp > 1 and self.tokens and self.tokens > 1:
            count = max(count, ceil_div(sequences, max(1, _MICRO_BATCH_TOKENS // self.tokens)))
        return min(count, sequences), ceil_div(sequences, count)

    def broken_rule(self, layout: Layout) -> str:
        each = self.micro_batch or 1
        if not self.train or self.batch % (layout.dp * each) == 0:
            return ""
        whole = round_up(self.batch, layout.dp * each)
        factors = f"dp x the --micro-batch of {each:,}" if each > 1 else "dp"
        rule = f"in training, {factors} must divide the --batch of {self.batch:,}"
        return f"{rule}. A --batch of {whole:,} would do"

    def sized(self, positions: int | None, generates: bool = True) -> tuple[int, int]:
        """The context and the new tokens, for a model that was trained for so many positions."""
        least = (self.tokens or 1) + self.draft
        context = self.context or max(least, min(DEFAULT_CONTEXT, positions or DEFAULT_CONTEXT))
        need(least <= context, f"--context counts the new tokens too. Make it {least:,} or more.")
        need(
            not self.train or self.tokens in (None, context),
            "training takes all of --context at once. Leave --tokens out.",
        )
        return context, self.tokens or (1 if generates and not self.train else context)


def layout_of(ways: Mapping[str, int]) -> Layout | None:
    """With no --dp, there are as many replicas as --ep needs."""
    if not ways:
        return None
    layout = Layout(**{"dp": ceil_div(ways.get("ep", 1), ways.get("tp", 1)), **ways})
    need(
        max(layout.dies, layout.ep) <= MAX_DIES,
        f"tp x dp x pp, and ep, are at most {MAX_DIES:,} dies. Take fewer.",
    )
    return layout


def _for_training(asked: Asked) -> Asked:
    given = {"--draft": asked.draft, "--kv": asked.kv, "--launch graph": asked.is_captured}
    for flag in (flag for flag, is_given in given.items() if is_given):
        raise InputError(f"{flag} belongs to serving. Leave it or --train out.")
    need(
        asked.weights in (None, "bf16", "fp16", "fp32"),
        f"training in {asked.weights} is not modelled. Give --weights bf16.",
    )
    each, replicas = asked.micro_batch or 1, asked.layout.dp if asked.layout else 1
    need(
        asked.batch % each == 0,
        f"--batch is the global batch, so a --micro-batch of {each:,} must divide it. Give "
        f"--batch {round_up(asked.batch, each * replicas):,}.",
    )
    # A trainer keeps its fp32 weights in the optimiser.
    return replace(asked, weights=asked.weights or ("bf16" if asked.engine == "server" else None))


def parse_asked(**given: Any) -> Asked:
    known = {name: x for name, x in given.items() if x is not None}
    keywords = [*(x.name for x in fields(Asked) if x.name != "layout"), *WAYS]
    for name in given.keys() - keywords:
        raise unknown("keyword", name, keywords)
    for name in known.keys() & {"batch", "context", "tokens", "draft", "micro_batch", *WAYS}:
        flag = f"--{name.replace('_', '-')}"
        known[name] = parse_count(flag, known[name], 0 if name == "draft" else 1)
    for name in known.keys() & {"fused", "train"}:
        known[name] = parse_flag(name, known[name])
    for name in known.keys() & _CHOICES:
        known[name] = parse_choice(f"--{name}", known[name], _CHOICES[name])
    layout = layout_of({name: known.pop(name) for name in WAYS if name in known})
    if known.get("train"):  # By default each replica takes one micro-batch.
        known.setdefault("batch", (layout or Layout()).dp * known.get("micro_batch", 1))
    asked = Asked(**known, layout=layout)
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
    return _for_training(asked) if asked.train else asked
