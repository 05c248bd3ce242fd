"""Chooses an autotuner's config by simulated time."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from math import inf
from typing import TYPE_CHECKING, Any

from ascendsim.configs.errors import InputError
from ascendsim.configs.model import Device
from ascendsim.ops.ir.trace import Alternative
from ascendsim.ops.stacks.triton.verdict import judge_launch
from ascendsim.simulator.schedule.launches import cycles_alone
from ascendsim.triton.tracing import Settled

if TYPE_CHECKING:
    from ascendsim.triton.decorators import Autotuner, Config

Ranking = list[tuple["Config", Alternative]]  # The fastest first, and those that are refused last.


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


def ranked(
    tuner: Autotuner, named: dict[str, Any], under: Callable[[Config], Settled], device: Device,
    afresh: bool,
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
        found = [(config, _tried(config, under(config), device)) for config in configs]
        found.sort(key=lambda pair: pair[1].time_us or inf)
        if afresh:
            return found
        tuner.cache[key] = found
    ranking: Ranking = tuner.cache[key]
    return ranking
