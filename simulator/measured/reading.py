"""Reads a table of measurements: our own format, or a profiler's."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from ascendsim.configs.errors import InputError, excerpt
from ascendsim.ops.ir.cube import MX_BLOCK
from ascendsim.ops.ir.form import COMPILED
from ascendsim.ops.ir.op import Argument, find_op
from ascendsim.ops.ir.options import parse_flag, parse_options
from ascendsim.ops.ir.tensors import Shape, Spec, ceil_div, pad_rank, spec
from ascendsim.simulator.measured.attributes import Given, attributes_for, check_used
from ascendsim.simulator.measured.communication import (
    collective_workload,
    expert_dies_of,
    sent_bytes_beside,
)
from ascendsim.simulator.measured.profiler import (
    COLLECTIVES,
    PROFILE_AGAIN,
    moved_bytes,
    off_core,
    profiled_workload,
    routing_of,
    was_compiled,
)
from ascendsim.simulator.measured.table import Table, column_key, durations, read_table
from ascendsim.simulator.measured.timers import COUNTER_COLUMNS, TIMERS_US, read_counters, timer_of
from ascendsim.simulator.measured.workload import Measurement, Workload
from ascendsim.simulator.schedule.code import code_ages_bytes

_BEYOND_ANY_L2_BYTES = 1e12
_OWN = ("op", "inputs", "dtypes", "attrs", "cores", "cache", "tile")
_OPTIONAL = ("timer", "opstate")  # No other title is taken for a slip of these.
_OPTIONS_IN_ATTRS = ("buffers", "l2_bypass", "inplace", "runtime", "grid")
_PROFILED = (
    "inputshapes",
    "inputdatatypes",
    "inputformats",
    "outputshapes",
    "outputdatatypes",
    "outputformats",
    "hf32eligible",
)
# What the two profilers, and their versions, call the same column.
_SYNONYMS = {
    "id": ("id", "opname", "name"),
    "time": ("medianus", "taskdurationus", "durationus"),
    "type": ("optype", "type"),
    "engine": ("tasktype", "acceleratorcore"),
    "blocks": ("blockdim", "blocknum"),
}
# Words in a title, and the column of our own format that they suggest.
_HINTS = {
    word: key
    for key, words in {
        "attrs": "attr attribute attributes kwargs keywords",
        "tile": "tile tiles tiling tileshape",
        "cores": "core cores blocks",
        "cache": "cache",
        "device": "device chip soc",
        "medianus": "median time duration latency measured mean us ms ns",
    }.items()
    for word in words.split()
}
_EXPECTED = (
    "the columns op, inputs, dtypes and median_us, or those of msprof's op_summary or torch_npu's "
    "kernel_details, with times in us"
)


def _is_header(keys: set[str]) -> bool:
    timed = bool(keys & set(_SYNONYMS["time"]))
    return {"op", "inputs", "dtypes"} <= keys or (
        timed and bool(keys & {*_SYNONYMS["type"], "name", "opname"})
    )


def _is_kernel(cells: Mapping[str, str]) -> bool:
    """Not a line of units or totals, which names no op and has no operands."""
    name = cells.get("op") or cells["type"]
    if not name and "op" not in cells and re.search(r"\d", cells["time"]):
        name = cells["id"]  # A profile of Level 0 has names, but no types.
    summary = re.fullmatch(r"((sub|grand)\W?)?totals?:?|[\u5408\u603b]\u8ba1|\W*", name.lower())
    return not summary or any(re.search(r"\d", cells.get(k, "")) for k in ("inputs", "inputshapes"))


def _check_titles(table: Table, wanted: Collection[str]) -> None:
    """A column that is left unread must not be one of ours under a slightly different title."""
    keys = set(map(column_key, table.titles))
    own = "op" in keys and "inputs" in keys
    absent = {key for key in wanted if key not in keys}
    absent -= {key for names in _SYNONYMS.values() if keys & set(names) for key in names}
    for title in (x for x in table.titles if column_key(x) not in (*wanted, *_OPTIONAL)):
        words = re.findall(r"[a-z]+", title.lower())
        meant = get_close_matches(column_key(title), absent, cutoff=0.8 if own else 0.9)
        meant += ["timer"] * (own and column_key(title).startswith("timer"))
        if own and len(words) <= 2:
            meant += [_HINTS[word] for word in words if _HINTS.get(word) in absent]
        if meant := [key for key in meant if key not in (*_SYNONYMS["id"], "source")]:
            known = "median_us, in microseconds" if meant[0] in _SYNONYMS["time"] else meant[0]
            raise InputError(
                f"{table.path}: the column {excerpt(title.strip())} would not be read. Rename it "
                f"to {known}; if it is something else, add that column or delete this one."
            )


def _check_stray_attributes(table: Table, calls: Iterable[tuple[str, str]]) -> None:
    """A column that is named after an attribute is not read, so `attrs` must have it too.

    `calls` are the op and the `attrs` of each kind of row.
    """
    titles = {column_key(title): title.strip() for title in table.titles}
    for op, attrs in dict.fromkeys(calls):
        names = *find_op(op).keywords, *_OPTIONS_IN_ATTRS, "scalar", "b_format", "dequant"
        for name in (x for x in names if column_key(x) in titles and x not in _OWN):
            if name not in _attributes(attrs):
                raise InputError(
                    f"{table.path}: the column {excerpt(titles[column_key(name)])} would not be "
                    f'read. Give it in the column attrs, as {{"{name}": ...}}; if it is something '
                    "else, rename it."
                )


def _sizes(text: str) -> Shape:
    # Outside brackets, the comma in 16,256 may be a spreadsheet's thousands mark.
    grouped = re.search(r"(?<!\d)[1-9]\d{0,2},\d{3}(?!\d)", text) and text.strip()[0] not in "(["
    parts = re.split(r"\s*[x*,\u00d7]\s*", text.lower().strip(" ()[]"))
    if grouped or not all(re.fullmatch(r"\d{1,15}(\.00?)?", part) for part in parts):
        raise InputError(f"cannot read {excerpt(text)} as sizes. Write 64x4096, with no grouping.")
    return tuple(int(part.partition(".")[0]) for part in parts)


def _attributes(text: str) -> dict[str, Any]:
    try:
        attributes = json.loads(text.lower() or "{}")
    except (ValueError, RecursionError):
        attributes = None
    if not isinstance(attributes, dict):
        raise InputError(f'attrs must be a JSON object such as {{"dim": -1}}, not {excerpt(text)}.')
    return {name: tuple(x) if isinstance(x, list) else x for name, x in attributes.items()}


def _block_scales(tensors: Sequence[Spec], attributes: Mapping[str, Any]) -> list[Spec]:
    a, b = (
        pad_rank(x.shape, 2)[-2:][:: -1 if attributes.get(f"{name}_trans") else 1]
        for name, x in zip("ab", tensors, strict=True)
    )
    pairs = ceil_div(a[1], 2 * MX_BLOCK)
    return [spec(shape, "fp8e8m0") for shape in ((a[0], pairs, 2), (pairs, b[1], 2))]


def own_workload(cells: Mapping[str, str]) -> Workload:
    op, attributes = find_op(cells["op"]), _attributes(cells.get("attrs", ""))
    shapes, dtypes = cells["inputs"].split(";"), cells["dtypes"].split(";")
    if len(shapes) != len(dtypes):
        raise InputError(f"it has {len(shapes)} inputs but {len(dtypes)} dtypes.")
    absent = [place for place, shape in enumerate(shapes) if place and not shape.strip()]
    pairs = (x for place, x in enumerate(zip(shapes, dtypes, strict=True)) if place not in absent)
    tensors = [spec(_sizes(shape), dtype) for shape, dtype in pairs]
    if op.family == "matmul" and len(tensors) > 1:
        attributes.pop("bias", None)  # It is the third input.
        tensors[1] = spec(tensors[1].shape, tensors[1].dtype, attributes.pop("b_format", "ND"))
        attributes |= _scales(str(attributes.pop("dequant", "")), tensors, attributes)
    needs_scales = "scale_a" in op.operands and "scale_a" not in op.optional
    if len(tensors) == 2 and needs_scales:  # Its block scales are not listed.
        tensors += _block_scales(tensors, attributes)
    operands: list[Argument] = [*tensors]
    for place in absent:
        operands.insert(place, None)
    if parse_flag("scalar", attributes.pop("scalar", False)):
        operands[-1] = 1
    is_compiled = parse_flag("compiled", attributes.pop("compiled", False))
    given = {name: attributes.pop(name, None) for name in _OPTIONS_IN_ATTRS}
    cache, cores = cells.get("cache", "").lower(), cells.get("cores")
    given |= {"cache": None if cache in ("", "unknown") else cache, "force": True}
    if cores and len(_sizes(cores)) > 1:
        raise InputError(f"cores is one number, such as 48, not {excerpt(cores)}.")
    options = parse_options(given | {"cores": _sizes(cores)[0] if cores else None})
    options = replace(options, form=COMPILED) if is_compiled else options
    tile = _sizes(cells["tile"]) if cells.get("tile") else ()
    workload = Workload(op.name, tuple(operands), tuple(sorted(attributes.items())), options, tile)
    try:
        hash(workload)
    except TypeError:
        raise InputError("attrs must hold only numbers, words and flat lists.") from None
    return workload


def _scales(dequant: str, tensors: list[Spec], attributes: Mapping[str, Any]) -> dict[str, Spec]:
    m = (1, 1, *tensors[0].shape)[-1 if attributes.get("a_trans") else -2]
    n = (1, 1, *tensors[1].shape)[-2 if attributes.get("b_trans") else -1]
    known = {"per_channel": ("scale", n), "per_token": ("token_scale", m)}
    kinds = [kind.strip() for kind in dequant.split("+") if kind]
    if not set(kinds) <= known.keys():
        raise InputError(
            f"dequant is per_channel, per_token or both with a +, not {excerpt(dequant)}."
        )
    return {known[kind][0]: spec((known[kind][1],), "fp32") for kind in kinds}


def _is_own(cells: Mapping[str, str]) -> bool:
    return "op" in cells and "inputs" in cells


def _reading(
    cells: Mapping[str, str], attributes: Mapping[str, Any]
) -> tuple[Workload | None, str, str]:
    """A row's workload or else why it has none, and what runs it if not the AI cores."""
    try:
        if _is_own(cells):
            workload = own_workload(cells)
            return workload, "", COLLECTIVES * bool(find_op(workload.op).collective)
        if off_core(cells) == COLLECTIVES:
            return collective_workload(cells, attributes), "", COLLECTIVES
        return profiled_workload(cells, attributes), "", ""
    except InputError as error:
        return None, str(error), "" if _is_own(cells) else off_core(cells)


