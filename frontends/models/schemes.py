"""Reads from a quantisation config which matrices are narrow, in the words of each tool."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import translate
from itertools import combinations
from typing import Any, NamedTuple

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import InputError, excerpt
from ascendsim.ops.catalogue.fused.microscaling import GROUP as MX_GROUP
from ascendsim.ops.ir.tensors import Spec, ceil_div

_USUAL_GROUP = 128
_SKIP_LISTS = """
    modules_to_not_convert ignore ignored_layers exclude_modules exclude llm_int8_skip_modules
""".split()
_TABLES_BY_NAME = "quantized_layers", "extra_config", "layer_quant_config"
_BITS_IN_NAME = re.compile(r"w(?:fp)?(\d+)a(?:fp)?(\d+)", re.IGNORECASE)
_MOST_PATTERNS, _MOST_REPEATS = 20_000, 5

Table = dict[str, Any]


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


NARROW = {
    "int8": Narrow(DType.INT8, DType.INT8),
    "fp8": Narrow(DType.FP8E4M3, DType.FP8E4M3),
    "int4": Narrow(DType.INT4, group=_USUAL_GROUP),
    "fp4": Narrow(DType.FP4_E2M1, DType.FP4_E2M1),
}


@dataclass(frozen=True)
class Names:
    """Some of a checkpoint's modules, with all that lies inside them."""

    paths: frozenset[str]  # Each stands for whole words of a name, in a row.
    pattern: re.Pattern[str] | None = None

    def __contains__(self, module: str) -> bool:
        words = module.split(".")
        runs = (".".join(words[a:b]) for a, b in combinations(range(len(words) + 1), 2))
        return not self.paths.isdisjoint(runs) or bool(self.pattern and self.pattern.match(module))


EXPERTS = Names(frozenset({"experts"}))


class Rule(NamedTuple):
    """The first that covers a matrix says how it is held."""

    names: Names | None  # None covers all.
    matrices: Narrow | None
    experts: Narrow | None


def _tables(given: Any) -> Iterator[Table]:
    """Itself, and all inside it."""
    if isinstance(given, dict):
        yield given
        for inner in given.values():
            yield from _tables(inner)


def _found(config: Table, *keys: str) -> Iterator[tuple[str, Any]]:
    """The items of the tables under these keys, at any depth."""
    for table in _tables(config):
        for key in keys:
            if isinstance(table.get(key), dict):
                yield from table[key].items()


def _pattern(entry: str) -> str:
    # A config may come from anyone, and a few nested repeats can take years to match.
    repeats = re.findall(r"[*+{]|(?<!\()\?", entry)
    if re.search(r"\)[*+{]", entry) or len(repeats) > _MOST_REPEATS:
        raise re.error(f"{excerpt(entry)} repeats too much")
    if entry.startswith("re:"):
        return f"(?:{entry[3:]})"
    return f"{translate(entry)}|{translate(entry + '.*')}"


def names_of(given: Iterable[Any]) -> Names:
    """Entries are parts of names, globs, or after re: regular expressions."""
    entries = {re.sub(r"language_model\\?\.(?!\*)", "", str(entry)) for entry in given}
    patterns = sorted(x for x in entries if x.startswith("re:") or "*" in x)
    try:
        if len(patterns) > _MOST_PATTERNS:
            raise re.error(f"there are over {_MOST_PATTERNS:,}")
        pattern = re.compile("|".join(map(_pattern, patterns))) if patterns else None
    except (re.error, RecursionError, OverflowError) as error:
        raise InputError(
            f"the config's quantisation names its layers by a bad pattern: {error}. "
            "Mend it, or give --weights."
        ) from error
    return Names(frozenset(x.strip(".") for x in entries.difference(patterns)), pattern)


def _whole_numbers(bits: Any, group: Any, quantises_inputs: bool) -> Narrow | None:
    if bits in (16, 32):
        return None
    if bits not in (4, 8):
        raise InputError(
            f"the config's weights have {excerpt(bits)} bits, and the chips multiply 4 or 8. "
            "Give --weights."
        )
    if bits == 8 and quantises_inputs:
        return NARROW["int8"]
    dtype = DType.INT4 if bits == 4 else DType.INT8
    return Narrow(dtype, group=group if isinstance(group, int) and group > 0 else 0)


def by_bits_in_name(scheme: str) -> Rule:
    """As in W8A8_DYNAMIC: the bits of the weights and of their inputs. FLOAT is wide."""
    if scheme.upper().startswith("FLOAT"):
        return _rule(None, None)
    if not (bits := _BITS_IN_NAME.search(scheme)):
        raise InputError(f"the scheme {excerpt(scheme)} does not say its bits. Give --weights.")
    weights, inputs = map(int, bits.groups())
    if "fp" in scheme.lower() and weights in (4, 8):
        return _rule(None, NARROW[f"fp{weights}"])
    narrow = _whole_numbers(weights, _USUAL_GROUP * (weights == 4), inputs <= 8)
    # Only experts have a kernel for int8 times int4.
    return Rule(
        None, narrow, Narrow(DType.INT4, DType.INT8) if weights == 4 and inputs <= 8 else narrow
    )


def _format(config: Table) -> str:
    keys = "quant_method", "quant_algo", "quant_type", "weights", "dtype", "mode"
    return " ".join(str(x[key]) for x in _tables(config) for key in keys if x.get(key)).lower()


