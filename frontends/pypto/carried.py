"""Loop state: what one iteration hands to the next.

Iterations that start with equal state and take the same branches are traced once.
"""

from __future__ import annotations

import dis
import gc
import inspect
import re
import sysconfig
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from enum import Enum
from functools import lru_cache
from types import CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from ascendsim.ops.ir.folding.varying import Cohort, Varying
from ascendsim.ops.ir.tensors import View
from ascendsim.pypto.scalars import is_run_time
from ascendsim.pypto.tensors import Tensor

_DEEPEST = 8
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
_NO_WAY_ON = ("RETURN_", "RAISE_", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")


@lru_cache(maxsize=256)
def live_names(code: CodeType, offset: int) -> frozenset[str] | None:
    """The locals that may be read again from the loop that begins at `offset`. None if it is no
    `for` statement of an ordinary function, so that there may be state which has no name."""
    steps = list(dis.get_instructions(code))
    places = {step.offset: number for number, step in enumerate(steps)}
    begin = places.get(offset, 0)
    if steps[begin].opname != "GET_ITER" or code.co_flags & inspect.CO_GENERATOR:
        return None
    begin = next((n for n in range(begin + 1, len(steps)) if steps[n].opname != "EXTENDED_ARG"), 0)
    if steps[begin].opname != "FOR_ITER":
        return None
    live, work = set[str](), [(begin, frozenset[str]())]
    assigned_at: dict[int, frozenset[str]] = {}  # On every way from the loop's head.
    while work:
        number, assigned = work.pop()
        if number in assigned_at and assigned_at[number] <= assigned:
            continue
        assigned = assigned_at[number] = assigned & assigned_at.get(number, assigned)
        step = steps[number]
        names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        actions = re.findall(r"(LOAD|STORE)_(?:FAST|DEREF|CLOSURE)", step.opname)
        for action, name in zip(actions, names, strict=False):
            if action == "STORE":
                assigned |= {name}
            elif name not in assigned:
                live.add(name)
        if step.opcode in dis.hasjrel:
            work.append((places[step.argval], assigned))
        if not step.opname.startswith(_NO_WAY_ON) and number + 1 < len(steps):
            work.append((number + 1, assigned))
    return frozenset(live)


class Handed:
    """The state at a loop's head. Storages from `first_inner` on were made by its iterations: they
    count by the slot that holds them, and not by their number."""

    def __init__(
        self, frame: FrameType, names: Iterable[str], first_inner: int, ending: Cohort | None
    ) -> None:
        """A number that varies over the `ending` loop is fixed at the traced iteration's value."""
        self._first_inner, self._ending = first_inner, ending
        self._seen: dict[int, tuple[int, object]] = {}  # Holds them, so that ids stay their own.
        self.slots: dict[int, int] = {}  # By storage.
        local, shared = frame.f_locals, frame.f_globals
        roots = [(name, local[name]) for name in sorted(names) if name in local]
        roots += [(name, shared[name]) for name in frame.f_code.co_names if name in shared]
        self.form: Hashable = tuple([(name, self._form(value, 0)) for name, value in roots])

    def _form(self, value: Any, depth: int) -> Hashable:
        if isinstance(value, Varying):
            if value.cohort is self._ending:
                value.settle()
            return ("cohort", _Same(value)) if value.cohort else value.leading
        if isinstance(value, int):
            return int(value)
        if value is None or isinstance(value, float | str | Enum):
            return value
        if id(value) in self._seen:
            return "again", self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value
        if isinstance(value, Tensor):
            views = self._view_form(value._view), self._view_form(value._home)
            return self._form(value._shape, 0), views, value._fresh, value._rebinds, value._overhang
        if isinstance(value, Iterator):
            return object()  # Nothing shows how far it has come.
        parts = _parts(value) if depth < _DEEPEST else None
        if parts is None:
            return _Same(value)
        return type(value).__name__, tuple([self._form(part, depth + 1) for part in parts])

    def _view_form(self, view: View | None) -> Hashable:
        if view is None:
            return None
        storage = view.storage
        if storage >= self._first_inner:
            storage = -1 - self.slots.setdefault(storage, len(self.slots))
        return storage, view.shape, view.strides, view.dtype, self._form(view.offset, 0)


def python_state(value: Any, depth: int = 0) -> Hashable:
    """What the compiler would take from `value` as constants. Unlike a form, it holds no data."""
    if isinstance(value, Tensor) or is_run_time(value):
        return None
    if isinstance(value, int | float | str | Enum):
        return value
    if isinstance(value, Iterator):
        return object()
    parts = _parts(value) if depth < _DEEPEST and not callable(value) else None
    return None if parts is None else tuple([python_state(part, depth + 1) for part in parts])


class _Same:
    """Equal to another only if both hold the very same object."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._value is self._value


def _parts(value: Any) -> Iterable[Any] | None:
    if isinstance(value, list | tuple | set | frozenset | deque):
        return value
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, np.ndarray) and value.size <= 64:
        return [value.tobytes().hex()]
    if isinstance(value, ModuleType | type) or type(value).__module__.startswith("ascendsim"):
        return None
    if isinstance(value, FunctionType):
        if value.__module__ and value.__module__.startswith("ascendsim"):
            return None
        code, shared = value.__code__, value.__globals__
        is_library = code.co_filename.startswith(_LIBRARIES)
        named = [] if is_library else [shared[name] for name in code.co_names if name in shared]
        helpers = [x for x in named if isinstance(x, FunctionType)]
        return [code, *(value.__closure__ or ()), *helpers, python_state(named)]
    if isinstance(value, CellType):
        return gc.get_referents(value)
    return [*vars(value).values()] if getattr(value, "__dict__", None) else None
