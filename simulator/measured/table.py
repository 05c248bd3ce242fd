"""CSV files as profilers write them and spreadsheets save them again."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ascendsim.configs.errors import InputError, excerpt
from ascendsim.configs.files import read_text

MAX_TABLE_BYTES = 512 << 20
MAX_TABLE_ROWS = 1_000_000
_LINES_ABOVE_HEADER = 50
_DELIMITERS = ",;\t|"
_UNIT_COLUMNS = ("unit", "units", "timeunit")
_OTHER_UNITS = r"([mn]?s|[mn]?secs?|(?:milli|nano)?seconds?|cycles?|\u6beb\u79d2)"
_UNIT_CELL = re.compile(rf"\W*{_OTHER_UNITS}\W*", re.IGNORECASE)
_UNIT_REMARK = re.compile(rf"(?:\bin\s|\bunits?\W+|\W[(\[]){_OTHER_UNITS}\b", re.IGNORECASE)
_MISSING = {"", "n/a", "na", "nan", "null", "none", "-", "#n/a"}


class Row(NamedTuple):
    line: int
    cells: dict[str, str]  # By `column_key`; missing values are empty.


@dataclass(frozen=True)
class Table:
    path: Path
    delimiter: str
    titles: list[str]
    above: list[str]  # The lines before the header.
    body: io.StringIO

    def rows(self, wanted: Collection[str]) -> Iterator[Row]:
        """The `wanted` columns of each row. Times must be in microseconds."""
        path, header = self.path, list(map(column_key, self.titles))
        places = {key: place for place, key in enumerate(header) if key in wanted}
        for key, place in places.items():
            if header.count(key) > 1:
                title = excerpt(self.titles[place].strip())
                raise InputError(f"{path} has two columns named {title}. Delete one.")
        width = max(place for place, key in enumerate(header) if key) + 1
        timed = [p for p, key in enumerate(header) if key in _UNIT_COLUMNS]
        timed += [place for key, place in places.items() if key.endswith("us")]
        for line, text in enumerate(self.above, 1):
            self._check_units(line, text.split(self.delimiter), timed, remark=text)
        for line, cells in self._records(width):
            filled = [cell for cell in cells[:width] if cell.strip()]
            if any(map(str.strip, cells[len(header) :])):
                raise InputError(
                    f"{path}, line {line}: there are more cells than columns. Put quotes around "
                    f"each cell that holds a {self.delimiter!r}."
                )
            remark = filled[0] if len(filled) == 1 else ""
            self._check_units(line, cells, timed, remark)
            if _looks_like_a_row(remark, width):
                raise InputError(
                    f"{path}, line {line}: the whole row is in one cell. Separate its cells with "
                    f"{self.delimiter!r}, as in the header."
                )
            row = {key: cells[p].strip() if p < len(cells) else "" for key, p in places.items()}
            # Files that were joined repeat their header.
            if len(filled) > 1 and not all(column_key(cell) == key for key, cell in row.items()):
                yield Row(line, {k: "" if x.lower() in _MISSING else x for k, x in row.items()})

    def _records(self, width: int) -> Iterator[tuple[int, list[str]]]:
        """Each with its first line. A quote that is left open swallows the rows after it."""
        reader = csv.reader(self.body, delimiter=self.delimiter, skipinitialspace=True)
        first = line = len(self.above) + 2
        try:
            for cells in reader:
                following = first + reader.line_num
                if following > line + 1 and any(
                    text.count(self.delimiter) >= _fewest_separators(width)
                    for cell in cells
                    for text in cell.split("\n")[1:]
                ):
                    raise csv.Error
                yield line, cells
                line = following
        except csv.Error as error:
            raise InputError(
                f"{self.path}, line {line}: a quote is not closed, so the rows after it would be "
                "read as one cell. Close it, or take it out."
            ) from error

    def _check_units(self, line: int, cells: list[str], timed: list[int], remark: str) -> None:
        stated = (_UNIT_CELL.fullmatch(cells[place]) for place in timed if place < len(cells))
        if unit := next(filter(None, stated), None) or _UNIT_REMARK.search(remark):
            raise InputError(
                f"{self.path}, line {line}: it gives the times in {unit[1]}, and the header in us. "
                "Convert them to microseconds, and take that unit out."
            )


def _fewest_separators(width: int) -> int:
    """Of a row. Empty cells at its end may have been left out."""
    return max(2, width // 2)


def _looks_like_a_row(text: str, width: int) -> bool:
    """Prose has a space after its commas."""
    counts = (len(re.findall(rf"{re.escape(mark)}(?! )", text)) for mark in _DELIMITERS)
    return bool(text) and max(counts) >= max(3, _fewest_separators(width))


def column_key(title: str) -> str:
    return re.sub(r"[^a-z0-9]", "", title.lower().replace("\u00b5", "u").replace("\u03bc", "u"))


def read_table(path: Path, is_header: Callable[[set[str]], bool], expected: str) -> Table:
    """The table under the first line that `is_header` accepts."""
    content = read_text(path, MAX_TABLE_BYTES)
    if max(map(content.count, "\r\n")) > MAX_TABLE_ROWS + _LINES_ABOVE_HEADER:
        raise InputError(f"{path} has over {MAX_TABLE_ROWS:,} rows. Split it.")
    text, above = io.StringIO(content, newline=None), list[str]()
    for line in islice(text, _LINES_ABOVE_HEADER):
        for delimiter in _DELIMITERS:
            try:
                titles = next(csv.reader([line], delimiter=delimiter))
            except csv.Error:
                continue
            if is_header(set(map(column_key, titles))):
                return Table(path, delimiter, titles, above, text)
        above.append(line)
    raise InputError(f"{path} has no header that is known here. It needs {expected}.")


def durations(table: Table, cells: Sequence[tuple[int, str]]) -> list[float | None]:
    """Times by line. The column as a whole says whether its decimal mark is a point or a comma."""
    plain = [re.sub(r"[\s'_]|(?<=\d)[u\u00b5\u03bc]s$", "", cell.lower()) for _, cell in cells]
    either = re.compile(r"\+?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 could be read both ways.
    path, marks = table.path, set()
    for cell in plain:
        if (mark := re.search(r"([.,])[^.,]*$", cell)) and not either.fullmatch(cell):
            grouping = cell.count(mark[1]) > 1
            marks.add({".": ",", ",": "."}[mark[1]] if grouping else mark[1])
    # A spreadsheet that separates with commas writes a decimal point. One that separates with
    # semicolons mostly does not, and of the others only whole times suggest grouping.
    grouping_points = table.delimiter == ";" or (
        table.delimiter != "," and any(cell.isdigit() for cell in plain)
    )
    for (line, given), cell in zip(cells, plain, strict=True) if len(marks) != 1 else ():
        if "," in cell or (grouping_points and either.fullmatch(cell)):
            name = "comma" if "," in cell else "point"
            raise InputError(
                f"{path}, line {line}: the {name} in {excerpt(given)} could mark decimals or "
                "thousands. Save the table with commas between cells, a decimal point and no "
                "grouping."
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
