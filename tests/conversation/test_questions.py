"""`awaiting_user`: an answer that is sound, to a task that is not done."""

import pytest
from pydantic import BaseModel

from tests.support.chatting import said
from tests.support.shop import LOOK, PAY, on_screen
from turnstate import NotCompleted, receipt, report, tool
from turnstate.testing import call, http_error, say

ASK = say("What is your postcode?")


def clerk(model, shop, **settings):
    settings.setdefault("done_when", [receipt(shop.balance), receipt(shop.pay)])
    return model.agent(tools=shop.tools, **settings)


async def states_after(agent, *texts):
    return [(await agent.run(text, conversation="c")).state for text in texts]


async def test_a_question_is_not_repaired_and_the_task_goes_on(model, shop, store):
    model.play([LOOK, ASK, ASK, PAY, say("Paid."), say("Paid again.")])
    agent = clerk(model, shop, store=store)
    *events, asked = [event async for event in agent.stream("Pay.", conversation="c")]
    assert (asked.state, asked.ok, asked.waiting) == ("awaiting_user", False, [])
    assert asked.reply == on_screen(events) == asked.to_dict()["reply"] == "What is your postcode?"
    with pytest.raises(NotCompleted, match="no successful call to pay"):
        asked.output  # noqa: B018
    await agent.run("Why?", conversation="c")
    done = await agent.run("AB1", conversation="c")
    for outcome in (done, await agent.runs.get(done.run_id)):
        assert (outcome.output, [x.name for x in outcome.receipts]) == ("Paid.", ["balance", "pay"])
    assert await states_after(agent, "Pay Bob, too.") == ["awaiting_user"]


async def test_without_a_conversation_it_is_repaired_as_ever(chat, shop):
    chat.play([ASK])
    outcome = await clerk(chat, shop).run("Pay.")
    assert (outcome.state, outcome.reply, len(chat.requests)) == ("rejected", None, 3)


@pytest.mark.parametrize("flawed", ["", "Your card is 4111."])
async def test_other_flaws_are_repaired_without_pressing_the_model_to_act(chat, shop, flawed):
    chat.play([say(flawed), ASK])
    agent = clerk(chat, shop, done_when=[receipt(shop.pay), lambda x: "4111" not in x.text])
    outcome = await agent.run("Pay.", conversation="c")
    assert said(x for x in outcome.transcript if not x.is_internal) == ["Pay.", outcome.reply]
    assert "call to pay" not in chat.requests[1].history[-1]["content"]


async def test_a_typed_output_is_owed_only_once_the_task_is_done(chat, shop):
    class Paid(BaseModel):
        cents: int

    chat.play([say('{"cents": "many"}'), ASK, PAY, say("Paid."), say('{"cents": 1000}')])
    agent = clerk(chat, shop, output=Paid, done_when=[receipt(shop.pay)])
    assert (await agent.run("Pay.", conversation="c")).reply == "What is your postcode?"
    assert (await agent.run("AB1", conversation="c")).output == Paid(cents=1000)


async def test_the_user_is_told_of_a_denial(chat, shop):
    chat.play([PAY, say("That was declined.")])
    agent = chat.agent(tools=[tool(approval=True)(shop.pay)], done_when=[receipt("pay")])
    waiting = await agent.run("Pay.", conversation="c")
    outcome = await agent.resume(waiting.run_id, deny=[waiting.waiting[0].id])
    assert (outcome.state, outcome.reply) == ("awaiting_user", "That was declined.")


@pytest.fixture
def task(tmp_path):
    (path := tmp_path / "task.yaml").write_text(
        """
name: payment
initial: new
states:
  new: {tools: [balance]}
  checked: {tools: [pay]}
  paid: {accepting: true}
transitions:
  - {source: new, trigger: balance, dest: checked}
  - {source: checked, trigger: pay, dest: paid}
"""
    )
    return path


async def test_the_task_machine_keeps_its_state_until_the_task_is_done(chat, shop, task, store):
    chat.play([LOOK, ASK, PAY, say("Paid."), PAY, ASK])
    agent = chat.agent(tools=shop.tools, task=task, store=store)
    outcomes = [await agent.run(text, conversation="c") for text in ("Pay.", "AB1", "Again.")]
    stored = (await agent.conversations.get("c")).runs
    assert (
        [x.task_state for x in outcomes]
        == [x.task_state for x in stored]
        == ["checked", "paid", "new"]
    )
    assert shop.paid == [1000]
    assert "checked" in report(stored[1])


async def test_a_task_goes_on_under_a_changed_machine(chat, shop, task, store):
    chat.play([LOOK, ASK])
    await chat.agent(tools=shop.tools, task=task, store=store).run("Pay.", conversation="c")
    (other := task.with_name("b.yaml")).write_text(task.read_text().replace("checked", "seen"))
    outcome = await chat.agent(tools=shop.tools, task=other, store=store).run(
        "AB1", conversation="c"
    )
    assert (outcome.task_state, [x.name for x in outcome.receipts]) == ("seen", ["balance"])


async def test_a_message_that_came_to_nothing_leaves_the_task_open(chat, shop):
    chat.play([LOOK, ASK, http_error(400), PAY, say("Paid.")])
    seen = await states_after(clerk(chat, shop), "Pay.", "AB1", "Hello?")
    assert seen == ["awaiting_user", "failed", "completed"]


async def test_a_read_before_a_failure_leaves_the_task_open_unless_it_would_finish_it(chat, shop):
    chat.play([LOOK, http_error(400), PAY, say("Paid.")])
    assert await states_after(clerk(chat, shop), "Pay.", "Hello?") == ["failed", "completed"]
    chat.play([LOOK, http_error(400), say("Bob has 5.")])
    agent = clerk(chat, shop, done_when=[receipt(shop.balance)])
    assert await states_after(agent, "Ann's balance?", "Bob's?") == ["failed", "awaiting_user"]


async def test_the_receipt_of_a_failed_run_does_not_vouch_for_a_new_request(chat, shop):
    chat.play([LOOK, ASK, PAY, http_error(400), say("I have paid Bob.")])
    seen = await states_after(clerk(chat, shop), "Pay Ann.", "AB1", "Pay Bob.")
    assert seen == ["awaiting_user", "failed", "awaiting_user"]


async def test_an_inner_agent_has_nobody_to_ask(chat, ollama, shop):
    ollama.play([ASK])
    chat.play([call("payer", prompt="Pay."), say("It did not work.")])
    agent = chat.agent(tools=[clerk(ollama, shop).as_tool("payer")])
    outcome = await agent.run("Pay.", conversation="c")
    assert "(rejected)" in outcome.calls[0].error
    assert len((await agent.conversations.get("c")).runs) == 1


async def test_a_business_key_holds_for_the_conversation_with_no_second_approval(chat, shop, store):
    chat.play([PAY, say("Paid."), say("Fine."), PAY, say("Paid before.")])
    agent = chat.agent(tools=[tool(approval=True, once="cents")(shop.pay)], store=store)
    waiting = await agent.run("Pay.", conversation="c")
    await agent.resume(waiting.run_id, approve=[waiting.waiting[0].id])
    await agent.run("Thanks.", conversation="c")
    await agent.runs.delete(waiting.run_id)
    again = await agent.runs.get((await agent.run("Pay.", conversation="c")).run_id)
    assert (again.state, again.calls[0].state, shop.paid) == ("completed", "repeated", [1000])
