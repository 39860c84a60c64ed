"""Inside a service no caller cancels a run, and leaving it hands the runs over."""

import asyncio
import threading
from contextlib import aclosing, nullcontext

import pytest

from tests.serving.conftest import Site, reaching, until
from turnstate import (
    Agent,
    Consent,
    Context,
    Deferred,
    Limits,
    RunBusy,
    Runs,
    StoreError,
    UsageError,
    tool,
)
from turnstate.serving.service import in_custody
from turnstate.testing import call, say, stall


async def leave_while(service, then=lambda: None):
    """Leave the service, and do something once that has begun."""
    leaving = asyncio.create_task(service.__aexit__(None, None, None))
    await asyncio.sleep(0)
    then()
    await leaving


async def entered(agent, **settings):
    await (service := agent.serving(**settings)).__aenter__()
    return service


async def carried_on(site, run_id="r", state="completed", **settings):
    async with (other := site.worker(**settings)).serving():
        return await reaching(other, run_id, state)


@pytest.mark.parametrize("way", ["run", "stream"])
async def test_a_cancelled_caller_only_stops_waiting(site, way):
    site.model.play([call("pay"), say("Paid.")])
    agent = site.worker()

    async def read():
        async with aclosing(agent.stream("Pay.", run_id="r")) as events:
            async for _ in events:
                pass

    async with agent.serving():
        caller = asyncio.create_task(agent.run("Pay.", run_id="r") if way == "run" else read())
        await until(lambda: site.started)
        caller.cancel()
        await asyncio.wait([caller])
        site.may_end.set()
        await reaching(agent, "r", "completed")
    assert (caller.cancelled(), site.ended) == (True, {"pay": 1})


async def test_cancel_still_cancels(site):
    site.model.play([call("look")])
    async with (agent := site.worker()).serving():
        caller = asyncio.create_task(agent.run("Look.", run_id="r"))
        await until(lambda: site.started)
        assert (await agent.cancel("r")).state == (await caller).state == "cancelled"


async def test_a_write_gets_its_grace_and_the_next_one_does_not_start(site):
    site.model.play([call("pay", to="a") + call("pay", to="b"), say("Paid.")])
    service = await entered(agent := site.worker())
    caller = asyncio.create_task(agent.run("Pay.", run_id="r"))
    await until(lambda: site.started)
    await leave_while(service, site.may_end.set)
    assert ((await caller).state, site.started, site.ended) == ("pending_tool", {"a": 1}, {"a": 1})
    await carried_on(site)
    assert (site.started, len(site.model.requests)) == ({"a": 1, "b": 1}, 2)


async def test_a_write_that_outlasts_its_grace_is_in_doubt_and_not_repeated(site):
    site.model.play([call("pay"), say("Paid.")])
    async with (agent := site.worker(limits={"grace_seconds": 0})).serving():
        caller = asyncio.create_task(agent.run("Pay.", run_id="r"))
        await until(lambda: site.started)
    await caller
    await carried_on(site, state="unknown_effect")
    assert site.started == {"pay": 1}


async def test_a_thread_that_outlasts_its_grace_brings_its_result(site):
    has_begun, may_end = threading.Event(), threading.Event()

    @tool(effect="write")
    def wire() -> str:
        has_begun.set()
        may_end.wait(60)
        return "wired"

    site.model.play([call("wire"), say("Wired.")])
    async with (other := site.worker(tools=[wire])).serving():
        async with (agent := site.worker(tools=[wire], limits={"grace_seconds": 0})).serving():
            caller = asyncio.create_task(agent.run("Wire.", run_id="r"))
            await until(has_begun.is_set)
        await caller
        may_end.set()
        outcome = await reaching(other, "r", "completed")
    assert [(x.result, x.tries) for x in outcome.calls] == [("wired", 1)]
    assert "unknown_effect" not in [step.dest for step in outcome.path]


async def test_deploys_use_up_no_retry_of_a_response_or_a_read(site):
    site.model.play([stall(), stall(), call("look"), say("Seen.")])
    service = await entered(agent := site.worker())
    caller = asyncio.create_task(agent.run("Look.", run_id="r"))
    for requests, reads in [(1, 0), (2, 0), (3, 1), (3, 2)]:
        seen = requests, reads
        await until(lambda x=seen: (len(site.model.requests), site.started["look"]) == x)
        await leave_while(service)
        service = await entered(agent := site.worker())
    site.may_end.set()
    assert (await reaching(agent, "r", "completed")).calls[0].result == "done"
    await leave_while(service)
    assert (await caller).state == "generating"


