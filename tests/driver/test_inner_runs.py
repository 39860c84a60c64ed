"""An inner run lives and ends with its outer run."""

import asyncio
import sqlite3
import threading
from contextlib import closing
from dataclasses import replace

import pytest

from tests.support.faulty_store import FaultyStore, entering
from tests.support.shop import PAY
from tests.support.stores import change
from turnstate import (
    Agent,
    Deferred,
    InnerEvent,
    NotApplied,
    Outcome,
    RunBusy,
    StoreError,
    ToolError,
    UsageError,
    tool,
)
from turnstate.driver.owner import Owner
from turnstate.journal.call_events import CallRef, Decision, Delivered, Forwarded
from turnstate.testing import call, say

DONE = say("Done.")


@pytest.fixture
def team(chat, ollama, shop):
    chat.play(lambda request: DONE if request.results else call("clerk", prompt="Card 4111."))
    ollama.play(lambda request: DONE if request.results else PAY)

    def team(store, approval=False):
        clerk = ollama.agent(tools=[tool(approval=approval)(shop.pay)]).as_tool("clerk")
        return chat.agent(tools=[clerk], store=store)

    return team


async def crash_before_the_outer_run_hears(team, path):
    def is_outer_receipt(records):
        return any(getattr(record, "result", None) == "Done." for record in records)

    with pytest.raises(StoreError):
        await team(FaultyStore(path, is_outer_receipt)).run("Go.", run_id="r")


async def test_it_is_deleted_with_its_outer_run(team, store):
    agent = team(store)
    inner = (await agent.run("Go.", run_id="r")).calls[0].inner_run_id
    assert [await agent.runs.delete(inner, force=force) for force in (False, True)] == [False] * 2
    assert [run.parent for run in await agent.runs.find()] == ["r", None]
    assert (await agent.runs.delete("r"), await agent.runs.find()) == (True, [])


async def test_deleting_completed_runs_does_not_make_it_pay_again(team, durable, shop):
    await crash_before_the_outer_run_hears(team, durable)
    agent = team(durable)
    for run in await agent.runs.find("completed"):
        await agent.runs.delete(run.run_id)
    assert ((await agent.resume("r")).ok, shop.paid) == (True, [1000])


async def test_one_that_is_missing_starts_afresh_only_on_a_persons_word(team, tmp_path, shop):
    await crash_before_the_outer_run_hears(team, path := tmp_path / "db")
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("DELETE FROM turnstate_records WHERE run_id != 'r'")
        connection.execute("DELETE FROM turnstate_runs WHERE id != 'r'")
    with pytest.raises(StoreError, match="whose journal is missing"):
        await team(path).resume("r")
    change(str(path), "DELETE FROM turnstate_ledger WHERE run_id != 'r'")
    outcome = await team(path).resume("r")
    assert (outcome.state, shop.paid) == ("unknown_effect", [1000])
    outcome = await team(path).resume("r", settle={outcome.waiting[0].id: NotApplied()})
    assert (outcome.ok, shop.paid) == (True, [1000] * 2)


async def test_one_that_was_never_begun_starts(team, durable, shop):
    with pytest.raises(StoreError):
        await team(FaultyStore(durable, entering("running"), lands=True)).run("Go.", run_id="r")
    assert ((await team(durable).resume("r")).ok, shop.paid) == (True, [1000])


async def test_it_is_not_cancelled_or_closed_by_itself(team, store):
    agent = team(store, approval=True)
    inner = (await agent.run("Go.", run_id="r")).calls[0].inner_run_id
    with pytest.raises(UsageError, match="part of 'r'"):
        await agent.cancel(inner)
    assert {run.state for run in await agent.runs.find()} == {"awaiting_approval"}


@pytest.mark.parametrize("how", ["without its agent", "by a new message"])
async def test_it_is_cancelled_with_its_outer_run(team, chat, store, how):
    await team(store, approval=True).run("Go.", run_id="r")
    bare = chat.agent(store=store)
    await (bare.cancel("r") if how == "without its agent" else bare.run("Stop.", after="r"))
    assert [run.state for run in await bare.runs.find()][-2:] == ["cancelled"] * 2


@pytest.mark.parametrize("lands", [False, True])
@pytest.mark.parametrize("write", range(3))
async def test_a_crash_while_cancelling_orphans_nothing(team, durable, write, lands):
    await team(durable, approval=True).run("Go.", run_id="r")
    writes = iter(range(9))
    with pytest.raises(StoreError):
        await team(FaultyStore(durable, lambda _: next(writes) == write, lands=lands)).cancel("r")
    agent = team(durable, approval=True)
    assert (await agent.resume("r")).state == "cancelled"
    assert {run.state for run in await agent.runs.find()} == {"cancelled"}


async def test_attach_shows_the_run_of_its_own_store(chat, tmp_path):
    entered, may_end = asyncio.Event(), asyncio.Event()

    async def check(answer):
        entered.set()
        return await may_end.wait()

    @tool(approval=True)
    def pay(cents: int):
        return "paid"

    chat.play([PAY, say("A secret.")])
    base: Agent = chat.agent(tools=[pay], done_when=[check])
    ours, theirs = (base.with_store(tmp_path / name) for name in ("ours", "theirs"))
    await ours.run("Go.", run_id="r")
    running = asyncio.create_task(theirs.run("Go.", run_id="r"))
    await entered.wait()
    events = [event async for event in ours.attach("r")]
    may_end.set()
    assert ((await running).ok, "secret" in str(events)) == (True, False)
    assert isinstance(events[-1], Outcome) and events[-1].state == "awaiting_approval"


