"""Runs a module or a function on the meta device, and notes what it would launch."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from ascendsim.configs.dtypes import parse_dtype
from ascendsim.configs.errors import InputError, SimError
from ascendsim.ops.ir.tensors import Spec, View, spec
from ascendsim.ops.ir.trace import Issue, Stored
from ascendsim.torch.aten import COMPOSITE, is_composite, name_of, rows_of
from ascendsim.torch.following import Follower
from ascendsim.torch.on_meta import OnMeta, callers_line, data_dependence
from ascendsim.torch.recording import LibraryCall, Recording
from ascendsim.torch.rows import (
    Arguments,
    Row,
    storage_id,
    tensors_in,
    unrecorded,
    window_of,
    with_tensors,
    without_repeats,
)
from ascendsim.torch.signatures import Operand, Signature
from ascendsim.torch.twins import Twins

MAX_CALLS = 500_000
_READ_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_ONE_AT_A_TIME = threading.RLock()  # torch's hooks and some flags of its modes are global.

Rewrite = Callable[[Row], list[Row]]


def _operand(tensor: Any) -> Operand:
    try:
        dtype, foreign = parse_dtype(tensor.dtype), ""
    except InputError:
        dtype = parse_dtype(f"int{8 * tensor.element_size()}")
        foreign = str(tensor.dtype).removeprefix("torch.")
    x, window = window_of(tensor), None
    if not x.is_contiguous():
        strides = (0 if n == 1 else step for n, step in zip(x.shape, x.stride(), strict=True))
        window = View(tuple(x.shape), dtype, strides=tuple(strides))
    return Operand(Spec(tuple(tensor.shape), dtype), window, foreign)


def _layout(tensor: Any) -> Hashable:
    """All that `_operand` reads."""
    if tensor is None or not tensor.is_meta:
        return None
    window = window_of(tensor)
    return tensor.shape, tensor.dtype, window.is_contiguous() or (window.shape, window.stride())


def _signature(given: Any) -> tuple[Any, ...]:
    """All of an argument that the shape of a result may depend on."""
    if isinstance(given, list | tuple):
        return tuple(map(_signature, given))
    if isinstance(given, torch.Tensor):
        return given.shape, given.stride(), given.dtype, given.is_meta
    return type(given), given


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, recording: Recording, rewrite: Rewrite | None) -> None:
        super().__init__()
        self.recording, self._rewrite = recording, rewrite
        self.twins = Twins()
        self.follower = Follower(self.twins, self._paused)
        self._is_paused = False
        self._storages: dict[int, tuple[int, Any]] = {}  # Each is held, to keep its id its own.
        self._signatures: dict[Hashable, Signature] = {}
        self._issue = Issue.CALL  # Of the next row.
        self._layouts: dict[Hashable, tuple[Any, ...]] = {}

    @contextmanager
    def _paused(self) -> Iterator[None]:
        """What is made meanwhile counts as having been there."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def storage(self, tensor: Any, existed: set[int] | None = None) -> int:
        """If it is new to us, it joins `existed`."""
        own = tensor.untyped_storage()
        if own._cdata not in self._storages:
            self._storages[own._cdata] = (
                (number := self.recording.storages.allocate(own.nbytes())),
                own,
            )
            (set() if existed is None else existed).add(number)
        return self._storages[own._cdata][0]

    def _stored(self, tensor: Any, existed: set[int] | None = None) -> Stored:
        tensor, each = without_repeats(window_of(tensor)), tensor.element_size()
        place = self.storage(tensor, existed), tensor.storage_offset() * each
        return Stored(*place, tensor.numel() * each, tensor.is_contiguous())

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Arguments | None = None
    ) -> Any:
        keywords = dict(kwargs or {})
        with torch._C.DisableTorchFunction():
            if is_composite(func):  # As in inference mode.
                with self:
                    return func._op_dk(COMPOSITE, *args, **keywords)
            # TorchScript comes here without passing OnMeta.
            args = with_tensors(lambda x: x if x.is_meta or not x.ndim else self.twins.of(x), args)
            if "device" in keywords and self._makes_a_tensor(func, args):
                keywords["device"] = torch.device("meta")
            result = self._run(func, args, keywords)
            if not self._is_paused:
                for tensor in tensors_in((args, keywords)):
                    if tensor.is_meta:
                        self.storage(tensor, self.recording.storages.weights)
                for tensor in tensors_in(result):
                    self.storage(tensor)
                self.note(*rows_of(func, args, keywords, result))
        return result

    @staticmethod
    def _makes_a_tensor(func: Any, args: Sequence[Any]) -> bool:
        """And not a mere number, which may stay on the host."""
        if isinstance(args[0], torch.Tensor):
            return bool(args[0].is_meta)
        return name_of(func) != "scalar_tensor" and [] not in args

    def _run(self, func: Any, args: Sequence[Any], kwargs: Arguments) -> Any:
        try:
            result = self._on_shapes(func, args, kwargs)
        except RuntimeError as error:
            if _READ_VALUES.isdisjoint(func.tags):
                raise
            return self._on_values(func, args, kwargs, error)
        self.twins.values.follow(func, args, kwargs, result)
        return result

    def _on_shapes(self, func: Any, args: Sequence[Any], kwargs: Arguments) -> Any:
        """torch works most shapes out in Python, slowly, and layers repeat."""
        if func.is_view or func._schema.is_mutable:
            return func(*args, **kwargs)
        key = func, _signature(args), _signature(list(kwargs.items()))
        if layout := self._layouts.get(key):
            return torch.empty_strided(*layout[:2], dtype=layout[2], device="meta")
        result = func(*args, **kwargs)
        is_meta = isinstance(result, torch.Tensor) and result.is_meta
        if is_meta and storage_id(result) not in map(storage_id, tensors_in(args)):
            self._layouts[key] = result.shape, result.stride(), result.dtype
        return result

    def _on_values(
        self, func: Any, args: Sequence[Any], kwargs: Arguments, error: Exception
    ) -> Any:
        known, name = self.twins.values, name_of(func)
        needed = tensors_in(args[1:] if name == "index" else args)
        if name == "index" and all(x.dtype != torch.bool for x in needed):
            raise error
        if not all(map(known.has, needed)):
            names = {"_local_scalar_dense": "item() or an if", "index": "indexing by a mask"}
            raise data_dependence(names.get(name, name.strip("_2"))) from error
        result = func(*known.of(args), **kwargs)
        return with_tensors(lambda x: self.twins.of(x, is_constant=True), result)

    def note(self, *rows: Row) -> None:
        """Those of one call."""
        self._issue = Issue.CALL
        with unrecorded(), torch._C.DisableTorchFunction():
            for given in rows:
                for row in self._rewrite(given) if self._rewrite else [given]:
                    if any(x.is_meta and x.numel() for x in row.outputs):
                        self._note(row)

    def _note(self, row: Row) -> None:
        recording = self.recording
        if len(recording.calls) >= MAX_CALLS:
            raise InputError(f"it launches over {MAX_CALLS:,} ops. Simulate one step of it.")
        key = (
            row.type,
            repr(row.attributes),
            len(row.inputs),
            *map(_layout, (*row.inputs, *row.outputs)),
        )
        if key not in self._signatures:
            inputs = tuple(_operand(x) if _layout(x) else None for x in row.inputs)
            outputs = tuple(map(_operand, row.outputs))
            self._signatures[key] = Signature(row.type, inputs, outputs, row.attributes)
        weights = recording.storages.weights
        reads = tuple(
            self._stored(x, weights) if x is not None and x.is_meta else None for x in row.inputs
        )
        in_backward = torch._C._current_graph_task_id() >= 0
        layer = "(backward)" if in_backward else self.follower.layer
        writes = tuple(map(self._stored, row.outputs))
        signature = self._signatures[key]
        recording.calls.append(LibraryCall(row.name, signature, reads, writes, layer, self._issue))
        self._issue = Issue.FURTHER


