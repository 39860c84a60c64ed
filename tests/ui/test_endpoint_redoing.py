"""Stop, retry, regenerate and edit, on both protocols."""

import asyncio
import json
import pickle

import pytest

from tests.support.chatting import Desk, said
from tests.support.front_ends import Site
from tests.support.refunds import Refunds
from tests.support.vendor import vendor_agent
from turnstate import Blocked, NotApplied, ToolError, receipt, tool
from turnstate.testing import call, cut, http_error, say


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


@pytest.mark.parametrize("is_inner", [False, True])
async def test_a_retry_repeats_no_write_that_a_model_asks_for_again(
    wire, chat, ollama, store, is_inner
):
    paid = []

    @tool(effect="write")
    def pay(cents: int) -> str:
        paid.append(cents)
        return f"Paid {cents}."

    def play(prompt, calls, ending):
        def script(first):
            steps = iter([first])
            return lambda request: next(steps, ending)

        ollama.play(script(calls))
        chat.play(script(call("clerk", prompt=prompt) if is_inner else calls))

    clerk = ollama.agent(tools=[pay], name="clerk").as_tool()
    site = Site(wire, chat.agent(tools=[clerk if is_inner else pay], store=store))
    play("Pay.", call(pay, cents=5), http_error(400))
    await site.send()
    play("Pay again.", call(pay, cents=5), http_error(400))
    await site.redo()
    play("Pay both.", call(pay, cents=5) + call(pay, cents=7), say("Done."))
    assert site.ends_normally(await site.redo())
    repeated, new = (ollama if is_inner else chat).requests[-1].results[-2:]
    assert repeated.startswith("Not run again") and repeated.endswith("Paid 5.")
    assert (new, paid) == ("Paid 7.", [5, 7])
    play("Pay once more.", call(pay, cents=5), say("Done."))
    await site.send("Once more.", "m2")
    assert paid == [5, 7, 5]


async def test_a_retry_waits_for_a_word_on_what_a_server_may_have_written(wire, messages, store):
    messages.play([cut(say("It is being paid."))])
    agent = messages.agent(tools=[{"type": "mcp_toolset", "mcp_server_name": "bank"}], store=store)
    site = Site(wire, agent)
    await site.send()
    refusal = await site.redo()
    assert (refusal.status_code, len(messages.requests)) == (409, 1)
    assert "may have been taken" in refusal.text
    lost = await site.latest()
    await agent.resume(lost.run_id, settle={lost.doubts[0].id: NotApplied()})
    messages.play([say("Done.")])
    assert site.ends_normally(await site.redo())


async def test_a_retry_is_put_to_the_hooks_for_prompts(wire, chat):
    asked = []

    class Quota:
        def on_prompt(self, text):
            asked.append(text)
            if len(asked) > 2:
                raise Blocked("That is enough for today.")

    chat.play([http_error(400)])
    site = Site(wire, chat.agent(hooks=[Quota()]))
    await site.send()
    assert [(await site.redo()).status_code for _ in range(2)] == [200, 409]
    assert (asked, len(chat.requests)) == (["Hi."] * 3, 2)


@pytest.mark.parametrize("is_inner", [False, True])
async def test_an_approvers_no_is_not_taken_out_of_the_history(wire, chat, ollama, store, is_inner):
    agent = Desk(ollama, None if is_inner else store, name="clerk").agent
    if is_inner:
        chat.play([call("clerk", prompt="pay"), say("It was denied.")])
        agent = chat.agent(tools=[agent.as_tool()], store=store)
    site = Site(wire, agent)
    await site.send("pay")
    waiting = await site.latest()
    assert (await agent.resume(waiting.run_id, deny=[waiting.waiting[0].id])).ok
    for refusal in (await site.redo("pay"), await site.redo("pay less")):
        assert refusal.status_code == 409 and "was denied" in refusal.text


