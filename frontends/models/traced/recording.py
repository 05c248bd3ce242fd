"""Records one call of a Hugging Face model."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

from transformers.modeling_layers import GradientCheckpointingLayer

from ascendsim.configs.errors import InputError
from ascendsim.models.traced.quantising import Quantiser
from ascendsim.torch.on_meta import DataDependenceError
from ascendsim.torch.recorder import record
from ascendsim.torch.recording import Recording
from ascendsim.torch.rows import Row

MAX_STEP_CALLS = 200_000
_CALLS_TO_JUDGE_BY = 2000


class StepError(InputError):
    """It is about the step, and not about the sizes in the config."""


class _Pace:
    """Refuses a step as soon as its first layers show that it will be too long."""

    def __init__(self, layers: int, quantiser: Quantiser | None) -> None:
        self._layers, self._quantiser = layers, quantiser
        self._begun = self._calls = 0

    def begin_layer(self, *ignored: Any) -> None:
        self._begun += 1

    def __call__(self, row: Row) -> list[Row]:
        self._calls += 1
        expected = self._calls * max(1, self._layers / max(1, self._begun))
        if self._begun and self._calls > _CALLS_TO_JUDGE_BY and expected > MAX_STEP_CALLS:
            raise StepError(
                f"its class in transformers launches over {MAX_STEP_CALLS:,} ops for this step. "
                "Take fewer --tokens or, if it has a served form, --engine server."
            )
        return self._quantiser(row) if self._quantiser else [row]


def _with_a_delta_rule(model: Any) -> list[Any]:
    """Their chunked scan solves a triangular system, for which torch_npu has only the AI CPU.
    Its other branch, meant for export, substitutes row by row, as the measured runs do."""
    files = {sys.modules[type(x).__module__] for x in model.modules()}
    wanted = "torch_chunk_gated_delta_rule", "is_torchdynamo_exporting"
    return [x for x in files if all(name in vars(x) for name in wanted)]


def recorded(
    model: Any,
    keywords: dict[str, Any],
    quantiser: Quantiser | None = None,
    finish: Callable[[Any], None] = lambda result: None,
) -> tuple[Recording, Any]:
    """With what the model returns. What `finish` does with that is recorded too."""
    results, layers = [], [x for x in model.modules() if isinstance(x, GradientCheckpointingLayer)]
    pace = _Pace(len(layers), quantiser)

    def step(**given: Any) -> Any:
        results.append(model(**given))
        finish(results[0])
        return results[0]

    step.__name__ = type(model).__name__
    try:
        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(pace.begin_layer))
            for module in _with_a_delta_rule(model):
                hooks.enter_context(patch.object(module, "is_torchdynamo_exporting", lambda: True))
            return record(step, (), keywords, pace), results[0]
    except StepError:
        raise
    except DataDependenceError as error:
        raise InputError(
            f"{step.__name__} needs a tensor's values, and only shapes are traced. Time its layers "
            "with sim.compare."
        ) from error
    except InputError as error:
        raise InputError(f"{str(error).rstrip('.')}. Check the sizes in its config.") from error
