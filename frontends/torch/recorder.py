"""Runs a module or a function on the meta device, and gives what it would launch."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

from ascendsim.configs.dtypes import parse_dtype
from ascendsim.configs.errors import InputError, SimError
from ascendsim.ops.ir.tensors import Spec, spec
from ascendsim.torch.dispatching import Recorder, Rewrite
from ascendsim.torch.on_meta import callers_line, npu_methods
from ascendsim.torch.recording import Recording
from ascendsim.torch.replicas import replicas_followed
from ascendsim.torch.rows import Arguments

_ONE_AT_A_TIME = threading.RLock()  # torch's hooks and some flags of its modes are global.
_NO_GROUP = (
    "torch.distributed{line}, and there is no process group. First call "
    'torch.distributed.init_process_group("fake", rank=0, world_size=8), with your number of dies.'
)
# Where torch's own error would mislead: words in it, and what the function then uses.
_EXPLAINED = {
    "process group has not been initialized": _NO_GROUP,
    "group type: <class 'NoneType'>": _NO_GROUP,
    "FlexAttention is only supported on": (
        "flex_attention{line}, which is not modelled. Use scaled_dot_product_attention, with "
        "is_causal or a bool mask."
    ),
    "SyncBatchNorm expected input tensor": (
        "batch statistics from several dies{line}, which are not modelled. Use BatchNorm in "
        "SyncBatchNorm's place. That leaves out one small collective in each pass."
    ),
    "no rule registered for HigherOrderOperator": (
        "torch.cond or another op that takes functions{line}, which is not modelled. Call the "
        "branch or the loop's body that you want timed."
    ),
}


@contextmanager
def _distributed(recorder: Recorder) -> Iterator[None]:
    if not torch.distributed.is_available():  # Some builds of torch lack it.
        yield
        return
    with recorder.collectives.following(), replicas_followed(recorder), recorder.sharding:
        recorder.sharding.follow()
        yield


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
        with _ONE_AT_A_TIME, follower.following(), npu_methods():
            if isinstance(owner := getattr(subject, "__self__", None), torch.nn.Module):
                follower.keep_module(owner)  # Calling its method passes no hook.
            with recorder.autocast.for_any_accelerator(), _distributed(recorder):
                result = recorder.threads.run(lambda: subject(*given[0], **given[1]))
    except SimError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        line = callers_line(traceback.extract_tb(error.__traceback__))
        for sign, used in _EXPLAINED.items():
            if sign in cause:
                raise InputError(f"{name} uses {used.format(line=line)}") from error
        raise InputError(f"{name} fails on these operands{line}, with {cause}") from error
    finally:
        recorder.on_meta.is_over = True
        twins.restore_gradients()
    if not recording.calls:
        raise InputError(
            f"{name} launches no torch op: views and empty tensors cost nothing. For a PyPTO "
            "kernel, decorate it with @pypto.frontend.jit."
        )
    recording.storages.results.update(map(recorder.storage, _meta_leaves(result)))
    return recording
