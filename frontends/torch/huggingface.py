"""Builds a Hugging Face config on the meta device, and records one step of it."""

from __future__ import annotations

import re
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn import functional

from ascendsim.configs.errors import InputError, excerpt
from ascendsim.eager.recording import Recording
from ascendsim.reports.model_comparison import Step
from ascendsim.torch.aten import Row
from ascendsim.torch.recorder import record

_IMPLEMENTATION = "ascendsim"
_NARROW = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
_DEFAULT_IMAGE_SIZE = 224


@dataclass
class _Cache:
    context: int
    tensors: list[Any] = field(default_factory=list)


_cache: ContextVar[_Cache | None] = ContextVar("cache", default=None)


def _attend(module: Any, query: Any, key: Any, value: Any, mask: Any, **keywords: Any) -> Any:
    """As a server does: the new keys are written into a cache that stays where it is."""
    if (cache := _cache.get()) is not None:
        tokens, window = query.shape[2], keywords.get("sliding_window") or cache.context
        length, both = max(tokens, min(cache.context, window)), []
        for new in (key, value):
            with torch._C._DisableTorchDispatch():  # So that it counts as having been there.
                held = new.new_empty(new.shape[0], length, new.shape[1], new.shape[3])
            held[:, -tokens:] = new.transpose(1, 2)
            cache.tensors.append(held)
            both.append(held.transpose(1, 2))
        key, value = both
    causal = cache is not None and query.shape[2] > 1
    mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=causal)
    return mixed.transpose(1, 2), None


transformers.AttentionInterface.register(_IMPLEMENTATION, _attend)


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")


def _config(source: str) -> Any:
    path = Path(source)
    if path.is_dir() and not (path / "config.json").is_file():
        raise InputError(f"{source} has no config.json. Give the folder that holds one.")
    if not path.exists() and not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(?<!\.json)", source):
        raise InputError(f"{source} does not exist. Give a folder with a config.json.")
    try:
        given = transformers.PreTrainedConfig.get_config_dict(source)[0]
    except Exception as error:
        mend = "Mend the file" if path.exists() else "Give a folder with its config.json"
        raise InputError(
            f"cannot read the config of {source}: {_first_line(error)}. {mend}."
        ) from error
    if (
        not isinstance(kind := given.get("model_type"), str)
        or kind not in transformers.CONFIG_MAPPING
    ):
        raise InputError(
            f"transformers {transformers.__version__} knows no architecture {excerpt(kind)}, and "
            "remote code is never run. Upgrade it, or pass your own module to sim.compare."
        )
    given.pop("quantization_config", None)  # `weights` says how they are held.
    return transformers.CONFIG_MAPPING[kind].from_dict(given)


def _built(source: str) -> tuple[Any, bool]:
    """The model, and whether it generates text."""
    try:
        config = _config(source)
        if getattr(config, "is_encoder_decoder", False):
            raise InputError(
                "encoder-decoder models are not built. Pass the module to sim.compare."
            )
        kind, names = type(config), " ".join(config.architectures or ())
        only_encodes = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
            config, "is_decoder", False
        )
        generates = kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and (
            "CausalLM" in names or not only_encodes
        )
        builder = transformers.AutoModelForCausalLM if generates else transformers.AutoModel
        if "ForImageClassification" in names:
            builder = transformers.AutoModelForImageClassification
        with torch.device("meta"):
            model = builder.from_config(config, dtype=torch.bfloat16, trust_remote_code=False)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{source} cannot be built: {_first_line(error)}. Mend its config."
        ) from error
    for module in model.modules():
        if (own := getattr(module, "config", None)) is not None:
            own._attn_implementation, own._experts_implementation = _IMPLEMENTATION, "grouped_mm"
    return model.eval(), generates


