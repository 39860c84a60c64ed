"""The SQL store's own statements on a real SQLite in memory, with a virtual clock and faults."""

import asyncio
import sqlite3
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache

from devtools.simulation.choices import AT_ANY_TIME
from devtools.simulation.loop import PROCESS
from devtools.simulation.world import WORLD
from turnstate.store import schema
from turnstate.store.base import Lease
from turnstate.store.database import Database, Execute
from turnstate.store.renewer import LeaseRenewer, beat_seconds
from turnstate.store.sql import SqlStore
from turnstate.store.sqlite import _tables, _transaction
from turnstate.store.watcher import Watcher

_JULIAN_DAY_OF_1970 = 2440587.5
# Slower than the real one, so that a schedule that waits for minutes stays short.
_TICK_SECONDS = 0.3


class _Dropped(sqlite3.OperationalError):
    """A connection broke after its commit, and the store tries again by itself."""


@cache
def _connection() -> sqlite3.Connection:
    """One for all schedules, so that each statement is compiled once."""
    connection = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
    connection.create_function("julianday", 1, lambda _: time.time() / 86400 + _JULIAN_DAY_OF_1970)
    with _transaction(connection, writes=True) as execute:
        schema.bring_up_to_date(execute, _tables(execute), "simulated")
    return connection


def empty_sql_store() -> SqlStore:
    with _transaction(_connection(), writes=True) as execute:
        for (table,) in execute("SELECT name FROM sqlite_master WHERE type = 'table'"):
            if table != "turnstate_format":
                execute(f"DELETE FROM {table}")
    return SqlStore(_FaultyDatabase)


class _FaultyDatabase(Database):
    name = location = "simulated"
    threads = 1
    errors = (sqlite3.OperationalError,)
    _is_retrying = False

    def may_pass(self, error: BaseException) -> bool:
        return isinstance(error, _Dropped)

    @contextmanager
    def transaction(self, *, writes: bool) -> Iterator[Execute]:
        world = WORLD.get()
        if PROCESS.get().store_is_away_until > world.loop.now:
            raise sqlite3.OperationalError("it is away")
        # A second failure in a row would make the store sleep in real time.
        is_spared, self._is_retrying = self._is_retrying, False
        fault = None
        with _transaction(_connection(), writes) as execute:
            yield execute
            if not is_spared:
                of_writes = ("failed write", "lost ack", "retried write") if writes else ()
                fault = world.fault(*AT_ANY_TIME, *of_writes)
            if fault == "failed write":
                raise sqlite3.OperationalError("database or disk is full")
        if fault == "lost ack":
            raise sqlite3.OperationalError("the connection broke")
        if fault == "retried write":
            self._is_retrying = True
            raise _Dropped("the connection broke")


class RenewerOnTimers(LeaseRenewer):
    """Each beat is the real renewer's, on a timer in place of its thread."""

    _is_due = False

    def keep(self, lease: Lease, among: set[Lease]) -> None:
        among.add(lease)
        if self._beat is None:
            self._beat = beat_seconds(lease)
            asyncio.get_running_loop().call_later(self._beat, self._tick)

    def _tick(self) -> None:
        if self._beat and (self.owned or self.at_work or self.unreleased):
            self._is_due = True
            self._run()
            asyncio.get_running_loop().call_later(self._beat, self._tick)
        else:
            self._beat = None

    def _wait(self) -> bool:
        was_due, self._is_due = self._is_due, False
        return was_due


class WatcherOnTimers(Watcher):
    """Each look is the real watcher's, on a timer in place of its thread."""

    def _look_soon(self, conversations: Collection[str]) -> None:
        loop = asyncio.get_running_loop()
        if conversations and not self._due:
            loop.call_later(0.001, self._look_at_due)
        self._due.update(conversations)
        if conversations and not self._is_running:
            self._is_running = True
            loop.call_later(_TICK_SECONDS, self._tick)

    def _look_at_due(self) -> None:
        due, self._due = self._due, set()
        self._look(sorted(due), is_tick=False)

    def _tick(self) -> None:
        if conversations := self._waiters.waited_for():
            self._look(conversations, is_tick=True)
            asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)
        else:
            self._is_running = False
