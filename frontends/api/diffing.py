"""`sim.diff`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from math import isfinite
from typing import Any

from ascendsim.configs.errors import InputError, excerpt
from ascendsim.reports.results.diff.changes import listed, pair_of, unlike
from ascendsim.reports.results.diff.entries import Entry, entries_of, paired
from ascendsim.reports.results.diff.report import Diff
from ascendsim.reports.results.loading import load_report
from ascendsim.reports.results.report import Report
from ascendsim.reports.summary.diff import Difference

Given = Report | str | os.PathLike[str] | Mapping[str, Any]


def _share(given: float | str) -> float:
    text = str(given).strip()
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        number = -1
    if not isfinite(number) or number < 0:
        raise InputError(f"{excerpt(given)} is no slowdown to fail over. Give one as 5% or 0.05.")
    if text.endswith("%"):
        return number / 100
    if number >= 1:
        raise InputError(
            f"a slowdown of {number:g} could mean {number:g}% or {100 * number:g}%. "
            "Write it with its % sign."
        )
    return number


def _read(given: Given, side: str) -> tuple[str, list[Entry]]:
    """The name of its file, if it is one, and its entries."""
    file = os.fsdecode(given) if isinstance(given, str | os.PathLike) else ""
    if not isinstance(given, Report | str | os.PathLike | Mapping):
        raise InputError(f"`{side}` is {excerpt(given)}. Give a report, or the name of its file.")
    report = given if isinstance(given, Report) else load_report(given)
    return file, entries_of(report, file or f"`{side}`")


def _names(entries: list[Entry]) -> str:
    return listed([entry.name for entry in entries if entry.launches])


def _left_out(entries: list[Entry], used: set[Entry], side: str) -> Iterator[str]:
    if others := [entry for entry in entries if entry.launches and entry not in used]:
        yield f"Timed only {side}, and so left out: {_names(others)}."


def diff(before: Given, after: Given, *, fail_over: float | str | None = None) -> Diff:
    """Two reports side by side. Each is a report, its JSON file, or the dict of `to_dict()`.

    `ok` is false if `after` is slower by more than `fail_over`, which is given as 0.05 or "5%".
    """
    limit = None if fail_over is None else _share(fail_over)
    (before_file, old), (after_file, new) = _read(before, "before"), _read(after, "after")
    if not any(entry.launches for entry in old):
        where = before_file or "`before`"
        raise InputError(f"{where} has no time in it, as nothing ran. Give a report that has one.")
    matches = {a: b for a, b in paired(old, new).items() if a.launches}
    timed = {a: b for a, b in matches.items() if b.launches}
    if not matches:
        raise InputError(
            f"the reports have timed nothing in common. Before: {_names(old)}. "
            f"After: {_names(new)}. Write both with the same --device and --sweep."
        )
    notes = [note for both in timed.items() for note in unlike(*both)]
    notes += _left_out(old, set(matches), "before")
    notes += _left_out(new, set(timed.values()), "after")
    pairs = tuple(pair_of(*both) for both in timed.items())
    lost = tuple(entry.name for entry in matches if entry not in timed)
    return Diff(
        Difference(before_file, after_file, limit, pairs, lost, tuple(dict.fromkeys(notes)))
    )
