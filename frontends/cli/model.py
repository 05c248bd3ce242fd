"""The `model` and `plan` commands."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from ascendsim.cli.calls import DeviceNames, SystemName, split_devices
from ascendsim.cli.output import Json, Output, ReportFile, TraceFile
from ascendsim.cli.workers import Jobs
from ascendsim.models import verbs
from ascendsim.models.asked import DEFAULT_CONTEXT, DEFAULT_MAX_DIES

_DIES = "Several dies"
Config = Annotated[
    str, Argument(help="A config.json, its folder, or a model's name on the Hugging Face Hub.")
]
Batch = Annotated[int | None, Option(help="Sequences or images, over all dies.")]
Tokens = Annotated[
    int | None, Option(help="New tokens of each: 1 decodes (the default), more prefill.")
]
Engine = Annotated[
    str, Option(help="server launches what vllm-ascend does, transformers what that does.")
]
Launch = Annotated[
    str | None, Option(help="graph (a server's default) or eager (that of transformers).")
]
Weights = Annotated[
    str | None, Option(help="bf16, fp16, fp32, int8, fp8, int4 or fp4. Else as the config says.")
]
Cache = Annotated[
    str | None, Option(help="The cache's type: bf16, int8 or fp8. Else as the config says.")
]
Draft = Annotated[int, Option(help="Tokens that a draft layer guesses in each step.")]
Accepted = Annotated[float | None, Option(help="How many of those pass, on average.")]
Fused = Annotated[bool, Option("--fused", help="Fuse as a graph compiler would.")]
Train = Annotated[bool, Option("--train", help="Time the forward, backward and optimiser.")]
Tp = Annotated[int | None, Option(help="Dies that share each matrix.", rich_help_panel=_DIES)]
Dp = Annotated[int | None, Option(help="Replicas that share the batch.", rich_help_panel=_DIES)]
Pp = Annotated[int | None, Option(help="Stages that share the layers.", rich_help_panel=_DIES)]
Ep = Annotated[int | None, Option(help="Dies that share the experts.", rich_help_panel=_DIES)]
MicroBatch = Annotated[
    int | None, Option(help="Sequences that pass the stages together.", rich_help_panel=_DIES)
]


def _inputs(config: str, names: list[str] | None, system: str | None) -> list[str | Path]:
    return [config, Path(config, "config.json"), *(names or ()), *filter(None, [system])]


def model(
    config: Config,
    batch: Batch = None,
    context: Annotated[
        int | None,
        Option(
            help=f"Tokens of each sequence, the new ones included. {DEFAULT_CONTEXT} if it fits."
        ),
    ] = None,
    tokens: Tokens = None, engine: Engine = "server", launch: Launch = None,
    weights: Weights = None, kv: Cache = None, draft: Draft = 0, accepted: Accepted = None,
    fused: Fused = False, train: Train = False,
    tp: Tp = None, dp: Dp = None, pp: Pp = None, ep: Ep = None, micro_batch: MicroBatch = None,
    device: DeviceNames = None, system: SystemName = None,
    as_json: Json = False, report: ReportFile = None, trace: TraceFile = None,
) -> None:  # fmt: skip
    """Compare the products on one step of a Hugging Face model, from its config alone."""
    output, names = Output(as_json, report, trace), split_devices(device)
    output.check(_inputs(config, names, system))
    found = verbs.model(
        config, batch=batch, context=context, tokens=tokens, engine=engine, launch=launch,
        weights=weights, kv=kv, draft=draft, accepted=accepted, fused=fused, tp=tp, dp=dp, pp=pp,
        ep=ep, system=system, train=train, micro_batch=micro_batch, devices=names,
    )  # fmt: skip
    (output if found.results else Output(as_json, report)).send(found)
    if not found.results:
        raise Exit(1)


def plan(
    config: Config,
    context: Annotated[int, Option(help="Tokens of each sequence.")],
    tpot_ms: Annotated[float | None, Option(help="The most time for each later token.")] = None,
    ttft_ms: Annotated[float | None, Option(help="The most time to the first token.")] = None,
    max_dies: Annotated[int, Option(help="The most dies to use.")] = DEFAULT_MAX_DIES,
    batch: Batch = None, tokens: Tokens = None, engine: Engine = "server", launch: Launch = None,
    weights: Weights = None, kv: Cache = None, draft: Draft = 0, accepted: Accepted = None,
    fused: Fused = False, train: Train = False,
    tp: Tp = None, dp: Dp = None, pp: Pp = None, ep: Ep = None, micro_batch: MicroBatch = None,
    device: DeviceNames = None, system: SystemName = None, jobs: Jobs = 1,
    as_json: Json = False, report: ReportFile = None,
) -> None:  # fmt: skip
    """Find the dies, layout and batch that give most tokens for each die, within a latency."""
    from ascendsim.models.planning import verb

    output, names = Output(as_json, report), split_devices(device)
    output.check(_inputs(config, names, system))
    found = verb.plan(
        config, context=context, tpot_ms=tpot_ms, ttft_ms=ttft_ms, max_dies=max_dies,
        batch=batch, tokens=tokens, engine=engine, launch=launch, weights=weights, kv=kv,
        draft=draft, accepted=accepted, fused=fused, train=train, tp=tp, dp=dp, pp=pp, ep=ep,
        micro_batch=micro_batch, system=system, devices=names, jobs=jobs,
    )  # fmt: skip
    output.send(found)
