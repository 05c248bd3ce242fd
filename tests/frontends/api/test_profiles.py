"""Which profile a call belongs to."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest

import ascendsim as sim
from ascendsim import paddle


def work():
    paddle.exp([1.0])


def test_work_in_a_thread_joins_the_profile():
    with ThreadPoolExecutor(2) as pool:
        pool.submit(work).result()  # Its thread is older than the profile.
        with sim.profile(device="950dt") as profile:
            for future in [pool.submit(work) for _ in range(4)]:
                future.result()
        pool.submit(work).result()
    assert [result.device for result in profile.results] == ["950DT_9581"] * 4


def test_threads_keep_their_own_profiles():
    both_open = threading.Barrier(2)

    def own(device):
        with sim.profile(device=device) as profile:
            both_open.wait()
            work()
            both_open.wait()
        return [result.device for result in profile.results]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(own, ["a3", "950pr"])) == [["910_9391"], ["950PR_9589"]]


def test_a_thread_is_told_when_it_cannot_tell_its_profile():
    def submitting():
        with sim.profile(device="950dt") as profile, ThreadPoolExecutor(1) as inner:
            with pytest.warns(RuntimeWarning, match="copy_context"):
                inner.submit(work).result()
            inner.submit(copy_context().run, work).result()
        return [result.device for result in profile.results]

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(submitting).result() == ["950DT_9581"]
