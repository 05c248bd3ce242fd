"""Sees every access to the stand-in NPU's tensors, so that a launch can wait until it is read.

A torch call counts as an access unless it is known to touch no element. Before anything that could
reach a tensor unseen, such as a new thread, all that waits is computed.
"""

from __future__ import annotations

import _thread
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from numbers import Number
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from ascendsim.api.deferred import Span, deferred, handed_out
from ascendsim.api.operands import npu_format, storage_of
from ascendsim.ops.ir.sites import is_ours

# These look only at the shape and layout of their first argument.
_TOUCH_NO_ELEMENT = """
    __get__ __len__ __hash__ size dim ndimension numel nelement stride storage_offset element_size
    is_contiguous is_floating_point is_complex detach view view_as t transpose permute squeeze
    unsqueeze expand narrow select split chunk unbind empty_like zeros_like ones_like full_like
    rand_like randn_like new_empty new_zeros new_ones new_full
""".split()
_VIEW_IF_CONTIGUOUS = ("reshape", "flatten", "contiguous")
# After one of these, the script holds the memory itself.
_HAND_OUT_MEMORY = """
    numpy __array__ __dlpack__ data_ptr const_data_ptr untyped_storage storage _typed_storage
    __reduce_ex__ share_memory_
""".split()
_PLAIN = (
    Number | str | np.ndarray | np.generic | type(None) | type(...) | type
    | torch.dtype | torch.device | torch.layout | torch.memory_format | torch.Generator
)  # fmt: skip
# Ways to a tensor's elements that pass torch's function modes by.
_UNSEEN = (
    (threading.Thread, "start"),
    (_thread, "start_new_thread"),
    (torch.jit.ScriptFunction, "__call__"),
    (torch.ScriptMethod, "__call__"),
    (torch.nested, "nested_tensor"),
    (torch.nested, "as_nested_tensor"),
    (torch._C, "DisableTorchFunction"),
)
_EXPORTERS = ((torch, "to_dlpack"), (torch.utils.dlpack, "to_dlpack"), (torch._C, "_to_dlpack"))


def _leaves(tree: Any) -> Iterator[Any]:
    for leaf in tree_leaves(tree):
        yield from (leaf.start, leaf.stop, leaf.step) if isinstance(leaf, slice) else (leaf,)


def _is_strided(given: Any) -> bool:
    return isinstance(given, torch.Tensor) and given.layout is torch.strided


def _span(tensor: Any) -> Span:
    storage = storage_of(tensor)
    return Span(storage.data_ptr(), storage.nbytes())


def _only_views(name: str, arguments: Any) -> bool:
    if name == "__getitem__":
        return all(x is None or x is ... or type(x) is int for x in _leaves(arguments[1]))
    return name in _TOUCH_NO_ELEMENT or (
        name in _VIEW_IF_CONTIGUOUS and _is_strided(arguments[0]) and arguments[0].is_contiguous()
    )


def _announce(function: Any, name: str, arguments: Any, keywords: Any) -> None:
    if arguments and _only_views(name, arguments):
        arguments = arguments[1:]
    given = list(_leaves((arguments, keywords)))
    home = getattr(function, "__module__", None) or ""
    # A custom op, a backward pass or a callback runs the script's code while this mode is off.
    runs_code = name in ("backward", "grad") or home.startswith("torch._ops")
    if runs_code or not all(isinstance(x, torch.Tensor | _PLAIN) for x in given):
        deferred.compute_all()
    else:
        deferred.before_access([_span(x) for x in given if _is_strided(x) and npu_format(x)])


def _hand_out(tensor: Any) -> None:
    if _is_strided(tensor):
        handed_out.add(storage_of(tensor))


class _AccessMode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    calls_seen = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        self.calls_seen += 1
        if not deferred.is_paused:
            if len(deferred):
                _announce(func, name, args, kwargs)
            if name in _HAND_OUT_MEMORY:
                _hand_out(args[0])
        return func(*args, **kwargs)

    def watches(self, tensor: Any) -> bool:
        if not npu_format(tensor) or storage_of(tensor) in handed_out:
            return False
        before = self.calls_seen
        tensor.dim()  # A probe: modes are off in other threads and inside a custom op.
        return self.calls_seen > before and threading.active_count() == 1


def _after_computing(function: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        if not is_ours(sys._getframe(1)):  # We switch the mode off only to look at a storage.
            deferred.compute_all()
        return function(*arguments, **keywords)

    return wrapper


def _exporting(export: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(tensor: Any, *arguments: Any, **keywords: Any) -> Any:
        _hand_out(tensor)
        return export(tensor, *arguments, **keywords)

    return _after_computing(wrapper)


class _Watch:
    def __init__(self) -> None:
        self._hooks: ExitStack | None = None
        self._depth = 0
        os.register_at_fork(before=deferred.compute_all)

    def __enter__(self) -> None:
        self._depth += 1
        if self._hooks is None:
            hooks = self._hooks = ExitStack()
            for places, wrap in ((_UNSEEN, _after_computing), (_EXPORTERS, _exporting)):
                for owner, name in places:
                    hooks.enter_context(patch.object(owner, name, wrap(getattr(owner, name))))
            mode = hooks.enter_context(_AccessMode())
            hooks.enter_context(patch.object(deferred, "is_watched", mode.watches))

    def __exit__(self, *error: object) -> None:
        """The watch goes on while a launch still waits, since an exit hook may yet read it."""
        self._depth -= 1
        if self._hooks and not self._depth and not len(deferred):
            self._hooks.close()
            self._hooks = None


watch = _Watch()
