"""Confirmations, roles, deadlines and rules on words, as a page meets them on both protocols."""

import asyncio
import json

import pytest

from tests.support.front_ends import AgUi, Site
from tests.support.refunds import CLOSING, Refunds
from turnstate import Blocked, tool
from turnstate.testing import call, say

QUOTE = "Refund 500 cents for A."
QUESTION = f"{QUOTE}\n\n{CLOSING}"
LARGE = "rules: {large: {writes: true, require: 'false', else: approval, role: boss, within: %s}}"


async def anyone(request, conversation):
    return request.headers["x-user"]


def site_of(wire, agent, **settings):
    return Site(wire, agent, anyone, given=lambda user: {"user": user}, **settings)


def streamed(response):
    events = [json.loads(x[6:]) for x in response.text.splitlines() if x.startswith("data: {")]
    return [x["delta"] for x in events if x["type"] in ("text-delta", "TEXT_MESSAGE_CONTENT")]


@tool
def pay() -> str:
    return "sent"


@tool(confirm=True)
def send() -> str:
    return "sent"


@pytest.fixture
def agent_with(chat, tmp_path):
    def make(text, script, tools=(pay,)):
        (path := tmp_path / "shop.yaml").write_text(f"name: shop\n{text}")
        chat.play(script)
        return chat.agent(tools=tools, task=path)

    return make


async def test_a_typed_yes_streams_only_what_is_new(wire, chat, store):
    chat.play([say("I can send it.") + call(send), say("Sent.")])
    site = site_of(wire, chat.agent(tools=[send], store=store))
    await site.send("Send it.")
    assert streamed(await site.send("yes", "m2")) == ["Sent."]


async def test_a_typed_yes_counts_once_however_often_it_is_sent(wire, chat, store):
    shop = Refunds(chat, store)
    site = site_of(wire, shop.agent)
    asked = await site.send("refund A")
    assert (streamed(asked), "error" in asked.text.lower()) == ([QUESTION], False)
    clicks = await asyncio.gather(*(site.send("yes", "m2") for _ in range(3)))
    for response in [*clicks, await site.send("yes", "m2")]:
        assert site.ends_normally(response), response.text
    assert (shop.paid, len(chat.requests)) == ([QUOTE], 2)
    assert (await site.send("no", "m2")).status_code == 409
    assert (await site.send("yes", "m2", x_user="bob")).status_code == 409


async def test_a_resent_yes_does_not_answer_the_next_question(wire, chat):
    shop = Refunds(chat)
    site = site_of(wire, shop.agent)
    await site.send("refund A")
    shop.price = 900
    for _ in range(2):
        assert "Refund 900 cents" in (await site.send("yes", "m2")).text
    assert shop.paid == []


async def test_a_tab_that_has_not_shown_the_question_cannot_answer_it(wire, chat):
    shop = Refunds(chat)
    site = site_of(wire, shop.agent)
    shop.price = 900
    await site.send("refund A")
    behind = [wire.said("assistant", QUESTION, "a"), wire.said("user", "yes", "m2")]
    assert ((await site.post({"messages": behind})).status_code, shop.paid) == (409, [])


async def test_another_message_declines_and_the_declined_run_is_no_error(wire, chat, store):
    shop = Refunds(chat, store)
    site = site_of(wire, shop.agent)
    await site.send("refund A")
    answered = await site.send("Yes, but wait.", "m2")
    assert "".join(streamed(answered)).endswith("Re: Yes, but wait.")
    assert site.ends_normally(answered) and site.ends_normally(await site.send("refund A"))
    assert shop.paid == []


async def test_a_yes_that_cannot_be_carried_out_leaves_the_conversation_usable(wire, chat):
    shop = Refunds(chat)
    await site_of(wire, shop.agent).send("refund A")
    site = site_of(wire, shop.agent.with_(tools=[]))
    assert (await site.send("yes", "m2")).status_code == 409
    assert site.ends_normally(await site.send("no", "m3"))


@pytest.mark.parametrize("is_approved", [True, False])
async def test_the_button_is_the_asked_users_alone(wire, chat, is_approved):
    shop = Refunds(chat)
    site = site_of(wire, shop.agent, by=str.title, user_decides=lambda call, user: user == "bob")
    await site.send("refund A")
    click = wire.decision((await site.latest()).waiting[0].id, is_approved)
    assert (await site.post(click, x_user="bob")).status_code == 403
    assert all(map(site.ends_normally, await asyncio.gather(site.post(click), site.post(click))))
    (decision,) = (await site.latest()).calls[0].decisions
    assert (decision.by, decision.role, shop.paid) == ("Ann", "user", [QUOTE] * is_approved)


@pytest.mark.parametrize("answer", [None, "yes"])
async def test_a_cancelled_interrupt_denies_unless_a_message_answers(chat, answer):
    shop = Refunds(chat)
    site = site_of(wire := AgUi(), shop.agent, interrupt_to_confirm=True)
    assert '"type":"interrupt"' in (await site.send("refund A")).text
    cancel = {"interruptId": (await site.latest()).waiting[0].id, "status": "cancelled"}
    messages = [wire.said("user", answer, "m2")] if answer else []
    assert site.ends_normally(await site.post({"resume": [cancel], "messages": messages}))
    assert shop.paid == [QUOTE] * bool(answer)


