"""A journal in one file."""

import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any
from weakref import WeakSet

from turnstate.errors import StoreError
from turnstate.store import schema
from turnstate.store.database import Database, Execute

_APPLICATION_ID = int.from_bytes(b"trns")
_OWNER_ONLY = 0o600
_LOCK_SECONDS = 5
_OLDEST_SQLITE = (3, 35)  # For RETURNING.


@lru_cache(maxsize=256)
def _dialect(sql: str) -> str:
    return sql.format(now="((julianday('now') - 2440587.5) * 86400)", lock="")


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

    def add(self, database: "Sqlite") -> None:
        with self._lock:
            self._databases.add(database)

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
        """The next transaction after this opens the file again."""
        with self._lock:
            if connection := self._connection:
                self._connection = None
                connection.close()
            yield

    def note_erasure(self, execute: Execute) -> None:
        execute(f"PRAGMA user_version = {_erasures(execute) + 1}")

    def scrub(self) -> None:
        try:
            with self._lock:
                self._connection = connection = self._connection or self._open()
                execute = partial(_execute, connection)
                # secure_delete misses the copies that SQLite leaves when it moves a row.
                if erasures := _erasures(execute):
                    execute("VACUUM")
                if execute("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]:
                    raise sqlite3.OperationalError("another process is reading its log")
                if erasures:
                    with _transaction(connection, writes=True):
                        if _erasures(execute) == erasures:
                            execute("PRAGMA user_version = 0")
        except self.errors as error:
            raise StoreError(
                f"The rows are deleted, but their bytes may still be in {self.name}: "
                f"{self.describe(error)}. The next deletion wipes them."
            ) from None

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
            self._adopt(connection)
            connection.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;"
                "PRAGMA secure_delete = ON"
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


def _execute(connection: sqlite3.Connection, sql: str, *values: object) -> list[Any]:
    return connection.execute(_dialect(sql), values).fetchall()


def _erasures(execute: Execute) -> int:
    """How many there have been since the file was last written anew."""
    return int(execute("PRAGMA user_version")[0][0])


def _tables(execute: Execute) -> list[str]:
    return [name for (name,) in execute("SELECT name FROM sqlite_master")]


@contextmanager
def _transaction(connection: sqlite3.Connection, writes: bool) -> Iterator[Execute]:
    connection.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
    with connection:
        yield partial(_execute, connection)
