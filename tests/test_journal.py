"""What is in a stored journal, and which files are refused."""

import asyncio
import json
import sqlite3
from collections import ChainMap
from contextlib import closing
from pathlib import Path
from typing import get_args

import psycopg
import pytest
from pydantic import BaseModel

from tests import recordings
from tests.shop import LOOK, PAY, play, quick
from tests.test_tools import CHARGE, flaky
from tests.test_unions import Approve
from turnstate import Agent, Applied, Context, Runs, StoreError, UsageError, tool
from turnstate.protocols import PROTOCOLS
from turnstate.run.explain import explain_body
from turnstate.run.records import Replied
from turnstate.store import codec
from turnstate.store.locate import open_store
from turnstate.testing import call, say

FORMAT_1 = Path(__file__).parent / "fixtures" / "format-1"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new folder" / "runs.db"


def everything_in(path):
    return b"".join(file.read_bytes() for file in path.parent.iterdir())


def change(store, sql):
    is_postgres = str(store).startswith("postgresql:")
    with closing(psycopg.connect(store) if is_postgres else sqlite3.connect(store)) as connection:
        connection.execute(sql) if is_postgres else connection.executescript(sql)
        connection.commit()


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


async def test_a_journal_grows_linearly(chat):
    @tool(effect="read")
    async def echo(number: int):
        return f"{number:>1000}"

    async def size(turns):
        script = [*(call(echo, number=n) for n in range(turns)), say("Done.")]
        outcome = await play(chat, script, tools=[echo], limits=quick(turns=99))
        return len(codec.encode(outcome.journal))

    assert await size(40) < 4.1 * await size(10)


@recordings.each_recording()
def test_real_replies_survive_the_journal(path):
    protocol, exchanges = recordings.load(path)
    for exchange in exchanges:
        reply = explain_body(PROTOCOLS[protocol], [exchange["body"].encode()]).reply
        records = [Replied(1.5, reply, "answered")]
        assert codec.decode(codec.encode(records), "r") == records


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


@pytest.fixture
def released(durable):
    """A store as the first release wrote it."""
    script = "".join(file.read_text(encoding="utf-8") for file in sorted(FORMAT_1.glob("*.sql")))
    if not durable.startswith("postgresql:"):
        script = f"PRAGMA application_id = {int.from_bytes(b'trns')}; {script}"
    change(durable, script)
    return durable


def holds(now, then):
    """Later releases may say more, but nothing less and nothing else."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


def test_format_1_opens_whole(released):
    expected = ChainMap(*(json.loads(file.read_bytes()) for file in FORMAT_1.glob("*.json")))
    runs, kinds = Runs(released), set()
    assert {run.run_id for run in runs.find_sync()} == expected.keys()
    for run_id, then in expected.items():
        outcome = runs.get_sync(run_id)
        assert holds(outcome.to_dict() | {"history": outcome.history}, then), run_id
        kinds |= set(map(type, outcome.journal))
    assert kinds == set(get_args(codec.Record)), "a new kind of record needs a fixture of its own"


async def test_runs_of_format_1_carry_on(released, messages, shop):
    messages.play([say("Done.")])
    agent = messages.agent(store=released, tools=[tool(approval=True)(shop.pay), shop.balance])
    approval, doubt = [(await agent.runs.get(x)).waiting[0].id for x in ("approval", "doubt")]
    assert (await agent.resume("approval", approve=[approval])).ok
    assert (await agent.resume("doubt", settle={doubt: Applied()})).ok
    assert (await agent.resume("interrupted")).ok
    assert shop.paid == [1000]


async def test_the_business_keys_of_format_1_hold_in_new_branches(released, chat):
    paid = []
    chat.play([call("pay", order="A") + call("pay", order="B"), say("Done.")])

    @tool(once="order")
    def pay(order: str):
        paid.append(order)

    outcome = await chat.agent(store=released, tools=[pay]).run("Pay both.", after="second")
    assert ([made.state for made in outcome.calls], paid) == (["repeated", "contested"], [])


async def test_a_union_output_of_format_1_is_still_read(released, chat):
    class Reject(BaseModel):
        why: str

    agent = chat.agent(store=released, output=Approve | Reject)
    assert (await agent.runs.get("union")).output == Reject(why="Fraud.")


async def test_an_inner_run_of_format_1_goes_with_its_outer_run(released):
    runs = Runs(released)
    inner = (await runs.get("held")).calls[0].inner_run_id
    assert not await runs.delete(inner, force=True)
    await runs.delete("held", force=True)
    assert inner not in [run.run_id for run in await runs.find()]


async def test_a_run_of_format_1_needs_the_deps_that_its_tools_declare(released, messages):
    @tool(approval=True)
    def pay(ctx: Context[list], cents: int):
        ctx.deps.append(cents)

    agent = messages.agent(store=released, tools=[pay])
    approve = [(await agent.runs.get("approval")).waiting[0].id]
    with pytest.raises(UsageError, match="deps="):
        await agent.resume("approval", approve=approve)


@pytest.mark.parametrize(
    ("sql", "cause"),
    [
        ("UPDATE turnstate_format SET version = 2", "format 2"),
        ("UPDATE turnstate_entries SET records = replace(records, 'TurnKept', 'New')", "upgrade"),
        ("""UPDATE turnstate_entries SET records = replace(records, '"cap"', '"x"')""", "upgrade"),
        ("DELETE FROM turnstate_entries WHERE position = 1", "gap"),
    ],
)
async def test_a_newer_or_damaged_journal_is_refused(released, messages, sql, cause):
    change(released, sql)
    before = Path(released).read_bytes() if cause == "format 2" and "://" not in released else None
    messages.play([LOOK])
    with pytest.raises(StoreError, match=cause):
        await messages.agent(store=released).resume("interrupted")
    assert not messages.requests
    assert before is None or Path(released).read_bytes() == before
