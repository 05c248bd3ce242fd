"""Records one step of a Hugging Face model."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from functools import partial
from inspect import signature
from typing import Any

import torch
import transformers

from ascendsim.configs.errors import InputError
from ascendsim.models.building import build, read_config, without_remote_code
from ascendsim.models.quantising import NARROW, Quantiser
from ascendsim.models.serving import ServedCache, plain_cache, serve
from ascendsim.reports.results.model_comparison import DEFAULT_CONTEXT, Step
from ascendsim.torch.on_meta import DataDependenceError
from ascendsim.torch.recorder import record
from ascendsim.torch.recording import Recording

_DEFAULT_IMAGE_SIZE = 224
_CACHE_KEYWORDS = "cache", "past_key_values", "cache_params"
_OWN_STATE = "keeps a state of its own, which is not modelled"
_floats = partial(torch.empty, dtype=torch.bfloat16, device="meta")


def _ids(batch: int, tokens: int) -> Any:
    """With values, since some models look for padding."""
    return torch.zeros(1, dtype=torch.int64).expand(batch, tokens)


def _images(config: Any, batch: int) -> Any:
    config = getattr(config, "vision_config", config)
    side = getattr(config, "image_size", None) or _DEFAULT_IMAGE_SIZE
    frames = [config.num_frames] if hasattr(config, "num_frames") else []
    sides = (side, side) if isinstance(side, int) else side
    return _floats(batch, *frames, getattr(config, "num_channels", 3), *sides)


def _positions(config: Any) -> int | None:
    """How many it was trained for."""
    names = "max_target_positions", "max_position_embeddings", "max_seq_len"
    found = (getattr(config, name, None) for name in names)
    return next((most for most in found if isinstance(most, int) and most > 0), None)


def _recorded(
    model: Any, keywords: dict[str, Any], quantiser: Quantiser | None = None
) -> tuple[Recording, Any]:
    """With what the model returns."""
    results = []

    def step(**given: Any) -> Any:
        results.append(model(**given))
        return results[0]

    step.__name__ = type(model).__name__
    try:
        return record(step, (), keywords, quantiser), results[0]
    except DataDependenceError as error:
        raise InputError(
            f"{step.__name__} needs a tensor's values, and only shapes are traced. Time its layers "
            "with sim.compare."
        ) from error
    except InputError as error:
        raise InputError(f"{str(error).rstrip('.')}. Check the sizes in its config.") from error


class _Call:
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

    def sizes(self, context: int | None, tokens: int | None) -> tuple[int, int]:
        """The context, which images lack, and the new tokens."""
        kind, most = self.config.model_type, _positions(self.text)
        if self.sees_only:
            if context or tokens:
                self.notes.append("It takes images, so --context and --tokens do not apply.")
            return 0, 1
        context = context or max(tokens or 1, min(DEFAULT_CONTEXT, most or DEFAULT_CONTEXT))
        if tokens not in (None, context) and not self.generates:
            raise InputError(f"{kind} takes its whole context at once. Leave --tokens out.")
        if (tokens or 1) > context:
            raise InputError(f"--context counts the new tokens too. Make it {tokens:,} or more.")
        if most and context > most:
            tables = (x for x in self.model.modules() if isinstance(x, torch.nn.Embedding))
            # Some tables of positions begin with two rows for padding.
            if any(table.num_embeddings - most in (0, 2) for table in tables):
                raise InputError(f"{kind} has {most:,} positions. Give no longer --context.")
            self.notes.append(f"The context is longer than the {most:,} positions of its config.")
        return context, tokens or (1 if self.generates else context)

    def _source(self, context: int) -> dict[str, Any]:
        """What an encoder takes."""
        name = self.model.main_input_name
        if name == "pixel_values":
            return {name: _images(self.config, self.batch)}
        if name == "input_features" and hasattr(self.config, "num_mel_bins"):
            frames = 2 * self.config.max_source_positions  # Its second conv halves them.
            return {name: _floats(self.batch, self.config.num_mel_bins, frames)}
        if name != "input_ids":
            raise self.refusal(f"takes {name}, whose size no config gives")
        return {name: _ids(self.batch, context)}

    def encoding(self, context: int) -> dict[str, Any]:
        keywords = self._source(context)
        if not self.sees_only and "pixel_values" in self.takes:
            keywords["pixel_values"] = _images(self.config, self.batch)
            self.notes.append("Each sequence comes with one image.")
        if not self.sees_only and "decoder_input_ids" in self.takes:
            keywords["decoder_input_ids"] = _ids(self.batch, context)
        return keywords | ({"use_cache": False} if hasattr(self.text, "use_cache") else {})

    def generating(self, context: int, tokens: int) -> dict[str, Any]:
        cache_keyword = next((name for name in _CACHE_KEYWORDS if name in self.takes), None)
        if cache_keyword is None:
            raise self.refusal(_OWN_STATE)
        ids = "decoder_input_ids" if self.has_encoder else "input_ids"
        keywords: dict[str, Any] = {"use_cache": True}
        if "logits_to_keep" in self.takes:
            keywords["logits_to_keep"] = 1
        source = self._source(context) if self.has_encoder else {}
        cache = None if self.has_encoder else plain_cache(self.config)
        if cache is None:  # A step that does not count makes it.
            made = _recorded(self.model, keywords | source | {ids: _ids(self.batch, 1)})[1]
            cache = next((x for x in made.values() if isinstance(x, transformers.Cache)), None)
            if cache is None:
                raise self.refusal(_OWN_STATE)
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


def _layer_weights(model: Any) -> list[Any]:
    head = getattr(model.get_output_embeddings(), "weight", None)
    return [x for x in model.parameters() if x is not head]


def _notes(call: _Call, recording: Recording, weights: str, is_quantised: bool) -> Iterator[str]:
    yield from call.notes
    if any(x.name == "_grouped_mm" for x in recording.calls):
        yield "Tokens are routed evenly over the experts."
    if call.served and call.served.is_latent:
        yield "The cache holds MLA's latents, and attention to earlier tokens reads them as such."
    if weights in NARROW:
        yield (
            f"The layers' matrices are {weights}, and so are their inputs, by token. Embeddings, "
            "the head, convolutions and the cache stay bf16."
        )
    elif is_quantised:
        yield "The config's quantization_config is not read. For 8 bits, give --weights."


def record_step(
    source: str, batch: int, context: int | None, tokens: int | None, weights: str
) -> tuple[Recording, Step]:
    """A model that generates takes `tokens` new ones, by default 1. Any other takes its context."""
    transformers.logging.set_verbosity_error()
    with warnings.catch_warnings(action="ignore"), torch.no_grad(), without_remote_code():
        model = build(source, given := read_config(source))
        serve(model)
        call = _Call(model, batch)
        context, tokens = call.sizes(context, tokens)
        keywords = call.generating(context, tokens) if call.generates else call.encoding(context)
        quantiser = Quantiser(_layer_weights(model), NARROW[weights]) if weights in NARROW else None
        recording = _recorded(model, keywords, quantiser)[0]
    cache_bytes = call.served.size_bytes if call.served else 0
    if call.served and not cache_bytes:
        raise call.refusal(_OWN_STATE)
    held = [quantiser.held(x) if quantiser else x for x in model.parameters()]
    if call.generates:
        kind = "decode" if tokens == 1 else "prefill"
    else:
        kind = "encode" if context else "images"
    step = Step(
        type(model).__name__, kind, batch, context, tokens, weights,
        sum(x.numel() for x in held), sum(x.nbytes for x in held), cache_bytes,
    )  # fmt: skip
    recording.call = str(step)
    recording.notes += _notes(call, recording, weights, bool(given.get("quantization_config")))
    return recording, step
