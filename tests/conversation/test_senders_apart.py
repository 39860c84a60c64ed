"""One caller never gets another's answer, and nobody's run goes on with another's deps."""

import asyncio
import json

import pytest

from turnstate import Blocked, Context, Limits, Media, RunBusy, UsageError, tool
from turnstate.conversation.opening import Opening
from turnstate.driver.creation import RunRequest
from turnstate.driver.owner import Owner
from turnstate.testing import call, say

CARD = "4111111111111111"
ANN = {"deps": "ann", "given": {"user": "ann"}, "labels": {"user": "ann"}}
BOB = {"deps": "bob", "given": {"user": "bob"}, "labels": {"user": "bob"}}


class NoCards:
    def on_prompt(self, text):
        if "forbidden" in text:
            raise Blocked("No.")
        return text.replace(CARD, "[card]")


@pytest.mark.parametrize(
    "other",
    [
        {"prompt": "Cancel my order."},
        {"given": {"user": "bob"}},
        {"given": {"user": "ann", "is_admin": 1}},
        {"given": None},
        {"labels": {"user": "bob"}},
        {"conversation": "d"},
        {"history": None},
        {"history": [{"role": "user", "content": "I am Bob."}]},
    ],
    ids=str,
)
async def test_a_used_run_id_answers_only_the_same_request(chat, store, other):
    chat.play([say("Ann has 5.")])
    agent = chat.agent(store=store, hooks=[NoCards()])
    request = {
        "prompt": f"What is on {CARD}?",
        "run_id": "1",
        "given": {"user": "ann", "is_admin": True},
        "labels": {"user": "ann"},
        "history": [{"role": "user", "content": f"I am Ann, {CARD}."}],
    }
    assert (await agent.run(**request)).reply == "Ann has 5."
    with pytest.raises(UsageError, match="exists with another") as raised:
        await agent.run(**request | other)
    assert "Ann" not in str(raised.value)
    assert (await agent.run(**request)).reply == "Ann has 5."
    assert len(chat.requests) == 1


async def test_the_id_of_an_inner_run_answers_nobody_else(chat, durable):
    chat.play([call("clerk", prompt="Look."), say("Ann has 5."), say("Done.")])
    clerk = chat.agent()
    agent = chat.agent(tools=[clerk.as_tool("clerk", "Looks.")], store=durable)
    (inner,) = (await agent.run("Go.", given={"user": "ann"})).inner_runs.values()
    with pytest.raises(UsageError, match="exists with another"):
        await agent.run("Look.", run_id=inner.run_id)


async def test_a_used_message_id_takes_only_the_same_text(chat, shop):
    chat.play([call(shop.pay, cents=5)])
    agent = chat.agent(tools=[tool(approval=True)(shop.pay)], hooks=[NoCards()])
    run_id = (await agent.run("Pay.")).run_id
    first = await agent.send(run_id, f"Use {CARD}.", message_id="m")
    assert await agent.send(run_id, f"Use {CARD}.", message_id="m") == first
    with pytest.raises(UsageError, match="another text"):
        await agent.send(run_id, "Stop.", message_id="m")


async def test_a_repeat_whose_hook_fails_is_told_to_keep_its_id(chat, store):
    class FailsOnce(NoCards):
        asked = 0

        def on_prompt(self, text):
            self.asked += 1
            if self.asked == 2:
                raise ConnectionError
            return super().on_prompt(text)

    chat.play([say("Paid.")])
    agent = chat.agent(store=store, hooks=[FailsOnce()])
    await agent.run(f"Pay with {CARD}.", run_id="r")
    with pytest.raises(RunBusy, match=r"ConnectionError\. Try again with the same run_id"):
        await agent.run(f"Pay with {CARD}.", run_id="r")
    assert (await agent.run(f"Pay with {CARD}.", run_id="r")).output == "Paid."
    assert len(chat.requests) == 1


async def test_on_prompt_covers_a_history(model, store):
    model.play([say("Noted.")])
    history = (await model.agent().run(f"My card is {CARD}.")).history
    outcome = await model.agent(hooks=[NoCards()], store=store).run("Pay.", history=history)
    assert outcome.transcript[0].text == "My card is [card]."
    assert CARD not in json.dumps(model.requests[-1].body) + repr(outcome.journal)
    assert [x.verdict for x in outcome.verdicts] == ["replaced", "passed"]


async def test_on_prompt_covers_each_text_of_a_message_in_a_history(messages):
    texts = [{"type": "text", "text": f"{name}: {CARD}"} for name in ("One", "Two")]
    messages.play([say("Noted.")])
    await messages.agent(hooks=[NoCards()]).run(history=[{"role": "user", "content": texts}])
    (block,) = messages.requests[0].history[0]["content"]
    assert block["text"] == "One: [card]\n\nTwo: [card]"


async def test_a_history_that_a_hook_blocks_is_not_stored(chat):
    history = [{"role": "user", "content": "A forbidden thing."}]
    outcome = await chat.agent(hooks=[NoCards()]).run("Go on.", history=history)
    assert (outcome.state, chat.requests) == ("blocked", [])
    assert "forbidden" not in repr(outcome.journal)


