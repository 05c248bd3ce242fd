"""Makes a Subject of what a verb is given: an op's name, a kernel, or something of torch's."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ascendsim.api.collectives import CollectiveCall
from ascendsim.api.operands import tensor_of
from ascendsim.configs.errors import InputError, excerpt
from ascendsim.configs.model import Device
from ascendsim.ops.ir.binding import OPTION_NAMES, bind
from ascendsim.ops.ir.op import find_op
from ascendsim.ops.ir.options import parse_cube_tile, parse_flag, parse_options, parse_tile
from ascendsim.ops.ir.sites import Choices
from ascendsim.ops.ir.subject import Bindable, Need, Subject
from ascendsim.ops.ir.trace import Trace
from ascendsim.ops.stacks.problem import Problem

Given = str | Subject | Bindable | Callable[..., Any]


class OpCall(Subject):
    """With `for_check`, a tile that is not set is a finding, and is not chosen for the caller."""

    def __init__(
        self, op: str, operands: Sequence[Any], keywords: Mapping[str, Any], for_check: bool = False
    ) -> None:
        declared, keywords = find_op(op), dict(keywords)
        ours = [x for x in OPTION_NAMES if x in keywords and x not in declared.keywords]
        self._options = parse_options({name: keywords.pop(name) for name in ours})
        self._tiles = keywords.pop("tile", None), keywords.pop("cube_tile", None)
        operands = [x if (tensor := tensor_of(x)) is None else tensor for x in operands]
        others = ("device", "tile", "cube_tile", *OPTION_NAMES)
        self._call, self._arrays = bind(declared, operands, keywords, others)
        self._for_check = for_check

    def trace(self, device: Device, choices: Choices | None, need: Need) -> Trace:
        problem = Problem(self._call, device, self._options)
        on_cube = problem.rules.on_cube
        # As in PyPTO both tiles may be set, and an op reads its own.
        own, other = self._tiles[::-1] if on_cube else self._tiles
        if own is None and other is not None and (self._options.force or not self._for_check):
            unit, key = ("cube", "cube_tile") if on_cube else ("vector", "tile")
            flag = key.replace("_", "-")
            raise InputError(
                f"{self._call} runs on the {unit} cores, so its tile is {key} (--{flag})."
            )
        tile = None if own is None else (parse_cube_tile if on_cube else parse_tile)(own)
        kernel = problem.kernel(tile, is_free=tile is None and not self._for_check)
        if need is not Need.VALUES or self._arrays is None:
            return Trace.of(kernel)
        return Trace.of(kernel, {f"operand {n}": x for n, x in enumerate(self._arrays, 1)})


def subject_of(
    given: Given, operands: Sequence[Any], keywords: Mapping[str, Any], for_check: bool = False
) -> Subject:
    if isinstance(given, Subject):
        if operands or keywords:
            raise InputError(
                f"{excerpt(given)} has its operands and options already. Pass it alone."
            )
        return given
    if isinstance(given, Bindable):
        return given.bind(operands, keywords)
    if not callable(given) and find_op(given).collective:
        return CollectiveCall(find_op(given), operands, keywords)
    if not callable(given):
        return OpCall(given, operands, keywords, for_check)
    if "torch" not in sys.modules:
        raise InputError(
            f"{excerpt(given)} is no op's name. Decorate a kernel with @pypto.frontend.jit or "
            "@triton.jit, or for a torch function, import torch."
        )
    from ascendsim.torch.recorder import record

    keywords = dict(keywords)  # Those that are not ours go to the module or function.
    own = {name: keywords.pop(name) for name in ("cache", "strict") if name in keywords}
    for name in keywords.keys() & {"tile", "cube_tile", *OPTION_NAMES}:
        raise InputError(f"a torch module runs as the vendor's library chooses. Leave {name} out.")
    fuses = parse_flag("fused", keywords.pop("fused", False))
    options = parse_options({"cache": "in-model"} | own)
    return replace(record(given, operands, keywords), options=options, fuses=fuses)
