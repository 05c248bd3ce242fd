"""Torch tensors that act as if they were on an NPU. Each is a CPU tensor with a marked storage."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from enum import IntEnum
from functools import partial
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._device import _device_constructors
from torch.utils._pytree import tree_leaves

from ascendsim.api.calling import capturing
from ascendsim.api.operands import npu_format, storage_of
from ascendsim.configs.errors import InputError
from ascendsim.host.npu.accesses import watch

Format = IntEnum("Format", {
    "NCHW": 0, "NHWC": 1, "ND": 2, "NC1HWC0": 3, "FRACTAL_Z": 4, "NC1HWC0_C04": 12, "HWCN": 16,
    "NDHWC": 27, "FRACTAL_NZ": 29, "NCDHW": 30, "NDC1HWC0": 32, "FRACTAL_Z_3D": 33, "NC": 35,
    "NCL": 47, "FRACTAL_NZ_C0_16": 50, "FRACTAL_NZ_C0_32": 51, "FRACTAL_NZ_C0_2": 52,
    "FRACTAL_NZ_C0_4": 53, "FRACTAL_NZ_C0_8": 54,
})  # fmt: skip


class NpuDevice(str):
    """torch.device refuses the name npu. A string passes wherever a device is asked for."""

    type = "npu"

    @property
    def index(self) -> int:  # type: ignore[override]
        return int(self.partition(":")[2] or 0)

    def __enter__(self) -> None:
        _defaults.append(self)

    def __exit__(self, *error: object) -> None:
        _defaults.pop()


_defaults: list[NpuDevice | None] = [None]  # The process's device, and those of `with` blocks.
_NO_DEVICE = {int, float, bool, slice, type(None), type(...)}
_unseen = torch._C.DisableTorchFunction


def _is_npu(value: Any) -> bool:
    return isinstance(value, str) and value.partition(":")[0] == "npu"


def _tensors(*trees: Any) -> list[Any]:
    return [
        x for x in tree_leaves(trees) if isinstance(x, torch.Tensor) and x.layout is torch.strided
    ]


def _is_host_only(given: Iterable[Any]) -> bool:
    """A quick look, since references loop over single elements. When in doubt it says no."""
    for x in given:
        kind = type(x)
        if kind is torch.Tensor:
            with _unseen():
                if x.layout is not torch.strided or hasattr(x.untyped_storage(), "npu_format"):
                    return False
        elif kind not in _NO_DEVICE and not (kind in (tuple, list) and _is_host_only(x)):
            return False
    return True


def _mark(tensor: Any, layout: str = "ND") -> Any:
    storage_of(tensor).npu_format = layout
    return tensor


def to_npu(tensor: Any, *device: Any, **keywords: Any) -> Any:
    return tensor.to("npu")


def format_cast(input: Any, acl_format: int, *ignored: Any, **also_ignored: Any) -> Any:
    """NZ is only remembered: the elements keep their order."""
    if acl_format not in list(Format):
        raise InputError(f"{acl_format} is no format of torch_npu. ND is 2, and FRACTAL_NZ 29.")
    return _mark(input.clone(), "NZ" if Format(acl_format).name.startswith("FRACTAL_NZ") else "ND")


def get_format(tensor: Any) -> Format:
    return Format.FRACTAL_NZ if npu_format(tensor) == "NZ" else Format.ND


def _sorted_topk(topk: Any) -> Any:
    """The NPU's is sorted whatever is asked, and puts the earlier of two equals first."""

    def function(
        input: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
    ) -> Any:
        ordered = torch.sort(input, dim=dim, descending=largest, stable=True)
        return torch.return_types.topk([x.narrow(dim, 0, k).contiguous() for x in ordered])

    return function


def _rand_of_any_dtype(rand: Any) -> Any:
    def function(*size: Any, dtype: Any = None, **keywords: Any) -> Any:
        if dtype is None or dtype.is_floating_point:
            return rand(*size, dtype=dtype, **keywords)
        return rand(*size, **keywords).to(dtype)

    return function


_AS_ON_THE_NPU = {"topk": _sorted_topk, "rand": _rand_of_any_dtype, "randn": _rand_of_any_dtype}


