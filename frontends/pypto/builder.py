"""PyPTO's builder API: a kernel is the body of `with pypto.function(...)`, and is run later."""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from types import CodeType, FrameType
from typing import Any, NamedTuple, cast

import numpy as np

from ascendsim.api.operands import npu_format, tensor_of
from ascendsim.api.profiles import current_profile, rules_in_force
from ascendsim.configs.dtypes import DType, parse_dtype
from ascendsim.configs.errors import InputError
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.sites import user_line
from ascendsim.ops.ir.tensors import spec
from ascendsim.ops.ir.trace import Kernel
from ascendsim.ops.stacks.pypto.compiler.refusals import NotModelledError
from ascendsim.ops.stacks.pypto.compiler.survey import Survey
from ascendsim.ops.stacks.pypto.compiler.syntax import module_of
from ascendsim.pypto import settings
from ascendsim.pypto.enums import DataType, StatusType, TileOpFormat, own_dtype, pypto_dtype
from ascendsim.pypto.launches import insist, launch_body, launch_kernel, note_refusal
from ascendsim.pypto.parameters import Passed
from ascendsim.pypto.scalars import is_run_time, run_time
from ascendsim.pypto.tensors import Tensor
from ascendsim.pypto.tracer import Tracer, running
from ascendsim.pypto.tracing import Body, finished, survey_body, tensors_of, tracing
from ascendsim.simulator.values.memory import as_storage
from ascendsim.simulator.values.packing import doubled, packed_bytes, unpacked


class _Built(NamedTuple):
    tensors: dict[str, Tensor]
    launch: Callable[[dict[str, Passed]], None]


_latest: ContextVar[_Built | None] = ContextVar("built", default=None)


def from_torch(
    tensor: Any,
    name: str = "",
    dynamic_axis: Sequence[int] | None = None,
    tensor_format: TileOpFormat | None = None,
    dtype: DataType | None = None,
) -> Tensor:
    """A description that keeps the data. As in PyPTO, a jit kernel takes the tensor itself."""
    dtype, shape = dtype or pypto_dtype(parse_dtype(tensor.dtype)), list(tensor.shape) or [1]
    if dtype.name.startswith("DT_FP4") and tensor.dtype != DType.FP4_E2M1.numpy:
        shape[-1] *= 2
    for axis in dynamic_axis or ():
        if not -len(shape) <= axis < len(shape):
            raise InputError(f"dynamic_axis {axis} is no axis of {shape}.")
        shape[axis] = -1
    layout = tensor_format or TileOpFormat[f"TILEOP_{npu_format(tensor) or 'ND'}"]
    made = Tensor(shape, dtype, name, layout)
    made._data = tensor
    return made


def _operand(name: str, declared: Tensor, array: Array | None) -> Passed:
    """Data is taken as raw bytes, and gives only the sizes that are dynamic."""
    dtype, wanted = own_dtype(declared.dtype), declared.shape
    free = [n is StatusType.DYN or n == -1 for n in wanted]
    if array is not None and (packed := packed_bytes(array)) is not None:
        array = packed
    in_pairs = array is not None and dtype.bits < 8 and array.dtype != dtype.numpy
    sizes = array.shape if array is not None and array.ndim == len(wanted) else (1,) * len(wanted)
    sizes = doubled(sizes) if in_pairs else sizes
    extents = [int(m if is_free else n) for n, m, is_free in zip(wanted, sizes, free, strict=True)]
    own = spec(extents, dtype, declared.format.name)
    size_bytes, data = own.size_bytes if in_pairs else own.host_bytes, None
    if array is not None:
        if array.nbytes < size_bytes or not array.flags.c_contiguous:
            raise InputError(f"{name} is declared as {own}. Pass {size_bytes:,} contiguous bytes.")
        raw = as_storage(array)[:size_bytes]
        data = unpacked(raw, dtype, own.shape) if in_pairs else raw.view(dtype.numpy)
    shape = [run_time(n, name, a) if free[a] else n for a, n in enumerate(extents)]
    return Passed(own, shape, data)


def _become(own: Mapping[str, Tensor], bound: Mapping[str, Tensor]) -> None:
    for name, tensor in own.items():
        vars(tensor).update(vars(bound[name]))


