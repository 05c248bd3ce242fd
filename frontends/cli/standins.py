"""What a script expects of a machine with an NPU, for as long as the script runs."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

from ascendsim import pypto
from ascendsim.profiles import consulted_device


def _module(name: str, **members: Any) -> ModuleType:
    def missing(member: str) -> Any:
        if member.startswith("__"):
            raise AttributeError(member)
        raise pypto.UnsupportedError(
            f"{name}.{member} has no stand-in. Use plain torch in its place."
        )

    module = ModuleType(name)
    vars(module).update(members, __getattr__=missing, __spec__=ModuleSpec(name, None), __path__=[])
    return module


def _returning(value: Any) -> Callable[..., Any]:
    return lambda *arguments, **keywords: value


def _npu() -> ModuleType:
    nothing = (
        "set_device",
        "synchronize",
        "empty_cache",
        "manual_seed",
        "manual_seed_all",
        "set_compile_mode",
        "set_option",
        "init",
    )
    stream = SimpleNamespace(synchronize=_returning(None), npu_stream=0)
    return _module(
        "torch.npu",
        **dict.fromkeys(nothing, _returning(None)),
        is_available=_returning(True), device_count=_returning(1), current_device=_returning(0),
        get_device_name=lambda *ignored: f"Ascend{consulted_device().name}",
        current_stream=_returning(stream),
        device=_returning(nullcontext()), config=SimpleNamespace(),
    )  # fmt: skip


def _on_cpu(value: Any) -> Any:
    return "cpu" if isinstance(value, str) and value.partition(":")[0] == "npu" else value


@contextmanager
def _npu_tensors_on_the_cpu(npu: ModuleType) -> Iterator[None]:
    import torch

    class NpuIsCpu(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            named = {key: _on_cpu(value) for key, value in (kwargs or {}).items()}
            if type(named.get("device")) is int:  # A bare number names an accelerator.
                named["device"] = "cpu"
            return func(*map(_on_cpu, args), **named)

    with (
        patch.object(torch, "npu", npu, create=True),
        patch.object(torch.Tensor, "npu", lambda tensor, *ignored, **also: tensor, create=True),
        NpuIsCpu(),
    ):
        yield


@contextmanager
def stand_ins() -> Iterator[None]:
    """`import pypto` finds our front end, and torch finds an NPU that is really the CPU."""
    npu = _npu()
    torch_npu = _module(
        "torch_npu", npu=npu, npu_format_cast=lambda tensor, *ignored, **also: tensor
    )
    modules = {"pypto": pypto, "torch_npu": torch_npu, "torch_npu.npu": npu, "torch.npu": npu}
    modules |= {part.__name__: part for part in (pypto.frontend, pypto.experimental, pypto.runtime)}
    with ExitStack() as stack:
        if find_spec("torch") is not None:
            stack.enter_context(_npu_tensors_on_the_cpu(npu))
        sys.modules.update(modules)
        try:
            yield
        finally:
            for name in modules:
                sys.modules.pop(name, None)
