"""The calls of torch.distributed, as the rows that torch_npu and HCCL launch for them.

None reaches a process group's backend, so nothing is sent, whatever that is. These run with the
recorder on, so that the torch ops in them are timed as the copies round a collective.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, Protocol
from unittest.mock import patch

import torch
import torch.distributed as dist

from ascendsim.configs.errors import InputError
from ascendsim.torch.aten import name_of, named_arguments
from ascendsim.torch.rows import Arguments, Row, flat, read_as, tensors_in, unrecorded
from ascendsim.torch.signatures import COLLECTIVE

_NAMESPACES = "c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor"
_FREE = "monitored_barrier", "check_for_nan"
_SUMS = "all_reduce", "reduce_scatter"
_SUMMED_AS_INT32 = torch.bool, torch.uint8
_ALONE = "A process group has one rank, so its collectives cost nothing. A fake one can have more."
_UNEVEN = "The ranks of a process group are not evenly spaced. They are timed as if they were."


class Stream(Protocol):
    """Where the launches go."""

    def note(self, *rows: Row) -> None: ...

    def wait_for(self, tensors: Sequence[Any]) -> None: ...


def is_collective(func: Any) -> bool:
    return func.namespace in _NAMESPACES


def collective_row(op: str, x: Any, y: Any, dies: int, stride: int, overlaps: bool) -> Row:
    with unrecorded():
        padding = -x.numel() % dies * (op in ("reduce_scatter", "all_to_all"))
        operands = [read_as(x, x.numel() + padding)], [flat(y)]
    return Row(op, COLLECTIVE, *operands, {"op": op, "dies": dies, "stride": stride}, overlaps)


def _group(a: Arguments) -> Any:
    given = a["process_group"] if "process_group" in a else a["group_name"]
    if isinstance(given, str):
        return dist.distributed_c10d._resolve_process_group(given)
    return dist.ProcessGroup.unbox(given) if isinstance(given, torch.ScriptObject) else given


def _is_aside() -> bool:
    """What another stream launches, as FSDP's do, holds up only those who read its result."""
    return torch.cpu.current_stream() is not torch.cpu._default_cpu_stream


def _joined(tensors: Sequence[Any]) -> Any:
    return torch.cat([x.reshape(-1) for x in tensors])


def _with_rows(x: Any, rows: int) -> Any:
    return x.new_empty(rows, *x.shape[1:])


class _Call:
    """One of torch's, on one group. What it has launched runs on until `wait`."""

    def __init__(self, stream: Stream, notes: list[str], group: Any, overlaps: bool) -> None:
        self._stream, self._notes, self._overlaps = stream, notes, overlaps
        self.dies, self._ranks = group.size(), dist.get_process_group_ranks(group)
        self._rank = group.rank()
        self.neighbour = abs(self._rank - 1) % self.dies  # It sends, if any rank may.
        self._results: list[Any] = []
        self._copies: list[tuple[Any, Any]] = []  # Out of a result, once that has come.

    def _remark(self, note: str) -> None:
        if note not in self._notes:
            self._notes.append(note)

    def _stride(self, ranks: Sequence[int]) -> int:
        if len(ranks) < 2:
            self._remark(_ALONE)
            return 0
        if len({b - a for a, b in pairwise(sorted(ranks))}) > 1:
            self._remark(_UNEVEN)
        # They are spread over the smallest aligned run of ranks that holds them: 4 to 7 share a
        # server, and 5 to 8 do not.
        return 1 << (min(ranks) ^ max(ranks)).bit_length() >> (len(ranks) - 1).bit_length()

    def launch(self, op: str, x: Any, y: Any, peer: int | None = None) -> Any:
        """Gives `y`, which it makes from `x`. A send or a receive has a `peer` in the group."""
        ranks = self._ranks if peer is None else [self._ranks[self._rank], self._ranks[peer]]
        if not ((stride := self._stride(ranks)) and x.numel()):
            return y
        self._results.append(y)
        # A number may be on the host.
        source, result = (z if z.is_meta else z.new_empty(1, device="meta") for z in (x, y))
        if op in _SUMS and x.dtype in _SUMMED_AS_INT32:
            source = source.int()
        self._stream.note(collective_row(op, source, result, len(ranks), stride, self._overlaps))
        return y

    def exchange(self, x: Any, y: Any) -> Any:
        """Uneven shares are timed as even ones, of the more that it sends or receives."""
        self.launch("all_to_all", max(x, y, key=torch.numel), y if y.numel() else x.new_empty(1))
        return y

    def send(self, x: Any, peer: int) -> None:
        self.launch("send", x, x.new_empty(1), peer)  # Reading `x` need not wait for it.

    def receive(self, x: Any, peer: int) -> None:
        self.launch("receive", x, x, peer)

    def parted(self, parts: Sequence[Any]) -> Any:
        """The one buffer in which HCCL gives a list."""
        sizes = [x.numel() for x in parts]
        whole = parts[0].new_empty(sum(sizes))
        self._copies += zip(parts, whole.split(sizes), strict=True)
        return whole

    def wait(self) -> None:
        if not _is_aside():
            self._stream.wait_for(self._results)
        for part, piece in self._copies:
            part.copy_(piece.view(part.shape))
        self._results, self._copies = [], []


