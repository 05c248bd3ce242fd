"""Builds a config's class on the meta device."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
import transformers

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import InputError
from ascendsim.models.config import cause_of, named_class

_MOST_MODULES = 200_000


@contextmanager
def _modules_bounded() -> Iterator[None]:
    """For counts under names that reading the config does not know, and for those that multiply."""
    made = count(1)

    def note(*ignored: Any) -> None:
        if next(made) > _MOST_MODULES:
            raise InputError(f"a model has at most {_MOST_MODULES:,} modules. Give fewer layers.")

    with torch.nn.modules.module.register_module_module_registration_hook(note):
        yield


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


def torch_dtype(dtype: DType) -> Any:
    return getattr(torch, dtype.numpy_name)


def build(source: str, config: Any, dtype: DType) -> Any:
    """As the class that its `architectures` names."""
    try:
        named = named_class({"architectures": config.architectures})
        with torch.device("meta"), _modules_bounded():
            if named and named.config_class is type(config):
                model = named._from_config(config, dtype=torch_dtype(dtype))
            else:
                keywords = {"dtype": torch_dtype(dtype), "trust_remote_code": False}
                model = _usual_builder(config).from_config(config, **keywords)
    except InputError:
        raise
    except ImportError as error:
        raise InputError(f"{source} cannot be built: {cause_of(error)}.") from error
    except Exception as error:
        raise InputError(
            f"{source} cannot be built: {cause_of(error)}. Mend its config."
        ) from error
    return model.eval()
