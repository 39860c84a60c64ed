"""A service resumes what is due, each once, and reports what it cannot."""

import asyncio
import json
import logging
import subprocess
import sys
import threading
from contextlib import AsyncExitStack

import pytest

from tests.serving.conftest import interrupt, reaching, until
from tests.support.command_line import invoke
from tests.support.stores import change, query
from turnstate import Deferred, UsageError, tool
from turnstate.store import chores
from turnstate.testing import call, say

RULES = """name: shop
rules:
  large: {tools: [pay], require: "false", else: approval, role: boss, within: WITHIN}
"""


def deferring(seconds):
    @tool(effect="read")
    def ask() -> str:
        raise Deferred(seconds=seconds)

    return [ask]


def rules(tmp_path, within):
    (path := tmp_path / "rules.yaml").write_text(RULES.replace("WITHIN", within))
    return path


def by_prompt(request):
    return say("Done.") if request.results else call(request.history[0]["content"])


async def test_each_kind_is_found_and_then_seen_to(site, tmp_path):
    site.model.play(by_prompt)
    site.may_end.set()
    settings = {"tools": [*site.tools, *deferring(0.01)], "task": rules(tmp_path, "1s")}
    agent = site.worker(**settings)
    await agent.run("pay", run_id="expired")
    await agent.run("ask", run_id="overdue")
    await agent.run("refund", run_id="patient")
    await agent.with_(tools=deferring(3600), task=None).run("ask", run_id="not yet")
    await interrupt(site, "interrupted", "look", settings)
    kinds = ["interrupted", "overdue", "expired"]
    await until(lambda: len(agent.runs.find_sync(due=kinds)) == 3)
    for kind in kinds:
        assert [(x.run_id, x.due) for x in await agent.runs.find(due=kind)] == [(kind, kind)]
    async with agent.serving():
        ended = [await reaching(agent, kind, "completed") for kind in kinds]
    assert [run.calls[0].state for run in ended] == ["succeeded", "failed", "denied"]
    assert {x.run_id for x in await agent.runs.find() if x.kind != "final"} == {
        "patient",
        "not yet",
    }
    with pytest.raises(UsageError, match="interrupted, overdue, expired"):
        await agent.runs.find(due="late")


async def test_the_memory_store_finds_what_is_due(chat):
    chat.play(by_prompt)
    agent = chat.agent(tools=deferring(0.01))
    await agent.run("ask", run_id="r")
    await until(lambda: agent.runs.find_sync(due="overdue"))
    assert await agent.runs.find(due=["interrupted", "expired"]) == []


async def test_three_workers_take_each_run_once_and_none_of_another_agent(site):
    site.model.play([say("Hello.")])
    asked = []

    async def deps_for(run):
        asked.append(run.run_id)

    for number in range(12):
        await interrupt(site, str(number))
    await interrupt(site, "other", settings={"name": "faq"})
    async with AsyncExitStack() as stack:
        for _ in range(3):
            await stack.enter_async_context((agent := site.worker(deps_for=deps_for)).serving())
        for number in range(12):
            await reaching(agent, str(number), "completed")
    assert (sorted(map(int, asked)), len(site.model.requests)) == ([*range(12)], 12)
    assert [run.run_id for run in await agent.runs.find(due="interrupted")] == ["other"]


async def test_no_more_than_max_runs_at_a_time(site):
    site.model.play(by_prompt)
    for number in range(5):
        await interrupt(site, str(number), "look")
    async with (agent := site.worker()).serving(max_runs=2):
        await until(lambda: site.started["look"] >= 2)
        await asyncio.sleep(0.2)
        assert site.started["look"] == 2
        site.may_end.set()
        for number in range(5):
            await reaching(agent, str(number), "completed")


async def test_a_run_that_cannot_be_resumed_is_reported_once_and_tried_ever_more_rarely(
    site, caplog
):
    site.model.play([say("Hello.")])
    tries = []

    async def deps_for(run):
        tries.append(run.run_id)
        if len(tries) < 3:
            raise KeyError("a secret")

    await interrupt(site, "r")
    caplog.set_level(logging.WARNING, "turnstate")
    agent, other = (site.worker(deps_for=deps_for) for _ in range(2))
    async with agent.serving(), other.serving():
        await until(lambda: "run_not_resumed" in caplog.text)
        (stuck,) = await agent.runs.find(due="interrupted")
        assert stuck.obstacle == "KeyError was raised in deps_for."
        shown = await asyncio.to_thread(invoke, "show", "r", "--store", site.source)
        assert stuck.obstacle in shown.stdout
        await asyncio.to_thread(change, site.source, "UPDATE turnstate_runs SET tried_at = 0")
        await until(lambda: len(tries) == 2)
        await asyncio.to_thread(change, site.source, "UPDATE turnstate_runs SET tries = 9")
        await asyncio.sleep(0.2)
        assert len(tries) == 2
        await asyncio.to_thread(change, site.source, "UPDATE turnstate_runs SET tried_at = 0")
        await reaching(agent, "r", "completed")
    assert (caplog.text.count("run_not_resumed"), "secret" in caplog.text) == (1, False)
    assert (await agent.runs.find())[0].obstacle is None


