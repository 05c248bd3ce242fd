"""How a model's weights and cache are held: as its config says, or as the flags do."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import translate
from typing import Any

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import InputError, excerpt
from ascendsim.configs.model import Device
from ascendsim.models.asked import Asked
from ascendsim.ops.catalogue.fused.microscaling import GROUP as MX_GROUP
from ascendsim.ops.ir.tensors import Spec, ceil_div

_USUAL_GROUP = 128
_FLOATS = {
    **dict.fromkeys(("float32", "float", "fp32"), DType.FP32),
    **dict.fromkeys(("float16", "half", "fp16"), DType.FP16),
    **dict.fromkeys(("bfloat16", "bf16"), DType.BF16),
}
_SKIP_LISTS = """
    modules_to_not_convert ignore ignored_layers exclude_modules exclude llm_int8_skip_modules
""".split()
_MOST_SKIPPED, _MOST_REPEATS = 20_000, 5


@dataclass(frozen=True)
class Narrow:
    """A quantised matrix."""

    dtype: DType
    inputs: DType | None = None  # What it multiplies is quantised to this. Else it is widened.
    group: int = 0  # Steps of K that share a scale. With 0, a whole column does.

    @property
    def name(self) -> str:
        return f"{'fp' if self.dtype.kind == 'f' else 'int'}{self.dtype.bits}"

    def scales(self, depth: int, columns: int, wide: DType) -> Spec:
        """Of a matrix [K, N]."""
        if self.dtype.kind == "f":  # They are stored in twos.
            return Spec((ceil_div(depth, 2 * MX_GROUP), columns, 2), DType.FP8E8M0)
        if self.inputs:
            return Spec((columns,), DType.FP32)
        is_grouped = self.group and depth % self.group == 0
        return Spec((depth // self.group if is_grouped else 1, columns), wide)


_NARROW = {
    "int8": Narrow(DType.INT8, DType.INT8),
    "fp8": Narrow(DType.FP8E4M3, DType.FP8E4M3),
    "int4": Narrow(DType.INT4, group=_USUAL_GROUP),
    "fp4": Narrow(DType.FP4_E2M1, DType.FP4_E2M1),
}
_CACHES = {"int8": DType.INT8, "fp8": DType.FP8E4M3}


@dataclass(frozen=True)
class Precision:
    dtype: DType  # Of the activations, and of all weights that are not quantised.
    cache: DType
    matrices: Narrow | None = None  # Those of the layers.
    experts: Narrow | None = None
    skipped: re.Pattern[str] | None = None  # Finds the names of the matrices that stay wide.
    weights_are_asked: bool = False  # A flag named them, so no other type may stand in.
    cache_is_asked: bool = False

    @property
    def name(self) -> str:
        narrow = dict.fromkeys(x.name for x in (self.matrices, self.experts) if x)
        return " and ".join(narrow) or self.dtype

    def of(self, module: str) -> Narrow | None:
        """For the matrix that a checkpoint calls so."""
        if self.skipped and self.skipped.search(module):
            return None
        return self.experts if ".experts" in module else self.matrices

    def on(self, device: Device) -> Precision:
        """A product with no small floats serves such a checkpoint converted to whole numbers."""

        def held(narrow: Narrow | None, inputs: DType | None = None) -> Narrow | None:
            if narrow is None or self.weights_are_asked or _has(device, narrow.dtype):
                return narrow
            whole = _NARROW[f"int{narrow.dtype.bits}"]
            return Narrow(whole.dtype, inputs) if inputs else whole

        cache = self.cache if self.cache_is_asked or _has(device, self.cache) else DType.INT8
        experts = held(self.experts, DType.INT8)  # Only they have a kernel for int8 times int4.
        return replace(self, cache=cache, matrices=held(self.matrices), experts=experts)

    def lacking(self, device: Device) -> list[DType]:
        used = self.cache, *(x.dtype for x in (self.matrices, self.experts) if x)
        return [dtype for dtype in dict.fromkeys(used) if not _has(device, dtype)]


def _has(device: Device, dtype: DType) -> bool:
    return dtype.kind != "f" or dtype in device.cube.macs_per_cycle


def _declared(given: Mapping[str, Any], *keys: str) -> Any:
    """A model with several towers may say it of itself, or of its text."""
    tables = (x for x in (given, given.get("text_config")) if isinstance(x, dict))
    return next((table[key] for table in tables for key in keys if table.get(key)), None)


def _tables(given: Any) -> Iterator[dict[str, Any]]:
    """Itself, and all inside it."""
    if isinstance(given, dict):
        yield given
        for inner in given.values():
            yield from _tables(inner)


def _whole_numbers(bits: Any, group: Any, quantises_inputs: bool) -> Narrow:
    if bits not in (4, 8):
        raise InputError(
            f"the config's weights have {excerpt(bits)} bits, and the chips multiply 4 or 8. "
            "Give --weights."
        )
    if bits == 8 and quantises_inputs:
        return _NARROW["int8"]
    dtype = DType.INT4 if bits == 4 else DType.INT8
    return Narrow(dtype, group=group if isinstance(group, int) and group > 0 else 0)


def _scheme(config: dict[str, Any]) -> Narrow:
    """Tools differ in their keys, but each states its bits or names its format."""
    for table in _tables(config):
        if isinstance(weights := table.get("weights"), dict) and "num_bits" in weights:
            if weights.get("type") == "float" and weights["num_bits"] in (4, 8):
                return _NARROW[f"fp{weights['num_bits']:.0f}"]
            inputs = bool(table.get("input_activations"))
            return _whole_numbers(weights["num_bits"], weights.get("group_size"), inputs)
    if config.get("load_in_4bit") or config.get("load_in_8bit"):
        return Narrow(DType.INT4, group=64) if config.get("load_in_4bit") else _NARROW["int8"]
    keys = "quant_method", "quant_algo", "quant_type", "weights", "dtype"
    named = " ".join(str(x[key]) for x in _tables(config) for key in keys if key in x).lower()
    for table in _tables(config):
        if bits := table.get("bits") or table.get("w_bit") or table.get("nbits"):
            group = table.get("group_size", table.get("q_group_size", _USUAL_GROUP))
            return _whole_numbers(bits, group, False)
    for words, name in (("fp4", "fp4"), ("fp8|float8", "fp8"), ("w4|int4|awq|gptq", "int4")):
        if re.search(words, named):
            return _NARROW[name]
    if re.search("w8|int8|eetq", named):
        return _whole_numbers(8, None, "a8" in named)
    raise InputError(
        f"the config's quantisation, {excerpt(named or config)}, does not say its bits. "
        "Give --weights."
    )


def _skipped(config: dict[str, Any]) -> re.Pattern[str] | None:
    """Entries are parts of names, globs, or after re: regular expressions."""
    lists = (x[key] for x in _tables(config) for key in _SKIP_LISTS if isinstance(x.get(key), list))
    entries = [str(entry) for entries in lists for entry in entries][:_MOST_SKIPPED]

    def pattern(entry: str) -> str:
        entry = entry.replace("language_model.", "")
        # A config may come from anyone, and a few nested repeats can take years to match.
        if re.search(r"\)[*+{]", entry) or len(re.findall(r"[*+?{]", entry)) > _MOST_REPEATS:
            raise re.error(f"{excerpt(entry)} repeats too much")
        if entry.startswith("re:"):
            return f"^(?:{entry[3:]})"
        return f"^{translate(entry + '*')}" if "*" in entry else rf"\b{re.escape(entry)}\b"

    try:
        return re.compile("|".join(map(pattern, entries))) if entries else None
    except (re.error, RecursionError, OverflowError) as error:
        raise InputError(
            f"the config's list of layers that are not quantised has a bad pattern: {error}. "
            "Mend it, or give --weights."
        ) from error


def _quantised(wide: Precision, config: Any, expert_dtype: Any) -> Precision:
    config = config if isinstance(config, dict) else {"quant_method": config}
    matrices = _scheme(config)
    experts = _NARROW.get(str(config.get("expert_dtype", expert_dtype)), matrices)
    return replace(wide, matrices=matrices, experts=experts, skipped=_skipped(config))


def precision_of(given: Mapping[str, Any], asked: Asked) -> Precision:
    """`given` is the config as its file has it."""
    declared = str(_declared(given, "dtype", "torch_dtype")).lower().removeprefix("torch.")
    dtype = _FLOATS.get(asked.weights or declared, DType.BF16)
    config = _declared(given, "quantization_config", "compression_config", "quantize")
    precision = Precision(dtype, dtype, weights_are_asked=bool(asked.weights))
    if asked.weights:
        narrow = _NARROW.get(asked.weights)
        precision = replace(precision, matrices=narrow, experts=narrow)
    elif config:
        precision = _quantised(precision, config, _declared(given, "expert_dtype"))
    if precision.matrices and dtype is DType.FP32:  # Quantised kernels give 16 bits.
        precision = replace(precision, dtype=DType.BF16, cache=DType.BF16)
    if asked.kv == "bf16" and precision.dtype is DType.FP32:
        raise InputError("a model in fp32 keeps its cache in fp32. Add --weights bf16.")
    if asked.kv in _CACHES and precision.dtype is DType.FP32:
        raise InputError(f"a cache in {asked.kv} needs a model in 16 bits. Add --weights bf16.")
    cache = asked.kv or (_declared_cache(config) if precision.dtype.bits == 16 else None)
    return replace(
        precision, cache=_CACHES.get(cache or "", precision.cache), cache_is_asked=bool(asked.kv)
    )


def _declared_cache(config: Any) -> str | None:
    for table in _tables(config):
        scheme = table.get("kv_cache_scheme") or table.get("kv_cache_quant_algo")
        if isinstance(scheme, dict) and scheme.get("num_bits") == 8:
            return "fp8" if scheme.get("type") == "float" else "int8"
        if isinstance(scheme, str):
            return scheme.lower()
    return None
