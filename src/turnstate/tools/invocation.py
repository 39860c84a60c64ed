"""One call of a user's function, sync or async, together with any work that it returns undone."""

import asyncio
import contextvars
import inspect
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from turnstate.support.threads import THREADS
from turnstate.tools import lazy
from turnstate.tools.declare import is_async

# How long a cancelled coroutine may take over its `finally` blocks.
_CLEANUP_SECONDS = 1.0
_POLL_SECONDS = 0.05


@dataclass(frozen=True, slots=True)
class Ending:
    value: Any = None
    exception: BaseException | None = None


def as_raised(value: object) -> BaseException | None:
    """Return the exception that a value is. Taken for a result, it would pass for a success."""
    if isinstance(value, type) and issubclass(value, BaseException):
        try:
            return value()
        except TypeError as error:  # As `raise` has it, for a class that needs arguments.
            return error
    return value if isinstance(value, BaseException) else None


class Invocation:
    """It can be watched from any event loop: a thread may outlive the one that started it."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.ending: Ending | None = None
        self._waiters: list[asyncio.Future[None]] = []
        self._loop = asyncio.get_running_loop()
        self._task: asyncio.Task[Ending] | None = None
        self._is_stopped = False
        self._threads: list[Future[Any]] = []
        """The futures that the function returned. It has not ended until all of them have."""
        self._context = contextvars.copy_context()
        if is_async(function):
            self._start_task(function)
        else:
            thread = THREADS.get().submit(self._context.run, self._in_thread, function)
            thread.add_done_callback(self._note_thread)

    async def wait(self, timeout: float | None, interrupt: "asyncio.Future[None] | None") -> None:
        loop = asyncio.get_running_loop()
        self._waiters.append(waiter := loop.create_future())
        wake = partial(_wake, waiter)
        timer = None if timeout is None else loop.call_later(timeout, wake)
        if interrupt:
            interrupt.add_done_callback(wake)
        try:
            if self.ending is None:
                await waiter
        finally:
            self._waiters.remove(waiter)
            if timer:
                timer.cancel()
            if interrupt:
                interrupt.remove_done_callback(wake)

    def cancel(self) -> bool:
        """Only a coroutine can be cancelled. A thread runs on, up to an iterator's next item."""
        self._is_stopped = True
        if not self._task or self._loop is not asyncio.get_running_loop():
            return False
        if _waits_for_thread(self._task):
            # Cancelled now, it would seem to have ended while its thread was still at work.
            self._loop.call_later(_POLL_SECONDS, self.cancel)
            return False
        return self._task.cancel()

    async def stop(self) -> None:
        if self.cancel():
            await self.wait(_CLEANUP_SECONDS, None)

    def _end(self, ending: Ending) -> None:
        if (error := as_raised(ending.value)) is not None:
            ending = Ending(exception=error)
        if at_work := next((thread for thread in self._threads if not thread.done()), None):
            at_work.add_done_callback(lambda _: self._end(ending))
            return
        self.ending = ending
        for waiter in list(self._waiters):
            with suppress(RuntimeError):  # Its event loop has closed.
                waiter.get_loop().call_soon_threadsafe(_wake, waiter)

    def _start_task(self, function: Callable[[], Awaitable[Any]]) -> None:
        self._task = self._loop.create_task(self._ending_of(function), context=self._context)
        self._task.add_done_callback(self._note_task)

    async def _ending_of(self, function: Callable[[], Awaitable[Any]]) -> Ending:
        try:
            return Ending(await lazy.finish(await function(), self._note_parts))
        except BaseException as exception:
            # Even SystemExit: one tool must not take the process and its other runs down.
            return Ending(exception=exception)

    def _note_parts(self, parts: list[Any]) -> None:
        self._threads += (part for part in parts if isinstance(part, Future))

    def _note_task(self, task: "asyncio.Task[Ending]") -> None:
        self._end(Ending(exception=asyncio.CancelledError()) if task.cancelled() else task.result())

    def _in_thread(self, function: Callable[[], Any]) -> tuple[Any, bool]:
        return lazy.finish_in_thread(function(), lambda: self._is_stopped, self._note_parts)

    def _note_thread(self, thread: Future[tuple[Any, bool]]) -> None:
        try:
            value, is_finished = thread.result()
            if is_finished:
                self._end(Ending(value))
            elif self._is_stopped:
                self._finish_on_loop(value)
            else:
                self._loop.call_soon_threadsafe(self._finish_on_loop, value)
        except BaseException as exception:
            self._end(Ending(exception=exception))

    def _finish_on_loop(self, value: Any) -> None:
        if self._is_stopped:
            self._end(Ending(exception=lazy.Unfinished("The call was stopped first.")))
        else:
            self._start_task(partial(lazy.finish, value, self._note_parts))


def _wake(waiter: "asyncio.Future[None]", _: object = None) -> None:
    if not waiter.done():
        waiter.set_result(None)


def _waits_for_thread(task: "asyncio.Task[Any]") -> bool:
    awaited: Any = task.get_coro()
    while inspect.iscoroutine(awaited):
        if awaited.cr_code is asyncio.to_thread.__code__:
            return True
        awaited = awaited.cr_await
    return False


async def call(function: Callable[[], Any], timeout: float | None = None) -> Ending:
    invocation = Invocation(function)
    try:
        await invocation.wait(timeout, None)
    finally:
        invocation.cancel()
    return invocation.ending or Ending(exception=TimeoutError())
