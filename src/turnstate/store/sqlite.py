"""A journal in one file."""

import asyncio
import atexit
import os
import secrets
import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakSet

import tenacity

from turnstate.errors import StoreError
from turnstate.store import schema
from turnstate.store.database import PATIENCE_SECONDS, Database, Execute
from turnstate.store.sqlite_pages import Pages
from turnstate.support.threads import Threads

T = TypeVar("T")

_APPLICATION_ID = int.from_bytes(b"trns")
_OWNER_ONLY = 0o600
_LOCK_SECONDS = 5
_EXIT_SECONDS = 0.5
_OLDEST_SQLITE = (3, 35)  # For RETURNING.
# How long a scrub keeps writers waiting for a reader's sake, before it steps back and tries again.
_HOLD_SECONDS = 0.05
_PAGES_IN_A_STEP = 1000


class _LogInUse(sqlite3.OperationalError):
    sqlite_errorname = "SQLITE_BUSY"

    def __init__(self) -> None:
        super().__init__("another connection is using its log")


@lru_cache(maxsize=256)
def _dialect(sql: str) -> str:
    return sql.format(now="((julianday('now') - 2440587.5) * 86400)", lock="", for_update="")


class _ClosedForForks:
    """A child that inherits an open connection believes that it holds its parent's file locks.

    It then loses commits, even through a connection of its own. So none is open during a fork.
    """

    def __init__(self) -> None:
        self._databases: WeakSet[Sqlite] = WeakSet()
        self._lock = threading.Lock()
        self._paused = ExitStack()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._pause, after_in_parent=self._go_on, after_in_child=self._go_on
            )
        atexit.register(self._close_all)

    def add(self, database: "Sqlite") -> None:
        with self._lock:
            self._databases.add(database)

    def paths(self) -> set[Path]:
        return {Path(database.location) for database in self._databases.copy()}

    def _close_all(self) -> None:
        """Have the last process move the log into the file, of which a copy is then whole."""
        for database in self._databases.copy():
            database.close_unless_busy()

    def _pause(self) -> None:
        self._lock.acquire()
        for database in list(self._databases):
            self._paused.enter_context(database.closed())

    def _go_on(self) -> None:
        self._paused.close()
        self._lock.release()


_closed_for_forks = _ClosedForForks()


