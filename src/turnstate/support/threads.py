"""Threads for blocking work.

The standard pool refuses new work once the main thread has ended, although other threads may still
be in the middle of a run. It also waits at exit for a call that is stuck.
"""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from turnstate.support.forks import PerProcess

T = TypeVar("T")

_IDLE_SECONDS = 5


class Threads(ThreadPoolExecutor):
    """Daemon threads that start on demand. Without a `limit`, no job waits for another.

    It inherits only because asyncio accepts no other type as a loop's default executor.
    """

    def __init__(self, name: str, limit: int | None = None) -> None:
        super().__init__()
        self._name, self._limit = name, limit
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()
        self._counting = threading.Lock()
        self._count = 0
        self._spare = 0
        """Idle threads less the jobs that wait for one."""

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        with self._counting:
            if self._spare > 0 or self._count == self._limit:
                self._spare -= 1
            else:
                threading.Thread(target=self._work, name=self._name, daemon=True).start()
                self._count += 1
        self._jobs.put((future := Future[T](), partial(fn, *args, **kwargs)))
        return future

    def _work(self) -> None:
        while True:
            try:
                self._do(*self._jobs.get(timeout=_IDLE_SECONDS))
            except Empty:
                with self._counting:
                    if self._spare > 0:
                        self._spare, self._count = self._spare - 1, self._count - 1
                        return

    def _do(self, future: Future[T], job: Callable[[], T]) -> None:
        report = None
        if future.set_running_or_notify_cancel():
            try:
                report = partial(future.set_result, job())
            except BaseException as error:
                report = partial(future.set_exception, error)
        # Before the report, so that the job that it leads to finds this thread free.
        with self._counting:
            self._spare += 1
        if report:
            report()


THREADS = PerProcess(partial(Threads, "turnstate-worker"))


async def in_thread(work: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.get_running_loop().run_in_executor(THREADS.get(), work, *arguments)
