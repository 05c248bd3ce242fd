"""The `model` command."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from ascendsim.api.verbs import compare
from ascendsim.cli.calls import DeviceNames, split_devices
from ascendsim.cli.output import Json, Output, ReportFile
from ascendsim.configs.errors import InputError, unknown
from ascendsim.configs.extras import require
from ascendsim.configs.loader import named_devices
from ascendsim.ops.ir.options import parse_count
from ascendsim.reports.results.model_comparison import DEFAULT_CONTEXT, ModelComparison

_WEIGHTS = ("bf16", "int8", "fp8")
MAX_TOKENS = 1 << 26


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
    weights: Annotated[str, Option(help="bf16, int8 or fp8.")] = "bf16",
    fused: Annotated[bool, Option("--fused", help="Fuse as a graph compiler would.")] = False,
    device: DeviceNames = None,
    as_json: Json = False,
    report: ReportFile = None,
) -> None:
    """Compare the products on one step of a Hugging Face model, from its config alone."""
    output, names = Output(as_json, report), split_devices(device)
    output.check([config, Path(config, "config.json"), *(names or ())])
    for name, count in (("--batch", batch), ("--context", context), ("--tokens", tokens)):
        parse_count(name, 1 if count is None else count)
    if batch * (context or tokens or DEFAULT_CONTEXT) > MAX_TOKENS:
        raise InputError(f"batch x context is at most {MAX_TOKENS:,}. Take a smaller batch.")
    if (weights := weights.lower()) not in _WEIGHTS:
        raise unknown("type of weights", weights, _WEIGHTS)
    devices = named_devices(names)
    require("torch", "transformers")
    from ascendsim.models.step import record_step

    recording, step = record_step(config, batch, context, tokens, weights)
    compared = compare(replace(recording, fuses=fused), devices=names)
    rooms = {name: x.memory.hbm_bytes for name, x in devices.items()}
    output.send(ModelComparison.of(compared, step, rooms))
    if not compared.results:
        raise Exit(1)
