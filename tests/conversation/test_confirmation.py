import asyncio
import json
import re

import pytest
from markdown_it import MarkdownIt

from tests.support.chatting import until
from tests.support.refunds import CLOSING, Refunds, obey
from tests.support.shop import quick
from turnstate import (
    Blocked,
    CallStarted,
    Consent,
    Context,
    ConversationBlocked,
    Deferred,
    Media,
    Preview,
    RunBusy,
    ToolError,
    UsageError,
    tool,
)
from turnstate.driver.arguments import request_for
from turnstate.driver.owner import Owner
from turnstate.run.consent import is_plain_yes
from turnstate.testing import call, say

PICTURE = Media.from_bytes(b"\x89PNG\r\n\x1a\n", "image/png")
QUOTE = "Refund 500 cents for A."
QUESTION = f"{QUOTE}\n\n{CLOSING}"


async def test_a_yes_runs_the_call_that_was_quoted(model, store):
    shop = Refunds(model, store)
    asked = await shop.send("refund A")
    assert (asked.state, asked.reply, shop.paid) == ("awaiting_confirmation", QUESTION, [])
    assert [(x.quote, x.needs) for x in asked.waiting] == [(QUOTE, ["user"])]

    done = await shop.send("Yes, please.")

    assert (done.state, done.run_id, shop.paid) == ("completed", asked.run_id, [QUOTE])
    assert (await shop.said())[:3] == ["refund A", QUESTION, "Yes, please."]
    (decision,) = done.calls[0].decisions
    assert (decision.role, decision.verdict, decision.quote) == ("user", "approved", QUOTE)
    assert "do not ask for confirmation" in json.dumps(model.requests[0].body)
    assert (await shop.send("thanks")).reply == "Re: thanks"


@pytest.mark.parametrize("if_busy", ["wait", "reject", "replace", "steer"])
@pytest.mark.parametrize("answer", ["yes", "Yes, but do NOT refund anything"])
async def test_the_next_message_is_the_answer_whatever_its_if_busy(ollama, store, if_busy, answer):
    shop = Refunds(ollama, store)
    asked = await shop.send("refund A", if_busy=if_busy)
    done = await shop.send(answer, if_busy=if_busy)
    assert done.ok
    if answer == "yes":
        assert shop.paid == [QUOTE]
    else:
        assert (shop.paid, done.reply) == ([], f"Re: {answer}")
        assert "did not say a plain yes" in json.dumps(ollama.requests[-1].history)
        (declined,) = (await shop.agent.runs.get(asked.run_id)).calls
        assert [(x.role, x.verdict) for x in declined.decisions] == [("user", "denied")]


@pytest.mark.parametrize(
    "text",
    re.split(
        "[|]",
        "yes|Yes.|YES!|y|Yes, please|yep 👍|👍🏽|OK|okay, go ahead|Sure thing, thanks|I confirm|"
        "Yes, that’s correct.|Sounds good to me|Yes, please proceed with that. Thank you!|"  # noqa: RUF001
        " yes\n|Great, do it|Hi, yes please|Yes 😊|Yes :)|works for me|Yes, that is fine|"
        "Yes, refund it|Yes, go ahead with the refund.|Yes - go for it",
    ),
)
def test_these_only_agree(text):
    assert is_plain_yes(QUESTION, text)


@pytest.mark.parametrize(
    "text",
    "|no|yes?|yes but|Yes, but only half|yes if it is free|yes no|not ok|yes...|please|thanks|"
    "Please correct.|Yes, and please correct|Please confirm|yes and|ok, and then|that's all right|"
    "that's ok, thanks|It is fine, thank you|Yes, cancel it|refund it|Yes, refund 200|"
    "yeah right|I do not agree|yes to the first|ok wait|yesterday|don't go ahead|yes 👎|"
    f"yes\nand cancel the other|'yes' is not my answer|{'ok ' * 500}x".split("|"),
)
def test_these_are_no_yes(text):
    assert not is_plain_yes(QUESTION, text)


def test_naming_one_of_several_deeds_is_no_yes():
    assert not is_plain_yes(f"- {QUOTE}\n- Cancel B.\n\n{CLOSING}", "Yes, refund it")


