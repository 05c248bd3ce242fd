"""Reads a Hugging Face config, and builds its model on the meta device."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

import torch
import transformers

from ascendsim.configs.errors import InputError, excerpt

_MOST_LAYERS, _MOST_MODULES = 1024, 200_000
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_COUNTS_LAYERS = re.compile(r"(?<!window_)layers$|^n_layer$|^depths?$|^layers_per_|^n(um)?_blocks$")
# The step has its own attention and experts, and --weights says how the weights are held.
_IGNORED = re.compile(r"_?(attn|experts)_implementation\w*|quantization_config")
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


def _vetted(given: Any, name: str = "") -> Any:
    """A config at any depth, without the keys that choose code, and with its layers in bounds."""
    if isinstance(given, dict):
        return {key: _vetted(x, key) for key, x in given.items() if not _IGNORED.fullmatch(key)}
    if isinstance(given, list):
        return [_vetted(x, name) for x in given]
    is_count = isinstance(given, int | float) and _COUNTS_LAYERS.search(name)
    if is_count and (given > _MOST_LAYERS or (given < 1 and name in _DEPTHS)):
        raise InputError(f"{name} is {given:,}. Give 1 to {_MOST_LAYERS:,} layers.")
    return given


def _no_hub_kernel(repository: str, *arguments: Any, **keywords: Any) -> NoReturn:
    raise ImportError(f"it wants code from {repository} on the Hub, and remote code is never run")


@contextmanager
def without_remote_code() -> Iterator[None]:
    """transformers fetches kernels when some models are imported, built or called, and offers to
    run a repository's code for a config that another one names."""
    from transformers import dynamic_module_utils
    from transformers.integrations import hub_kernels

    doors = [(hub_kernels, "get_kernel"), (hub_kernels, "get_kernel_hub")]
    doors += [(import_module("kernels"), "get_kernel")] if find_spec("kernels") else []
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, USE_HUB_KERNELS="NO"))
        stack.enter_context(patch.object(dynamic_module_utils, "TIME_OUT_REMOTE_CODE", 0))
        for module, name in doors:
            stack.enter_context(patch.object(module, name, _no_hub_kernel, create=True))
        yield


@contextmanager
def _modules_bounded() -> Iterator[None]:
    """For counts under names that `_vetted` does not know, and for counts that multiply."""
    made = count(1)

    def note(*ignored: Any) -> None:
        if next(made) > _MOST_MODULES:
            raise InputError(f"a model has at most {_MOST_MODULES:,} modules. Give fewer layers.")

    with torch.nn.modules.module.register_module_module_registration_hook(note):
        yield


def _config(given: dict[str, Any], named: Any) -> Any:
    kind = given.get("model_type") or (named and named.config_class.model_type)
    if not kind:
        raise InputError('the config has no model_type. Add one, as in "model_type": "llama".')
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"transformers {transformers.__version__} knows no architecture {excerpt(kind)}, and "
            "remote code is never run. Upgrade it, or pass your own module to sim.compare."
        )
    return transformers.CONFIG_MAPPING[kind].from_dict(_vetted(given))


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
        with torch.device("meta"), _modules_bounded():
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