def _scheme(config: Table) -> Narrow | None:
    """Tools differ in their keys, but each states its bits or names its format."""
    for table in _tables(config):
        if isinstance(weights := table.get("weights"), dict) and "num_bits" in weights:
            if weights.get("type") == "float" and weights["num_bits"] in (4, 8):
                return NARROW[f"fp{weights['num_bits']:.0f}"]
            inputs = bool(table.get("input_activations"))
            return _whole_numbers(weights["num_bits"], weights.get("group_size"), inputs)
    if config.get("load_in_4bit") or config.get("load_in_8bit"):
        return Narrow(DType.INT4, group=64) if config.get("load_in_4bit") else NARROW["int8"]
    named = _format(config)
    for table in _tables(config):
        bits = table.get("bits") or table.get("w_bit") or table.get("nbits")
        if bits and "fp" not in str(table.get("mode")):
            group = table.get("group_size", table.get("q_group_size", _USUAL_GROUP))
            return _whole_numbers(bits, group, table.get("a_bit") == 8)
    for words, name in (("fp4", "fp4"), ("w4|int4|awq|gptq", "int4"), ("fp8|float8", "fp8")):
        if re.search(words, named):
            return NARROW[name]
    if re.search("w8|int8|eetq", named):
        return _whole_numbers(8, None, "a8" in named)
    # These list all that they quantise, which may be only the cache, or nothing in a sparse model.
    lists_all = re.fullmatch(r"(compressed.tensors|sparseml|modelopt|mixed_precision| )+", named)
    if lists_all or (not named and (declared_cache(config) or "sparsity_config" in config)):
        return None
    raise InputError(
        f"the config's quantisation, {excerpt(named or config)}, does not say its bits. "
        "Give --weights."
    )


def _rule(names: Names | None, narrow: Narrow | None) -> Rule:
    return Rule(names, narrow, narrow)


def _by_groups(groups: Iterable[Table]) -> list[Rule]:
    """compressed-tensors targets modules by name, and those that are left by their class."""
    by_name, by_class = list[Rule](), list[Rule]()
    for group in groups:
        narrow = _scheme(group) if group.get("weights") else None
        given = group.get("targets") or "Linear"
        targets = [str(x) for x in (given if isinstance(given, list) else [given])]
        classes = [x for x in targets if re.fullmatch(r"[A-Z]\w*", x)]
        if named := set(targets).difference(classes):
            by_name.append(_rule(names_of(named), narrow))
        if any(re.search("MoE$|Experts", x) for x in classes):
            by_class.insert(0, _rule(EXPERTS, narrow))
        if any("Linear" in x for x in classes):
            by_class.append(_rule(None, narrow))
    return by_name + by_class


def _exceptions(config: Table, usual: Table) -> Iterator[Rule]:
    """Modules with a table of their own, or with none if they stay wide."""
    own = {key: usual[key] for key in ("bits", "group_size") if key in usual}

    def scheme(table: Any) -> Narrow | None:
        if isinstance(table, dict):
            return _scheme(table if _format(table) else own | table)
        return _scheme(usual) if table else None

    for entry, table in _found(config, "dynamic"):  # GPTQ's, in their order.
        pattern = f"re:{re.sub('^[-+]:', '', entry)}"
        yield _rule(names_of([pattern]), None if entry.startswith("-:") else scheme(table or True))
    listed = [(key, x) for key, x in config.items() if "." in key]  # MLX has them at the top.
    alike: dict[Narrow | None, list[str]] = {}
    for name, table in (*listed, *_found(config, *_TABLES_BY_NAME)):
        alike.setdefault(scheme(table), []).append(name)
    yield from (_rule(names_of(names), narrow) for narrow, names in alike.items())


def _without_exceptions(config: Table) -> Table:
    return {
        key: _without_exceptions(x) if isinstance(x, dict) else x
        for key, x in config.items()
        if "." not in key and key not in ("dynamic", *_TABLES_BY_NAME)
    }


def rules_of(config: Table) -> list[Rule]:
    groups = [x for _, x in _found(config, "config_groups") if isinstance(x, dict)]
    if groups:
        return _by_groups(groups)
    if str(config.get("quant_method")).lower() == "w4afp8":
        return [Rule(None, NARROW["fp8"], NARROW["int4"])]
    if _BITS_IN_NAME.match(named := str(config.get("model_quant_type") or config.get("quantize"))):
        return [by_bits_in_name(named)]
    usual = _without_exceptions(config)
    return [*_exceptions(config, usual), _rule(None, _scheme(usual))]


def skipped_by(config: Table) -> Names | None:
    lists = (x[key] for x in _tables(config) for key in _SKIP_LISTS if isinstance(x.get(key), list))
    entries = [entry for entries in lists for entry in entries]
    return names_of(entries) if entries else None


def declared_cache(config: Any) -> str | None:
    for table in _tables(config):
        scheme = table.get("kv_cache_scheme") or table.get("kv_cache_quant_algo")
        if isinstance(scheme, dict) and scheme.get("num_bits") == 8:
            return "fp8" if scheme.get("type") == "float" else "int8"
        if isinstance(scheme, str):
            return scheme.lower()
        named = table.get("kv_cache_type") or table.get("kv_quant_type")
        if named in ("C8", "KV8") or table.get("fa_quant_type"):
            return "int8"
    return None
