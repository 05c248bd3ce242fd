"""The kernels of gated-delta layers, and DeepSeek-V4's hyper-connections."""

from __future__ import annotations

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import need
from ascendsim.ops.ir.tensors import Spec, ceil_div
from ascendsim.simulator.measured.library.request import Request, Rules, read_as, shaped
from ascendsim.simulator.measured.workload import Workload


def _sequences(request: Request, tokens: int) -> int:
    """By the first list of whole numbers. It has an entry for each, and perhaps a 0 before them."""
    lists = [x.shape[0] for x in request.tensors if x.dtype.kind == "i"]
    if not lists or (lists[0] == tokens and lists[0] - 1 not in lists):
        return tokens
    return min(tokens, max(1, lists[0] - 1))


def _by_sequence(request: Request, sequences: int, *packed: Spec) -> list[Spec]:
    """From [tokens, ...] to [sequences, tokens of each, ...]."""
    tokens = packed[0].shape[0]
    need(all(x.shape[0] == tokens for x in packed), "its inputs differ in their tokens")
    if 1 < sequences < tokens:
        request.note("its sequences are equally long")
    return [read_as(x, (sequences, ceil_div(tokens, sequences), *x.shape[1:])) for x in packed]


def _causal_conv(request: Request) -> Workload:
    """A bias may follow x and the weight, and then comes the pool of all states."""
    x, weight, later = request.input(0, 2), request.input(1, 2), request.floats[2:]
    if len(x.shape) == 2:
        (x,) = _by_sequence(request, _sequences(request, x.shape[0]), x)
    bias, pools = ([y for y in later if len(y.shape) == rank] for rank in (1, 3))
    need(pools, "it has no states")
    state = read_as(pools[0], (x.shape[0], weight.shape[0] - 1, x.shape[-1]))
    return request.call("causal_conv1d", x, weight, state, *bias[:1])


def _delta_operands(request: Request, sequences: int) -> list[Spec]:
    """Its inputs begin with q, k, v, beta and the states."""
    packed = [request.input(place, rank) for place, rank in enumerate((3, 3, 3, 2))]
    q, k, v, beta = _by_sequence(request, sequences, *packed)
    pool, later = request.input(4, 4), request.floats[5:]
    need(all(len(x.shape) < 3 for x in later), "a decay for each column of k is not modelled")
    g = shaped(later[0], *packed[3].shape) if later else Spec(beta.shape, DType.FP32)
    return [q, k, v, read_as(g, beta.shape), beta, read_as(pool, (sequences, *pool.shape[1:]))]


def _recurrent(request: Request) -> Workload:
    """With drafts, it keeps the state after each token, since any may be the last one accepted."""
    operands = _delta_operands(request, _sequences(request, request.input(0, 3).shape[0]))
    every_state = operands[0].shape[1] > 1
    return request.call("recurrent_gated_delta_rule", *operands, every_state=every_state)


def _in_chunks(request: Request) -> Workload:
    sequences = request.input(4, 4).shape[0]
    return request.call("chunk_gated_delta_rule", *_delta_operands(request, sequences))


def _streams(x: Spec) -> Spec:
    return shaped(x, -1, *x.shape[-2:])


def _hc_pre(request: Request) -> Workload:
    weight, scale, base = (request.input(place, 1) for place in (1, 2, 3))
    request.note("it balances its weights in 20 iterations")
    return request.call("hc_pre", _streams(request.input(0, 3)), weight, scale, base, iterations=20)


def _hc_post(request: Request) -> Workload:
    x = _streams(request.input(1, 3))
    tokens, streams, hidden = x.shape
    y, post = shaped(request.input(0), tokens, hidden), shaped(request.input(2), tokens, streams)
    return request.call("hc_post", y, x, post, shaped(request.input(3), tokens, streams, streams))


RULES: Rules = {
    "CausalConv1d": _causal_conv,
    "RecurrentGatedDeltaRule": _recurrent,
    "ChunkGatedDeltaRule": _in_chunks,
    "HcPre": _hc_pre,
    "HcPost": _hc_post,
}
