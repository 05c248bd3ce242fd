"""Whether a kernel with other constants still gives its result."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import InputError, SimError, need
from ascendsim.configs.model import Device
from ascendsim.ops.ir.dataflow import Dataflow
from ascendsim.ops.ir.finding import Finding
from ascendsim.ops.ir.graph import Node
from ascendsim.ops.ir.trace import Kernel
from ascendsim.ops.rules.rule import TRAP, WRONG_RESULT
from ascendsim.ops.stacks.stack import stack_of
from ascendsim.pypto.parameters import Passed, storages_of
from ascendsim.pypto.traps import untouched_shares
from ascendsim.simulator.values.excerpts import Excerpt, windows_of
from ascendsim.simulator.values.fillings import Filling
from ascendsim.simulator.values.memory import as_storage
from ascendsim.simulator.values.sameness import (
    ANOTHER_RESULT,
    FEWER_STEPS,
    Arithmetic,
    Witness,
    agrees_on_random_data,
    drawn,
    last_place,
)

_MOVING_FAMILIES = "layout", "index", "creation"


def on_our_tiles(kernel: Kernel) -> Kernel:
    """For its values alone, which do not depend on its tiles."""
    assert kernel.dataflow is not None
    blocks = (
        replace(
            x, graph=replace(x.graph, nodes=tuple(replace(y, tile=None) for y in x.graph.nodes))
        )
        for x in kernel.dataflow.blocks
    )
    return replace(kernel, dataflow=replace(kernel.dataflow, blocks=tuple(blocks)))


def _traps(kernel: Kernel) -> dict[tuple[str, int | None], Finding]:
    return {(x.code, x.line): x for x in kernel.findings if x.rule in (TRAP, WRONG_RESULT)}


def _computes(node: Node) -> bool:
    return node.call.op.family not in _MOVING_FAMILIES and node.call.op.name != "clone"


def _rounded_to(dtype: DType, flow: Dataflow) -> set[int]:
    """The arguments that are computed from something that an op has rounded to this type."""
    is_rounded, count = np.zeros(len(flow.storage_bytes), bool), -1
    while count != (count := int(is_rounded.sum())):
        for block in flow.blocks:
            own = {n for n, x in block.lasting.items() if is_rounded[x.storages].any()}
            for node in block.graph.nodes:
                rounds = _computes(node) and any(x.dtype is dtype for x in node.outputs)
                if rounds or any(x.storage in own for x in node.inputs):
                    own.update(x.storage for x in node.outputs)
            for storage in own & block.lasting.keys():
                is_rounded[block.lasting[storage].storages] = True
    return set(np.flatnonzero(is_rounded[: flow.arguments]).tolist())


def _arithmetic(flow: Dataflow) -> Arithmetic:
    nodes = [(x, len(block.order)) for block in flow.blocks for x in block.graph.nodes]
    own = [(x, n) for x, n in nodes if _computes(x) and x.outputs[0].dtype.kind == "f"]
    return Arithmetic({x.space for x, _ in own}, sum(n for _, n in own))


class Reference:
    def __init__(self, own: Kernel, operands: Mapping[str, Passed], device: Device) -> None:
        assert own.dataflow is not None
        self._own, self._flow, self._device = own, own.dataflow, device
        self._operands = [operands[name] for name in storages_of(operands)]
        self._proven: dict[Hashable, bool] = {}
        self.whole: set[Hashable] = set()  # The changes that are known to leave no step out.

    def insist_on_its_reach(self, other: Kernel) -> None:
        """Raises InputError if it goes wrong, or touches other parts of its tensors."""
        mistakes = [x for key, x in _traps(other).items() if key not in _traps(self._own)]
        mistakes += (x for x in other.findings if x.level == "error" and other.dataflow is None)
        if mistakes or other.dataflow is None:
            raise InputError(mistakes[0].message if mistakes else ANOTHER_RESULT)
        for by_reads, what in enumerate(
            ("writes other parts of its outputs", "reads other parts of its inputs")
        ):
            shares = untouched_shares(other.dataflow, bool(by_reads)), self._untouched[by_reads]
            need(np.allclose(*shares, 0, 1e-9), f"the kernel then {what}.")

    def insist_on_its_steps(self, other: Kernel, change: Hashable) -> None:
        flow = other.dataflow
        need(not (flow and _arithmetic(flow).is_a_part_of(_arithmetic(self._flow))), FEWER_STEPS)
        self.whole.add(change)

    def insist_on_its_values(self, other: Kernel, constants: Hashable, is_proven: bool) -> None:
        """Unless it is to be proven, only what is known of these constants already counts."""
        if is_proven and constants not in self._proven:
            self._proven[constants] = self._is_matched_by(other)
        need(self._proven.get(constants, True), ANOTHER_RESULT)

    @cached_property
    def _untouched(self) -> list[list[float]]:
        return [untouched_shares(self._flow, by_reads) for by_reads in (False, True)]

    def _excerpt(self, kernel: Kernel) -> Excerpt:
        kernel = on_our_tiles(kernel)
        assert kernel.dataflow is not None
        programs = stack_of(kernel.options).lower(kernel, self._device)
        return Excerpt(windows_of(self._flow), kernel.dataflow, programs)

    def _given(self) -> Iterator[Filling]:
        for n, x in enumerate(self._operands):
            own = None if x.array is None else as_storage(x.array)
            size_bytes = x.spec.host_bytes if own is None else len(own)
            yield Filling(x.spec.dtype, size_bytes, n, own, n in self._own.steering)

    @cached_property
    def _witnesses(self) -> list[Witness[Excerpt]]:
        """On random data, and then on the caller's if there is any."""
        given, steps = tuple(self._given()), max(len(x.order) for x in self._flow.blocks)
        rounded = {x: _rounded_to(x, self._flow) for x in (DType.FP16, DType.BF16)}
        places = {
            n: last_place(x.dtype, (dtype for dtype in rounded if n in rounded[dtype]), steps)
            for n, x in enumerate(given)
        }
        random = Witness(self._excerpt(self._own), Excerpt.run, drawn(given), places)
        return [random, *[replace(random, data=given)] * all(x.own is not None for x in given)]

    def _is_matched_by(self, other: Kernel) -> bool:
        try:
            (random, *own), excerpt = self._witnesses, self._excerpt(other)
        except SimError:
            return False
        return agrees_on_random_data(random, excerpt) and all(x.is_matched_by(excerpt) for x in own)
