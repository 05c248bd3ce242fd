"""The `model` command."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from ascendsim.cli.calls import DeviceNames, SystemName, split_devices
from ascendsim.cli.output import Json, Output, ReportFile, TraceFile
from ascendsim.models import verbs
from ascendsim.models.asked import DEFAULT_CONTEXT


def model(
    config: Annotated[
        str,
        Argument(help="A config.json, its folder, or a model's name on the Hugging Face Hub."),
    ],
    batch: Annotated[int | None, Option(help="Sequences or images, over all dies (1).")] = None,
    context: Annotated[
        int | None,
        Option(
            help=f"Tokens of each sequence, the new ones included. {DEFAULT_CONTEXT} if it fits."
        ),
    ] = None,
    tokens: Annotated[
        int | None, Option(help="New tokens of each: 1 decodes (the default), more prefill.")
    ] = None,
    engine: Annotated[
        str, Option(help="server launches what vllm-ascend does, transformers what that does.")
    ] = "server",
    launch: Annotated[
        str | None, Option(help="graph (a server's default) or eager (that of transformers).")
    ] = None,
    weights: Annotated[
        str | None,
        Option(help="bf16, fp16, fp32, int8, fp8, int4 or fp4. Else as the config says."),
    ] = None,
    kv: Annotated[
        str | None, Option(help="The cache's type: bf16, int8 or fp8. Else as the config says.")
    ] = None,
    draft: Annotated[int, Option(help="Tokens that a draft layer guesses in each step.")] = 0,
    accepted: Annotated[float | None, Option(help="How many of those pass, on average.")] = None,
    fused: Annotated[bool, Option("--fused", help="Fuse as a graph compiler would.")] = False,
    tp: Annotated[int | None, Option(help="Dies that share each matrix.")] = None,
    dp: Annotated[int | None, Option(help="Replicas that share the batch.")] = None,
    pp: Annotated[int | None, Option(help="Stages that share the layers.")] = None,
    ep: Annotated[int | None, Option(help="Dies of a stage that share the experts.")] = None,
    system: SystemName = None,
    train: Annotated[bool, Option("--train", help="Forward, backward and optimiser.")] = False,
    micro_batch: Annotated[
        int | None, Option(help="Sequences that pass through the stages together.")
    ] = None,
    device: DeviceNames = None,
    as_json: Json = False,
    report: ReportFile = None,
    trace: TraceFile = None,
) -> None:
    """Compare the products on one step of a Hugging Face model, from its config alone."""
    output, names = Output(as_json, report, trace), split_devices(device)
    output.check([config, Path(config, "config.json"), *(names or ()), *filter(None, [system])])
    found = verbs.model(
        config, batch=batch, context=context, tokens=tokens, engine=engine, launch=launch,
        weights=weights, kv=kv, draft=draft, accepted=accepted, fused=fused, tp=tp, dp=dp, pp=pp,
        ep=ep, system=system, train=train, micro_batch=micro_batch, devices=names,
    )  # fmt: skip
    output.send(found)
    if not found.results:
        raise Exit(1)