def _in_place(call: _Call, name: str, a: Arguments) -> None:
    """Those of `c10d`, which write into their arguments. The outputs come first in its schemas."""
    first, second, *_ = a.values()
    match name:
        case "allreduce" | "allreduce_coalesced" | "reduce" | "broadcast":
            for x in first:
                call.launch("broadcast" if name == "broadcast" else "all_reduce", x, x)
        case "_allgather_base" | "allgather_into_tensor_coalesced":
            for y, x in zip(tensors_in(first), tensors_in(second), strict=True):
                _check_shares("all_gather", call.dies, whole=y, share=x)
                call.launch("all_gather", x, y)
        case "_reduce_scatter_base" | "reduce_scatter_tensor_coalesced":
            for y, x in zip(tensors_in(first), tensors_in(second), strict=True):
                _check_shares("reduce_scatter", call.dies, whole=x, share=y)
                call.launch("reduce_scatter", x, y)
        case "allgather" | "allgather_coalesced" | "gather":
            x = second[0] if len(second) == 1 else _joined(second)
            parts = tensors_in(first)  # Only the root of a gather has any.
            whole = call.parted(parts) if parts else x.new_empty(call.dies * x.numel())
            call.launch("all_gather", x, whole)
        case "reduce_scatter":
            call.launch("reduce_scatter", _joined(second[0]), first[0])
        case "scatter":
            parts, (y,) = tensors_in(second), first
            x = _joined(parts) if parts else y.new_empty(call.dies * y.numel())
            call.launch("all_to_all", x, y)
        case "alltoall":
            call.exchange(_joined(second), call.parted(first))
        case "alltoall_base":
            call.exchange(second, first)
        case "send":
            call.send(first[0], a["dst"])
        case "recv" | "recv_any_source":
            call.receive(first[0], a.get("src", call.neighbour))
        case "barrier":
            token = torch.empty(1, device="meta")
            call.launch("all_reduce", token, token)
        case _:
            raise _unknown(name)


def _check_shares(op: str, dies: int, whole: Any, share: Any) -> None:
    """The backend would."""
    if whole.numel() != dies * share.numel():
        raise ValueError(
            f"{op} on {dies:,} ranks needs {dies:,} times {share.numel():,} elements in its larger "
            f"tensor, which has {whole.numel():,}."
        )


def _unknown(name: str) -> InputError:
    return InputError(f"the collective {name} is not modelled. Write it with another.")


