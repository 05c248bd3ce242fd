"""A row without its tensors: all that decides which kernels it launches on a device."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ascendsim.configs.errors import InputError
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.tensors import MAX_RANK, Spec, View
from ascendsim.simulator.measured.library.table import workload_of
from ascendsim.simulator.measured.workload import Input, Workload

FP64 = "float64"
COLLECTIVE = "Collective"  # Its attributes are its `op`, and the keywords of that.
# Their arithmetic outweighs their bytes, so no copy can stand for them.
_PRODUCTS = ("MatMul", "GroupedMatmul", "QuantBatchMatmul", "Conv", "Attention", "TriangularSolve")


class Operand(NamedTuple):
    spec: Spec  # As the kernel takes it.
    window: View | None = None  # How its elements lie, unless they are contiguous.
    foreign_dtype: str = ""  # One that the cores lack. `spec` then has integers of its size.


@dataclass(frozen=True, eq=False)
class Signature:
    """Equal rows share one, so that it is routed once."""

    type: str
    inputs: tuple[Operand | None, ...]
    outputs: tuple[Operand, ...]
    attributes: Mapping[str, Any]

    @property
    def operands(self) -> list[Operand]:
        return [x for x in self.inputs + self.outputs if x]

    @property
    def foreign_dtype(self) -> str:
        return max(x.foreign_dtype for x in self.operands)

    @property
    def is_product(self) -> bool:
        return self.type.startswith(_PRODUCTS)

    @cached_property
    def workload(self) -> Workload | str:
        """Of its own kernel, on dense operands. Or why there is none."""
        if self.type == COLLECTIVE:
            x, keywords = self.operands[0].spec, dict(self.attributes)
            op = keywords.pop("op")
            return Workload(op, (Input(x.shape, x.dtype),), tuple(keywords.items()), Options())
        if self.foreign_dtype:
            return f"the AI cores have no {self.foreign_dtype}. Use fp32 or bf16"
        if any(len(x.spec.shape) > MAX_RANK for x in self.operands):
            return f"the library takes at most {MAX_RANK} axes. Merge some"
        inputs = [x.spec if x else None for x in self.inputs]
        try:
            return workload_of(self.type, inputs, [x.spec for x in self.outputs], self.attributes)
        except InputError as error:
            return str(error)
