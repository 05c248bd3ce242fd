"""The search over a kernel's sites, on times that are written out here."""

from ascendsim.ops.ir.sites import Choices
from ascendsim.simulator.search.descent import Descent, without_idle_changes
from ascendsim.simulator.search.trials import Outcome, Trials


def best_of(times):
    """`times` are by the values of the options a and b, which are both 1 in the kernel."""

    def timer(trials):
        return (Outcome(*[times[x.get("a", 1), x.get("b", 1)]] * 2, 0) for x in trials)

    options = [[{name: value} for value in (1, 2)] for name in "ab"]
    trials = Trials(timer, 1, 60, lambda done, total: None)
    Descent(trials, {"a": 1, "b": 1}, [], options).search(Choices())
    return without_idle_changes(trials, trials.best())


def test_two_changes_that_gain_only_together_are_found():
    assert best_of({(1, 1): 100, (2, 1): 100, (1, 2): 110, (2, 2): 50}) == {"a": 2, "b": 2}


def test_a_change_that_gains_nothing_is_dropped():
    assert best_of({(1, 1): 100, (2, 1): 100, (1, 2): 60, (2, 2): 60}) == {"b": 2}


def test_a_change_that_a_later_one_makes_idle_is_dropped():
    assert best_of({(1, 1): 10, (2, 1): 8, (1, 2): 5, (2, 2): 5}) == {"b": 2}
