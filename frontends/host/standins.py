"""Puts the stand-ins in place, for as long as a script runs."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace
from typing import Any

from ascendsim import pypto, triton
from ascendsim.api.profiles import consulted_device
from ascendsim.configs.loader import soc_version
from ascendsim.host.npu import streams
from ascendsim.ops.stacks.pypto.compiler.refusals import UnmodelledNameError
from ascendsim.pypto import debugging, settings


def _module(name: str, **members: Any) -> ModuleType:
    def missing(member: str) -> Any:
        if member.startswith("__"):
            raise AttributeError(member)
        raise UnmodelledNameError(f"{name}.{member} has no stand-in. Use plain torch in its place.")

    module = ModuleType(name)
    vars(module).update(members, __getattr__=missing, __spec__=ModuleSpec(name, None), __path__=[])
    return module


def _returning(value: Any) -> Callable[..., Any]:
    return lambda *arguments, **keywords: value


def _npu() -> ModuleType:
    without_effect = (
        "set_device synchronize empty_cache manual_seed manual_seed_all set_compile_mode "
        "set_option init set_stream reset_peak_memory_stats"
    )
    counters = "current_device memory_reserved memory_allocated max_memory_allocated"
    return _module(
        "torch.npu",
        **dict.fromkeys(without_effect.split(), _returning(None)),
        **dict.fromkeys(counters.split(), _returning(0)),
        **dict.fromkeys(("is_available", "is_initialized"), _returning(True)),
        **dict.fromkeys(("device", "stream"), _returning(nullcontext())),
        **dict.fromkeys(("current_stream", "default_stream"), _returning(streams.Stream())),
        set_device_limit=debugging.without_effect("set_device_limit"),
        set_stream_limit=debugging.without_effect("set_stream_limit"),
        utils=SimpleNamespace(set_device=_returning(None)),
        device_count=_returning(1), config=SimpleNamespace(),
        get_soc_version=lambda: soc_version(consulted_device()),
        get_device_name=lambda *ignored: f"Ascend{consulted_device().name}",
        Stream=streams.Stream, Event=streams.Event, ExternalEvent=streams.Event,
        NPUGraph=streams.NPUGraph, graph=streams.graph,
        is_current_stream_capturing=streams.is_current_stream_capturing,
    )  # fmt: skip


class _AnySettings:
    """torchair's configuration, or the profiler's. Nothing is compiled or profiled, so any
    setting will do."""

    def __getattr__(self, name: str) -> _AnySettings:
        if name.startswith("__"):
            raise AttributeError(name)
        return _AnySettings()

    def __call__(self, *arguments: Any, **keywords: Any) -> _AnySettings:
        return self

    __enter__ = __call__

    def __exit__(self, *error: object) -> None:
        pass


def _torchair() -> Iterator[ModuleType]:
    members = {"CompilerConfig": _AnySettings, "get_npu_backend": _returning("eager")}
    config = _module("torchair.configs.compiler_config", **members)
    configs = _module("torchair.configs", compiler_config=config)
    yield from (config, configs, _module("torchair", configs=configs, **members))


@contextmanager
def stand_ins() -> Iterator[None]:
    """`import pypto` and `import triton` find our front ends,
    and torch finds an NPU that is really the CPU."""
    npu = _npu()
    torch_npu = _module("torch_npu", npu=npu, profiler=_AnySettings())
    modules = {"pypto": pypto, "torch_npu": torch_npu, "torch_npu.npu": npu, "torch.npu": npu}
    modules |= (
        pypto.SUBMODULES | triton.MODULES | {module.__name__: module for module in _torchair()}
    )
    with ExitStack() as stack:
        if find_spec("torch") is not None:
            from ascendsim.host.npu import goldens, tensors

            # torch remembers the answer. It must not count on ours, which goes away again.
            import_module("torch.utils._triton").has_triton_package()
            stack.enter_context(tensors.npu_tensors(npu))
            vars(torch_npu).update(
                {name: op for name, op in vars(goldens).items() if name.startswith("npu_")},
                Format=tensors.Format, npu_format_cast=tensors.format_cast,
                get_npu_format=tensors.get_format, **goldens.DTYPES,
            )  # fmt: skip
        replaced = {name: sys.modules[name] for name in modules.keys() & sys.modules.keys()}
        sys.modules.update(modules)
        # Tiles and options that a script sets at its top level end with it.
        stack.callback(settings.current.set, settings.current.get())
        settings.current.set(settings.Settings())  # A script starts with no tile set.
        try:
            yield
        finally:
            for name in modules:
                sys.modules.pop(name, None)
            sys.modules.update(replaced)