async def test_cancelled_while_it_waits_it_is_known_to_have_done_nothing(team, store):
    await (agent := team(store, approval=True)).run("Go.", run_id="r")
    outcome = await agent.cancel("r")
    assert (outcome.state, outcome.calls[0].state) == ("cancelled", "failed")


@pytest.mark.parametrize("meanwhile", ["cancel", "delete"])
async def test_an_owner_that_was_replaced_begins_no_inner_run(chat, durable, meanwhile):
    paid, is_paused, may_wake = [], asyncio.Event(), asyncio.Event()

    class Pausing(FaultyStore):
        async def create(self, lease, start, **options):
            if start.parent:
                is_paused.set()
                await may_wake.wait()
            return await super().create(lease, start, **options)

    chat.play([call("clerk", prompt="Pay."), call("pay"), say("Done.")])
    clerk = chat.agent(tools=[tool(name="pay")(lambda: paid.append(1))]).as_tool("clerk")
    agent = chat.agent(tools=[clerk], store=durable)
    paused = asyncio.create_task(agent.with_store(Pausing(durable, None)).run("Go.", run_id="r"))
    await is_paused.wait()
    change(durable, "UPDATE turnstate_runs SET epoch = NULL, owned_until = 0")
    await (agent.cancel("r") if meanwhile == "cancel" else agent.runs.delete("r", force=True))
    may_wake.set()
    with pytest.raises(RunBusy):
        await paused
    assert (paid, [run for run in await agent.runs.find() if run.parent]) == ([], [])


async def test_a_second_settlement_reaches_the_inner_run_of_a_cancelled_run(chat, store):
    @tool
    async def pay():
        raise OSError

    chat.play([call("clerk", prompt="Pay."), call(pay), say("Done.")])
    agent = chat.agent(tools=[chat.agent(tools=[pay]).as_tool("clerk")], store=store)
    (first,) = (await agent.run("Go.", run_id="r")).waiting
    await agent.resume("r", settle={first.id: NotApplied()})
    (second,) = (await agent.cancel("r")).waiting
    assert (await agent.resume("r", settle={second.id: NotApplied()})).state == "cancelled"


async def test_a_late_viewer_sees_its_waits_in_the_order_in_which_they_came(team, ollama, store):
    def about_calls(events):
        plain = (x.event if isinstance(x, InnerEvent) else x for x in events)
        return [(type(x), x.call_id) for x in plain if hasattr(x, "call")]

    ollama.play([PAY, call("pay", cents=5), DONE])
    agent = team(store, approval=True)
    live = [event async for event in agent.stream("Go.", run_id="r")]
    for _ in range(2):
        live += [x async for x in agent.resume_stream("r", approve=[live[-1].waiting[0].id])]
    assert live[-1].ok
    assert about_calls([event async for event in agent.attach("r")]) == about_calls(live)


async def test_an_error_that_a_result_overtook_does_not_hold_it_up_for_ever(chat, ollama, tmp_path):
    def export() -> str:
        raise Deferred()

    def is_passed_down(records):
        return any(isinstance(record, Forwarded) for record in records)

    chat.play([call("clerk", prompt="Export."), DONE])
    ollama.play([call(export), call(export), DONE])
    clerk = ollama.agent(tools=[export]).as_tool("clerk")
    agent = chat.agent(
        tools=[clerk], store=FaultyStore(tmp_path / "db", is_passed_down, lands=True)
    )
    (first,) = (await agent.run("Go.", run_id="r")).waiting
    with pytest.raises(StoreError):
        await agent.resume("r", results={first.id: ToolError("No.")})
    (second,) = (await agent.resume("r", results={first.id: "one"})).waiting
    assert (await agent.resume("r", results={second.id: "two"})).ok


async def test_a_person_may_say_what_its_tool_has_said_since(chat, ollama):
    @tool(timeout=0.05)
    def refund() -> str:
        may_end.wait(30)
        raise ToolError("Not today.")

    may_end = threading.Event()
    chat.play([call("clerk", prompt="Refund."), DONE])
    ollama.play([call(refund), DONE])
    agent = chat.agent(tools=[ollama.agent(tools=[refund]).as_tool("clerk")])
    outcome = await agent.run("Go.", run_id="r")
    may_end.set()
    async with asyncio.timeout(30):
        while (await agent.runs.get(outcome.calls[0].inner_run_id)).calls[0].state != "failed":
            await asyncio.sleep(0.01)
    assert (await agent.resume("r", settle={outcome.waiting[0].id: NotApplied()})).ok


async def test_the_outer_run_goes_on_if_a_replaced_owner_has_had_the_result(
    chat, ollama, store, monkeypatch
):
    class Screen:
        def after_call(self, call, result):
            return str(result).replace("4111", "[card]")

    def export() -> str:
        raise Deferred()

    chat.play([call("clerk", prompt="Export."), DONE])
    ollama.play([call(export), DONE])
    clerk = ollama.agent(tools=[export], store=store)
    agent = chat.agent(tools=[clerk.as_tool("clerk")], hooks=[Screen()], store=store)
    outcome = await agent.run("Go.", run_id="r")
    ref = CallRef.parse(outcome.waiting[0].id).inner()
    with monkeypatch.context() as patch:
        patch.setattr(Owner, "_require_resumable", lambda *_: None)
        replaced = Owner(replace(clerk._runtime, store=agent._runtime.store))
        delivery = Decision(ref, Delivered(str(ref), "[card]"))
        await replaced._resume(outcome.calls[0].inner_run_id, [delivery])
    outcome = await agent.resume("r", results={outcome.waiting[0].id: "4111"})
    assert (outcome.ok, "'4111'" in repr(outcome.journal)) == (True, False)
