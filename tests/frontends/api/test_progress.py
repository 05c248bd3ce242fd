import pytest
from support import without_progress

from ascendsim.api import progress


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        ([1, 2, 3, 4], ""),
        ([1, 2, 3, 60], ""),  # The answer follows at once, so "100%" would tell nothing.
        ([6, 7, 12, 13], "summing: 25%\nsumming: 75%\n"),
    ],
)
def test_a_log_gets_a_line_every_five_seconds(monkeypatch, capsys, seconds, expected):
    clock = [0]
    monkeypatch.setattr(progress, "monotonic", lambda: clock[0])
    with progress.shown("summing") as update:
        for done, second in enumerate(seconds, 1):
            clock[0] = second
            update(done, 4)
    said = capsys.readouterr()
    assert (said.out, said.err) == ("", expected)
    assert without_progress(said.err + "error: it is 5% full.\n") == "error: it is 5% full.\n"
