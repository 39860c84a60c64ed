"""Reach into a SQL store behind its back."""

import sqlite3
import subprocess
from contextlib import closing

import psycopg

from turnstate.store.locate import is_postgres, open_store
from turnstate.store.sql import SqlStore


def _connect(store):
    return psycopg.connect(store) if is_postgres(store) else sqlite3.connect(store)


def change(store, sql):
    with closing(_connect(store)) as connection:
        connection.execute(sql) if is_postgres(store) else connection.executescript(sql)
        connection.commit()


def query(store, sql):
    with closing(_connect(store)) as connection:
        return connection.execute(sql).fetchall()


def bytes_in(folder):
    """Read by another process, since closing the file here would drop this one's locks."""
    return subprocess.check_output(["cat", *folder.glob("runs.db*")])


def afresh(durable):
    """As another process has it."""
    return SqlStore(open_store(durable)._make_database)
