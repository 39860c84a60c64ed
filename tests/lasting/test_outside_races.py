"""Results and settlements from outside that meet a cancel, a crash or a reconciler."""

import asyncio

import pytest

from tests.support.faulty_store import FaultyStore, entering
from tests.support.stores import change
from turnstate import Context, Deferred, NotApplied, StoreError, ToolError, tool
from turnstate.testing import call, say


async def test_an_early_result_does_not_hang_a_cancelled_run(chat, store):
    has_posted, is_stopped = asyncio.Event(), asyncio.Event()

    @tool(reconcile=lambda: None)
    async def job(ctx: Context[None], number: int):
        if number == 2:
            await agent.resume(ctx.run_id, results={ctx.call_id: ToolError("No.")})
            has_posted.set()
            await is_stopped.wait()
        raise Deferred

    chat.play([call(job, number=1) + call(job, number=2)])
    agent = chat.agent(tools=[job], store=store)
    running = asyncio.create_task(agent.run("Go.", run_id="r"))
    await has_posted.wait()
    await store.ask_to_stop("r")
    is_stopped.set()
    assert (await asyncio.wait([running], timeout=10))[0]
    assert [made.state for made in running.result().calls] == ["unknown", "failed"]


async def test_a_result_for_the_inner_run_of_a_run_that_crashed_before_it_waited(chat, durable):
    started = []

    async def job(ctx: Context[None]):
        started.append(ctx)
        raise Deferred

    chat.play([call("clerk", prompt="Do it."), call(job), say("Done."), say("All done.")])
    clerk = chat.agent(tools=[job]).as_tool("clerk")
    agent = chat.agent(tools=[clerk], store=FaultyStore(durable, entering("held")))
    with pytest.raises(StoreError):
        await agent.run("Go.", run_id="r")
    outcome = await agent.resume(started[0].run_id, results={started[0].call_id: "ready"})
    assert (outcome.run_id, outcome.reply, len(started)) == ("r", "All done.", 1)


async def test_a_settlement_does_not_vouch_for_a_try_that_a_reconciler_allowed_since(chat, store):
    findings, tries = iter([None, NotApplied()]), []

    @tool(reconcile=lambda: next(findings, None))
    async def pay():
        tries.append(1)
        raise OSError

    chat.play([call(pay), say("Done.")])
    agent = chat.agent(tools=[pay], store=store)
    (seen,) = (await agent.run("Go.", run_id="r")).waiting
    await agent.resume("r")
    outcome = await agent.resume("r", settle={seen.id: NotApplied()})
    assert (outcome.state, len(tries)) == ("unknown_effect", 2)


async def test_an_earlier_owner_does_not_throw_a_later_calls_result_away(chat, durable):
    started, has_let_go, has_posted = [], asyncio.Event(), asyncio.Event()

    class Slow(FaultyStore):
        async def release(self, lease, **options):
            await super().release(lease, **options)
            has_let_go.set()
            await has_posted.wait()

    async def job(ctx: Context[None], number: int):
        started.append(ctx.call_id)
        if number == 2:
            await agent.resume("r", results={ctx.call_id: "second"})
            has_posted.set()
            await earlier
        raise Deferred

    chat.play([call(job, number=1), call(job, number=2), say("Done.")])
    agent = chat.agent(tools=[job], store=durable)
    earlier = asyncio.create_task(agent.with_store(Slow(durable, None)).run("Go.", run_id="r"))
    await has_let_go.wait()
    assert (await agent.resume("r", results={started[0]: "first"})).reply == "Done."


async def test_a_stop_that_overtakes_an_early_result_raises_nothing(messages, store):
    posted = []

    @tool(effect="read")
    async def look(ctx: Context[None]):
        await agent.resume(ctx.run_id, results={ctx.call_id: ToolError("No.")})
        posted.append(ctx.call_id)
        raise Deferred

    async def pay():
        raise OSError

    async def instructions(_):
        if posted:
            await store.ask_to_stop("r")
            await asyncio.Event().wait()
        return "Be brief."

    messages.play([call(pay) + call(look)])
    agent = messages.agent(
        tools=[look, pay], store=store, instructions=instructions, early_reads=True
    )
    outcome = await agent.run("Go.", run_id="r")
    assert {x.name: x.state for x in outcome.calls} == {"pay": "unknown", "look": "skipped"}


async def test_an_owner_that_claims_a_run_again_drops_what_it_heard_before(chat, durable):
    tries, are_both_running = [], asyncio.Event()

    async def job():
        raise Deferred

    @tool(effect="read")
    async def look(place: int):
        tries.append(place)
        if len(tries) == 2:
            change(durable, "UPDATE turnstate_runs SET epoch = NULL, owned_until = 0")
            are_both_running.set()
        await are_both_running.wait()
        return "stale" if len(tries) == 2 else "fresh"

    chat.play([call(job), call(look, place=1) + call(look, place=2), say("Done.")])
    agent = chat.agent(tools=[job, look], store=durable)
    (waiting,) = (await agent.run("Go.", run_id="r")).waiting
    outcome = await agent.resume("r", results={waiting.id: "ready"})
    assert [made.result for made in outcome.calls] == ["ready", "fresh", "fresh"]
