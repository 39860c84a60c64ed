"""Run a coroutine from code that is not async, or apart from the caller's event loop."""

import asyncio
import concurrent.futures
import os
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class _SharedLoop:
    """One loop for all sync callers, so that connections and async clients outlive a call."""

    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self.thread: threading.Thread | None = None

    def get(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                self.thread = threading.Thread(
                    target=self._loop.run_forever, name="turnstate", daemon=True
                )
                self.thread.start()
            return self._loop


_shared = _SharedLoop()
_background: set[concurrent.futures.Future[Any]] = set()


def run_blocking(work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Ctrl-C cancels the work, waits for it to wind down, and is then raised again."""
    if threading.current_thread() is _shared.thread:
        # An async tool called `run_sync`: the shared loop cannot wait for itself.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            return thread.submit(lambda: asyncio.run(work())).result()
    loop, has_ended = _shared.get(), threading.Event()
    tasks: list[asyncio.Task[T]] = []

    def start() -> None:
        tasks.append(loop.create_task(work()))
        tasks[0].add_done_callback(lambda _: has_ended.set())

    loop.call_soon_threadsafe(start)
    try:
        has_ended.wait()
    except BaseException:
        loop.call_soon_threadsafe(lambda: tasks[0].cancel())
        has_ended.wait()
        raise
    return tasks[0].result()


def on_shared_loop(work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
    """For work that must outlive the caller's event loop."""
    _background.add(future := asyncio.run_coroutine_threadsafe(work, _shared.get()))
    future.add_done_callback(_background.discard)
    return future
