"""What a front end must provide. The verbs need nothing else of it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from enum import Enum, auto
from typing import Any

from ascendsim.configs.errors import InputError, need
from ascendsim.configs.model import Device
from ascendsim.ops.ir.sites import (
    CONSTANT,
    CUBE_TILE,
    VEC_TILE,
    Choices,
    Line,
    Move,
    Params,
    Site,
    SiteValues,
)
from ascendsim.ops.ir.trace import Kernel, Trace


class Need(Enum):
    """What a trace is wanted for. The less is needed, the more a front end may skip."""

    VALUES = auto()
    VERDICT = auto()  # And a time, but no values.
    VERDICT_ALONE = auto()  # Not even a time.
    TRIAL = auto()  # A tuner's: only the time of the path that runs, and nothing printed.


class Editor:
    """How a tuner may change the sites of one language. This default writes no patch."""

    kinds: Collection[str] = ()  # Of the sites that are its own.
    stated_kinds: Collection[str] = (VEC_TILE, CUBE_TILE)  # A result lists these, changed or not.
    entailed_kinds: Collection[str] = ()  # Another's change may change these, by a further edit.
    # Its choices may change the result. A trial only samples that, and a verdict's trace proves it.
    needs_proof = False

    def may_change(self, site: Site, values: set[Any], kernels: Collection[Kernel]) -> bool:
        return True

    def hindrance(self, site: Site, kernels: Collection[Kernel]) -> str:
        """Why a constant must stay as it is, if it must."""
        return ""

    def surcharge_us(self, kernel: Kernel) -> float:
        """What a chip is known to lose by its choices, outside the time on the cores."""
        return 0

    def moves(self, sites: SiteValues, units: Collection[str]) -> list[list[Move]]:
        """For each setting that is no tile, what to try. `units` are the kinds of core at work."""
        return [[{site.key: value} for value in site.trials] for site in sites if site.trials]

    def caveat_on(self, changes: Mapping[Site, Any]) -> str:
        if self.needs_proof or any(site.kind == CONSTANT for site in changes):
            return "The result was checked for these sizes only. Others may need a mask or a tail."
        return ""

    def text(self, site: Site, value: Any) -> str:
        """The value as the kernel's source would have it."""
        return str(value)

    def patch(self, changes: Mapping[Site, Any], own: SiteValues) -> dict[str, str]:
        """A unified diff for each file that changes."""
        return {}


class Editors(Editor):
    """For a script that launches kernels of several languages."""

    def __init__(self, editors: Collection[Editor]) -> None:
        self._by_kind = {kind: editor for editor in editors for kind in editor.kinds}
        self._editors, self.kinds = editors, list(self._by_kind)
        self.needs_proof = any(x.needs_proof for x in editors)
        self.stated_kinds = [kind for editor in editors for kind in editor.stated_kinds]
        self.entailed_kinds = [kind for editor in editors for kind in editor.entailed_kinds]

    def may_change(self, site: Site, values: set[Any], kernels: Collection[Kernel]) -> bool:
        return self._by_kind[site.kind].may_change(site, values, kernels)

    def hindrance(self, site: Site, kernels: Collection[Kernel]) -> str:
        return self._by_kind[site.kind].hindrance(site, kernels)

    def surcharge_us(self, kernel: Kernel) -> float:
        return sum(x.surcharge_us(kernel) for x in self._editors)

    def caveat_on(self, changes: Mapping[Site, Any]) -> str:
        said = (x.caveat_on(own) for x in self._editors if (own := _own(x, changes)))
        return max(said, key=len, default="")

    def moves(self, sites: SiteValues, units: Collection[str]) -> list[list[Move]]:
        return [x for editor in self._editors for x in editor.moves(_own(editor, sites), units)]

    def text(self, site: Site, value: Any) -> str:
        return self._by_kind[site.kind].text(site, value)

    def patch(self, changes: Mapping[Site, Any], own: SiteValues) -> dict[str, str]:
        diffs: dict[str, str] = {}
        for editor in self._editors:
            for file, diff in editor.patch(_own(editor, changes), _own(editor, own)).items():
                diffs[file] = diffs.get(file, "") + diff
        return diffs


def _own(editor: Editor, sites: Mapping[Site, Any]) -> dict[Site, Any]:
    return {site: x for site, x in sites.items() if site.kind in editor.kinds}


class Subject(ABC):
    """An op, a kernel or a model, with its operands."""

    editor = Editor()

    @abstractmethod
    def trace(self, device: Device, choices: Choices | None, need: Need) -> Trace:
        """Its launches, with `choices` in place of its own values at those sites."""

    def searching(self, params: Params) -> Subject:
        """The same, ready to be tuned over its usual sites and over `params`."""
        need(not params, "only a kernel has constants to search. Leave params out.")
        return self

    @property
    def searchable(self) -> Collection[str]:
        """The names that `params` may have."""
        return ()

    def exploring(self) -> Subject:
        """The same, ready to be tuned over its usual sites and any constants that may matter."""
        return self.searching({})

    def bare_loop_round(self, line: Line) -> Line | None:
        """The loop that steps through the data of this line, if no constant names its step."""
        return None

    def asking_compiler(self) -> Subject:
        """The same, with the real compiler's word in its verdict."""
        raise InputError("the real compiler is asked only about Triton kernels. Leave it out.")


class Bindable(ABC):
    """A kernel in some language. The verbs take it in place of an op's name."""

    @property
    @abstractmethod
    def parameters(self) -> Collection[str]: ...

    @abstractmethod
    def bind(self, operands: Sequence[Any], keywords: Mapping[str, Any]) -> Subject:
        """`keywords` are its own parameters, and options such as `runtime`."""
