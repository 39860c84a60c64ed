"""What is in a SQLite file, and which files are refused."""

import asyncio
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests.support.shop import PAY, play
from tests.support.stores import change
from tests.support.troubled_tools import CHARGE, flaky
from turnstate import Agent, Runs, StoreError, UsageError
from turnstate.store.locate import open_store
from turnstate.testing import say


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new folder" / "runs.db"


def everything_in(path):
    return b"".join(file.read_bytes() for file in path.parent.iterdir())


async def test_the_files_are_the_owners_alone_and_hold_no_secret(chat, path):
    chat.play([CHARGE])
    charge, _ = flaky(OSError("secret-in-exception"))
    agent = chat.agent(store=path, tools=[charge], api_key="secret-key")
    outcome = await agent.run("A private matter.", deps="secret-deps")
    assert {file.stat().st_mode & 0o777 for file in path.parent.iterdir()} == {0o600}
    assert b"A private matter." in everything_in(path)
    assert b"secret" not in everything_in(path)
    await agent.runs.delete(outcome.run_id, force=True)
    assert b"A private matter." not in everything_in(path)


async def test_a_locked_store_does_not_block_the_event_loop(chat, path):
    agent = chat.agent(store=path)
    await agent.runs.find()
    with closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        running = asyncio.create_task(play(chat, [say("Hi")], store=path))
        await asyncio.sleep(0.1)
        assert not running.done()
    assert (await running).ok


async def test_a_full_store_stops_the_run_and_it_resumes_once_there_is_room(chat, path, shop):
    chat.play([say("x" * 100_000) + PAY, PAY, say("Paid.")])
    agent = chat.agent(store=path, tools=shop.tools)
    await agent.runs.find()
    connection = open_store(path)._process.database._connection
    connection.execute("PRAGMA max_page_count = 12")
    with pytest.raises(StoreError, match="disk is full"):
        await agent.run("Go.", run_id="r")
    assert shop.paid == []
    connection.execute("PRAGMA max_page_count = 100000")
    assert ((await agent.resume("r")).ok, shop.paid) == (True, [1000])


@pytest.mark.parametrize("content", [b"x", b"Shopping list\n" * 100, None])
def test_a_foreign_file_is_refused_untouched(tmp_path, content):
    file = tmp_path / "theirs"
    file.write_bytes(content) if content else change(file, "CREATE TABLE runs (id)")
    before = file.read_bytes(), file.stat().st_mode
    with pytest.raises(StoreError, match=r"not a (database|turnstate journal)"):
        Agent("chat:m", store=file).run_sync("Hi")
    assert (file.read_bytes(), file.stat().st_mode, *tmp_path.iterdir()) == (*before, file)


@pytest.mark.parametrize("source", ["", ":memory:", "mysql://u:secret@db/x", "password=secret", 5])
def test_a_store_that_is_neither_path_nor_url(source):
    with pytest.raises(UsageError, match="postgresql://") as error:
        Agent("chat:m", store=source)
    assert "secret" not in str(error.value)


def test_a_copy_of_the_file_alone_is_whole_once_its_process_has_ended(chat, tmp_path):
    chat.play([say("Hello.")])
    program = (
        "from turnstate import Agent; "
        f"agent = Agent({chat.name!r}, base_url={chat.base_url!r}, store='runs.db'); "
        "agent.run_sync('Hi.', run_id='r')"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    copied = shutil.copy(tmp_path / "runs.db", tmp_path / "copy.db")
    assert Runs(copied).get_sync("r").output == "Hello."
