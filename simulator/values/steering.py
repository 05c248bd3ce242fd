"""The values that steer a kernel, worked out while it is being traced.

Only the ops that lead to them are run, and on copies, so the caller's memory stays as it is.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection
from itertools import groupby

import numpy as np

from ascendsim.configs.errors import InputError
from ascendsim.configs.model import Device
from ascendsim.ops.ir.graph import Graph
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.outlines import Instance, Outline
from ascendsim.ops.ir.program import Array, Program
from ascendsim.ops.ir.recorder import Recorder
from ascendsim.ops.ir.tensors import Indexed
from ascendsim.ops.stacks.stack import stack_of
from ascendsim.simulator.values.batched import run_batched
from ascendsim.simulator.values.memory import GlobalMemory, allocated

_UNSET = 0x81  # Fills an operand that has no values, until the kernel writes some.

_Step = tuple[int, int]  # An instance, and one of its nodes.


class NeedsValuesError(InputError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"this element steers the kernel, and it depends on the values of {name}, which was "
            f"given by its shape alone. Pass {name} as an array (on the command line, a .npy file)."
        )
        self._name = name

    def __reduce__(self) -> tuple[object, ...]:
        return NeedsValuesError, (self._name,), vars(self)


class Steering:
    def __init__(
        self,
        recorder: Recorder,
        device: Device,
        options: Options,
        before_reading: Callable[[int], object],
    ) -> None:
        """`before_reading` is called once with the storage of each argument that is read."""
        self._recorder, self._device, self._options = recorder, device, options
        self._before_reading = before_reading
        self.read: set[int] = set()
        self._given: dict[int, Array] = {}
        self._copies: dict[int, Array] = {}
        self._specs: dict[int, str] = {}
        self._unknown: dict[int, str] = {}  # By storage, the operand on which it depends.
        self._writers: dict[int, list[_Step]] = defaultdict(list)  # Those that have not been run.
        self._readers: dict[int, list[_Step]] = defaultdict(list)
        self._done: set[_Step] = set()
        self._indexed = 0
        self._programs: dict[tuple[Outline, tuple[int, ...]], Program] = {}

    def argument(self, storage: int, name: str, data: Array | None) -> None:
        if data is None:
            self._specs[storage] = self._unknown[storage] = name
        else:
            self._given[storage] = data

    def unwritten(self, storage: int) -> Array:
        """The bytes of a storage that no op has written."""
        if storage in self._specs:
            raise NeedsValuesError(self._specs[storage])
        return self._storage(storage)

    def computed(self, storage: int, folded: Collection[int]) -> Array | None:
        """Its bytes after the ops so far. None if they depend on one of the `folded` instances."""
        self._index(folded)
        if (name := self._unknown.get(storage)) == "":
            return None
        if name is not None and storage not in self._specs:
            raise NeedsValuesError(name)
        steps = sorted(self._leading_to(storage))
        for instance, own in groupby(steps, key=lambda step: step[0]):
            self._run(self._recorder.instances[instance], tuple(node for _, node in own))
        return self._storage(storage)

    def check_set(self, storage: int, element: Array) -> None:
        if storage in self._specs and set(element.tobytes()) == {_UNSET}:
            raise NeedsValuesError(self._specs[storage])

    def _touched(self, step: _Step) -> tuple[list[int], list[int]]:
        outline, storages, _ = self._recorder.instances[step[0]]
        node = outline.nodes[step[1]]
        return [storages[x.storage] for x in node.inputs], [
            storages[x.storage] for x in node.outputs
        ]

    def _index(self, folded: Collection[int]) -> None:
        instances, sizes = self._recorder.instances, self._recorder.builder.storage_bytes
        for number in range(self._indexed, len(instances)):
            for at, node in enumerate(instances[number].outline.nodes):
                reads, writes = self._touched((number, at))
                causes = [self._unknown[storage] for storage in reads if storage in self._unknown]
                if causes or number in folded:
                    for storage in writes:
                        self._unknown[storage] = max(causes, default="")
                        self._specs.pop(storage, None)
                    continue
                for storage in reads:
                    self._readers[storage].append((number, at))
                for storage, view in zip(writes, node.outputs, strict=True):
                    self._writers[storage].append((number, at))
                    if view.size_bytes == sizes[storage] and not isinstance(view, Indexed):
                        self._unknown.pop(storage, None)
        self._indexed = len(instances)

    def _leading_to(self, storage: int) -> set[_Step]:
        """With those that must read what these overwrite."""
        found, work = set[_Step](), self._writers.pop(storage, [])
        while work:
            if (step := work.pop()) in self._done:
                continue
            self._done.add(step)
            found.add(step)
            reads, writes = self._touched(step)
            for touched in (*reads, *writes):
                work += self._writers.pop(touched, ())
            for written in writes:
                readers = self._readers[written]
                work += readers[: (earlier := bisect_left(readers, step))]
                del readers[:earlier]
        return found

    def _run(self, instance: Instance, chosen: tuple[int, ...]) -> None:
        outline, storages, offsets = instance
        if (outline, chosen) not in self._programs:
            nodes = tuple(outline.nodes[at] for at in chosen)
            views = {x.storage: x for node in nodes for x in (*node.inputs, *node.outputs)}
            graph = Graph(nodes, outline.storage_bytes, tuple(views.values()), ())
            plan = stack_of(self._options).plan_type(graph, self._device, self._options, False)
            self._programs[outline, chosen] = plan.lower()
        program = self._programs[outline, chosen]
        for storage in (storages[n] for n in program.written if n < len(storages)):
            if storage in self._given:
                self._copies[storage] = self._storage(storage).copy()
                del self._given[storage]
        given = {
            x.storage: self._storage(storages[x.storage])[offsets[x.storage] :]
            for x in program.inputs
        }
        with np.errstate(all="ignore"):
            run_batched(GlobalMemory(program, given, fill=0))

    def _storage(self, number: int) -> Array:
        if number in self._given:
            if number not in self.read:
                self._before_reading(number)
                self.read.add(number)
            return self._given[number]
        if number not in self._copies:
            size_bytes = self._recorder.builder.storage_bytes[number]
            self._copies[number] = allocated(size_bytes, _UNSET * (number in self._specs))
            if number in self._recorder.constants:
                self._copies[number][:] = self._recorder.constants[number]
        return self._copies[number]
