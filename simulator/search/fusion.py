"""Joins the launches of a model where that is faster, as a graph compiler would."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, cast

from ascendsim.configs.errors import InputError
from ascendsim.configs.model import Device
from ascendsim.ops.ir.dataflow import Dataflow
from ascendsim.ops.ir.graph import Builder, Graph
from ascendsim.ops.ir.op import Call
from ascendsim.ops.ir.options import CubeTile
from ascendsim.ops.ir.tensors import View
from ascendsim.ops.ir.trace import Kernel, Launch, Storages, Stored, Trace
from ascendsim.ops.ir.valid import with_views
from ascendsim.ops.stacks.problem import OpKernel
from ascendsim.simulator.schedule.launches import cycles_alone

_FUSED_FAMILIES = ("elementwise", "reduction", "normalisation")
_MOST_FUSED = 24

_Source = tuple[int, int]  # A member of a group, and which of its results.


def fused(trace: Trace, device: Device) -> Trace:
    """Vector ops join the launch whose results they read."""
    fuser, launches, first = _Fuser(trace, device), list[Launch](), 0
    eager = trace.launches
    while first < len(eager):
        stop = first + 1
        while stop < len(eager) and _joins(eager[first:stop], eager[stop]):
            stop += 1
        joined = fuser.joined(first, stop) if stop > first + 1 else None
        if joined is None and isinstance(eager[first].kernel.tile, CubeTile):
            stop = first + 1  # The rest may still fuse among themselves.
        launches += [joined] if joined else eager[first:stop]
        first = stop
    return replace(trace, launches=tuple(launches))


def _call(launch: Launch) -> Call | None:
    is_an_op = isinstance(kernel := launch.kernel, OpKernel) and not launch.is_missing
    return cast(OpKernel, kernel).problem.call if is_an_op else None


def _joins(group: Sequence[Launch], launch: Launch) -> bool:
    call = _call(launch)
    if not (call and call.op.family in _FUSED_FAMILIES and _call(group[0])):
        return False
    if (launch.part, launch.times) != (group[0].part, group[0].times):
        return False
    made = {x.storage: x for before in group for x in _results(before) if x}
    met = [x for x in launch.reads + launch.writes if x and x.storage in made]
    whole = all(x.is_dense and made[x.storage] == x for x in met)
    return whole and len(group) < _MOST_FUSED and any(x in met for x in _operands(launch))


def _operands(launch: Launch) -> tuple[Stored | None, ...]:
    return launch.reads[: len(cast(Graph, launch.kernel.graph).inputs)]


def _results(launch: Launch) -> tuple[Stored | None, ...]:
    return launch.writes[: len(cast(Graph, launch.kernel.graph).outputs)]


class _Fuser:
    def __init__(self, trace: Trace, device: Device) -> None:
        self._launches, self._device, self._asked = trace.launches, device, trace.options
        self._lasting = (trace.storages or Storages()).lasting
        self._last_read = {
            x.storage: n for n, launch in enumerate(trace.launches) for x in launch.reads if x
        }
        self._cycles = cache(partial(cycles_alone, device=device))
        self._kernel = cache(self._fused_kernel)

    def joined(self, first: int, stop: int) -> Launch | None:
        group, reads, sources = self._launches[first:stop], list[Stored | None](), []
        made: dict[Stored, _Source] = {}
        for member, launch in enumerate(group):
            sources.append(tuple(x and made.get(x) for x in _operands(launch)))
            reads += (x for x in _operands(launch) if x not in made)
            made |= {x: (member, n) for n, x in enumerate(_results(launch)) if x}
        kept = {
            x: source
            for x, source in made.items()
            if x.storage in self._lasting
            or not first + source[0] < self._last_read.get(x.storage, -1) < stop
        }
        kernels = tuple(cast(OpKernel, launch.kernel) for launch in group)
        kernel = self._kernel(kernels, tuple(sources), tuple(kept.values()))
        names = list(dict.fromkeys(launch.name for launch in group))
        name = "+".join(names[:3]) + "+..." * (len(names) > 3)
        fields: dict[str, Any] = {"name": name, "reads": tuple(reads), "writes": tuple(kept)}
        return group[0]._replace(kernel=kernel, **fields) if kernel else None

    def _fused_kernel(
        self,
        members: Sequence[OpKernel],
        sources: Sequence[Sequence[_Source | None]],
        kept: Sequence[_Source],
    ) -> Kernel | None:
        builder, inputs, results = Builder(), list[View](), list[tuple[View, ...]]()
        for member, own in zip(members, sources, strict=True):
            views = []
            for tensor, source in zip(member.problem.call.tensors, own, strict=True):
                if source is None:
                    inputs.append(builder.allocate(tensor))
                    views.append(inputs[-1])
                elif (made := results[source[0]][source[1]]).dtype is not tensor.dtype or (
                    made.elements != tensor.elements
                ):
                    return None
                else:
                    views.append(builder.reshape(made, tensor.shape))
            results.append(builder.add(with_views(member.problem.call, views)))
        outputs = tuple(results[member][n] for member, n in kept)
        graph = Graph(tuple(builder.nodes), tuple(builder.storage_bytes), tuple(inputs), outputs)
        lead, asked = members[0], self._asked  # The library's own core counts end with fusion.
        kernel = Kernel(
            name=lead.name, call=lead.call, dataflow=Dataflow.of(graph), merges_axes=True,
            options=replace(lead.options, cores=asked.cores, buffers=asked.buffers, inplace=False),
            tile=lead.tile if isinstance(lead.tile, CubeTile) else None,
        )  # fmt: skip
        try:
            return kernel if self._cycles(kernel) < sum(map(self._cycles, members)) else None
        except InputError:  # UB cannot hold them all.
            return None
