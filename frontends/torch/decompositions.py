"""An op that the table lacks, as other torch ops."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch._refs.linalg
import torch._refs.nn.functional
from torch._decomp import decomposition_table

_KEYS = torch._C.DispatchKey
# Kernels that torch itself has written in other ops, for every device.
_PORTABLE = _KEYS.CompositeExplicitAutograd, _KEYS.CompositeExplicitAutogradNonFunctional


def _addbmm(x: Any, batch1: Any, batch2: Any, *, beta: float = 1, alpha: float = 1) -> Any:
    total = torch.bmm(batch1, batch2).sum(0)
    return total + x if beta else total


def _differences(x1: Any, x2: Any) -> Any:
    return x1.unsqueeze(-2) - x2.unsqueeze(-3)


def _cdist(x1: Any, x2: Any, p: float, compute_mode: int | None) -> Any:
    return torch.linalg.vector_norm(_differences(x1, x2), p, -1)


def _cdist_backward(gradient: Any, x1: Any, x2: Any, p: float, distances: Any) -> Any:
    return (_differences(x1, x2) * (gradient / distances).unsqueeze(-1)).sum(-2)


def _pdist(x: Any, p: float = 2) -> Any:
    pairs = x.new_empty(len(x) * (len(x) - 1) // 2, dtype=torch.int64)
    return torch.linalg.vector_norm(x[pairs] - x[pairs], p, -1)


def _embedding_renorm(table: Any, indices: Any, max_norm: float, norm_type: float) -> Any:
    rows = table[indices]
    lengths = torch.linalg.vector_norm(rows, norm_type, -1, keepdim=True)
    return table.index_put_((indices,), rows * (max_norm / lengths))


def _int8_weights(x: Any, weight: Any, scales: Any) -> Any:
    return x @ weight.to(x.dtype).T * scales


# Where torch has none. Only their shapes and launches count, so constant factors are left out.
_OWN = {
    "aten::addbmm": _addbmm,
    "aten::_cdist_forward": _cdist,
    "aten::_cdist_backward": _cdist_backward,
    "aten::_pdist_forward": _pdist,
    "aten::embedding_renorm_": _embedding_renorm,
    "aten::_weight_int8pack_mm": _int8_weights,
}


def _into(plain: Callable[..., Any], *args: Any, out: Any, **keywords: Any) -> Any:
    result = plain(*args, **keywords)
    return out.resize_(result.shape).copy_(result)


@cache
def decomposition_of(func: Any) -> Callable[..., Any] | None:
    name: str = func.name()
    if func.namespace == "prims":  # torch's decompositions end in these.
        return getattr(func, "impl_aten", None)
    if found := _OWN.get(name) or decomposition_table.get(func):
        return found  # type: ignore[no-any-return]
    if name.endswith(".out") and (plain := _OWN.get(name.removesuffix(".out"))):
        return partial(_into, plain)
    for key in _PORTABLE:
        if torch._C._dispatch_has_kernel_for_dispatch_key(name, key):
            return partial(func._op_dk, key)
    return None
