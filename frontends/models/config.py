"""Reads a Hugging Face config, with transformers to fill in what it leaves out."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import transformers

from ascendsim.configs.errors import InputError, excerpt
from ascendsim.models.remote_code import without_remote_code, without_remote_configs

_MOST_LAYERS = 1024
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_DTYPES = "dtype", "torch_dtype"
_COUNTS_LAYERS = re.compile(r"(?<!window_)layers$|^n_layer$|^depths?$|^layers_per_|^n(um)?_blocks$")
# The step has its own attention, experts and outputs, and reads how the weights are held by itself.
_IGNORED = re.compile(r"_?(attn|experts)_implementation\w*|quantization_config|return_dict")
_MOST_CONFIG_BYTES = 1 << 26
# These tools may say only in a file of their own how they quantised.
_MODELSLIM_FILE, _MODELOPT_FILE = "quant_model_description.json", "hf_quant_config.json"


def cause_of(error: BaseException) -> str:
    """Its first line, and the next if the first only leads up to that."""
    lines = [line.strip() for line in str(error).strip().splitlines()] or [type(error).__name__]
    return " ".join(lines[: 1 + lines[0].endswith(":")]).rstrip(".")


def _special_float(item: dict[str, Any]) -> Any:
    """As transformers saves an infinity."""
    return float(item["__float__"]) if item.keys() == {"__float__"} else item


def _from_file(path: Path) -> Any:
    try:
        if path.stat().st_size > _MOST_CONFIG_BYTES:
            raise ValueError("it is too large for a config")
        return json.loads(path.read_bytes(), object_hook=_special_float)
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(
            f"cannot read the config {path}: {cause_of(error)}. Give a valid {path.name}."
        ) from error


def _from_hub(name: str) -> Any:
    try:
        return transformers.PreTrainedConfig.get_config_dict(name)[0]
    except Exception as error:
        raise InputError(
            f"{name} is no folder or file, and the Hub gives no config for it: {cause_of(error)}. "
            "Give a folder with its config.json."
        ) from error


def _beside(source: str, name: str) -> Path | None:
    path = Path(source).expanduser()
    if not path.exists():
        try:
            return Path(transformers.utils.cached_file(source, name))
        except OSError:  # Most have none.
            return None
    # MindIE's has its scheme at the end of its name.
    folder, pattern = path.parent if path.name == "config.json" else path, name.replace(".", "*.")
    return min(folder.glob(pattern), default=None)


def read_config(source: str) -> dict[str, Any]:
    """From a file, a folder or the Hub."""
    path = Path(source).expanduser()
    if not source or (path.is_dir() and not (path / "config.json").is_file()):
        raise InputError(f"{excerpt(source)} has no config.json. Give the folder that holds one.")
    if path.exists():
        given = _from_file(path / "config.json" if path.is_dir() else path)
    elif re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(?<!\.json)", source):
        given = _from_hub(source)
    else:
        raise InputError(f"{source} does not exist. Give a folder with a config.json.")
    if not isinstance(given, dict):
        raise InputError(
            f'the config of {source} is no JSON object, like {{"model_type": "gpt2"}}.'
        )
    # As in vllm-ascend, ModelSlim's file counts for more than the config.
    beside = _beside(source, _MODELSLIM_FILE)
    if not (beside or given.get("quantization_config")):
        beside = _beside(source, _MODELOPT_FILE)
    if beside is None:
        return given
    if not (isinstance(table := _from_file(beside), dict) and table):
        raise InputError(
            f"{beside} is no JSON object that says how it is quantised. Mend or remove it."
        )
    return given | {"quantization_config": table}


def named_class(given: dict[str, Any]) -> Any:
    names = given.get("architectures") or []
    name = str(names[0]) if isinstance(names, list) and names else ""
    with without_remote_code():
        found = getattr(transformers, name, None)
    is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
    return found if is_model else None


def _vetted(given: Any, name: str = "") -> Any:
    """A config at any depth, without the keys that choose code, and with its layers in bounds."""
    if isinstance(given, dict):
        kept = (x for x in given.items() if not _IGNORED.fullmatch(x[0]))
        return {key: _vetted(x, key) for key, x in kept if not (key in _DTYPES and x == "auto")}
    if isinstance(given, list):
        return [_vetted(x, name) for x in given]
    is_count = isinstance(given, int | float) and _COUNTS_LAYERS.search(name)
    if is_count and (given > _MOST_LAYERS or (given < 1 and name in _DEPTHS)):
        raise InputError(f"{name} is {given:,}. Give 1 to {_MOST_LAYERS:,} layers.")
    return given


def parsed_config(source: str, given: dict[str, Any]) -> Any:
    transformers.logging.set_verbosity_error()
    kind = given.get("model_type")
    try:
        with without_remote_configs():
            if not (isinstance(kind, str) and kind in transformers.CONFIG_MAPPING):
                kind = _borrowed_type(given)
            return transformers.CONFIG_MAPPING[kind].from_dict(
                _vetted(given) | {"model_type": kind}
            )
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{source} cannot be read: {cause_of(error)}. Mend its config.") from error


def _borrowed_type(given: dict[str, Any]) -> str:
    """That of the class that it names, as Kimi-K2 names DeepSeek-V3's."""
    if named := named_class(given):
        return str(named.config_class.model_type)
    if not (kind := given.get("model_type")):
        raise InputError('the config has no model_type. Add one, as in "model_type": "llama".')
    raise InputError(
        f"transformers {transformers.__version__} knows no architecture {excerpt(kind)}, and "
        "remote code is never run. Upgrade it, or pass your own module to sim.compare."
    )


def positions_of(config: Any) -> int | None:
    """How many it was trained for."""
    names = "max_target_positions", "max_position_embeddings", "max_seq_len"
    found = (getattr(config, name, None) for name in names)
    return next((most for most in found if isinstance(most, int) and most > 0), None)


def context_notes(context: int, positions: int | None) -> list[str]:
    if positions is None or context <= positions:
        return []
    return [f"The context is longer than the {positions:,} positions of its config."]