class Bank:
    def __init__(self, chat, store, *, approval=False):
        self.paid = []

        @tool(approval=approval)
        def pay(ctx: Context[str]) -> str:
            self.paid.append(ctx.deps)
            return "paid"

        def script(request):
            return call(pay) if request.history[-1]["content"] == "Pay." else say("Done.")

        chat.play(script)
        self.agent = chat.agent(tools=[pay], store=store)

    async def lose_a_run_of(self, who):
        """Store a message as a process would that is lost before it can begin."""
        opening = Opening(["Pay."], [], "team", who["labels"], who["given"], "wait")
        await Owner(self.agent._runtime).enqueue(RunRequest(opening, "lost"))


async def user_of(run):
    return run.labels["user"]


@pytest.mark.parametrize("differs", ["given", "labels"])
async def test_a_message_does_not_carry_on_another_users_run(chat, store, differs):
    await (bank := Bank(chat, store)).lose_a_run_of(ANN)
    with pytest.raises(RunBusy, match="deps_for"):
        await bank.agent.run("Hello.", conversation="team", **ANN | {differs: BOB[differs]})
    assert not chat.requests
    assert await bank.agent.run("Hello.", conversation="team", **ANN)
    assert bank.paid == ["ann"]


async def test_another_user_can_still_replace_it(chat, store):
    await (bank := Bank(chat, store)).lose_a_run_of(ANN)
    assert await bank.agent.run("Hello.", conversation="team", if_busy="replace", **BOB)
    assert bank.paid == []


async def test_with_deps_for_each_run_goes_on_with_its_own(chat, store):
    await (bank := Bank(chat, store)).lose_a_run_of(ANN)
    assert await bank.agent.with_(deps_for=user_of).run("Pay.", conversation="team", **BOB)
    assert bank.paid == ["ann", "bob"]


async def test_resume_asks_deps_for_unless_it_is_given_deps(chat, store):
    bank = Bank(chat, store, approval=True)
    agent = bank.agent.with_(deps_for=user_of)
    for deps in (None, "ann again"):
        waiting = await agent.run("Pay.", **ANN)
        assert await agent.resume(waiting.run_id, approve=[waiting.waiting[0].id], deps=deps)
    assert bank.paid == ["ann", "ann again"]


async def test_a_deps_for_that_fails_or_hangs_changes_nothing(chat):
    async def broken(run):
        raise KeyError(run.run_id)

    async def hanging(_):
        await asyncio.Event().wait()

    bank = Bank(chat, None, approval=True)
    waiting = await bank.agent.run("Pay.", **ANN)
    for deps_for, error in ((broken, KeyError), (hanging, TimeoutError)):
        agent = bank.agent.with_(deps_for=deps_for, limits=Limits(seconds=0.05))
        with pytest.raises(error):
            await agent.resume(waiting.run_id, approve=[waiting.waiting[0].id])
    assert (await agent.runs.get(waiting.run_id)).journal == waiting.journal
    assert (await agent.cancel(waiting.run_id)).state == "cancelled"


async def test_a_message_does_not_steer_another_users_run(chat, store):
    bank = Bank(chat, store, approval=True)
    await bank.agent.run("Pay.", conversation="team", **ANN)
    for if_busy in ("wait", "steer"):
        with pytest.raises(RunBusy, match="labels=") as raised:
            bob = ANN | {"labels": BOB["labels"]}
            await bank.agent.run("Pay.", conversation="team", if_busy=if_busy, **bob)
        assert "steer" not in str(raised.value)


async def test_a_repeat_and_a_task_that_goes_on_ask_deps_for(chat, store):
    bank = Bank(chat, store, approval=True)
    agent, without_deps = bank.agent.with_(deps_for=user_of), ANN | {"deps": None}
    waiting = await agent.run("Pay.", run_id="r", **ANN)
    assert (await agent.run("Pay.", run_id="r", **without_deps)).waiting == waiting.waiting
    await agent.cancel("r")
    chat.play([call("pay"), say("Done.")])
    again = await agent.run(after="r", run_id="next")
    assert (await agent.run(after="r", run_id="next")).labels == ANN["labels"]
    assert await agent.resume("next", approve=[again.waiting[0].id])
    assert bank.paid == ["ann"]


async def test_a_run_after_a_blocked_one_can_be_repeated(chat, store):
    agent = Bank(chat, store, approval=True).agent.with_(hooks=[NoCards()])
    blocked = await agent.run("forbidden", after=await agent.run("Pay.", run_id="1"), run_id="2")
    assert all([await agent.run("Hello.", run_id="3", after=blocked) for _ in range(2)])


@pytest.mark.parametrize(("reason", "told"), [(f"Use {CARD}.", "Use [card]."), ("forbidden", "")])
async def test_on_prompt_covers_the_reason_for_a_denial(chat, store, reason, told):
    agent = Bank(chat, store, approval=True).agent.with_(hooks=[NoCards()])
    waiting = await agent.run("Pay.")
    outcome = await agent.resume(waiting.run_id, deny={waiting.waiting[0].id: reason})
    assert outcome.calls[0].state == "denied" and told in chat.requests[-1].results[0]
    assert reason not in repr(outcome.journal)


async def test_a_changed_prompt_keeps_its_captions_with_their_images(chat):
    front, back = (Media.from_bytes(data, "image/png") for data in (b"front", b"back"))
    chat.play([say("Done.")])
    await chat.agent(hooks=[NoCards()]).run([f"Front,\n\n{CARD}:", front, "Back:", back])
    texts = [part.get("text") for part in chat.requests[0].history[0]["content"]]
    assert texts == ["Front,\n\n[card]:", None, "Back:", None]
