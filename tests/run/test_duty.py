"""A run belongs to its agent, and what it owes stays owed."""

import asyncio

import pytest

from tests.support.command_line import invoke
from tests.support.faulty_store import FaultyStore, entering
from tests.support.shop import PAY
from turnstate import StoreError, UsageError, receipt, tool
from turnstate.testing import call, http_error, say

CLAIM = say("I have paid you.")


@pytest.fixture
async def crashed(chat, shop, durable):
    async def crashed(name="payments", where=None):
        chat.play([CLAIM])
        store = FaultyStore(durable, entering("answered"))
        checks = [receipt(shop.pay, where)]
        with pytest.raises(StoreError):
            agent = chat.agent(name=name, tools=shop.tools, done_when=checks, store=store)
            await agent.run("Pay.", run_id="r")

    return crashed


@pytest.mark.parametrize(
    ("theirs", "ours"), [("payments", "faq"), ("payments", None), (None, "faq")]
)
async def test_another_agent_is_refused(chat, crashed, durable, theirs, ours):
    await crashed(theirs)
    other = chat.agent(name=ours, store=durable)
    for attempt in (other.resume("r"), other.run("Pay.", run_id="r")):
        with pytest.raises(UsageError, match="take_over"):
            await attempt
    (summary,) = await other.runs.find()
    assert (summary.agent, summary.is_interrupted, len(chat.requests)) == (theirs, True, 1)
    assert await other.runs.find(agent="faq") == []


@pytest.mark.parametrize("has_tool", [True, False])
async def test_whoever_takes_over_owes_the_receipt(chat, crashed, durable, shop, has_tool):
    await crashed()
    chat.play([CLAIM, PAY, CLAIM])
    other = chat.agent(name="faq", tools=shop.tools * has_tool, store=durable)
    outcome = await other.resume("r", take_over=True)
    assert (outcome.state, shop.paid) == (("completed", [1000]) if has_tool else ("rejected", []))
    assert [run.agent for run in await other.runs.find(agent="faq")] == [outcome.agent]


async def test_an_agent_of_the_same_name_owes_it_too(chat, crashed, durable, shop):
    await crashed()
    agent = chat.agent(name="payments", tools=shop.tools, store=durable)
    assert (await agent.resume("r")).state == "rejected"


async def test_a_condition_is_not_dropped_in_silence(chat, crashed, durable, shop):
    await crashed(where=lambda found: found.arguments["cents"] == 5)
    agent = chat.agent(name="payments", tools=shop.tools, store=durable)
    with pytest.raises(UsageError, match="where="):
        await agent.resume("r")


async def test_carrying_on_the_task_owes_it_and_a_new_prompt_does_not(chat, shop):
    chat.play([http_error(400), CLAIM])
    failed = await chat.agent(tools=shop.tools, done_when=[receipt(shop.pay)]).run("Pay.")
    assert "after=" in failed.explanation
    other = chat.agent(tools=shop.tools)
    assert (await other.run(after=failed)).state == "rejected"
    assert (await other.run("Something else.", after=failed)).ok


async def test_taking_over_on_the_command_line(chat, crashed, durable):
    await crashed()
    options = ["r", "--store", durable, "--model", chat.name, "--base-url", chat.base_url]
    assert "payments" in invoke("show", "r", "--store", durable).stdout
    refused = await asyncio.to_thread(invoke, "resume", *options)
    assert (refused.exit_code, "--take-over" in refused.stderr) == (2, True)
    assert (await asyncio.to_thread(invoke, "resume", *options, "--take-over")).exit_code == 20


async def test_one_of_two_conditions_is_lost(chat, shop, store):
    checks = [receipt(shop.pay, lambda paid: paid.result), receipt(shop.pay, lambda _: False)]
    settings = {"tools": [tool(approval=True)(shop.pay)], "store": store}
    chat.play([PAY, CLAIM])
    await chat.agent(done_when=checks, **settings).run("Pay.", run_id="r")
    with pytest.raises(UsageError, match="meets a condition"):
        await chat.agent(done_when=checks[:1], **settings).resume("r", approve=["c1"])


async def test_another_agent_cannot_close_a_waiting_run(chat, shop, store):
    settings = {"tools": [tool(approval=True)(shop.pay)], "store": store}
    chat.play([PAY, CLAIM])
    await (own := chat.agent(name="payments", **settings)).run("Pay.", run_id="r")
    with pytest.raises(UsageError, match="belongs to the agent 'payments'"):
        await chat.agent(name="other", **settings).run("Hello.", after="r")
    assert (await own.runs.get("r")).state == "awaiting_approval"


@pytest.mark.parametrize("change", [{"name": "other"}, {"done_when": ["pay"]}])
async def test_an_inner_run_has_its_duty_too(chat, ollama, shop, store, change):
    def team(name="payments", done_when=None):
        checks = [receipt("pay", None if done_when else lambda paid: paid.result)]
        inner = ollama.agent(name=name, tools=[tool(approval=True)(shop.pay)], done_when=checks)
        return chat.agent(tools=[inner.as_tool("clerk")], store=store)

    chat.play([call("clerk", prompt="Pay."), CLAIM])
    ollama.play([PAY, CLAIM])
    waiting = await team().run("Pay.", run_id="r")
    approve = [waiting.waiting[0].id]
    with pytest.raises(UsageError, match="take_over=True"):
        await team(**change).resume("r", approve=approve)
    assert (shop.paid, (await team().runs.get("r")).path) == ([], waiting.path)
    assert (await team(**change).resume("r", approve=approve, take_over=True)).ok


async def test_a_slip_in_a_state_is_pointed_out(chat):
    with pytest.raises(UsageError, match="Did you mean 'awaiting_approval'"):
        await chat.agent().runs.find("awaiting-approval")
