"""Chooses an autotuner's config by simulated time."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from math import inf
from typing import TYPE_CHECKING, Any

from ascendsim.configs.errors import InputError
from ascendsim.configs.model import Device
from ascendsim.ops.ir.finding import Finding
from ascendsim.ops.ir.trace import Alternative
from ascendsim.ops.stacks.triton.verdict import judge_launch
from ascendsim.simulator.schedule.launches import cycles_alone
from ascendsim.triton.tracing import Settled

if TYPE_CHECKING:
    from ascendsim.triton.decorators import Autotuner, Config

Ranking = list[tuple["Config", Alternative]]  # The fastest first, and those that are refused last.


WRITES_LESS = "writes_less"
FIXED_GRID = Finding(
    WRITES_LESS, "warning", "advice",
    "On this fixed grid some configs leave part of the result unwritten. They were passed over, "
    "but the chip's autotuner may pick one. Make the grid a function of the config.",
)  # fmt: skip


def _key(tuner: Autotuner, named: Mapping[str, Any], device: Device) -> Hashable:
    """As on the chip, a choice holds while the named arguments and the dtypes stay the same."""
    keys = tuner.keys.values() if isinstance(tuner.keys, Mapping) else tuner.keys
    values = (getattr(x, "shape", x) for x in map(named.get, keys))
    dtypes = (str(x.dtype) for x in named.values() if hasattr(x, "dtype"))
    return str(device.figures()), *map(repr, values), *dtypes


def _tried(config: Config, launch: Settled, device: Device) -> Alternative:
    kernel = launch.kernel()
    kernel = replace(
        kernel, options=replace(kernel.options, exact=False, strict=False, force=False)
    )
    judgement = judge_launch(kernel, device)
    if not judgement.ok:
        return Alternative(str(config), None, judgement.findings[0].code)
    return Alternative(str(config), cycles_alone(kernel, device) / device.clock_mhz)


def _written_bytes(launch: Settled) -> float:
    return sum(x.moved_bytes for (_, writes), x in launch.census.footprints.items() if writes)


def _without_partial(found: Ranking, launches: list[Settled]) -> Ranking:
    """A config that does only part of the work would win. Atomics write more for smaller blocks."""
    timed = {n: x for n, x in enumerate(launches) if found[n][1].time_us is not None}
    if any(s.op == "atomic" for x in timed.values() for s in x.compiled[0].statements):
        return found
    least = 0.98 * max(map(_written_bytes, timed.values()), default=0)  # The census only samples.
    return [
        (config, Alternative(str(config), None, WRITES_LESS))
        if n in timed and _written_bytes(timed[n]) < least
        else (config, tried)
        for n, (config, tried) in enumerate(found)
    ]


def ranked(
    tuner: Autotuner, named: dict[str, Any], under: Callable[[Config], Settled], device: Device,
    afresh: bool, has_fixed_grid: bool,
) -> Ranking:  # fmt: skip
    key = _key(tuner, named, device)
    if afresh or key not in tuner.cache:
        configs = tuner.configs
        if tuner.early_prune:
            constants = {x: named[x] for x in tuner.source.constexprs if x in named}
            configs = tuner.early_prune(configs, named, **constants)
        if not configs:
            raise InputError("early_config_prune has left no config. Keep at least one.")
        for name in {x for config in configs for x in config.kwargs} & named.keys():
            if (
                tuner.source.signature.parameters.get(name, None)
                and named[name] is not tuner.source.signature.parameters[name].default
            ):
                raise InputError(f"autotune sets {name}, so the launch must not. Leave it out.")
        launches = list(map(under, configs))
        found = [(x, _tried(x, own, device)) for x, own in zip(configs, launches, strict=True)]
        found = _without_partial(found, launches) if has_fixed_grid else found
        found.sort(key=lambda pair: pair[1].time_us or inf)
        if afresh:
            return found
        tuner.cache[key] = found
    ranking: Ranking = tuner.cache[key]
    return ranking
