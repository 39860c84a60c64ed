"""A store on a SQL database. Its I/O runs in threads, and so serves any event loop."""

import asyncio
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from turnstate.errors import StoreError
from turnstate.run.records import Record, Started
from turnstate.store import tables
from turnstate.store.base import Lease, Query, RunSummary, Store
from turnstate.store.database import Database
from turnstate.store.keeper import Keeper

T = TypeVar("T")


class _Process:
    """What cannot cross a fork."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self.keeper = Keeper(database)
        self.threads = ThreadPoolExecutor(database.threads, "turnstate-store")


class SqlStore(Store):
    def __init__(self, make_database: Callable[[], Database]) -> None:
        self._make_database = make_database
        # A child keeps its parent's entry: closing those connections would harm the parent.
        self._by_pid = {os.getpid(): _Process(make_database())}

    @property
    def _process(self) -> _Process:
        if (pid := os.getpid()) not in self._by_pid:
            self._by_pid.setdefault(pid, _Process(self._make_database()))
        return self._by_pid[pid]

    def _in_thread(self, work: Callable[[], T]) -> "asyncio.Future[T]":
        return asyncio.get_running_loop().run_in_executor(self._process.threads, work)

    def _run(self, work: Callable[..., T], *arguments: Any, **options: bool) -> "asyncio.Future[T]":
        return self._in_thread(partial(self._process.database.run, work, *arguments, **options))

    async def create(self, lease: Lease, start: Started, *, is_named: bool) -> bool:
        keeper = self._process.keeper
        if is_new := await self._run(tables.create, lease, start):
            keeper.keep(lease, keeper.owned)
        return is_new

    async def claim(self, lease: Lease) -> list[Record]:
        keeper = self._process.keeper
        if keeper.unreleased:
            with suppress(StoreError):
                await self._run(lambda _: None, writes=False)
                await self._in_thread(keeper.release_overdue)
        records = await self._run(tables.claim, lease)
        keeper.keep(lease, keeper.owned)
        return records

    async def append(self, lease: Lease, sequence: int, records: Sequence[Record]) -> None:
        if await self._run(tables.append, lease, sequence, records):
            lease.note_stop()

    async def release(self, lease: Lease, *, is_tool_at_work: bool = False) -> None:
        keeper = self._process.keeper
        keeper.owned.discard(lease)
        if is_tool_at_work:
            keeper.keep(lease, keeper.at_work)
        try:
            await self._run(tables.release, lease, is_tool_at_work, is_patient=False)
        except StoreError:
            keeper.keep(lease, keeper.unreleased)

    async def end_work(self, lease: Lease) -> None:
        self._process.keeper.at_work.discard(lease)
        # Unrenewed, the mark lapses by itself.
        with suppress(StoreError):
            await self._run(tables.end_work, lease, is_patient=False)

    async def ask_to_stop(self, run_id: str) -> None:
        await self._run(tables.ask_to_stop, run_id)
        for lease in list(self._process.keeper.owned):
            if lease.run_id == run_id:
                lease.note_stop()

    async def read(self, run_id: str, start: int = 0) -> list[Record]:
        return await self._run(tables.read, run_id, start, writes=False)

    async def summary(self, run_id: str) -> RunSummary:
        return await self._run(tables.summary, run_id, writes=False)

    async def find(self, query: Query) -> list[RunSummary]:
        return await self._run(tables.find, query, writes=False)

    async def delete(self, run_id: str, *, force: bool) -> None:
        await self._run(tables.delete, run_id, force)
        await self._in_thread(self._process.database.scrub)
