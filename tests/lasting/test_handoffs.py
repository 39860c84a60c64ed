"""One agent gives the conversation to another, and an inner agent takes typed arguments."""

import json
from dataclasses import dataclass
from datetime import date
from types import SimpleNamespace as hook

import pytest

from tests.support.by_hand import Hand
from tests.support.faulty_store import FaultyStore, entering
from tests.support.shop import LOOK, PAY, play, quick, states
from tests.support.windows import within
from turnstate import Agent, Blocked, StoreError, UsageError, receipt, summarise, tool
from turnstate.journal import call_events as c
from turnstate.protocols.reply import Reply, function_call
from turnstate.run import events as e
from turnstate.testing import call, say, think

TO_BILLING, TO_TRIAGE = call("transfer_to_billing"), call("transfer_to_triage")


@pytest.fixture
def team(messages, chat, shop):
    """Triage is on Messages, and billing on Chat. Each can hand off to the other."""

    def team(triage=None, billing=None):
        first = messages.agent(name="triage", instructions="Sort.")
        own = {"name": "billing", "instructions": "Bill.", "tools": [], **(billing or {})}
        second = chat.agent(**own | {"tools": [*(own["tools"] or [shop.pay]), first.as_handoff()]})
        own = {"tools": [shop.balance], **(triage or {})}
        return first.with_(**own | {"tools": [*own["tools"], second.as_handoff()]})

    return team


async def test_the_other_agent_answers_and_keeps_the_conversation(
    team, messages, chat, store, shop
):
    messages.play([think("hm") + LOOK + TO_BILLING, say("Sorted.")])
    chat.play([PAY, say("Paid."), say("Still me."), TO_TRIAGE])
    agent = team({"store": store})
    outcome = await agent.run("Pay.", conversation="c")
    assert (outcome.output, outcome.agent, outcome.handed_to) == ("Paid.", "triage", "billing")
    assert (len(messages.requests), len(chat.requests), shop.paid) == (1, 2, [1000])
    first = chat.requests[0]
    assert (first.history[0]["content"], first.results[0]) == ("Bill.", "42")
    assert [x["function"]["name"] for x in first.body["tools"]] == ["pay", "transfer_to_triage"]
    assert (await agent.run("Who?", conversation="c")).output == "Still me."
    back = await agent.run("Other matter.", conversation="c")
    assert (back.output, back.handed_to) == ("Sorted.", None)
    assert len(messages.requests[1].body["tools"]) == 2
    chat.play([say("A branch.")])
    assert (await agent.run("Or?", after=outcome)).output == "A branch."


async def test_ping_pong_ends(team, messages, chat):
    messages.play(lambda x: call("transfer_to_billing", reason=str(len(x.results))))
    chat.play(lambda x: call("transfer_to_triage", reason=str(len(x.results))))
    outcome = await team().run("Help.")
    assert (outcome.state, states(outcome).count("handing_off")) == ("exhausted", 5)
    assert "Limits.handoffs" in outcome.explanation


async def test_the_first_agents_limits_hold_for_the_whole_run(team, messages, chat):
    messages.play([TO_BILLING])
    chat.play([PAY])
    outcome = await team({"limits": quick(turns=2)}, {"limits": quick(turns=50)}).run("Pay.")
    assert (outcome.state, len(outcome.turns)) == ("exhausted", 2)


@pytest.mark.parametrize("whose", ["triage", "billing"])
@pytest.mark.parametrize("pays", [False, True])
async def test_no_handoff_gets_round_a_check(team, messages, chat, whose, pays):
    messages.play([TO_BILLING])
    chat.play([say("Done."), *[PAY] * pays, say("Done.")])
    outcome = await team(**{whose: {"done_when": [receipt("pay")]}}).run("Pay.")
    assert outcome.state == ("completed" if pays else "rejected")


@pytest.mark.parametrize("looks", [False, True])
async def test_rules_and_facts_carry_over(team, messages, chat, shop, task_file, looks):
    task = task_file(
        """
        facts: {funds: {from: balance}}
        rules: {covered: {tools: [pay], require: funds > 0, says: No funds.}}
        """
    )
    messages.play([*[LOOK] * looks, TO_BILLING])
    chat.play([PAY, say("Done.")])
    await team({"task": task}).run("Pay.")
    assert shop.paid == [1000] * looks


async def test_an_agents_own_machine_binds_only_while_it_has_the_conversation(
    team, messages, chat, task_file
):
    task = task_file(
        """
        initial: owing
        states: {owing: {tools: [pay]}, paid: {accepting: true}}
        transitions: [{source: owing, trigger: pay, dest: paid}]
        """
    )
    agent = team(billing={"task": task})
    messages.play([LOOK, say("It is 42."), TO_BILLING])
    assert (await agent.run("Look.")).receipts[0].name == "balance"
    chat.play([TO_TRIAGE, say("Done."), PAY, say("Done.")])
    outcome = await agent.run("Pay.")
    assert [made.state for made in outcome.calls] == ["succeeded", "forbidden", "succeeded"]
    assert (outcome.ok, outcome.task_state) == (True, "paid")


async def test_business_keys_and_hooks_carry_over(team, messages, chat, shop):
    def before_call(call):
        if call.arguments.get("cents") == 7:
            raise Blocked

    tools = [tool(once="cents")(shop.pay)]
    messages.play([PAY, TO_BILLING])
    chat.play([PAY + call("pay", cents=7), say("Done.")])
    agent = team({"tools": tools, "hooks": [hook(before_call=before_call)]}, {"tools": tools})
    assert ((await agent.run("Pay.")).ok, shop.paid) == (True, [1000])


