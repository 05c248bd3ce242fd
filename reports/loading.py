"""A saved JSON report, as the object that wrote it."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ascendsim.configs.errors import InputError, excerpt
from ascendsim.configs.files import read_text
from ascendsim.reports.report import SCHEMA_VERSION, Report

MAX_REPORT_BYTES = 256 << 20


def load_report(source: str | os.PathLike[str] | Mapping[str, Any]) -> Any:
    """The report in a JSON file, or in the dict of `to_dict()`. It has its views, but no values."""
    # Imported here, because only this function needs every kind of report.
    from ascendsim.reports import comparison, launches, measured, result, tuning

    kinds: tuple[type[Report], ...] = (
        result.Result, result.Verdict, comparison.Comparison, comparison.Sweep, tuning.Tuning,
        launches.Launches, measured.Replay, measured.Calibration,
    )  # fmt: skip
    where = "the dict" if isinstance(source, Mapping) else os.fspath(source)
    text = "" if isinstance(source, Mapping) else read_text(Path(source), MAX_REPORT_BYTES)
    try:
        fields = dict(source) if isinstance(source, Mapping) else json.loads(text)
        version = fields["schema_version"]
        if version == SCHEMA_VERSION:
            report = {kind.kind: kind for kind in kinds}[fields["kind"]]._from_fields(fields)
            str(report)  # Figures that no run could give fail here, and not in some later view.
            return report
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
            f"{where} is not a report that --json or --report wrote ({excerpt(error)})."
        ) from error
    raise InputError(
        f"{where} has schema_version {excerpt(version)}, and this release reads {SCHEMA_VERSION}. "
        "Upgrade ascendsim."
    )
