"""What a front end must provide. The verbs need nothing else of it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from enum import Enum, auto
from typing import Any

from ascendsim.configs.model import Device
from ascendsim.ops.ir.sites import Choices, Move, Site, SiteValues
from ascendsim.ops.ir.trace import Kernel, Trace


class Need(Enum):
    """What a trace is wanted for. The less is needed, the more a front end may skip."""

    VALUES = auto()
    VERDICT = auto()  # And a time, but no values.
    TRIAL = auto()  # A tuner's: only the time of the path that runs, and nothing printed.


class Editor:
    """How a tuner may change the sites of one language. This default writes no patch."""

    def may_change(self, site: Site, values: set[Any], kernels: Collection[Kernel]) -> bool:
        return True

    def moves(self, sites: SiteValues, units: Collection[str]) -> list[list[Move]]:
        """For each setting that is no tile, what to try. `units` are the kinds of core at work."""
        return [[{site.key: value} for value in site.trials] for site in sites if site.trials]

    def text(self, site: Site, value: Any) -> str:
        """The value as the kernel's source would have it."""
        return str(value)

    def patch(self, changes: Mapping[Site, Any], own: SiteValues) -> dict[str, str]:
        """A unified diff for each file that changes."""
        return {}


class Subject(ABC):
    """An op, a kernel or a model, with its operands."""

    editor = Editor()

    @abstractmethod
    def trace(self, device: Device, choices: Choices | None, need: Need) -> Trace:
        """Its launches, with `choices` in place of its own values at those sites."""


class Bindable(ABC):
    """A kernel in some language. The verbs take it in place of an op's name."""

    @property
    @abstractmethod
    def parameters(self) -> Collection[str]: ...

    @abstractmethod
    def bind(self, operands: Sequence[Any], keywords: Mapping[str, Any]) -> Subject:
        """`keywords` are its own parameters, and options such as `runtime`."""
