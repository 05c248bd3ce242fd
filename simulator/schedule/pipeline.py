"""Micro-batches through the stages of a pipeline."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from ascendsim.ops.ir.trace import Course, Pipeline

_ROUNDS_TO_SETTLE = 4  # Of as many micro-batches as there are stages.


class Span(NamedTuple):
    """Of one stage's work on one micro-batch, in one direction."""

    lead_us: float  # Its host prepares it, which needs no input.
    busy_us: float
    done_us: float  # From its start until the next stage has its result.


class Task(NamedTuple):
    stage: int
    parts: tuple[int, ...]
    start_us: float
    end_us: float


Spans = Callable[[tuple[int, ...]], Span]


def _turns(course: Course, ahead: int, count: int) -> deque[tuple[int, int]]:
    """Each a direction and a micro-batch. After its head start, a stage goes one forward and one
    backward in turn."""
    if not course.backward:
        return deque((1, n) for n in range(count))
    both = [(n, 1, n) for n in range(count)] + [(n + ahead + 0.5, -1, n) for n in range(count)]
    return deque((direction, n) for _, direction, n in sorted(both))


def pipelined(pipeline: Pipeline, span_of: Spans) -> list[Task]:
    stages, count = pipeline.stages, pipeline.micro_batches
    turns = [_turns(course, len(stages) - 1 - n, count) for n, course in enumerate(stages)]
    free_us, done_us, tasks = [0.0] * len(stages), dict[tuple[int, int, int], float](), list[Task]()
    while any(turns):
        before = len(tasks)
        for stage, (course, own) in enumerate(zip(stages, turns, strict=True)):
            while own:
                direction, number = own[0]
                source = stage - direction, direction, number
                if 0 <= source[0] < len(stages) and source not in done_us:
                    break
                own.popleft()
                backward = course.backward if number < count - 1 else course.last_backward
                span = span_of(parts := course.forward if direction > 0 else backward)
                start_us = max(free_us[stage] + span.lead_us, done_us.get(source, 0))
                free_us[stage] = start_us + span.busy_us
                done_us[stage, direction, number] = start_us + span.done_us
                tasks.append(Task(stage, parts, start_us, start_us + span.done_us))
        assert len(tasks) > before, "the stages of a pipeline wait for one another"
    for stage, course in enumerate(stages):
        if course.closing:
            start_us = max(free_us[stage], done_us[stage, -1, count - 1])
            tasks.append(
                Task(stage, course.closing, start_us, start_us + span_of(course.closing).done_us)
            )
    return tasks


def step_us_of(pipeline: Pipeline, span_of: Spans) -> float:
    stages, count = len(pipeline.stages), pipeline.micro_batches
    if pipeline.is_cyclic:  # Each micro-batch comes round again as soon as it has its tokens.
        spans = [span_of(course.forward) for course in pipeline.stages]
        round_trip_us = spans[0].lead_us + sum(x.done_us for x in spans)
        return max(round_trip_us, count * max(x.lead_us + x.busy_us for x in spans))

    def with_so_many(micro_batches: int) -> float:
        return max(
            x.end_us for x in pipelined(pipeline._replace(micro_batches=micro_batches), span_of)
        )

    if count <= (settled := _ROUNDS_TO_SETTLE * stages):
        return with_so_many(count)
    each_us = (with_so_many(settled) - with_so_many(settled - stages)) / stages
    return with_so_many(settled) + (count - settled) * each_us
