"""Run a coroutine from code that is not async, or apart from the caller's event loop."""

import asyncio
import atexit
import concurrent.futures
import inspect
import selectors
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, ParamSpec, TypeVar, cast

from turnstate.support.forks import PerProcess
from turnstate.support.threads import THREADS

P = ParamSpec("P")
T = TypeVar("T")
Work = Callable[[], Coroutine[Any, Any, T]]

BLOCKED_LOOPS: ContextVar[tuple[asyncio.AbstractEventLoop, ...]] = ContextVar("blocked", default=())
"""The event loops that stand still until the present work is done."""


def _new_loop() -> asyncio.AbstractEventLoop:
    # A forked child shares its parent's epoll, and would unregister the parent's sockets at exit.
    if hasattr(selectors, "PollSelector"):
        loop: asyncio.AbstractEventLoop = asyncio.SelectorEventLoop(selectors.PollSelector())
    else:
        loop = asyncio.new_event_loop()
    loop.set_default_executor(THREADS.get())
    return loop


class _Loop:
    """An event loop that outlives a call, so that connections and async clients do too."""

    def __init__(self) -> None:
        self._runner = asyncio.Runner(loop_factory=_new_loop)
        self._loop = self._runner.get_loop()
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()

    def run_here(self, work: Work[T]) -> T:
        self._leave_background()
        task = self._loop.create_task(work())
        try:
            self._runner.run(asyncio.wait([task]))
        except BaseException:
            let_fail_quietly(task)
            task.cancel()
            while not task.done():
                with suppress(SystemExit):
                    self._runner.run(asyncio.wait([task]))
            raise
        finally:
            # What a tool left running, such as a task of its own, goes on until the next call.
            if asyncio.all_tasks(self._loop):
                self.in_background()
        return task.result()

    def run_beside(self, work: Work[T]) -> T:
        loop, has_ended = self.in_background(), threading.Event()
        tasks: list[asyncio.Task[T]] = []

        blocked = asyncio.get_running_loop()

        def start() -> None:
            BLOCKED_LOOPS.set((*BLOCKED_LOOPS.get(), blocked))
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

    def in_background(self) -> asyncio.AbstractEventLoop:
        with self._starting:
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="turnstate", daemon=True)
                self._thread.start()
        return self._loop

    def close_if_idle(self) -> None:
        # Some libraries leave a loop of their own running, and then no other can run.
        if not (self._thread or self._loop.is_running() or asyncio._get_running_loop()):
            self._loop.run_until_complete(self._loop.shutdown_asyncgens())
            self._loop.close()

    def _serve(self) -> None:
        while True:
            # asyncio lets these two escape from a task. That task has them as its result too.
            with suppress(SystemExit, KeyboardInterrupt):
                return self._loop.run_forever()

    def _leave_background(self) -> None:
        if thread := self._thread:
            self._loop.call_soon_threadsafe(self._loop.stop)
            thread.join()
            self._thread = None


class _Loops:
    """A loop for each thread, so that one run cannot hold up another thread's."""

    def __init__(self) -> None:
        self._by_thread: dict[threading.Thread, _Loop] = {}
        self._lock = threading.Lock()

    def of_this_thread(self) -> _Loop:
        thread, loops = threading.current_thread(), self._by_thread
        with self._lock:
            if thread not in loops:
                # A server with a thread for each request keeps its connections this way.
                ended = next((other for other in loops if not other.is_alive()), None)
                loops[thread] = loops.pop(ended) if ended else _Loop()
            return loops[thread]

    def close_idle(self) -> None:
        with self._lock:
            for thread in list(self._by_thread):
                if thread is threading.current_thread() or not thread.is_alive():
                    self._by_thread.pop(thread).close_if_idle()


_own, _beside, _shared = PerProcess(_Loops), PerProcess(_Loops), PerProcess(_Loop)
_background: set[concurrent.futures.Future[Any]] = set()
atexit.register(lambda: _own.get().close_idle())


def run_blocking(work: Work[T]) -> T:
    """Run the work on the caller's thread or, if a loop is running there, on one beside it.

    Ctrl-C cancels the work, waits for it to wind down, and is then raised again.
    """
    if asyncio._get_running_loop():
        return _beside.get().of_this_thread().run_beside(work)
    return _own.get().of_this_thread().run_here(work)


def blocking(method: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    """Make an async method's `_sync` twin. It calls the method by name, so an override counts."""

    def twin(self: object, *args: Any, **kwargs: Any) -> Any:
        return run_blocking(partial(getattr(self, method.__name__), *args, **kwargs))

    twin.__name__, twin.__qualname__ = f"{method.__name__}_sync", f"{method.__qualname__}_sync"
    twin.__doc__ = f"`{method.__name__}`, for code that is not async."
    # `functools.wraps` would make mocks take the twin for an async method.
    vars(twin)["__signature__"] = inspect.signature(method)
    return cast(Callable[P, T], twin)


def on_shared_loop(work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
    """Start turnstate's own work on a loop that outlives the caller's."""
    future = asyncio.run_coroutine_threadsafe(work, _shared.get().in_background())
    _background.add(future)
    future.add_done_callback(_background.discard)
    return future


def let_fail_quietly(task: asyncio.Future[Any]) -> None:
    """Keep asyncio from logging its error as never retrieved. Whoever waits still gets it."""
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
