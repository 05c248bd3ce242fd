"""torch's autocast leaves meta tensors alone, so its casts are made here, as on an accelerator."""

from __future__ import annotations

from typing import Any

import torch

from ascendsim.torch.rows import tensors_in, with_tensors

_NARROWED = """
    linear matmul __matmul__ __rmatmul__ mm bmm mv addmm addmv baddbmm einsum prelu conv1d conv2d
    conv3d conv_transpose1d conv_transpose2d conv_transpose3d scaled_dot_product_attention lstm gru
    rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
""".split()
_WIDENED = """
    softmax log_softmax layer_norm group_norm sum prod cumsum cumprod norm normalize exp expm1 log
    log2 log10 log1p pow __pow__ __rpow__ reciprocal rsqrt softplus cosine_similarity cross_entropy
    nll_loss mse_loss l1_loss smooth_l1_loss huber_loss kl_div binary_cross_entropy_with_logits
""".split()


def autocast(name: str, arguments: Any) -> Any:
    """The arguments of the torch function `name`, in the dtype that it then runs in."""
    kind = next(filter(torch.is_autocast_enabled, ("cpu", "cuda")), None)
    if kind is None or name not in _NARROWED + _WIDENED:
        return arguments
    dtype = torch.get_autocast_dtype(kind) if name in _NARROWED else torch.float32
    floats = {id(x): x for x in tensors_in(arguments) if x.is_meta and x.is_floating_point()}
    cast = {key: x.to(dtype) for key, x in floats.items()}
    return with_tensors(lambda x: cast.get(id(x), x), arguments)
