"""What a torch program has called, free of any device, and the trace that this makes on one."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from heapq import nlargest
from typing import NamedTuple

from ascendsim.configs.errors import InputError
from ascendsim.configs.model import Device
from ascendsim.configs.units import size
from ascendsim.ops.ir.finding import Finding
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.sites import Choices
from ascendsim.ops.ir.subject import Need, Subject
from ascendsim.ops.ir.tensors import Spec, ceil_div, spec
from ascendsim.ops.ir.trace import Launch, Storages, Stored, Trace
from ascendsim.ops.stacks.problem import OpKernel
from ascendsim.simulator.measured.workload import Workload

_RULE = "model"


class LibraryCall(NamedTuple):
    name: str
    workload: Workload | str  # Or why there is none.
    reads: tuple[Stored | None, ...]  # In the order of the library's inputs, and of its outputs.
    writes: tuple[Stored | None, ...]
    layer: str = ""

    @property
    def moved_bytes(self) -> int:
        return sum(x.size_bytes for x in self.reads + self.writes if x)


@dataclass(eq=False)
class Recording(Subject):
    name: str
    call: str
    calls: list[LibraryCall] = field(default_factory=list)
    storages: Storages = field(default_factory=Storages)
    notes: list[str] = field(default_factory=list)
    options: Options = Options(cache="in-model")  # noqa: RUF009  It is frozen.
    fuses: bool = False
    # Products with one die, as A2 and A3, share their launches.
    _on_die: dict[str, tuple[tuple[Launch, ...], list[Finding]]] = field(default_factory=dict)

    def trace(self, device: Device, choices: Choices | None, need: Need) -> Trace:
        die = repr(device.model_dump(exclude={"name", "product", "provenance", "accuracy"}))
        launches, findings = tuple[Launch, ...](), self._lacking_dtypes(device)
        if not findings:
            launches, findings = self._on_die[die] = self._on_die.get(die) or self._launches(device)
        return Trace(
            self.name, self.call, self.options, launches, self.storages, None,
            (*findings, *self._too_large(device)), tuple(self.notes), self.fuses,
        )  # fmt: skip

    def _launches(self, device: Device) -> tuple[tuple[Launch, ...], list[Finding]]:
        """An op that is not modelled is timed as a copy, and draws a warning."""
        # What does not fit HBM draws a warning too, and is timed as if it did.
        memory = device.memory.model_copy(update={"hbm_bytes": sys.maxsize})
        roomy = device.model_copy(update={"memory": memory})
        options = Options(cache=self.options.cache, force=True)

        @cache
        def kernel_of(workload: Workload | str) -> OpKernel | str:
            if isinstance(workload, str):
                return workload
            try:
                return replace(workload, options=options).kernel(roomy)
            except InputError as error:
                return str(error)

        launches, reasons, missing_bytes = [], dict[str, str](), Counter[str]()
        for call in self.calls:
            kernel = kernel_of(call.workload)
            graph = None if isinstance(kernel, str) else kernel.graph
            if graph and isinstance(kernel, OpKernel) and isinstance(call.workload, Workload):
                reads = _bound(call.reads, call.workload.input_places)
                writes = _bound(call.writes, call.workload.outputs or range(len(graph.outputs)))
                launches.append(Launch(kernel, call.name, reads, writes, call.layer))
                continue
            reasons.setdefault(call.name, str(kernel).rstrip("."))
            missing_bytes[call.name] += call.moved_bytes
            copied = spec((ceil_div(call.moved_bytes, 4),), "fp16")
            if isinstance(copy := kernel_of(Workload("clone", (copied,), (), options)), str):
                raise InputError(f"{call.name} cannot run on {device.name}. {kernel}")
            launches.append(Launch(copy, call.name, call.reads, call.writes, call.layer, True))
        return tuple(launches), [
            _warning(
                "missing", f"{name} is timed as a copy of its {size(missing_bytes[name])}: {why}."
            )
            for name, why in reasons.items()
        ]

    def _lacking_dtypes(self, device: Device) -> list[Finding]:
        workloads = (x.workload for x in self.calls if not isinstance(x.workload, str))
        used = {x.dtype for w in workloads for x in w.operands if isinstance(x, Spec)}
        return [
            Finding(
                "dtype", "error", "docs", f"{device.product} has no {x}. Use int8 or bf16.", _RULE
            )
            for x in sorted(used)
            if x.is_low_precision and x.kind == "f" and x not in device.cube.macs_per_cycle
        ]

    def _too_large(self, device: Device) -> Iterator[Finding]:
        storages, room_bytes = self.storages, device.memory.hbm_bytes
        room = f"and one die has {size(room_bytes)}."
        held_bytes = sum(storages.size_bytes[n] for n in storages.weights | storages.inputs)
        if held_bytes > room_bytes:
            yield _warning("size", f"Its weights and operands take {size(held_bytes)}, {room}")
        for call in nlargest(1, self.calls, key=lambda call: call.moved_bytes):
            if call.moved_bytes > room_bytes:
                yield _warning("op-size", f"One {call.name} moves {size(call.moved_bytes)}, {room}")


def _warning(code: str, message: str) -> Finding:
    return Finding(code, "warning", "advice", message, _RULE)


def _bound(
    tensors: Sequence[Stored | None], places: Sequence[int | None]
) -> tuple[Stored | None, ...]:
    """The tensors at `places`, where -1 is the last, and then all the others."""
    taken = [None if n is None or n >= len(tensors) else n % len(tensors) for n in places]
    named = (None if place is None else tensors[place] for place in taken)
    return (*named, *(x for place, x in enumerate(tensors) if place not in taken))
