"""Runs that lose their owner or their store, taken up by a fresh agent."""

import asyncio
import threading
import time

import pytest
from pydantic import BaseModel

from tests.support.faulty_store import FaultyStore, entering
from tests.support.shop import LOOK, PAY, Shop, quick, states
from tests.support.troubled_tools import CHARGE, flaky
from turnstate import Applied, NotApplied, RunBusy, StoreError, UsageError, tool
from turnstate.journal.records import Acknowledged, Replied
from turnstate.testing import call, cut, http_error, say, server_call


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "runs.db")


async def interrupt(model, script, store, fails_at, *, lands=False, **settings):
    model.play(script)
    agent = model.agent(store=FaultyStore(store, fails_at, lands=lands), **settings)
    with pytest.raises(StoreError, match="Resume it once the store is back"):
        await agent.run("Go.", run_id="r")
    return agent


async def test_nothing_starts_unless_its_intent_is_stored(chat, durable, shop):
    script = [PAY, PAY, say("Paid.")]
    agent = await interrupt(chat, script, durable, entering("running"), tools=shop.tools)
    assert shop.paid == []
    assert (await agent.runs.find())[0].is_interrupted
    outcome = await agent.resume("r")
    assert (outcome.ok, shop.paid) == (True, [1000])
    assert (outcome.turns[0].generation.status, outcome.usage.unknown_attempts) == ("unknown", 1)


async def test_a_result_that_the_store_missed_is_kept_for_the_resume(chat, durable, shop):
    script = [PAY, say("Paid.")]
    agent = await interrupt(chat, script, durable, entering("succeeded"), tools=shop.tools)
    assert len(chat.requests) == 1
    assert ((await agent.resume("r")).ok, shop.paid) == (True, [1000])


@pytest.mark.parametrize(
    ("options", "state", "tries"),
    [
        ({"effect": "read"}, "completed", 2),
        ({"effect": "idempotent"}, "completed", 2),
        ({}, "unknown_effect", 1),
        ({"reconcile": lambda: Applied("found")}, "completed", 1),
        ({"reconcile": lambda: NotApplied()}, "completed", 2),
        ({"reconcile": lambda: None}, "unknown_effect", 1),
    ],
)
async def test_an_interrupted_call(model, path, shop, options, state, tries):
    charge, keys = flaky("ok", **options)
    tools, script = [charge, shop.pay], [PAY, CHARGE, say("Done.")]
    succeeded = entering("succeeded")
    await interrupt(model, script, path, lambda x: keys and succeeded(x), tools=tools)
    outcome = await model.agent(store=path, tools=tools).resume("r")
    assert (outcome.state, len(keys), len(set(keys)), shop.paid) == (state, tries, 1, [1000])


async def test_a_person_can_settle_an_interrupted_call_at_once(chat, path):
    charge, keys = flaky("ok", reconcile=lambda: NotApplied())
    await interrupt(chat, [CHARGE, say("Done.")], path, entering("succeeded"), tools=[charge])
    agent = chat.agent(store=path, tools=[charge])
    call_id = (await agent.runs.get("r")).calls[0].id
    assert (await agent.resume("r", settle={call_id: Applied("seen")})).ok
    assert (len(keys), chat.requests[1].results) == (1, ["seen"])


@pytest.mark.parametrize("state", ["backing_off", "generating", "answered", "retrieving"])
async def test_a_run_goes_on_from_every_working_state(responses, path, state):
    script = [http_error(429), cut(say("Hi"), stored=True), say("Hi")]
    params = {"store": True}
    await interrupt(responses, script, path, entering(state), lands=True, params=params)
    assert (await responses.agent(store=path, params=params).resume("r")).output == "Hi"


async def test_a_crash_in_generation_is_not_regenerated_past_a_server_tool(responses, path):
    settings = {"params": {"tools": [{"type": "mcp"}]}}
    await interrupt(responses, [server_call() + say("Hi")], path, entering("answered"), **settings)
    outcome = await responses.agent(store=path, **settings).resume("r")
    assert (outcome.state, len(responses.requests)) == ("unknown_disconnect", 1)


async def test_a_background_job_is_found_again_after_a_crash(responses, path):
    settings = {"params": {"background": True}}
    agent = await interrupt(
        responses, [say("Hi")], path, lambda x: isinstance(x[0], Replied), **settings
    )
    assert isinstance((await agent.runs.get("r")).journal[-1], Acknowledged)
    outcome = await responses.agent(store=path, **settings).resume("r")
    assert (outcome.output, len(responses.requests)) == ("Hi", 1)
    assert "retrieving" in states(outcome)


async def test_time_without_an_owner_is_not_work(chat, path, shop, monkeypatch):
    await interrupt(chat, [LOOK, say("42.")], path, entering("succeeded"), tools=shop.tools)
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 86_400)
    approved = tool(approval=True)(shop.pay)
    chat.play([PAY, say("Paid.")])
    agent = chat.agent(store=path, tools=[shop.balance, approved])
    waiting = await agent.resume("r")
    assert (await agent.resume("r", approve=[waiting.waiting[0].id])).ok


