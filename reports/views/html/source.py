"""A function's source, with the heat of each line."""

from __future__ import annotations

from collections.abc import Iterator

from ascendsim.configs.units import duration, size
from ascendsim.reports.summary.records import Listing, Run
from ascendsim.reports.views.html.page import HeatedLine


def heated_source(run: Run, listing: Listing) -> Iterator[HeatedLine]:
    for number, text in enumerate(listing.lines, listing.first_line):
        own = [x for x in run.sources if x.source == f"{listing.file}:{number}"]
        share, moved = sum(x.share for x in own), sum(x.gm_bytes for x in own)
        cells = (
            f"{share:.0%}", duration(sum(x.elapsed_us for x in own)), own[0].pipe,
            f"{sum(x.tasks for x in own):,}", size(moved) * bool(moved),
        ) if own else ("",) * 5  # fmt: skip
        yield HeatedLine(
            number, share / max(x.share for x in run.sources), cells, text.expandtabs()
        )
