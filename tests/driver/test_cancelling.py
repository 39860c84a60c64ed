"""Stopping a run, leaving it, and coming back to it."""

import asyncio
import gc

import pytest

from tests.support.faulty_store import FaultyStore, entering
from tests.support.shop import PAY, on_screen, quick
from tests.support.troubled_tools import CHARGE, Gate
from turnstate import Applied, CallStarted, Outcome, Preview, Transition, UsageError, tool
from turnstate.driver.effects import Effects
from turnstate.testing import call, cut, say, stall


async def by_task(agent, task):
    task.cancel()
    await asyncio.wait([task])
    return await agent.runs.get("r")


async def by_id(agent, task):
    outcome = await agent.cancel("r")
    assert (await task).to_dict() == outcome.to_dict()
    return outcome


@pytest.mark.parametrize("stop", [by_task, by_id])
@pytest.mark.parametrize("finishes", [True, False])
async def test_a_write_in_flight_gets_a_grace_period(chat, store, shop, stop, finishes):
    gate = Gate()
    chat.play([CHARGE + PAY, say("Fine.")])
    limits = quick(grace_seconds=20 if finishes else 0.01)
    agent = chat.agent(tools=[gate.charge, shop.pay], store=store, limits=limits)
    task = asyncio.create_task(agent.run("Go.", run_id="r"))
    await gate.entered.wait()
    stopping = asyncio.create_task(stop(agent, task))
    while (await agent.runs.get("r")).calls[1].state != "skipped":
        await asyncio.sleep(0.01)
    if finishes:
        gate.open.set()
    outcome = await stopping
    if not finishes:
        assert outcome.state == (await agent.cancel("r")).state == "unknown_effect"
        with pytest.raises(UsageError, match="Settle"):
            await agent.run("Next.", after="r")
        outcome = await agent.resume("r", settle={outcome.waiting[0].id: Applied("charged")})
    assert (outcome.state, shop.paid) == ("cancelled", [])
    await agent.run("Next.", after="r")
    assert [text[:7] for text in chat.requests[1].results] == ["charged", "Not run"]


async def test_the_model_can_tell_denied_from_never_started(model, shop):
    model.play([PAY + call("pay", cents=1), say("Fine.")])
    agent = model.agent(tools=[tool(approval=True)(shop.pay)])
    waiting = await agent.run("Go.", run_id="r")
    await agent.resume("r", deny=[waiting.waiting[0].id])
    assert (await agent.cancel("r")).state == "cancelled"
    await agent.run("Next.", after="r")
    assert [text[:7] for text in model.requests[1].results] == ["Denied:", "Not run"]


async def test_cancelling_through_the_database(chat, durable):
    chat.play([stall(say("Hm"))])
    events = chat.agent(store=durable, limits=quick(lease_seconds=1)).stream("Go.", run_id="r")
    while not isinstance(await anext(events), Preview):
        pass
    elsewhere = chat.agent(store=FaultyStore(durable, None))
    outcome = await elsewhere.cancel("r")
    assert (outcome.state, outcome.turns[0].transport) == ("cancelled", "abandoned")
    assert [event async for event in events][-1].state == "cancelled"


async def test_cancelling_a_finished_run_changes_nothing(chat):
    chat.play([say("Hi")])
    agent = chat.agent()
    first = await agent.run("Hi", run_id="r")
    assert (await agent.cancel("r")).journal == first.journal


@pytest.mark.parametrize("is_elsewhere", [False, True])
async def test_a_viewer_leaves_and_attaches_again(chat, durable, is_elsewhere):
    gate = Gate()
    chat.play([cut(say("Lost")), say("Charging. ") + CHARGE, say("Done.")])
    agent = chat.agent(tools=[gate.charge], store=durable)
    events = agent.stream("Go.", run_id="r", detach=True)
    await anext(events)
    await events.aclose()
    await gate.entered.wait()
    seen = []
    async for event in (chat.agent(store=durable) if is_elsewhere else agent).attach("r"):
        seen.append(event)
        gate.open.set()
    assert (seen[-1].output, on_screen(seen)) == ("Done.", "Charging. Done.")
    assert [event for event in seen if isinstance(event, Transition)] == seen[-1].path


async def test_attaching_in_the_middle_of_a_response(model):
    model.play([stall(say("Half way"))])
    agent = model.agent()
    events = agent.stream("Go.", run_id="r", detach=True)
    await anext(events)
    await events.aclose()
    seen, again = [], agent.attach("r")
    while on_screen(seen) != "Half way":
        seen.append(await anext(again))
    await agent.cancel("r")
    seen += [event async for event in again]
    assert isinstance(seen[-1], Outcome)
    assert (on_screen(seen), seen[-1].state) == ("", "cancelled")


async def test_an_event_loop_that_closes_just_as_a_call_starts(chat, shop):
    chat.play([PAY])
    agent, before = chat.agent(tools=shop.tools), asyncio.all_tasks()
    events = agent.stream("Go.", run_id="r", detach=True)
    while not isinstance(await anext(events), CallStarted):
        pass
    # As `asyncio.run` does on its way out. The call's task has not had its first step yet.
    for task in (tasks := asyncio.all_tasks() - before):
        task.cancel()
    assert not (await asyncio.wait(tasks, timeout=10))[1]
    assert ((await agent.runs.get("r")).state, shop.paid) == ("unknown_effect", [])


async def test_an_error_that_a_cancelled_caller_never_sees_is_not_left_to_asyncio(
    chat, tmp_path, caplog
):
    chat.play([say("Hello") + stall()])
    agent = chat.agent(store=FaultyStore(tmp_path / "runs.db", entering("cancelled")))
    stream = agent.stream("Hi", run_id="r")
    while not isinstance(await anext(stream), Transition):
        pass
    await stream.aclose()
    del stream
    gc.collect()
    assert (await agent.runs.get("r")).state == "generating"
    assert "never retrieved" not in caplog.text


async def test_attaching_to_a_run_that_still_waits_for_its_instructions(chat):
    async def instructions(deps):
        asked.set()
        await asyncio.sleep(0.1)
        return "Be brief."

    asked = asyncio.Event()
    chat.play([say("Hello.")])
    agent = chat.agent(instructions=instructions)
    running = asyncio.create_task(agent.run("Hi", run_id="r"))
    await asked.wait()
    assert [event async for event in agent.attach("r")][-1].output == (await running).output


async def test_a_run_can_be_deleted_as_soon_as_a_viewer_has_its_outcome(chat, store, monkeypatch):
    async def close_slowly(effects):
        await close(effects)
        await asyncio.sleep(0.2)

    close = Effects.close
    monkeypatch.setattr(Effects, "close", close_slowly)
    chat.play([say("Hello.")])
    agent = chat.agent(store=store)
    events = agent.stream("Hi", run_id="r", detach=True)
    await anext(events)
    await events.aclose()
    assert [event async for event in agent.attach("r")][-1].ok
    assert await agent.runs.delete("r")
