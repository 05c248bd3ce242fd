"""`model`: one step of a config on several products."""

from __future__ import annotations

import gc
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from ascendsim.api.comparing import compared
from ascendsim.configs.errors import InputError, excerpt
from ascendsim.configs.extras import require
from ascendsim.configs.loader import DeviceLike, named_devices
from ascendsim.configs.model import Device
from ascendsim.models.asked import Asked, parse_asked
from ascendsim.models.memory import memory_of
from ascendsim.models.precision import precision_of
from ascendsim.models.served.reading import has_served_form
from ascendsim.models.subject import ModelStep
from ascendsim.ops.ir.subject import Need
from ascendsim.reports.results.model_comparison import ModelComparison
from ascendsim.reports.summary.model import fit_of


@contextmanager
def _without_sweeping() -> Iterator[None]:
    """Sweeping the objects that torch's import makes would slow a step by a quarter."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_without_sweeping()
def model(
    config: str | os.PathLike[str],
    *,
    batch: int = 1,
    context: int | None = None,
    tokens: int | None = None,
    engine: str = "server",
    launch: str | None = None,
    weights: str | None = None,
    kv: str | None = None,
    draft: int = 0,
    accepted: float | None = None,
    fused: bool = False,
    devices: Iterable[DeviceLike] | DeviceLike | None = None,
    device: Iterable[DeviceLike] | DeviceLike | None = None,
) -> ModelComparison:
    """One step of a Hugging Face model, by default on the four products.

    `config` is a config.json, its folder, or a name on the Hub. The keywords are the flags of
    `ascendsim model`.
    """
    asked = parse_asked(
        batch=batch, context=context, tokens=tokens, engine=engine, launch=launch, weights=weights,
        kv=kv, draft=draft, accepted=accepted, fused=fused,
    )  # fmt: skip
    chosen = named_devices(devices if device is None else device)
    subject = subject_of(config, asked)
    comparison = compared([(subject, chosen)], False, None, Need.VERDICT)[0]
    step, products = subject.step(), {}
    for name, result in comparison.results.items():
        memory = memory_of(subject, chosen[name])
        products[name] = fit_of(step, result._run, memory, chosen[name].memory.hbm_bytes)
    return ModelComparison.of(comparison, step, products, list(_stand_ins(subject, chosen)))


def subject_of(source: str | os.PathLike[str], asked: Asked) -> ModelStep:
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a config is a file, a folder or a name, not {excerpt(source)}.")
    require("torch", "transformers")
    from ascendsim.models.config import parsed_config, read_config

    with warnings.catch_warnings(action="ignore"):
        given = read_config(source := os.fspath(source))
        config, precision = parsed_config(source, given), precision_of(given, asked)
        if asked.engine == "server" and has_served_form(config):
            from ascendsim.models.served.step import ServedStep

            return ServedStep(source, config, asked, precision)
        from ascendsim.models.traced.step import TracedStep

        # A server would capture it in a graph too.
        launch = "graph" if asked.is_captured else "eager"
        subject = TracedStep(
            source, config, replace(asked, engine="transformers", launch=launch), precision
        )
    if asked.engine == "server":
        subject.notes.insert(
            0, f"{subject.name} has no served form here, so its class in transformers is traced."
        )
    return subject


def _stand_ins(subject: ModelStep, devices: Mapping[str, Device]) -> Iterator[str]:
    """Where a product lacks the config's types."""
    declared, products = subject.precision, dict[str, dict[str, None]]()
    for device in devices.values():
        if (held := declared.on(device)) != declared:
            weights = [f"{held.name} weights"] * (held.name != declared.name)
            cache = [f"an {held.cache} cache"] * (held.cache is not declared.cache)
            products.setdefault(" and ".join(weights + cache), {})[device.product] = None
    for types, names in products.items():
        yield f"On {' and '.join(names)}, with no floats under 16 bits, it is timed with {types}."
