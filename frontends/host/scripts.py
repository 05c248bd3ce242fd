"""Runs the user's Python files, with stand-ins for PyPTO, Triton and the NPU."""

from __future__ import annotations

import io
import os
import re
import runpy
import shlex
import sys
import traceback
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ascendsim.api.deferred import deferred
from ascendsim.api.profiles import Gate, current_profile, profile, rules_in_force
from ascendsim.api.site_tuner import SiteTuner
from ascendsim.configs.errors import InputError, SimError, need, unknown
from ascendsim.configs.model import Device
from ascendsim.ops.ir.sites import Choices, Params, unknown_constant
from ascendsim.ops.ir.subject import Bindable, Editors, Need, Subject
from ascendsim.ops.ir.trace import Launch, Trace
from ascendsim.ops.rules.judgement import PYPTO, together
from ascendsim.ops.stacks.compiling import compile_cost_of
from ascendsim.reports.results.kernel_tuning import KernelTuning
from ascendsim.reports.results.result import RuleError, Verdict
from ascendsim.reports.summary.check import check_of
from ascendsim.reports.views.text import remark

if TYPE_CHECKING:
    from concurrent.futures import Executor


@contextmanager
def _as_script(script: Path, arguments: Sequence[str]) -> Iterator[None]:
    from ascendsim.host.standins import stand_ins

    if not os.path.isfile(script) or not os.access(script, os.R_OK):
        raise InputError(f"cannot read the script {script}. Name a Python file.")
    folder, saved = os.path.dirname(os.path.realpath(script)), (sys.argv, sys.path[:], os.getcwd())
    loaded = set(sys.modules)
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, folder)
    try:
        with stand_ins():
            yield
    finally:
        sys.argv, sys.path[:], start = saved
        with suppress(FileNotFoundError):  # The script may have removed it.
            os.chdir(start)
        # On the next device, the script's own modules may take other branches.
        for name in sys.modules.keys() - loaded:
            file = vars(sys.modules[name]).get("__file__") or ""
            if file.startswith(folder + os.sep) and "site-packages" not in file:
                del sys.modules[name]


def run_script(script: Path, arguments: Sequence[str]) -> int:
    """As `python SCRIPT ARGUMENTS` would. Gives its exit status."""
    with _as_script(script, arguments):
        try:
            runpy.run_path(str(script), run_name="__main__")
        except SystemExit as exit:
            if exit.code is None or isinstance(exit.code, int):
                return exit.code or 0
            print(exit.code, file=sys.stderr)
            return 1
        except RuleError as error:
            gate = current_profile().gate
            if not (gate and error is gate.stopped_by):
                print(f"error: {error}", file=sys.stderr)
            return 1
        except SimError as error:
            place = "" if error.place else _own_place(error, script)
            for line in f"error: {place}{error}".splitlines():
                remark(line)
            return 1
        except BrokenPipeError:
            raise
        except Exception as error:
            frames = error.__traceback__  # Its own failure, shown from its own first frame.
            while frames is not None and frames.tb_frame.f_code.co_filename != str(script):
                frames = frames.tb_next
            traceback.print_exception(type(error), error, frames)
            return 1
    return 0


def _own_place(error: BaseException, script: Path) -> str:
    own = os.path.dirname(os.path.realpath(script)), str(script)
    frames = traceback.extract_tb(error.__traceback__)
    last = [f for f in frames if f.filename.startswith(own) and "site-packages" not in f.filename]
    return f"{last[-1].filename}:{last[-1].lineno}: {last[-1].line}\n" if last else ""


@contextmanager
def named_kernel(text: str, may_build: bool = False) -> Iterator[Any]:
    """Of FILE.py::KERNEL. The file is loaded as a module, and what it prints goes to stderr.

    With `may_build`, it may also be a function that builds a kernel.
    """
    file, _, name = text.rpartition("::")
    script = Path(file)
    with _as_script(script, ()):
        try:
            with redirect_stdout(sys.stderr):
                members = runpy.run_path(file, run_name=script.stem)
            kernels = {key: x for key, x in members.items() if isinstance(x, Bindable)}
            if may_build and callable(members.get(name)):
                kernels[name] = members[name]
            if name not in kernels:
                hint = "" if kernels else f"{file} has no jit function at its top level."
                raise unknown("kernel", name, kernels, hint)
            yield kernels[name]
        except (Exception, SystemExit) as error:
            place = _own_place(error, script)
            if isinstance(error, SimError) or not (place or isinstance(error, SyntaxError)):
                raise
            raise InputError(f"{place}{file} fails with {type(error).__name__}: {error}") from error


def refuse_if_tests(script: Path) -> None:
    """For a script that launched nothing."""
    if re.search(rb"^(def test|class Test)", script.read_bytes(), re.MULTILINE):
        raise InputError(
            f"{script} launched no kernel, but it holds tests. Run: pytest --ascendsim a2 "
            f"{shlex.quote(str(script))}"
        )


