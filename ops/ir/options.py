"""The keywords that say how a call is run, whatever its op."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

from ascendsim.configs.errors import InputError, excerpt, unknown
from ascendsim.ops.ir.form import Form
from ascendsim.ops.ir.tensors import Shape, integers

CACHE_STATES = ("cold", "warm", "in-model", "in-loop")  # In a loop, its code is still cached.
RUNTIMES: list[str] = []  # Each stack adds its name when it is registered.


class CubeTile(NamedTuple):
    """The (L0, L1) extents of each matmul axis."""

    m: tuple[int, int]
    k: tuple[int, int]
    n: tuple[int, int]


Tile = Shape | CubeTile


@dataclass(frozen=True, slots=True)
class Options:
    cores: int | None = None
    grid: int | None = None  # How many programs an op has as a Triton kernel.
    buffers: int | None = None
    cache: str = "cold"
    l2_bypass: bool = False
    inplace: bool = False
    runtime: str = "static"
    exact: bool = False
    force: bool = False
    strict: bool = False
    form: Form | None = None  # No keyword: the library sets it, for a call that is left to it.

    @property
    def in_a_model(self) -> bool:
        return self.cache in ("in-model", "in-loop")


def tile_text(tile: Sequence[Any]) -> str:
    """As the command line takes it."""
    if tile and not isinstance(tile[0], int):
        return "/".join(map(tile_text, tile))
    return ",".join(map(str, tile))


def parse_options(given: dict[str, Any]) -> Options:
    parsers = {"cores": _cores, "buffers": _buffers, "cache": _cache, "runtime": _runtime}
    parsers["grid"] = partial(parse_count, "grid")
    options = Options(
        **{
            name: parsers[name](value) if name in parsers else parse_flag(name, value)  # type: ignore[arg-type]
            for name, value in given.items()
            if value is not None
        }
    )
    if options.grid and options.runtime != "triton":
        raise InputError("only Triton launches a grid. Add runtime=triton, or leave grid out.")
    return options


def parse_flag(name: str, value: Any) -> bool:
    if isinstance(value, str) or getattr(value, "ndim", False) or value not in (True, False):
        raise InputError(f"{name} must be True or False, not {excerpt(value)}.")
    return bool(value)


def parse_count(name: str, value: Any, lowest: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < lowest:
        raise InputError(f"{name} must be a whole number from {lowest} up, not {excerpt(value)}.")
    return int(value)


def parse_choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    for choice in choices:
        if str(value).lower().replace("_", "-") == choice.lower().replace("_", "-"):
            return choice
    raise unknown(name, value, choices)


def parse_tile(given: Any) -> Shape:
    return integers(given, "a tile", "(64, 128)")


def parse_cube_tile(given: Any) -> CubeTile:
    example = "((128, 128), (64, 256), (256, 256))"
    axes = given if isinstance(given, tuple | list) else ()
    pairs = [integers(axis, "a cube tile", example) for axis in axes[:4]]
    if len(pairs) != 3 or not all(1 <= len(pair) <= 2 for pair in pairs):
        raise InputError(
            f"a cube tile is an (L0, L1) pair for each of m, k and n, such as {example}, "
            f"not {excerpt(given)}."
        )
    return CubeTile(*((pair[0], pair[-1]) for pair in pairs))


def _cores(value: Any) -> int:
    return parse_count("cores", value)


def _buffers(value: Any) -> int:
    if parse_count("buffers", value) > 2:
        raise InputError(f"buffers must be 1 (single) or 2 (double), not {excerpt(value)}.")
    return int(value)


def _cache(value: Any) -> str:
    return parse_choice("cache state", value, CACHE_STATES)


def _runtime(value: Any) -> str:
    return parse_choice("runtime", value, tuple(RUNTIMES))
