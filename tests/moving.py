"""Random calls of the ops that move, index, scan and sort, each with NumPy's answer."""

from typing import NamedTuple

import numpy as np
from support import PRODUCTS, numpy_dtype

import ascendsim as sim


class Case(NamedTuple):
    operands: list
    keywords: dict
    expected: list


def whole(rng, low, high):
    return int(rng.integers(low, high, endpoint=True))


def pick(rng, options):
    return options[rng.integers(len(options))]


def some_shape(rng, least=1, most=4):
    rank = whole(rng, least, most)
    outer = {1: 1, 2: 12, 3: 5, 4: 3, 5: 2}[rank]
    return (*(whole(rng, 1, outer) for _ in range(rank - 1)), pick(rng, (1, *range(1, 50, 3))))


def values(rng, shape, dtype):
    """Small whole numbers: sums of them are exact in any order, and ties are common."""
    return rng.integers(0 if dtype[0] in "ub" else -3, 4, shape).astype(numpy_dtype(dtype))


def tensor(rng, dtypes="fp32 fp16 bf16 int16 int32", least=1, most=4):
    return values(rng, some_shape(rng, least, most), pick(rng, dtypes.split()))


def like(rng, x, shape):
    return rng.integers(0, 4, shape).astype(x.dtype)


def some_dim(rng, x):
    return whole(rng, -x.ndim, x.ndim - 1)


def resized(shape, axis, extent):
    shape = list(shape)
    shape[axis] = extent
    return tuple(shape)


def indices(rng, shape, count):
    return rng.integers(0, count, shape).astype(pick(rng, ("int32", "int64")))


def window(rng, shape):
    starts = [whole(rng, 0, n - 1) for n in shape]
    extents = [whole(rng, 1, n - start) for n, start in zip(shape, starts, strict=True)]
    return starts, extents, tuple(slice(a, a + n) for a, n in zip(starts, extents, strict=True))


def transpose(rng):
    x = tensor(rng, "fp32 fp16 int8", most=3)
    first, second = some_dim(rng, x), some_dim(rng, x)
    return Case([x, first, second], {}, [x.swapaxes(first, second)])


def permute(rng):
    x = tensor(rng, "fp32 bf16 int64 bool", most=5)
    perm = rng.permutation(x.ndim).tolist()
    return Case([x, perm], {}, [x.transpose(perm)])


def concat(rng):
    x = tensor(rng, most=5)
    dim, count = some_dim(rng, x), pick(rng, (2, 3, 11))
    parts = [like(rng, x, resized(x.shape, dim, pick(rng, (1, 7, 7)))) for _ in range(count)]
    return Case(pick(rng, (parts, [parts])), {"dim": dim}, [np.concatenate(parts, dim)])


def reshape(rng):
    x = tensor(rng)
    shape = (-1, x.shape[0])
    return Case([x, shape], {}, [x.reshape(shape)])


def unsqueeze(rng):
    x = tensor(rng)
    dim = whole(rng, -x.ndim - 1, x.ndim)
    return Case([x, dim], {}, [np.expand_dims(x, dim)])


def view(rng):
    x = tensor(rng)
    starts, extents, cuts = window(rng, x.shape)
    if rng.random() < 0.5:
        return Case([x, x.shape, starts], {}, [x[tuple(slice(a, None) for a in starts)]])
    narrow = x[cuts].copy().view(np.uint8)
    return Case([x, extents, starts], {"dtype": "uint8"}, [narrow])


def assemble(rng, adds=False):
    out = tensor(rng)
    starts, extents, cuts = window(rng, out.shape)
    x, expected = like(rng, out, extents), out.copy()
    expected[cuts] = x + out[cuts] if adds else x
    return Case([x, starts, out], {}, [expected])


def expand_clone(rng):
    shape = some_shape(rng)
    x = values(rng, [pick(rng, (1, n)) for n in shape], pick(rng, ("fp32", "int8", "bool")))
    return Case([x, shape], {}, [np.broadcast_to(x, shape)])


def pad(rng):
    x = tensor(rng)
    added = [pick(rng, (0, 1, 9)) for _ in range(min(x.ndim, whole(rng, 1, 2)))]
    widths = [(0, 0)] * (x.ndim - len(added)) + [(0, n) for n in reversed(added)]
    expected = np.pad(x, widths, constant_values=7)
    return Case([x, [side for n in added for side in (0, n)]], {"value": 7}, [expected])


