"""Stop, retry, regenerate and edit, on both protocols."""

import asyncio
import json
import pickle

import pytest

from tests.support.chatting import Desk, said
from tests.support.front_ends import Site
from tests.support.refunds import Refunds
from tests.support.vendor import vendor_agent
from turnstate import Blocked, ToolError, receipt, tool
from turnstate.testing import call, http_error, say


async def anyone(request, conversation):
    return request.headers["x-user"]


async def said_on(site):
    return said((await site.agent.conversations.get("ann-1")).messages)


@pytest.fixture
def shipped():
    return []


@pytest.fixture
def ship(shipped):
    @tool(effect="write")
    def ship(is_possible: bool = True) -> str:
        if not is_possible:
            raise ToolError("Nothing is in stock.")
        shipped.append(1)
        return "shipped"

    return ship


@tool(effect="read")
def look() -> str:
    return "paid"


async def test_a_retry_carries_the_task_on_and_repeats_no_write(wire, chat, store, ship, shipped):
    chat.play([say("Shipping.") + call(ship), http_error(400)])
    site = Site(wire, chat.agent(tools=[ship], done_when=[receipt(ship)], store=store))
    for response in (await site.send(), await site.redo()):
        assert "could not finish" in response.text
    assert (await site.redo("Other words.")).status_code == 409
    chat.play(lambda request: say("Done."))
    response = await site.redo()
    assert site.ends_normally(response) and "Shipping." in response.text
    assert ((await site.latest()).state, shipped) == ("completed", [1])
    assert chat.requests[0].results == ["shipped"]
    assert await said_on(site) == ["Hi.", "Shipping.", "Done."]
    assert site.ends_normally(await site.send()) and len(chat.requests) == 1
    assert "An action was taken" in (await site.redo()).text


async def test_a_retry_after_a_typed_yes_asks_no_second_time(wire, chat):
    shop = Refunds(chat)
    chat.play([call(shop.tool, order_id="A"), http_error(400)])
    site = Site(wire, shop.agent)
    await site.send()
    assert not site.ends_normally(await site.send("yes", "m2"))
    assert (await site.redo("no", "m2")).status_code == 409
    chat.play(lambda request: say("Done."))
    assert site.ends_normally(await site.redo("yes", "m2"))
    assert (len(shop.paid), (await said_on(site))[-2:]) == (1, ["yes", "Done."])


@pytest.mark.parametrize("before", [[], ["Zero.", "Re: Zero."]])
async def test_a_regenerated_answer_and_an_edited_message_leave_the_history(
    wire, model, store, before
):
    site = Site(wire, Desk(model, store).agent)
    if before:
        await site.send("Zero.", "m0")
    await site.send("One.")
    for text in ("One.", "Two."):
        assert site.ends_normally(await site.redo(text))
        assert "Re: One." not in json.dumps(model.requests[-1].body)
    assert site.ends_normally(await site.send("Three.", "m2"))
    assert await said_on(site) == [*before, "Two.", "Re: Two.", "Three.", "Re: Three."]
    assert "One." not in json.dumps(model.requests[-1].body) + await site.reload()
    conversation = await site.agent.conversations.get("ann-1")
    assert [run.reply for run in conversation.branches] == ["Re: One."] * 2
    assert (await site.send("One.")).status_code == 409
    assert "Only the last message" in (await site.redo("Two.")).text


async def test_an_edit_replaces_a_failed_run_and_its_retry(wire, chat, store):
    chat.play([http_error(400)])
    site = Site(wire, chat.agent(store=store))
    await site.send()
    await site.redo()
    chat.play([say("Done.")])
    assert site.ends_normally(await site.redo("Again."))
    assert await said_on(site) == ["Again.", "Done."]


@pytest.mark.parametrize("is_inner", [False, True])
@pytest.mark.parametrize("has_written", [False, True])
async def test_only_a_run_that_wrote_nothing_is_replaced(
    wire, chat, ollama, store, ship, shipped, is_inner, has_written
):
    script = [call(look) + call(ship, is_possible=has_written), say("Done.")]
    ollama.play(script)
    chat.play([call("clerk", prompt="Ship."), say("Done.")] if is_inner else script)
    clerk = ollama.agent(tools=[look, ship], name="clerk").as_tool()
    site = Site(wire, chat.agent(tools=[clerk] if is_inner else [look, ship], store=store))
    await site.send()
    for response in (await site.redo(), await site.redo("Edited.")):
        assert response.status_code == (409 if has_written else 200)
        assert ("An action was taken" in response.text) == has_written
    assert await said_on(site) == ["Hi." if has_written else "Edited.", "Done."]
    assert len(shipped) == has_written


