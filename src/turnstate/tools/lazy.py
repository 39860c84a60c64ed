"""Finish the work that a function returned undone: an awaitable, an iterator, or a future.

Until that work is done, the function's return is no evidence that anything happened.
"""

import asyncio
import concurrent.futures
import copy
import dataclasses
import inspect
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import pydantic

from turnstate.errors import ToolError

MAX_ITEMS = 1_000_000

_SCALARS = {str, int, float, bool, bytes, type(None)}
_COLLECTIONS: Any = (list, tuple, set, frozenset, deque, type({}.values()), type({}.items()))
_BLOCKING = (Iterator, concurrent.futures.Future)


class Unfinished(Exception):
    """The work was given up part of the way through."""


class Collected(list[Any]):
    """A list that the function did not return itself. It was made of work left undone."""


OnParts = Callable[[list[Any]], None]
"""Hears of undone work before any of it is waited for."""


def lazy_parts(value: Any) -> list[Any]:
    """The undone work in a value, at any depth, in order."""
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
                if isinstance(part, concurrent.futures.Future):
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
    """A `ToolError` says that nothing happened, which one step of several cannot know."""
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
    if isinstance(part, concurrent.futures.Future):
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
    """A copy of the value in which each lazy part, named by its `id`, has become its result."""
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
