"""ascendsim: a cycle and memory simulator for Huawei Ascend NPUs.

These names, with `ascendsim.paddle`, `ascendsim.pypto` and `ascendsim.triton`, are the public
interface. They load on first use, because pytest imports this package for its plugin on every run.
PYTEST_DONT_REWRITE
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ascendsim.api.diffing import diff
    from ascendsim.api.profiles import profile
    from ascendsim.api.verbs import check, compare, simulate, sweep, tune
    from ascendsim.configs.errors import InputError, SimError
    from ascendsim.configs.loader import load_device as device
    from ascendsim.configs.model import Device
    from ascendsim.models.planning.verb import plan
    from ascendsim.models.verbs import model
    from ascendsim.ops.ir.op import op_names
    from ascendsim.ops.ir.tensors import spec
    from ascendsim.reports.results.loading import load_report
    from ascendsim.reports.results.result import Result, RuleError, Verdict

__all__ = [
    "Device",
    "InputError",
    "Result",
    "RuleError",
    "SimError",
    "Verdict",
    "check",
    "compare",
    "device",
    "diff",
    "load_report",
    "model",
    "op_names",
    "plan",
    "profile",
    "simulate",
    "spec",
    "sweep",
    "tune",
]

_HOMES = {
    "api.verbs": "check compare simulate sweep tune",
    "configs.errors": "InputError SimError",
    "configs.loader": "device",
    "configs.model": "Device",
    "models.planning.verb": "plan",
    "models.verbs": "model",
    "ops.ir.op": "op_names",
    "ops.ir.tensors": "spec",
    "api.profiles": "profile",
    "api.diffing": "diff",
    "reports.results.loading": "load_report",
    "reports.results.result": "Result RuleError Verdict",
}


def __getattr__(name: str) -> object:
    for home, names in _HOMES.items():
        if name in names.split():
            import_module("ascendsim.api.verbs")  # It declares the ops.
            found = getattr(
                import_module(f"ascendsim.{home}"), {"device": "load_device"}.get(name, name)
            )
            return globals().setdefault(name, found)
    raise AttributeError(f"module 'ascendsim' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