async def test_an_edit_declines_an_open_question_and_is_no_yes(wire, chat, store):
    shop = Refunds(chat, store)
    site = Site(wire, shop.agent)
    await site.send("refund A")
    first = (await site.latest()).waiting[0].id
    assert "Refund 500 cents for B." in (await site.redo("refund B")).text
    await site.post(wire.decision(first, True))
    assert site.ends_normally(await site.redo("yes"))
    assert (shop.paid, await said_on(site)) == ([], ["yes", "Re: yes"])


async def test_a_wait_for_an_approval_is_shown_and_not_replaced(wire, chat):
    site = Site(wire, Desk(chat).agent)
    await site.send("pay")
    assert "waiting for an approval" in (await site.redo("pay")).text
    assert "A call is waiting" in (await site.redo("Other words.")).text
    assert (await site.stop()).status_code == 204
    assert ((await site.latest()).state, len(chat.requests)) == ("awaiting_approval", 1)


async def test_a_blocked_message_can_be_edited_and_a_blocked_edit_changes_nothing(
    wire, chat, store
):
    class Screen:
        def on_prompt(self, text):
            if "card" in text:
                raise Blocked("RAW")

    site = Site(wire, Desk(chat, store, hooks=[Screen()]).agent)
    await site.send("Zero.", "m0")
    await site.send("My card.")
    assert site.ends_normally(await site.redo("One."))
    refusal = await site.redo("My card.")
    assert refusal.status_code == 409 and "RAW" not in refusal.text
    assert await said_on(site) == ["Zero.", "Re: Zero.", "One.", "Re: One."]


async def test_edits_and_a_message_at_once_make_no_branch(wire, chat, store):
    site = Site(wire, Desk(chat, store).agent)
    await site.send()
    responses = await asyncio.gather(site.redo("A"), site.redo("B"), site.send("C", "m2"))
    assert {response.status_code for response in responses} <= {200, 409}
    conversation = await site.agent.conversations.get("ann-1")
    replaced = len(conversation.branches)
    assert replaced == sum(response.status_code == 200 for response in responses[:2])
    texts = await said_on(site)
    assert texts[1::2] == [f"Re: {text}" for text in texts[::2]]


async def test_a_stop_cancels_the_run_and_a_retry_carries_it_on(wire, chat, store):
    desk = Desk(chat, store)
    site = Site(wire, desk.agent, anyone, labels=lambda user: {"user": user})
    assert (await site.stop()).status_code == 204
    sending = asyncio.create_task(site.send("hold"))
    await desk.is_holding.wait()
    assert (await site.redo("Other words.")).status_code == 409
    assert (await site.stop("bob")).status_code == 403
    assert (await site.stop()).status_code == 204
    assert (await site.latest()).state == "cancelled"
    assert "This was cancelled." in (await sending).text
    assert (await site.redo("hold", x_user="bob")).status_code == 403
    assert site.ends_normally(await site.redo("hold"))
    assert await said_on(site) == ["hold", "Re: hold"]


async def test_a_stop_is_guarded_like_a_message(wire, chat):
    site = Site(wire, chat.agent())
    assert (await site.stop("bob")).status_code == 403
    for headers, status in [({"content-type": "text/plain"}, 415), ({"origin": "null"}, 403)]:
        response = await site.http.post("stop", content='{"id": "ann-1"}', headers=headers)
        assert response.status_code == status


async def test_a_page_leaves_the_applications_own_message_alone(wire, chat):
    site = Site(wire, Desk(chat).agent)
    await site.agent.run("Hi.", conversation="ann-1", run_id="welcome")
    assert (await site.redo("Other words.", "welcome")).status_code == 403


@pytest.mark.parametrize("deleted", [0, 1])
async def test_replaced_words_stay_out_after_a_deletion_and_in_a_copy(wire, chat, store, deleted):
    site = Site(wire, Desk(chat, store).agent)
    await site.send("One.")
    await site.redo("Two.")
    await site.send("Three.", "m2")
    conversation = await site.agent.conversations.get("ann-1")
    copy = pickle.loads(pickle.dumps(conversation.runs[-1]))
    assert said(copy.transcript) == ["Two.", "Re: Two.", "Three.", "Re: Three."]
    await site.agent.runs.delete([*conversation.branches, *conversation.runs][deleted].run_id)
    assert site.ends_normally(await site.send("Four.", "m3"))
    assert "One." not in json.dumps(chat.requests[-1].body) + await site.reload()


@pytest.mark.parametrize(
    ("protocol", "way"), [("responses", "previous_response_id"), ("messages", "thread")]
)
async def test_replaced_words_leave_a_history_that_the_server_holds(wire, request, protocol, way):
    model = request.getfixturevalue(protocol)
    model.play([say("Noted.")])
    site = Site(wire, vendor_agent(model, server_state=way))
    await site.send("Zero.", "m0")
    await site.send("One.")
    await site.redo("Two.")
    await site.send("Three.", "m2")
    history = json.dumps(model.requests[-1].history)
    assert "Zero." not in json.dumps(model.requests[-1].body)
    assert ["Zero." in history, "One." in history, "Two." in history] == [True, False, True]
