"""Finds the files of systems, follows their `extends` chains and validates the result."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from ascendsim.configs.errors import InputError, excerpt, unknown
from ascendsim.configs.figures import (
    Figures,
    changes_in,
    flattened,
    own_figures,
    parent_of,
    read_toml,
    unknown_key,
    validated,
)
from ascendsim.configs.files import file_path
from ascendsim.configs.system import Level, System

SystemLike = str | os.PathLike[str] | System

_FOLDER = Path(__file__).parent / "systems"
_LISTING = "--system NAME"
_WRONG_UNITS = {
    "_gb_s": (1e5, 1e30, "GB/s, such as 25 for 200 Gbit/s"),
    "_us": (0, 1e-3, "microseconds, such as 1.5"),
    "buffer_bytes": (8, 1 << 14, "bytes, such as 419_430_400 for 400 MiB"),
}


@cache
def system_names() -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in _FOLDER.glob("*.toml")))


def load_system(given: object, folder: Path = Path()) -> System:
    """The system for a built-in name in any letter case, a file, or a System."""
    if isinstance(given, System):
        return given
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"a system is a name or a file, not {excerpt(given)}.")
    source = _resolve(os.fspath(given), folder)
    if isinstance(source, str):
        return _built_in(source)
    return validated(System, _user_file(source, ()), str(source), _WRONG_UNITS)


def with_link_figures(system: System, changes: Mapping[str, float], source: str) -> System:
    """A copy with some figures changed, by dotted key. It quotes no range."""
    figures = flattened(system.model_dump(exclude={"provenance", "accuracy"}), "", {})
    figures |= {key: (figures[key][0], x.model_dump()) for key, x in system.provenance.items()}
    figures |= {key: (x, {"grade": "user", "source": source}) for key, x in changes.items()}
    return validated(System, figures, source, _WRONG_UNITS)


def _resolve(name: str, folder: Path) -> str | Path:
    key = name.strip().lower()
    if (key := "950" if key in ("950pr", "950dt") else key) in system_names():
        return key
    path = folder / os.path.expanduser(file_path(name) if name else name)
    if path.suffix or os.path.isfile(path):
        return path
    raise unknown(
        "system", name, system_names(), "`ascendsim devices` lists them, or name a .toml."
    )


def _built_in_figures(name: str) -> Figures:
    table = read_toml(_FOLDER / f"{name}.toml")
    base = _built_in_figures(table.pop("extends")) if "extends" in table else {}
    # A built-in system has levels of its own, and borrows only the rest.
    rest = {key: x for key, x in base.items() if not key.startswith(("levels.", "accuracy."))}
    return rest | flattened({"name": name, **table}, "", {})


@cache
def _built_in(name: str) -> System:
    return validated(System, _built_in_figures(name), name, _WRONG_UNITS)


def _user_file(path: Path, chain: tuple[str, ...]) -> Figures:
    table = read_toml(path)
    source = _resolve(parent_of(table, path, chain, "system"), path.parent)
    chain = (*chain, os.path.realpath(path))
    base = _built_in_figures(source) if isinstance(source, str) else _user_file(source, chain)
    own = changes_in(own_figures(table, path), base, path, ("levels.",), _LISTING)
    for key in (key for key in own if key.startswith("levels.")):
        level, _, field = key.removeprefix("levels.").partition(".")
        if field not in Level.model_fields:
            raise unknown_key(key, base, str(path), _LISTING)
        needed = (
            f"levels.{level}.{name}" for name, x in Level.model_fields.items() if x.is_required()
        )
        if missing := [name for name in needed if name not in base | own]:
            known = dict.fromkeys(x.split(".")[1] for x in base if x.startswith("levels."))
            raise InputError(
                f"{path}: {excerpt(level)} is a new level, beside {', '.join(known)}. Give it "
                f"{', '.join(name.rpartition('.')[2] for name in missing)} too, or mend its name."
            )
    if any(key.startswith(("levels.", "hccl.")) for key in own):  # Others were measured.
        base = {key: x for key, x in base.items() if not key.startswith("accuracy.")}
    return base | own
