"""One call of a user's function, sync or async, together with any work that it returns undone.

Undone work is an awaitable, an iterator or a future. Until it is done, the function's return is no
evidence that anything happened.
"""

import asyncio
import contextvars
import copy
import dataclasses
import inspect
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import pydantic

from turnstate.errors import ToolError
from turnstate.support.threads import THREADS
from turnstate.support.waiters import until_any
from turnstate.tools.declare import is_async

# How long a cancelled coroutine may take over its `finally` blocks.
_CLEANUP_SECONDS = 1.0
_POLL_SECONDS = 0.05


MAX_ITEMS = 1_000_000

_SCALARS = {str, int, float, bool, bytes, type(None)}
_COLLECTIONS: Any = (list, tuple, set, frozenset, deque, type({}.values()), type({}.items()))
_BLOCKING = (Iterator, Future)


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
        self._ended = Future[None]()
        self._ended.set_running_or_notify_cancel()  # So that no waiter who gives up can cancel it.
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
        if self.ending is None:
            await until_any(asyncio.wrap_future(self._ended), unless=interrupt, timeout=timeout)

    def cancel(self) -> bool:
        """Cancel the call if it is a coroutine. A thread runs on, to an iterator's next item."""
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
        self._ended.set_result(None)

    def _start_task(self, function: Callable[[], Awaitable[Any]]) -> None:
        self._task = self._loop.create_task(self._ending_of(function), context=self._context)
        self._task.add_done_callback(self._note_task)

    async def _ending_of(self, function: Callable[[], Awaitable[Any]]) -> Ending:
        try:
            return Ending(await finish(await function(), self._note_parts))
        except BaseException as exception:
            # Even SystemExit: one tool must not take the process and its other runs down.
            return Ending(exception=exception)

    def _note_parts(self, parts: list[Any]) -> None:
        self._threads += (part for part in parts if isinstance(part, Future))

    def _note_task(self, task: "asyncio.Task[Ending]") -> None:
        self._end(Ending(exception=asyncio.CancelledError()) if task.cancelled() else task.result())

    def _in_thread(self, function: Callable[[], Any]) -> tuple[Any, bool]:
        return finish_in_thread(function(), lambda: self._is_stopped, self._note_parts)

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
            self._end(Ending(exception=Unfinished("The call was stopped first.")))
        else:
            self._start_task(partial(finish, value, self._note_parts))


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


class Unfinished(Exception):
    """The work was given up part of the way through."""


class Collected(list[Any]):
    """A list that the function did not return itself. It was made of work left undone."""


OnParts = Callable[[list[Any]], None]
"""Hears of undone work before any of it is waited for."""


def lazy_parts(value: Any) -> list[Any]:
    """Return the undone work in a value, at any depth, in order."""
    found, stack = [], [value]
    seen: dict[int, Any] = {}  # It keeps each part alive, so that no id is used twice.
    while stack:
        if type(part := stack.pop()) in _SCALARS or id(part) in seen:
            continue
        seen[id(part)] = part
        if children := _children(part):
            stack += reversed(children.values())
        elif inspect.isawaitable(part) or isinstance(part, (AsyncIterator, *_BLOCKING)):
            found.append(part)
    return found


def finish_in_thread(
    value: Any, is_stopped: Callable[[], bool], on_parts: OnParts
) -> tuple[Any, bool]:
    """Do what needs no event loop. Returns the value, and whether it is finished."""
    while (parts := lazy_parts(value)) and any(map(_is_blocking, parts)):
        on_parts(parts)
        results = {}
        for part in filter(_is_blocking, parts):
            with _as_part_of_more(part, value):
                if isinstance(part, Future):
                    results[id(part)] = part.result()
                else:
                    results[id(part)] = _items(part, is_stopped)
        value = _with_results(value, results)
    return value, not parts


async def finish(value: Any, on_parts: OnParts) -> Any:
    while parts := lazy_parts(value):
        on_parts(parts)
        results = {}
        for part in parts:
            with _as_part_of_more(part, value):
                results[id(part)] = await _result(part)
        value = _with_results(value, results)
        await asyncio.sleep(0)
    return value


def _is_blocking(part: Any) -> bool:
    return isinstance(part, _BLOCKING) and not inspect.isawaitable(part)


@contextmanager
def _as_part_of_more(part: Any, whole: Any) -> Iterator[None]:
    """Turn one step's `ToolError` into `Unfinished`: other steps may have had an effect."""
    try:
        yield
    except ToolError as error:
        if part is whole and not isinstance(part, Iterator | AsyncIterator):
            raise
        raise Unfinished("One step of the result declined.") from error


def _add(items: list[Any], item: Any) -> None:
    if len(items) == MAX_ITEMS:
        raise Unfinished(f"An iterator may yield {MAX_ITEMS:,} items at most.")
    items.append(item)


def _items(iterator: Iterator[Any], is_stopped: Callable[[], bool]) -> list[Any]:
    items = Collected()
    while not is_stopped():
        try:
            _add(items, next(iterator))
        except StopIteration:
            return items
    raise Unfinished("The call was stopped before its iterator ended.")


async def _result(part: Any) -> Any:
    if isinstance(part, Future):
        return await asyncio.wrap_future(part)
    if inspect.isawaitable(part):
        return await part
    items = Collected()
    async for item in part if isinstance(part, AsyncIterator) else _as_async(part):
        _add(items, item)
        await asyncio.sleep(0)  # Or a timeout could never fire.
    return items


async def _as_async(iterator: Iterator[Any]) -> AsyncIterator[Any]:
    for item in iterator:
        yield item


def _children(value: Any) -> dict[Any, Any]:
    if isinstance(value, _COLLECTIONS):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, pydantic.BaseModel):
        return vars(value) | (value.model_extra or {})
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    # Any other object may hold a file or a cursor, which is not ours to read to its end.
    attributes = getattr(value, "__dict__", {})
    return {name: held for name, held in attributes.items() if _is_unstarted(held)}


def _is_unstarted(value: Any) -> bool:
    return inspect.iscoroutine(value) and inspect.getcoroutinestate(value) == inspect.CORO_CREATED


def _with_results(value: Any, results: Mapping[int, Any]) -> Any:
    """Return a copy of the value with each lazy part, named by its `id`, as its result."""
    if id(value) in results:
        return results[id(value)]
    old = _children(value)
    new = {key: _with_results(child, results) for key, child in old.items()}
    if all(new[key] is old[key] for key in old):
        return value
    if isinstance(value, (Mapping, *_COLLECTIONS)):
        return new if isinstance(value, Mapping) else Collected(new.values())
    finished = copy.copy(value)
    for name, child in new.items():
        if isinstance(finished, pydantic.BaseModel) and name in (finished.model_extra or ()):
            setattr(finished, name, child)
        else:
            object.__setattr__(finished, name, child)
    return finished
