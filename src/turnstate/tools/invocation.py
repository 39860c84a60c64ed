"""One call of a user's function, sync or async, that never blocks the event loop."""

import asyncio
import concurrent.futures
import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from turnstate.tools.declare import is_async

# How long a cancelled coroutine may take over its `finally` blocks.
_CLEANUP_SECONDS = 1.0


@dataclass(frozen=True, slots=True)
class Ending:
    value: Any = None
    exception: BaseException | None = None


class Invocation:
    """It can be watched from any event loop: a thread may outlive the one that started it."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.future: concurrent.futures.Future[Ending] = concurrent.futures.Future()
        self.future.set_running_or_notify_cancel()
        self._loop = asyncio.get_running_loop()
        self._task: asyncio.Task[Ending] | None = None
        if is_async(function):
            self._start_task(function)
        else:
            # Not a pool: a call must not queue behind others, nor a stuck one hold up the exit.
            run = contextvars.copy_context().run
            threading.Thread(target=run, args=(self._in_thread, function), daemon=True).start()

    @property
    def ending(self) -> Ending | None:
        return self.future.result() if self.future.done() else None

    async def wait(self, timeout: float | None, interrupt: "asyncio.Future[None] | None") -> None:
        watched: asyncio.Future[Any] = asyncio.wrap_future(self.future)
        try:
            await asyncio.wait(
                [watched, interrupt] if interrupt else [watched],
                timeout=timeout,
                return_when=asyncio.FIRST_COMPLETED,
            )
        finally:
            watched.cancel()

    def cancel(self) -> bool:
        """Only a coroutine can be cancelled. A thread runs on."""
        is_here = self._loop is asyncio.get_running_loop()
        return bool(self._task and is_here and self._task.cancel())

    async def stop(self) -> None:
        if self.cancel():
            await self.wait(_CLEANUP_SECONDS, None)

    def _start_task(self, function: Callable[[], Awaitable[Any]]) -> None:
        self._task = self._loop.create_task(_ending_of(function))
        self._task.add_done_callback(self._note_task)

    def _note_task(self, task: "asyncio.Task[Ending]") -> None:
        ending = Ending(exception=asyncio.CancelledError()) if task.cancelled() else task.result()
        self.future.set_result(ending)

    def _in_thread(self, function: Callable[[], Any]) -> None:
        try:
            value = function()
            if inspect.isawaitable(value):
                self._loop.call_soon_threadsafe(self._start_task, lambda: value)
                return
        except BaseException as exception:
            self.future.set_result(Ending(exception=exception))
        else:
            self.future.set_result(Ending(value))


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