def fillpad(rng):
    x = tensor(rng, most=2)
    valid = [whole(rng, 0, n) for n in x.shape]
    expected, cuts = np.full_like(x, -9), tuple(map(slice, valid))
    expected[cuts] = x[cuts]
    return Case([x], {"value": -9, "valid_shape": valid}, [expected])


def interleave(rng):
    x = tensor(rng, "fp32 bf16 int8").repeat(2, -1)
    a, b = like(rng, x, x.shape), like(rng, x, x.shape)
    both = np.stack([a, b], -1).reshape(*x.shape[:-1], -1)
    return Case([a, b], {"device": "950pr"}, np.split(both, 2, -1))


def deinterleave(rng):
    case = interleave(rng)
    operands = pick(rng, (case.expected, [np.concatenate(case.expected, -1)]))
    return Case(operands, case.keywords, case.operands)


def gathermask(rng):
    x, mode = tensor(rng).repeat(4, -1), whole(rng, 1, 7)
    x = like(rng, x, x.shape)
    kept = x[..., mode - 1 :: 2] if mode < 3 else x[..., mode - 3 :: 4] if mode < 7 else x
    return Case([x, mode], {}, [kept])


def pack(rng):
    x = tensor(rng, "fp32 bf16 int64 int8")
    return Case([x], {}, [np.frombuffer(x.tobytes(), np.uint8)])


def unpack(rng):
    x = tensor(rng, "fp32 bf16 int64 int8", most=1)
    return Case([np.frombuffer(x.tobytes(), np.uint8), x.dtype], {}, [x])


def _places(index, dim):
    return tuple(resized(np.indices(index.shape), dim, index))


def gather(rng):
    x = tensor(rng)
    dim = some_dim(rng, x)
    shape = resized([whole(rng, 1, n) for n in x.shape], dim, whole(rng, 1, 20))
    index = indices(rng, shape, x.shape[dim])
    return Case([x, dim, index], {}, [x[_places(index, dim)]])


def index_select(rng):
    x = tensor(rng, most=3)
    dim = some_dim(rng, x)
    index = indices(rng, [whole(rng, 1, 7) for _ in range(whole(rng, 1, 2))], x.shape[dim])
    return Case([x, dim, index], {}, [np.take(x, index, dim)])


def paged_gather(rng, to_l1=False):
    size, blocks, columns = whole(rng, 1, 5), whole(rng, 1, 4), whole(rng, 1, 40)
    cache = rng.uniform(-9, 9, (size * blocks, columns)).astype(np.float32)
    table, at = np.int32([rng.permutation(blocks)]), indices(rng, [1, whole(rng, 1, 9)], len(cache))
    rows = cache.reshape(blocks, size, columns)[table[0]].reshape(cache.shape)[at[0]]
    kept = whole(rng, 1, columns) if to_l1 else columns
    return Case([cache, at, table, size], {"size": kept} if to_l1 else {}, [rows[:, :kept]])


def scatter(rng):
    x = tensor(rng, "fp32 int32 int8")
    dim, reduce = some_dim(rng, x), pick(rng, (None, "add", "multiply"))
    shape = [whole(rng, 1, n) for n in x.shape]
    if reduce:
        index = indices(rng, resized(shape, dim, whole(rng, 1, 9)), x.shape[dim])
    else:
        index = rng.random(shape).argsort(dim)
    src = pick(rng, (2, like(rng, x, [n + whole(rng, 0, 1) for n in index.shape])))
    expected = x.copy()
    for at in np.ndindex(index.shape):
        to, given = resized(at, dim, index[at]), src if isinstance(src, int) else src[at]
        old = expected[to].astype(np.float64)
        new = {None: given, "add": old + given, "multiply": old * given}[reduce]
        expected[to] = np.int64(new).astype(x.dtype)
    return Case([x, dim, index, src], {"reduce": reduce}, [expected])


