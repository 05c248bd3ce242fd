"""The call that makes one step of a Hugging Face model."""

from __future__ import annotations

import re
from inspect import signature
from typing import Any

import torch
import transformers

from ascendsim.configs.errors import InputError
from ascendsim.models.asked import Asked
from ascendsim.models.config import context_notes, positions_of
from ascendsim.models.traced.attention import ServedCache, plain_cache
from ascendsim.models.traced.recording import StepError, recorded

_DEFAULT_IMAGE_SIZE = 224
_CACHE_KEYWORDS = "cache", "past_key_values", "cache_params"
OWN_STATE = "keeps a state of its own, which is not modelled"


def _ids(batch: int, tokens: int) -> Any:
    """With values, since some models look for padding."""
    return torch.zeros(1, dtype=torch.int64).expand(batch, tokens)


def _image_shape(config: Any) -> tuple[int, ...]:
    config = getattr(config, "vision_config", config)
    side = getattr(config, "image_size", None) or _DEFAULT_IMAGE_SIZE
    frames = [config.num_frames] if hasattr(config, "num_frames") else []
    sides = (side, side) if isinstance(side, int) else side
    return *frames, getattr(config, "num_channels", 3), *sides


class StepCall:
    """The keywords of a model's step, and what its reader should know of them."""

    def __init__(self, model: Any, batch: int) -> None:
        self.model, self.batch = model, batch
        self.config = self.model.config
        self.text = self.config.get_text_config(decoder=True)
        self.takes = signature(self.model.forward).parameters
        self.generates = self.model.can_generate()
        self.has_encoder = getattr(self.config, "is_encoder_decoder", False)
        self.sees_only = self.model.main_input_name == "pixel_values" and not self.generates
        self.notes: list[str] = []
        self.served: ServedCache | None = None

    def refusal(self, cause: str) -> InputError:
        return InputError(f"{self.config.model_type} {cause}. Pass the module to sim.compare.")

    def _floats(self, *shape: int) -> Any:
        return torch.empty(self.batch, *shape, dtype=self.model.dtype, device="meta")

    def sizes(self, asked: Asked) -> tuple[int, int]:
        """The context, which images lack, and the new tokens."""
        kind, most = self.config.model_type, positions_of(self.text)
        if self.sees_only:
            if asked.context or asked.tokens:
                self.notes.append("It takes images, so --context and --tokens do not apply.")
            return 0, 1
        context, tokens = asked.sized(most, self.generates)
        if tokens != context and not self.generates:
            raise InputError(f"{kind} takes its whole context at once. Leave --tokens out.")
        if most and context > most:
            tables = (x for x in self.model.modules() if isinstance(x, torch.nn.Embedding))
            # Some tables of positions begin with two rows for padding.
            if any(table.num_embeddings - most in (0, 2) for table in tables):
                raise InputError(f"{kind} has {most:,} positions. Give no longer --context.")
        self.notes += context_notes(context, most)
        return context, tokens

    def _source(self, context: int) -> dict[str, Any]:
        """What an encoder takes."""
        name = self.model.main_input_name
        if name == "pixel_values":
            return {name: self._floats(*_image_shape(self.config))}
        if name == "input_features" and hasattr(self.config, "num_mel_bins"):
            frames = 2 * self.config.max_source_positions  # Its second conv halves them.
            return {name: self._floats(self.config.num_mel_bins, frames)}
        if name != "input_ids":
            raise self.refusal(f"takes {name}, whose size no config gives")
        return {name: _ids(self.batch, context)}

    def encoding(self, context: int) -> dict[str, Any]:
        keywords = self._source(context)
        if not self.sees_only and "pixel_values" in self.takes:
            keywords["pixel_values"] = self._floats(*_image_shape(self.config))
            self.notes.append("Each sequence comes with one image.")
        if not self.sees_only and "decoder_input_ids" in self.takes:
            keywords["decoder_input_ids"] = _ids(self.batch, context)
        return keywords | ({"use_cache": False} if hasattr(self.text, "use_cache") else {})

    def lossless(self) -> StepError:
        return StepError(
            f"{type(self.model).__name__} has no loss to train by. Name a class with a head, such "
            "as one ForCausalLM or ForMaskedLM, in the config's architectures."
        )

    def learning(self, context: int) -> dict[str, Any]:
        if "labels" not in self.takes:
            raise self.lossless()
        keywords = self.encoding(context) if self.has_encoder or not self.generates else {}
        keywords = keywords or {"input_ids": _ids(self.batch, context), "use_cache": False}
        is_one_label = re.search("(Sequence|Image|Video)Classif", type(self.model).__name__)
        shape = (self.batch,) if is_one_label else (self.batch, context)
        return keywords | {"labels": torch.empty(shape, dtype=torch.int64, device="meta")}

    def generating(self, context: int, tokens: int) -> dict[str, Any]:
        cache_keyword = next((name for name in _CACHE_KEYWORDS if name in self.takes), None)
        if cache_keyword is None:
            raise self.refusal(OWN_STATE)
        ids = "decoder_input_ids" if self.has_encoder else "input_ids"
        keywords: dict[str, Any] = {"use_cache": True}
        if "logits_to_keep" in self.takes:
            keywords["logits_to_keep"] = 1
        source = self._source(context) if self.has_encoder else {}
        if getattr(self.text, "index_topk", None):
            raise InputError(
                f"{self.config.model_type} picks its keys by an index, which is modelled only as a "
                "server runs it. Use --engine server, or pass the module to sim.compare."
            )
        cache = None if self.has_encoder else plain_cache(self.config)
        if cache is None:  # A step that does not count makes it.
            made = recorded(self.model, keywords | source | {ids: _ids(self.batch, 1)})[1]
            cache = next((x for x in made.values() if isinstance(x, transformers.Cache)), None)
            if cache is None:
                raise self.refusal(OWN_STATE)
            if self.has_encoder:
                source = self._after_encoder(source, made, cache, context == tokens)
            elif tokens > 1:
                self.notes.append("Recurrent layers run in plain torch, with no fused scan.")
        if hasattr(self.config, "vision_config") and not self.has_encoder:
            self.notes.append("The step is on text alone. The vision tower counts only as weights.")
        self.served = ServedCache(cache, self.text, context, tokens)
        return keywords | source | {ids: _ids(self.batch, tokens), cache_keyword: cache}

    def _after_encoder(
        self, source: dict[str, Any], made: Any, cache: Any, is_first: bool
    ) -> dict[str, Any]:
        shape = " x ".join(f"{n:,}" for n in next(iter(source.values())).shape)
        when = "in this step" if is_first else "only in a step whose --tokens are its --context"
        self.notes.append(f"The encoder takes {shape}, and runs {when}.")
        if is_first:
            cache.cross_attention_cache, cache.is_updated = transformers.DynamicCache(), {}
            return source
        state = made.encoder_last_hidden_state
        return {"encoder_outputs": transformers.modeling_outputs.BaseModelOutput(state)}
