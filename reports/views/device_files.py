"""A calibration as TOML: a user's device file, or the table that the package ships."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence

from ascendsim.configs.figures import SCHEMA_VERSION
from ascendsim.configs.model import Device
from ascendsim.reports.views.text import printable
from ascendsim.simulator.measured.calibration import Calibrated, FittedRow
from ascendsim.simulator.measured.ranges import error_ranges


def _quoted(text: str) -> str:
    return json.dumps(printable(text), ensure_ascii=False)


def _origin(calibrated: Calibrated) -> list[str]:
    return ['grade = "fitted"', f"source = {_quoted(f'ascendsim calibrate {calibrated.file}')}"]


def _figures(calibrated: Calibrated, *scopes: str) -> Iterator[str]:
    return (f"{x.key} = {x.after}" for x in calibrated.figures if x.scope in scopes)


def _accuracy(rows: Sequence[FittedRow], by_source: bool, **changes: str) -> Iterator[str]:
    for key, errors in error_ranges(rows, by_source).items():
        for name, x in (errors.model_dump() | changes).items():
            yield f"accuracy.{key}.{name} = {_quoted(x) if isinstance(x, str) else x}"


def device_toml(calibrated: Calibrated, device: Device, extends: str, name: str) -> str:
    rows = [row for row in calibrated.rows if row.device == device.name]
    lines = [
        f"schema_version = {SCHEMA_VERSION}",
        f"extends = {_quoted(extends)}",
        f"name = {_quoted(name)}",
    ]
    lines += [
        *_origin(calibrated),
        "",
        *_figures(calibrated, device.architecture, device.memory_system),
    ]
    return "\n".join([*lines, *_accuracy(rows, False, measured_on=name), ""])


def shipped_toml(calibrated: Calibrated, devices: Mapping[str, Device]) -> str:
    """A chip takes its architecture's table, and then its memory system's."""
    lines = ["# Written by the command in docs/accuracy.md.", f"schema_version = {SCHEMA_VERSION}"]
    for scope in sorted({x for d in devices.values() for x in (d.architecture, d.memory_system)}):
        rows = [row for row in calibrated.rows if scope == devices[row.device].architecture]
        if entries := [*_figures(calibrated, scope), *_accuracy(rows, True)]:
            lines += ["", f"[{_quoted(scope)}]", *_origin(calibrated), *entries]
    return "\n".join([*lines, ""])
