"""Whether a kernel with other constants still gives its result."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from ascendsim.configs.errors import SimError, need
from ascendsim.configs.model import Device
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.trace import Kernel
from ascendsim.ops.rules.rule import TRAP, WRONG_RESULT
from ascendsim.ops.stacks.stack import stack_of
from ascendsim.pypto.parameters import Passed, storages_of
from ascendsim.pypto.traps import untouched_shares
from ascendsim.simulator.values.memory import as_storage
from ascendsim.simulator.values.sameness import all_agree, random_bytes, results_in, windows_of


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


def _traps(kernel: Kernel) -> set[tuple[str, int | None]]:
    return {(x.code, x.line) for x in kernel.findings if x.rule in (TRAP, WRONG_RESULT)}


class Reference:
    def __init__(self, own: Kernel, operands: Mapping[str, Passed], device: Device) -> None:
        self._own, self._device = own, device
        self._operands = [operands[name] for name in storages_of(operands)]
        self._proven: dict[Hashable, bool] = {}

    def insist(self, other: Kernel, constants: Hashable, with_values: bool) -> None:
        """Raises InputError if it differs. Without values, only what it touches is compared."""
        own, changed = self._own.dataflow, other.dataflow
        is_alike = own and changed and _traps(other) <= _traps(self._own)
        need(is_alike, "the kernel then makes a mistake.")
        assert changed is not None
        for by_reads, what in enumerate(
            ("writes other parts of its outputs", "reads other parts of its inputs")
        ):
            shares = untouched_shares(changed, bool(by_reads)), self._untouched[by_reads]
            need(np.allclose(*shares, 0, 1e-9), f"the kernel then {what}.")
        if with_values and constants not in self._proven:
            self._proven[constants] = self._is_matched_by(other)
        need(self._proven.get(constants, True), "the kernel then gives another result.")

    @cached_property
    def _untouched(self) -> list[list[float]]:
        assert self._own.dataflow is not None
        return [untouched_shares(self._own.dataflow, by_reads) for by_reads in (False, True)]

    @cached_property
    def _data(self) -> list[list[Array]]:
        """Random floats, since the caller's might be all zero, and then the caller's too."""
        arrays = [as_storage(x.array) for x in self._operands if x.array is not None]
        drawn = [
            as_storage(x.array)
            if x.array is not None and (x.spec.dtype.kind != "f" or n in self._own.steering)
            else random_bytes(x.spec.dtype, x.spec.size_bytes, n)
            for n, x in enumerate(self._operands)
        ]
        return [drawn, arrays] if len(arrays) == len(drawn) else [drawn]

    def _results(self, kernel: Kernel, arguments: list[Array]) -> list[Array]:
        kernel = on_our_tiles(kernel)
        assert kernel.dataflow is not None
        assert self._own.dataflow is not None
        programs = stack_of(kernel.options).lower(kernel, self._device)
        return results_in(windows_of(self._own.dataflow), kernel.dataflow, programs, arguments)

    @cached_property
    def _expected(self) -> list[list[Array]]:
        return [self._results(self._own, arguments) for arguments in self._data]

    def _is_matched_by(self, other: Kernel) -> bool:
        assert self._own.dataflow is not None
        windows, specs = windows_of(self._own.dataflow), [x.spec for x in self._operands]
        try:
            return all(
                all_agree(windows, specs, self._expected[n], self._results(other, x), bool(n))
                for n, x in enumerate(self._data)
            )
        except SimError:
            return False
