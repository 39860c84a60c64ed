"""Approval, denial, and business keys."""

import asyncio
from decimal import Decimal

import pytest

from tests.support.shop import LOOK, PAY, play
from turnstate import RunBusy, ToolError, UnknownRun, UsageError, receipt, tool
from turnstate.store.memory import store as memory
from turnstate.testing import call, say


@pytest.fixture
def tools(shop):
    return [tool(approval=lambda cents: cents > 100)(shop.pay), shop.balance]


async def test_an_approval_is_claimed_once_and_harmless_to_repeat(chat, store, shop, tools):
    chat.play([LOOK + call("pay", cents=5) + PAY, say("Paid.")])
    agent = chat.agent(tools=tools, store=store)
    waiting = await agent.run("Go.")
    assert (waiting.state, shop.paid, shop.looked) == ("awaiting_approval", [5], ["main"])
    ids = [call.id for call in waiting.waiting]
    racing = (agent.resume(waiting.run_id, approve=ids) for _ in range(8))
    results = await asyncio.gather(*racing, return_exceptions=True)
    assert all(isinstance(result, RunBusy) or result.ok for result in results)
    assert ((await agent.resume(waiting.run_id, approve=ids)).ok, shop.paid) == (True, [5, 1000])
    with pytest.raises(UsageError, match="cannot be denied"):
        await agent.resume(waiting.run_id, deny=ids)


async def test_an_approval_covers_one_call(model, shop, tools):
    model.play([PAY])
    agent = model.agent(tools=tools)
    ids = [(await agent.run("Go.", run_id="r")).waiting[0].id]
    for _ in range(2):
        assert (await agent.resume("r", approve=ids)).state == "awaiting_approval"
    assert shop.paid == [1000]


async def test_a_denial_reaches_the_model_with_its_reason(model, shop, tools):
    model.play([PAY, say("Sorry.")])
    agent = model.agent(tools=tools, done_when=[receipt("pay")])
    waiting = await agent.run("Go.")
    outcome = await agent.resume(waiting.run_id, deny={waiting.waiting[0].id: "Too much."})
    assert (outcome.state, shop.paid, len(model.requests)) == ("rejected", [], 2)
    assert model.requests[1].results[0].startswith("Denied")
    assert model.requests[1].results[0].endswith("Too much.")


async def test_after_denies_what_waits_and_closes_the_run(chat, store, shop, tools):
    chat.play([PAY, say("Fine.")])
    agent = chat.agent(tools=tools, store=store)
    waiting = await agent.run("Go.")
    assert (await agent.run("Never mind.", after=waiting)).ok
    with pytest.raises(UsageError, match="its state is denied"):
        await agent.resume(waiting.run_id, approve=[waiting.waiting[0].id])
    assert (shop.paid, (await agent.runs.get(waiting.run_id)).state) == ([], "cancelled")


async def test_the_memory_store_lets_go_of_runs_that_waited_long_ago(chat, tools, monkeypatch):
    monkeypatch.setattr(memory, "_RECENT_ENDINGS", 2)
    chat.play([PAY])
    agent = chat.agent(tools=tools)
    ids = [(await agent.run("Go.")).run_id for _ in range(4)]
    for run_id in ids[1:]:
        await agent.cancel(run_id)
    assert [run.run_id for run in await agent.runs.find()] == [ids[3], ids[2], ids[0]]
    with pytest.raises(UnknownRun):
        await agent.resume(ids[1])


def refunder(**options):
    done = []

    @tool(**{"once": "order", **options})
    async def refund(order: str, cents: Decimal):
        if not cents:
            raise ToolError("Nothing to refund.")
        done.append((order, cents))
        return f"refund {len(done)}"

    return refund, done


def refund(order, cents):
    return call("refund", order=order, cents=cents)


async def test_a_business_key_is_served_once(model):
    function, done = refunder()
    script = [refund("A", 0), refund("A", 5) + refund("A", 6), refund("A", 7) + refund("B", 8)]
    outcome = await play(model, [*script, say("Done.")], tools=[function])
    assert done == [("A", 5), ("B", 8)]
    assert [receipt.result for receipt in outcome.receipts] == ["refund 1", "refund 2"]
    for told in model.requests[-1].results[2:4]:
        assert '"cents": 5}' in told
        assert told.endswith("refund 1")


async def test_a_business_key_lasts_for_the_conversation_and_needs_no_new_approval(chat, durable):
    function, done = refunder(approval=True)
    chat.play([refund("A", 5), say("Done."), say("Hi."), refund("A", 9), say("Done before.")])
    agent = chat.agent(tools=[function], store=durable)
    await agent.resume("1", approve=[(await agent.run("Go.", run_id="1")).waiting[0].id])
    await agent.run("Hello.", after="1", run_id="2")
    strict = chat.agent(tools=[function], store=durable, done_when=[receipt(function)])
    outcome = await strict.run("Again.", after="2")
    assert (outcome.ok, len(done), outcome.receipts[0].arguments["cents"]) == (True, 1, 5)


@pytest.mark.parametrize(
    ("once", "count"), [(["order", "cents"], 2), (lambda order: order.upper(), 1)]
)
async def test_keys_of_several_arguments_and_computed_keys(chat, once, count):
    function, done = refunder(once=once)
    script = [refund("A", "1.5") + refund("A", "1.50") + refund("a", 2), say("Done.")]
    await play(chat, script, tools=[function])
    assert len(done) == count


async def test_a_call_whose_key_cannot_be_found_does_not_run(chat):
    function, done = refunder(once=lambda order: int(order))
    outcome = await play(chat, [refund("A", 5), say("Sorry.")], tools=[function])
    assert (outcome.calls[0].state, done) == ("invalid", [])


@pytest.mark.parametrize("options", [{"once": "ordr"}, {"once": True}, {"effect": "read"}])
def test_a_senseless_key_is_refused(chat, options):
    with pytest.raises(UsageError, match="once"):
        chat.agent(tools=[refunder(**options)[0]])
