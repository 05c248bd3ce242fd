"""Graded figures in TOML, as the files of devices and of systems hold them."""

from __future__ import annotations

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from ascendsim.configs.errors import InputError, excerpt, unknown
from ascendsim.configs.files import MAX_DEVICE_FILE_BYTES, read_text

SCHEMA_VERSION = 1
MAX_CHAIN_FILES = 32
_MAX_KEY_DEPTH = 8

Grade = Literal["spec", "measured", "vendor-model", "derived", "assumed", "fitted", "user"]
Figures = dict[str, tuple[object, dict[str, object]]]  # By dotted key: a value and its origin.
# Between these bounds a figure is impossible, but is what a data sheet says in another unit.
WrongUnits = Mapping[str, tuple[float, float, str]]  # By the end of a key, with the right unit.


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)


class Provenance(Frozen):
    grade: Grade
    source: str


Described = TypeVar("Described", bound=Frozen)


def numbers_in(table: dict[str, object], prefix: str = "") -> dict[str, float]:
    """By dotted key."""
    found: dict[str, float] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            found |= numbers_in(value, f"{prefix}{key}.")
        elif isinstance(value, int | float):
            found[prefix + key] = value
    return found


def parent_of(table: dict[str, Any], path: Path, chain: tuple[str, ...], kind: str) -> str:
    """Takes `extends` out of a user's file. `chain` has the files that have led to this one."""
    if os.path.realpath(path) in chain:
        raise InputError(f"{path} extends itself. End the chain at a built-in {kind}, such as a2.")
    if len(chain) >= MAX_CHAIN_FILES:
        raise InputError(f"{path}: more than {MAX_CHAIN_FILES} files extend one another.")
    if not isinstance(parent := table.pop("extends", None), str):
        raise InputError(f'{path} must start from another {kind}. Add a first line extends = "a2".')
    return parent


def own_figures(table: dict[str, Any], path: Path) -> Figures:
    return flattened({"name": path.stem, **table}, "", {"grade": "user", "source": path.name})


def changes_in(
    own: Figures, base: Figures, path: Path, open_tables: tuple[str, ...], listing: str = "NAME"
) -> Figures:
    """Only keys under `open_tables` may be new."""
    changes = {}
    for key, (value, origin) in own.items():
        if value is None and any(other.startswith(f"{key}.") for other in base):
            continue  # A table with nothing in it.
        if isinstance(value, list) and f"{key}." in open_tables:
            raise InputError(
                f"{path}: {key} are tables by name. Write [{key}.NAME], not [[{key}]]."
            )
        if key not in base and not key.startswith(open_tables):
            raise unknown_key(key, base, str(path), listing)
        if value is None:
            raise InputError(f"{path}: {key} has no value. Write {{ value = ..., grade = ... }}.")
        changes[key] = value, origin
    return changes


def unknown_key(key: str, known: Figures, where: str, listing: str = "NAME") -> InputError:
    """`listing` is what `ascendsim devices` takes to show such a file's keys."""
    # The commonest slip is the right name under the wrong [table].
    moved = [other for other in known if other.rpartition(".")[2] == key.rpartition(".")[2].lower()]
    hint = f"`ascendsim devices {listing}` lists every key."
    if moved:
        return InputError(f"{where}: unknown key {key!r}. Did you mean {moved[0]!r}? {hint}")
    return InputError(f"{where}: {unknown('key', key, known, hint)}")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(read_text(path, MAX_DEVICE_FILE_BYTES))
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
    version = table.pop("schema_version", SCHEMA_VERSION)
    if type(version) is not int:
        raise InputError(f"{path}: schema_version is a whole number without quotes, such as 1.")
    if version != SCHEMA_VERSION:
        raise InputError(
            f"{path} has schema_version {excerpt(version)}, and this release reads "
            f"{SCHEMA_VERSION}. Upgrade ascendsim, or correct the line."
        )
    return table


def flattened(table: Mapping[str, Any], prefix: str, origin: dict[str, object]) -> Figures:
    """`grade` and `source` hold for all that lies in their table; {value = ...} is one figure."""
    if prefix.count(".") > _MAX_KEY_DEPTH:
        raise InputError(f"the key {excerpt(prefix)} is nested deeper than any figure.")
    origin = origin | {key: table[key] for key in ("grade", "source") if key in table}
    figures: Figures = {}
    for key, value in table.items():
        if isinstance(value, dict):
            figures |= flattened(value, f"{prefix}{key}.", origin) or {prefix + key: (None, origin)}
        elif key not in ("grade", "source"):
            figures[prefix[:-1] if key == "value" and prefix else prefix + key] = value, origin
    return figures


def validated(
    kind: type[Described], figures: Figures, where: str, wrong_units: WrongUnits
) -> Described:
    nested: dict[str, Any] = {"provenance": {}}
    for key, (value, origin) in figures.items():
        if value is None:
            continue
        low, high, mend = next(
            (x for end, x in wrong_units.items() if key.endswith(end)), (0, 0, "")
        )
        if isinstance(value, int | float) and low < value < high:
            raise InputError(f"{where}: {key} = {value} is in the wrong unit. Give it in {mend}.")
        *tables, leaf = key.split(".")
        table = nested
        for name in tables:
            table = table.setdefault(name, {})
            if not isinstance(table, dict):
                raise InputError(f"{where}: {key} treats the figure {name} as a table.")
        table[leaf] = int(value) if isinstance(value, float) and value.is_integer() else value
        if not isinstance(value, str | Frozen) and not key.startswith("accuracy."):
            nested["provenance"][key] = origin
    try:
        return kind.model_validate(nested)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(str(part) for part in first["loc"] if part not in ("[key]", "provenance"))
        shown = "" if isinstance(first["input"], dict) else f" = {excerpt(first['input'])}"
        reason = first["msg"].removeprefix("Value error, ").replace("Input", "it")
        raise InputError(f"{where}: {key or 'it'}{shown} is refused: {reason}.") from error