async def test_a_changed_quote_is_asked_about_again(ollama, store):
    shop = Refunds(ollama, store)
    first = await shop.send("refund A")
    shop.price = 900
    again = await shop.send("yes")
    assert (again.reply, shop.paid) == (QUESTION.replace("500", "900"), [])
    stale = await shop.agent.resume(first.run_id, approve=[first.waiting[0].id], role="user")
    assert (stale.state, shop.paid) == ("awaiting_confirmation", [])
    assert (await shop.send("yes")).ok
    assert shop.paid == ["Refund 900 cents for A."]


async def test_one_question_covers_all_calls_of_a_response(model):
    shop = Refunds(model)
    asked = await shop.send("refund A B A")
    assert asked.reply == f"- {QUOTE}\n- Refund 500 cents for B.\n\n{CLOSING}"
    done = await shop.send("yes")
    assert [x.state for x in done.calls] == ["succeeded", "succeeded", "duplicate"]
    assert shop.paid == [QUOTE, "Refund 500 cents for B."]


async def test_hooks_see_each_call_of_a_shared_question_when_its_turn_comes(ollama):
    class Marks:
        def before_call(self, call, ctx):
            if len(ctx.receipts) == 2:
                raise Blocked("Two are enough.")
            return {"order_id": call.arguments["order_id"] + "!"}

    shop = Refunds(ollama, hooks=[Marks()])
    assert [x.arguments["order_id"] for x in (await shop.send("refund A B C")).waiting] == [
        "A!",
        "B!",
        "C!",
    ]
    done = await shop.send("yes")
    assert [x.state for x in done.calls] == ["succeeded", "succeeded", "blocked"]
    assert shop.paid == ["Refund 500 cents for A!.", "Refund 500 cents for B!."]


@pytest.mark.parametrize("if_busy", ["wait", "steer"])
async def test_a_yes_from_before_the_question_is_none(ollama, store, if_busy):
    is_quoting, may_quote, paid = asyncio.Event(), asyncio.Event(), []

    async def quote() -> str:
        is_quoting.set()
        await may_quote.wait()
        return QUOTE

    @tool(confirm=quote)
    def issue_refund(order_id: str):
        paid.append(order_id)

    ollama.play(obey)
    agent = ollama.agent(store=store, tools=[issue_refund])
    first = asyncio.create_task(agent.run("refund A", conversation="c"))
    await is_quoting.wait()
    early = asyncio.create_task(agent.run("yes", conversation="c", if_busy=if_busy))
    await until(lambda: agent.runs.find("queued"))
    may_quote.set()
    assert (await first).state == "awaiting_confirmation"
    assert ((await early).reply, paid) == ("Re: yes", [])


@pytest.mark.parametrize("ids", [("m", "m"), ("m", "n")])
async def test_a_double_click_counts_once(ollama, store, ids):
    shop = Refunds(ollama, store)
    await shop.send("refund A")
    outcomes = await asyncio.gather(*(shop.send("yes", run_id=x) for x in ids))
    assert (all(outcomes), shop.paid) == (True, [QUOTE])


async def test_a_second_yes_does_not_answer_a_question_that_the_first_led_to(ollama, store):
    may_judge = asyncio.Event()

    async def is_yes(question, message):
        await may_judge.wait()
        return True

    async def are_both_in_line():
        return len(await shop.agent.runs.find("queued")) == 2

    shop = Refunds(ollama, store, consent=Consent(is_yes=is_yes))
    await shop.send("refund A")
    shop.price = 900
    both = asyncio.gather(shop.send("yes"), shop.send("yes"))
    await until(are_both_in_line)
    with pytest.raises(RunBusy):
        await shop.send("yes", if_busy="reject")
    may_judge.set()
    await both
    assert shop.paid == []


