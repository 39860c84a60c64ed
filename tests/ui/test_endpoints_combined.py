"""The endpoints beside hooks, failures, lost processes and other tabs."""

import asyncio
import json

import pytest

from tests.support.faulty_store import FaultyStore, entering
from tests.support.front_ends import Site, Vercel
from turnstate import Blocked, Limits, StoreError, tool
from turnstate.testing import call, say, think, truncate
from turnstate.ui.endpoints.ids import run_prefix

CARD = "4111111111111111"


@tool(effect="write")
def post(text: str) -> str:
    return "posted"


@tool(effect="write", approval=True)
def pay(to: str, cents: int = 99999) -> str:
    return "sent"


@tool(effect="read", ends=True)
def final(text: str) -> str:
    return text


def _block(text):
    if CARD in text:
        raise Blocked("a card")


class Blocking:
    def on_prompt(self, text):
        _block(text)

    def before_call(self, call):
        _block(str(call.arguments))


class MaskingCalls:
    def before_call(self, call):
        return json.loads(json.dumps(call.arguments).replace(CARD, "[card]"))


class BlockingAnswers:
    def on_answer(self, text):
        _block(text)


class MaskingAnswers:
    def on_answer(self, text):
        return text.replace(CARD, "[card]")


@pytest.mark.parametrize(
    ("hook", "step"),
    [
        (Blocking, call(post, text=CARD)),
        (MaskingCalls, call(post, text=CARD, invalid=1)),
        (MaskingCalls, call(pay, to="bob") + call(post, text=CARD)),
        (BlockingAnswers, call(final, text=CARD)),
        (MaskingAnswers, call(final, text=CARD)),
    ],
)
async def test_what_a_hook_has_not_passed_is_not_shown_in_a_call(wire, chat, hook, step):
    chat.play([step, say("Done.")])
    site = Site(wire, chat.agent(tools=[post, pay, final], hooks=[hook()]), show_results=["final"])
    streamed = await site.send()
    await site.agent.cancel((await site.latest()).run_id)
    reloaded = await site.post()
    assert step.parts[-1].name in reloaded.text
    assert CARD not in streamed.text + reloaded.text


@pytest.fixture
def paying(wire, chat):
    chat.play([call(pay, to="bob"), say("Done.")])
    return Site(wire, chat.agent(tools=[pay], hooks=[Blocking()]), user_decides=["pay"])


async def test_an_approval_shows_the_defaults_too(paying):
    assert "99999" in (await paying.send()).text


async def test_no_message_gets_behind_a_question_not_even_a_blocked_one(paying):
    await paying.send()
    assert (await paying.send(CARD, "m2")).status_code == 409
    assert (await paying.latest()).state == "awaiting_approval"


async def test_a_decision_counts_although_a_refused_message_follows(paying, wire):
    decision = wire.decision(await paying.waiting(), True)
    messages = [*decision.get("messages", ()), wire.said("user", "Any news?", "m2")]
    await paying.post(decision | {"messages": messages, "messageId": "a"})
    assert (await paying.latest()).state == "completed"


async def test_a_lost_run_takes_no_message_and_a_retry_resumes_it(wire, chat, tmp_path):
    chat.play([call(pay, to="bob")])
    store = FaultyStore(tmp_path / "db", entering("pending_tool"))
    site = Site(wire, chat.agent(tools=[pay], store=store))
    with pytest.raises(StoreError):
        await site.agent.run(
            "Pay.", conversation="ann-1", run_id=run_prefix("ann-1") + "m1", deps=1
        )
    assert (await site.send("Any news?", "m2")).status_code == 409
    await site.redo("Pay.")
    assert (await site.latest()).state == "awaiting_approval"


async def test_a_message_that_got_an_error_is_not_kept(wire, chat, store):
    failures = [ConnectionError()]

    def instructions(deps):
        if failures:
            raise failures.pop()
        return "Be brief."

    chat.play([say("Done.")])
    site = Site(wire, chat.agent(instructions=instructions, store=store))
    assert (await site.send("First.")).status_code == 500
    assert site.ends_normally(await site.send("Second.", "m2"))
    assert [x.text for x in (await site.latest()).transcript] == ["Second.", "Done."]


async def test_reasoning_of_a_cut_response_is_taken_off_the_page(chat):
    chat.play([truncate(think("Hm."))])
    streamed = (await Site(Vercel(), chat.agent()).send()).text
    assert "Hm." not in streamed.rpartition("reset-step")[2]
    assert "reasoning-delta" in streamed


async def test_on_vercel_a_question_is_the_last_message_and_a_stale_tab_gets_its_own_run(chat):
    steps = [call(pay, to="bob"), say("Paid."), say("Something else.")]
    chat.play(lambda request: steps.pop(0))
    site = Site(wire := Vercel(), chat.agent(tools=[pay], hooks=[Blocking()]), user_decides=["pay"])
    question = await site.waiting()
    await site.agent.run(CARD, conversation="ann-1")
    assert (await site.http.get("ann-1/messages")).json()[-1]["id"] == "m1#answer"
    await site.post(wire.decision(question, True))
    await site.send("More.", "m2")
    stale = wire.decision(question, False)
    stale["messages"][0]["id"] = "m1#answer"
    shown = (await site.post(stale)).text
    assert ("Paid." in shown, "Something else." in shown) == (True, False)


async def test_too_many_messages_are_refused(wire, chat):
    messages = [wire.said("user", "Hi.", "m")] * 10_001
    response = await Site(wire, chat.agent()).post({"messages": messages})
    assert (response.status_code, "10000" in response.text) == (400, True)


async def test_a_service_sees_a_write_through_whose_page_has_left(wire, chat, tmp_path):
    started, may_end = asyncio.Event(), asyncio.Event()

    @tool(effect="write")
    async def ship() -> str:
        started.set()
        return str(await may_end.wait())

    async def anyone(request, conversation):
        return True

    async def receive():
        if bodies:
            return {"type": "http.request", "body": bodies.pop()}
        await started.wait()
        return {"type": "http.disconnect"}

    chat.play([call(ship), say("Done.")])
    limits = Limits(grace_seconds=60)
    agent = chat.agent(tools=[ship], store=tmp_path / "runs.db", name="a", limits=limits)
    app = wire.make(agent, authorize=anyone)
    bodies = [json.dumps(wire.body("c", [wire.said("user", "Ship.", "m1")])).encode()]
    scope = {"type": "http", "method": "POST", "path": "/", "query_string": b""}
    scope["headers"] = [(b"content-type", b"application/json")]
    async with agent.serving():
        await app(scope, receive, asyncio.Queue().put)
        asyncio.get_running_loop().call_soon(may_end.set)
    (run,) = (await agent.conversations.get("c")).runs
    assert [(x.state, x.tries) for x in run.calls] == [("succeeded", 1)]
    assert (await agent.resume(run.run_id)).ok