class Sqlite(Database):
    threads = 1
    errors = (sqlite3.Error, OSError)

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.location = str(path)
        self._path = path
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        # A thread of its own, so that this process's runs go on while the file is searched.
        self._scrubber = Threads("turnstate-scrub", 1)
        _closed_for_forks.add(self)

    def may_pass(self, error: BaseException) -> bool:
        return str(getattr(error, "sqlite_errorname", "")).startswith("SQLITE_BUSY")

    @contextmanager
    def transaction(self, *, writes: bool) -> Iterator[Execute]:
        with self._lock:
            self._connection = connection = self._connection or self._open()
            with _transaction(connection, writes) as execute:
                yield execute

    @contextmanager
    def closed(self) -> Iterator[None]:
        """Keep the file closed. The next transaction opens it again."""
        with self._lock:
            self._close()
            yield

    def close_unless_busy(self) -> None:
        if self._lock.acquire(timeout=_EXIT_SECONDS):
            try:
                self._close()
            finally:
                self._lock.release()

    def _close(self) -> None:
        if connection := self._connection:
            self._connection = None
            connection.close()

    def note_deletion(self, execute: Execute) -> None:
        _set_mark(execute, 1 + secrets.randbelow(2**31 - 1))

    async def empty_log(self) -> None:
        await self._clean(partial(self._step, _truncate_log, _LOCK_SECONDS))

    async def scrub(self) -> None:
        await self._clean(self._scrub)

    async def _clean(self, work: Callable[[], None]) -> None:
        try:
            await asyncio.get_running_loop().run_in_executor(self._scrubber, work)
        except self.errors as error:
            raise StoreError(
                f"The rows are deleted, but their bytes may still be in {self.name}: "
                f"{self.describe(error)}. Try again: any erasure wipes them."
            ) from None

    def _scrub(self) -> None:
        step = partial(self._step, patience=PATIENCE_SECONDS)
        if not (mark := step(_mark)):
            return
        # Windows has no pread, and enforces SQLite's locks against any other handle.
        pages = step(self._wipe) if hasattr(os, "pread") else None
        if pages and pages.is_plain:
            suspects = pages.with_leftovers()
            for first in range(0, len(suspects), _PAGES_IN_A_STEP):
                step(partial(self._wipe, numbers=suspects[first : first + _PAGES_IN_A_STEP]))
            pages.sync()
        else:
            step(lambda execute: execute("VACUUM"))
        step(_truncate_log)
        # The bytes are gone. A mark that stays only costs another search.
        with suppress(StoreError):
            self.run(_clear_mark, mark)

    def _step(self, work: Callable[[Execute], T], patience: float) -> T:
        """Do the work on a second connection, and let others have their turn between tries."""

        def attempt() -> T:
            with self._lock:
                self._connection = self._connection or self._open()
                with closing(self._open()) as second:
                    second.execute(f"PRAGMA busy_timeout = {_HOLD_SECONDS * 1000:.0f}")
                    return work(partial(_execute, second))

        return self.retried(attempt, patience)

    def _wipe(self, execute: Execute, numbers: Sequence[int] = ()) -> Pages:
        """Stop all writers, bring the file up to date with its log, and wipe these pages."""
        assert self._connection
        execute("BEGIN IMMEDIATE")
        # A connection cannot copy the log inside a transaction of its own.
        _copy_log(partial(_execute, self._connection))
        pages = Pages(self._path, _closed_for_forks.paths())
        if numbers and pages.is_plain:
            pages.wipe(numbers)
            # A commit empties the other connections' caches, from which the bytes would come back.
            _set_mark(execute, _mark(execute))
        execute("COMMIT")
        return pages

    def __del__(self) -> None:
        if self._connection:
            self._connection.close()

    def _open(self) -> sqlite3.Connection:
        if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
            raise StoreError(
                f"This Python has SQLite {'.'.join(map(str, sqlite3.sqlite_version_info))}, and a "
                "store needs 3.35 or later. Use a newer build of Python, or PostgreSQL."
            )
        self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
        # Only a new file is opened here: closing an existing one would drop this process's locks.
        with suppress(FileExistsError):
            self._path.touch(_OWNER_ONLY, exist_ok=False)
        connection = sqlite3.connect(
            self._path, timeout=_LOCK_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            connection.execute("PRAGMA secure_delete = ON")  # For a migration too.
            self._adopt(connection)
            connection.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON"
            )
        except BaseException:
            connection.close()
            raise
        return connection

    def _adopt(self, connection: sqlite3.Connection) -> None:
        # SQLite takes a file of one byte for an empty database.
        if (size := self._path.stat().st_size) == 1:
            raise self._foreign()
        with _transaction(connection, writes=not size) as execute:
            application = execute("PRAGMA application_id")[0][0]
            if not (application or execute("SELECT 1 FROM sqlite_master")):
                self._path.chmod(_OWNER_ONLY)
                execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            elif application != _APPLICATION_ID:
                raise self._foreign()
            if not size:
                schema.bring_up_to_date(execute, _tables(execute), self.name)
            is_current = schema.is_current(execute, _tables(execute), self.name)
        if not is_current:
            with _transaction(connection, writes=True) as execute:
                schema.bring_up_to_date(execute, _tables(execute), self.name)

    def _foreign(self) -> StoreError:
        return StoreError(f"{self.name} is not a turnstate journal. Choose another file.")


def _execute(
    connection: sqlite3.Connection, sql: str, *values: object, likely: int | None = None
) -> list[Any]:
    """Return the rows. With no round trip to save, `likely` is of no use."""
    return connection.execute(_dialect(sql), values).fetchall()


def _mark(execute: Execute) -> int:
    """Return the number that the latest deletion left in the file, or 0 if it has been scrubbed."""
    return int(execute("PRAGMA user_version")[0][0])


def _set_mark(execute: Execute, mark: int) -> None:
    execute(f"PRAGMA user_version = {mark}")


def _clear_mark(execute: Execute, scrubbed: int) -> None:
    if _mark(execute) == scrubbed:
        _set_mark(execute, 0)


@tenacity.retry(
    retry=tenacity.retry_if_exception_type(_LogInUse),
    stop=tenacity.stop_after_delay(_HOLD_SECONDS),
    wait=tenacity.wait_fixed(_HOLD_SECONDS / 20),
    reraise=True,
)
def _copy_log(execute: Execute) -> None:
    is_busy, frames, copied = execute("PRAGMA wal_checkpoint(PASSIVE)")[0]
    if is_busy or copied != frames:
        raise _LogInUse


def _truncate_log(execute: Execute) -> None:
    # This fails at once while another connection is copying the log, whatever the timeout.
    if execute("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]:
        raise _LogInUse


def _tables(execute: Execute) -> list[str]:
    return [name for (name,) in execute("SELECT name FROM sqlite_master")]


@contextmanager
def _transaction(connection: sqlite3.Connection, writes: bool) -> Iterator[Execute]:
    connection.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
    with connection:
        yield partial(_execute, connection)
