"""`pytest --ascendsim DEVICE` runs PyPTO and Triton tests unmodified.

pytest loads this on every run, so nothing is done or imported until the option is given.
"""

from __future__ import annotations

import atexit
import os
import re
import sys
from collections import Counter
from collections.abc import Generator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

from ascendsim.configs.units import duration

if TYPE_CHECKING:
    from ascendsim.api.profiles import Profile

_PROPERTY = "ascendsim_launches"
_ROWS_SHOWN = 40


def pytest_addoption(parser: pytest.Parser) -> None:
    text = "Run kernels on a simulated NPU: a2, a3, 950pr, 950dt, a SKU or a device file."
    parser.getgroup("ascendsim").addoption("--ascendsim", metavar="DEVICE", help=text)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest may import pypto already."""
    if (device := early_config.known_args_namespace.ascendsim) is None:
        return
    from unittest.mock import patch

    from ascendsim.api.profiles import Gate, profile
    from ascendsim.configs.errors import SimError
    from ascendsim.host.standins import stand_ins

    stack = ExitStack()
    early_config.add_cleanup(stack.close)
    try:
        opened = stack.enter_context(profile(device))
    except SimError as error:
        raise pytest.UsageError(f"--ascendsim: {error}") from None
    opened.gate = Gate()
    stack.enter_context(patch.dict(os.environ, {"TILE_FWK_DEVICE_ID": "0"} | dict(os.environ)))
    if early_config.invocation_params.args == tuple(sys.argv[1:]):
        # This is the process's own command, and a conftest may use the NPU in an exit hook.
        stack = ExitStack()
        atexit.register(stack.close)
    stack.enter_context(stand_ins())
    early_config.pluginmanager.register(_Launches(opened))


class _Launches:
    """They travel on the tests' reports, and so come back from parallel workers too."""

    def __init__(self, opened: Profile) -> None:
        self._profile = opened
        self._rows: Counter[tuple[Any, ...]] = Counter()
        self._findings: dict[str, None] = {}

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, Any]:
        from ascendsim.ops.rules.rule import is_aside

        report = yield
        runs, self._profile.results[:] = [x._run for x in self._profile.results], []
        launches = [[run.op, run.time_us, run.aicore_us] for run in runs]
        found = (x for run in runs for x in run.findings if not is_aside(x))
        said = {
            f"{'PyPTO would refuse this' if x.level == 'error' else 'warning'}: {x.message}"
            for x in found
        }
        setattr(report, _PROPERTY, [launches, sorted(said)])
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        launches, findings = getattr(report, _PROPERTY, ((), ()))
        self._rows.update((report.nodeid, *launch) for launch in launches)
        self._findings |= dict.fromkeys(findings)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        from ascendsim.reports.views.text import printable, table

        count, device = self._rows.total(), self._profile.device.name
        terminalreporter.section(f"ascendsim: {count:,} launch{'es' * (count != 1)} on {device}")
        rows: list[tuple[str, ...]] = [
            (
                re.sub(r"^[^:]*/", "", test)[-60:],
                kernel[:40],
                f"{times:,}",
                duration(us),
                duration(cores_us),
            )
            for (test, kernel, us, cores_us), times in self._rows.items()
        ]
        shown = rows if terminalreporter.verbosity > 0 else rows[:_ROWS_SHOWN]
        if shown:
            heads = "Test", "Kernel", "Launches", "Each", "On the cores"
            terminalreporter.write_line(table(heads, shown, "llrrr"))
        if len(shown) < len(rows):
            terminalreporter.write_line(f"{len(rows) - len(shown):,} more rows: -v shows them.")
        for finding in self._findings:
            terminalreporter.write_line(printable(finding))
