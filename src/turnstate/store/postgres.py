"""A journal that many machines share."""

import logging
import os
import re
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.sql import Identifier
from psycopg_pool import ConnectionPool

from turnstate.errors import UsageError
from turnstate.store import schema
from turnstate.store.database import Database, Execute
from turnstate.store.postgres_flight import Statement
from turnstate.store.postgres_transaction import pipelined
from turnstate.store.statements import search_path

_SCHEMA_LOCK = int.from_bytes(b"turnstat")
_WAIT_SECONDS = 5
# Without these, a server that vanishes would hold a thread for many minutes.
_DEFAULTS = {
    "connect_timeout": _WAIT_SECONDS,
    "tcp_user_timeout": 15_000,
    "keepalives_idle": 5,
    "keepalives_interval": 5,
    "application_name": "turnstate",
}
# Behind a pooler, a session serves other clients between transactions. So nothing is prepared, and
# settings last for one transaction.
_FOR_POOLERS = {"prepare_threshold": None, "autocommit": True}
# The timeout keeps a paused process from holding a run's row. The other makes commits durable.
_SETTINGS = b"""
    SELECT pg_catalog.set_config('idle_in_transaction_session_timeout', '5s', true),
        CASE pg_catalog.current_setting('synchronous_commit')
        WHEN 'off' THEN pg_catalog.set_config('synchronous_commit', 'on', true) END
"""
_BEGIN = Statement(b"BEGIN ISOLATION LEVEL READ COMMITTED"), Statement(_SETTINGS)
# A session whose flight is cut off halfway never counts as idle. PostgreSQL 17 has this setting.
_BOUND_WRITE = b"""
    SELECT pg_catalog.set_config('transaction_timeout', $1, true)
    WHERE pg_catalog.current_setting('transaction_timeout', true) IS NOT NULL
"""
_LONGEST_WRITE = "15s"
# The session's own path may be another client's. Unless it is named last, pg_temp comes first.
_ENTER_SCHEMA = "SELECT pg_catalog.set_config('search_path', {}, true)"
_TABLES = "SELECT tablename FROM pg_tables WHERE schemaname = ?"
_SCHEMA_IN_URL = re.compile(r"(?<=[?&])schema=([^&]*)&?")
_PASSING_STATES = re.compile(r"08|40|57P|25P0[34]|53300")

# The pool warns of each failed connection, which Python would print unasked.
logging.getLogger("psycopg").addHandler(logging.NullHandler())


def _split_off_schema(url: str) -> tuple[str, str | None]:
    """Return the URL without its `schema` parameter, which libpq does not know, and that value."""
    if not (found := _SCHEMA_IN_URL.search(url)):
        return url, None
    if not found[1]:
        raise UsageError("The store's URL has schema= without a name.")
    return (url[: found.start()] + url[found.end() :]).rstrip("?&"), unquote(found[1])


class Postgres(Database):
    threads = 8
    errors = (psycopg.Error,)

    def __init__(self, url: str) -> None:
        url, self._named_schema = _split_off_schema(url)
        try:
            given: dict[str, Any] = conninfo_to_dict(url)
        except psycopg.Error:
            given = {"host": "@"}
        # A password with a bare @ or / spills into the fields that messages show.
        if "@" in f"{given.get('host')}{given.get('port')}{given.get('dbname')}":
            raise UsageError(
                "The store's URL is malformed. Write postgresql://USER:PASSWORD@HOST/DATABASE, "
                "with any special character in the password percent-encoded."
            )
        self._settings: dict[str, Any] = _DEFAULTS | given | {"client_encoding": "utf8"}
        self._settings |= _FOR_POOLERS
        port = f":{given['port']}" if "port" in given else ""
        self.name = f"postgresql://{given.get('host', '')}{port}/{given.get('dbname', '')}"
        self._lock = threading.Lock()
        self._pool: ConnectionPool[Any] | None = None
        self._opening: Sequence[Statement] = ()

    def may_pass(self, error: BaseException) -> bool:
        """Return whether to try again. A failed first connection more likely means a wrong URL."""
        if self._pool is None or not isinstance(error, psycopg.Error):
            return False
        if error.sqlstate is None:
            return isinstance(error, psycopg.OperationalError)
        return bool(_PASSING_STATES.match(error.sqlstate))

    def describe(self, error: Exception) -> str:
        # The details of a server's error can quote a row.
        primary = isinstance(error, psycopg.Error) and error.diag.message_primary
        return primary or super().describe(error)

    @contextmanager
    def transaction(self, *, writes: bool) -> Iterator[Execute]:
        with self._lock:
            self._pool = pool = self._pool or self._open()
        bound = [Statement(_BOUND_WRITE, [_LONGEST_WRITE])] if writes else []
        # After an error, the connection's `with` block rolls back.
        with (
            pool.connection() as connection,
            pipelined(connection, [*self._opening, *bound], writes=writes) as execute,
        ):
            yield execute

    def _set_up(self, connection: psycopg.Connection[Any]) -> None:
        """Choose the schema for all later transactions, and bring its tables up to date."""
        with pipelined(connection, _BEGIN, writes=True) as execute:
            execute("SELECT {lock}(?)", _SCHEMA_LOCK)
            options = connection.info.options
            chosen = search_path.choose_schema(execute, self._named_schema, options, self.name)
            path = f"{Identifier(chosen).as_string(connection)}, pg_temp"
            self._opening = *_BEGIN, Statement(_ENTER_SCHEMA.format("$1").encode(), [path])
            execute(_ENTER_SCHEMA.format("?"), path)
            names = [name for (name,) in execute(_TABLES, chosen)]
            schema.bring_up_to_date(execute, names, self.name)
            if "turnstate_format" not in names:
                search_path.note_creation(execute)

    def _open(self) -> ConnectionPool[Any]:
        with psycopg.connect(**self._settings) as connection:
            self._set_up(connection)
        pool = ConnectionPool(
            kwargs=self._settings,
            min_size=1,
            # Two more than the threads, for the renewal of leases and for the watcher.
            max_size=self.threads + 2,
            timeout=_WAIT_SECONDS,
            reconnect_timeout=_WAIT_SECONDS,
            open=True,
        )
        weakref.finalize(self, _close, pool, os.getpid())
        return pool


def _close(pool: ConnectionPool[Any], opened_by: int) -> None:
    if os.getpid() == opened_by:
        pool.close(timeout=0.5)