@pytest.mark.parametrize("lands", [False, True])
@pytest.mark.parametrize("state", ["handing_off", "awaiting_approval"])
async def test_the_right_agent_goes_on_after_a_crash(
    team, messages, chat, shop, durable, state, lands
):
    messages.play([TO_BILLING])
    chat.play(lambda request: say("Paid.") if "paid 1000" in request.results else PAY)
    billing = {"tools": [tool(approval=True)(shop.pay)]}
    with pytest.raises(StoreError):
        store = FaultyStore(durable, entering(state), lands=lands)
        await team({"store": store}, billing).run("Pay.", run_id="r")
    agent = team({"store": durable}, billing)
    (asked,) = (await agent.resume("r")).waiting
    with pytest.raises(UsageError, match="handed to the agent 'billing'"):
        await agent.with_(tools=[]).resume("r", approve=[asked.id])
    assert (await agent.resume("r", approve=[asked.id])).output == "Paid."
    assert (len(messages.requests), shop.paid) == (1, [1000])


async def test_one_response_hands_off_once(chat, ollama):
    others = [ollama.agent(name=name, instructions=name).as_handoff() for name in ("a", "b")]
    ollama.play([say("Here.")])
    outcome = await play(chat, [call("transfer_to_a") + call("transfer_to_b")], tools=others)
    assert (outcome.handed_to, outcome.calls[1].state) == ("a", "invalid")


async def test_reasoning_that_is_bound_to_other_instructions_is_left_out(messages):
    other = messages.agent(name="billing", instructions="Bill.").as_handoff()
    assert (await play(messages, [think("hm") + TO_BILLING, say("Here.")], tools=[other])).ok
    assert "thinking" not in json.dumps(messages.requests[1].history)


@pytest.mark.parametrize(("trigger", "state"), [("cancel", "cancelled"), ("deadline", "exhausted")])
def test_a_stop_between_two_agents(trigger, state):
    hand = Hand(tools=[Agent("chat:m", name="b").as_handoff()])
    calls = [function_call("c", "transfer_to_b", "{}")]
    hand.tell(Reply("wire.tool_calls", "complete", calls=calls), c.Returned("n-1"))
    assert hand.run.state == "handing_off"
    assert hand.tell(e.Stop(trigger)).run.state == state


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"name": None}, "with a name"),
        ({"output": int}, "one type of output"),
        ({"hooks": [hook(on_prompt=str.upper)]}, "first agent too"),
    ],
)
def test_what_a_handoff_would_get_round_is_refused(chat, settings, complaint):
    with pytest.raises(UsageError, match=complaint):
        other = Agent("chat:m", **{"name": "b", **settings})
        chat.agent(tools=[other.as_handoff()]).run_sync("Hi")


async def test_an_agent_with_hooks_and_an_output_can_be_handed_back_to(chat):
    triage = chat.agent(name="triage", output=int, hooks=[hook(on_prompt=str.upper)])
    billing = chat.agent(name="billing", tools=[triage.as_handoff()])
    chat.play([TO_BILLING, TO_TRIAGE, say("7")])
    assert (await triage.with_(tools=[billing.as_handoff()]).run("hi")).output == 7


async def test_what_the_other_agent_owes_outlasts_a_deployment(team, messages, chat, shop, store):
    messages.play([TO_BILLING])
    chat.play([LOOK, say("Done.")])
    tools = [shop.pay, tool(approval=True)(shop.balance)]
    hooks = [hook(before_call=lambda call: None)]
    old = team({"store": store}, {"tools": tools, "done_when": [receipt("pay")], "hooks": hooks})
    ids = [made.id for made in (await old.run("Pay.", run_id="r")).waiting]
    with pytest.raises(UsageError, match="before_call"):
        await team({"store": store}, {"tools": tools}).resume("r", approve=ids)
    new = team({"store": store}, {"tools": tools, "hooks": hooks})
    assert (await new.resume("r", approve=ids)).state == "rejected"


async def test_the_first_agents_compaction_serves_one_that_names_none(team, messages, chat):
    messages.play([TO_BILLING])
    chat.play(within(3000, lambda x: say("a" * 1500 if "tools" in x.body else "Short.")))
    agent = team({"compact": summarise()})
    for _ in range(4):
        assert (outcome := await agent.run("More.", conversation="c")).ok, outcome.explanation
    assert any("tools" not in request.body for request in chat.requests)


@dataclass
class Trip:
    city: str
    day: date
    nights: int = 1


async def test_an_inner_agent_takes_typed_arguments(model, ollama):
    ollama.play([say("Booked.").with_usage(5, 1)])
    plan = ollama.agent().as_tool("plan", arguments=Trip)
    script = [call("plan", city="Oslo"), call("plan", city="Oslo", day="2030-01-31"), say("Ok.")]
    outcome = await play(model, script, tools=[plan])
    assert [made.state for made in outcome.calls] == ["invalid", "succeeded"]
    prompt = json.loads(ollama.requests[0].history[0]["content"])
    assert prompt == {"city": "Oslo", "day": "2030-01-31", "nights": 1}
    assert (
        sum(x.total_tokens for x in outcome.usage_by_model.values()) == outcome.usage.total_tokens
    )
    with pytest.raises(UsageError, match="dataclass"):
        ollama.agent().as_tool("plan", arguments=int)
