"""Binds a kernel's operands to its parameters."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from types import CodeType
from typing import Any, NamedTuple

from ascendsim.api.deferred import Span
from ascendsim.api.operands import npu_format, retyped, tensor_of
from ascendsim.configs.dtypes import DType, parse_dtype
from ascendsim.configs.errors import InputError
from ascendsim.ops.ir.finding import Finding
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.sites import Line
from ascendsim.ops.ir.tensors import Spec, spec
from ascendsim.ops.stacks.pypto.compiler.refusals import By, MistakeError, refusal, refuse
from ascendsim.ops.stacks.pypto.compiler.syntax import parameter_line
from ascendsim.pypto.enums import DataType, StatusType, own_dtype
from ascendsim.pypto.scalars import run_time
from ascendsim.pypto.tensors import Tensor

# What a tensor of uint8 may be annotated as. PyPTO itself wants fp8 in torch's own types.
_FP8 = DataType["DT_FP8E4M3"], DataType["DT_FP8E5M2"], DataType["DT_FP8E8M0"]
_PAIRS = DataType["DT_FP4_E2M1X2"]
_IN_BYTES = (*_FP8, DataType["DT_HF8"], DataType["DT_FP4_E2M1"], _PAIRS)


class Passed(NamedTuple):
    spec: Spec
    shape: list[int]  # With its dynamic axes symbolic.
    array: Array | None
    given: Any = None  # As the caller passed it.
    was_bytes: bool = False  # It was passed as uint8.
    npu_format: str = ""
    alias: Hashable = None  # In place of its memory, once it has let go of that.

    def key_of(self, name: str) -> Hashable:
        return self.alias or self.memory or name

    @property
    def memory(self) -> Span | None:
        """Equal for one array that is passed twice."""
        return None if self.array is None else Span.of(self.array)


def storages_of(operands: Mapping[str, Passed]) -> list[str]:
    """The name of the first operand on each of the kernel's storages."""
    firsts: dict[Hashable, str] = {}
    for name, operand in operands.items():
        firsts.setdefault(operand.key_of(name), name)
    return list(firsts.values())


def arrays_of(operands: Mapping[str, Passed]) -> dict[str, Array] | None:
    """The memory of each storage, by name. None if one is given by its shape alone."""
    arrays = {name: operands[name].array for name in storages_of(operands)}
    known = {name: array for name, array in arrays.items() if array is not None}
    return known if len(known) == len(arrays) else None


def _holds_bytes(given: Any) -> bool:
    return parse_dtype(given.dtype) is DType.UINT8


def operands_of(arguments: Mapping[str, Any], annotations: Mapping[str, Any]) -> dict[str, Passed]:
    """The arguments that are tensors."""
    found = {}
    for name, given in arguments.items():
        declared, tensor = annotations.get(name), tensor_of(given)
        if tensor is None:
            if isinstance(given, Tensor) and given._data is not None:
                raise InputError(
                    f"{name} comes from from_torch, which only the pypto.jit of 0.1 takes, and by "
                    "position. Pass the tensor itself."
                )
            if isinstance(declared, Tensor) and given is not None:
                raise InputError(
                    f"{name} must be an array, a torch tensor or a spec, not "
                    f"{type(given).__name__}."
                )
            continue
        declared = declared if isinstance(declared, Tensor) else Tensor()
        if declared._dtype in _IN_BYTES and _holds_bytes(tensor):
            tensor = retyped(tensor, own_dtype(declared._dtype))
        array = None if isinstance(tensor, Spec) else tensor
        if array is not None and not (array.flags.c_contiguous and array.dtype.isnative):
            raise InputError(
                f"{name} must be contiguous and in this machine's byte order. Pass "
                f"{name}.contiguous() or np.ascontiguousarray({name})."
            )
        is_nz = "NZ" in (getattr(tensor, "format", ""), npu_format(given))
        own = spec(tensor.shape, tensor.dtype, "NZ" if is_nz else declared.format.name)
        sizes = enumerate(
            zip(own.shape, _wanted_shape(own, declared) + [None] * len(own.shape), strict=False)
        )
        shape = [
            run_time(n, name, a) if m is StatusType.DYN or m == -1 else n for a, (n, m) in sizes
        ]
        found[name] = Passed(own, shape, array, given, _holds_bytes(given), npu_format(given))
    return found


