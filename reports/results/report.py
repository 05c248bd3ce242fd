"""What every public result can do: print itself, turn into JSON and be saved."""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cache
from html import escape
from json import dumps
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

from pydantic import TypeAdapter

from ascendsim.configs.errors import InputError
from ascendsim.configs.files import file_path, replacing
from ascendsim.reports.views.html.page import Section, render
from ascendsim.reports.views.html.still import still_chart
from ascendsim.reports.views.spreadsheet import Rows, csv_text

SCHEMA_VERSION = 1
FORMATS = (".json", ".csv", ".html")

Record = TypeVar("Record")


@cache
def adapter(record_type: type[Record]) -> TypeAdapter[Record]:
    return TypeAdapter(record_type)


def dump(record: Any) -> dict[str, Any]:
    plain: dict[str, Any] = adapter(type(record)).dump_python(record, mode="json")  # type: ignore[arg-type]
    return plain


def check_format(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"cannot tell a format from {path}. End the name in {', '.join(FORMATS)}.")


class Report(ABC):
    kind: ClassVar[str]

    @abstractmethod
    def __str__(self) -> str: ...

    @abstractmethod
    def _fields(self) -> dict[str, Any]: ...

    @classmethod
    @abstractmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self: ...

    @abstractmethod
    def _rows(self) -> Rows:
        """The CSV view."""

    @abstractmethod
    def _sections(self) -> Iterator[Section]:
        """The HTML view."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {str(self).splitlines()[0]}>"

    def to_dict(self) -> dict[str, Any]:
        return {"schema_version": SCHEMA_VERSION, "kind": self.kind, **self._fields()}

    def to_json(self) -> str:
        # Lists of numbers go on one line. No string holds a raw line break, so none is touched.
        text = dumps(self.to_dict(), indent=2, allow_nan=False)
        return re.sub(
            r"\[\n[-+\d.e,\s]+\]", lambda m: "".join(m[0].split()).replace(",", ", "), text
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON, CSV or HTML, by the file's extension."""
        path = file_path(path)
        check_format(path)
        if path.suffix.lower() == ".csv":
            text = csv_text(self._rows())
        elif path.suffix.lower() == ".html":
            text = render(self._sections())
        else:
            text = self.to_json() + "\n"
        with replacing(path) as file:
            file.write(text.encode(errors="backslashreplace"))

    def _repr_html_(self) -> str:
        """For Jupyter: the text, and then the charts."""
        drawn = (
            (x.title, still_chart(x.figure) if x.figure else x.drawing) for x in self._sections()
        )
        charts = (f"<h4>{escape(title)}</h4>{chart}" for title, chart in drawn if chart)
        return f"<pre>{escape(str(self))}</pre>{''.join(charts)}"
