"""What a SQLite file still holds of deleted rows."""

import asyncio
import gc
import multiprocessing
import random
import re
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import psutil
import pytest

from tests.support.stores import bytes_in, change, query
from turnstate import StoreError
from turnstate.store.sqlite import Sqlite
from turnstate.store.sqlite_pages import Pages
from turnstate.testing import say

ADD = "INSERT INTO turnstate_inbox VALUES (?, 'r', ?)"
REMOVE = "DELETE FROM turnstate_inbox WHERE id = ?"


def shuffle_rows(execute, rng, rows, prefix="a", steps=3000):
    """Add, grow and delete rows, so that SQLite keeps moving them. `rows` follows along."""
    for _ in range(steps):
        if len(rows) < 20 or rng.random() < 0.5:
            name = f"<{prefix}{rng.getrandbits(48):012x}>"
            rows[name] = name * rng.choice([1, 3, 10, 30, 70, 400])
            execute(ADD, name, rows[name])
        elif (name := rng.choice(list(rows))) and rng.random() < 0.4:
            rows[name] = name * rng.randrange(1, 60)
            execute("UPDATE turnstate_inbox SET letter = ? WHERE id = ?", rows[name], name)
        else:
            del rows[name]
            execute(REMOVE, name)


def names_in(folder, prefix="a"):
    return {x.decode() for x in re.findall(b"<%b[0-9a-f]{12}>" % prefix.encode(), bytes_in(folder))}


