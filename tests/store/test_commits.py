"""Writes to SQLite that are committed together."""

import asyncio
import threading
from contextlib import contextmanager

import pytest

from turnstate import StoreError
from turnstate.store.commits import Commits
from turnstate.store.sqlite import Sqlite
from turnstate.support.threads import Threads


class Counting(Sqlite):
    transactions = 0

    @contextmanager
    def transaction(self, *, writes):
        self.transactions += 1
        with super().transaction(writes=writes) as execute:
            yield execute


@pytest.fixture
def database(tmp_path):
    database = Counting(tmp_path / "db")
    database.run(lambda execute: execute("CREATE TABLE t (n PRIMARY KEY)"))
    database.transactions = 0
    return database


def insert(execute, number):
    return execute("INSERT INTO t VALUES (?) RETURNING n", number)[0][0]


async def written(database, numbers, cancelled=()):
    """What each write gave, after all had to wait for the thread, and what the table then holds."""
    threads, is_free = Threads("test", 1), threading.Event()
    threads.submit(is_free.wait)
    commits = Commits(database, threads)
    tasks = [asyncio.create_task(commits.write(insert, number)) for number in numbers]
    await asyncio.sleep(0)
    for place in cancelled:
        tasks[place].cancel()
        await asyncio.wait([tasks[place]])
    is_free.set()
    results = await asyncio.gather(*tasks, return_exceptions=True)
    return results, [n for (n,) in database.run(lambda execute: execute("SELECT n FROM t"))]


async def test_writes_that_wait_share_transactions_of_a_bounded_size(database):
    assert await written(database, range(40)) == ([*range(40)], [*range(40)])
    assert database.transactions == 2 + 1


async def test_a_write_that_fails_does_so_alone(database):
    results, stored = await written(database, [1, 1, 2])
    assert ([type(x) for x in results], stored) == ([int, StoreError, int], [1, 2])


async def test_a_write_that_is_cancelled_before_its_turn_is_left_out(database):
    results, stored = await written(database, [1, 2, 3], cancelled=[0])
    assert (results[1:], stored) == ([2, 3], [2, 3])
