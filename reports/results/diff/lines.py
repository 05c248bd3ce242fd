"""Matches two kernels' lines by their file and text, since an edit moves their numbers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from ascendsim.reports.results.diff.entries import Entry
from ascendsim.reports.summary.diff import LineChange

Places = dict[str, float]  # The time of each line that has one text, by its `source`.


def _by_file_and_text(entry: Entry) -> dict[tuple[str, str], Places]:
    found = defaultdict[tuple[str, str], Places](lambda: defaultdict(float))
    for run, count in entry.launches:
        for line in run.sources:
            file, text = line.source.rpartition(":")[0], " ".join(line.text.split())
            # That is its elapsed_us, which the first release did not have.
            found[file, text or line.source][line.source] += line.share * run.aicore_us * count
    return found


def _changes(text: str, before: Places, after: Places) -> Iterator[LineChange]:
    """Equal lines pair off in their order. If their count has changed, they are added up."""
    old, new = (sorted(own, key=lambda source: (len(source), source)) for own in (before, after))
    if len(old) == len(new):
        yield from (
            LineChange(text, before[a], after[b], a, b) for a, b in zip(old, new, strict=True)
        )
    else:
        before_us, after_us = (sum(own.values()) if own else None for own in (before, after))
        yield LineChange(text, before_us, after_us, ", ".join(old), ", ".join(new))


def line_changes(before: Entry, after: Entry) -> list[LineChange]:
    old, new = _by_file_and_text(before), _by_file_and_text(after)
    old_files, new_files = ({file for file, _ in own} for own in (old, new))
    gone, added = old_files - new_files, new_files - old_files
    if len(gone) == len(added) == 1:  # The edit was made in a copy.
        (copy,) = added
        old = {(copy if file in gone else file, text): x for (file, text), x in old.items()}
    return [
        change
        for key in old | new
        for change in _changes(key[1], old.get(key, {}), new.get(key, {}))
    ]
