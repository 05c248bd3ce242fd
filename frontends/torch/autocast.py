"""torch's autocast leaves meta tensors alone, so its casts are made here, as torch_npu makes them.

The lists are those of torch_npu/csrc/aten/AutoCastOps.cpp, by the names that Python calls.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any
from unittest.mock import patch

import torch

from ascendsim.torch.rows import tensors_in, with_tensors

_NARROWED = frozenset("""
    _convolution convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d
    conv_transpose3d prelu addmm addmv addr matmul __matmul__ __rmatmul__ einsum mm mv linear addbmm
    baddbmm bmm chain_matmul linalg_multi_dot scaled_dot_product_attention lstm gru rnn_tanh
    rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
""".split())  # fmt: skip
_WIDENED = frozenset("""
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow __pow__
    __rpow__ softplus layer_norm native_layer_norm group_norm frobenius_norm nuclear_norm
    cosine_similarity poisson_nll_loss cosine_embedding_loss nll_loss cross_entropy
    hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss
    multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss
    binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp prod softmax log_softmax
    cumprod cumsum linalg_vector_norm linalg_matrix_norm sum norm normalize
""".split())  # fmt: skip
_PROMOTED = frozenset(
    "addcdiv addcmul atan2 bilinear cross dot grid_sample index_put tensordot scatter_add".split()
)
_CAST = _NARROWED | _WIDENED | _PROMOTED
_SWITCHED_OFF = (
    "An autocast that was made before the call is off, so it casts nothing here. With no GPU, "
    'torch switches autocast("cuda") off: open it inside the function, or use autocast("cpu").'
)


class Autocast:
    def __init__(self, notes: list[str]) -> None:
        self._notes = notes
        self._weights: dict[tuple[int, Any], tuple[Any, Any]] = {}  # Each, with its cast.

    def _note_if_off(self) -> None:
        if not torch.is_autocast_enabled("cpu") and _SWITCHED_OFF not in self._notes:
            self._notes.append(_SWITCHED_OFF)

    @contextmanager
    def for_any_accelerator(self) -> Iterator[None]:
        """Meanwhile the CPU's switch stands for all. It needs no such device to be present."""
        make, enter = torch.autocast.__init__, torch.autocast.__enter__

        def made(
            region: Any, device_type: str, dtype: Any = None, *args: Any, **named: Any
        ) -> None:
            if device_type in ("npu", "cuda", "meta"):
                device_type, dtype = "cpu", dtype or torch.float16
            make(region, device_type, dtype, *args, **named)

        def entered(region: Any) -> Any:
            if region.device == "cuda" and not region._enabled:
                self._note_if_off()
            return enter(region)

        torch.autocast_increment_nesting()
        if torch.autocast_decrement_nesting() and not torch.is_autocast_enabled("cuda"):
            self._note_if_off()
        with (
            patch.multiple(torch.autocast, __init__=made, __enter__=entered),
            patch.object(torch, "clear_autocast_cache", self._weights.clear),
        ):
            yield

    def arguments(self, name: str, given: Any) -> Any:
        """Those of the torch function `name`, in the dtype that it then runs in."""
        if name not in _CAST:
            return given
        kind = next(filter(torch.is_autocast_enabled, ("cpu", "cuda")), None)
        floats = {
            id(x): x
            for x in tensors_in(given)
            if x.is_meta and x.is_floating_point() and x.dtype != torch.float64
        }
        if kind is None or not floats:
            return given
        dtype = torch.get_autocast_dtype(kind) if name in _NARROWED else torch.float32
        if name in _PROMOTED:
            dtype = reduce(torch.promote_types, (x.dtype for x in floats.values()))
        cast = {key: self._cast(x, dtype) for key, x in floats.items()}
        return with_tensors(lambda x: cast.get(id(x), x), given)

    def _cast(self, x: Any, dtype: Any) -> Any:
        """A weight is narrowed once in each region."""
        is_weight = x.requires_grad and x.is_leaf and x.dtype == torch.float32
        if not (is_weight and torch.is_autocast_cache_enabled()):
            return x.to(dtype)
        if (id(x), dtype) not in self._weights:
            self._weights[id(x), dtype] = x, x.to(dtype)
        return self._weights[id(x), dtype][1]
