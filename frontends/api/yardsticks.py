"""The library's op against which a user holds a kernel."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ascendsim.api.path import outcome
from ascendsim.api.subjects import OpCall
from ascendsim.configs.errors import InputError, excerpt
from ascendsim.configs.model import Device
from ascendsim.ops.ir.op import find_op
from ascendsim.ops.ir.subject import Need
from ascendsim.ops.ir.trace import Trace
from ascendsim.reports.results.comparison import refusal_text
from ascendsim.reports.results.result import Result
from ascendsim.reports.summary.records import Yardstick


def yardstick_of(given: Any, trace: Trace, device: Device) -> Yardstick:
    """`given` is a Result, an op's name, or a tuple of that, any operands and a dict of keywords.
    With no operands it takes the kernel's first inputs."""
    if isinstance(given, Result):
        return Yardstick(given._run.call, given.time_us)
    name, *rest = given if isinstance(given, tuple | list) and given else [given]
    if not isinstance(name, str):
        raise InputError(f'against is an op, such as ("sum", {{"dim": -1}}), not {excerpt(given)}.')
    keywords = rest.pop() if rest and isinstance(rest[-1], Mapping) else {}
    op, kernel = find_op(name), trace.launches[0].kernel
    open_operands = [x for x in op.operands if x not in keywords]
    operands = rest or kernel.input_specs[: len(open_operands)]
    call = OpCall(name, operands, {"force": True, "cache": kernel.options.cache, **keywords})
    if not isinstance(found := outcome(call.trace(device, None, Need.VERDICT), device), Result):
        raise InputError(f"the op to hold it against is refused: {refusal_text(found)}")
    return Yardstick(found._run.call, found.time_us)
