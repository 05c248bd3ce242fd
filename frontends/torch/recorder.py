"""Runs a module or a function on the meta device, and notes what it would launch."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.modules import module as modules
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from ascendsim.configs.dtypes import parse_dtype
from ascendsim.configs.errors import InputError, SimError
from ascendsim.eager.recording import EagerCall, Recording, Stored
from ascendsim.ops.ir.tensors import Spec, spec
from ascendsim.simulator.measured.library.table import workload_of
from ascendsim.simulator.measured.workload import Workload
from ascendsim.torch.aten import Row, rows_of, without_repeats
from ascendsim.torch.whole_ops import OnMeta, as_meta, data_dependence

MAX_CALLS = 500_000


def tensors_in(tree: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _spec(tensor: Any) -> Spec | None:
    return spec(tuple(tensor.shape), parse_dtype(tensor.dtype)) if tensor is not None else None


def _layer(path: str) -> str:
    """Equal layers share a name: `layers.3.mlp.up` is of `layers.*.mlp`."""
    within = re.match(r"(.+?)\.\d+(\.[^.]+)?", path)
    return f"{within[1]}.*{within[2] or ''}" if within else ".".join(path.split(".")[:2])


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, recording: Recording, rewrite: Callable[[Row], list[Row]] | None) -> None:
        super().__init__()
        self.recording, self._rewrite = recording, rewrite
        self._storages: dict[
            int, tuple[int, Any]
        ] = {}  # Each is held, so that its id stays its own.
        self._workloads: dict[str, Workload | str] = {}
        self._names: dict[Any, str] = {}
        self._path: list[str] = []

    def storage(self, tensor: Any, existed: set[int] | None = None) -> int:
        """If it is new to us, it joins `existed`."""
        own = tensor.untyped_storage()
        if own._cdata not in self._storages:
            self._storages[own._cdata] = (number := self.recording.allocate(own.nbytes())), own
            (set() if existed is None else existed).add(number)
        return self._storages[own._cdata][0]

    def _stored(self, tensor: Any, existed: set[int] | None = None) -> Stored:
        tensor, each = without_repeats(tensor), tensor.element_size()
        place = self.storage(tensor, existed), tensor.storage_offset() * each
        return Stored(*place, tensor.numel() * each, tensor.is_contiguous())

    def __torch_dispatch__(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        try:
            result = func(*args, **kwargs)
        except (NotImplementedError, RuntimeError) as error:
            tags = torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output
            if "meta" in str(error).lower() or any(tag in func.tags for tag in tags):
                raise data_dependence(func.overloadpacket.__name__) from error
            raise
        for tensor in tensors_in((args, kwargs)):
            if tensor.is_meta:
                self.storage(tensor, self.recording.weights)
        for tensor in tensors_in(result):
            self.storage(tensor)
        for row in rows_of(func, args, kwargs, result):
            self.note(row)
        return result

    def note(self, given: Row) -> None:
        with torch._C._DisableTorchDispatch():
            for row in self._rewrite(given) if self._rewrite else [given]:
                if any(x.is_meta and x.numel() for x in row.outputs):
                    self._note(row)

    def _note(self, row: Row) -> None:
        recording, inputs = self.recording, [x for x in row.inputs if x is not None and x.is_meta]
        if len(recording.calls) >= MAX_CALLS:
            raise InputError(f"it launches over {MAX_CALLS:,} ops. Simulate one step of it.")
        key = repr((row.type, row.attributes, [
            None if x is None else (x.shape, x.dtype) for x in (*row.inputs, *row.outputs)
        ]))  # fmt: skip
        if key not in self._workloads:
            try:
                outputs = list(filter(None, map(_spec, row.outputs)))
                specs = list(map(_spec, row.inputs))
                self._workloads[key] = workload_of(row.type, specs, outputs, row.attributes)
            except InputError as error:
                self._workloads[key] = str(error)
        reads = tuple(self._stored(x, recording.weights) for x in inputs)
        in_backward = torch._C._current_graph_task_id() >= 0
        layer = "(backward)" if in_backward else self._path[-1] if self._path else ""
        writes = tuple(map(self._stored, row.outputs))
        recording.calls.append(EagerCall(row.name, self._workloads[key], reads, writes, layer))

    @contextmanager
    def following_modules(self) -> Iterator[None]:
        thread = threading.current_thread()

        def enter(module: Any, arguments: Any) -> None:
            if threading.current_thread() is thread:
                if not self._path:
                    self._names = {x: _layer(path) for path, x in module.named_modules()}
                self._path.append(self._names.get(module, self._path[-1] if self._path else ""))

        def leave(module: Any, arguments: Any, result: Any) -> None:
            if threading.current_thread() is thread:
                self._path.pop()

        with (
            modules.register_module_forward_pre_hook(enter),
            modules.register_module_forward_hook(leave, always_call=True),
        ):
            yield


def _described(given: Any) -> str:
    if not isinstance(given, torch.Tensor):
        return repr(given) if isinstance(given, int | float) else "..."
    try:
        return str(_spec(given))
    except InputError:
        return f"{list(given.shape)}"


def record(
    subject: Callable[..., Any],
    operands: Sequence[Any],
    keywords: Mapping[str, Any],
    rewrite: Callable[[Row], list[Row]] | None = None,
) -> Recording:
    """Nothing of the caller's is computed on or written: each CPU tensor gets a meta twin."""
    name = getattr(subject, "__name__", type(subject).__name__)
    operands, keywords = tree_map(as_meta, (tuple(operands), dict(keywords)))
    words = [*map(_described, operands), *(f"{k}={_described(x)}" for k, x in keywords.items())]
    recorder = Recorder(Recording(name, f"{name}({', '.join(words)})"), rewrite)
    recording, on_meta = recorder.recording, OnMeta(recorder.note, recorder.recording.notes)
    for tensor in tensors_in((operands, keywords)):
        recorder.storage(on_meta.twin(tensor), recording.inputs)
    try:
        with recorder.following_modules(), recorder, on_meta:
            result = subject(*operands, **keywords)
    except SimError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        raise InputError(f"{name} fails on these operands, with {cause}") from error
    if not recording.calls:
        raise InputError(
            f"{name} launches no torch op. For a PyPTO kernel, decorate it with @pypto.jit."
        )
    recording.results.update(recorder.storage(x) for x in tensors_in(result) if x.is_meta)
    return recording