@pytest.mark.parametrize(
    ("fails_at", "state"), [("running", "cancelled"), ("succeeded", "unknown_effect")]
)
async def test_cancelling_an_interrupted_run_starts_nothing(chat, path, shop, fails_at, state):
    await interrupt(chat, [PAY + PAY], path, entering(fails_at), tools=shop.tools)
    paid = list(shop.paid)
    outcome = await chat.agent(store=path).cancel("r")
    assert (outcome.state, shop.paid, len(chat.requests)) == (state, paid, 1)


class Total(BaseModel):
    cents: int


async def test_a_finished_run_returns_its_outcome_to_any_agent(chat, messages, durable):
    chat.play([say('{"cents": 5}')])
    first = await chat.agent(store=durable, output=Total).run("Go.")
    agent = messages.agent(store=durable, output=Total)
    for again in await asyncio.gather(*(agent.resume(first.run_id) for _ in range(4))):
        assert (again.output, again.to_dict()) == (Total(cents=5), first.to_dict())


async def test_a_second_resume_is_busy_for_longer_than_a_lease(chat, durable):
    entered, release = asyncio.Event(), asyncio.Event()

    async def charge(cents: int):
        entered.set()
        await release.wait()

    chat.play([CHARGE, say("Done.")])
    agent = chat.agent(store=durable, tools=[charge], limits=quick(lease_seconds=1))
    running = asyncio.create_task(agent.run("Go.", run_id="r"))
    await entered.wait()
    time.sleep(1.3)  # Not even a blocked event loop loses the lease.
    with pytest.raises(RunBusy):
        await agent.resume("r")
    release.set()
    assert (await running).ok


async def test_a_late_result_is_recorded_and_holds_off_other_processes(chat, durable):
    starts, release = [], threading.Event()

    @tool(timeout=0.05, reconcile=lambda: NotApplied())
    def charge(cents: int):
        starts.append(cents)
        release.wait(20)
        return "late"

    chat.play([CHARGE, say("Done.")])
    waiting = await chat.agent(store=durable, tools=[charge]).run("Go.", run_id="r")
    other = chat.agent(store=durable, tools=[charge])
    assert (await other.resume("r")).state == "unknown_effect"
    with pytest.raises(UsageError, match="still running"):
        await other.resume("r", settle={waiting.waiting[0].id: NotApplied()})
    release.set()
    while not (await other.runs.get("r")).receipts or (await other.runs.find())[0].has_owner:
        await asyncio.sleep(0.01)
    assert "has reported since" in (await other.runs.get("r")).explanation
    assert ((await other.resume("r")).ok, starts, chat.requests[1].results) == (True, [5], ["late"])


async def test_a_repeated_settlement_does_not_vouch_for_the_next_try(chat):
    charge, keys = flaky(OSError(), OSError(), "ok")
    chat.play([CHARGE, say("Done.")])
    agent = chat.agent(tools=[charge])
    settle = {(await agent.run("Go.", run_id="r")).waiting[0].id: NotApplied()}
    for _ in range(2):
        outcome = await agent.resume("r", settle=settle)
        assert (outcome.state, len(keys)) == ("unknown_effect", 2)
    assert (await agent.resume("r", settle={outcome.waiting[0].id: NotApplied()})).ok


def send(cents: int, currency: str = "EUR"): ...
def other_default(cents: int, currency: str = "GBP"): ...
def other_arguments(euros: int): ...
def one_more_option(cents: int, currency: str = "EUR", note: str = ""): ...


@pytest.mark.parametrize(
    ("now", "change"),
    [
        (None, "does not have"),
        (other_default, "another default for 'currency'"),
        (other_arguments, "no longer takes its arguments"),
        (one_more_option, None),
    ],
)
async def test_a_changed_tool(chat, path, now, change):
    chat.play([call("send", cents=5), say("Done.")])
    waiting = await chat.agent(store=path, tools=[tool(approval=True)(send)]).run("Go.", run_id="r")
    tools = [tool(name="send")(now)] if now else Shop().tools
    agent, ids = chat.agent(store=path, tools=tools), [waiting.waiting[0].id]
    if change:
        with pytest.raises(UsageError, match=change):
            await agent.resume("r", approve=ids)
        assert (await agent.runs.get("r")).journal == waiting.journal
    assert (await agent.resume("r", **{"deny" if change else "approve": ids})).ok


@pytest.mark.parametrize(
    ("options", "change"),
    [
        ({}, "was declared 'read' and is now 'write'"),
        ({"effect": "read", "approval": True}, "needs"),
    ],
)
async def test_a_read_that_has_become_riskier_is_not_run_again(chat, path, shop, options, change):
    await interrupt(chat, [LOOK], path, entering("succeeded"), tools=shop.tools)
    with pytest.raises(UsageError, match=change):
        await chat.agent(store=path, tools=[tool(**options)(shop.balance)]).resume("r")
    assert shop.looked == ["main"]


async def test_another_protocol_is_refused_and_another_machine_works(chat, ollama, path, tmp_path):
    await interrupt(chat, [say("Hi")], path, entering("answered"))
    with pytest.raises(UsageError, match="'chat' protocol"):
        await ollama.agent(store=path).resume("r")
    (machine := tmp_path / "mine.yaml").write_text("name: mine\nextends: chat")
    outcome = await chat.agent(store=path, machine=machine).resume("r")
    assert (outcome.ok, outcome.path[0].machine, outcome.path[-1].machine) == (True, "chat", "mine")
