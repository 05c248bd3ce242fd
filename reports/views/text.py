"""Small pieces of the terminal views."""

from __future__ import annotations

import io
import re
import sys
import textwrap
from collections.abc import Iterable, Sequence
from contextlib import suppress

Table = tuple[tuple[str, ...], list[tuple[str, ...]], str]  # The arguments of `table`.

WIDTH = 100
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """A name from a user's file must not move the cursor or recolour the terminal."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], str(text))


def remark(text: str) -> None:
    with suppress(OSError):  # With nowhere to say it, the exit status must still be right.
        print(printable(text), file=sys.stderr or io.StringIO())


def cut(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def bar(share: float, width: int = 20) -> str:
    filled = round(min(1.0, share) * width)
    return "#" * filled + "." * (width - filled)


def field(name: str, text: str, indent: int = 10) -> str:
    """`text` beside its name, wrapped under itself."""
    return textwrap.fill(
        printable(text), WIDTH, initial_indent=f"{name:<{indent - 1}} ",
        subsequent_indent=" " * indent, break_on_hyphens=False, break_long_words=False,
    )  # fmt: skip


def table(header: Sequence[str], rows: Iterable[Sequence[object]], align: str) -> str:
    """`align` has an l or an r for each column."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    rule = box.Box("    \n    \n -  \n    \n    \n    \n    \n    \n", ascii=True)
    grid = Table(box=rule, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for name, side in zip(header, align, strict=True):
        grid.add_column(
            Text(printable(name)), justify="left" if side == "l" else "right", overflow="fold"
        )
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    output = io.StringIO()
    Console(file=output, width=160, color_system=None, force_jupyter=False).print(grid)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())
