"""Reads a Hugging Face config, and builds its model on the meta device."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import torch
import transformers

from ascendsim.configs.errors import InputError, excerpt

_MOST_LAYERS = 1024
_MOST_CONFIG_BYTES = 1 << 26


def _cause(error: BaseException) -> str:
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
            f"cannot read the config {path}: {_cause(error)}. Give a valid config.json."
        ) from error


def _from_hub(name: str) -> Any:
    try:
        return transformers.PreTrainedConfig.get_config_dict(name)[0]
    except Exception as error:
        raise InputError(
            f"{name} is no folder or file, and the Hub gives no config for it: {_cause(error)}. "
            "Give a folder with its config.json."
        ) from error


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
    return given


def _named_class(given: dict[str, Any]) -> Any:
    names = given.get("architectures") or []
    found = (
        getattr(transformers, str(names[0]), None) if isinstance(names, list) and names else None
    )
    is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
    return found if is_model else None


def _config(given: dict[str, Any], named: Any) -> Any:
    kind = given.get("model_type") or (named and named.config_class.model_type)
    if not kind:
        raise InputError('the config has no model_type. Add one, as in "model_type": "llama".')
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"transformers {transformers.__version__} knows no architecture {excerpt(kind)}, and "
            "remote code is never run. Upgrade it, or pass your own module to sim.compare."
        )
    for name, count in given.items():
        is_depth = name in ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
        if is_depth and isinstance(count, int) and not 0 < count <= _MOST_LAYERS:
            raise InputError(f"{name} is {count:,}. Give 1 to {_MOST_LAYERS:,} layers.")
    # --weights says how they are held.
    plain = {name: x for name, x in given.items() if name != "quantization_config"}
    return transformers.CONFIG_MAPPING[kind].from_dict(plain)


def _usual_builder(config: Any) -> Any:
    """For a config that names no class: one that generates text, unless it is made to encode."""
    kind = type(config)
    if kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    if kind in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForSeq2SeqLM
    if kind in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING:
        return transformers.AutoModelForSpeechSeq2Seq
    encodes = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING
    decodes = getattr(config, "is_decoder", False) or not encodes
    if kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and decodes:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModel


def build(source: str, given: dict[str, Any]) -> Any:
    """In bf16, as the class that its `architectures` names."""
    try:
        config = _config(given, named := _named_class(given))
        with torch.device("meta"):
            if named and named.config_class is type(config):
                model = named._from_config(config, dtype=torch.bfloat16)
            else:
                builder = _usual_builder(config)
                model = builder.from_config(config, dtype=torch.bfloat16, trust_remote_code=False)
    except InputError:
        raise
    except ImportError as error:
        raise InputError(f"{source} cannot be built: {_cause(error)}.") from error
    except Exception as error:
        raise InputError(f"{source} cannot be built: {_cause(error)}. Mend its config.") from error
    return model.eval()
