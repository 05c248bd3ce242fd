"""Every op type of the table, on rows as a profile records them."""

import re
from functools import cache

import pytest
from library_rows import EXAMPLES, written

import ascendsim as sim
from ascendsim.simulator.measured.library.table import rules, type_key
from ascendsim.simulator.measured.profiler import profiled_workload
from ascendsim.simulator.measured.replay import predict


@cache
def predicted(workload, device):
    return predict(workload, sim.device(device), True)


def test_every_type_has_an_example():
    assert {type_key(example.type) for example in EXAMPLES} == rules().keys()


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.type)
def test_a_row_becomes_its_call_and_is_timed(example):
    workload = profiled_workload(example.cells)
    assert written(workload, re.findall(r"(\w+)=", example.call)) == example.call
    for device in ("a2", "950pr"):
        prediction = predicted(workload, device)
        assert prediction.time_us, prediction.skipped