class NpuMode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            return _attribute(func, args[0])
        if func is torch.device and args and _is_npu(args[0]):
            return NpuDevice(":".join(map(str, args)))
        if name == "pin_memory":  # It only speeds a copy to the chip up.
            return args[0].clone()
        if not (kwargs or _defaults[-1]) and _is_host_only(args):
            return func(*args)
        kwargs.pop("pin_memory", None)
        if _defaults[-1] and func in _device_constructors() and kwargs.get("device") is None:
            kwargs = kwargs | {"device": _defaults[-1]}
        device, given = kwargs.get("device"), _tensors(args, kwargs)
        moves = name in ("to", "type_as", "_parse_to")
        named = _is_npu(device) or type(device) is int or (moves and any(map(_is_npu, args)))
        if named:  # A bare number names an accelerator too.
            args = tuple("cpu" if _is_npu(x) else x for x in args)
            kwargs = kwargs | {"device": "cpu"} if device is not None else kwargs
        elif not any(map(npu_format, given)):
            return func(*args, **kwargs)
        if name == "_parse_to" and named:
            return NpuDevice("npu:0"), *func(*args, **kwargs)[1:]
        to_host = (
            name == "cpu"
            or device is not None
            or (moves and any(isinstance(x, str | torch.device) for x in args))
        )
        on_npu = named or (not to_host and (not moves or bool(npu_format(given[-1]))))
        func = _AS_ON_THE_NPU.get(name, lambda plain: plain)(func)
        result = _captured(func, name, args, kwargs, given)
        # Host and NPU never share memory, be the source a tensor, an array or a buffer.
        shared = (result is given[0] and on_npu != bool(npu_format(result))) if given else named
        if shared and name in ("to", "type_as", "cpu", "as_tensor", "asarray"):
            result = result.clone()
        for made in _own(result, given) if on_npu else ():
            _mark(made)
        return result


def _attribute(getter: Any, tensor: Any) -> Any:
    name = getattr(getter.__self__, "__name__", "")
    if name in ("device", "is_cpu") and tensor.layout is torch.strided and npu_format(tensor):
        return NpuDevice("npu:0") if name == "device" else False
    return getter(tensor)


def _own(result: Any, given: list[Any]) -> list[Any]:
    """The tensors of `result` that are no views of those `given`."""
    held = {id(storage_of(x)) for x in given}
    return [x for x in _tensors(result) if id(storage_of(x)) not in held]


def _captured(func: Any, name: str, args: Any, kwargs: Any, given: list[Any]) -> Any:
    """Calls `func`. While a graph is captured, what it computes is left to each replay."""
    steps, call = capturing.get(), partial(func, *args, **kwargs)
    if steps is None or getattr(func, "__module__", "").startswith("torch._ops"):
        return call()  # A custom op's body is captured step by step.
    if name == "__setitem__" or (name.endswith("_") and not name.startswith("_")):
        steps.append(call)
        return args[0]
    result = call()

    def again() -> None:
        for old, new in zip(_own(result, given), _own(call(), given), strict=True):
            old.copy_(new)

    if _own(result, given) and not name.startswith("empty"):
        steps.append(again)
    return result


class _AnyGenerator(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)


class _Generator(metaclass=_AnyGenerator):
    """torch's own refuses the name npu."""

    def __new__(cls, device: Any = "cpu") -> Any:
        return torch._C.Generator("cpu" if _is_npu(device) else device)


def _on_the_cpu(register: Callable[..., Any]) -> Callable[..., Any]:
    """Library.impl, with the NPU's dispatch key taken as the CPU's."""

    def impl(library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **keywords: Any) -> Any:
        if dispatch_key not in ("NPU", "PrivateUse1") or fn.__module__.startswith("torch."):
            return register(library, op_name, fn, dispatch_key, **keywords)

        def in_mode(*arguments: Any, **named: Any) -> Any:
            with NpuMode():  # A mode is off while it handles a call.
                return fn(*arguments, **named)

        return register(library, op_name, in_mode, "CPU", **keywords)

    return impl


def _setting_the_default(set_default: Callable[[Any], None]) -> Callable[[Any], None]:
    def function(device: Any) -> None:
        _defaults[0] = NpuDevice(device) if _is_npu(device) else None
        is_ours = _is_npu(device) or device == "cpu"
        set_default(None if is_ours else device)

    return function


@contextmanager
def npu_tensors(npu: ModuleType) -> Iterator[None]:
    """`npu` becomes torch.npu."""
    added = (
        (torch, "npu", npu),
        (torch, "Generator", _Generator),
        (torch, "compile", lambda model=None, **options: model or (lambda later: later)),
        (torch, "set_default_device", _setting_the_default(torch.set_default_device)),
        (torch, "get_default_device", lambda own=torch.get_default_device: _defaults[-1] or own()),
        (torch.Tensor, "npu", to_npu),
        (torch.Tensor, "is_npu", property(lambda tensor: bool(npu_format(tensor)))),
        (torch.nn.Module, "npu", lambda module, *device: module.to("npu")),
        (torch.library.Library, "impl", _on_the_cpu(torch.library.Library.impl)),
    )
    with ExitStack() as stack:
        for owner, name, value in added:
            stack.enter_context(patch.object(owner, name, value, create=True))
        stack.callback(_defaults.__setitem__, slice(None), _defaults[:])
        stack.enter_context(watch)
        stack.enter_context(NpuMode())
        yield
