"""Below autograd: runs each aten call on the meta device, and notes what it would launch."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from ascendsim.configs.dtypes import parse_dtype
from ascendsim.configs.errors import InputError
from ascendsim.ops.ir.tensors import Spec, View
from ascendsim.ops.ir.trace import Issue, Stored
from ascendsim.torch.aten import (
    COMPOSITE,
    is_composite,
    is_timed_whole,
    keeps_layout,
    name_of,
    rows_of,
)
from ascendsim.torch.autocast import Autocast
from ascendsim.torch.collectives import Collectives, is_collective
from ascendsim.torch.decompositions import decomposition_of
from ascendsim.torch.following import Follower
from ascendsim.torch.on_meta import DataDependenceError, OnMeta, callers_line, data_dependence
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
from ascendsim.torch.sharded import Sharding, is_wrapper, local_of
from ascendsim.torch.signatures import COLLECTIVE, Operand, Signature
from ascendsim.torch.threads import Threads
from ascendsim.torch.twins import Twins

MAX_CALLS = 500_000
BACKWARD = "(backward)"  # The layer of all its launches.
_READ_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_VIEW_NOTE = (
    "A view() is timed as a reshape(). torch_npu would refuse it, since its ops give contiguous "
    "results whatever their operands' strides."
)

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


def _meta_result(func: Any, args: Sequence[Any], kwargs: Arguments) -> Any:
    """torch's rule for a grouped matmul takes only bf16, as its kernel for a GPU does."""
    if name_of(func) != "_grouped_mm" or args[0].dtype not in (torch.float16, torch.float32):
        return func(*args, **kwargs)
    narrow = with_tensors(lambda x: x.bfloat16() if x.is_floating_point() else x, args)
    return func(*narrow, **kwargs).to(args[0].dtype)


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, recording: Recording, rewrite: Rewrite | None) -> None:
        super().__init__()
        self.recording, self._rewrite = recording, rewrite
        self.twins = Twins()
        self.autocast = Autocast(recording.notes)
        self.on_meta = OnMeta(self.twins, self.note, self.note_read, self.autocast)
        self.threads = Threads(self._modes)
        self.follower = Follower(self.twins, self.threads, self._paused)
        self.collectives, self.sharding = Collectives(self, recording.notes), Sharding()
        self._awaited: list[int] = []  # Storages, since the last launch that holds the die.
        self._one_call_at_a_time = threading.RLock()
        self._decomposing: list[Any] = []  # The outermost op names the launches.
        self._has_changed_a_layout = False
        self._is_paused = False
        self._storages: dict[int, tuple[int, Any]] = {}  # Each is held, to keep its id its own.
        self._signatures: dict[Hashable, Signature] = {}
        self._issue = Issue.CALL  # Of the next row.
        self._follows_read = False  # Likewise.
        self._layouts: dict[Hashable, tuple[Any, ...]] = {}

    @contextmanager
    def _modes(self) -> Iterator[None]:
        """For one thread. Pushing the mode leaves alone the flags that all threads share."""
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            with self.on_meta, torch.jit.optimized_execution(False):
                yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)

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
        own = local_of(tensor).untyped_storage()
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
        if self.on_meta.is_over:
            return func(*args, **keywords)
        if types and any(map(is_wrapper, types)):
            self.sharding.follow()
            return NotImplemented
        with self._one_call_at_a_time, torch._C.DisableTorchFunction():
            if is_composite(func):  # As in inference mode.
                with self:
                    return func._op_dk(COMPOSITE, *args, **keywords)
            # TorchScript comes here without passing OnMeta.
            args = with_tensors(lambda x: x if x.is_meta or not x.ndim else self.twins.of(x), args)
            if is_collective(func):
                with self:
                    return self.collectives.run(func, args, keywords)
            if "device" in keywords and self._makes_a_tensor(func, args):
                keywords["device"] = torch.device("meta")
            if not is_timed_whole(func) and self._is_on_the_die(args, keywords):
                return self._decomposed(func, args, keywords)
            if self._has_changed_a_layout and name_of(func) == "view":
                args = [self._viewable(func, *args), *args[1:]]
            result, has_read = self._run(func, args, keywords)
            if not self._is_paused:
                for tensor in tensors_in((args, keywords)):
                    if tensor.is_meta:
                        self.storage(tensor, self.recording.storages.weights)
                for tensor in tensors_in(result):
                    self.storage(tensor)
                self.note(*rows_of(func, args, keywords, result))
            if has_read:
                self.note_read()
        return result

    @staticmethod
    def _makes_a_tensor(func: Any, args: Sequence[Any]) -> bool:
        """And not a mere number, which may stay on the host."""
        if isinstance(args[0], torch.Tensor):
            return bool(args[0].is_meta)
        return name_of(func) != "scalar_tensor" and [] not in args

    @staticmethod
    def _is_on_the_die(args: Sequence[Any], kwargs: Arguments) -> bool:
        is_made_there = str(kwargs.get("device")) == "meta"
        return is_made_there or any(x.is_meta for x in tensors_in((args, kwargs)))

    def _decomposed(self, func: Any, args: Sequence[Any], kwargs: Arguments) -> Any:
        parts, is_outermost = decomposition_of(func), not self._decomposing
        leads_back = func in self._decomposing
        self._decomposing.append(func)
        if is_outermost:
            self._issue = Issue.CALL
        try:
            if parts is None or leads_back:
                raise NotImplementedError
            with self:
                return parts(*args, **kwargs)
        except (NotImplementedError, TypeError, DataDependenceError) as error:
            if not is_outermost:
                raise
            name = f"{func.namespace}::{name_of(func)}".removeprefix("aten::")
            raise InputError(
                f"{name}{callers_line(traceback.extract_stack())} is not modelled, and torch "
                "cannot split it into ops that are. Write it with other torch ops, or leave it "
                "out of the function."
            ) from error
        finally:
            self._decomposing.pop()

    def _viewable(self, view: Any, x: Any, *how: Any) -> Any:
        """The program may count on a layout that torch gives a result and op-plugin does not."""
        try:
            view(x, *how)
        except (RuntimeError, ValueError):
            if _VIEW_NOTE not in self.recording.notes:
                self.recording.notes.append(_VIEW_NOTE)
            with self:
                return x.clone(memory_format=torch.contiguous_format)
        return x

    def _as_op_plugin_lays_it(self, result: Any, given: Collection[int]) -> Any:
        if not result.is_meta or result.is_contiguous() or storage_id(result) in given:
            return result
        self._has_changed_a_layout = True
        return result.new_empty(result.shape)

    def _run(self, func: Any, args: Sequence[Any], kwargs: Arguments) -> tuple[Any, bool]:
        """The result, and whether it took values to find it."""
        try:
            result = self._on_shapes(func, args, kwargs)
        except RuntimeError as error:
            if _READ_VALUES.isdisjoint(func.tags):
                raise
            return self._on_values(func, args, kwargs, error), True
        self.twins.values.follow(func, args, kwargs, result)
        return result, False

    def _on_shapes(self, func: Any, args: Sequence[Any], kwargs: Arguments) -> Any:
        """torch works most shapes out in Python, slowly, and layers repeat."""
        if func.is_view or func._schema.is_mutable:
            return func(*args, **kwargs)
        key = func, _signature(args), _signature(list(kwargs.items()))
        if layout := self._layouts.get(key):
            return torch.empty_strided(*layout[:2], dtype=layout[2], device="meta")
        result, given = _meta_result(func, args, kwargs), set(map(storage_id, tensors_in(args)))
        if not keeps_layout(func):
            result = with_tensors(lambda x: self._as_op_plugin_lays_it(x, given), result)
        if isinstance(result, torch.Tensor) and result.is_meta and storage_id(result) not in given:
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

    def wait_for(self, tensors: Sequence[Any]) -> None:
        """Nothing further starts on the die until the collectives that write them have ended."""
        self._awaited += [self.storage(x) for x in tensors if x.is_meta]

    def note_read(self) -> None:
        """The program reads a tensor's values, so the host waits for the die."""
        self._follows_read = True

    def note(self, *rows: Row) -> None:
        """Those of one call."""
        with self._one_call_at_a_time, unrecorded(), torch._C.DisableTorchFunction():
            if not self._decomposing:
                self._issue = Issue.CALL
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
        layer = self.follower.label or (BACKWARD if in_backward else self.follower.layer)
        writes = tuple(map(self._stored, row.outputs))
        name = name_of(self._decomposing[0]) if self._decomposing else row.name
        signature = self._signatures[key]
        if row.type == COLLECTIVE:
            name, self._issue = row.name, Issue.COLLECTIVE
            self.twins.values.forget(row.outputs)
        if in_backward and self._issue is Issue.CALL:
            self._issue = Issue.BACKWARD
        how = self._issue, row.overlaps, tuple(self._awaited), self._follows_read
        recording.calls.append(LibraryCall(name, signature, reads, writes, layer, *how))
        if not row.overlaps:
            self._awaited.clear()
        self._issue, self._follows_read = Issue.FURTHER, False


def current_recorder() -> Recorder:
    """For code that runs in a recording, and launches what torch has no op for."""
    recorder = _get_current_dispatch_mode()
    assert isinstance(recorder, Recorder)
    return recorder
