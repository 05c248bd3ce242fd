"""CSV files as profilers write them and spreadsheets save them again."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ascendsim.configs.errors import InputError, excerpt
from ascendsim.configs.files import read_text

MAX_TABLE_BYTES = 512 << 20
MAX_TABLE_ROWS = 1_000_000
_LINES_ABOVE_HEADER = 50
_MISSING = {"", "n/a", "na", "nan", "null", "none", "-", "#n/a"}


class Row(NamedTuple):
    line: int
    cells: dict[str, str]  # By `column_key`; missing values are empty.


def column_key(title: str) -> str:
    return re.sub(r"[^a-z0-9]", "", title.lower().replace("\u00b5", "u").replace("\u03bc", "u"))


def read_table(
    path: Path, wanted: Collection[str], is_header: Callable[[set[str]], bool], expected: str
) -> Iterator[Row]:
    """The `wanted` columns of each row under the first line that `is_header` accepts."""
    text = io.StringIO(read_text(path, MAX_TABLE_BYTES), newline=None)
    for above, line in enumerate(islice(text, _LINES_ABOVE_HEADER)):
        for delimiter in ",;\t|":
            try:
                header = [column_key(x) for x in next(csv.reader([line], delimiter=delimiter))]
            except csv.Error:
                continue
            if is_header(set(header)):
                return _rows(path, text, delimiter, header, wanted, above + 1)
    raise InputError(f"{path} has no header that is known here. It needs {expected}.")


def _rows(
    path: Path,
    text: io.StringIO,
    delimiter: str,
    header: list[str],
    wanted: Collection[str],
    above: int,
) -> Iterator[Row]:
    places = {key: place for place, key in enumerate(header) if key in wanted}
    for key in places:
        if header.count(key) > 1:
            raise InputError(f"{path} has two columns named {key}. Delete one.")
    width = max(place for place, key in enumerate(header) if key) + 1
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
    try:
        for count, cells in enumerate(reader):
            line, filled = above + reader.line_num, sum(map(bool, map(str.strip, cells[:width])))
            if count > MAX_TABLE_ROWS:
                raise InputError(f"{path} has over {MAX_TABLE_ROWS:,} rows. Split it.")
            if any(map(str.strip, cells[len(header) :])):
                raise InputError(
                    f"{path}, line {line}: there are more cells than columns. Put quotes around "
                    f"each cell that holds a {delimiter!r}."
                )
            row = {key: cells[p].strip() if p < len(cells) else "" for key, p in places.items()}
            # A lone cell is a remark, and files that were joined repeat their header.
            if filled > 1 and not all(column_key(cell) == key for key, cell in row.items()):
                yield Row(line, {k: "" if x.lower() in _MISSING else x for k, x in row.items()})
    except csv.Error as error:
        raise InputError(
            f"{path}, line {above + reader.line_num}: {error}. Check its quotes."
        ) from error


def durations(path: Path, cells: Sequence[tuple[int, str]]) -> list[float | None]:
    """Times by line. The column as a whole says whether its decimal mark is a point or a comma."""
    plain = [re.sub(r"[\s'_]|(?<=\d)[u\u00b5\u03bc]s$", "", cell.lower()) for _, cell in cells]
    either = re.compile(r"\+?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 could be read both ways.
    marks = set()
    for cell in plain:
        if (mark := re.search(r"([.,])[^.,]*$", cell)) and not either.fullmatch(cell):
            grouping = cell.count(mark[1]) > 1
            marks.add({".": ",", ",": "."}[mark[1]] if grouping else mark[1])
    doubtful = next(
        ((n, x) for (n, x), cell in zip(cells, plain, strict=True) if "," in cell), None
    )
    if doubtful and len(marks) != 1:
        raise InputError(
            f"{path}, line {doubtful[0]}: the comma in {excerpt(doubtful[1])} could mark decimals "
            "or thousands. Write every time with a decimal point and no grouping."
        )
    decimal, group = (",", ".") if marks == {","} else (".", ",")
    form = re.compile(
        rf"\+?(\d{{1,3}}(\{group}\d{{3}})+|\d{{0,18}})(\{decimal}\d*)?(e[-+]?\d{{1,2}})?"
    )
    times: list[float | None] = []
    for (line, given), cell in zip(cells, plain, strict=True):
        if cell and not (form.fullmatch(cell) and re.match(r"\D*\d", cell) and cell[0] != "e"):
            raise InputError(
                f"{path}, line {line}: {excerpt(given)} is not a time in microseconds."
            )
        times.append(float(cell.replace(group, "").replace(decimal, ".")) if cell else None)
    return times