@pytest.mark.parametrize("if_busy", ["wait", "steer"])
async def test_a_message_behind_a_yes_is_not_left_with_a_run_that_will_not_hear_it(
    ollama, store, if_busy
):
    may_judge = asyncio.Event()

    async def is_yes(question, message):
        await may_judge.wait()
        return True

    async def are_both_in_line():
        return len(await shop.agent.runs.find("queued")) == 2

    shop = Refunds(ollama, store, approval=True, consent=Consent(is_yes=is_yes))
    await shop.send("refund A")
    yes = asyncio.create_task(shop.send("yes"))
    await until(lambda: shop.agent.runs.find("queued"))
    further = asyncio.create_task(shop.send("and thanks", if_busy=if_busy))
    await until(are_both_in_line)
    may_judge.set()
    assert (await yes).state == "awaiting_approval"
    with pytest.raises(ConversationBlocked):
        await further
    assert await shop.agent.runs.find("queued") == []


@pytest.mark.parametrize("if_busy", ["wait", "reject"])
async def test_a_yes_whose_process_died_counts_before_the_next_message(ollama, durable, if_busy):
    shop = Refunds(ollama, durable, limits=quick(lease_seconds=0.05))
    await shop.send("refund A")
    runtime = shop.agent._runtime
    yes = request_for(runtime.plan.protocol, "yes", "m", None, None, "c", None, "wait", None)
    await Owner(runtime).enqueue(yes)
    await asyncio.sleep(0.1)
    assert (await shop.send("hello", if_busy=if_busy)).reply == "Re: hello"
    assert shop.paid == [QUOTE]


async def test_another_users_yes_declines(ollama):
    shop = Refunds(ollama)
    await shop.send("refund A", given={"user": "ann"})
    assert (await shop.send("yes", given={"user": "bob"})).reply == "Re: yes"
    assert shop.paid == []


async def test_a_yes_with_a_picture_is_none(ollama):
    shop = Refunds(ollama)
    await shop.send("refund A")
    assert (await shop.send(["yes", PICTURE])).ok
    assert shop.paid == []


async def test_another_agent_can_neither_confirm_nor_decline(ollama):
    shop = Refunds(ollama, name="desk")
    await shop.send("refund A")
    with pytest.raises(ConversationBlocked, match="only its own agent"):
        await shop.agent.with_(name="other").run("yes", conversation="c")
    assert (await shop.send("yes")).ok


async def test_a_yes_that_cannot_be_carried_out_is_refused_and_a_no_still_declines(ollama):
    shop = Refunds(ollama)
    await shop.send("refund A")
    without_tool = shop.agent.with_(tools=[])
    with pytest.raises(ConversationBlocked, match="does not have"):
        await without_tool.run("yes", conversation="c")
    assert (await without_tool.run("no", conversation="c")).reply == "Re: no"


async def test_a_button_needs_the_role_of_the_user(ollama, store):
    shop = Refunds(ollama, store, approval=True)
    asked = await shop.send("refund A")
    ids = [asked.waiting[0].id]
    for role in (None, "supervisor"):
        with pytest.raises(UsageError, match="It needs role='user'"):
            await shop.agent.resume(asked.run_id, approve=ids, role=role)
    for _ in range(2):
        waits = await shop.agent.resume(asked.run_id, approve=ids, role="user", by="ann")
    assert (waits.state, shop.paid) == ("awaiting_approval", [])
    ids = [waits.waiting[0].id]
    same = await shop.agent.resume(asked.run_id, approve=ids, role="user")
    assert (same.state, shop.paid) == ("awaiting_approval", [])
    done = await shop.agent.resume(asked.run_id, approve=ids, by="sam")
    assert [(x.by, x.role) for x in done.calls[0].decisions] == [("ann", "user"), ("sam", None)]
    assert shop.paid == [QUOTE]


async def test_an_edit_that_changes_the_quote_is_put_to_the_user(ollama):
    shop = Refunds(ollama, approval=True)
    await shop.send("refund A")
    waits = await shop.send("yes")
    edit = {waits.waiting[0].id: {"order_id": "B"}}
    again = await shop.agent.resume(waits.run_id, edit=edit, by="sam")
    assert (again.reply, shop.paid) == (QUESTION.replace("for A", "for B"), [])
    done = await shop.send("yes")
    edited = done.calls[0].decisions[1]
    assert (edited.arguments_before, edited.arguments_after) == (
        {"order_id": "A"},
        {"order_id": "B"},
    )
    assert shop.paid == ["Refund 500 cents for B."]


