"""The entry point. Exit status: 0; 1 for a refusal or a slowdown; 2 for unusable input."""

from __future__ import annotations

import json
import os
import sys
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated

import typer

from ascendsim.cli import calls, diff, kernel, measurements, model
from ascendsim.cli.calls import SystemName
from ascendsim.cli.output import Json, Output, ReportFile, TraceFile
from ascendsim.configs.errors import InputError, SimError
from ascendsim.configs.loader import chip_names, load_device
from ascendsim.configs.system_loader import load_system, system_names
from ascendsim.ops.ir.op import op_names
from ascendsim.reports.results.report import SCHEMA_VERSION
from ascendsim.reports.views import listings
from ascendsim.reports.views.text import remark

app = typer.Typer(
    help="A cycle and memory simulator for Huawei Ascend NPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

# A negative scalar looks like an option, so unknown ones reach the operand parser.
for _command in (calls.run, calls.check, calls.compare, calls.tune):
    app.command(context_settings={"ignore_unknown_options": True})(_command)
app.command(context_settings={"allow_interspersed_args": False})(kernel.kernel)
app.command()(model.model)
app.command()(model.plan)
app.command()(measurements.replay)
app.command()(measurements.calibrate)
app.command()(diff.diff)


@app.command()
def show(
    file: Annotated[Path, typer.Argument(help="A report that was saved as JSON.")],
    as_json: Json = False,
    report: ReportFile = None,
    trace: TraceFile = None,
) -> None:
    """Show a saved JSON report again, or turn it into HTML, CSV or a trace."""
    from ascendsim.reports.results.loading import load_report  # It imports every kind of report.

    output = Output(as_json, report, trace)
    output.check([file])
    loaded = load_report(file)
    if trace is not None and not hasattr(loaded, "save_trace"):
        raise InputError(f"a {loaded.kind} report has no timeline. Leave --trace out.")
    output.send(loaded)


@app.command()
def devices(
    name: Annotated[str | None, typer.Argument()] = None,
    system: SystemName = None,
    as_json: Json = False,
) -> None:
    """List the devices and their systems, or show one with the source and grade of each figure."""
    if name is not None:
        device = load_device(name, system)
        if as_json:
            _print_json(**device.model_dump(), system=device.system.model_dump())
        else:
            print(listings.device_text(device))
    elif system is not None and as_json:
        _print_json(**load_system(system).model_dump())
    elif system is not None:
        print(listings.system_text(load_system(system)))
    elif as_json:
        chips, systems = map(load_device, chip_names()), map(load_system, system_names())
        _print_json(
            devices=[
                x.model_dump(exclude={"provenance"}) | {"system": x.system.name} for x in chips
            ],
            systems=[x.model_dump(exclude={"provenance"}) for x in systems],
        )
    else:
        print(listings.devices_text())


@app.command()
def ops(name: Annotated[str | None, typer.Argument()] = None, as_json: Json = False) -> None:
    """List the ops with their dtypes on each product, or show one."""
    names = op_names() if name is None else [name]
    if as_json:
        _print_json(ops=[listings.op_entry(each) for each in names])
    else:
        print(listings.ops_text(names))


def _print_json(**fields: object) -> None:
    print(json.dumps({"schema_version": SCHEMA_VERSION, **fields}, indent=2))


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"ascendsim {version('ascendsim')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


def _run() -> None:
    if sys.stdout is None:
        raise SimError("standard output is closed. Send it to a file or to /dev/null.")
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        os.getcwd()
    except FileNotFoundError:
        raise SimError("the working folder no longer exists. Change to one that does.") from None
    try:
        app()
    except SystemExit as exit:
        if isinstance(exit.__context__, BrokenPipeError):  # Typer makes status 1 of it.
            raise exit.__context__ from None
        raise
    finally:
        sys.stdout.flush()


def main() -> None:
    try:
        _run()
    except SimError as error:
        for line in f"error: {error}".split("\n", bool(error.place)):
            remark(line)
        sys.exit(2)
    except MemoryError:
        remark("error: out of memory. Give SHAPE:DTYPE operands to get the timing without values.")
        sys.exit(2)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Or Python would fail to flush it at exit.
        if isinstance(error, BrokenPipeError):
            sys.exit(141)  # The reader has had enough, as `head` does.
        remark(f"error: {error.filename or 'cannot write the output'}: {error.strerror or error}.")
        sys.exit(2)