async def test_an_idempotent_call_that_waits_for_its_next_try_is_left_so(site):
    tries = []

    @tool(effect="idempotent")
    async def put() -> str:
        tries.append(1)
        if len(tries) == 1:
            await site.may_end.wait()
            raise ConnectionError
        return "put"

    site.model.play([call("put"), say("Done.")])
    settings = {"tools": [put], "limits": {"retries": 1, "backoff_seconds": 0}}
    service = await entered(agent := site.worker(**settings))
    caller = asyncio.create_task(agent.run("Put.", run_id="r"))
    await until(lambda: tries)
    await leave_while(service, site.may_end.set)
    assert ((await caller).calls[0].state, len(tries)) == ("backing_off", 1)
    assert (await carried_on(site, **settings)).calls[0].result == "put"


async def test_an_inner_run_is_handed_over_with_its_outer_one(site):
    def script(request):
        is_inner = request.history[0]["content"] == "Pay twice."
        if request.results:
            return say("Done.")
        both = call("pay", to="a") + call("pay", to="b")
        return both if is_inner else call("clerk", prompt="Pay twice.")

    site.model.play(script)
    tools = [site.worker(name="clerk").as_tool()]
    service = await entered(agent := site.worker(tools=tools))
    caller = asyncio.create_task(agent.run("Have it paid.", run_id="r"))
    await until(lambda: site.started)
    await leave_while(service, site.may_end.set)
    assert ((await caller).state, site.ended) == ("pending_tool", {"a": 1})
    await carried_on(site, tools=tools)
    assert site.started == {"a": 1, "b": 1}


async def test_messages_in_line_and_those_that_come_meanwhile_keep_their_order(site):
    site.model.play([call("pay"), say("Paid."), say("Second."), say("Third.")])
    service = await entered(agent := site.worker())
    callers = []

    def send(name):
        callers.append(asyncio.create_task(agent.run(name, conversation="c", run_id=name)))

    send("1")
    await until(lambda: site.started)
    send("2")
    await reaching(agent, "2", "queued")
    leaving = asyncio.create_task(leave_while(service, lambda: send("3")))
    await reaching(agent, "3", "queued")
    site.may_end.set()
    await leaving
    states = [outcome.state for outcome in await asyncio.gather(*callers)]
    assert (states, len(site.model.requests)) == (["pending_tool", "queued", "queued"], 1)
    await carried_on(site, "3")
    replies = [run.reply for run in (await agent.conversations.get("c")).runs]
    assert replies == ["Paid.", "Second.", "Third."]


async def test_a_message_and_an_approval_that_come_while_it_leaves_are_kept(site):
    site.model.play(lambda x: say("Done.") if x.results else call(x.history[0]["content"]))
    service = await entered(agent := site.worker())
    waiting = await agent.run("refund", run_id="approved")
    holding = asyncio.create_task(agent.run("pay"))
    await until(lambda: site.started)
    leaving = asyncio.create_task(leave_while(service))
    await asyncio.sleep(0.01)
    approved = await agent.resume("approved", approve=[waiting.waiting[0].id])
    new = await agent.run("look", run_id="new")
    assert (approved.state, new.state, site.started) == ("pending_tool", "ready", {"pay": 1})
    site.may_end.set()
    await asyncio.gather(leaving, holding)
    await carried_on(site, "approved")
    await carried_on(site, "new")
    assert site.ended == {"pay": 1, "refund": 1, "look": 1}


async def test_a_run_on_another_thread_is_handed_over_too(site):
    site.model.play([stall(), say("Hello.")])
    async with (agent := site.worker()).serving():
        caller = asyncio.create_task(asyncio.to_thread(agent.run_sync, "Hi.", run_id="r"))
        await until(lambda: site.model.requests)
    assert (await caller).state == "generating"
    await carried_on(site)


