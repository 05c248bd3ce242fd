"""The graph: calls on views of storages, in program order. A single op is a graph of one node."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ascendsim.configs.dtypes import DType
from ascendsim.ops.ir.binding import make_call
from ascendsim.ops.ir.directives import Directives, Scope
from ascendsim.ops.ir.op import Argument, Call, Op, find_op
from ascendsim.ops.ir.options import Tile
from ascendsim.ops.ir.tensors import Shape, Spec, Strided, View, dense_strides


@dataclass(frozen=True, slots=True)
class Node:
    """A call whose tensors are views. Its outputs may be windows on storages that exist."""

    call: Call
    outputs: tuple[View, ...]
    space: Shape
    reduced: tuple[int, ...]
    tile: Tile | None = None
    source: str = ""
    label: str = ""
    scope: Scope | None = None

    @property
    def inputs(self) -> list[View]:
        return [argument for argument in self.call.arguments if isinstance(argument, View)]

    def on(self, change: Callable[[View], View]) -> Node:
        """The same call on other views. They are asked for in turn, inputs first."""
        call = self.call
        arguments = tuple([change(x) if isinstance(x, View) else x for x in call.arguments])
        outputs = tuple(map(change, self.outputs))
        return replace(self, call=Call(call.op, arguments, call.keywords), outputs=outputs)


@dataclass(frozen=True, slots=True)
class Graph:
    nodes: tuple[Node, ...]
    storage_bytes: tuple[int, ...]
    inputs: tuple[View, ...]  # On the storages that hold data before the first node.
    outputs: tuple[View, ...]  # On the storages that are needed after the last node.
    directives: Directives = Directives()  # noqa: RUF009  It is frozen.
    uncached: frozenset[int] = frozenset()  # Storages that bypass L2.
    general: bool = False  # As for an Op.


class Builder:
    """Collects nodes. Each takes the current `tile`, `source`, `label` and `scope`."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.storage_bytes: list[int] = []
        self.tile: Tile | None = None
        self.source = self.label = ""
        self.scope: Scope | None = None

    def allocate(self, spec: Spec) -> View:
        self.storage_bytes.append(spec.host_bytes)
        storage = len(self.storage_bytes) - 1
        strides = spec.strides if isinstance(spec, Strided) else dense_strides(spec.shape)
        return View(spec.shape, spec.dtype, spec.format, storage, strides)

    def add(self, call: Call) -> tuple[View, ...]:
        op = call.op
        geometry = op.geometry(call)
        if op.expand is not None:
            result = op.expand(self, *call.arguments, **call.keywords)
            views = result if isinstance(result, tuple) else (result,)
        else:
            views = tuple(self.allocate(output) for output in geometry.outputs)
            self._append(call, views, geometry.space, geometry.reduced)
        pairs = zip(views, geometry.outputs, strict=True)
        return tuple(v if v.shape == out.shape else self.reshape(v, out.shape) for v, out in pairs)

    def __call__(self, name: str, *arguments: Argument, **keywords: Any) -> View:
        """Applies the op `name` and gives its first output."""
        return self.add(make_call(find_op(name), *arguments, **keywords))[0]

    def write(self, source: View, target: View) -> None:
        """Copies `source` into a window of the same shape on a storage that exists."""
        if source != target:
            self.place(find_op("clone"), [self.apart(source, target)], [target], source.shape)

    def place(
        self,
        op: Op,
        arguments: Sequence[Argument],
        outputs: Sequence[View],
        space: Shape,
        reduced: Shape = (),
        **keywords: Any,
    ) -> None:
        """Adds a node whose results go to views that the caller chose."""
        self._append(make_call(op, *arguments, **keywords), tuple(outputs), space, reduced)

    def _append(self, call: Call, outputs: tuple[View, ...], space: Shape, reduced: Shape) -> None:
        ambient = self.tile, self.source, self.label, self.scope
        self.nodes.append(Node(call, outputs, space, reduced, *ambient))

    def apart(self, source: View, target: View) -> View:
        """`source`, or a copy of it if writing `target` could change it under another tile."""
        return self("clone", source) if source.may_overlap(target) else source

    def cast(self, view: View, dtype: DType) -> View:
        return view if view.dtype is dtype else self("cast", view, out_dtype=dtype)

    def reshape(self, view: View, shape: Shape) -> View:
        reshaped = view.reshaped(shape) or self("clone", view).reshaped(shape)
        assert reshaped is not None, "a dense tensor takes any shape of its size"
        return reshaped


def graph_of(call: Call) -> Graph:
    builder = Builder()
    views = tuple(builder.allocate(a) if isinstance(a, Spec) else a for a in call.arguments)
    outputs = builder.add(Call(call.op, views, call.keywords))
    inputs = tuple(view for view in views if isinstance(view, View))
    nodes, storage_bytes = tuple(builder.nodes), tuple(builder.storage_bytes)
    return Graph(nodes, storage_bytes, inputs, outputs, general=call.op.general)