def _block_at(frame: FrameType) -> CodeType | None:
    """The body of the with statement that `frame` is entering."""
    for node in ast.walk(module_of(frame.f_code)):
        if isinstance(node, ast.With) and node.lineno <= frame.f_lineno < node.body[0].lineno:
            targets = [item.optional_vars for item in node.items if item.optional_vars]
            once = [ast.parse(f"{ast.unparse(x)} = (None,)").body[0] for x in targets]
            return compile(ast.Module([*once, *node.body], []), frame.f_code.co_filename, "exec")
    return None


class Function:
    """The block is traced as it runs. One that needs its data is run again once that has come."""

    def __init__(self, name: str, *tensors: Any) -> None:
        self._name, self._stack = name, ExitStack()
        given = [x for x in tensors if isinstance(x, Tensor)]
        names = [x.name for x in given]
        self._tensors = {
            x.name if x.name and names.count(x.name) == 1 else f"argument {number + 1}": x
            for number, x in enumerate(given)
        }

    def __enter__(self) -> tuple[None]:
        """Old kernels iterate over what this gives, once."""
        if running.get() is not None:
            raise InputError("pypto.function cannot be nested. Use pypto.loop inside it.")
        frame, self._rules = sys._getframe(1), rules_in_force()
        self._block, self._settings = _block_at(frame), settings.current.get()
        self._names = frame.f_globals | frame.f_locals
        operands = {name: _operand(name, x, None) for name, x in self._tensors.items()}
        self._body = Body(self._name, user_line(), operands, self._run_again)
        dynamic = any(is_run_time(n) for x in operands.values() for n in x.shape)
        device, options = self._rules.device, self._rules.options
        self._tracer = Tracer(
            device, options, partial(insist, self._rules), survey=Survey() if dynamic else None
        )
        self._views = self._stack.enter_context(tracing(self._tracer, self._body))
        _become(self._tensors, tensors_of(self._body, self._views))
        return (None,)

    def __exit__(self, kind: Any, error: BaseException | None, frames: Any) -> bool:
        tracer, gate, rules = self._tracer, current_profile().gate, self._rules
        if gate and self._block:
            surveyed = survey_body(self._body, rules.device, rules.options)
            note_refusal(self._body, surveyed, rules)
        put_off = (
            tracer.survey
            or tracer.steered_by
            or (error and gate and gate.only_checks and self._block)
        )
        if put_off and not isinstance(error, KeyboardInterrupt):
            self._stack.close()
            _latest.set(_Built(self._tensors, self._launch_anew))
            return True
        with self._stack:
            if error is not None:
                raise error
            traced = self._body.traced(
                rules.options, finished(tracer, self._body, self._views), tracer
            )
        _latest.set(_Built(self._tensors, partial(self._launch, traced)))
        return False

    def _launch(self, traced: Kernel, operands: dict[str, Passed]) -> None:
        if (gate := current_profile().gate) and gate.launches is not None:
            self._launch_anew(operands)
            return
        rules = rules_in_force()
        launch_kernel(replace(traced, options=rules.options), operands, rules, set())

    def _launch_anew(self, operands: dict[str, Passed]) -> None:
        launch_body(replace(self._body, operands=operands), set())

    def _run_again(self, bound: dict[str, Tensor]) -> None:
        if self._block is None:
            raise NotModelledError("this function depends on its data, so it needs a source file.")
        _become(self._tensors, bound)
        settings.current.set(self._settings)
        exec(self._block, dict(self._names))


def run_latest(*tensors: Tensor) -> None:
    """Runs the function that was built last, on tensors that from_torch has made."""
    if (built := _latest.get()) is None:
        raise InputError("there is nothing to run. Build a kernel with pypto.function first.")
    arrays = [tensor_of(getattr(x, "_data", None)) for x in tensors]
    if len(arrays) != len(built.tensors) or not all(isinstance(x, np.ndarray) for x in arrays):
        raise InputError(f"the function takes {len(built.tensors)} tensors, each from from_torch.")
    pairs = zip(built.tensors.items(), cast(list[Array], arrays), strict=True)
    built.launch({name: _operand(name, declared, array) for (name, declared), array in pairs})
