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
# These are not split. Like a pointwise op, each makes one pass, so its bytes can stand for it.
STREAMING = """
    _add_relu _amp_foreach_non_finite_check_and_unscale _amp_update_scale as_strided_scatter
    batch_norm_backward_elemt batch_norm_backward_reduce batch_norm_elemt
    batch_norm_gather_stats_with_counts batch_norm_stats binomial bucketize channel_shuffle col2im
    complex cummax cummin _dirichlet_grad _embedding_bag_per_sample_weights_backward
    fractional_max_pool2d fractional_max_pool2d_backward fractional_max_pool3d _fused_adagrad
    _fused_sgd grid_sampler_2d grid_sampler_2d_backward grid_sampler_3d grid_sampler_3d_backward
    hardshrink_backward histogram im2col index_reduce isin linalg_cross logcumsumexp _logcumsumexp
    logit_backward _masked_scale masked_scatter masked_scatter_backward masked_select
    _masked_softmax _masked_softmax_backward max_unpool2d max_unpool3d multinomial nonzero_static
    poisson _prelu_kernel_backward put randperm repeat_interleave rrelu_with_noise _sample_dirichlet
    searchsorted segment_reduce _segment_reduce_backward softshrink_backward _standard_gamma
    _standard_gamma_grad _thnn_fused_gru_cell _thnn_fused_lstm_cell tril_indices triu_indices
    unfold_backward _unique _unique2 unique_consecutive unique_dim unique_dim_consecutive
    upsample_bicubic2d _upsample_bicubic2d_aa _upsample_bicubic2d_aa_backward
    upsample_bicubic2d_backward _upsample_bilinear2d_aa _upsample_bilinear2d_aa_backward
    _weight_norm_interface_backward
""".split()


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
_OWN: dict[str, Callable[..., Any]] = {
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
    if func.namespace == "fsdp":  # Its kernels are in Python, and the same for all devices.
        return partial(func._op_dk, _KEYS.CPU)
    if found := _OWN.get(name) or decomposition_table.get(func):
        return found
    if name.endswith(".out") and (plain := _OWN.get(name.removesuffix(".out"))):
        return partial(_into, plain)
    for key in _PORTABLE:
        if torch._C._dispatch_has_kernel_for_dispatch_key(name, key):
            return partial(func._op_dk, key)
    return None