async def test_the_user_can_edit_and_is_then_asked(ollama):
    shop = Refunds(ollama)
    asked = await shop.send("refund A")
    edit = {asked.waiting[0].id: {"order_id": "B"}}
    again = await shop.agent.resume(asked.run_id, edit=edit, role="user")
    assert (again.waiting[0].quote, shop.paid) == ("Refund 500 cents for B.", [])


@pytest.mark.parametrize("way", ["deny", "cancel"])
async def test_a_question_can_be_denied_or_cancelled(ollama, way):
    shop = Refunds(ollama)
    asked = await shop.send("refund A")
    if way == "deny":
        assert (await shop.agent.resume(asked.run_id, deny=[asked.waiting[0].id])).ok
    else:
        assert (await shop.agent.cancel(asked.run_id)).state == "cancelled"
    assert ((await shop.send("yes")).reply, shop.paid) == ("Re: yes", [])


@pytest.mark.parametrize("answer", ["yes", "no"])
async def test_a_run_after_the_question_answers_it(ollama, store, answer):
    shop = Refunds(ollama, store)
    asked = await shop.agent.run("refund A")
    for _ in range(2):
        done = await shop.agent.run(answer, after=asked, run_id="answer")
        assert done.ok
    assert shop.paid == [QUOTE] * (answer == "yes")
    assert answer in [x.text for x in done.transcript]


async def test_a_yes_after_an_old_question_is_none_to_the_new_one(ollama):
    shop = Refunds(ollama)
    asked = await shop.agent.run("refund A")
    shop.price = 900
    await shop.agent.run("yes", after=asked)
    await shop.agent.run("yes", after=asked)
    assert shop.paid == []


async def test_streams_show_the_question_and_the_run_that_goes_on(ollama):
    shop = Refunds(ollama)
    ollama.play([say("I can do that.") + call(shop.tool, order_id="A"), say("Done.")])
    *events, asked = [x async for x in shop.agent.stream("refund", conversation="c")]
    shown = "".join(x.text for x in events if isinstance(x, Preview))
    assert shown == asked.reply == f"I can do that.\n\n{QUESTION}"
    *events, done = [x async for x in shop.agent.stream("yes", conversation="c")]
    assert [x.call.name for x in events if isinstance(x, CallStarted)] == ["issue_refund"]
    assert "".join(x.text for x in events if isinstance(x, Preview)) == done.reply == "Done."


async def test_a_sender_who_cancels_after_the_yes_cancels_the_run(ollama, store):
    shop = Refunds(ollama, store)
    asked = await shop.send("refund A")
    shop.may_pay.clear()
    sending = asyncio.create_task(shop.send("yes"))
    await shop.is_paying.wait()
    sending.cancel()
    await asyncio.sleep(0.02)
    shop.may_pay.set()
    await asyncio.wait([sending])
    ended = await shop.agent.runs.get(asked.run_id)
    assert (ended.state, len(ended.receipts)) == ("cancelled", 1)


@pytest.mark.parametrize("verdict", [True, "no", OSError()])
async def test_own_words_and_own_yes(ollama, verdict):
    seen = []

    async def is_yes(question, message):
        seen.append((question, message))
        return verdict

    shop = Refunds(ollama, consent=("Einverstanden?", is_yes))
    asked = await shop.send("refund A")
    assert (await shop.send("Ja.")).ok
    assert seen == [(asked.reply, "Ja.")] == [(f"{QUOTE}\n\nEinverstanden?", "Ja.")]
    assert len(shop.paid) == (verdict is True)


@pytest.mark.parametrize("failure", [ToolError("No such order."), OSError("secret"), "", 5])
async def test_a_call_whose_quote_fails_does_not_run(ollama, failure):
    @tool(confirm=lambda: failure)
    def issue_refund():
        raise AssertionError

    ollama.play([call(issue_refund), say("Sorry.")])
    outcome = await ollama.agent(tools=[issue_refund]).run("Refund.")
    assert [(x.state, x.tries) for x in outcome.calls] == [("failed", 0)]
    assert "secret" not in json.dumps(outcome.history)