def rows_in(path):
    assert query(path, "PRAGMA integrity_check") == [("ok",)]
    return dict(query(path, "SELECT id, letter FROM turnstate_inbox"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.db"


async def test_the_copies_that_secure_delete_misses_are_wiped_for_good(path, monkeypatch):
    database, rng, rows = Sqlite(path), random.Random(0), {}
    for _ in range(20):  # It is rare, and when it happens depends on SQLite's version.
        database.run(shuffle_rows, rng, rows)
        await database.empty_log()
        if missed := names_in(path.parent) - rows.keys():
            break
    assert missed

    def write_every_page(_):
        database.run(lambda execute: execute("UPDATE turnstate_inbox SET run_id = 's'"))

    # The connection has the pages in its cache, and writes them again once they are wiped.
    database.run(lambda execute: execute("PRAGMA cache_size = 100000"))
    database.run(lambda execute: execute("SELECT * FROM turnstate_inbox ORDER BY id"))
    monkeypatch.setattr(Pages, "sync", write_every_page)
    database.run(database.note_deletion)
    await database.scrub()
    assert (names_in(path.parent), rows_in(path)) == (rows.keys(), rows)


@pytest.mark.parametrize("layout", ["page_size = 4096", "page_size = 65536", "auto_vacuum = FULL"])
async def test_it_wipes_what_another_program_deleted_in_any_layout(path, layout, monkeypatch):
    monkeypatch.setattr("turnstate.store.sqlite._PAGES_IN_A_STEP", 200)
    database, rows = Sqlite(path), {}
    database.run(database.note_deletion)
    with database.closed(), closing(sqlite3.connect(path)) as other, other:
        other.executescript(
            f"PRAGMA journal_mode = DELETE; PRAGMA {layout}; VACUUM; PRAGMA secure_delete = OFF"
        )
        shuffle_rows(lambda sql, *values: other.execute(sql, values), random.Random(1), rows)
        for name in list(rows)[100:]:
            other.execute(REMOVE, [name])
            del rows[name]
    assert names_in(path.parent) > rows.keys()
    await database.scrub()
    assert (names_in(path.parent), rows_in(path)) == (rows.keys(), rows)


def keep_writing(path, prefix, has_begun, is_over, results):
    database, rng, rows = Sqlite(path), random.Random(prefix), {}
    while not is_over.wait(0.002):
        database.run(shuffle_rows, rng, rows, prefix, 10)
        has_begun.set()
    results.put(rows)


async def test_beside_other_writers_it_takes_all_of_ours_and_none_of_theirs(path):
    database, rng, rows = Sqlite(path), random.Random(2), {}
    database.run(shuffle_rows, rng, rows)
    context = multiprocessing.get_context("spawn")
    is_over, results, begun = context.Event(), context.Queue(), [context.Event() for _ in "bc"]
    writers = [
        context.Process(target=keep_writing, args=(path, prefix, has_begun, is_over, results))
        for prefix, has_begun in zip("bc", begun, strict=True)
    ]
    try:
        for writer, has_begun in zip(writers, begun, strict=True):
            writer.start()
            assert has_begun.wait(60)
        for _ in range(8):
            database.run(shuffle_rows, rng, rows, "a", 300)
            database.run(database.note_deletion)
            await database.scrub()
            assert names_in(path.parent) <= rows.keys()
    finally:
        is_over.set()
    for _ in writers:
        rows |= results.get(timeout=60)
    for writer in writers:
        writer.join()
    assert rows_in(path) == rows


async def test_others_may_write_while_the_file_is_searched(path, monkeypatch):
    database, search = Sqlite(path), Pages.with_leftovers

    def search_and_write(pages):
        database.run(lambda execute: execute(ADD, "here", ""))
        change(path, "INSERT INTO turnstate_inbox VALUES ('there', 'r', '')")
        return search(pages)

    monkeypatch.setattr(Pages, "with_leftovers", search_and_write)
    database.run(database.note_deletion)
    await asyncio.gather(*(database.scrub() for _ in range(3)))  # They share one search.
    assert rows_in(path).keys() == {"here", "there"}


async def test_a_deletion_during_a_scrub_gets_one_of_its_own(path, monkeypatch):
    database, rng, rows, sync = Sqlite(path), random.Random(0), {}, Pages.sync

    def delete_more(pages):
        monkeypatch.setattr(Pages, "sync", sync)
        database.run(shuffle_rows, rng, rows)
        database.run(database.note_deletion)

    monkeypatch.setattr(Pages, "sync", delete_more)
    database.run(database.note_deletion)
    await database.scrub()
    await database.scrub()
    assert names_in(path.parent) == rows.keys()


async def test_the_process_keeps_its_locks(path):
    database = Sqlite(path)
    database.run(database.note_deletion)
    await database.scrub()
    # The last connection to close deletes the log, and only our lock says that it is not the last.
    visit = (
        "import sqlite3, sys; c = sqlite3.connect(sys.argv[1]); c.execute(sys.argv[2]); c.close()"
    )
    subprocess.run([sys.executable, "-c", visit, path, "SELECT * FROM sqlite_master"], check=True)
    assert path.with_name("runs.db-wal").exists()


async def test_a_damaged_page_is_reported_and_left_alone(path):
    database = Sqlite(path)
    database.run(lambda execute: execute(ADD, "kept", "SAVED"))
    database.run(database.note_deletion)
    ((page,),) = query(path, "SELECT rootpage FROM sqlite_master WHERE name = 'turnstate_inbox'")
    with database.closed(), path.open("r+b") as file:
        file.seek((page - 1) * 4096 + 5)
        file.write(b"\xff\xff")
    with pytest.raises(StoreError, match=f"page {page} is damaged"):
        await database.scrub()
    assert b"SAVED" in bytes_in(path.parent)


def test_no_file_stays_open_for_a_store_that_is_gone(chat, tmp_path):
    chat.play([say("Done.")])
    earlier = set(threading.enumerate())
    for number in range(8):
        if number == 7:
            # A store's lease thread outlasts it by a beat, and the next erasure closes files.
            for thread in set(threading.enumerate()) - earlier:
                if thread.name == "turnstate-leases":
                    thread.join()
            gc.collect()
        agent = chat.agent(store=tmp_path / f"{number}.db")
        agent.run_sync("Hello.", conversation="c")
        agent.conversations.delete_sync("c")
        del agent
        gc.collect()
    still_open = {x.path for x in psutil.Process().open_files() if x.path.endswith(".db")}
    assert len({path for path in still_open if str(tmp_path) in path}) <= 3
