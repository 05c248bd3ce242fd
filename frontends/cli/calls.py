"""The commands that take one op and its operands: run, check, compare and tune."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from ascendsim.api import verbs
from ascendsim.api.tuning import DEFAULT_BUDGET_S
from ascendsim.api.workers import processes
from ascendsim.cli.operands import (
    array_paths,
    cube_tile_argument,
    params_argument,
    parse_operands,
    save_arrays,
    sweep_argument,
    tile_argument,
    whole_numbers,
)
from ascendsim.cli.output import Json, Output, ReportFile, TraceFile
from ascendsim.cli.workers import Jobs
from ascendsim.configs.errors import InputError, need
from ascendsim.configs.files import is_within_reach, replacing
from ascendsim.configs.loader import DEFAULT_DEVICE
from ascendsim.host.scripts import check_script, named_kernel, tune_script
from ascendsim.ops.ir.binding import OPTION_NAMES
from ascendsim.ops.ir.tensors import Spec
from ascendsim.reports.results.result import RuleError
from ascendsim.reports.views.text import remark

DeviceName = Annotated[
    str, Option("--device", "-d", help="a2, a3, 950pr, 950dt, a SKU, or a device file.")
]
DeviceNames = Annotated[
    list[str] | None,
    Option("--device", "--devices", "-d", help="Repeat it, or separate names with commas."),
]
SystemName = Annotated[
    str | None,
    Option("--system", help="How dies are linked: a name from `ascendsim devices`, or a file."),
]


def split_devices(given: list[str] | None) -> list[str] | None:
    names = [
        part
        for text in given or ()
        for part in ([text] if Path(text).suffix and "," not in text else text.split(","))
    ]
    return [name.strip() for name in names if name.strip()] or None


@dataclass(frozen=True)
class Typed:
    """The arguments that the four commands share."""

    op: Annotated[
        str,
        Argument(
            help="An op of `ascendsim ops`, FILE.py::KERNEL, or for check and tune, SCRIPT.py.",
            show_default=False,
        ),
    ]
    words: Annotated[
        list[str] | None,
        Argument(
            metavar="OPERANDS...",
            help="SHAPE:DTYPE[:NZ], FILE.npy, a number, or the op's NAME=VALUE.",
            show_default=False,
        ),
    ] = None
    tile: Annotated[str | None, Option(help="The vector TileShape, such as 64,128.")] = None
    cube_tile: Annotated[
        str | None, Option(help="L0,L1 for m, k and n, such as 128,128/64,256/256,256.")
    ] = None
    cores: Annotated[int | None, Option(help="Cube cores for matmul, else vector cores.")] = None
    grid: Annotated[str | None, Option(help="A Triton kernel's grid, such as 40 or 8,32.")] = None
    buffers: Annotated[int | None, Option(help="1 or 2. By default 2 where they fit.")] = None
    cache: Annotated[str | None, Option(help="cold (the default), warm, in-model or in-loop.")] = (
        None
    )
    runtime: Annotated[str | None, Option(help="static (an op's default), pypto or triton.")] = None
    system: SystemName = None
    l2_bypass: Annotated[bool, Option("--l2-bypass", help="Inputs skip L2.")] = False
    inplace: Annotated[bool, Option("--inplace", help="The result overwrites the input.")] = False
    exact: Annotated[bool, Option("--exact", help="Run every instruction on every core.")] = False
    force: Annotated[bool, Option("--force", help="Set the compiler's rules aside.")] = False
    strict: Annotated[bool, Option("--strict", help="Fail on warnings too.")] = False
    as_json: Json = False
    report: ReportFile = None

    def call(self, letter: str = "") -> tuple[list[Any], dict[str, Any]]:
        if self.is_script and self.system is not None:
            raise InputError(verbs.ON_ONE_DIE.format("each kernel of a script"))
        operands, keywords = parse_operands(self.words or (), letter)
        flags = {name: getattr(self, name) for name in (*OPTION_NAMES, "system")}
        flags["tile"] = None if self.tile is None else tile_argument(self.tile)
        flags["cube_tile"] = None if self.cube_tile is None else cube_tile_argument(self.cube_tile)
        if self.grid is not None:  # An op's grid is one number.
            grid = whole_numbers(self.grid, "a grid", "40 or 8,32")
            flags["grid"] = grid[0] if len(grid) == 1 else grid
        flags = {name: x for name, x in flags.items() if x is not None and x is not False}
        for name in keywords.keys() & {
            *flags,
            "op",
            "device",
            "devices",
            "top",
            "tune",
            "over",
            "values",
            "executor",
            "budget_s",
            "params",
            "compiler",
        }:
            raise InputError(f"{name} is not one of the op's keywords. Give it once, as an option.")
        return operands, keywords | flags

    @property
    def is_script(self) -> bool:
        return self.op.lower().endswith(".py")

    def subject(self, may_build: bool = False) -> AbstractContextManager[Any]:
        """The op's name, or the kernel."""
        return named_kernel(self.op, may_build) if "::" in self.op else nullcontext(self.op)

    def output(
        self, devices: list[str], trace: Path | None = None, save: Path | None = None
    ) -> Output:
        output = Output(self.as_json, self.report, trace)
        words = [*(self.words or ()), *filter(None, [self.system])]
        words = [*words, *(word.partition("=")[2] for word in words)]
        output.check([*devices, *words, *(word.rpartition(":")[0] for word in words)], save)
        return output


