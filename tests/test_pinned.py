from pinned import FILE, current
from support import json_lines


def test_no_time_or_program_has_changed():
    stored, now = json_lines(FILE.name), current()
    assert len(stored) > 250
    moved = [pair for pair in zip(stored, now, strict=True) if pair[0] != pair[1]]
    assert not moved, "if these should have changed, run tests/pinned.py"
