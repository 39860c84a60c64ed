"""A store on a SQL database. Its I/O runs in threads, and so serves any event loop."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from turnstate.errors import StoreError
from turnstate.journal.records import Record, Started
from turnstate.store import tables
from turnstate.store.base import KeyHolder, Lease, Query, RunSummary, Store
from turnstate.store.database import Database
from turnstate.store.keeper import Keeper, beat_seconds
from turnstate.support.forks import PerProcess
from turnstate.support.logs import logged, warn
from turnstate.support.threads import Threads

T = TypeVar("T")

# Enough to replace a dead connection. The keeper sees to a release that takes longer.
_RELEASE_SECONDS = 0.5
_BEATS_TO_LISTEN = 3


class _Process:
    """What cannot cross a fork."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self.keeper = Keeper(database)
        self.threads = Threads("turnstate-store", database.threads)


class SqlStore(Store):
    def __init__(self, make_database: Callable[[], Database]) -> None:
        self._make_database = make_database
        self._processes = PerProcess(lambda: _Process(make_database()))
        self._processes.get()  # A malformed URL is refused now.

    @property
    def _process(self) -> _Process:
        return self._processes.get()

    def _in_thread(self, work: Callable[[], T]) -> "asyncio.Future[T]":
        return asyncio.get_running_loop().run_in_executor(self._process.threads, work)

    def _run(self, work: Callable[..., T], *arguments: Any, **options: Any) -> "asyncio.Future[T]":
        return self._in_thread(partial(self._process.database.run, work, *arguments, **options))

    async def _acquire(self, work: Callable[..., T], lease: Lease, *arguments: Any) -> T:
        keeper = self._process.keeper
        if keeper.unreleased:
            with logged("run_not_released", StoreError):
                await self._in_thread(keeper.release_overdue)
        try:
            acquired = await self._run(work, lease, *arguments)
        except StoreError:
            # The commit may have landed all the same, and would block the run for a whole lease.
            if self._process.database.was_reached:
                keeper.keep(lease, keeper.unreleased)
            raise
        if acquired:
            keeper.keep(lease, keeper.owned)
        return acquired

    async def create(self, lease: Lease, start: Started, *, is_named: bool) -> bool:
        return await self._acquire(tables.create, lease, start)

    async def claim(self, lease: Lease) -> list[Record]:
        return await self._acquire(tables.claim, lease)

    async def append(self, lease: Lease, sequence: int, records: Sequence[Record]) -> None:
        if await self._run(tables.append, lease, sequence, records):
            lease.note_stop()

    async def claim_key(self, lease: Lease, call_id: str, tool: str, key: str) -> KeyHolder | None:
        return await self._run(tables.claim_key, lease, call_id, tool, key)

    async def conversation_of(self, start: Started) -> str:
        # Format 1 recorded only the run before, so the table has worked it out.
        if start.duty is None and (start.after or start.parent):
            return await self._run(tables.conversation_of, start.run_id) or start.nonce
        return await super().conversation_of(start)

    async def release(self, lease: Lease, *, is_tool_at_work: bool = False) -> None:
        keeper = self._process.keeper
        lease.is_given_up = True
        keeper.owned.discard(lease)
        if is_tool_at_work:
            keeper.keep(lease, keeper.at_work)
        try:
            await self._run(tables.release, lease, is_tool_at_work, patience=_RELEASE_SECONDS)
        except StoreError as error:
            warn("run_not_released", error, run_id=lease.run_id)
            keeper.keep(lease, keeper.unreleased)

    async def listen_for_tool(self, lease: Lease) -> None:
        if lease.follows_silence and not lease.finds_tool_at_work:
            await asyncio.sleep(_BEATS_TO_LISTEN * beat_seconds(lease))
            lease.finds_tool_at_work = (await self.summary(lease.run_id)).is_tool_at_work

    async def end_work(self, lease: Lease) -> None:
        self._process.keeper.at_work.discard(lease)
        # Unrenewed, the mark lapses by itself.
        with logged("end_of_work_not_recorded", StoreError, run_id=lease.run_id):
            await self._run(tables.end_work, lease, patience=_RELEASE_SECONDS)

    async def ask_to_stop(self, run_id: str) -> None:
        family = await self._run(tables.ask_to_stop, run_id)
        for lease in list(self._process.keeper.owned):
            if lease.run_id in family:
                lease.note_stop()

    async def read(self, run_id: str, start: int = 0) -> list[Record]:
        return await self._run(tables.read, run_id, start, writes=False)

    async def summary(self, run_id: str) -> RunSummary:
        return await self._run(tables.summary, run_id, writes=False)

    async def find(self, query: Query) -> list[RunSummary]:
        return await self._run(tables.find, query, writes=False)

    async def delete(self, run_id: str, *, force: bool) -> bool:
        if is_deleted := await self._run(tables.delete, run_id, force, set()):
            await self._in_thread(self._process.database.scrub)
        return is_deleted
