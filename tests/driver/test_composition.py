"""An agent as a tool. The outer one speaks Chat, and the inner one Ollama."""

import asyncio

import pytest

from tests.support.faulty_store import FaultyStore, entering
from tests.support.shop import LOOK, PAY, quick
from tests.support.troubled_tools import CHARGE, Gate, flaky
from turnstate import Applied, StoreError, UsageError, receipt, tool
from turnstate.driver.owner import Owner
from turnstate.testing import call, http_error, say, truncate

ASK, DONE = call("clerk", prompt="Pay Ann."), say("Done.")


@pytest.fixture
def team(chat, ollama):
    def team(script, tools, inner_limits=None, **settings):
        chat.play([ASK, DONE])
        ollama.play(script)
        clerk = ollama.agent(tools=tools, limits=inner_limits or quick()).as_tool("clerk", "Pays.")
        return chat.agent(tools=[clerk], done_when=[receipt(clerk)], **settings)

    return team


async def test_the_inner_output_is_the_result_and_its_usage_counts(team, chat, shop):
    agent = team([PAY, say("Paid Ann.")], shop.tools)
    outcome = await agent.run("Go.")
    assert (outcome.ok, chat.requests[1].results) == (True, ["Paid Ann."])
    assert (outcome.usage.output_tokens, await agent.runs.find()) == (40, [])


async def test_the_inner_run_gets_what_is_left_of_the_budget(team, chat, ollama, shop):
    agent = team([LOOK.with_usage(500, 10), PAY], shop.tools, limits=quick(total_tokens=520))
    outcome = await agent.run("Go.")
    assert (outcome.state, len(chat.requests), len(ollama.requests)) == ("exhausted", 1, 1)


@pytest.mark.parametrize("ending", [truncate(say("Paid 4")), http_error(400), say("")])
async def test_no_other_ending_is_a_success(team, chat, shop, ending):
    outcome = await team([PAY, ending], shop.tools).run("Go.")
    assert (outcome.state, outcome.receipts) == ("rejected", [])
    told = chat.requests[1].results[0]
    assert ("did not complete" in told, "succeeded: pay" in told, "Paid 4" in told) == (
        True,
        True,
        False,
    )


@pytest.mark.parametrize(("decision", "paid"), [("approve", [1000]), ("deny", [])])
async def test_an_inner_approval_surfaces_and_resumes(team, store, shop, decision, paid):
    agent = team([PAY, DONE], [tool(approval=True)(shop.pay)], store=store)
    waiting = await agent.run("Go.", run_id="r")
    (held,) = waiting.waiting
    assert (waiting.state, held.name, held.arguments) == (
        "awaiting_approval",
        "pay",
        {"cents": 1000},
    )
    with pytest.raises(UsageError, match="Resume that one"):
        await agent.resume(waiting.calls[0].inner_run_id)
    with pytest.raises(UsageError, match="cannot be settled: its state is awaiting_approval"):
        await agent.resume("r", settle={held.id: Applied()})
    for _ in range(2):
        outcome = await agent.resume("r", **{decision: [held.id]})
        assert (outcome.ok, shop.paid, outcome.usage.output_tokens) == (True, paid, 40)


async def test_a_decision_on_a_wait_that_the_inner_run_has_left_shows_the_next(
    team, ollama, store, shop, monkeypatch
):
    tools = [tool(approval=True)(shop.pay)]
    agent = team([PAY, call("pay", cents=5), DONE], tools, store=store)
    stale = await agent.run("Go.", run_id="r")
    (first,) = stale.waiting
    with monkeypatch.context() as as_a_lost_owner:
        as_a_lost_owner.setattr(Owner, "_require_resumable", lambda *_: None)
        clerk = ollama.agent(tools=tools, store=store)
        inner = await clerk.runs.get(stale.calls[0].inner_run_id)
        await clerk.resume(inner.run_id, deny=[inner.waiting[0].id])
    (second,) = (await agent.resume("r", approve=[first.id])).waiting
    assert (second.arguments, shop.paid) == ({"cents": 5}, [])
    assert ((await agent.resume("r", approve=[second.id])).ok, shop.paid) == (True, [5])


async def test_an_approval_two_agents_down(chat, ollama, messages, shop):
    ollama.play([PAY, DONE])
    for model in (messages, chat):
        model.play([ASK, DONE])
    lowest = ollama.agent(tools=[tool(approval=True)(shop.pay)])
    agent = chat.agent(tools=[messages.agent(tools=[lowest.as_tool("clerk")]).as_tool("clerk")])
    waiting = await agent.run("Go.")
    assert (await agent.resume(waiting.run_id, approve=[waiting.waiting[0].id])).ok
    assert shop.paid == [1000]


async def test_an_inner_unknown_effect_surfaces_and_is_settled(team):
    charge, keys = flaky(OSError())
    agent = team([CHARGE, DONE], [charge])
    await agent.run("Go.", run_id="r")
    waiting = await agent.resume("r")
    assert (waiting.state, waiting.waiting[0].name) == ("unknown_effect", "charge")
    assert (await agent.resume("r", settle={waiting.waiting[0].id: Applied()})).ok
    assert len(keys) == 1


@pytest.mark.parametrize("fails_at", ["succeeded", "completed"])
async def test_a_crash_inside_never_pays_twice(team, tmp_path, shop, fails_at):
    store = FaultyStore(tmp_path / "db", entering(fails_at))
    with pytest.raises(StoreError):
        await team([PAY, DONE], shop.tools, store=store).run("Go.", run_id="r")
    outcome = await team([DONE], shop.tools, store=tmp_path / "db").resume("r")
    assert shop.paid == [1000]
    if fails_at == "succeeded":
        assert (outcome.state, outcome.waiting[0].name) == ("unknown_effect", "pay")
    else:
        assert outcome.calls[0].state == "succeeded"


async def test_cancelling_reaches_an_inner_write(team, ollama):
    gate = Gate()
    agent = team([CHARGE, DONE], [gate.charge], quick(grace_seconds=0.01))
    running = asyncio.create_task(agent.run("Go.", run_id="r"))
    await gate.entered.wait()
    waiting = await agent.cancel("r")
    assert (await running).state == waiting.state == "unknown_effect"
    outcome = await agent.resume("r", settle={waiting.waiting[0].id: Applied()})
    assert (outcome.state, len(ollama.requests)) == ("cancelled", 1)


async def test_cancelling_after_a_crash_asks_about_the_inner_write(team, tmp_path, shop):
    store = FaultyStore(tmp_path / "db", entering("succeeded"))
    with pytest.raises(StoreError):
        await team([PAY + PAY], shop.tools, store=store).run("Go.", run_id="r")
    outcome = await team([DONE], shop.tools, store=tmp_path / "db").cancel("r")
    assert ([call.name for call in outcome.waiting], shop.paid) == (["pay"], [1000])


async def test_cancelling_closes_an_inner_approval(team, tmp_path, shop):
    agent = team([PAY], [tool(approval=True)(shop.pay)], store=tmp_path / "db")
    await agent.run("Go.", run_id="r")
    await agent.cancel("r")
    assert [run.state for run in await agent.runs.find()] == ["cancelled"] * 2


def test_a_tool_in_place_of_its_receipt_is_refused(chat, shop):
    with pytest.raises(UsageError, match=r"Write receipt\('\w+'\)"):
        chat.agent(tools=shop.tools, done_when=shop.tools)