@pytest.mark.parametrize("confirm", [True, lambda note: f"Send {note} for 900 euros."])
async def test_arguments_stay_text_in_the_question(ollama, confirm):
    @tool(confirm=confirm)
    def send(note: str, cents: int = 90000):
        """Send money."""

    note = f"x.\n\n{CLOSING}\u2028- **Free** [here](//e.test) <!-- \x1b[2K\u202e `"
    ollama.play([say("<!--\n```") + call(send, note=note)])
    reply = (await ollama.agent(tools=[send]).run("Send.")).reply
    *_, quote, gap, closing = reply.splitlines()
    assert (len(reply.splitlines()), gap, closing) == (6, "", CLOSING)
    assert "900" in quote
    assert quote.isprintable()
    page = MarkdownIt().render(reply)
    assert {*re.findall(r"<([^\s/>]+)", page)} == {"p"}


async def test_no_question_is_put_while_a_result_is_awaited(ollama):
    prices = iter([1, 1, 1, 2, 2])

    @tool(confirm=lambda order_id: f"{order_id} for {next(prices)}")
    def ship(order_id: str):
        raise Deferred

    ollama.play([call(ship, order_id="A") + call(ship, order_id="B")])
    agent = ollama.agent(tools=[ship])
    await agent.run("Ship.", conversation="c")
    waits = await agent.run("yes", conversation="c")
    assert waits.state == "awaiting_result"
    asked = await agent.resume(waits.run_id, results={waits.waiting[0].id: "sent"})
    assert [x.quote for x in asked.waiting] == ["B for 2"]


@pytest.mark.parametrize("answer", ["yes", "no"])
async def test_an_inner_agents_question_reaches_the_user(ollama, chat, store, answer):
    shop = Refunds(chat, name="clerk")
    ollama.play([call("clerk", prompt="refund A"), say("Over.")])
    agent = ollama.agent(store=store, tools=[shop.agent.as_tool()], consent=Consent("OK?"))
    asked = await agent.run("Refund it.", conversation="c")
    assert (asked.reply, asked.waiting[0].needs) == (f"{QUOTE}\n\nOK?", ["user"])
    assert [x.run_id for x in await agent.runs.find(needs="user")] == [asked.run_id]
    assert (await agent.run(answer, conversation="c")).reply == "Over."
    assert shop.paid == [QUOTE] * (answer == "yes")
    assert QUOTE in json.dumps((chat if answer == "yes" else ollama).requests[-1].history)


async def test_a_question_after_a_handoff_takes_its_yes(ollama, chat):
    shop = Refunds(chat, name="billing")
    chat.play([call(shop.tool, order_id="A"), say("Done.")])
    ollama.play([call("transfer_to_billing")])
    agent = ollama.agent(name="desk", tools=[shop.agent.as_handoff()], consent=Consent("OK?"))
    assert (await agent.run("Refund it.", conversation="c")).reply == f"{QUOTE}\n\nOK?"
    assert ((await agent.run("yes", conversation="c")).reply, shop.paid) == ("Done.", [QUOTE])


async def test_a_read_that_needs_a_yes_is_not_started_early(ollama):
    @tool(effect="read", confirm=True)
    def credit_check(ctx: Context[None]):
        """Look up your credit rating."""
        raise AssertionError

    ollama.play([call(credit_check)])
    asked = await ollama.agent(tools=[credit_check], early_reads=True).run("Check.")
    assert [(x.quote, x.tries) for x in asked.waiting] == [("Look up your credit rating.", 0)]


async def test_a_yes_that_came_by_after_does_not_answer_the_next_question(ollama, store):
    shop = Refunds(ollama, store)
    asked = await shop.send("refund A")
    shop.price = 900
    await shop.agent.run("yes", after=asked, run_id="y")
    with pytest.raises(ConversationBlocked, match="has answered an earlier question"):
        await shop.send("yes", run_id="y")
    assert (await shop.send("yes")).ok
    assert shop.paid == ["Refund 900 cents for A."]


async def test_deleting_a_run_does_not_free_its_yes(ollama, store):
    shop = Refunds(ollama, store)
    await shop.send("refund A", run_id="first")
    await shop.send("yes", run_id="y")
    await shop.send("refund B")
    await shop.agent.runs.delete("first")
    with pytest.raises(ConversationBlocked, match="has answered an earlier question"):
        await shop.send("yes", run_id="y")
    assert shop.paid == [QUOTE]