def _wanted_shape(given: Spec, declared: Tensor) -> list[Any]:
    wanted = declared.shape or [...]
    if ... not in wanted and any(isinstance(n, StatusType) for n in wanted):
        wanted.append(...)  # Such an annotation speaks only of the leading axes.
    if ... in wanted:
        at = wanted.index(...)
        wanted[at : at + 1] = [StatusType.STATIC] * (len(given.shape) - len(wanted) + 1)
    if declared._dtype is _PAIRS and given.shape and wanted[-1:] == [given.shape[-1] / 2]:
        wanted[-1] = given.shape[-1]  # The annotation counts pairs.
    return wanted


def check_operands(
    operands: Mapping[str, Passed],
    annotations: Mapping[str, Any],
    caller: Line,
) -> None:
    """What an annotation fixes must match."""
    for name, operand in operands.items():
        if not isinstance(declared := annotations.get(name), Tensor):
            continue
        given, in_bytes = operand.spec, operand.was_bytes
        wanted = _wanted_shape(given, declared)
        pairs = zip(wanted, given.shape, strict=False)
        fits = len(wanted) == len(given.shape) and all(
            n == m for n, m in pairs if isinstance(n, int) and n >= 0
        )
        if not fits or (
            declared._dtype is not None and own_dtype(declared._dtype) is not given.dtype
        ):
            error = MistakeError(
                "annotation",
                f"{name} is annotated {declared}, but {given.dtype} of shape {list(given.shape)} "
                f"was passed, which does not match the {'dtype' if fits else 'shape'}. Change one.",
            )
            error.line = caller
            raise error
        if in_bytes and declared._dtype in _FP8:
            message = f"{name} is annotated {declared.dtype.name}, but uint8 was passed."
            mend = f"Pass {name}.view(torch.{given.dtype.numpy_name})."
            refuse("annotation", f"{message} {mend}", By.NEW, caller)
        held = "" if in_bytes else operand.npu_format  # torch_npu has no NZ for uint8.
        if held and declared._fixes_format and declared.format.name != f"TILEOP_{held}":
            message = f"{name} is annotated {declared.format.name}, but is held as {held}."
            refuse("annotation", f"{message} Call torch_npu.npu_format_cast.", By.NEW, caller)


def _annotation_faults(name: str, declared: Tensor) -> Iterator[str]:
    extents = declared.shape[:-1] if declared.shape[-1:] == [...] else declared.shape
    if not all(isinstance(n, int | StatusType) for n in extents):
        yield f"The shape of {name} may hold numbers, STATIC, DYNAMIC, and ... at its end."


def signature_findings(
    function: Any, annotations: Mapping[str, Any] | None, tensors: Collection[str]
) -> Iterator[Finding]:
    """`annotations` are evaluated, if they can be. `tensors` name the operands that are."""
    code, other, seen = function.__code__, None, set[int]()
    for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
        declared, faults, by = (annotations or {}).get(name), list[str](), By.BOTH
        if name in tensors and isinstance(function.__annotations__.get(name), str):
            faults.append(
                f"The annotation of {name} is only a string. Drop its quotes, or the line "
                "`from __future__ import annotations`."
            )
        elif not isinstance(declared, Tensor):
            other = other if name in tensors else name
            message = f"The tensor {name} needs an annotation. Write {name}: pypto.Tensor()."
            faults += [message] * (name in tensors)
        elif other:
            faults.append(
                f"The tensor {name} follows {other}, which is none. Put the tensors first."
            )
        elif name not in tensors:
            faults.append(
                f"No tensor is passed for {name}, and none is optional. Pass a small one."
            )
        elif id(declared) in seen:
            faults, by = [f"{name} shares its annotation's object. Give each its own."], By.OLD
        else:
            faults += _annotation_faults(name, declared)
        seen.add(id(declared))
        yield from (refusal("annotation", x, by, parameter_line(code, name)) for x in faults)


def keyword_findings(
    code: CodeType, keywords: Iterable[str], tensors: Collection[str], caller: Line
) -> Iterator[Finding]:
    for name in keywords:
        if name in tensors:
            message = f"The tensor {name} is passed by keyword. Pass tensors by position."
            yield refusal("call", message, By.BOTH, caller)
        elif name in code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]:
            message = f"PyPTO does not see the keyword-only parameter {name}. Drop the * before it."
            yield refusal("call", message, By.BOTH, caller)
