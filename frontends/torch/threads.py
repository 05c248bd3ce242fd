"""Brings into a recording the threads that its subject starts, and the tasks that it submits.

torch's modes belong to one thread, so the ops of any other would go unseen.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from ascendsim.configs.errors import InputError, SimError

_EVENT_WAIT = threading.Event.wait.__code__


class _Own(threading.local):
    is_recorded = False
    is_submitting = False  # A pool's workers outlive the recording, so only its tasks join.


class Threads:
    def __init__(self, modes: Callable[[], AbstractContextManager[None]]) -> None:
        self._modes, self._own = modes, _Own()
        self._started: list[threading.Thread] = []
        self._tasks: list[Future[Any]] = []
        self._refusals: list[SimError] = []

    @property
    def is_recorded(self) -> bool:
        """Of the thread that asks."""
        return self._own.is_recorded

    def _recorded(self, work: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        self._own.is_recorded = True
        try:
            with self._modes():
                return work(*args, **keywords)
        finally:
            self._own.is_recorded = False

    def _run_thread(self, run: Callable[[], None]) -> None:
        try:
            self._recorded(run)
        except SimError as refusal:  # It would only be printed, and the thread's ops left out.
            self._refusals.append(refusal)

    @contextmanager
    def _patched(self) -> Iterator[None]:
        start, submit = threading.Thread.start, ThreadPoolExecutor.submit
        await_notice, own = threading.Condition.wait, self._own

        def started(thread: threading.Thread) -> None:
            if own.is_recorded and not own.is_submitting:
                thread.run = partial(self._run_thread, thread.run)  # type: ignore[method-assign]
                self._started.append(thread)
            start(thread)

        def submitted(pool: Any, work: Any, /, *args: Any, **keywords: Any) -> Future[Any]:
            if not own.is_recorded:
                return submit(pool, work, *args, **keywords)
            own.is_submitting = True
            try:
                self._tasks.append(task := submit(pool, self._recorded, work, *args, **keywords))
            finally:
                own.is_submitting = False
            return task

        def waited(condition: threading.Condition, timeout: float | None = None) -> bool:
            is_woken = await_notice(condition, timeout)
            has_helpers = own.is_submitting or self._started or self._tasks
            # A notebook waits so for the thread that prints, which runs no op.
            is_flushing = sys._getframe(1).f_code is _EVENT_WAIT and timeout is not None
            if is_woken and own.is_recorded and not (has_helpers or is_flushing):
                raise InputError(
                    "it waits for a thread that was running before the call, whose ops cannot be "
                    "seen. Start the thread inside the function, or use a ThreadPoolExecutor."
                )
            return is_woken

        with (
            patch.object(threading.Thread, "start", started),
            patch.object(ThreadPoolExecutor, "submit", submitted),
            patch.object(threading.Condition, "wait", waited),
        ):
            yield

    def run(self, subject: Callable[[], Any]) -> Any:
        with self._patched():
            result = self._recorded(subject)
            wait(self._tasks)
        if self._refusals:
            raise self._refusals[0]
        if any(thread.is_alive() and not thread.daemon for thread in self._started):
            raise InputError("it returns while a thread that it started still runs. Join it first.")
        return result