def scatter_update(rng):
    b, s, d = whole(rng, 1, 4), whole(rng, 1, 4), whole(rng, 1, 40)
    x = values(rng, (5, 4, 1, d), pick(rng, ("bf16", "int32")))
    index, src = rng.permutation(20)[: b * s].reshape(b, s), like(rng, x, (b, s, 1, d))
    expected = x.copy()
    expected[index // 4, index % 4] = src
    if rng.random() < 0.5:
        x, src, expected = (array.reshape(-1, d) for array in (x, src, expected))
    return Case([x, -2, index, src], {}, [expected])


def index_add(rng):
    x = tensor(rng, most=5)
    dim, alpha = some_dim(rng, x), pick(rng, (1, -2))
    index = indices(rng, whole(rng, 1, 12), x.shape[dim])
    source, expected = like(rng, x, resized(x.shape, dim, len(index))), x.astype(np.float64)
    for at, row in zip(index, np.moveaxis(source.astype(np.float64), dim, 0), strict=True):
        np.moveaxis(expected, dim, 0)[at] += alpha * row
    return Case([x, dim, index, source], {"alpha": alpha}, [expected.astype(x.dtype)])


def index_put(rng):
    x, accumulate = tensor(rng), rng.random() < 0.5
    outer = x.shape[: whole(rng, 1, x.ndim)]
    flat = rng.integers(0, np.prod(outer), 15)
    places = np.unravel_index(flat if accumulate else np.unique(flat), outer)
    given, expected = like(rng, x, (len(places[0]), *x.shape[len(outer) :])), x.copy()
    for *at, row in zip(*places, given, strict=True):
        expected[tuple(at)] = row + expected[tuple(at)] if accumulate else row
    listed = [index.astype(pick(rng, ("uint8", "int16", "uint64"))) for index in places]
    operands = pick(rng, ([x, listed, given, accumulate], [x, *listed, given, accumulate]))
    return Case(operands, {}, [expected])


def cumsum(rng):
    x = tensor(rng)
    dim, floats = some_dim(rng, x), x.dtype.kind != "i"
    return Case([x, dim], {}, [x.astype(np.int64).cumsum(dim).astype(x.dtype if floats else "i8")])


def cumprod(rng):
    x = rng.choice([0.5, -1, 1, 2], some_shape(rng)).astype(np.float32)
    dim = some_dim(rng, x)
    return Case([x, dim], {}, [x.cumprod(dim)])


def stable_order(x, dim, descending):
    keys = x.astype(np.float64)
    return np.argsort(-keys if descending else keys, dim, kind="stable").astype(np.int32)


def argsort(rng):
    x, descending = tensor(rng, "fp16 fp32", most=3), rng.random() < 0.5
    dim = some_dim(rng, x)
    return Case([x, dim, descending], {}, [stable_order(x, dim, descending)])


def topk(rng):
    radix = {"device": "950pr", "algo": "RADIX_SELECT"}
    x, keywords = pick(rng, ((tensor(rng, "fp32"), {}), (tensor(rng, "int8 uint32 bf16"), radix)))
    k, largest = whole(rng, 1, x.shape[-1]), rng.random() < 0.5
    order = stable_order(x, -1, largest)[..., :k]
    return Case([x, k, -1, largest], keywords, [np.take_along_axis(x, order, -1), order])


CASES = {
    **{make.__name__: make for make in (
        transpose, permute, concat, reshape, unsqueeze, view, assemble, expand_clone, pad, fillpad,
        interleave, deinterleave, gathermask, pack, unpack, gather, index_select, scatter,
        scatter_update, cumsum, cumprod, argsort, topk,
    )},
    **dict.fromkeys(("index_add", "index_add_", "index_add_ub", "index_add__ub"), index_add),
    "atomic_add": lambda rng: assemble(rng, adds=True),
    "experimental.gather_in_ub": paged_gather,
    "experimental.gather_in_l1": lambda rng: paged_gather(rng, to_l1=True),
    "scatter_": scatter,
    "index_put_": index_put,
}  # fmt: skip


def random_settings(rng, op, case):
    """A device, a mode and, more often than not, a tile that leaves ragged edges."""
    settings = {
        "device": pick(rng, PRODUCTS),
        "exact": rng.random() < 0.5,
        "runtime": pick(rng, ("static", "pypto")),
        "force": rng.random() < 0.3,
        "buffers": pick(rng, (None, 1)),
        "cores": pick(rng, (None, 1, 3)),
    } | case.keywords
    if rng.random() < 0.7:
        rank = len(sim.check(op, *case.operands, **settings | {"force": False}).suggestion)
        settings["tile"] = (*(whole(rng, 1, 5) for _ in range(rank - 1)), whole(rng, 5, 32))
    return settings


def assert_outputs(result, expected):
    assert len(result.outputs) == len(expected)
    for actual, wanted in zip(result.outputs, expected, strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True)
