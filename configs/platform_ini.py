"""A CANN platform file as a device.

The file gives cores, clock and capacities. All timing figures come from the built-in chip of its
name, or else the nearest one. The file's `ddr_rate` is no bandwidth, but within a product it rises
with HBM's, so it scales that chip's peak.
"""

from __future__ import annotations

import configparser
from collections.abc import Callable, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from ascendsim.configs.errors import InputError, excerpt
from ascendsim.configs.files import MAX_DEVICE_FILE_BYTES, read_text
from ascendsim.configs.model import Device

# By our key: the section and the key in the file.
_FIGURES = {
    "cube_cores": ("socinfo", "cube_core_cnt"),
    "vector_cores": ("socinfo", "vector_core_cnt"),
    "clock_mhz": ("aicorespec", "cube_freq"),
    "memory.l2_bytes": ("socinfo", "l2_size"),
    "memory.ub_bytes": ("aicorespec", "ub_size"),
    "memory.l1_bytes": ("aicorespec", "l1_size"),
    "memory.l0a_bytes": ("aicorespec", "l0_a_size"),
    "memory.l0b_bytes": ("aicorespec", "l0_b_size"),
    "memory.l0c_bytes": ("aicorespec", "l0_c_size"),
}
_DDR_RATE = ("aicorememoryrates", "ddr_rate")
_FEWEST_SHARED_LETTERS = 4  # 910B, 910_, 950P or 950D: the family is then known.


def _shared_letters(first: str, second: str) -> int:
    return len(list(takewhile(bool, map(str.__eq__, first, second))))


def _sections(path: Path) -> dict[str, dict[str, str]]:
    lines = [line.strip() for line in read_text(path, MAX_DEVICE_FILE_BYTES).splitlines()]
    start = next((n for n, line in enumerate(lines) if line.startswith("[")), len(lines))
    parser = configparser.ConfigParser(
        interpolation=None, strict=False, allow_no_value=True, inline_comment_prefixes=("#", ";")
    )
    try:
        parser.read_string("\n".join(lines[start:]))
    except configparser.Error as error:
        raise InputError(
            f"{path} is not a platform .ini file: {error.message.splitlines()[0]}"
        ) from error
    return {
        name.strip().lower(): {
            key: (value or "").strip("\"'") for key, value in parser[name].items()
        }
        for name in parser.sections()
    }


def read_platform_ini(
    path: Path, chips: Sequence[str], built_in: Callable[[str], Device]
) -> dict[str, Any]:
    """The table that a device file with the same figures would hold."""
    sections = _sections(path)

    def text(section: str, key: str) -> str:
        return sections.get(section, {}).get(key, "")

    def figure(section: str, key: str) -> int:
        if not (given := text(section, key)):
            raise InputError(
                f"{path} has no {key} under [{section}]. Use the platform file of an A2, A3 or "
                "950 part."
            )
        if not (given.isascii() and given.isdigit() and len(given) < 20):
            raise InputError(f"{path}: {key} is {excerpt(given)}. Write it in digits alone.")
        return int(given)

    table: dict[str, Any] = {key: figure(*where) for key, where in _FIGURES.items()}
    if text("socinfo", "memory_size") not in ("", "0"):
        table["memory.hbm_bytes"] = figure("socinfo", "memory_size")
    name = text("version", "soc_version").lower().removeprefix("ascend")
    shared = {chip: _shared_letters(f"{chip.lower()} ", f"{name} ") for chip in chips}
    nearest = max(shared, key=lambda chip: shared[chip])
    if shared[nearest] < _FEWEST_SHARED_LETTERS:
        raise InputError(
            f"{path}: SoC_version {excerpt(name)} is no A2, A3 or 950 part, so its bandwidths are "
            "unknown. Write a device TOML that states them."
        )
    known, chip = nearest.lower() == name, built_in(nearest)
    table["memory.ub_bytes"] += chip.memory.ub_hidden_bytes  # The file states what is on offer.
    rate = usual = chip.bandwidth.platform_ddr_rate
    if text(*_DDR_RATE):
        rate = figure(*_DDR_RATE)
    if rate != usual or not known:
        scaled = f"{nearest}'s, scaled by ddr_rate {rate:g} / {usual:g}"
        table["bandwidth"] = {
            "platform_ddr_rate": {"value": rate, "grade": "user"},
            "grade": "derived",
            "hbm_peak_gb_s": {
                "value": chip.bandwidth.hbm_peak_gb_s * rate / usual,
                "source": scaled,
            },
            "l2_peak_gb_s": {"value": chip.bandwidth.l2_peak_gb_s, "source": f"{nearest}'s"},
        }
    return table | {
        "extends": nearest,
        "name": nearest if known else f"{text('version', 'soc_version')}, derived from {nearest}",
        "grade": "spec" if known else "user",
        "source": path.name,
    }
