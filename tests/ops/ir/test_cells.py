"""Histories from boxes, against a mark for every byte."""

import random

import numpy as np
import pytest

from ascendsim.configs.dtypes import DType
from ascendsim.ops.ir import cells
from ascendsim.ops.ir.cells import Touch
from ascendsim.ops.ir.dataflow import Places
from ascendsim.ops.ir.tensors import View, dense_strides
from ascendsim.simulator.schedule.dependences import dependences

SHAPES = [(6, 8, 10), (48, 10), (6, 80), (480,), (20, 24), (15, 32)]


def window(rng, shape):
    starts = tuple(rng.randrange(n) for n in shape)
    extents = tuple(rng.randint(1, n - at) for n, at in zip(shape, starts, strict=True))
    return View(shape, DType.FP16, "ND", 0, dense_strides(shape)).sliced(starts, extents)


def elements(view):
    index = np.indices(view.shape).reshape(len(view.shape), -1)
    return set((view.offset + np.array(view.strides) @ index).tolist())


def both_ways(seed, shapes):
    """Which touches must follow which, however indirectly: as found, and by their elements."""
    rng, touches = random.Random(seed), []
    for when in range(24):
        places = Places(np.array([rng.randrange(2)]), np.zeros(1, int))
        touches.append(
            Touch(window(rng, rng.choice(shapes)), places, np.array([when]), rng.random() < 0.4)
        )
    found, true = np.zeros((2, 24, 24), bool)
    found[tuple(dependences(touches, np.zeros(2, int)).T)] = True
    for a, first in enumerate(touches):
        for b, second in list(enumerate(touches))[a + 1 :]:
            clash = first.places.storages == second.places.storages and (
                first.writes or second.writes
            )
            true[a, b] = clash and bool(elements(first.view) & elements(second.view))
            assert first.view.may_overlap(second.view) or not true[a, b]
    for _ in range(5):
        found, true = found | found @ found, true | true @ true
    return found, true


@pytest.mark.parametrize("seed", range(20))
def test_boxes_of_one_shape_give_exactly_the_true_dependences(seed):
    np.testing.assert_array_equal(*both_ways(seed, [SHAPES[seed % 4]]))


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("most_cells", [1 << 38, 40])
def test_no_dependence_is_lost_between_shapes_or_in_coarse_cells(seed, most_cells, monkeypatch):
    monkeypatch.setattr(cells, "_MOST_CELLS", most_cells)
    found, true = both_ways(seed, SHAPES)
    assert not (true & ~found).any()