@pytest.mark.parametrize("role", [None, "clerk", "user", "boss"])
async def test_a_page_decides_for_a_role_only_if_it_is_given_that(wire, agent_with, role):
    agent = agent_with(LARGE % "1h", [call(pay), say("Done.")])
    site = site_of(wire, agent, user_decides=lambda *_: True, role=lambda _: role, by=str)
    response = await site.post(wire.decision(await site.waiting(), True))
    decided = [(x.by, x.role) for x in (await site.latest()).calls[0].decisions]
    expected = (200, [("ann", "boss")]) if role == "boss" else (403, [])
    assert (response.status_code, decided) == expected


async def test_a_visitor_who_has_typed_the_yes_cannot_approve_too(wire, agent_with):
    agent = agent_with("confirm: {pay: true}\n" + LARGE % "1h", [call(pay), say("Done.")])
    site = site_of(wire, agent, user_decides=lambda *_: True, role=lambda _: "boss", by=str)
    await site.send()
    await site.send("yes", "m2")
    (waiting,) = (await site.latest()).waiting
    assert [(x.by, x.role) for x in waiting.decisions] == [("ann", "user")]
    assert (await site.post(wire.decision(waiting.id, True))).status_code == 403


@pytest.mark.parametrize("role", ["boss", "user"])
async def test_a_message_ends_an_overdue_wait(wire, agent_with, role):
    agent = agent_with(LARGE.replace("boss", role) % "0.2s", [call(pay), say("Too late.")])
    site = site_of(wire, agent)
    await site.send()
    waits = await site.latest()
    await asyncio.sleep(0.2)
    assert site.ends_normally(await site.send(id="m2"))
    (late,) = (await agent.runs.get(waits.run_id)).calls
    assert (late.state, late.tries) == ("denied", 0)


async def test_only_what_has_passed_the_rules_reaches_the_page(wire, agent_with):
    @tool(effect="read")
    def look() -> str:
        return "secret address"

    text = """
rules:
  own: {about: result, tools: [look], require: "!result.contains('secret')"}
  quiet: {about: text, require: "!text.contains('secret')"}
initial: open
states:
  open: {accepting: true, tools: [look, pay]}
  paid: {accepting: true, tells_user: "'It takes a day.'"}
transitions: [{source: open, trigger: pay, dest: paid}]
"""
    script = [
        say("A secret.") + call(look),
        say("Paying.") + call(pay),
        say("secret"),
        say("Done."),
    ]
    site = site_of(wire, agent_with(text, script, [look, pay]), show_results=["look"])
    first, again = await site.send(), await site.send()
    assert streamed(first) == ["Paying.", "Done.", "It takes a day."]
    for response in (first, again):
        assert site.ends_normally(response) and "secret" not in response.text
    assert again.text.count("It takes a day.") == 1


async def test_a_question_that_followed_a_supervisor_is_not_answered_unseen(wire, agent_with):
    rules = "rules: {large: {writes: true, require: 'false', else: approval, role: boss}}"
    script = [call(pay), call(send), say("Done.")]
    agent = agent_with(rules.replace("writes: true", "tools: [pay]"), script, (pay, send))
    site = site_of(wire, agent)
    await site.send()
    waits = await site.latest()
    asked = await agent.resume(waits.run_id, approve=[waits.waiting[0].id], by="bo", role="boss")
    assert asked.state == "awaiting_confirmation"
    unseen = await site.post({"messages": [wire.said("user", "ok", "m2")]})
    assert (unseen.status_code, (await site.latest()).state) == (409, "awaiting_confirmation")


async def test_a_blocked_no_leaves_nothing_for_a_later_yes(wire, chat):
    class Polite:
        def on_prompt(self, text):
            if "fool" in text:
                raise Blocked("That is rude.")

    shop = Refunds(chat, hooks=[Polite()])
    site = site_of(wire, shop.agent)
    await site.send("refund A")
    assert "was blocked" in (await site.send("No, you fool.", "m2")).text
    assert site.ends_normally(await site.send("yes", "m3"))
    assert ((await site.latest()).reply, shop.paid) == ("Re: yes", [])


@pytest.mark.parametrize("role", ["user", "boss"])
async def test_a_page_can_tell_an_approvers_no_from_the_users(wire, agent_with, role):
    agent = agent_with("confirm: {pay: true}\n" + LARGE % "1h", [call(pay), say("Done.")])
    site = site_of(wire, agent)
    await site.send()
    if role == "boss":
        await site.send("yes", "m2")
    waits = await site.latest()
    await agent.resume(waits.run_id, deny={waits.waiting[0].id: "Smells of fraud."}, role=role)
    shown = await site.reload()
    assert ("not_approved" in shown, "fraud" in shown) == (role == "boss", False)
