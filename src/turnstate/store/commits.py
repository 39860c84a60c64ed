"""Commit the writes of many runs together, so that they share one sync to disk."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from typing import Any, NamedTuple, TypeVar

from turnstate.store.database import Database, Execute

T = TypeVar("T")

# Other processes, and the renewal of leases, wait for a whole transaction.
_MOST_WRITES = 32


class _Write(NamedTuple):
    work: Callable[..., Any]
    arguments: tuple[Any, ...]
    alone: Callable[[], Any]


class _Group(NamedTuple):
    writes: list[_Write]
    results: "asyncio.Future[list[Any] | None]"


class Commits:
    """A write joins those that wait for the database's thread. None waits for others to come."""

    def __init__(self, database: Database, threads: Executor) -> None:
        self._database, self._threads = database, threads
        self._joining = threading.RLock()
        self._open: _Group | None = None

    async def write(self, work: Callable[..., T], *arguments: Any, **options: Any) -> T:
        """`Database.run`, for work that does no harm if it is done twice."""
        loop = asyncio.get_running_loop()
        alone = partial(self._database.run, work, *arguments, **options)
        if self._database.threads == 1:
            group, place = self._join(loop, _Write(work, arguments, alone))
            if results := await asyncio.shield(group.results):
                return results[place]  # type: ignore[no-any-return]
        return await loop.run_in_executor(self._threads, alone)

    def _join(self, loop: asyncio.AbstractEventLoop, write: _Write) -> tuple[_Group, int]:
        with self._joining:
            group = self._open
            if group and group.results.get_loop() is loop and len(group.writes) < _MOST_WRITES:
                group.writes.append(write)
                return group, len(group.writes) - 1
            writes = [write]
            results = loop.run_in_executor(self._threads, self._commit, writes)
            group = _Group(writes, results)
            self._open = group if writes else None  # An executor may have done it already.
            return group, 0

    def _commit(self, waiting: list[_Write]) -> list[Any] | None:
        """None if nothing was written. Each then goes alone, and so gets its own error or none."""
        with self._joining:
            writes, waiting[:] = waiting[:], []
            if self._open and self._open.writes is waiting:
                self._open = None
        if len(writes) == 1:
            return [writes[0].alone()]
        try:
            return self._database.run(_do_all, writes, patience=0)
        except Exception:
            return None


def _do_all(execute: Execute, writes: list[_Write]) -> list[Any]:
    return [write.work(execute, *write.arguments) for write in writes]
