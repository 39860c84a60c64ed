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
from typing import Any

import pydantic

from turnstate.errors import ToolError

MAX_ITEMS = 1_000_000

_SCALARS = {str, int, float, bool, bytes, type(None)}
_COLLECTIONS: Any = (list, tuple, set, frozenset, deque, type({}.values()))
_BLOCKING = (Iterator, concurrent.futures.Future)


class Unfinished(Exception):
    """The work was given up part of the way through."""


def lazy_parts(value: Any) -> list[Any]:
    """The undone work in a value, at any depth, in order."""
    found, seen, stack = [], set(), [value]
    while stack:
        if type(part := stack.pop()) in _SCALARS or id(part) in seen:
            continue
        seen.add(id(part))
        if children := _children(part):
            stack += reversed(children.values())
        elif inspect.isawaitable(part) or isinstance(part, (AsyncIterator, *_BLOCKING)):
            found.append(part)
    return found


def finish_in_thread(value: Any, is_stopped: Callable[[], bool]) -> tuple[Any, bool]:
    """Do what needs no event loop. Returns the value, and whether it is finished."""
    while (parts := lazy_parts(value)) and any(map(_is_blocking, parts)):
        results = {}
        for part in filter(_is_blocking, parts):
            with _as_part_of_more(part, value):
                if isinstance(part, concurrent.futures.Future):
                    results[id(part)] = part.result()
                else:
                    results[id(part)] = _items(part, is_stopped)
        value = _with_results(value, results)
    return value, not parts


async def finish(value: Any) -> Any:
    while parts := lazy_parts(value):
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
    items: list[Any] = []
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
    items: list[Any] = []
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
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return {}


def _with_results(value: Any, results: Mapping[int, Any]) -> Any:
    """A copy of the value in which each lazy part, named by its `id`, has become its result."""
    if id(value) in results:
        return results[id(value)]
    old = _children(value)
    new = {key: _with_results(child, results) for key, child in old.items()}
    if all(new[key] is old[key] for key in old):
        return value
    if isinstance(value, (Mapping, *_COLLECTIONS)):
        return new if isinstance(value, Mapping) else list(new.values())
    finished = copy.copy(value)
    for name, child in new.items():
        object.__setattr__(finished, name, child)
    return finished
