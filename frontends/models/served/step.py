"""A config as a server or a trainer runs it."""

from __future__ import annotations

from collections.abc import Iterator
from copy import copy, deepcopy
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

from ascendsim.configs.errors import InputError
from ascendsim.configs.model import Device
from ascendsim.configs.system import System
from ascendsim.configs.system_loader import load_system
from ascendsim.models.asked import Asked
from ascendsim.models.config import context_notes, positions_of
from ascendsim.models.memory import OnDie
from ascendsim.models.precision import Precision
from ascendsim.models.remote_code import without_remote_code
from ascendsim.models.served import holding
from ascendsim.models.served.compressed import Compressed
from ascendsim.models.served.experts import Experts
from ascendsim.models.served.latent import Latent
from ascendsim.models.served.reading import decoder_of
from ascendsim.models.served.serving import write_serving
from ascendsim.models.served.training import write_training
from ascendsim.models.served.writer import MOST_CAPTURED_ROWS, Writer
from ascendsim.models.subject import Held, ModelStep
from ascendsim.ops.ir.op import MeaninglessCallError
from ascendsim.ops.ir.trace import Launch, Trace
from ascendsim.reports.summary.model import Layout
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
        layers = dict.fromkeys(self.decoder.layers)
        self._blocks = [block for layer in layers for block in (layer.attention, layer.mlp)]
        self._cuts = dict.fromkeys(cut for block in self._blocks for cut in block.cuts())
        self._experts = [block for block in self._blocks if isinstance(block, Experts)]
        self.has_experts = bool(self._experts)
        self._shard = cache(self.decoder.shard)
        self._ask(asked)

    def _ask(self, asked: Asked) -> None:
        self.asked, self.is_served, self._holding = asked, not asked.train, {}
        self.context, self.tokens = asked.sized(self._positions)
        self.kind = "train" if asked.train else "decode" if self.tokens == 1 else "prefill"
        self._written: dict[tuple[Precision, Layout, System], Writer] = {}
        self.notes = list(self._notes())

    def asking(self, asked: Asked) -> ServedStep:
        other = copy(self)
        other._ask(asked)
        return other

    def _notes(self) -> Iterator[str]:
        asked = self.asked
        yield from context_notes(self.context, self._positions)
        if self._tower_parameters:
            yield "The step is on text alone. The other towers count only as weights."
        if self._experts:
            yield "Each token picks its experts at random, and only the picked ones are read."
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
        cause = "--weights, and " * bool(self.asked.weights) + "the sizes in its config"
        return InputError(f"{self.name} cannot be served: {error} Check {cause}.")

    def broken_rule(self, layout: Layout) -> str:
        return next(filter(None, self._broken_rules(layout)), "")

    def _broken_rules(self, layout: Layout) -> Iterator[str]:
        trains, stage = self.asked.train, layout.tp * layout.dp
        if layout.pp > len(self.decoder.layers):
            yield f"pp is at most its {len(self.decoder.layers):,} layers"
        yield from (cut.broken_rule(layout.tp) for cut in self._cuts)
        if layout.ep > 1 and not self._experts:
            yield "ep spreads experts, and it has none"
        if trains and stage % layout.ep:
            yield f"ep must divide the {stage:,} dies of a stage, which are tp x dp"
        if not trains and layout.ep not in (1, stage):
            yield f"a server spreads experts over all of a stage, so ep must be tp x dp = {stage:,}"
        yield from (block.broken_rule(layout, trains) for block in self._experts)
        if trains and self.context % layout.tp:
            whole = self.context + -self.context % layout.tp
            yield f"in training, tp must divide the --context. A --context of {whole:,} would do"

    def layout_notes(self, layout: Layout) -> Iterator[str]:
        asked = self.asked
        copied = [x.count for x in self._cuts if x.may_be_copied and x.count < layout.tp]
        if copied and not asked.train:
            yield f"Past tp {min(copied)} dies hold copies of a KV head. The cache stops shrinking."
        has_latents = any(isinstance(x, Latent | Compressed) for x in self._blocks)
        if has_latents and layout.tp > 1 and not asked.train:
            yield "Each die of a tp group holds the whole latent cache. Only dp and pp share it."
        if self._experts and layout.ep == 1 < layout.dp and not asked.train:
            yield "With no --ep, a server cuts each expert over all tp x dp dies."
        rows = asked.micro_batches(layout)[1] * (self.tokens + asked.draft)
        if asked.is_captured and rows > MOST_CAPTURED_ROWS:
            eagerly = f"A server launches a {self.kind} of over {MOST_CAPTURED_ROWS} tokens eagerly"
            if self.kind == "decode" and not asked.launch:
                yield f"{eagerly}. --launch graph captures it all the same."
            if self.kind == "prefill" and asked.launch:
                yield f"{eagerly}."

    def _write(self, precision: Precision, layout: Layout, system: System) -> Writer:
        w, shard = Writer(precision, self.asked, layout, system), self._shard(layout.tp)
        try:
            if self.asked.train:
                write_training(w, shard, self.context)
            else:
                write_serving(w, shard, self.context, self.tokens)
        except MeaninglessCallError as error:
            raise self._misfit(error) from error
        return w

    def _writer(self, precision: Precision, layout: Layout, system: System) -> Writer:
        """One die does the same in any system."""
        key = precision, layout, system if layout.dies > 1 else load_system("a2")
        if key not in self._written:
            self._written[key] = self._write(*key)
        return self._written[key]

    def written_on(self, device: Device) -> Writer:
        return self._writer(self.precision.on(device), self.layout_on(device), device.system)

    def held(self, precision: Precision) -> Held:
        w, towers = self._writer(precision, Layout(), load_system("a2")), self._tower_parameters
        parameters = holding.tally(w, w.pipeline.stages[0].forward)["parameters"]
        whole = self._stages(w)[0]
        return Held(parameters + towers, whole.weights, whole.cache)

    def _stages(self, w: Writer) -> list[OnDie]:
        first, *rest = holding.training(w) if w.trains else holding.serving(w)
        tower_bytes = w.dtype.bytes_of(self._tower_parameters) // w.layout.tp
        return [first._replace(weights=first.weights + tower_bytes), *rest]

    def on_die(self, precision: Precision, device: Device, layout: Layout) -> OnDie:
        return max(self._stages(self._writer(precision, layout, device.system)), key=sum)

    def _trace(self, precision: Precision, device: Device) -> Trace:
        w, die = self.written_on(device), Die.of(device)
        try:
            launches = tuple(
                Launch(
                    library_kernel(x.workload, die), x.workload.name, x.reads, x.writes, x.layer,
                    issue=x.issue, part=x.part, times=x.times, overlaps=x.overlaps,
                    follows_read=x.follows_read,
                )
                for x in w.launches
            )  # fmt: skip
        except InputError as error:
            raise self._misfit(error) from error
        guessed = f"The gradients of {', '.join(sorted(w.guessed))} are timed as twice those ops."
        return replace(
            self._empty(launches), storages=w.storages, pipeline=w.pipeline,
            is_served=self.is_served, notes=(guessed,) * bool(w.guessed),
        )  # fmt: skip
