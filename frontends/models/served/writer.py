"""Writes down what one die launches, and what it keeps in memory."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

from ascendsim.configs.dtypes import DType
from ascendsim.configs.system import System
from ascendsim.models.asked import Asked
from ascendsim.models.precision import Narrow, Precision
from ascendsim.ops.ir.binding import bind
from ascendsim.ops.ir.op import find_op
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.tensors import Shape, Spec, ceil_div, round_up
from ascendsim.ops.ir.trace import Issue, Pipeline, Storages, Stored
from ascendsim.reports.summary.model import Layout
from ascendsim.simulator.measured.workload import Workload

PAGE_TOKENS = 128
MOST_CAPTURED_ROWS = 512  # By default, a step of more tokens is launched eagerly.


@dataclass(frozen=True, slots=True)
class Tensor(Spec):
    storage: int = 0

    def view(self, *shape: int) -> Tensor:
        """Its first elements, or with a -1 all of them, in another shape."""
        rest = self.elements // -prod(shape) if -1 in shape else 0
        return replace(self, shape=tuple(rest if n == -1 else n for n in shape))

    @property
    def stored(self) -> Stored:
        return Stored(self.storage, 0, self.size_bytes)


@dataclass(frozen=True)
class Pass:
    """One run through layers."""

    sequences: int
    tokens: int  # New ones, of each sequence.
    context: int  # The new tokens among it.
    decodes: bool
    rows: int  # All new tokens, padded to the size of a captured graph.
    in_all: int  # New tokens over all replicas, without padding.

    @property
    def earlier(self) -> int:
        return self.context - self.tokens

    def by_sequence(self, x: Tensor, *row: int) -> Tensor:
        return x.view(self.sequences, self.tokens, *row)


def graph_rows(rows: int) -> int:
    """vLLM captures graphs for 1, 2 and 4 tokens, then in steps of 8, and past 256 of 16."""
    return 1 << (rows - 1).bit_length() if rows <= 8 else round_up(rows, 8 if rows <= 256 else 16)


class Written(NamedTuple):
    """A launch, free of any device."""

    workload: Workload
    reads: tuple[Stored, ...]
    writes: tuple[Stored, ...]
    layer: str
    issue: Issue
    part: int
    times: int
    overlaps: bool
    follows_read: bool


class Taped(NamedTuple):
    """A launch of the forward pass, as its gradient needs it."""

    op: str
    given: dict[str, Any]
    results: tuple[Tensor, ...]
    layer: str


@lru_cache(4096)
def _results(workload: Workload) -> tuple[Spec, ...]:
    op = find_op(workload.op)
    return op.geometry(bind(op, (), dict(workload.keywords))[0]).outputs


class Writer:
    def __init__(self, precision: Precision, asked: Asked, layout: Layout, system: System) -> None:
        self.precision, self.dtype, self.layout, self.system = (
            precision,
            precision.dtype,
            layout,
            system,
        )
        self.asked, self.captures, self.trains = asked, asked.is_captured, asked.train
        self.launches, self.storages, self.pipeline = list[Written](), Storages(), Pipeline()
        # By part: its parameters, and the bytes of its weights, its cache and the like.
        self.held = defaultdict[int, Counter[str]](Counter)
        self.tapes = defaultdict[int, list[Taped]](list)
        self.backward: dict[int, int] = {}  # The part that undoes each part of the forward pass.
        self.guessed = set[str]()  # The ops with no gradient kernel here.
        self.dispatch_buffer_bytes = 0
        self.matrices: dict[str, None] = {}  # The names of those whose precision was looked up.
        self.is_taping = False
        self._held: dict[Hashable, Tensor] = {}
        self._part, self._times = -1, 1
        self._module = self._label = self._one_label = ""
        self._in_graph = self._has_replayed = self._is_whole_graph = self._is_beside = False
        self._last_beside: tuple[Stored, ...] = ()  # What the second stream wrote last.
        self._awaited: tuple[Stored, ...] = ()

    def new_part(self) -> int:
        """What follows runs wherever `pipeline` names the number that this gives."""
        self._part += 1
        return self._part

    def begin(self, sequences: int, tokens: int, context: int, decodes: bool) -> Pass:
        """A decode replays one graph, and a short prefill a piece between each two attentions."""
        rows, is_asked = sequences * tokens, self.asked.launch == "graph"
        self._in_graph = self.captures and (rows <= MOST_CAPTURED_ROWS or (decodes and is_asked))
        self._has_replayed, self._is_whole_graph = False, decodes
        rows = graph_rows(rows) if self._in_graph else rows
        in_all = ceil_div(self.asked.batch, self.asked.micro_batches(self.layout)[0]) * tokens
        return Pass(sequences, tokens, context, decodes, rows, in_all)

    def new_stage(self) -> None:
        """It holds its own copy of any weights that an earlier one has too."""
        self._held = {}

    def end(self) -> None:
        self._in_graph = False

    @contextmanager
    def between_graphs(self) -> Iterator[None]:
        before = self._in_graph
        self._in_graph &= self._is_whole_graph
        yield
        self._in_graph, self._has_replayed = before, self._has_replayed and self._is_whole_graph

    @contextmanager
    def beside(self) -> Iterator[None]:
        """On a server's second stream, for the cores that the first leaves idle."""
        self._is_beside = not self.trains
        yield
        self._is_beside = False

    def meet(self) -> None:
        """The first stream's next launch waits for what the second has been given so far."""
        self._awaited, self._last_beside = self._last_beside, ()

    @contextmanager
    def module(self, name: str, label: str = "") -> Iterator[None]:
        """Named as in a checkpoint."""
        before = self._module, self._label
        self._module = f"{self._module}.{name}".lstrip(".")
        self._label = label or f"{self._label}.{name}".lstrip(".")
        yield
        self._module, self._label = before

    @contextmanager
    def labelled(self, label: str) -> Iterator[None]:
        """All of it is reported under one name, whatever its modules."""
        before, self._one_label = self._one_label, label
        yield
        self._one_label = before

    @contextmanager
    def repeated(self, times: int) -> Iterator[None]:
        self._times = times
        yield
        self._times = 1

    def name_of(self, matrix: str) -> str:
        return f"{self._module}.{matrix}"

    def narrow(self, matrix: str) -> Narrow | None:
        self.matrices[name := self.name_of(matrix)] = None
        return self.precision.of(name)

    def fresh(self, shape: Shape, dtype: DType | None = None, format: str = "ND") -> Tensor:
        spec = Spec(shape, dtype or self.dtype)
        return Tensor(shape, spec.dtype, format, self.storages.allocate(spec.size_bytes))

    def given(self, shape: Shape, dtype: DType | None = None) -> Tensor:
        """Positions, slots and the like, which the server prepares."""
        return self._kept(("given", shape, dtype), Spec(shape, dtype or self.dtype))[0]

    def _kept(self, key: Hashable, spec: Spec) -> tuple[Tensor, Counter[str]]:
        """With the tally in which it counts, unless it has been counted."""
        is_new = key not in self._held
        if is_new:
            self._held[key] = self.fresh(spec.shape, spec.dtype)
            self.storages.weights.add(self._held[key].storage)
        tensor = Tensor(spec.shape, spec.dtype, spec.format, self._held[key].storage)
        return tensor, self.held[self._part] if is_new else Counter()

    def weight(
        self, name: str, *shape: int, dtype: DType | None = None, format: str = "ND"
    ) -> Tensor:
        tensor, tally = self._kept(self.name_of(name), Spec(shape, dtype or self.dtype, format))
        tally.update(parameters=tensor.elements, weights=tensor.size_bytes)
        tally["in experts"] += tensor.elements * self._module.endswith(".experts")
        return tensor

    def scales(self, name: str, spec: Spec) -> Tensor:
        """They count as weights, but not as parameters."""
        tensor, tally = self._kept(self.name_of(f"{name} scales"), spec)
        tally["weights"] += tensor.size_bytes
        return tensor

    def state(self, name: str, shape: Shape, dtype: DType) -> Tensor:
        """What a layer keeps for each sequence, whatever its length."""
        if self.trains:
            return self.fresh(shape, dtype)
        tensor, tally = self._kept(self.name_of(name), Spec(shape, dtype))
        tally["cache"] += tensor.size_bytes
        return tensor

    def cache(self, name: str, at: Pass, tokens: int, row: Shape, dtype: DType) -> Tensor:
        """[sequences, tokens, *row], in pages."""
        if not self.trains and self.name_of(name) not in self._held:
            unused = Spec((at.sequences, -tokens % PAGE_TOKENS, *row), dtype)
            self.held[self._part]["unused pages"] += unused.size_bytes
        return self.state(name, (at.sequences, tokens, *row), dtype)

    def _issue(self, eager: Issue) -> Issue:
        if not self._in_graph:
            return eager
        issue, self._has_replayed = Issue.CAPTURED if self._has_replayed else Issue.REPLAY, True
        return issue

    def launch(
        self,
        op: str,
        /,
        *operands: Tensor | float | None,
        triton: bool = False,
        overlaps: bool = False,
        follows_read: bool = False,
        into: tuple[Tensor | None, ...] = (),
        **keywords: Any,
    ) -> tuple[Tensor, ...]:
        """The operands are in the op's order. `into` has the results that are written in place."""
        names, is_collective = find_op(op).operands, find_op(op).collective
        named = dict(zip(names, operands, strict=False)) | keywords
        plain = tuple(
            (name, Spec(x.shape, x.dtype, x.format) if isinstance(x, Tensor) else x)
            for name, x in named.items()
            if x is not None
        )
        workload = Workload(op, (), plain, Options())
        results = tuple(
            Tensor(x.shape, x.dtype, x.format, old.storage) if old else self.fresh(x.shape, x.dtype)
            for x, old in zip(_results(workload), (*into, *[None] * 8), strict=False)
        )
        reads = tuple(x.stored for name in names if isinstance(x := named.get(name), Tensor))
        # What a layer launches outside its blocks joins them to the residual stream.
        label = self._one_label or self._label + ".norms" * self._label.endswith("*")
        eager = Issue.TRITON if triton else Issue.COLLECTIVE if is_collective else Issue.CALL
        awaited = () if self._is_beside else self._awaited
        self.launches.append(Written(
            workload, reads + awaited, tuple(x.stored for x in results), label,
            self._issue(eager), self._part, self._times, overlaps or self._is_beside,
            follows_read and not self._in_graph,
        ))  # fmt: skip
        if self._is_beside:
            self._last_beside = self.launches[-1].writes
        else:
            self._awaited = ()
        if self.is_taping:
            self.tapes[self._part].append(Taped(op, named, results, label))
        return results

    def __call__(self, op: str, /, *operands: Tensor | float | None, **keywords: Any) -> Tensor:
        return self.launch(op, *operands, **keywords)[0]

    def columns(self, x: Tensor, count: int) -> Tensor:
        """Some columns of a matrix, copied for a kernel that reads no strides."""
        return self("window_copy", x, shape=(*x.shape[:-1], count))

    def norm(self, x: Tensor, name: str, width: int | None = None) -> Tensor:
        width = width or x.shape[-1]
        return self("rms_norm", x.view(-1, width), self.weight(name, width)).view(*x.shape)