def _functional(call: _Call, name: str, x: Any, a: Arguments, is_in_place: bool) -> Any:
    out = a.get("out")
    match name.removesuffix("_coalesced").removesuffix("_out"):
        case "all_reduce" | "broadcast" as op:
            y = x if is_in_place else x.clone(memory_format=torch.contiguous_format)
            return call.launch(op, y, y)
        case "all_gather_into_tensor":
            rows = call.dies * (x.shape or (1,))[0]
            return call.launch("all_gather", x, _with_rows(x, rows) if out is None else out)
        case "reduce_scatter_tensor":
            y = _with_rows(x, len(x) // call.dies) if out is None else out
            _check_shares("reduce_scatter", call.dies, whole=x, share=y)
            return call.launch("reduce_scatter", x, y)
        case "all_to_all_single":
            sizes = a["output_split_sizes"]
            return call.exchange(x, _with_rows(x, sum(sizes) if sizes else len(x)))
        case "shard_dim_alltoall":
            shares = x.unflatten(a["shard_dim"], (call.dies, -1)).movedim(a["shard_dim"], 0)
            y = call.exchange(shares, shares.new_empty(shares.shape))
            return y.movedim(0, a["gather_dim"]).flatten(a["gather_dim"], a["gather_dim"] + 1)
        case "isend":
            call.send(x, a["dst"])
            return x.new_empty(0)
        case "irecv":
            call.receive(x, a["src"])
            return x
    raise _unknown(name)


class Collectives:
    def __init__(self, stream: Stream, notes: list[str]) -> None:
        self._stream, self._notes = stream, notes
        self._calls: dict[Any, _Call] = {}  # By the handle that torch gives out.

    def run(self, func: Any, args: Sequence[Any], kwargs: Arguments) -> Any:
        name, a = name_of(func), named_arguments(func, args, kwargs)
        if name in _FREE:
            return None
        if name == "_wrap_tensor_autograd":  # On the meta device it would give a new tensor.
            return dist._functional_collectives.AsyncCollectiveTensor(args[0])
        if name == "wait_tensor":
            self._stream.wait_for(args)
            return args[0]
        call = _Call(self._stream, self._notes, _group(a), a.get("async_op", True) or _is_aside())
        if func.namespace == "c10d":
            _in_place(call, name, a)
            work = torch._C._distributed_c10d.FakeWork()
            self._calls[work] = call
            return work.boxed() if len(func._schema.returns) == 1 else (args[0], work.boxed())
        if name == "batch_p2p_ops":
            each = zip(a["op_list"], a["tensors"], a["peer_list"], strict=True)
            return [_functional(call, op, x, {"dst": n, "src": n}, True) for op, x, n in each]
        made = [_functional(call, name, x, a, func._schema.is_mutable) for x in tensors_in(args[0])]
        return made if isinstance(args[0], list | tuple) else made[0]

    @contextmanager
    def following(self) -> Iterator[None]:
        """Sees each wait, and answers what a group is asked of its backend for the meta device."""
        group, work = dist.ProcessGroup, torch._C._distributed_c10d.FakeWork
        backend, start, end = group._get_backend, group._start_coalescing, group._end_coalescing

        def waited(own: Any, *args: Any, **keywords: Any) -> bool:
            if own in self._calls:
                self._calls[own].wait()
            return True

        def get_backend(own: Any, device: Any) -> Any:
            return backend(own, own._device_types[0] if device.type == "meta" else device)

        def unless_on_meta(method: Any) -> Any:
            return lambda own, device: work() if device.type == "meta" else method(own, device)

        with (
            patch.object(work, "wait", waited),
            patch.object(work, "_source_rank", lambda own: self._calls[own].neighbour, create=True),
            patch.object(group, "_get_backend", get_backend),
            patch.object(group, "_start_coalescing", unless_on_meta(start)),
            patch.object(group, "_end_coalescing", unless_on_meta(end)),
        ):
            yield
