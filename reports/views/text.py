"""Small pieces of the terminal views."""

from __future__ import annotations

import io
import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from ascendsim.ops.ir.op import REGISTRY
from ascendsim.ops.ir.options import tile_text

Table = tuple[tuple[str, ...], list[tuple[str, ...]], str]  # The arguments of `table`.

WIDTH = 100
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """A name from a user's file must not move the cursor or recolour the terminal."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], str(text))


def duration(us: float) -> str:
    if us >= 1e6:
        return f"{us / 1e6:,.2f} s"
    return f"{us:,.0f} us" if us >= 1000 else f"{us:.1f} us" if us >= 100 else f"{us:.2f} us"


def size(size_bytes: float) -> str:
    for unit, step in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size_bytes >= step:
            return f"{size_bytes / step:,.1f}".removesuffix(".0") + f" {unit}"
    return f"{size_bytes:.0f} B"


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


def has_setter(op: str) -> bool:
    """Whether a line of PyPTO takes the op's tile as it is. conv's setter wants other extents."""
    return op in ("matmul", "scaled_mm") or not (op in REGISTRY and REGISTRY[op].cube_tiled)


def paste_line(tile: Sequence[Any], op: str) -> str:
    if isinstance(tile[0], int):
        return f"pypto.set_vec_tile_shapes({', '.join(map(str, tile))})"
    if not has_setter(op):
        return f"--cube-tile {tile_text(tile)}"
    return f"pypto.set_cube_tile_shapes({', '.join(str(list(pair)) for pair in tile)})"