@pytest.mark.parametrize("is_inner", [False, True])
@pytest.mark.parametrize("who", [{"by": "sam"}, {"role": "boss"}])
async def test_a_run_in_which_someone_else_has_decided_stands(wire, chat, ollama, is_inner, who):
    @tool(effect="read", approval=True)
    def peek() -> str:
        return "seen"

    ollama.play([call(peek), say("Seen.")])
    agent = ollama.agent(tools=[peek], name="clerk")
    if is_inner:
        chat.play([call("clerk", prompt="Peek."), say("Seen.")])
        agent = chat.agent(tools=[agent.as_tool()])
    site = Site(wire, agent)
    await site.send()
    waiting = await site.latest()
    assert (await agent.resume(waiting.run_id, approve=[waiting.waiting[0].id], **who)).ok
    for refusal in (await site.redo(), await site.redo("Other words.")):
        assert refusal.status_code == 409 and "Someone else has decided" in refusal.text


async def test_a_notice_is_not_lost_to_an_edit_and_a_retry_tells_it(wire, chat, tmp_path):
    (task := tmp_path / "checking.yaml").write_text(
        """
        name: checking
        initial: open
        states:
          open: {tools: [look]}
          paid: {accepting: true, tells_user: "'It takes five days.'"}
        transitions:
          - {source: open, trigger: look, dest: paid}
        """
    )
    chat.play([say("Which order?"), call(look), http_error(400), say("It is paid.")])
    site = Site(wire, chat.agent(tools=[look], task=task))
    await site.send("Is it paid?", "m0")
    await site.send()
    assert (await site.redo("Edited.")).status_code == 409
    assert "It takes five days." in (await site.redo()).text
    assert (await site.redo()).status_code == 409


async def test_a_run_that_the_application_has_steered_can_be_retried(wire, chat):
    desk = Desk(chat)
    site = Site(wire, desk.agent)
    sending = asyncio.create_task(site.send("hold"))
    await desk.is_holding.wait()
    await desk.agent.send((await site.latest()).run_id, "Be quick.", message_id="hint")
    await site.stop()
    await sending
    assert (await site.redo("Other words.", "m1+hint")).status_code == 403
    assert site.ends_normally(await site.redo("Be quick.", "m1+hint"))
    assert await said_on(site) == ["hold", "Be quick.", "Re: Be quick."]


async def test_a_redo_keeps_a_taint_and_forgets_what_the_user_took_back(wire, chat, tmp_path, ship):
    (task := tmp_path / "careful.yaml").write_text(
        """
        name: careful
        rules:
          clean: {tools: [ship], require: "!('look' in shown)", says: Tainted.}
          said: {tools: [ship], require: "user_said('Oslo')", says: Unsaid.}
        """
    )
    chat.play([call(look), say("Seen."), call(ship), http_error(400), call(ship), say("No.")])
    site = Site(wire, chat.agent(tools=[look, ship], task=task))
    await site.send("To Oslo.")
    for _ in range(2):
        await site.redo("Nowhere.")
    assert chat.requests[-1].results == ["Not run: Tainted. Unsaid."] * 2


async def test_users_may_edit_after_their_own_no_and_are_asked_anew(wire, chat):
    shop = Refunds(chat)
    site = Site(wire, shop.agent)
    await site.send("refund A")
    await site.post(wire.decision((await site.latest()).waiting[0].id, False))
    assert "Refund 500 cents for B." in (await site.redo("refund B")).text
    assert shop.paid == []


async def test_users_who_differ_only_by_name_leave_each_others_messages_alone(wire, chat):
    desk = Desk(chat)
    site = Site(wire, desk.agent, anyone, by=lambda user: user)
    sending = asyncio.create_task(site.send("hold"))
    await desk.is_holding.wait()
    assert [(await site.stop(user)).status_code for user in ("bob", "ann")] == [403, 204]
    await sending
    for text in ("hold", "Bob's words."):
        assert (await site.redo(text, x_user="bob")).status_code == 403
    assert site.ends_normally(await site.redo("Ann's words."))


async def test_a_retry_after_a_typed_yes_asks_no_second_time(wire, chat):
    shop = Refunds(chat)
    chat.play([call(shop.tool, order_id="A"), http_error(400)])
    site = Site(wire, shop.agent)
    await site.send()
    assert not site.ends_normally(await site.send("yes", "m2"))
    assert (await site.redo("no", "m2")).status_code == 409
    again = iter([call(shop.tool, order_id="A")])
    chat.play(lambda request: next(again, say("Done.")))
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
