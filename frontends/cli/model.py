"""The `model` command."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from ascendsim.cli.calls import DeviceNames, split_devices
from ascendsim.cli.output import Json, Output, ReportFile, TraceFile
from ascendsim.models import verbs
from ascendsim.models.asked import DEFAULT_CONTEXT


def model(
    config: Annotated[
        str,
        Argument(help="A config.json, its folder, or a model's name on the Hugging Face Hub."),
    ],
    batch: Annotated[int, Option(help="Sequences, or images.")] = 1,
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
    device: DeviceNames = None,
    as_json: Json = False,
    report: ReportFile = None,
    trace: TraceFile = None,
) -> None:
    """Compare the products on one step of a Hugging Face model, from its config alone."""
    output, names = Output(as_json, report, trace), split_devices(device)
    output.check([config, Path(config, "config.json"), *(names or ())])
    found = verbs.model(
        config, batch=batch, context=context, tokens=tokens, engine=engine, launch=launch,
        weights=weights, kv=kv, draft=draft, accepted=accepted, fused=fused, devices=names,
    )  # fmt: skip
    output.send(found)
    if not found.results:
        raise Exit(1)
