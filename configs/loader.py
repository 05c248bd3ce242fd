"""Finds device files, follows their `extends` chains and validates the result."""

from __future__ import annotations

import os
import tomllib
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ascendsim.configs.errors import InputError, excerpt, unknown
from ascendsim.configs.files import MAX_DEVICE_FILE_BYTES, file_path, read_text
from ascendsim.configs.migration import Figures, migrated
from ascendsim.configs.model import SCHEMA_VERSION, Device, Grade
from ascendsim.configs.platform_ini import read_platform_ini

DeviceLike = str | os.PathLike[str] | Device

DEFAULT_DEVICE = "a2"
MAX_CHAIN_FILES = 32
_MAX_KEY_DEPTH = 8
_HERE = Path(__file__).parent
# Between these bounds a figure is no chip's, but is what a data sheet says in a larger unit.
_WRONG_UNITS = {
    "clock_mhz": (0, 20, "MHz, such as 1800 for 1.8 GHz"),
    "bandwidth.hbm_peak_gb_s": (1, 10, "GB/s, such as 1800 for 1.8 TB/s"),
    "bandwidth.l2_peak_gb_s": (1, 10, "GB/s, such as 8000 for 8 TB/s"),
    "memory.l2_bytes": (8, 1024, "bytes, such as 201_326_592 for 192 MiB"),
    "memory.hbm_bytes": (8, 1024, "bytes, such as 68_719_476_736 for 64 GiB"),
}


@cache
def products() -> dict[str, str]:
    """Each product's name, with the chip that stands for it."""
    return {name: chip for name, chip in _names().items() if isinstance(chip, str)}


@cache
def _names() -> dict[str, Any]:
    return tomllib.loads((_HERE / "products.toml").read_text("utf-8"))


def soc_version(device: Device) -> int:
    """Its number in torch_npu's enumeration."""
    numbers: dict[str, int] = _names()["soc_versions"]
    return numbers.get(device.name) or numbers.get(device.product, numbers["unlisted"])


@cache
def chip_names() -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in (_HERE / "chips").glob("*.toml")))


def load_device(given: DeviceLike) -> Device:
    """The device for a product, a SKU in any letter case, a file, or a Device."""
    if isinstance(given, Device):
        return given
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"a device is a name, a file or a Device, not {excerpt(given)}.")
    source = _resolve(given if isinstance(given, str) else str(file_path(given)), Path())
    if isinstance(source, str):
        return _built_in(source)
    return _validated(_user_file(source, ()), str(source))


@cache
def published_device(name: str) -> Device:
    """A built-in chip with its published figures only: nothing in it is fitted."""
    chip = _resolve(name, Path())
    if isinstance(chip, Path):
        raise InputError(f"{name} is a file, and only built-in chips have published figures.")
    return _validated(_chip_figures(chip), chip)


def with_figures(
    device: Device, changes: Mapping[str, Any], source: str, grade: Grade = "user"
) -> Device:
    """A copy of `device` with some figures changed, by dotted key."""
    figures = _flatten(device.model_dump(exclude={"provenance"}), "", {})
    for key, origin in device.provenance.items():
        figures[key] = figures[key][0], origin.model_dump()
    figures |= _flatten(changes, "", {"grade": grade, "source": source})
    return _validated(figures, source)


def _resolve(name: str, folder: Path) -> str | Path:
    """A built-in chip's name, or the path of a user's file."""
    chips = {chip.lower(): chip for chip in chip_names()}
    short = {chip.rpartition("_")[2]: spelt for chip, spelt in chips.items()}
    key = name.strip().lower().removeprefix("ascend").removeprefix("atlas").strip(" _-")
    key = _names()["nicknames"].get(key, key)
    if chip := products().get(key) or chips.get(key) or short.get(key):
        return chip
    path = folder / os.path.expanduser(file_path(name) if name else name)
    if path.suffix or os.path.isfile(path):
        return path
    hint = "`ascendsim devices` lists them; for another, name its CANN platform .ini, or a .toml."
    raise unknown("device", name, [*products(), *chip_names()], hint)


@cache
def _built_in(chip: str) -> Device:
    return _validated(_calibrated_figures(chip), chip)


@cache
def _calibration() -> dict[str, Any]:
    return _parse(_HERE / "calibration.toml")


def _calibrated_figures(chip: str) -> Figures:
    figures = _chip_figures(chip)
    for scope in (figures["architecture"][0], figures["memory_system"][0]):
        figures |= _flatten(_calibration().get(str(scope), {}), "", {})
    return figures


def _chip_figures(chip: str) -> Figures:
    table = _parse(_HERE / "chips" / f"{chip}.toml")
    base = _parse(_HERE / "architectures" / f"{table.pop('extends')}.toml")
    return _flatten(base, "", {}) | _flatten({"name": chip, **table}, "", {})


