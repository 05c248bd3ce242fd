"""A saved JSON report, as the object that wrote it."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from math import inf, isfinite
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ascendsim.configs.errors import InputError, excerpt
from ascendsim.configs.files import file_path, read_text
from ascendsim.reports.results.calibration import Calibration
from ascendsim.reports.results.comparison import Comparison, Sweep
from ascendsim.reports.results.diff.report import Diff
from ascendsim.reports.results.kernel_tuning import KernelTuning
from ascendsim.reports.results.model_comparison import ModelComparison
from ascendsim.reports.results.model_tuning import ModelTuning
from ascendsim.reports.results.plan import Plan
from ascendsim.reports.results.replay import Replay
from ascendsim.reports.results.report import SCHEMA_VERSION, Report
from ascendsim.reports.results.result import Result, Verdict
from ascendsim.reports.results.script import ScriptRun
from ascendsim.reports.results.tuning import Tuning

MAX_REPORT_BYTES = 256 << 20
_ROUNDING = 1e-6
_KINDS: tuple[type[Report], ...] = (
    Result, Verdict, Comparison, Sweep, Tuning, KernelTuning, ModelTuning, ModelComparison,
    ScriptRun, Replay, Calibration, Plan, Diff,
)  # fmt: skip


def _impossible(value: Any, key: str) -> Iterator[str]:
    """Numbers that are not finite, times and sizes that are no amounts, and ranges that fall."""
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _impossible(inner, key if key.endswith("_us") else name)
        if (value.get("low_us") or 0) > (value.get("high_us") or inf):
            yield "a range whose low_us is above its high_us"
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _impossible(inner, key)
    elif isinstance(value, float) and not isfinite(value):
        yield f"{key} = {value}"
    elif key.endswith(("_us", "_bytes", "cycles")) and (
        isinstance(value, str | bool) or (value or 0) < -_ROUNDING
    ):
        yield f"{key} = {excerpt(value)}"


def _migrated(value: Any) -> Any:
    """A run of the first release has one clock. Its time on the cores is that less its launch."""
    if isinstance(value, list):
        return list(map(_migrated, value))
    if not isinstance(value, Mapping):
        return value
    fields = {name: _migrated(inner) for name, inner in value.items()}
    if fields.get("kind") == Result.kind and "aicore_us" not in fields:
        fields["aicore_us"] = fields["time_us"] - fields["breakdown"]["launch_us"]
    return fields


def load_report(source: str | os.PathLike[str] | Mapping[str, Any]) -> Any:
    """The report in a JSON file, or in the dict of `to_dict()`. It has its views, but no values."""
    where = "the dict" if isinstance(source, Mapping) else str(file_path(source))
    text = "" if isinstance(source, Mapping) else read_text(Path(source), MAX_REPORT_BYTES)
    try:
        fields = dict(source) if isinstance(source, Mapping) else json.loads(text)
        version = fields["schema_version"]
        if version == SCHEMA_VERSION:
            if fault := next(_impossible(fields, ""), None):
                raise InputError(f"{where} has {fault}, which no run gives. Write it again.")
            report = {kind.kind: kind for kind in _KINDS}[fields["kind"]]._from_fields(
                _migrated(fields)
            )
            str(report)  # Figures that no run could give fail here, and not in some later view.
            return report
    except InputError:
        raise
    except ValidationError as error:
        first = error.errors()[0]
        fault = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        raise InputError(f"{where} is not a whole report ({fault}). Write it again.") from error
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        ArithmeticError,
        StopIteration,
        RecursionError,
    ) as error:
        raise InputError(
            f"{where} is not a report that --json or --report wrote. Give one of those."
        ) from error
    raise InputError(
        f"{where} has schema_version {excerpt(version)}, and this release reads {SCHEMA_VERSION}. "
        "Upgrade ascendsim."
    )
