"""ascendsim: a cycle and memory simulator for Huawei Ascend NPUs.

These names, with `ascendsim.paddle` and `ascendsim.pypto`, are the public interface.
"""

from ascendsim.api import check, compare, simulate, sweep, tune
from ascendsim.configs.errors import InputError, SimError
from ascendsim.configs.loader import load_device as device
from ascendsim.configs.model import Device
from ascendsim.ops.ir.op import op_names
from ascendsim.ops.ir.tensors import spec
from ascendsim.profiles import profile
from ascendsim.reports.loading import load_report
from ascendsim.reports.result import Result, RuleError, Verdict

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
    "load_report",
    "op_names",
    "profile",
    "simulate",
    "spec",
    "sweep",
    "tune",
]
