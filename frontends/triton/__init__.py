"""Triton, in the dialect of Triton-Ascend. While a script runs, `import triton` finds this."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

from ascendsim.triton import host_side as _host
from ascendsim.triton import language
from ascendsim.triton.arguments import Reinterpreted as reinterpret  # noqa: N813
from ascendsim.triton.decorators import (
    Autotuner,
    Config,
    Heuristics,
    JITFunction,
    KernelInterface,
    autotune,
    heuristics,
    jit,
)
from ascendsim.triton.failures import CompilationError, NotModelledError
from ascendsim.triton.language import directives, math
from ascendsim.triton.launcher import CompiledKernel

__version__ = "3.2.0"
__all__ = [
    "CompilationError", "Config", "JITFunction", "KernelInterface", "autotune", "cdiv",
    "heuristics", "jit", "language", "next_power_of_2", "reinterpret",
]  # fmt: skip

set_allocator = _host.without_effect


def cdiv(x: int, y: int) -> int:
    return (x + y - 1) // y


def next_power_of_2(n: int) -> int:
    return 1 << (int(n) - 1).bit_length() if n > 0 else 0


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    raise NotModelledError.of("triton", name, __all__)


def _module(name: str, members: dict[str, Any]) -> ModuleType:
    def missing(member: str) -> Any:
        if member.startswith("__"):
            raise AttributeError(member)
        raise NotModelledError.of(name, member, members)

    module = ModuleType(name)
    vars(module).update(members, __getattr__=missing, __spec__=ModuleSpec(name, None), __path__=[])
    return module


_CORE = {name: x for name, x in vars(language).items() if not name.startswith("_")}
_EXTENSION = language.FUNCTIONS | {"scope": directives.scope}
_LIBDEVICE = language.FUNCTIONS | math.IN_LIBDEVICE
_TUNERS = {
    x.__name__: x
    for x in (Autotuner, Config, Heuristics, JITFunction, KernelInterface, autotune, heuristics)
}
_ERRORS = dict.fromkeys(
    ("CompilationError", "MLIRCompilationError", "OutOfResources"), CompilationError
)
# torch imports these wherever it finds a Triton.
_COMPILER = {
    "AttrsDescriptor": SimpleNamespace,
    "CompiledKernel": CompiledKernel,
    "triton_key": lambda: __version__,
}
# Each spelling under which projects import these. A package comes before its modules.
_MEMBERS: dict[str, dict[str, Any]] = {
    "language.core": _CORE, "language.standard": _CORE, "language.extra": {},
    "language.extra.libdevice": _LIBDEVICE, "language.extra.ascend": {},
    "language.extra.ascend.libdevice": _LIBDEVICE, "language.extra.cann": {},
    "language.extra.cann.libdevice": _LIBDEVICE, "language.extra.cann.extension": _EXTENSION,
    "runtime": _TUNERS | _ERRORS, "runtime.jit": _TUNERS, "runtime.autotuner": _TUNERS | _ERRORS,
    "runtime.errors": _ERRORS, "runtime.driver": {"active": _host.active},
    "runtime.libentry": {"libentry": _host.libentry},
    "compiler": _ERRORS | _COMPILER, "compiler.errors": _ERRORS, "compiler.compiler": _COMPILER,
    "backends": {}, "backends.compiler": {"GPUTarget": _host.GPUTarget},
    "backends.ascend": {}, "backends.ascend.runtime": {},
    "testing": dict.fromkeys(("do_bench", "do_bench_npu"), _host.do_bench),
}  # fmt: skip

MODULES = {
    "triton": sys.modules[__name__],
    "triton.language": language,
    "triton.language.math": math,
}
for _path, _members in _MEMBERS.items():
    _parent, _, _name = f"triton.{_path}".rpartition(".")
    _made = MODULES[f"triton.{_path}"] = sys.modules[f"{__name__}.{_path}"] = _module(
        f"triton.{_path}", _members
    )
    setattr(MODULES[_parent], _name, _made)
