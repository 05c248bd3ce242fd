from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from ascendsim.ops.ir.products import product_of


def threads():
    """The fewest of any BLAS, since SciPy brings one of its own."""
    return min((x["num_threads"] for x in threadpool_info() if x["user_api"] == "blas"), default=0)


class Watching(np.ndarray):
    def __matmul__(self, other):
        self.threads = threads()
        return np.asarray(self) @ other


@pytest.fixture(autouse=True)
def _two_threads():
    with threadpool_limits(2, "blas"):
        if threads() != 2:
            pytest.skip("this BLAS has no threads to set")
        yield


@pytest.mark.parametrize(("batch", "size", "expected"), [(100, 128, 1), (1, 512, 2)])
def test_only_large_matrices_get_threads(batch, size, expected):
    left = np.ones((batch, size, size), np.float32).view(Watching)
    assert (product_of(left, np.ones((size, size), np.float32)) == size).all()
    assert left.threads == expected


def test_callers_on_several_threads_leave_the_user_s_limit_as_it_was():
    """The second caller tries to begin after the first, and to end after it too."""
    first_began, second_began = Event(), Event()

    class First(np.ndarray):
        def __matmul__(self, other):
            first_began.set()
            second_began.wait(0.2)
            return other

    class Second(np.ndarray):
        def __matmul__(self, other):
            second_began.set()
            return first.result()

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(product_of, np.eye(2).view(First), np.eye(2))
        first_began.wait()
        product_of(np.eye(2).view(Second), np.eye(2))
    assert threads() == 2
