"""What an operator meets: lost acknowledgements, warnings, and an unfit machine."""

import logging
import os
import sqlite3
import subprocess
import sys
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.support.command_line import invoke
from tests.support.shop import play
from turnstate import Runs, StoreError, ToolError, tool, write_report
from turnstate.store.locate import open_store
from turnstate.store.statements import ledgers
from turnstate.testing import call, say

COMMAND = str(Path(sys.executable).with_name("turnstate"))


def lose_acknowledgements(store, *, may_pass):
    """Every other write commits and then reports a broken connection."""
    database = store._process.database
    transaction, losses = database.transaction, []

    @contextmanager
    def lossy(*, writes):
        with transaction(writes=writes) as execute:
            yield execute
        if writes:
            losses.append(not (losses and losses[-1]) and (may_pass or not losses))
            if losses[-1]:
                raise database.errors[0]("the connection broke")

    database.transaction, database.may_pass = lossy, lambda _: may_pass
    return losses


async def test_lost_acknowledgements_change_nothing(chat, durable, shop):
    chat.play([call("pay", cents=5), say("Paid.")])
    losses = lose_acknowledgements(store := open_store(durable), may_pass=True)
    agent = chat.agent(tools=[tool(approval=True, once="cents")(shop.pay)], store=store)
    waiting = await agent.run("Go.", run_id="r")
    assert (await agent.resume("r", approve=[waiting.waiting[0].id])).ok
    assert (await agent.runs.delete("r"), await agent.runs.find(), shop.paid) == (True, [], [5])
    assert sum(losses) >= 8


async def test_a_claim_that_landed_unacknowledged_does_not_block_the_run(chat, durable):
    chat.play([say("Hi.")])
    lose_acknowledgements(store := open_store(durable), may_pass=False)
    with pytest.raises(StoreError):
        await chat.agent(store=store).run("Go.", run_id="r")
    assert (await chat.agent(store=store).run("Go.", run_id="r")).ok


@pytest.mark.parametrize("what", ["runs", "conversations"])
async def test_a_deletion_that_is_tried_again_spares_what_has_the_name_now(
    chat, durable, monkeypatch, what
):
    chat.play([say("Hi.")])
    agent = chat.agent(store=(store := open_store(durable)))
    await agent.run("Old.", conversation="x", run_id="x")
    write = store._process.commits.write

    async def write_twice(work):
        monkeypatch.undo()
        await write(work)
        await agent.run("New.", conversation="x", run_id="x")
        return await write(work)

    monkeypatch.setattr(store._process.commits, "write", write_twice)
    await getattr(agent, what).delete("x")
    assert [x.text for x in (await agent.runs.get("x")).transcript] == ["New.", "Hi."]


async def test_an_erasure_that_is_tried_again_spares_a_new_ledger(chat, durable, shop, monkeypatch):
    chat.play([call("pay", cents=5), say("Paid."), say("Hi."), call("pay", cents=6), say("Paid.")])
    agent = chat.agent(tools=[shop.pay], store=(store := open_store(durable)))
    await agent.run("Old.", conversation="x")
    write = store._process.commits.write

    async def write_twice(work):
        monkeypatch.undo()
        await write(work)
        await agent.run("Kept.", conversation="x", run_id="kept")
        await agent.run("Deleted.", conversation="x", run_id="deleted")
        await agent.runs.delete("deleted")
        return await write(work)

    monkeypatch.setattr(store._process.commits, "write", write_twice)
    await agent.conversations.delete("x")
    assert [run.run_id for run in await agent.runs.find()] == ["kept"]
    assert shop.paid == [5, 6]