def _pass_through(
    script: Path, arguments: Sequence[str], params: Params | None, asks_compiler: bool = False
) -> tuple[Gate, tuple[str, ...]]:
    """Runs a script without timing it. Gives what it launched, and a note if it ended early.

    With `params`, even empty ones, the launches are kept for tuning.
    """
    kept: Any = None if params is None else []
    gate = current_profile().gate = Gate(
        only_checks=True, launches=kept, params=params or {}, asks_compiler=asks_compiler
    )
    with redirect_stdout(sys.stderr):
        failed = run_script(script, arguments)
    if all(judgement.ok for judgement in gate.judgements):
        if failed:
            raise InputError(f"{script} failed, so it was not checked to its end. Mend that first.")
        if gate.unchecked:
            raise InputError(f"{script} went on past a launch that failed: {gate.unchecked[0]}")
    if not gate.judgements:
        refuse_if_tests(script)
        raise InputError(f"{script} launched no kernel, so nothing was checked. Call one in it.")
    return gate, ("The script ended early, so any later launch was not seen.",) * bool(failed)


def check_script(
    script: Path,
    arguments: Sequence[str],
    device: str,
    options: Mapping[str, Any],
    asks_compiler: bool = False,
) -> Verdict:
    """One verdict on all its launches. What it prints goes to stderr."""
    with profile(device, values=False, **options):
        gate, notes = _pass_through(script, arguments, None, asks_compiler)
        rules = rules_in_force()
    count, judgement = len(gate.judgements), together(gate.judgements)
    call = f"{script.name}: {count:,} launch{'es' * (count > 1)}"
    judgement = replace(judgement, notes=judgement.notes + notes)
    has_triton = judgement.compiler != PYPTO
    need(has_triton or not asks_compiler, f"{script} has no Triton kernel. Leave --compiler out.")
    shown = (
        replace(rules.options, runtime="triton")
        if has_triton and PYPTO not in judgement.compiler
        else rules.options
    )
    whole = Trace(script.name, call, shown, ())
    cost = compile_cost_of(gate.checked.values(), rules.device)
    return Verdict(check_of(whole, judgement, rules.device, cost))


class _Script(Subject):
    """The launches of a script that has run. Each different one has its subject and its count."""

    def __init__(self, name: str, launches: Sequence[tuple[Subject, int]]) -> None:
        self._name, self._launches = name, launches
        self.editor = Editors({type(x.editor): x.editor for x, _ in launches}.values())

    @staticmethod
    def of(name: str, gate: Gate, device: Device) -> _Script:
        subjects, counts = dict[Hashable, Subject](), Counter[Hashable]()
        for kernel, subject in gate.launches or ():
            counts[key := (kernel.call, kernel.likeness)] += 1
            if subjects.setdefault(key, subject) is subject:
                again = subject.trace(device, Choices(), Need.VERDICT).launches[0].kernel
                need(
                    again.likeness == kernel.likeness,
                    f"{kernel.name} reads something that the script changes after its launch, so "
                    "it cannot be traced again. Pass that as an argument.",
                )
        return _Script(name, [(subjects[key], n) for key, n in counts.items()])

    def searching(self, params: Params) -> _Script:
        known = {name for subject, _ in self._launches for name in subject.searchable}
        for name in params.keys() - known:
            raise unknown_constant(name, known)
        return _Script(self._name, [
            (x.searching({name: params[name] for name in params if name in x.searchable}), n)
            for x, n in self._launches
        ])  # fmt: skip

    def exploring(self) -> _Script:
        return _Script(self._name, [(x.exploring(), n) for x, n in self._launches])

    def trace(self, device: Device, choices: Choices | None, need: Need) -> Trace:
        launches: list[Launch] = []
        for subject, count in self._launches:
            launches += subject.trace(device, choices, need).launches * count
        runtimes, options = {x.kernel.options.runtime for x in launches}, rules_in_force().options
        options = replace(options, runtime=runtimes.pop()) if len(runtimes) == 1 else options
        return Trace(self._name, self._name, options, tuple(launches))


def tune_script(
    script: Path,
    arguments: Sequence[str],
    device: str,
    options: Mapping[str, Any],
    params: Params,
    budget_s: float,
    executor: Executor | None,
) -> KernelTuning:
    with profile(device, values=False, **options):
        gate, notes = _pass_through(script, arguments, params)
        with _as_script(script, arguments), redirect_stdout(io.StringIO()), deferred.paused():
            chosen = current_profile().device
            subject = _Script.of(script.name, gate, chosen).searching(params)
            own = subject.trace(chosen, None, Need.VERDICT)
            found = SiteTuner(subject, own, chosen, executor).tune(budget_s)
    found._notes += notes
    return found
