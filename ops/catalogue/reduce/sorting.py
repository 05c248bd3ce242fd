"""topk and argsort. Runs are sorted in UB, and longer rows are then merged through global memory.

Both are stable: of equal values, the one with the lower index comes first.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ascendsim.configs.dtypes import DType
from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.common import UNARY, axis_keyword, enum_keyword
from ascendsim.ops.catalogue.move.parts import (
    UP_TO_32_BITS,
    axis_of,
    in_multiples,
    innermost,
    not_split,
    part,
    shape_of,
    transposed,
)
from ascendsim.ops.catalogue.reduce.records import RECORD, WAYS, SortRun, indices_in, values_in
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.op import (
    Call,
    Footprint,
    Geometry,
    InKernel,
    Keyword,
    MeaninglessCallError,
    Objection,
    Op,
    Page,
    Term,
    Warn,
    declare,
    everywhere,
)
from ascendsim.ops.ir.options import parse_count, parse_flag
from ascendsim.ops.ir.recipes import Emitter, Value
from ascendsim.ops.ir.tensors import (
    Indexed,
    Shape,
    SortedRuns,
    Spec,
    View,
    ceil_div,
    indexed,
    pad_rank,
    round_up,
    with_extent,
)

# The longest runs that are sorted in UB. Along an outer axis each element is a padded row.
ROW_RUN = 4096
COLUMN_RUN = 256
_MOST_INDEXED = 1 << 31
_MERGE_SORT_ROW_BYTES = 22 * 1024


def _delivered(emit: Emitter, call: Call, records: Value) -> tuple[Value, ...]:
    """The records themselves for a further merge, or else the indices and perhaps the values."""
    keywords, results = call.keywords, [records]
    if keywords["gives"] != "records":
        # An estimate: taking one half of each record is costed as a gather.
        extract = partial(emit.map, inputs=[records], mix="gather", costed_as=DType.INT32)
        results = [extract("indices", indices_in, dtype=DType.INT32)]
        if keywords["gives"] == "both":
            dtype = keywords["key_dtype"]
            decode = partial(values_in, dtype=dtype, descending=keywords["descending"])
            results.insert(0, extract("values", decode, dtype=dtype))
    return tuple(transposed(emit, x) if keywords["turns"] else x for x in results)


def _sort_runs(emit: Emitter, call: Call, x: Value) -> tuple[Value, ...]:
    keywords, (axis,) = call.keywords, emit.reduced
    routine = SortRun(
        keywords["run"], keywords["keep"], x.dtype, keywords["descending"], keywords["radix"]
    )
    index = emit.index(axis - len(x.shape), x.shape[axis])
    shape = with_extent(x.shape, axis, keywords["keep"])
    return _delivered(emit, call, emit.along_rows("sort", routine, [x, index], RECORD, shape, 1))


def _merge(emit: Emitter, call: Call, runs: Indexed) -> tuple[Value, ...]:
    """The load finds the tile's share of each run. An estimate: that search is taken as free."""
    loaded = emit.lookup(runs, [emit.index(-1, runs.shape[-1])], "runs")
    return _delivered(emit, call, emit.map("merge", None, [loaded], "sort", costed_as=DType.FP32))


def _footprint(at: Footprint) -> list[list[Term]]:
    held = at.buffer("input", at.call.dtype)
    if at.call.keywords["radix"]:
        rows, columns = pad_rank(at.tile[-2:], 2)
        return [[held, Term("temporary", 26 * rows * round_up(columns, 128))]]
    records = at.buffer("records", RECORD)
    return [[held, records, records._replace(name="merged records")]]


_DELIVERY = "gives key_dtype descending turns"
_SORT = part("the sort", UNARY, _sort_runs, _footprint, f"run keep radix {_DELIVERY}", fuses=False)
_MERGE = part("the merge", ("runs",), _merge, None, _DELIVERY, fuses=False)


def _sort(
    graph: Builder, x: View, dim: int, count: int, descending: bool, gives: str, radix: bool = False
) -> tuple[View, ...]:
    """The first `count` in order along `dim`: their indices, or with "both" their values too."""
    rank = len(x.shape)
    axis, length = dim % rank, x.shape[dim]
    dtypes = (x.dtype, DType.INT32) if gives == "both" else (DType.INT32,)
    results = tuple(graph.allocate(Spec(with_extent(x.shape, axis, count), d)) for d in dtypes)
    run = min(length, ROW_RUN if max(x.shape[axis + 1 :], default=1) == 1 else COLUMN_RUN)
    keep = min(run, count)
    place = partial(graph.place, key_dtype=x.dtype, descending=descending)
    sort = partial(
        place, _SORT, [x], space=x.shape, reduced=(axis,), run=run, keep=keep, radix=radix
    )
    if run == length:
        sort(results, gives=gives, turns=run > 1 and innermost(x) != axis)
        return results

    # Records lie with the sorted axis last, so that merges stream through them.
    order = [*(other for other in range(rank) if other != axis), axis]
    rows = x.permuted(order).shape[:-1]
    records = graph.allocate(Spec((*rows, length), RECORD))
    turns = innermost(x) != axis
    sort([records.permuted([order.index(a) for a in range(rank)])], gives="records", turns=turns)
    runs = _runs(keep, run, length, count)
    while True:
        merged = _merged_length(runs)
        source = indexed(records, range(rank - 1, rank), (merged,), runs=runs)
        if runs.end <= WAYS * runs.pitch:
            outputs = [result.permuted(order) for result in results]
            place(_MERGE, [source], outputs, source.shape, gives=gives, turns=turns)
            return results
        records = graph.allocate(Spec(source.shape, RECORD))
        place(_MERGE, [source], [records], source.shape, gives="records", turns=False)
        runs = _runs(runs.merged, runs.merged, merged, count)