@pytest.mark.parametrize("leaves_only_the_ledger", [False, True])
async def test_an_erasure_that_was_undone_is_done_again(
    chat, durable, shop, monkeypatch, leaves_only_the_ledger
):
    chat.play([call("pay", cents=5), say("Paid.")])
    agent = chat.agent(tools=[shop.pay], store=(store := open_store(durable)))
    await agent.run("Old.", conversation="x", run_id="old")
    write = store._process.commits.write

    async def write_twice(work):
        def undone(execute):
            execute("SAVEPOINT lost")
            work(execute)
            execute("ROLLBACK TO SAVEPOINT lost")

        monkeypatch.undo()
        await write(undone)
        if leaves_only_the_ledger:
            await agent.runs.delete("old")
        return await write(work)

    monkeypatch.setattr(store._process.commits, "write", write_twice)
    await agent.conversations.delete("x")
    assert await agent.runs.find() == []
    assert await store._run(ledgers.first_change, "x") is None


def fail(*_):
    raise OSError("secret")


@pytest.mark.parametrize(
    ("options", "settings", "events"),
    [
        ({}, {}, ["tool_failed"]),
        ({"reconcile": fail}, {}, ["tool_failed", "reconciler_failed"]),
        ({"approval": fail}, {}, ["approval_rule_failed"]),
        ({"once": fail}, {}, ["argument_check_failed"]),
        ({"effect": "read"}, {"done_when": [fail]}, ["tool_failed", "check_failed"]),
    ],
)
async def test_failures_are_logged_without_their_text(chat, caplog, options, settings, events):
    pay = tool(name="pay", **options)(lambda: fail())
    await play(chat, [call(pay), say("Done.")], tools=[pay], **settings)
    logged = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert [line.split("'")[1] for line in logged] == events
    assert all("OSError" in line and __file__ in line and "secret" not in line for line in logged)


async def test_a_tool_that_declines_is_no_failure(chat, caplog):
    def pay():
        raise ToolError("Not now.")

    await play(chat, [call(pay), say("Done.")], tools=[pay])
    assert not caplog.records


def test_an_old_sqlite(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 31, 1))
    with pytest.raises(StoreError, match=r"SQLite 3\.31\.1.* 3\.35"):
        Runs(tmp_path / "db").find_sync()
    assert not (tmp_path / "db").exists()


def test_the_version():
    assert invoke("--version").stdout == f"turnstate {version('turnstate')}\n"


def complaint(*arguments, **streams):
    done = subprocess.run([COMMAND, *arguments], stderr=subprocess.PIPE, text=True, **streams)
    (line,) = done.stderr.splitlines()
    return done.returncode, line


def test_endless_stdin():
    with Path("/dev/zero").open("rb") as endless:
        status, line = complaint("run", "--model", "ollama:m", stdin=endless)
    assert (status, "16 MiB" in line) == (2, True)


@pytest.mark.parametrize("command", ["schema", "diagram chat", "--version", "--help", "run Hi"])
def test_a_full_disk_on_stdout(chat, command):
    chat.play([say("Hi.")])
    options = ["--model", chat.name, "--base-url", chat.base_url] * (command == "run Hi")
    with Path("/dev/full").open("wb") as full:
        status, line = complaint(*command.split(), *options, stdout=full)
    assert (status, "No space left" in line) == (1, True)
    assert ("turnstate show run-" in line) == bool(options)


@pytest.mark.parametrize("way", ["python", "option", "redirection"])
@pytest.mark.parametrize("exists", [False, True])
def test_a_report_is_private_however_it_is_written(chat, tmp_path, way, exists):
    chat.play([say("Hi.")])
    outcome = chat.agent(store=tmp_path / "db").run_sync("Go.", run_id="r")
    page, command = tmp_path / "run.html", ["report", "r", "--store", str(tmp_path / "db")]
    if exists:
        page.touch()
        page.chmod(0o644)
    if way == "python":
        write_report(outcome, page)
    elif way == "option":
        invoke(*command, "-o", str(page))
    else:
        with page.open("wb") as file:
            subprocess.run([COMMAND, *command], stdout=file, check=True, env=os.environ)
    assert (page.stat().st_mode & 0o777, "Hi." in page.read_text()) == (0o600, True)
