"""How a model's weights and cache are held: as its config says, or as the flags do."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import InputError
from ascendsim.configs.model import Device
from ascendsim.models.asked import Asked
from ascendsim.models.modelslim import listed_rules
from ascendsim.models.schemes import (
    NARROW,
    Names,
    Narrow,
    Rule,
    declared_cache,
    rules_of,
    skipped_by,
)

__all__ = ["Narrow", "Precision", "precision_of"]

_FLOATS = {
    **dict.fromkeys(("float32", "float", "fp32"), DType.FP32),
    **dict.fromkeys(("float16", "half", "fp16"), DType.FP16),
    **dict.fromkeys(("bfloat16", "bf16"), DType.BF16),
}
_CACHES = {"int8": DType.INT8, "fp8": DType.FP8E4M3}
_QUANTISATION_KEYS = "quantization_config", "compression_config", "quantization", "quantize"


@dataclass(frozen=True)
class Precision:
    dtype: DType  # Of the activations, and of all weights that are not quantised.
    cache: DType
    rules: tuple[Rule, ...] = ()
    skipped: Names | None = None  # The matrices that stay wide, whatever the rules say.
    weights_are_asked: bool = False  # A flag named them, so no other type may stand in.
    cache_is_asked: bool = False

    @property
    def _narrow(self) -> list[Narrow]:
        """The most general first."""
        return [x for rule in reversed(self.rules) for x in (rule.matrices, rule.experts) if x]

    @property
    def matrices(self) -> Narrow | None:
        """None only if all are wide."""
        return next(iter(self._narrow), None)

    @property
    def name(self) -> str:
        return " and ".join(dict.fromkeys(x.name for x in self._narrow)) or self.dtype

    @property
    def varies(self) -> bool:
        """Whether `of` may differ between layers."""
        return bool(self.matrices and (self.skipped or any(x.names for x in self.rules)))

    def of(self, module: str) -> Narrow | None:
        """For the matrix that a checkpoint calls so."""
        if self.skipped and module in self.skipped:
            return None
        for rule in self.rules:
            if rule.names is None or module in rule.names:
                return rule.experts if ".experts" in module else rule.matrices
        return None

    def on(self, device: Device) -> Precision:
        """A product with no small floats serves such a checkpoint converted to whole numbers."""

        def held(narrow: Narrow | None, inputs: DType | None = None) -> Narrow | None:
            if narrow is None or self.weights_are_asked or _has(device, narrow.dtype):
                return narrow
            whole = NARROW[f"int{narrow.dtype.bits}"]
            return Narrow(whole.dtype, inputs) if inputs else whole

        cache = self.cache if self.cache_is_asked or _has(device, self.cache) else DType.INT8
        # Only experts have a kernel for int8 times int4.
        rules = (Rule(x.names, held(x.matrices), held(x.experts, DType.INT8)) for x in self.rules)
        return replace(self, cache=cache, rules=tuple(rules))

    def lacking(self, device: Device) -> list[DType]:
        used = self.cache, *(x.dtype for x in self._narrow)
        return [dtype for dtype in dict.fromkeys(used) if not _has(device, dtype)]


def _has(device: Device, dtype: DType) -> bool:
    return dtype.kind != "f" or dtype in device.cube.macs_per_cycle


def _declared(given: Mapping[str, Any], *keys: str) -> Any:
    """A model with several towers may say it of itself, or of its text."""
    tables = (x for x in (given, given.get("text_config")) if isinstance(x, dict))
    return next((table[key] for table in tables for key in keys if table.get(key)), None)


def _quantisation(given: Mapping[str, Any]) -> dict[str, Any]:
    """MindIE names its scheme under `quantize`, beside a table that may say little."""
    config, named = _declared(given, *_QUANTISATION_KEYS), _declared(given, "quantize")
    table = config if isinstance(config, dict) else {"quant_method": config} if config else {}
    return table | {"quantize": named} if isinstance(named, str) else table


def _rules(config: dict[str, Any], expert_dtype: Any) -> list[Rule]:
    if listed := listed_rules(config):
        return listed
    experts = NARROW.get(str(config.get("expert_dtype", expert_dtype)))
    return [x._replace(experts=experts) if experts and x.experts else x for x in rules_of(config)]


def precision_of(given: Mapping[str, Any], asked: Asked) -> Precision:
    """`given` is the config as its file has it."""
    declared = str(_declared(given, "dtype", "torch_dtype")).lower().removeprefix("torch.")
    dtype = _FLOATS.get(asked.weights or declared, DType.BF16)
    config = _quantisation(given)
    precision = Precision(dtype, dtype, weights_are_asked=bool(asked.weights))
    if asked.weights:
        narrow = NARROW.get(asked.weights)
        precision = replace(precision, rules=(Rule(None, narrow, narrow),))
    elif config:
        rules = _rules(config, _declared(given, "expert_dtype"))
        precision = replace(precision, rules=tuple(rules), skipped=skipped_by(config))
    if precision.matrices and dtype is DType.FP32:  # Quantised kernels give 16 bits.
        precision = replace(precision, dtype=DType.BF16, cache=DType.BF16)
    if asked.kv == "bf16" and precision.dtype is DType.FP32:
        raise InputError("a model in fp32 keeps its cache in fp32. Add --weights bf16.")
    if asked.kv in _CACHES and precision.dtype is DType.FP32:
        raise InputError(f"a cache in {asked.kv} needs a model in 16 bits. Add --weights bf16.")
    cache = asked.kv or (declared_cache(config) if precision.dtype.bits == 16 else None)
    return replace(
        precision, cache=_CACHES.get(cache or "", precision.cache), cache_is_asked=bool(asked.kv)
    )