def _runs(length: int, pitch: int, extent: int, count: int) -> SortedRuns:
    last = (ceil_div(extent, pitch) - 1) * pitch
    return SortedRuns(length, pitch, min(extent, last + length), WAYS, min(count, WAYS * length))


def _merged_length(runs: SortedRuns) -> int:
    before_last, last_length = divmod(runs.end - 1, runs.pitch)
    whole_groups, others = divmod(before_last, WAYS)
    return whole_groups * runs.merged + min(runs.merged, others * runs.length + last_length + 1)


def _fits_a_record(call: Call, device: Device) -> Iterator[Objection]:
    if call.dtype.size_bytes > 4:
        message = f"The hardware sorts keys of up to 32 bits, not {call.dtype}. Cast first."
        yield Objection("dtype", message, despite_force=True)
    shape, dim = call.tensors[0].shape, call.keywords["dim"]
    if any(extent > _MOST_INDEXED for extent in shape[-1 if dim is None else dim :][:1]):
        message = f"int32 cannot index a row of {shape}. Split the call."
        yield Objection("size", message, despite_force=True)


def _topk_geometry(call: Call) -> Geometry:
    shape, axis, k = shape_of(call), axis_of(call), call.keywords["k"]
    if k > shape[axis]:
        raise MeaninglessCallError(
            "attr", f"k is {k:,}, and axis {axis} has only {shape[axis]:,} elements. Lower it."
        )
    kept = with_extent(shape, axis, k)
    return Geometry((Spec(kept, call.dtype), Spec(kept, DType.INT32)), shape, (axis,))


def _topk(
    graph: Builder, x: View, k: int, dim: int | None, largest: bool, algo: str
) -> tuple[View, ...]:
    return _sort(graph, x, -1 if dim is None else dim, k, largest, "both", algo == "RADIX_SELECT")


def _topk_objections(call: Call, device: Device) -> Iterator[Objection]:
    yield from _fits_a_record(call, device)
    rank, dim = len(call.tensors[0].shape), call.keywords["dim"]
    if dim is not None and -rank <= dim < rank and dim % rank != rank - 1:
        yield Objection("attr", f"topk takes only the last axis, not dim {dim}. Transpose first.")
    has_radix = len(call.op.page.dtypes[device.architecture]) > 1
    if call.keywords["algo"] == "RADIX_SELECT" and not has_radix:
        yield Objection("attr", f"{device.product} has no RADIX_SELECT. Use MERGE_SORT.")
    if call.keywords["algo"] == "MERGE_SORT" and has_radix and call.dtype is not DType.FP32:
        message = f"MERGE_SORT takes fp32, not {call.dtype}. Cast first, or use algo=RADIX_SELECT."
        yield Objection("dtype", message)


def _topk_tile(call: Call, tile: Shape) -> Iterator[str]:
    if tile[-1] < (k := call.keywords["k"]):
        yield f"topk's page wants the tile at least k wide. Raise {tile[-1]} to {k}."
    if call.keywords["algo"] == "RADIX_SELECT":
        yield from not_split(call, tile, -1, shape_of(call)[-1])
    elif tile[-1] >= (limit := _MERGE_SORT_ROW_BYTES // DType.FP32.size_bytes):
        yield f"topk's page wants the tile under {limit:,} wide, not {tile[-1]:,}. Narrow it."


def _argsort_tile(call: Call, tile: Shape) -> Iterator[str]:
    return in_multiples(call, tile, axis_of(call), 32)


def _argsort_geometry(call: Call) -> Geometry:
    return Geometry((Spec(shape_of(call), DType.INT32),), shape_of(call), (axis_of(call),))


def _argsort(graph: Builder, x: View, dim: int | None, descending: bool) -> tuple[View, ...]:
    axis = -1 if dim is None else dim
    return _sort(graph, x, axis, x.shape[axis], descending, "indices")


def _argsort_objections(call: Call, device: Device) -> Iterator[Objection]:
    yield from _fits_a_record(call, device)
    if len(call.tensors[0].shape) == 4 and call.keywords["dim"] in (0, -4):
        yield Objection("attr", "argsort does not take axis 0 of 4. Reshape to 3 dimensions.")


def _at_most_the_valid(nominal: Call, held: Call, warn: Warn) -> Call:
    k = min(held.keywords["k"], held.tensors[0].shape[axis_of(held)])
    return replace(held, keywords={**held.keywords, "k": k})


_TOPK_DTYPES = everywhere("fp32", UP_TO_32_BITS.removesuffix(" fp32"))
declare(
    Op(
        name="topk", family="sort", operands=UNARY, kinds="fiu", geometry=_topk_geometry,
        page=Page(dtypes=_TOPK_DTYPES, tile_faults=_topk_tile), expand=_topk,
        objections=_topk_objections, in_kernel=InKernel(adjusted=_at_most_the_valid),
        keywords={
            "k": Keyword(None, parse_count, required=True),
            "dim": axis_keyword(None),
            "largest": Keyword(True, parse_flag),
            "algo": enum_keyword("MERGE_SORT", ("MERGE_SORT", "RADIX_SELECT")),
        },
    )
)  # fmt: skip
declare(
    Op(
        name="argsort", family="sort", operands=UNARY, kinds="fiu", geometry=_argsort_geometry,
        page=Page(dtypes=everywhere("fp16 fp32"), tile_faults=_argsort_tile), expand=_argsort,
        objections=_argsort_objections,
        # The page's signature says True, but what a script gets is the code's default.
        keywords={"dim": axis_keyword(None), "descending": Keyword(False, parse_flag)},
    )
)  # fmt: skip