def _user_file(path: Path, chain: tuple[str, ...]) -> Figures:
    from_cann = path.suffix.lower() == ".ini"
    table = read_platform_ini(path, chip_names(), _built_in) if from_cann else _parse(path)
    if os.path.realpath(path) in chain:
        raise InputError(f"{path} extends itself. End the chain at a built-in chip, such as a2.")
    if len(chain) >= MAX_CHAIN_FILES:
        raise InputError(f"{path}: more than {MAX_CHAIN_FILES} files extend one another.")
    parent = table.pop("extends", None)
    if not isinstance(parent, str):
        raise InputError(f'{path} must start from another device. Add a first line extends = "a2".')
    source = _resolve(parent, path.parent)
    chain = (*chain, os.path.realpath(path))
    base = _calibrated_figures(source) if isinstance(source, str) else _user_file(source, chain)
    own = _flatten({"name": path.stem, **table}, "", {"grade": "user", "source": path.name})
    own = migrated(own, base)
    for key, (value, _) in list(own.items()):
        if value is None and any(other.startswith(f"{key}.") for other in base):
            del own[key]  # A table with nothing in it.
        elif key not in base and not key.startswith(("vector.instructions.", "accuracy.")):
            raise _unknown_key(key, base, str(path))
        elif value is None:
            raise InputError(f"{path}: {key} has no value. Write {{ value = ..., grade = ... }}.")
    # A range from other measurements must not inherit what the chip's own rested on.
    renewed = tuple(key.removesuffix("measured_on") for key in own if key.endswith(".measured_on"))
    return {key: x for key, x in base.items() if not key.startswith(renewed)} | own


def _unknown_key(key: str, known: Figures, where: str) -> InputError:
    # The commonest slip is the right name under the wrong [table].
    moved = [other for other in known if other.rpartition(".")[2] == key.rpartition(".")[2].lower()]
    hint = "`ascendsim devices NAME` lists every key."
    if moved:
        return InputError(f"{where}: unknown key {key!r}. Did you mean {moved[0]!r}? {hint}")
    return InputError(f"{where}: {unknown('key', key, known, hint)}")


def _parse(path: Path) -> dict[str, Any]:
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


def _flatten(table: Mapping[str, Any], prefix: str, origin: dict[str, object]) -> Figures:
    """`grade` and `source` hold for all that lies in their table; {value = ...} is one figure."""
    if prefix.count(".") > _MAX_KEY_DEPTH:
        raise InputError(f"the key {excerpt(prefix)} is nested deeper than any device figure.")
    origin = origin | {key: table[key] for key in ("grade", "source") if key in table}
    figures: Figures = {}
    for key, value in table.items():
        if isinstance(value, dict):
            figures |= _flatten(value, f"{prefix}{key}.", origin) or {prefix + key: (None, origin)}
        elif key not in ("grade", "source"):
            figures[prefix[:-1] if key == "value" and prefix else prefix + key] = value, origin
    return figures


def _validated(figures: Figures, where: str) -> Device:
    nested: dict[str, Any] = {"provenance": {}}
    for key, (value, origin) in figures.items():
        if value is None:
            continue
        low, high, mend = _WRONG_UNITS.get(key, (0, 0, ""))
        if isinstance(value, int | float) and low < value < high:
            raise InputError(f"{where}: {key} = {value} is in the wrong unit. Give it in {mend}.")
        *tables, leaf = key.split(".")
        table = nested
        for name in tables:
            table = table.setdefault(name, {})
            if not isinstance(table, dict):
                raise InputError(f"{where}: {key} treats the figure {name} as a table.")
        table[leaf] = int(value) if isinstance(value, float) and value.is_integer() else value
        if not isinstance(value, str) and not key.startswith("accuracy."):
            nested["provenance"][key] = origin
    try:
        return Device.model_validate(nested)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(str(part) for part in first["loc"] if part not in ("[key]", "provenance"))
        shown = "" if isinstance(first["input"], dict) else f" = {excerpt(first['input'])}"
        reason = first["msg"].removeprefix("Value error, ").replace("Input", "it")
        raise InputError(f"{where}: {key}{shown} is refused: {reason}.") from error


def named_devices(given: Iterable[DeviceLike] | DeviceLike | None) -> dict[str, Device]:
    """By name as given; the four products if none is."""
    listed = products() if given is None else given
    several = isinstance(listed, Iterable) and not isinstance(listed, str | Device)
    devices: dict[str, Device] = {}
    for one in listed if several else [listed]:  # type: ignore[union-attr]
        loaded = load_device(one)  # type: ignore[arg-type]
        name = loaded.name if isinstance(one, Device) else str(one)
        devices[name if devices.get(name, loaded) == loaded else f"{name} #{len(devices) + 1}"] = (
            loaded
        )
    if not devices:
        raise InputError(
            "no device is named. Name one, or leave devices out for all four products."
        )
    return devices
