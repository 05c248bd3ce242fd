"""A config as a server runs it."""

from __future__ import annotations

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

from ascendsim.configs.errors import InputError
from ascendsim.configs.model import Device
from ascendsim.models.asked import Asked
from ascendsim.models.config import context_notes, positions_of
from ascendsim.models.precision import Precision
from ascendsim.models.remote_code import without_remote_code
from ascendsim.models.served.forward import write_step
from ascendsim.models.served.mlp import Experts
from ascendsim.models.served.reading import decoder_of
from ascendsim.models.served.writer import MOST_CAPTURED_ROWS, Writer
from ascendsim.models.subject import Held, ModelStep
from ascendsim.ops.ir.op import MeaninglessCallError
from ascendsim.ops.ir.trace import Course, Launch, Pipeline, Trace
from ascendsim.simulator.measured.library_kernels import Die, library_kernel


def _class_name(config: Any) -> str:
    if config.architectures:
        return str(config.architectures[0])
    has_towers = config.get_text_config(decoder=True) is not config
    stem = type(config).__name__.removesuffix("Config").removesuffix("Text")
    return stem + ("ForConditionalGeneration" if has_towers else "ForCausalLM")


class ServedStep(ModelStep):
    def __init__(self, source: str, config: Any, asked: Asked, precision: Precision) -> None:
        super().__init__(source, config, asked, precision)
        self.name, self.decoder = _class_name(config), decoder_of(config)
        self._positions = positions_of(config.get_text_config(decoder=True))
        self.context, self.tokens = asked.sized(self._positions)
        self.kind = "decode" if self.tokens == 1 else "prefill"
        self._written = cache(self._write)
        self.notes = list(self._notes())

    def _notes(self) -> Iterator[str]:
        asked = self.asked
        yield from context_notes(self.context, self._positions)
        if self._tower_parameters:
            yield "The step is on text alone. The other towers count only as weights."
        if any(isinstance(layer.mlp, Experts) for layer in self.decoder.layers):
            yield "Each token picks its experts at random, and only the picked ones are read."
        if (
            asked.launch == "graph"
            and self.tokens > 1
            and asked.batch * self.tokens > MOST_CAPTURED_ROWS
        ):
            yield f"A server launches a prefill of over {MOST_CAPTURED_ROWS} tokens eagerly."
        if asked.draft and not self.decoder.has_own_draft:
            yield "The config names no draft layer, so one like its own layers is assumed."
        if asked.draft and asked.accepted is None:
            yield f"{asked.accepted_drafts:.2f} drafts are assumed to pass. --accepted sets that."

    @cached_property
    def _tower_parameters(self) -> int:
        """Those for images and sound. Only the class knows them, so it is built in short."""
        if self.config.get_text_config(decoder=True) is self.config:
            return 0
        from ascendsim.models.building import build

        config, layers = deepcopy(self.config), self.decoder.layers
        config.get_text_config(decoder=True).num_hidden_layers = 1 + max(
            map(layers.index, set(layers))
        )
        with without_remote_code():
            model = build(self.source, config, self.precision.dtype)
        text = {
            id(x)
            for part in (model.get_decoder(), model.get_output_embeddings())
            for x in part.parameters()
        }
        return sum(x.numel() for x in model.parameters() if id(x) not in text)

    def _misfit(self, error: Exception) -> InputError:
        return InputError(f"{self.name} cannot be served: {error} Check the sizes in its config.")

    def _write(self, precision: Precision) -> Writer:
        try:
            return write_step(self.decoder, precision, self.asked, self.context, self.tokens)
        except MeaninglessCallError as error:
            raise self._misfit(error) from error

    def held(self, precision: Precision) -> Held:
        w, towers = self._written(precision), self._tower_parameters
        weight_bytes = w.held_bytes["weights"] + precision.dtype.bytes_of(towers)
        return Held(
            w.parameters + towers, weight_bytes, w.held_bytes["cache"], w.held_bytes["unused pages"]
        )

    def _trace(self, precision: Precision, device: Device) -> Trace:
        w, die = self._written(precision), Die.of(device)
        try:
            launches = tuple(
                Launch(
                    library_kernel(x.workload, die), x.workload.op, x.reads, x.writes, x.layer,
                    issue=x.issue, part=x.part, times=x.times,
                )
                for x in w.launches
            )  # fmt: skip
        except InputError as error:
            raise self._misfit(error) from error
        return replace(
            self._empty(launches),
            storages=w.storages,
            pipeline=Pipeline((Course(tuple(w.order)),)),
            is_served=True,
        )