class _Quantiser:
    """Holds the matrices of the layers in 8 bits, and quantises what they multiply, by token."""

    def __init__(self, model: Any, dtype: Any) -> None:
        head = model.get_output_embeddings()
        kept = set() if head is None else {head.weight.untyped_storage()._cdata}
        self._own = {x.untyped_storage()._cdata for x in model.parameters()} - kept
        self._dtype, self.narrow = dtype, dict[int, Any]()

    def __call__(self, row: Row) -> list[Row]:
        if row.type not in ("MatMul", "GroupedMatmul"):
            return [row]
        x, w = row.inputs[:2]
        if (key := w.untyped_storage()._cdata) not in self._own or row.attributes.get("a_trans"):
            return [row]
        narrow = self.narrow.setdefault(key, torch.empty(w.shape, dtype=self._dtype, device="meta"))
        codes = x.new_empty(x.shape, dtype=torch.int8)
        by_token = x.new_empty(x.shape[:-1], dtype=torch.float32)
        quantise = Row("dynamic_quant", "DynamicQuant", [x], [codes, by_token])
        inputs = [codes.view(self._dtype), narrow]
        if row.type == "GroupedMatmul":
            return [
                quantise,
                row._replace(inputs=inputs, attributes={**row.attributes, "scaled": True}),
            ]
        scale = x.new_empty(row.outputs[0].shape[-1], dtype=torch.float32)
        inputs += scale, None, None, by_token
        return [quantise, row._replace(type="QuantBatchMatmul", inputs=inputs)]


def record_step(
    source: str, batch: int, context: int, tokens: int | None, weights: str
) -> tuple[Recording, Step]:
    """A model that generates takes `tokens` new ones, by default 1. Any other takes its context."""
    transformers.logging.set_verbosity_error()
    model, generates = _built(source)
    config, keywords, empty = model.config, dict[str, Any](), partial(torch.empty, device="meta")
    if sees := model.main_input_name == "pixel_values":
        side = getattr(config, "image_size", _DEFAULT_IMAGE_SIZE)
        sides = (side, side) if isinstance(side, int) else side
        given, tokens = empty(batch, config.num_channels, *sides, dtype=torch.bfloat16), 1
    elif model.main_input_name == "input_ids":
        if tokens not in (None, context) and not generates:
            raise InputError(
                f"{config.model_type} takes its whole context at once. Leave tokens out."
            )
        tokens = tokens or (1 if generates else context)
        if tokens > context:
            raise InputError(f"the context counts the new tokens too. Make it {tokens:,} or more.")
        most = getattr(config, "max_position_embeddings", None) or context
        if context > most and not getattr(config, "rope_parameters", None):
            raise InputError(f"{config.model_type} has {most:,} positions. Give no longer context.")
        given = empty(batch, tokens, dtype=torch.int64)
    else:
        raise InputError(f"{source} takes {model.main_input_name}. Pass the module to sim.compare.")
    if generates:
        keywords = {"use_cache": False, "logits_to_keep": 1}
        # Given a mask, it does not look into the positions for packed sequences.
        keywords["attention_mask"] = empty(batch, 1, tokens, tokens, dtype=torch.bool)
    quantiser = _Quantiser(model, _NARROW[weights]) if weights in _NARROW else None
    cache = _Cache(context)
    token = _cache.set(cache if generates else None)
    try:
        with torch.no_grad():
            recording = record(model, [given], keywords, quantiser)
    finally:
        _cache.reset(token)
    if generates and not cache.tensors:
        raise InputError(
            f"{config.model_type} does not use the attention of transformers, so its cache is "
            "unknown. Pass the module to sim.compare."
        )
    narrow = quantiser.narrow if quantiser else {}
    held = [narrow.get(x.untyped_storage()._cdata, x) for x in model.parameters()]
    kind = (
        "images" if sees else "encode" if not generates else "decode" if tokens == 1 else "prefill"
    )
    step = Step(
        type(model).__name__, kind, batch, 0 if sees else context, tokens, weights,
        sum(x.numel() for x in held), sum(x.nbytes for x in held),
        sum(x.nbytes for x in cache.tensors),
    )  # fmt: skip
    recording.call = str(step)
    if any(call.name == "_grouped_mm" for call in recording.calls):
        recording.notes.append("Tokens are routed evenly over the experts.")
    if quantiser:
        recording.notes.append(
            f"The layers' matrices are {weights}, and so are their inputs, by token. Embeddings, "
            "the head and the cache stay bf16."
        )
    return recording, step