def _as_tensor(given: Any) -> Any:
    """Specs and arrays stand for tensors too."""
    if not isinstance(given, Spec | np.ndarray):
        return given
    dtype = getattr(torch, parse_dtype(given.dtype).numpy.name, None)
    if not isinstance(dtype, torch.dtype):
        raise InputError(f"torch has no {given.dtype}. Give another dtype.")
    if isinstance(given, np.ndarray) and given.dtype.kind in "biu":  # They may steer.
        return torch.tensor(given.copy())
    return torch.empty(given.shape, dtype=dtype, device="meta")


def _described(given: Any) -> str:
    if not isinstance(given, torch.Tensor):
        return repr(given) if isinstance(given, int | float) else "..."
    try:
        return str(spec(tuple(given.shape), given.dtype))
    except InputError:
        return f"{list(given.shape)}"


def _meta_leaves(tree: Any) -> list[Any]:
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor) and x.is_meta]


def record(
    subject: Callable[..., Any],
    operands: Sequence[Any],
    keywords: Arguments,
    rewrite: Rewrite | None = None,
) -> Recording:
    """Nothing of the caller's is computed on or written: each CPU tensor gets a meta twin."""
    name = getattr(subject, "__name__", type(subject).__name__)
    if isinstance(subject, type) and issubclass(subject, torch.nn.Module):
        raise InputError(f"{name} is a class. Pass a module, as in {name}(...).")
    given = tree_map(_as_tensor, (tuple(operands), dict(keywords)))
    words = [*map(_described, given[0]), *(f"{k}={_described(x)}" for k, x in given[1].items())]
    recording = Recording(name, f"{name}({', '.join(words)})")
    recorder = Recorder(recording, rewrite)
    twins, follower = recorder.twins, recorder.follower
    try:
        given = tree_map(lambda x: twins.of(x) if isinstance(x, torch.Tensor) else x, given)
        for tensor in _meta_leaves(given):
            recorder.storage(tensor, recording.storages.inputs)
        with _ONE_AT_A_TIME, follower.following(), torch.jit.optimized_execution(False):
            if isinstance(owner := getattr(subject, "__self__", None), torch.nn.Module):
                follower.keep_module(owner)  # Calling its method passes no hook.
            with recorder, OnMeta(twins, recorder.note, recording.notes):
                result = subject(*given[0], **given[1])
    except SimError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        line = callers_line(traceback.extract_tb(error.__traceback__))
        raise InputError(f"{name} fails on these operands{line}, with {cause}") from error
    finally:
        twins.restore_gradients()
    if not recording.calls:
        raise InputError(
            f"{name} launches no torch op: views and empty tensors cost nothing. For a PyPTO "
            "kernel, decorate it with @pypto.frontend.jit."
        )
    recording.storages.results.update(map(recorder.storage, _meta_leaves(result)))
    return recording
