"""The processes behind `jobs`."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ascendsim.configs.errors import SimError

if TYPE_CHECKING:
    from concurrent.futures import Executor

MAX_JOBS = 256


def _end_with_parent() -> None:
    from multiprocessing import parent_process

    if parent := parent_process():
        parent.join()
        os._exit(1)


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    threading.Thread(target=_end_with_parent, daemon=True).start()


@contextmanager
def processes(jobs: int) -> Iterator[Executor | None]:
    if jobs == 1:
        yield None
        return
    from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

    pool = ProcessPoolExecutor(jobs, initializer=_start_worker)
    try:
        yield pool
    except BrokenExecutor as error:
        raise SimError(
            "a worker process was killed, perhaps for want of memory. Try fewer --jobs."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)
