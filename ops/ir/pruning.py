"""From outlines to blocks: ops that nothing needs go, and so do copies that can be spared.

A block is compiled once, so it stores whatever any of its instances must.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ascendsim.ops.ir.dataflow import Block, Places
from ascendsim.ops.ir.graph import Graph, Node
from ascendsim.ops.ir.op import find_op
from ascendsim.ops.ir.outlines import SUBMIT, Outline
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.tensors import View, dense_strides

_FOREVER = np.iinfo(np.int32).max


@dataclass(eq=False)
class Unpruned:
    outline: Outline
    order: Array
    places: Mapping[int, Places]
    needed: set[int] = field(default_factory=set)  # Storages that it writes for others.
    read: set[int] = field(default_factory=set)


def needed_nodes(nodes: Sequence[Node], needed: Collection[int]) -> list[Node]:
    wanted, live = set(needed), []
    for node in reversed(nodes):
        if any(view.storage in wanted for view in node.outputs):
            live.append(node)
            wanted.update(view.storage for view in node.inputs)
    return live[::-1]


def pruned(
    drafts: Sequence[Unpruned], given: Array, uncached: Array, arguments: int
) -> tuple[list[Block], Array]:
    """The blocks, and the instances that must begin a batch. Instances keep their order.

    `given` marks the storages that hold data from the start, and `uncached` those that bypass L2.
    """
    last_read = np.full(len(given), -1, np.int32)
    last_read[:arguments] = _FOREVER
    while sum([_need_more(draft, last_read) for draft in reversed(drafts)]):
        pass
    live = {draft: needed_nodes(draft.outline.nodes, draft.needed) for draft in drafts}
    first_write = np.where(given, -1, _FOREVER).astype(np.int32)
    for draft, nodes in live.items():
        for storage in _written(nodes) & draft.places.keys():
            np.minimum.at(first_write, draft.places[storage].storages, draft.order)

    kept = np.zeros(sum(len(draft.order) for draft in drafts), bool)
    for draft, nodes in live.items():
        kept[draft.order] = bool(nodes)
    renumbered = np.cumsum(kept, dtype=np.int32) - 1
    blocks, submits = [], np.zeros(0, np.int32)
    for draft, nodes in live.items():
        if draft.outline is SUBMIT:
            submits = renumbered[draft.order] + 1
        elif nodes:
            places, order = draft.places, draft.order
            held = {s for s in draft.read if (first_write[places[s].storages] < order).any()}
            nodes = _stored_directly(nodes, draft)
            views = {v.storage: v for node in nodes for v in (*node.inputs, *node.outputs)}
            inputs, outputs = (tuple(views[s] for s in sorted(x)) for x in (held, draft.needed))
            outline, bypassing = (
                draft.outline,
                (s for s in places if uncached[places[s].storages[0]]),
            )
            graph = Graph(
                tuple(nodes), outline.storage_bytes, inputs, outputs, outline.directives,
                frozenset(bypassing),
            )  # fmt: skip
            blocks.append(Block(graph, renumbered[order], places))
    return blocks, submits


def _written(nodes: Sequence[Node]) -> set[int]:
    return {view.storage for node in nodes for view in node.outputs}


def _need_more(draft: Unpruned, last_read: Array) -> bool:
    nodes, places = draft.outline.nodes, draft.places
    undecided = _written(nodes) & places.keys() - draft.needed
    more = {s for s in undecided if (last_read[places[s].storages] > draft.order).any()}
    if more:
        draft.needed |= more
        read = {view.storage for node in needed_nodes(nodes, draft.needed) for view in node.inputs}
        for storage in read & places.keys() - draft.read:
            np.maximum.at(last_read, places[storage].storages, draft.order)
            draft.read.add(storage)
    return bool(more)


def _stored_directly(nodes: list[Node], draft: Unpruned) -> list[Node]:
    """A result that is only made to be copied somewhere is made there."""
    users: dict[int, list[Node]] = {}
    for node in nodes:
        for view in (*node.inputs, *node.outputs):
            users.setdefault(view.storage, []).append(node)
    targets: dict[int, View] = {}
    spared, clone = set[int](), find_op("clone")
    for node in nodes:
        if node.call.op is not clone:
            continue
        (source,), (target,) = node.inputs, node.outputs
        maker, last = users[source.storage][0], users[source.storage][-1]
        if (
            source.storage not in draft.places
            and target.storage in draft.needed
            and last is node
            and len(users[target.storage]) == 1
            and _is_dense(source)
            and source.size_bytes == draft.outline.storage_bytes[source.storage]
            and source.format == target.format
            and (
                _is_dense(target)
                or (
                    (maker.call.op.unit == "cube" and users[source.storage] == [maker, node])
                    and maker.outputs == (source,)
                )
            )
            and {v.dtype for n in users[source.storage] for v in _on(n, source)} == {target.dtype}
        ):
            targets[source.storage] = target
            spared.add(id(node))

    def moved(view: View) -> View:
        if (target := targets.get(view.storage)) is None:
            return view
        if not _is_dense(target):
            return target
        return replace(view, storage=target.storage, offset=target.offset + view.offset)

    return [node.on(moved) for node in nodes if id(node) not in spared] if spared else nodes


def _on(node: Node, like: View) -> list[View]:
    return [view for view in (*node.inputs, *node.outputs) if view.storage == like.storage]


def _is_dense(view: View) -> bool:
    return view.strides == dense_strides(view.shape)
