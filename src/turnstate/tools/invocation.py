"""One call of a user's function, sync or async, that never blocks the event loop."""

import asyncio
import contextvars
import inspect
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from turnstate.tools.declare import is_async
from turnstate.tools.threads import run_in_thread

# How long a cancelled coroutine may take over its `finally` blocks.
_CLEANUP_SECONDS = 1.0


@dataclass(frozen=True, slots=True)
class Ending:
    value: Any = None
    exception: BaseException | None = None


class Invocation:
    """It can be watched from any event loop: a thread may outlive the one that started it."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.ending: Ending | None = None
        self._waiters: list[asyncio.Future[None]] = []
        self._loop = asyncio.get_running_loop()
        self._task: asyncio.Task[Ending] | None = None
        if is_async(function):
            self._start_task(function)
        else:
            run_in_thread(partial(contextvars.copy_context().run, self._in_thread, function))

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
        """Only a coroutine can be cancelled. A thread runs on."""
        is_here = self._loop is asyncio.get_running_loop()
        return bool(self._task and is_here and self._task.cancel())

    async def stop(self) -> None:
        if self.cancel():
            await self.wait(_CLEANUP_SECONDS, None)

    def _end(self, ending: Ending) -> None:
        self.ending = ending
        for waiter in list(self._waiters):
            with suppress(RuntimeError):  # Its event loop has closed.
                waiter.get_loop().call_soon_threadsafe(_wake, waiter)

    def _start_task(self, function: Callable[[], Awaitable[Any]]) -> None:
        self._task = self._loop.create_task(_ending_of(function))
        self._task.add_done_callback(self._note_task)

    def _note_task(self, task: "asyncio.Task[Ending]") -> None:
        self._end(Ending(exception=asyncio.CancelledError()) if task.cancelled() else task.result())

    def _in_thread(self, function: Callable[[], Any]) -> Callable[[], object]:
        try:
            value = function()
            if inspect.isawaitable(value):
                self._loop.call_soon_threadsafe(self._start_task, lambda: value)
                return lambda: None
        except BaseException as exception:
            return partial(self._end, Ending(exception=exception))
        return partial(self._end, Ending(value))


def _wake(waiter: "asyncio.Future[None]", _: object = None) -> None:
    if not waiter.done():
        waiter.set_result(None)


async def _ending_of(function: Callable[[], Awaitable[Any]]) -> Ending:
    try:
        return Ending(await function())
    except BaseException as exception:
        # Even SystemExit: one tool must not take the process and its other runs down.
        return Ending(exception=exception)


async def call(function: Callable[[], Any], timeout: float | None = None) -> Ending:
    invocation = Invocation(function)
    try:
        await invocation.wait(timeout, None)
    finally:
        invocation.cancel()
    return invocation.ending or Ending(exception=TimeoutError())
