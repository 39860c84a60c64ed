"""Commit the writes of many runs together, so that they share one sync to disk."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

from turnstate.store.database import Database, Execute

T = TypeVar("T")

# Other processes, and the renewal of leases, wait for a whole transaction.
_MOST_WRITES = 32


@dataclass(slots=True)
class _Write:
    work: Callable[..., Any]
    arguments: tuple[Any, ...]
    alone: Callable[[], Any]
    is_wanted: bool = True
    result: Any = None


class _Group(NamedTuple):
    writes: list[_Write]
    is_committed: "asyncio.Future[bool]"


class Commits:
    """A write joins those that wait for the database's thread. None waits for others to come."""

    def __init__(self, database: Database, threads: Executor) -> None:
        self._database, self._threads = database, threads
        self._joining = threading.RLock()
        self._open: _Group | None = None

    async def write(self, work: Callable[..., T], *arguments: Any, **options: Any) -> T:
        """Do as `Database.run` does, for work that does no harm if it is done twice."""
        loop = asyncio.get_running_loop()
        alone = partial(self._database.run, work, *arguments, **options)
        if self._database.threads == 1:
            write = _Write(work, arguments, alone)
            try:
                if await asyncio.shield(self._join(loop, write).is_committed):
                    return write.result  # type: ignore[no-any-return]
            finally:
                write.is_wanted = False  # Its caller may have been cancelled before its turn.
        return await loop.run_in_executor(self._threads, alone)

    def _join(self, loop: asyncio.AbstractEventLoop, write: _Write) -> _Group:
        with self._joining:
            group = self._open
            if group and group.is_committed.get_loop() is loop and len(group.writes) < _MOST_WRITES:
                group.writes.append(write)
                return group
            writes = [write]
            group = _Group(writes, loop.run_in_executor(self._threads, self._commit, writes))
            self._open = group if writes else None  # An executor may have done it already.
            return group

    def _commit(self, waiting: list[_Write]) -> bool:
        """Commit a group. Return False if that failed, so that each write then goes alone."""
        with self._joining:
            writes, waiting[:] = [write for write in waiting if write.is_wanted], []
            if self._open and self._open.writes is waiting:
                self._open = None
        if len(writes) == 1:
            writes[0].result = writes[0].alone()
        elif writes:
            try:
                self._database.run(_do_all, writes, patience=0)
            except Exception:
                return False
        return True


def _do_all(execute: Execute, writes: list[_Write]) -> None:
    for write in writes:
        write.result = write.work(execute, *write.arguments)
