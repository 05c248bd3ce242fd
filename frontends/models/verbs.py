"""`model`: one step of a config on several products."""

from __future__ import annotations

import gc
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from math import ceil, prod
from typing import Any

from ascendsim.api.comparing import compared
from ascendsim.configs.errors import InputError, excerpt
from ascendsim.configs.extras import require
from ascendsim.configs.loader import DeviceLike, load_device, named_devices
from ascendsim.configs.model import Device
from ascendsim.configs.system_loader import SystemLike
from ascendsim.models.asked import Asked, parse_asked
from ascendsim.models.precision import Precision, precision_of
from ascendsim.models.served.reading import has_served_form
from ascendsim.models.subject import ModelStep
from ascendsim.ops.ir.subject import Need
from ascendsim.reports.results.model_comparison import ModelComparison
from ascendsim.reports.summary.model import Fit, Layout
from ascendsim.reports.summary.records import Run


@contextmanager
def without_sweeping() -> Iterator[None]:
    """Sweeping the objects that torch's import makes would slow a step by a quarter."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@without_sweeping()
def model(
    config: str | os.PathLike[str],
    *,
    batch: int | None = None,
    context: int | None = None,
    tokens: int | None = None,
    engine: str = "server",
    launch: str | None = None,
    weights: str | None = None,
    kv: str | None = None,
    draft: int = 0,
    accepted: float | None = None,
    fused: bool = False,
    tp: int | None = None,
    dp: int | None = None,
    pp: int | None = None,
    ep: int | None = None,
    system: SystemLike | None = None,
    train: bool = False,
    micro_batch: int | None = None,
    devices: Iterable[DeviceLike] | DeviceLike | None = None,
    device: Iterable[DeviceLike] | DeviceLike | None = None,
) -> ModelComparison:
    """One step of a Hugging Face model, by default on the four products.

    `config` is a config.json, its folder, or a name on the Hub. The keywords are the flags of
    `ascendsim model`.
    """
    asked = parse_asked(
        batch=batch, context=context, tokens=tokens, engine=engine, launch=launch, weights=weights,
        kv=kv, draft=draft, accepted=accepted, fused=fused, tp=tp, dp=dp, pp=pp, ep=ep,
        train=train, micro_batch=micro_batch,
    )  # fmt: skip
    chosen = linked_devices(devices if device is None else device, system)
    subject = subject_of(*config_of(config), asked)
    subject.check_layout()
    comparison = compared([(subject, chosen)], False, None, Need.VERDICT)[0]
    products = {
        name: fit_of(subject, chosen[name], result._run)
        for name, result in comparison.results.items()
    }
    notes = dict.fromkeys(x for fit in products.values() for x in subject.layout_notes(fit.layout))
    return ModelComparison.of(
        comparison, subject.step(), products, [*stand_ins(subject, chosen), *notes]
    )


def linked_devices(
    devices: Iterable[DeviceLike] | DeviceLike | None, system: SystemLike | None
) -> dict[str, Device]:
    return {name: load_device(x, system) for name, x in named_devices(devices).items()}


def fit_of(subject: ModelStep, device: Device, run: Run) -> Fit:
    asked, layout, step_us = subject.asked, subject.layout_on(device), run.step_us
    assert step_us is not None
    is_chosen = asked.layout or subject.holding(device)
    filled = asked.batch / (layout.dp * prod(asked.micro_batches(layout)))  # The rest is padding.
    return Fit(
        asked.batch * subject.gained_tokens / step_us * 1e6,
        subject.fits(device, asked.layout or Layout()),
        layout.dies if is_chosen else max(2, ceil(subject.least_dies(device))),
        device.memory.hbm_bytes, step_us, run.step_bound, subject.memory(device, layout), layout,
        run.split, (run.roofline.cube_us or 0) / step_us * filled,
    )  # fmt: skip


def config_of(source: str | os.PathLike[str]) -> tuple[str, dict[str, Any]]:
    """Its name, and what its file holds."""
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a config is a file, a folder or a name, not {excerpt(source)}.")
    require("torch", "transformers")
    from ascendsim.models.config import read_config

    with warnings.catch_warnings(action="ignore"):
        return os.fspath(source), read_config(os.fspath(source))


def subject_of(source: str, given: dict[str, Any], asked: Asked) -> ModelStep:
    from ascendsim.models.config import parsed_config

    with warnings.catch_warnings(action="ignore"):
        config, precision = parsed_config(source, given), precision_of(given, asked)
        if asked.train:  # A quantised checkpoint is trained wide.
            precision = Precision(precision.dtype, precision.dtype)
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


def stand_ins(subject: ModelStep, devices: Mapping[str, Device]) -> Iterator[str]:
    """Where a product lacks the config's types."""
    declared, products = subject.precision, dict[str, dict[str, None]]()
    for device in devices.values():
        if (held := declared.on(device)) != declared:
            weights = [f"{held.name} weights"] * (held.name != declared.name)
            cache = [f"an {held.cache} cache"] * (held.cache is not declared.cache)
            products.setdefault(" and ".join(weights + cache), {})[device.product] = None
    for types, names in products.items():
        yield f"On {' and '.join(names)}, with no floats under 16 bits, it is timed with {types}."