@pytest.mark.parametrize("is_durable", [True, False])
def test_a_closing_event_loop_leaves_a_durable_run_and_cancels_any_other(
    chat, tmp_path, is_durable
):
    chat.play([stall(), say("Hello.")])
    store = tmp_path / "runs.db" if is_durable else None
    agent, tasks = chat.agent(store=store, limits=Limits(retries=0)), []

    async def main():
        tasks.append(asyncio.create_task(agent.run("Hi.", run_id="r")))
        await until(lambda: chat.requests)

    asyncio.run(main())
    if is_durable:
        assert [run.due for run in Runs(store).find_sync()] == ["interrupted"]
    assert agent.resume_sync("r").state == ("completed" if is_durable else "cancelled")


async def test_what_cannot_be_served_is_refused(tmp_path):
    @tool(effect="read")
    def mine(ctx: Context[str]) -> str:
        return ctx.deps

    agent = Agent("chat:m", name="desk", store=tmp_path / "runs.db")
    refusals = {
        "store=": Agent("chat:m", name="desk").serving(),
        "name=": Agent("chat:m", store=tmp_path / "runs.db").serving(),
        "deps_for=": agent.with_(tools=[mine]).serving(),
        "needs some": agent.with_(tools=[Agent("chat:m", tools=[mine]).as_tool("x")]).serving(),
        "on_change=": agent.serving(on_change=print),
        "erase_after=": agent.serving(erase_after=90),
        "max_runs=": agent.serving(max_runs=0),
        "already": agent.serving(),
    }
    for cause, service in refusals.items():
        with pytest.raises(UsageError, match=cause):
            async with agent.serving() if cause == "already" else nullcontext(), service:
                pass
    async with (personal := agent.with_(instructions=str)).serving():
        with pytest.raises(UsageError, match="deps_for="):
            await personal.run("Hi.", deps="ann")


async def test_a_variant_whose_runs_a_deploy_would_give_more_is_refused(site, tmp_path):
    (tmp_path / "rules.yaml").write_text("name: x\nrules: {no_pay: {tools: [pay], require: false}}")
    site.model.play(lambda _: say("Hello."))
    agent = site.worker()
    variants = [
        ("fewer tools", agent.with_(tools=site.tools[:1])),
        ("other or fewer", agent.with_(tools=Site(site.model, site.source).tools)),
        ("task files", agent.with_(task=tmp_path / "rules.yaml")),
        ("another model", agent.with_(model="chat:other", base_url=site.model.base_url)),
        ("instructions", agent.with_(instructions="Tell nothing of other customers.")),
        ("checks", agent.with_(done_when=[bool])),
        ("output", agent.with_(output=int)),
        ("or key", agent.with_(api_key="another tenant's")),
    ]
    async with agent.serving():
        for cause, variant in variants:
            with pytest.raises(UsageError, match=cause):
                await variant.run("Hi.")
            with pytest.raises(UsageError, match=cause):
                await anext(variant.stream("Hi."))
        assert await agent.runs.find() == []
        assert (await agent.with_(tools=site.tools[:1], name="guests").run("Hi.")).ok
        assert (await agent.with_(limits=Limits(turns=2), params={"seed": 1}).run("Hi.")).ok


async def test_a_run_that_a_last_notice_resumes_is_handed_over(site):
    site.model.play([call("refund"), say("Done.")])
    site.may_end.set()
    agent = site.worker()

    async def approve(outcome):
        await until(lambda: is_leaving)
        await agent.resume(outcome.run_id, approve=[call.id for call in outcome.waiting])

    is_leaving = False
    async with agent.serving(on_change=approve):
        await agent.run("Refund.", run_id="r")
        is_leaving = True
    assert not site.started
    assert (await carried_on(site)).receipts


async def test_a_message_whose_sender_was_cut_off_outlives_an_error(site):
    site.model.play([say("Hello.")])

    async def instructions(deps):
        site.started["instructions"] += 1
        await site.may_end.wait()
        if site.started["instructions"] == 1:
            raise ConnectionError
        return "Help."

    async with (agent := site.worker(instructions=instructions)).serving():
        caller = asyncio.create_task(agent.run("Hi.", conversation="c", run_id="r"))
        await until(lambda: site.started)
        caller.cancel()
        await asyncio.wait([caller])
        site.may_end.set()
        assert (await reaching(agent, "r", "completed")).output == "Hello."


async def second_sender(site, monkeypatch):
    """Send the message again, in a service. Return both once it waits for the first sender."""
    service = await entered(agent := site.worker())
    waits = []

    def never(*_):
        waits.append(asyncio.get_running_loop().create_future())
        return waits[-1]

    monkeypatch.setattr(agent._runtime.store, "until", never)
    caller = asyncio.create_task(agent.run("Hi.", conversation="c", run_id="r"))
    await until(lambda: waits)
    return service, caller


