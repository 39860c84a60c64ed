"""Statements that go to PostgreSQL together: what that saves, and what must hold all the same."""

import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from benchmarks.waiting import counting
from tests.support.shop import PAY
from turnstate import Limits, StoreError, tool
from turnstate.store.postgres import Postgres
from turnstate.testing import say

pytestmark = pytest.mark.live

ADD = "INSERT INTO t VALUES (?) ON CONFLICT DO NOTHING RETURNING n"
IN_TRANSACTIONS = """
    SELECT query FROM pg_stat_activity WHERE datname = current_database()
    AND application_name = 'turnstate' AND state = 'idle in transaction'
"""


@pytest.fixture(params=["direct", "pooled"])
def url(request, postgres_server):
    url = postgres_server.new_database()
    if request.param == "direct":
        yield url
    else:
        with postgres_server.behind_pgbouncer(url) as pooled:
            yield pooled


def with_table(url):
    database = Postgres(url)
    database.run(lambda execute: execute("CREATE TABLE t (n TEXT PRIMARY KEY)"))
    database.run(lambda execute: execute(ADD, "taken"))
    return database


@pytest.fixture
def database(url):
    return with_table(url)


@pytest.fixture
def watched(postgres_server):
    """A database, and another client of its server."""
    url = postgres_server.new_database()
    with psycopg.connect(url, autocommit=True) as other:
        yield with_table(url), other


def stored(database):
    return {n for (n,) in database.glance("SELECT n FROM t")}


async def test_a_message_with_a_write_takes_ten_trips(url, chat, shop, monkeypatch):
    monkeypatch.setattr("turnstate.store.renewer._LONGEST_BEAT", 600)
    chat.play([PAY, say("Paid.")] * 3)
    trips = [0]
    async with counting(url, trips) as relayed:
        pay, limits = tool(effect="write")(shop.pay), Limits(lease_seconds=3000)
        agent = chat.agent(tools=[pay], store=relayed, limits=limits)
        for _ in range(3):
            trips[0] = 0
            assert (await agent.run("Pay.", conversation="c")).receipts
    assert (trips, len(shop.paid)) == ([10], 3)


@pytest.mark.parametrize(("name", "likely"), [("taken", 1), ("free", 0)])
def test_nothing_is_kept_that_rests_on_a_wrong_guess(database, name, likely):
    def work(execute):
        execute("INSERT INTO t VALUES ('before')")
        added = len(execute(ADD, name, likely=likely))
        execute("INSERT INTO t VALUES (?)", f"added {added}")
        return added

    assert database.run(work) == 1 - likely
    assert stored(database) == {"taken", "before", name, f"added {1 - likely}"}


@pytest.mark.parametrize("name", ["taken", "free"])
def test_a_refusal_that_rests_on_a_guess_is_checked(database, name):
    def work(execute):
        if execute(ADD, name, likely=1):
            raise LookupError(name)

    if name == "free":
        with pytest.raises(LookupError, match=name):
            database.run(work)
    else:
        database.run(work)
    assert stored(database) == {"taken"}


def test_a_right_guess_has_its_rows_after_the_commit(database):
    assert list(database.run(lambda execute: execute(ADD, "free", likely=1))) == [("free",)]


def test_the_error_of_an_unread_statement_takes_all_back(database):
    def work(execute):
        execute(ADD, "free")
        execute("INSERT INTO t VALUES (?)", "taken")

    with pytest.raises(StoreError, match="duplicate key"):
        database.run(work)
    assert stored(database) == {"taken"}


def test_more_than_a_socket_holds_goes_both_ways_at_once(database):
    text = "é" * 2_000_000

    def work(execute):
        return [execute("SELECT CAST(? AS TEXT)", text) for _ in range(6)]

    assert [rows[0][0] == text for rows in database.run(work)] == [True] * 6


def test_a_guess_is_checked_after_the_lock_before_it(watched):
    database, other = watched

    def add_if_alone(execute):
        execute("SELECT {lock}(?)", 7)
        if not execute("SELECT 1 FROM t WHERE n = 'theirs'", likely=0):
            execute(ADD, "ours")

    with ThreadPoolExecutor(1) as threads:
        with other.transaction():
            other.execute("SELECT pg_advisory_xact_lock(7)")
            other.execute("INSERT INTO t VALUES ('theirs')")
            ours = threads.submit(database.run, add_if_alone)
            waiting = "SELECT 1 FROM pg_locks WHERE NOT granted AND objid = 7"
            while not (ours.done() or other.execute(waiting).fetchone()):
                pass
        ours.result()
    assert stored(database) == {"taken", "theirs"}


def test_a_reader_stays_in_its_transaction_once_it_has_a_lock(watched):
    database, other = watched

    def work(execute):
        for sql in ("SELECT 1", "SELECT {lock}(7)", "SELECT 1"):
            assert execute(sql)
            are_open.append(bool(other.execute(IN_TRANSACTIONS).fetchall()))

    are_open = []
    database.run(work, writes=False)
    assert are_open == [False, True, True]


def test_a_paused_writer_loses_its_locks_and_tries_again(watched):
    database, other = watched
    has_lock, may_go_on = threading.Event(), threading.Event()

    def work(execute):
        rows = list(execute("SELECT n FROM t {for_update}"))
        execute(ADD, f"after {rows[0][0]}")
        has_lock.set()
        may_go_on.wait()

    with ThreadPoolExecutor(1) as threads:
        paused = threads.submit(database.run, work)
        try:
            assert has_lock.wait(60)
            other.execute("SET lock_timeout = '60s'")
            other.execute("UPDATE t SET n = 'changed'")
        finally:
            may_go_on.set()
        paused.result()
    assert stored(database) == {"changed", "after changed"}


def test_a_write_that_never_comes_to_rest_loses_its_locks(watched, monkeypatch):
    database, other = watched
    monkeypatch.setattr("turnstate.store.postgres._LONGEST_WRITE", "200ms")

    def work(execute):
        execute("SELECT n FROM t {for_update}")
        execute("SELECT pg_sleep(600)")

    with pytest.raises(StoreError, match="transaction timeout"):
        database.run(work, patience=0)
    other.execute("SET lock_timeout = '60s'")
    other.execute("UPDATE t SET n = 'changed'")
    assert stored(database) == {"changed"}


def test_the_server_shows_no_values(watched):
    database, other = watched

    def work(execute):
        assert execute(ADD, "a secret")
        return other.execute(IN_TRANSACTIONS).fetchall()

    assert database.run(work) == [(ADD.replace("?", "$1"),)]
