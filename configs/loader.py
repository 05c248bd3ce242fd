"""Finds device files, follows their `extends` chains and validates the result."""

from __future__ import annotations

import os
import tomllib
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from ascendsim.configs.errors import InputError, excerpt, unknown
from ascendsim.configs.figures import (
    Figures,
    Grade,
    changes_in,
    flattened,
    own_figures,
    parent_of,
    read_toml,
    validated,
)
from ascendsim.configs.files import file_path
from ascendsim.configs.migration import migrated
from ascendsim.configs.model import Device
from ascendsim.configs.platform_ini import read_platform_ini
from ascendsim.configs.system_loader import SystemLike, load_system

DeviceLike = str | os.PathLike[str] | Device

DEFAULT_DEVICE = "a2"
_HERE = Path(__file__).parent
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


def load_device(given: DeviceLike, system: SystemLike | None = None) -> Device:
    """The device for a product, a SKU in any letter case, a file, or a Device.

    `system` says how it is linked to other dies, in place of its product's usual way.
    """
    if system is not None:
        return load_device(given).model_copy(update={"system": load_system(system)})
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
    figures = flattened(device.model_dump(exclude={"provenance"}), "", {})
    for key, origin in device.provenance.items():
        figures[key] = figures[key][0], origin.model_dump()
    figures["system"] = device.system, {}
    figures |= flattened(changes, "", {"grade": grade, "source": source})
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
    return read_toml(_HERE / "calibration.toml")


def _calibrated_figures(chip: str) -> Figures:
    figures = _chip_figures(chip)
    for scope in (figures["architecture"][0], figures["memory_system"][0]):
        figures |= flattened(_calibration().get(str(scope), {}), "", {})
    return figures


def _chip_figures(chip: str) -> Figures:
    table = read_toml(_HERE / "chips" / f"{chip}.toml")
    base = read_toml(_HERE / "architectures" / f"{table.pop('extends')}.toml")
    return flattened(base, "", {}) | flattened({"name": chip, **table}, "", {})


def _user_file(path: Path, chain: tuple[str, ...]) -> Figures:
    from_cann = path.suffix.lower() == ".ini"
    table = read_platform_ini(path, chip_names(), _built_in) if from_cann else read_toml(path)
    source = _resolve(parent_of(table, path, chain, "device"), path.parent)
    chain = (*chain, os.path.realpath(path))
    base = _calibrated_figures(source) if isinstance(source, str) else _user_file(source, chain)
    own = migrated(own_figures(table, path), base)
    own = changes_in(own, base, path, ("vector.instructions.", "accuracy."))
    if "system" in own:
        own["system"] = load_system(own["system"][0], path.parent), {}
    # A range from other measurements must not inherit what the chip's own rested on.
    renewed = tuple(key.removesuffix("measured_on") for key in own if key.endswith(".measured_on"))
    return {key: x for key, x in base.items() if not key.startswith(renewed)} | own


def _validated(figures: Figures, where: str) -> Device:
    system: Figures = {"system": (load_system(figures["system"][0]), {})}
    return validated(Device, figures | system, where, _WRONG_UNITS)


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