@pytest.mark.parametrize("first_fails", ["before", "after"])
async def test_a_second_sender_is_not_told_that_a_message_is_kept_which_may_be_withdrawn(
    site, monkeypatch, first_fails
):
    async def instructions(deps):
        site.started["instructions"] += 1
        await site.may_end.wait()
        raise ConnectionError

    sending = site.worker(instructions=instructions).run("Hi.", conversation="c", run_id="r")
    first = asyncio.create_task(sending)
    await until(lambda: site.started)
    service, second = await second_sender(site, monkeypatch)
    if first_fails == "before":
        site.may_end.set()
        await asyncio.wait([first])
    await leave_while(service)
    site.may_end.set()
    errors = await asyncio.gather(first, second, return_exceptions=True)
    assert [type(error) for error in errors] == [ConnectionError, RunBusy]


async def test_a_second_sender_gets_a_run_that_has_begun_as_it_stands(site, monkeypatch):
    site.model.play([call("pay"), say("Paid.")])
    first = asyncio.create_task(site.worker().run("Hi.", conversation="c", run_id="r"))
    await until(lambda: site.started)
    service, second = await second_sender(site, monkeypatch)
    await leave_while(service)
    assert (await second).state == "pending_tool"
    site.may_end.set()
    assert (await first).ok


async def test_a_yes_that_was_handed_over_gets_more_than_one_try(site):
    @tool(effect="write", confirm=True)
    def pay() -> str:
        """Pay."""
        return "paid"

    async def is_yes(question, message):
        site.started["judging"] += 1
        await site.may_end.wait()
        return True

    async def deps_for(run):
        site.started[run.run_id] += 1
        if (run.run_id, site.started["yes"]) == ("yes", 1):
            raise ConnectionError

    site.model.play([call("pay"), say("Done.")])
    settings = {"tools": [pay], "consent": Consent("OK?", is_yes)}
    async with (agent := site.worker(limits={"grace_seconds": 0.01}, **settings)).serving():
        await agent.run("Pay.", conversation="c", run_id="r")
        caller = asyncio.create_task(agent.run("Yes.", conversation="c", run_id="yes"))
        await until(lambda: site.started)
    site.may_end.set()
    assert (await caller).state == "queued"
    assert (await carried_on(site, deps_for=deps_for, **settings)).receipts


async def test_a_result_that_its_owner_had_no_time_to_take_is_taken_by_the_next(site):
    ids = []

    @tool(effect="read")
    async def export(ctx: Context[None]) -> str:
        ids.append(ctx.call_id)
        raise Deferred

    async def instructions(deps):
        site.started["instructions"] += 1
        await asyncio.sleep(3600 if site.started["instructions"] == 2 else 0)
        return "Help."

    site.model.play([call("export") + call("look"), say("Done.")])
    settings = {"tools": [*site.tools, export], "instructions": instructions}
    async with (agent := site.worker(limits={"grace_seconds": 0.01}, **settings)).serving():
        caller = asyncio.create_task(agent.run("Go.", run_id="r"))
        await until(lambda: ids)
        while (await agent.runs.get("r")).calls[0].state != "awaiting_result":
            await asyncio.sleep(0.01)
        await site.worker(**settings).resume("r", results={ids[0]: "file"})
        site.may_end.set()
        await until(lambda: site.started["instructions"] == 2)
    assert (await caller).state == "awaiting_result"
    assert (await carried_on(site, **settings)).calls[0].result == "file"


async def test_what_a_write_returned_in_an_outage_is_not_lost_to_another_worker(site, monkeypatch):
    site.model.play([call("pay"), say("Done.")])
    site.may_end.set()
    agent = site.worker()
    store, failures = agent._runtime.store, [StoreError("It is away.")]
    append = store.append

    async def failing_once(*given):
        if site.ended and failures:
            raise failures.pop()
        await append(*given)

    monkeypatch.setattr(store, "append", failing_once)
    async with in_custody(agent._runtime):
        with pytest.raises(StoreError):
            await agent.run("Pay.", run_id="r")
        assert (await carried_on(site)).calls[0].result == "done"
    assert site.started == {"pay": 1}
