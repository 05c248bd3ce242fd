import pytest
from pinned import FILE, TORCH_FILE, current, current_with_torch
from support import json_lines


def assert_unmoved(file, now):
    moved = [pair for pair in zip(json_lines(file.name), now, strict=True) if pair[0] != pair[1]]
    assert not moved, "if these should have changed, run tests/pinned.py"


def test_no_time_program_or_verdict_has_changed():
    now = current()
    assert len(now) > 400
    assert_unmoved(FILE, now)


def test_no_time_of_a_torch_module_has_changed():
    pytest.importorskip("torch")
    assert_unmoved(TORCH_FILE, current_with_torch())