def _launch(workload: Workload | None, cells: Mapping[str, str]) -> tuple[Hashable, float]:
    """A row's code, and the bytes that it moves. Our own rows are no sequence, and say `cache`."""
    if _is_own(cells):
        return None, _BEYOND_ANY_L2_BYTES
    return workload and workload.binary, moved_bytes(cells)


def read_measurements(path: Path, given: Sequence[Given] = ()) -> list[Measurement]:
    """Equal rows share one Workload. `given` are attributes for the rows of a profile."""
    wanted = {
        "device",
        "source",
        "hostus",
        *_OWN,
        *_PROFILED,
        *(k for keys in _SYNONYMS.values() for k in keys),
    }
    kinds: dict[tuple[str, ...], Mapping[str, str]] = {}
    rows, times, host_times, timers = [], [], [], []
    table = read_table(path, _is_header, _EXPECTED)
    _check_titles(table, wanted)
    counters: dict[str, list[tuple[int, str]]] = {
        key: [] for key in map(column_key, table.titles) if key in COUNTER_COLUMNS
    }
    sent_bytes = {} if "inputs" in map(column_key, table.titles) else sent_bytes_beside(path)
    for line, cells in table.rows({*wanted, *_OPTIONAL, *counters}):
        for name, keys in _SYNONYMS.items():
            cells[name] = next((cells[key] for key in keys if key in cells), "")
        if not _is_kernel(cells):
            continue
        own, cells["sentbytes"] = _is_own(cells), str(sent_bytes.get(cells["id"], ""))
        key = tuple(
            cells.get(k, "")
            for k in (
                _OWN if own else ("type", "engine", "blocks", "sentbytes", "opstate", *_PROFILED)
            )
        )
        kinds.setdefault(key, cells)
        identity = cells["id"] or f"line {line}", cells["op" if own else "type"]
        rows.append((*identity, cells.get("device", ""), cells.get("source", ""), key))
        times.append((line, cells["time"]))
        host_times.append((line, cells.get("hostus", "")))
        timers.append(timer_of(cells.get("timer", ""), f"{path}, line {line}"))
        for column, found in counters.items():
            found.append((line, cells[column]))
    if not rows:
        raise InputError(f"{path} has a header but no rows.")
    if not any(name for _, name, *_ in rows) and "op" not in cells:
        raise InputError(f"{path} has no op types or shapes, as at Level 0. {PROFILE_AGAIN}")
    measured = durations(table, times)
    for at, own_us in enumerate(durations(table, host_times)):
        timers[at] *= own_us is None  # What the row says replaces what is usual for its timer.
        if (host_us := own_us or TIMERS_US.get(timers[at])) and (whole_us := measured[at]):
            if host_us >= whole_us:
                raise InputError(
                    f"{path}, line {times[at][0]}: host_us must be below the time."
                    + f" With that timer it is {host_us} unless you give it." * bool(timers[at])
                )
            measured[at] = whole_us - host_us
    if was_compiled([name for name, *_ in rows], kinds.values()):
        kinds = {key: {**cells, "opstate": "static"} for key, cells in kinds.items()}
    routing = routing_of(kinds.values()) | expert_dies_of(kinds.values())
    known = {
        key: _reading(cells, routing | attributes_for(cells["type"], given))
        for key, cells in kinds.items()
    }
    calls = (
        (workload.op, kind.get("attrs", ""))
        for key, kind in kinds.items()
        if _is_own(kind) and (workload := known[key][0])
    )
    _check_stray_attributes(table, calls)
    launches = {key: _launch(known[key][0], cells) for key, cells in kinds.items()}
    ages = code_ages_bytes(launches[key] for *_, key in rows)
    measurements = [
        Measurement(row_id, name, device, source, time_us, *known[key], age, busy_us, timer)
        for (row_id, name, device, source, key), time_us, age, busy_us, timer in zip(
            rows, measured, ages, read_counters(table, counters, measured), timers, strict=True
        )
    ]
    check_used(given, measurements)
    return measurements
