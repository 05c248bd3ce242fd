"""What the fullest die of a written step holds."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

from ascendsim.configs.dtypes import DType
from ascendsim.models.memory import OnDie
from ascendsim.models.served.training import copies_of
from ascendsim.models.served.writer import Writer
from ascendsim.ops.ir.tensors import ceil_div
from ascendsim.ops.ir.trace import Stored
from ascendsim.simulator.schedule.lifetimes import peak_bytes

_OPTIMISER_COPIES = 3  # In fp32: the weights, and Adam's two moments.


def tally(w: Writer, parts: Iterable[int]) -> Counter[str]:
    total = Counter[str]()
    for part, times in Counter(parts).items():
        total.update({key: n * times for key, n in w.held[part].items()})
    return total


def _touched(w: Writer) -> Mapping[int, list[tuple[Stored, ...]]]:
    by_part = defaultdict[int, list[tuple[Stored, ...]]](list)
    for launch in w.launches:
        by_part[launch.part].append(launch.reads + launch.writes)
    return by_part


def serving(w: Writer) -> list[OnDie]:
    """For each stage. The cache is that of all micro-batches."""
    touched, found = _touched(w), []
    sequences, each = ceil_div(w.asked.batch, w.layout.dp), w.asked.micro_batches(w.layout)[1]
    for course in w.pipeline.stages:
        held = tally(w, course.forward)
        own = [x for part in dict.fromkeys(course.forward) for x in touched[part]]
        found.append(OnDie(
            held["weights"], held["cache"] * sequences // each, peak_bytes(own, w.storages),
            held["unused pages"] * sequences // each, dispatch_buffer=w.dispatch_buffer_bytes,
        ))  # fmt: skip
    return found


def training(w: Writer) -> list[OnDie]:
    """For each stage. A micro-batch keeps all that its backward pass reads, until that has run."""
    touched, sizes, found = _touched(w), w.storages.size_bytes, []
    made = {x.storage for launch in w.launches if launch.part in w.backward for x in launch.writes}
    made -= w.storages.weights
    saved_bytes = {
        part: sum(sizes[n] for n in made & {x.storage for own in touched[undoing] for x in own})
        for part, undoing in w.backward.items()
    }
    passing = replace(w.storages, weights=w.storages.weights | made)
    for number, course in enumerate(w.pipeline.stages):
        held = tally(w, course.forward)
        in_flight = min(w.pipeline.micro_batches, w.layout.pp - number)
        kept_bytes = in_flight * sum(saved_bytes[part] for part in course.forward)
        working_bytes = max(peak_bytes(touched[part], passing) for part in set(course.backward))
        shares = sum(x.share for x in copies_of(w, held))
        found.append(OnDie(
            held["weights"], 0, kept_bytes + working_bytes, 0,
            DType.FP32.bytes_of(held["parameters"]),
            DType.FP32.bytes_of(shares) * (_OPTIMISER_COPIES - (w.dtype is DType.FP32)),
        ))  # fmt: skip
    return found
