"""Above autograd: moves tensors to the meta device, and catches ops before they decompose."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakTensorKeyDictionary

from ascendsim.configs.dtypes import parse_dtype
from ascendsim.configs.errors import InputError
from ascendsim.ops.ir.tensors import Spec
from ascendsim.torch.aten import Row, laid

_READ_VALUES = "item tolist numpy __bool__ __int__ __float__ __index__ __array__".split()
_MOST_KNOWN_ELEMENTS = 1 << 20
_MASK_NOTE = "Attention with a mask tensor is timed as if every query saw every key."


def data_dependence(name: str) -> InputError:
    return InputError(
        f"{name} needs a tensor's values, and only shapes are traced. Replace what depends on data "
        "with fixed sizes, or pass the lengths that steer it as an integer tensor on the CPU."
    )


def as_meta(given: Any) -> Any:
    """Specs and arrays stand for tensors too."""
    if not isinstance(given, Spec | np.ndarray):
        return given
    dtype = getattr(torch, parse_dtype(given.dtype).numpy.name, None)
    if not isinstance(dtype, torch.dtype):
        raise InputError(f"torch has no {given.dtype}. Give another dtype.")
    return torch.empty(given.shape, dtype=dtype, device="meta")


class _WholeOp(torch.autograd.Function):  # type: ignore[misc]
    """One launch forwards, and one backwards that reads what `rows` says."""

    @staticmethod
    def forward(context: Any, note: Any, rows: Any, result: Any, *tensors: Any) -> Any:
        context.note, context.rows, context.tensors = note, rows, tensors
        made = result()
        note(rows(None, [made]))
        return made

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        gradients = [torch.empty_like(x) for x in context.tensors]
        context.note(context.rows(gradient, gradients))
        return None, None, None, *gradients


class OnMeta(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, note: Callable[[Row], None], notes: list[str]) -> None:
        super().__init__()
        self._note, self._notes = note, notes
        self._twins: Any = WeakTensorKeyDictionary()
        self._storages: dict[Any, Any] = {}
        self._known: Any = WeakTensorKeyDictionary()  # Values of small whole numbers, by twin.

    def twin(self, given: Any) -> Any:
        """A number on the CPU, such as an optimiser's count of steps, stays there."""
        if not isinstance(given, torch.Tensor) or given.is_meta:
            return given
        if not (given.ndim or given.requires_grad):
            return given
        if given not in self._twins:
            with torch._C._DisableTorchDispatch():
                own = given.untyped_storage()
                held = own, torch.UntypedStorage(own.nbytes(), device="meta")
                storage = self._storages.setdefault(own._cdata, held)[1]
                twin = torch.empty(0, dtype=given.dtype, device="meta")
                twin.set_(storage, given.storage_offset(), given.shape, given.stride())
                self._twins[given] = twin.requires_grad_(given.requires_grad)
                if not given.is_floating_point() and given.numel() <= _MOST_KNOWN_ELEMENTS:
                    self._known[twin] = given.clone()
        return self._twins[given]

    def _values(self, tree: Any) -> Any:
        """None unless those of all its tensors are known."""
        tensors = [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor) and x.is_meta]
        if not tensors or not all(x in self._known for x in tensors):
            return None
        return tree_map(lambda x: self._known.get(x, x) if isinstance(x, torch.Tensor) else x, tree)

    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name = getattr(func, "__name__", "")
        args, kwargs = tree_map(self.twin, (tuple(args), dict(kwargs or {})))
        known = self._values((args, kwargs)) if self._known else None
        if name in _READ_VALUES and args[0].is_meta:
            if known is None:
                raise data_dependence(name.strip("_") + "()")
            return func(*known[0], **known[1])
        if name == "scaled_dot_product_attention":
            return self._attention(*args, **kwargs)
        if name == "rms_norm":
            return self._rms_norm(*args, **kwargs)
        if name == "cpu" or (name == "to" and "cpu" in map(str, (*args[1:], kwargs.get("device")))):
            dtypes = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.dtype)]
            return args[0].to(*dtypes) if dtypes else args[0]
        if func is functional.multi_head_attention_forward:
            with self:  # Its attention is to be caught too.
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        result = func(*args, **kwargs)
        if known is not None and isinstance(result, torch.Tensor):
            with torch._C._DisableTorchDispatch():
                small = result.numel() <= _MOST_KNOWN_ELEMENTS
                if small and not (values := func(*known[0], **known[1])).is_meta:
                    self._known[result] = values
        elif self._known and name.rstrip("_") != name and args and name != "__get__":
            self._forget(name, args[0])
        return result

    def _forget(self, name: str, target: Any) -> None:
        """What is written in place from unknown values is unknown, and so are its views."""
        writes = not name.startswith("__") or name.startswith(("__i", "__setitem"))
        if writes and isinstance(target, torch.Tensor):
            own = target.untyped_storage()._cdata
            for tensor in [x for x in self._known if x.untyped_storage()._cdata == own]:
                del self._known[tensor]

    def _attention(
        self,
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: float = 0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        if attn_mask is not None and _MASK_NOTE not in self._notes:
            self._notes.append(_MASK_NOTE)

        def rows(gradient: Any, outputs: list[Any]) -> Row:
            def by_token(x: Any) -> Any:
                *outer, heads, tokens, depth = (1,) * (x.ndim < 3) + tuple(x.shape)
                with torch._C._DisableTorchDispatch():
                    return laid(x, prod(outer), tokens, heads, depth)

            tensors = [query, key, value] + [gradient] * (gradient is not None)
            kind = "Attention" + "Grad" * (gradient is not None)
            name = "attention" + "_backward" * (gradient is not None)
            reads, writes = (list(map(by_token, some)) for some in (tensors, outputs))
            return Row(name, kind, reads, writes, {"causal": bool(is_causal)})

        def result() -> Any:
            shape = *query.shape[:-1], value.shape[-1]
            if query.ndim != 4:
                return query.new_empty(shape)
            # As the fused kernels lay it out, so that putting the tokens first again is free.
            return query.new_empty(shape[0], shape[2], shape[1], shape[3]).transpose(1, 2).detach()

        return _WholeOp.apply(self._note, rows, result, query, key, value)

    def _rms_norm(self, input: Any, normalized_shape: Any, weight: Any = None, eps: Any = 0) -> Any:
        def rows(gradient: Any, outputs: list[Any]) -> Row:
            if gradient is None:
                return Row("rms_norm", "RmsNorm", [input, weight], outputs)
            return Row("rms_norm_backward", "RmsNormGrad", [gradient, input, weight], outputs)

        tensors = [input] + [weight] * (weight is not None)
        return _WholeOp.apply(self._note, rows, lambda: torch.empty_like(input), *tensors)
