"""What a torch program has called, free of any device, and the trace that this makes on one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from heapq import nlargest
from typing import NamedTuple

from ascendsim.configs.errors import InputError
from ascendsim.configs.model import Device
from ascendsim.configs.system import System
from ascendsim.configs.units import size
from ascendsim.ops.ir.finding import Finding
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.sites import Choices
from ascendsim.ops.ir.subject import Need, Subject
from ascendsim.ops.ir.tensors import ceil_div, spec
from ascendsim.ops.ir.trace import Issue, Kernel, Launch, Storages, Stored, Trace
from ascendsim.ops.stacks.library.ai_cpu import CpuWork, cpu_kernel
from ascendsim.simulator.measured.library_kernels import Die, library_kernel
from ascendsim.simulator.measured.workload import Workload
from ascendsim.torch.copies import Step, Work
from ascendsim.torch.routing import route_of
from ascendsim.torch.signatures import COLLECTIVE, Signature

_RULE = "model"


class LibraryCall(NamedTuple):
    name: str
    signature: Signature
    reads: tuple[Stored | None, ...]  # In the order of the library's inputs, and of its outputs.
    writes: tuple[Stored | None, ...]
    layer: str = ""
    issue: Issue = Issue.CALL
    overlaps: bool = False
    awaits: tuple[int, ...] = ()  # The storages of collectives for which the program waited before.
    follows_read: bool = False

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
    # Products with one die, as A2 and A3, share their launches, unless those use the links.
    _on_die: dict[tuple[Die, System | None], _Routed] = field(default_factory=dict)

    def trace(self, device: Device, choices: Choices | None, need: Need) -> Trace:
        routed = _Routed((), self.storages, self._lacking_dtypes(device), ())
        if not routed.findings:
            communicates = any(call.signature.type == COLLECTIVE for call in self.calls)
            key = (die := Die.of(device)), device.system if communicates else None
            if key not in self._on_die:
                self._on_die[key] = _Router(self, die).routed()
            routed = self._on_die[key]
        notes = (
            f"On {device.product}, {name} runs on the AI CPU, since no kernel of it for the AI "
            f"cores takes {reason}. Its time there is a rough estimate."
            for name, reason in routed.on_cpu
        )
        return Trace(
            self.name, self.call, self.options, routed.launches, routed.storages, None,
            (*routed.findings, *self._too_large(device)), (*self.notes, *notes), self.fuses,
        )  # fmt: skip

    def _lacking_dtypes(self, device: Device) -> list[Finding]:
        signatures = {call.signature for call in self.calls}
        used = {x.spec.dtype for signature in signatures for x in signature.operands}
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


class _Routed(NamedTuple):
    launches: tuple[Launch, ...]
    storages: Storages  # With the library's temporaries.
    findings: Sequence[Finding]
    on_cpu: Sequence[tuple[str, str]]  # Each op that runs on the AI CPU, and why.


class _Router:
    """Turns a recording's calls into the launches of one die."""

    def __init__(self, recording: Recording, die: Die) -> None:
        self._recording, self._die = recording, die
        self._storages = replace(recording.storages, size_bytes=[*recording.storages.size_bytes])
        self._route_of = cache(partial(route_of, device=die.roomy))
        self._kernel_of = cache(self._kernel)
        self._launches: list[Launch] = []
        self._missing: dict[str, str] = {}  # Why, by name.
        self._missing_bytes = Counter[str]()
        self._on_cpu: dict[tuple[str, str], None] = {}
        self._prepared: dict[Hashable, Stored | None] = {}

    def routed(self) -> _Routed:
        for call in self._recording.calls:
            self._add(call)
        findings = [
            _warning(
                "missing", f"{name} is timed as a copy of its {size(n)}: {self._missing[name]}."
            )
            for name, n in self._missing_bytes.items()
        ]
        return _Routed(tuple(self._launches), self._storages, findings, tuple(self._on_cpu))

    def _add(self, call: LibraryCall) -> None:
        route, issue = self._route_of(call.signature), call.issue
        slots = [*call.reads, *call.writes, *[None] * len(route.temporary_bytes)]
        if issue in (Issue.CALL, Issue.BACKWARD):
            self._prepared.clear()
        # The rows of one call, such as a conv's two gradients, share the copies of their inputs.
        earlier = self._prepared.copy()
        for step in route.steps:
            reads = tuple(None if n is None else slots[n] for n in step.reads)
            is_copy = step.name and step.writes[0] >= route.first_temporary
            if is_copy and (step.work, reads) in earlier:
                slots[step.writes[0]] = earlier[step.work, reads]
                continue
            for n in step.writes:
                if slots[n] is None:
                    size_bytes = route.temporary_bytes[n - route.first_temporary]
                    slots[n] = Stored(self._storages.allocate(size_bytes), 0, size_bytes)
            writes = tuple(slots[n] for n in step.writes)
            if is_copy:
                self._prepared[step.work, reads] = writes[0]
            self._launch(call._replace(reads=reads, writes=writes, issue=issue), step)
            call = call._replace(awaits=(), follows_read=False)
            issue = Issue.FURTHER

    def _launch(self, call: LibraryCall, step: Step) -> None:
        name, work, reads, writes = step.name or call.name, step.work, call.reads, call.writes
        kernel = self._kernel_of(work)
        is_missing = isinstance(kernel, str)
        if isinstance(kernel, str):
            kernel = self._copy_for(name, call, kernel.rstrip("."), is_own=not step.name)
        elif isinstance(work, CpuWork):
            self._on_cpu[name, work.reason] = None
            reads = None, *reads  # It takes its operands as one run of bytes.
        elif isinstance(work, Workload) and kernel.graph:
            reads = _bound(reads, work.input_places)
            writes = _bound(writes, work.outputs or range(len(kernel.graph.outputs)))
        # A launch waits for all that it reads.
        reads += tuple(Stored(storage, 0, 0) for storage in call.awaits)
        launch = Launch(kernel, name, reads, writes, call.layer, is_missing, call.issue)
        overlaps = call.overlaps and not step.name
        self._launches.append(launch._replace(overlaps=overlaps, follows_read=call.follows_read))

    def _kernel(self, work: Work) -> Kernel | str:
        cache_state = self._recording.options.cache
        if isinstance(work, CpuWork):
            return cpu_kernel(work, self._die.roomy, Options(cache=cache_state, force=True))
        try:
            return work if isinstance(work, str) else library_kernel(work, self._die, cache_state)
        except InputError as error:
            return str(error)

    def _copy_for(self, name: str, call: LibraryCall, reason: str, is_own: bool) -> Kernel:
        """An op that is not modelled is timed as a copy of its bytes, unless it multiplies."""
        read, written = (
            ceil_div(sum(x.size_bytes for x in side if x), 2) for side in (call.reads, call.writes)
        )
        source = spec((read,), "fp16") if read else None
        copy = self._kernel_of(
            Workload("passing_through", (source,), (("size", written),), Options())
        )
        if isinstance(copy, str) or (is_own and call.signature.is_product):
            raise InputError(f"{name} cannot be timed on {self._die.roomy.name}: {reason}.")
        self._missing.setdefault(name, reason)
        self._missing_bytes[name] += call.moved_bytes
        return copy


def _warning(code: str, message: str) -> Finding:
    return Finding(code, "warning", "advice", message, _RULE)


def _bound(
    tensors: Sequence[Stored | None], places: Sequence[int | None]
) -> tuple[Stored | None, ...]:
    """The tensors at `places`, where -1 is the last, and then all the others."""
    taken = [None if n is None or n >= len(tensors) else n % len(tensors) for n in places]
    named = (None if place is None else tensors[place] for place in taken)
    return (*named, *(x for place, x in enumerate(tensors) if place not in taken))
