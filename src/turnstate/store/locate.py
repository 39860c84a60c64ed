"""From `store=` to a store."""

import os
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from turnstate.errors import UsageError, needs_extra
from turnstate.store.base import Store
from turnstate.store.memory.store import MemoryStore

StoreSource = str | os.PathLike[str] | Store | None

# Agents that name one database share its connections.
_open: WeakValueDictionary[str, Store] = WeakValueDictionary()


def is_postgres(source: object) -> bool:
    return isinstance(source, str) and source.startswith(("postgresql://", "postgres://"))


def open_store(source: StoreSource) -> Store:
    """Nothing is created or connected until the first use."""
    if source is None:
        return MemoryStore()
    if isinstance(source, Store):
        return source
    from turnstate.store.sql import SqlStore

    if is_postgres(source):
        with needs_extra("postgres", "A PostgreSQL store"):
            from turnstate.store.postgres import Postgres
        return _open.setdefault(str(source), SqlStore(partial(Postgres, str(source))))
    text = os.fspath(source) if isinstance(source, str | os.PathLike) else ""
    # A mistyped URL must not become a file that is named after its password.
    if text.strip() in ("", ":memory:") or ":/" in text[2:] or "password=" in text or "\0" in text:
        raise UsageError("store takes None (memory), a file's path, or a postgresql:// URL.")
    from turnstate.store.sqlite import Sqlite

    path = Path(text).expanduser().resolve()
    return _open.setdefault(str(path), SqlStore(partial(Sqlite, path)))