async def test_a_message_behind_a_wait_is_no_failure_and_goes_on_when_the_wait_ends(site, caplog):
    site.model.play([call("pay"), call("refund"), say("Done."), say("Second.")])
    asked = []

    async def deps_for(run):
        asked.append(run.run_id)

    async with (agent := site.worker()).serving():
        callers = [asyncio.create_task(agent.run("Go.", conversation="c", run_id="1"))]
        await until(lambda: site.started)
        callers.append(asyncio.create_task(agent.run("More.", conversation="c", run_id="2")))
        await reaching(agent, "2", "queued")
        asyncio.get_running_loop().call_soon(site.may_end.set)
    await asyncio.gather(*callers)
    async with (other := site.worker(deps_for=deps_for)).serving():
        waiting = await reaching(other, "1", "awaiting_approval")
        await until(lambda: "2" in asked)
        await asyncio.sleep(0.2)
        assert asked.count("2") == 1
        await other.resume("1", approve=[waiting.waiting[0].id])
        assert (await reaching(other, "2", "completed")).reply == "Second."
    assert "run_not_resumed" not in caplog.text


async def test_a_late_result_ends_the_doubt_without_a_person(site):
    may_end = threading.Event()

    @tool(effect="write", timeout=0.01)
    def wire() -> str:
        may_end.wait(60)
        return "wired"

    site.model.play(by_prompt)
    async with (agent := site.worker(tools=[wire])).serving():
        assert (await agent.run("wire", run_id="r")).state == "unknown_effect"
        may_end.set()
        assert (await reaching(agent, "r", "completed")).calls[0].result == "wired"


async def test_looking_for_chores_reads_no_ended_run(chat, tmp_path):
    path = str(tmp_path / "runs.db")
    await chat.agent(store=path).runs.find()
    sql = chores._FIND.replace("{now}", "0").replace("?", "1")
    steps = [row[3] for row in query(path, f"EXPLAIN QUERY PLAN {sql}")]
    of_runs = [step for step in steps if step.split()[1] in ("runs", "turnstate_runs")]
    assert [step.split()[4] for step in of_runs] == [
        "turnstate_runs_due",
        "sqlite_autoindex_turnstate_runs_1",
        "turnstate_runs_untold",
    ]
    assert any("turnstate_inbox_results" in step for step in steps)


async def test_the_command_lists_what_is_due(site):
    site.model.play(by_prompt)
    await site.worker().run("refund", run_id="patient")
    await interrupt(site, "left")

    async def runs(*options):
        return await asyncio.to_thread(invoke, "runs", "--store", site.source, *options)

    (line,) = (await runs("--due", "interrupted", "--due", "expired", "--json")).stdout.splitlines()
    assert (json.loads(line)["run_id"], json.loads(line)["due"]) == ("left", "interrupted")
    assert "(interrupted)" in (await runs()).stdout
    assert (await runs("--due", "overdue")).stdout == ""
    assert "interrupted, overdue, expired" in (await runs("--due", "late")).stderr


def test_a_service_with_no_logging_set_up_prints_its_failures(tmp_path):
    program = """
import asyncio, turnstate, turnstate.testing as testing

async def fail(outcome):
    raise KeyError("secret")

async def main(agent):
    async with agent.serving(on_change=fail):
        await agent.run("Hi.")

with testing.ScriptedModel("ollama", [testing.say("Hello.")]) as model:
    asyncio.run(main(model.agent(name="desk", store="runs.db")))
"""
    said = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert (b"on_change_failed" in said.stderr, b"secret" in said.stderr) == (True, False)


async def test_runs_that_hang_take_only_their_own_places(site):
    site.model.play(lambda _: say("Hello."))

    async def deps_for(run):
        site.started[run.run_id] += 1
        if run.run_id != "sound":
            await site.may_end.wait()

    for name in ("hangs", "hangs too"):
        await interrupt(site, name)
    async with (agent := site.worker(deps_for=deps_for)).serving(max_runs=3):
        await until(lambda: len(site.started) == 2)
        await asyncio.to_thread(change, site.source, "UPDATE turnstate_runs SET tried_at = 0")
        await interrupt(site, "sound")
        await reaching(agent, "sound", "completed")
        site.may_end.set()