def with_call(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the shared arguments, in place of its first parameter."""
    shared = list(inspect.signature(Typed, eval_str=True).parameters.values())
    hints = inspect.get_annotations(Typed, eval_str=True)
    own = list(inspect.signature(command, eval_str=True).parameters.values())[1:]
    shared = [parameter.replace(annotation=hints[parameter.name]) for parameter in shared]

    def invoke(**given: Any) -> None:
        typed = Typed(**{parameter.name: given.pop(parameter.name) for parameter in shared})
        try:
            command(typed, **given)
        except RuleError as error:
            Output(typed.as_json, typed.report).send(error.verdict)
            raise Exit(1) from error

    parameters = [*shared[:2], *own, *shared[2:]]
    invoke.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    invoke.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    invoke.__name__, invoke.__doc__ = command.__name__, command.__doc__
    return invoke


@with_call
def run(
    typed: Typed,
    device: DeviceName = DEFAULT_DEVICE,
    save: Annotated[
        Path | None, Option(metavar="FILE.npy", help="Write the values.", rich_help_panel="Output")
    ] = None,
    trace: TraceFile = None,
    against: Annotated[
        str | None,
        Option(metavar='"OP [OPERANDS]"', help="The library's op to hold a kernel against."),
    ] = None,
) -> None:
    """Simulate an op or a kernel: how long it takes and why, and with .npy files, its values."""
    output, (operands, keywords) = typed.output([device], trace, save), typed.call()
    if save is not None and any(isinstance(x, Spec) for x in (*operands, *keywords.values())):
        raise InputError("--save needs values. Give every tensor as a .npy file, not SHAPE:DTYPE.")
    if against is not None:
        need("::" in typed.op, "--against is for a kernel, as in FILE.py::KERNEL. Leave it out.")
        name, *words = against.split() or [""]
        own, named = parse_operands(words, "")
        keywords["against"] = name, *own, named
    with typed.subject() as subject:
        result = verbs.simulate(subject, *operands, device=device, **keywords)
        _ = result._explained  # Its next steps run a kernel again, which needs the stand-ins.
    if save is not None and not result.outputs and result._run.is_on_links:
        raise InputError("--save needs the values of every die. Give a .npy file for each.")
    if save is not None:
        paths = array_paths(save, len(result.outputs))
        output.check_again(*paths)
        save_arrays(paths, result.outputs)
        for extra in paths[1:]:
            remark(f"A further output is in {extra}.")
    output.send(result)


@with_call
def check(
    typed: Typed,
    device: DeviceName = DEFAULT_DEVICE,
    compiler: Annotated[
        bool, Option("--compiler", help="Ask Triton-Ascend's real compiler too.")
    ] = False,
) -> None:
    """Validate a TileShape, a kernel or a script's launches: every finding at once, with mends."""
    output = typed.output([device, typed.op])
    if typed.is_script:
        options = replace(typed, words=None).call()[1]
        verdict = check_script(Path(typed.op), typed.words or (), device, options, compiler)
    else:
        operands, keywords = typed.call()
        with typed.subject() as subject:
            verdict = verbs.check(subject, *operands, device=device, compiler=compiler, **keywords)
    output.send(verdict)
    raise Exit(0 if verdict.ok else 1)


def _need_within_reach(files: Iterable[str]) -> None:
    for file in (file for file in files if os.path.exists(file) and not is_within_reach(file)):
        raise InputError(
            f"{os.path.realpath(file)} lies outside the working folder, so a patch of it would "
            "not apply here. Run tune from a folder that holds it."
        )


@with_call
def tune(
    typed: Typed,
    device: DeviceName = DEFAULT_DEVICE,
    top: Annotated[int, Option(help="For an op: how many tiles to show.")] = 5,
    budget: Annotated[
        float, Option(help="A cap in seconds. A search ends sooner by itself.")
    ] = DEFAULT_BUDGET_S,
    param: Annotated[
        list[str] | None,
        Option(
            metavar="NAME[=A,B,C]", help="A kernel's constant or constexpr to search. Repeat it."
        ),
    ] = None,
    patch: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="Write a kernel's changes as a diff.", rich_help_panel="Output"
        ),
    ] = None,
    jobs: Jobs = 1,
) -> None:
    """Find the fastest tiles of an op, or the tiles and options of a kernel or a script."""
    output = typed.output([device, typed.op.rpartition("::")[0] or typed.op], save=patch)
    verbs.check_budget(budget)
    params = verbs.parse_params(params_argument(param or ()))
    if patch is not None and not (typed.is_script or "::" in typed.op):
        raise InputError(
            "--patch needs a kernel or a script. For an op, paste the line that is printed."
        )
    if patch is not None:
        _need_within_reach([typed.op.rpartition("::")[0] or typed.op])
    with processes(jobs) as executor:
        if typed.is_script:
            options = replace(typed, words=None).call()[1]
            found = tune_script(
                Path(typed.op), typed.words or (), device, options, params, budget, executor
            )
        else:
            operands, keywords = typed.call()
            with typed.subject() as subject:
                found = verbs.tune(
                    subject,
                    *operands,
                    device=device,
                    top=top,
                    budget_s=budget,
                    params=params,
                    executor=executor,
                    **keywords,
                )
    if patch is not None and not found.patch:
        cause = (
            "No patch can make these changes" if found._changes else "There is nothing to change"
        )
        remark(f"{cause} in the source, so {patch} was not written.")
    elif patch is not None:
        _need_within_reach(found._files)
        output.check_again(patch)
        with replacing(patch) as file:
            file.write(os.fsencode(found.patch))
    output.send(found)


@with_call
def compare(
    typed: Typed,
    device: DeviceNames = None,
    tuned: Annotated[bool, Option("--tune", help="Give each product its best tile.")] = False,
    sweep: Annotated[
        str | None,
        Option(
            help="N=256..8192: a letter in the shapes, a kernel's parameter or a device figure."
        ),
    ] = None,
    jobs: Jobs = 1,
) -> None:
    """Show the products side by side, each on its own good tile unless one is given."""
    devices = split_devices(device)
    over, values = sweep_argument(sweep) if sweep is not None else ("", [])
    output, (operands, keywords) = typed.output(devices or []), typed.call(over)
    with processes(jobs) as executor, typed.subject(sweep is not None) as subject:
        keywords |= {"devices": devices, "tune": tuned, "executor": executor}
        if sweep is None:
            points = [verbs.compare(subject, *operands, **keywords)]
            output.send(points[0])
        else:
            swept = verbs.sweep(subject, *operands, over=over, values=values, **keywords)
            points = list(swept.points.values())
            output.send(swept)
    raise Exit(0 if any(point.results for point in points) else 1)