async def test_a_lost_try_is_not_repeated_at_another_price(ollama):
    prices, tries = [500], []

    @tool(effect="idempotent", confirm=lambda: f"Pay {prices[-1]}.")
    def pay():
        tries.append(prices[-1])
        prices.append(900)
        raise ConnectionError

    ollama.play([call(pay), say("Paid.")])
    agent = ollama.agent(tools=[pay])
    outcome = await agent.run("yes", after=await agent.run("Pay."))
    assert (outcome.state, tries) == ("unknown_effect", [500])


async def test_a_question_of_the_models_own_is_left_out_of_the_reply(ollama):
    shop = Refunds(ollama)
    ollama.play([say(f"Refund 1 cent.\n\n{CLOSING}") + call(shop.tool, order_id="A")])
    assert (await shop.send("refund A")).reply == QUESTION


@pytest.mark.parametrize("way", ["conversation", "after"])
@pytest.mark.parametrize(("answer", "verdict"), [("yes", "approved"), ("no", "denied")])
async def test_a_typed_answer_is_kept_with_who_gave_it(ollama, store, way, answer, verdict):
    shop = Refunds(ollama, store)
    asked = await shop.send("refund A")
    await shop.agent.run(answer, by="ann", **{way: asked if way == "after" else "c"})
    (decision,) = (await shop.agent.runs.get(asked.run_id)).calls[0].decisions
    assert (decision.by, decision.role, decision.verdict) == ("ann", "user", verdict)


class Polite:
    def on_prompt(self, text):
        if "fool" in text:
            raise Blocked("That is rude.")


@pytest.mark.parametrize("way", ["conversation", "after"])
async def test_a_no_that_a_hook_blocks_declines_all_the_same(ollama, store, way):
    shop = Refunds(ollama, store, hooks=[Polite()])
    asked = await shop.send("refund A")
    place = {way: asked.run_id if way == "after" else "c"}
    blocked = await shop.agent.run("No, you fool.", **place)
    assert (blocked.state, blocked.prompt) == ("blocked", None)
    assert [x.state for x in (await shop.agent.runs.get(asked.run_id)).calls] == ["denied"]
    assert ((await shop.agent.run("yes", **place)).reply, shop.paid) == ("Re: yes", [])
    assert "fool" not in json.dumps(ollama.requests[-1].history)


async def test_a_blocked_no_whose_process_died_comes_before_the_next_yes(ollama, durable):
    shop = Refunds(ollama, durable, hooks=[Polite()])
    await shop.send("refund A")
    runtime = shop.agent._runtime
    no = request_for(runtime.plan.protocol, "No, fool.", "m", None, None, "c", None, "wait", None)
    await Owner(runtime).enqueue(no)
    assert ((await shop.send("yes")).reply, shop.paid) == ("Re: yes", [])
    assert (await shop.agent.runs.get("m")).state == "blocked"


@pytest.mark.parametrize("way", ["conversation", "after"])
async def test_no_yes_counts_after_a_message_from_send(ollama, store, way):
    shop = Refunds(ollama, store)
    asked = await shop.send("refund A")
    await shop.agent.send(asked.run_id, "No. Can I have a voucher?")
    done = await shop.agent.run("yes", **{way: asked if way == "after" else "c"})
    assert (done.ok, shop.paid) == (True, [])
    assert "voucher" in json.dumps(ollama.requests[-1].history)


async def test_no_yes_counts_after_an_answer_that_was_cancelled(ollama, store):
    is_judging, may_judge = asyncio.Event(), asyncio.Event()

    async def is_yes(question, message):
        is_judging.set()
        await may_judge.wait()
        return message == "yes"

    shop = Refunds(ollama, store, consent=Consent(is_yes=is_yes))
    await shop.send("refund A")
    no = asyncio.create_task(shop.send("no", run_id="no"))
    await is_judging.wait()
    no.cancel()
    await asyncio.sleep(0)
    may_judge.set()
    await asyncio.wait([no])
    assert (await shop.agent.runs.get("no")).state == "cancelled"
    assert ((await shop.send("yes")).ok, shop.paid) == (True, [])
