"""Wait for a condition, or for the next item of a queue, without polling."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Waiters(Generic[T]):
    """Futures by key, each with a test of the news that it waits for.

    Any thread may wake a waiter on any event loop.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._by_key: dict[str, dict[asyncio.Future[T], Callable[[T], bool]]] = {}
        self._followers: dict[str, tuple[Callable[[T], None], ...]] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._by_key

    def waited_for(self) -> list[str]:
        with self._lock:
            return list(self._by_key)

    def add(self, key: str, is_awaited: Callable[[T], bool]) -> asyncio.Future[T]:
        """Return a future for the first news that passes the test. Cancel it to stop waiting."""
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        with self._lock:
            self._by_key.setdefault(key, {})[future] = is_awaited
        future.add_done_callback(partial(self._remove, key))
        return future

    @contextmanager
    def following(self, key: str) -> "Iterator[Mailbox[T]]":
        """Collect all news while the block lasts, which costs less than a future for each."""
        box = Mailbox[T]()
        put = partial(_on_loop, asyncio.get_running_loop(), box.put)
        with self._lock:
            self._followers[key] = (*self._followers.get(key, ()), put)
        try:
            yield box
        finally:
            with self._lock:
                if others := tuple(x for x in self._followers[key] if x is not put):
                    self._followers[key] = others
                else:
                    del self._followers[key]

    def tell(self, key: str, news: T, *, to_all: bool = False) -> None:
        for put in self._followers.get(key, ()):
            put(news)
        if key not in self._by_key:
            return
        with self._lock:
            waiting = list(self._by_key.get(key, {}).items())
        for future, is_awaited in waiting:
            if to_all or is_awaited(news):
                self._remove(key, future)
                _on_loop(future.get_loop(), _resolve, future, news)

    def _remove(self, key: str, future: asyncio.Future[T]) -> None:
        with self._lock:
            if (waiting := self._by_key.get(key)) is not None:
                waiting.pop(future, None)
                if not waiting:
                    del self._by_key[key]


def _on_loop(loop: asyncio.AbstractEventLoop, act: Callable[..., None], *given: Any) -> None:
    if asyncio._get_running_loop() is loop:
        act(*given)
        return
    with suppress(RuntimeError):  # The event loop has closed.
        loop.call_soon_threadsafe(act, *given)


def _resolve(future: asyncio.Future[T], value: T) -> None:
    if not future.done():
        future.set_result(value)


async def until_any(
    *waits: asyncio.Future[Any],
    unless: asyncio.Future[Any] | None = None,
    timeout: float | None = None,
) -> None:
    """Wait for the first of these, for `unless` or for the timeout. Then cancel the `waits`."""
    watched = [*waits, unless] if unless else waits
    try:
        await asyncio.wait(watched, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()


class Mailbox(deque[T]):
    """A queue with one reader and no bound. It makes fewer objects than `asyncio.Queue`."""

    _arrival: asyncio.Future[None] | None = None

    def put(self, item: T) -> None:
        self.append(item)
        self._announce()

    def put_first(self, item: T) -> None:
        self.appendleft(item)
        self._announce()

    def _announce(self) -> None:
        if self._arrival is not None and not self._arrival.done():
            self._arrival.set_result(None)

    def arrival(self) -> asyncio.Future[None]:
        """Return a future that is done at the next `put`. Cancelling it loses no item."""
        self._arrival = asyncio.get_running_loop().create_future()
        return self._arrival
