"""Cuts a model as its class's `tp_plan` says, down to what one die of the group holds."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from ascendsim.models.layouts import Cut
from ascendsim.torch.collectives import collective_row
from ascendsim.torch.dispatching import current_recorder

# The axis of its weight that each style cuts.
_AXES = {
    "colwise": 0, "colwise_gather_output": 0, "embedding_rowwise": 0, "rowwise": 1,
    "rowwise_split_input": 1,
}  # fmt: skip
_WHOLE = "replicate", "replicated_with_grad_allreduce", "mla_kv_a_proj"
_HEADS = {"num_attention_heads": "heads", "num_key_value_heads": "KV heads"}


def _planned(model: Any) -> Iterator[tuple[str, Any, str]]:
    """Each module that is not left whole, with its name and its style."""
    plan = model.tp_plan or {}
    for name, module in model.named_modules():
        general = re.sub(r"\.\d+\.", ".*.", name)
        if (style := plan.get(general)) and style not in _WHOLE:
            yield general, module, style


def objection(model: Any) -> str:
    """Why no tp can cut it, if none can."""
    planned = list(_planned(model))
    if any(".experts" in name for name, _ in model.named_parameters()):
        return "only a served step cuts experts"
    if not any(style.startswith("rowwise") for *_, style in planned):
        return "its class has no tp_plan that cuts its layers"
    for name, module, style in planned:
        if style not in _AXES or not isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            return f"its class cuts {name} as {style}, which is not modelled"
    return ""


def cuts_of(model: Any) -> list[Cut]:
    text = model.config.get_text_config(decoder=True)
    heads = (Cut(name, n) for key, name in _HEADS.items() if (n := getattr(text, key, None)))
    sides = (
        Cut(f"{'inputs' if _AXES[style] else 'rows'} of {name}", module.weight.shape[_AXES[style]])
        for name, module, style in _planned(model)
    )
    return list(dict.fromkeys((*heads, *sides)))


def _summed(dies: int, module: Any, args: Any, y: Any) -> None:
    current_recorder().note(collective_row("all_reduce", y, y, dies, 1, False))


def _gathered(dies: int, module: Any, args: Any, y: Any) -> Any:
    shares = y.new_empty(dies, *y.shape)
    current_recorder().note(collective_row("all_gather", y, shares, dies, 1, False))
    return torch.cat(shares.unbind(), -1)


def _own_share(dies: int, module: Any, args: Any) -> Any:
    return args[0].chunk(dies, -1)[0]


def split(model: Any, dies: int) -> None:
    shares: dict[Any, Any] = {}  # Tied weights stay tied.

    def share(whole: Any, axis: int) -> Any:
        shape = whole.chunk(dies, axis)[0].shape
        return shares.setdefault(whole, torch.nn.Parameter(whole.new_empty(shape)))

    for _, module, style in _planned(model):
        module.weight = share(module.weight, _AXES[style])
        if style.startswith("colwise") and module.bias is not None:
            module.bias = share(module.bias, 0)
        if style == "embedding_rowwise":
            module.padding_idx = None  # It may be another die's row.
        if style == "rowwise_split_input":
            module.register_forward_pre_hook(partial(_own_share, dies))
        if style != "colwise":
            module.register_forward_hook(
                partial(_summed if "rowwise" in style else _gathered, dies)
            )
