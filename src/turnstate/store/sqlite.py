"""A journal in one file."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from turnstate.errors import StoreError
from turnstate.store import tables
from turnstate.store.database import Database
from turnstate.store.tables import Execute

_APPLICATION_ID = int.from_bytes(b"trns")
_OWNER_ONLY = 0o600
_LOCK_SECONDS = 5


@lru_cache(maxsize=64)
def _dialect(sql: str) -> str:
    return sql.format(now="((julianday('now') - 2440587.5) * 86400)")


class Sqlite(Database):
    threads = 1
    errors = (sqlite3.Error, OSError)

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None

    def may_pass(self, error: BaseException) -> bool:
        return str(getattr(error, "sqlite_errorname", "")).startswith("SQLITE_BUSY")

    @contextmanager
    def transaction(self, *, writes: bool) -> Iterator[Execute]:
        with self._lock:
            self._connection = connection = self._connection or self._open()
            with _transaction(connection, writes) as execute:
                yield execute

    def scrub(self) -> None:
        with self._lock, suppress(sqlite3.Error):
            if self._connection:
                self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def __del__(self) -> None:
        if self._connection:
            self._connection.close()

    def _open(self) -> sqlite3.Connection:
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
                tables.create_schema(execute)
            elif application != _APPLICATION_ID:
                raise self._foreign()
            tables.check_format(execute, self.name)

    def _foreign(self) -> StoreError:
        return StoreError(f"{self.name} is not a turnstate journal. Choose another file.")


@contextmanager
def _transaction(connection: sqlite3.Connection, writes: bool) -> Iterator[Execute]:
    def execute(sql: str, *values: object) -> list[Any]:
        return connection.execute(_dialect(sql), values).fetchall()

    connection.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
    with connection:
        yield execute
