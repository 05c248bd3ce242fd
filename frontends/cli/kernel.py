"""The command that runs a user's PyPTO script."""

from __future__ import annotations

import os
import runpy
import sys
import traceback
from contextlib import nullcontext, redirect_stdout, suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from ascendsim import api
from ascendsim.cli.calls import DeviceNames, split_devices
from ascendsim.cli.output import Json, Output, ReportFile, TraceFile, remark
from ascendsim.configs.errors import InputError, SimError
from ascendsim.configs.model import Device
from ascendsim.reports.launches import Launches
from ascendsim.reports.result import RuleError


def _run_script(script: Path, arguments: list[str], device: Device) -> int:
    """As `python SCRIPT ARGUMENTS` would. Gives its exit status."""
    from ascendsim.cli.standins import stand_ins

    folder, saved = os.path.dirname(os.path.realpath(script)), (sys.argv, sys.path[:], os.getcwd())
    loaded = set(sys.modules)
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, folder)
    try:
        with stand_ins(device):
            runpy.run_path(str(script), run_name="__main__")
    except SystemExit as exit:
        if exit.code is None or isinstance(exit.code, int):
            return exit.code or 0
        print(exit.code, file=sys.stderr)
        return 1
    except RuleError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except SimError as error:
        own = [
            f
            for f in traceback.extract_tb(error.__traceback__)
            if f.filename.startswith((folder, str(script)))
        ]
        place = (
            f"{own[-1].filename}:{own[-1].lineno}: {own[-1].line}\n"
            if own and not error.place
            else ""
        )
        for line in f"error: {place}{error}".splitlines():
            remark(line)
        return 1
    except BrokenPipeError:
        raise
    except Exception as error:  # The script's own failure, shown from its own first frame.
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename != str(script):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    finally:
        sys.argv, sys.path[:], start = saved
        with suppress(FileNotFoundError):  # The script may have removed it.
            os.chdir(start)
        # On the next device, the script's own modules may take other branches.
        for name in sys.modules.keys() - loaded:
            file = vars(sys.modules[name]).get("__file__") or ""
            if file.startswith(folder + os.sep) and "site-packages" not in file:
                del sys.modules[name]
    return 0


def kernel(
    script: Annotated[Path, Argument(help="A PyPTO script. What follows it is the script's.")],
    arguments: Annotated[
        list[str] | None, Argument(metavar="[ITS ARGUMENTS]", show_default=False)
    ] = None,
    device: DeviceNames = None,
    runtime: Annotated[
        str, Option(help="pypto, or static for no casts and no dispatch.")
    ] = "pypto",
    cache: Annotated[str | None, Option(help="cold (the default), warm or in-model.")] = None,
    exact: Annotated[bool, Option("--exact", help="Run every instruction on every core.")] = False,
    force: Annotated[bool, Option("--force", help="Set PyPTO's rules aside.")] = False,
    as_json: Json = False,
    report: ReportFile = None,
    trace: TraceFile = None,
) -> None:
    """Run a PyPTO script unmodified: right values, every TileShape checked, and a timeline."""
    names, output = split_devices(device) or [api.DEFAULT_DEVICE], Output(as_json, report, trace)
    if not os.path.isfile(script) or not os.access(script, os.R_OK):
        raise InputError(f"cannot read the script {script}. Name a Python file.")
    output.check([script, *names, *(arguments or ())])
    launches, status = {}, 0
    for name, chosen in api.named_devices(names).items():
        with (
            api.profile(chosen, runtime=runtime, cache=cache, exact=exact, force=force) as profile,
            redirect_stdout(sys.stderr) if as_json else nullcontext(),
        ):
            status = _run_script(script, arguments or [], chosen) or status
        launches[name] = profile.results
    if any(launches.values()) or as_json or not status:
        output.send(Launches(script.name, launches))
    raise Exit(status)
