"""DTensor and FSDP2. Their own code runs, and what is timed is its calls on one rank's shards."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from itertools import pairwise
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ascendsim.configs.errors import InputError
from ascendsim.torch.rows import tensors_in


def is_sharded(x: Any) -> bool:
    """Importing DTensor takes a second, so that is left to those who use it."""
    return type(x).__name__ == "DTensor"


def is_wrapper(kind: type) -> bool:
    """Such a tensor makes calls of its own, on the plain ones inside it."""
    return kind.__name__ in ("DTensor", "AsyncCollectiveTensor")


def local_of(x: Any) -> Any:
    while is_wrapper(type(x)):
        x = x._local_tensor if is_sharded(x) else x.elem
    return x


def by_heads(attention: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """Attention of DTensors: each rank takes its own sequences and heads, with all their tokens."""
    from torch.distributed.tensor import DTensor, Replicate

    query = args[0] if args else keywords["query"]
    layout = [
        x if x.is_shard() and x.dim < query.ndim - 2 else Replicate() for x in query.placements
    ]

    def own(x: Any) -> Any:
        if not is_sharded(x):
            return x
        places = [y if y.is_shard() and x.shape[y.dim] > 1 else Replicate() for y in layout]
        return x.redistribute(placements=places).to_local()

    result = attention(*map(own, args), **{name: own(x) for name, x in keywords.items()})
    return DTensor.from_local(result, query.device_mesh, layout)


def _all_to_all(x: Any, gather_dim: int, shard_dim: int, mesh: Any, mesh_dim: int) -> Any:
    """On a mesh of CPUs, torch would gather everything and drop the rest."""
    name = mesh.get_group(mesh_dim).group_name
    return torch.ops._dtensor.shard_dim_alltoall(x, gather_dim, shard_dim, name)


def _unseen(method: Callable[..., Any]) -> Callable[..., Any]:
    def unseen(*args: Any, **keywords: Any) -> Any:
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            return method(*args, **keywords)

    return unseen


@contextmanager
def _dtensor_followed() -> Iterator[None]:
    from torch.distributed.tensor import DTensor, placement_types

    # It finds a result's layout by trying the op on whole tensors, which is no launch.
    kind, name = type(DTensor._op_dispatcher), "_propagate_op_sharding_dispatch_slow_path"
    rules, trial = type(DTensor._op_dispatcher.sharding_propagator), "_propagate_tensor_meta"
    with (
        patch.object(kind, name, _unseen(getattr(kind, name))),
        # loss_parallel calls this one itself.
        patch.object(rules, trial, _unseen(getattr(rules, trial))),
        patch.object(placement_types, "shard_dim_alltoall", _all_to_all),
    ):
        yield


@contextmanager
def _meshes_followed() -> Iterator[None]:
    """A mesh keeps its ranks in tensors, on the host."""
    from torch.distributed.device_mesh import DeviceMesh

    own_init = _unseen(DeviceMesh.__init__)

    def init(*args: Any, **keywords: Any) -> None:
        if any(x.is_meta for x in tensors_in((args, keywords))):
            raise InputError("it makes a device mesh. Make that before the call, and use it there.")
        own_init(*args, **keywords)

    with ExitStack() as patches:
        patches.enter_context(patch.object(DeviceMesh, "__init__", init))
        for name in ("__getitem__", "_flatten"):
            patches.enter_context(patch.object(DeviceMesh, name, _unseen(vars(DeviceMesh)[name])))
        yield


def _put_back(owner: Any, before: dict[str, Any]) -> None:
    vars(owner).clear()
    vars(owner).update(before)


@contextmanager
def _fsdp_followed() -> Iterator[None]:
    from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    own_begin, kept = FSDPState._root_pre_forward, dict[int, Any]()

    def keep(owner: Any) -> None:
        """It would be left holding tensors with no values."""
        if id(owner) not in kept:
            kept[id(owner)], before = owner, dict(vars(owner))
            undo.callback(_put_back, owner, before)
            vars(owner).update({k: copy(x) for k, x in before.items() if type(x) in (list, dict)})

    def begin(root: Any, module: Any, *given: Any) -> Any:
        if id(root) not in kept:
            states = list(
                dict.fromkeys(filter(None, map(root._get_state_for_module, module.modules())))
            )
            entered, root._training_state = root._training_state, TrainingState.IDLE
            for state in states:
                for group in state._fsdp_param_groups:
                    for owner in (group, group.comm_ctx, *group.fsdp_params):
                        keep(owner)
                for owner in (state, state._state_ctx, state._comm_ctx):
                    keep(owner)
            root._training_state = entered
            # The host runs ahead, so the next module's gather starts on its stream while this one
            # computes. Our launches start in order, so it is asked for that much earlier.
            for state, following in pairwise(states):
                state._states_to_forward_prefetch = state._states_to_forward_prefetch or [following]
        return own_begin(root, module, *given)

    with (
        ExitStack() as undo,
        patch.object(FSDPState, "_root_pre_forward", begin),
        patch.object(FSDPParamGroup, "_validate_no_meta_params", lambda group: None),
    ):
        yield


class Sharding(ExitStack):
    """Follows each part of torch from when it is found to be imported."""

    def __init__(self) -> None:
        super().__init__()
        self._left = {
            "torch.distributed.device_mesh": _meshes_followed,
            "torch.distributed.tensor": _dtensor_followed,
            "torch.distributed.fsdp._fully_shard": _fsdp_followed,
        }

    def follow(self) -> None:
        for name in [name for name in self._left if name in sys.modules]:
            self.enter_context(self._left.pop(name)())
