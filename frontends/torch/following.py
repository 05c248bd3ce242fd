"""Follows the modules and optimisers that a program runs, and leaves them as they were."""

from __future__ import annotations

import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch.nn import ModuleList
from torch.nn.modules import module as modules
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ascendsim.torch.rows import with_tensors
from ascendsim.torch.threads import Threads
from ascendsim.torch.twins import Twins

_LEVELS_NAMED = 2
_COMPILED = "_orig_mod"  # Where torch.compile keeps the module that it wraps.


def _layer_names(module: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[Any, str]]:
    """Equal layers share a name: `layers.3.mlp.up` is of `layers.*.mlp`."""
    levels = path.index("*") + _LEVELS_NAMED if "*" in path else _LEVELS_NAMED
    yield module, ".".join(path[:levels])
    children = dict(module.named_children())
    are_equal = len(children) > 1 and len(set(map(type, children.values()))) == 1
    is_list = isinstance(module, ModuleList)
    for name, child in children.items():
        step = "*" if name.isdigit() and (are_equal or is_list) else name
        yield from _layer_names(child, path if name == _COMPILED else (*path, step))


def _restore(held: dict[str, Any], before: dict[str, Any]) -> None:
    for name in held.keys() - before.keys():
        del held[name]
    held.update(before)


class Follower:
    def __init__(
        self, twins: Twins, threads: Threads, paused: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._twins, self._threads, self._paused = twins, threads, paused
        self._names: dict[int, str] = {}
        self._paths = defaultdict[int, list[str]](list)  # By thread.
        self._kept: set[int] = set()
        self._undo = ExitStack()
        self.label = ""  # It stands for the layer.

    @property
    def _path(self) -> list[str]:
        return self._paths[threading.get_ident()]

    @property
    def layer(self) -> str:
        return self._path[-1] if self._path else ""

    @contextmanager
    def labelled(self, label: str) -> Iterator[None]:
        before, self.label = self.label, label
        try:
            yield
        finally:
            self.label = before

    @contextmanager
    def following(self) -> Iterator[None]:
        with (
            self._undo,
            warnings.catch_warnings(),
            modules.register_module_forward_pre_hook(self._enter),
            modules.register_module_forward_hook(self._leave, always_call=True),
            register_optimizer_step_pre_hook(self._step),
        ):
            warnings.filterwarnings("ignore", "Using `torch.compile.* global hooks")
            yield

    def _keep(self, held: Any) -> None:
        """A dict gets its items back at the end."""
        if isinstance(held, dict) and id(held) not in self._kept:
            self._kept.add(id(held))
            self._undo.callback(_restore, held, dict(held))

    def keep_module(self, root: Any) -> None:
        """A module may store what it computes, which has no values."""
        for module in root.modules():
            for held in (vars(module), module._buffers, module._parameters):
                self._keep(held)

    def _enter(self, module: Any, arguments: Any) -> None:
        if not self._threads.is_recorded:
            return
        if id(module) not in self._names and not self._path:
            kind = type(module).__name__
            for part, name in _layer_names(module):
                is_named = name[:1].isalpha() or name.startswith("_")
                self._names[id(part)] = name if is_named else f"{kind}.{name}".rstrip(".")
        if id(vars(module)) not in self._kept:
            self.keep_module(module)
        self._path.append(self._names.get(id(module), self.layer))

    def _leave(self, module: Any, arguments: Any, result: Any) -> None:
        if self._threads.is_recorded:
            del self._path[-1:]

    def _step(self, optimiser: Any, args: Any, kwargs: Any) -> None:
        """It steps twins, with a state of their own."""
        if not self._threads.is_recorded or id(vars(optimiser)) in self._kept:
            return
        self._keep(vars(optimiser))
        groups, state = optimiser.param_groups, optimiser.state
        with torch._C.DisableTorchFunction():  # Or each tensor would answer as its twin.
            optimiser.param_groups = with_tensors(self._twins.of, groups)
            optimiser.state = defaultdict(dict)
            for weight, own in state.items():
                optimiser.state[self._twins.of(weight)] = with_tensors(self._twins.of, own)
        for group in optimiser.param_groups:  # As torch chooses on an NPU, and not on meta.
            if group.get("foreach", False) is None and not group.get("fused"):
                group["foreach"] = not (group.get("differentiable") or torch.is_tensor(group["lr"]))
        if not state and not any(map(callable, (*args[1:], *kwargs.values()))):
            self._make_state(optimiser)

    def _make_state(self, optimiser: Any) -> None:
        """By a step that does not count, since only the first of a run makes the state."""
        groups = optimiser.param_groups
        # A fused step refuses to make its state on the meta device.
        optimiser.param_groups = [group | {"fused": None} for group in groups]
        with self._paused():
            optimiser.step()
        optimiser.param_groups = groups
