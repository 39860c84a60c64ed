"""`send`: a message for a run at work is heard, or handed back."""

import asyncio

import pytest

from tests.support.chatting import Desk, said
from tests.support.shop import PAY, on_screen, quick
from turnstate import RunBusy, RunEnded, UnknownRun, UsageError, receipt, tool
from turnstate.testing import call, http_error, say


async def test_the_model_gets_it_after_the_results(model, store):
    desk = Desk(model, store)
    task = asyncio.create_task(desk.agent.run("hold", run_id="r"))
    await desk.is_holding.wait()
    ids = [await desk.agent.send("r", text, message_id=text) for text in ("one", "one", "two")]
    desk.may_go_on.set()
    outcome = await task
    assert said(outcome.transcript) == ["hold", "one", "two", "Re: two"]
    assert ([x.id for x in outcome.transcript[3:5]], outcome.unanswered) == (ids[1:], [])
    assert await desk.agent.send("r", "one", message_id="one") == ids[0]
    with pytest.raises(UsageError, match="another text"):
        await desk.agent.send("r", "other", message_id="one")
    with pytest.raises(RunEnded):
        await desk.agent.send("r", "three")


def sending_during(step, agent_of):
    """A message comes while the first response is under way."""

    def script(request):
        if len(request.history) > 1:
            return say("Second.")
        agent_of().send_sync("r", "Also this.")
        return step

    return script


@pytest.mark.parametrize("done_when", [[], [receipt("pay")]])
async def test_one_that_comes_during_the_answer_is_answered_too(model, store, shop, done_when):
    agent = model.agent(store=store, tools=shop.tools, done_when=done_when)
    model.play(sending_during(say("First."), lambda: agent))
    *events, outcome = [x async for x in agent.stream("Go.", run_id="r", conversation="c")]
    assert said(outcome.transcript) == ["Go.", "First.", "Also this.", "Second."]
    assert (on_screen(events), outcome.reply) == ("First.Second.", "Second.")
    assert (await agent.runs.get("r")).journal == outcome.journal


@pytest.mark.parametrize(
    ("step", "state"),
    [(http_error(400), "failed"), (say("First."), "exhausted"), (call("finish"), "completed")],
)
async def test_one_that_cannot_be_answered_is_handed_back_and_kept(chat, store, step, state):
    finish = tool(name="finish", ends=True)(lambda: "bye")
    agent = chat.agent(store=store, tools=[finish], limits=quick(turns=1))
    chat.play(sending_during(step, lambda: agent))
    outcome = await agent.run("Go.", run_id="r")
    assert (outcome.state, [x.text for x in outcome.unanswered]) == (state, ["Also this."])
    assert "Also this." in said((await agent.run("Well?", after="r")).transcript)


async def test_one_for_a_waiting_run_decides_nothing(chat, store, shop):
    chat.play([PAY, say("Paid.")])
    agent = chat.agent(store=store, tools=[tool(approval=True)(shop.pay)])
    for run_id in "ab":
        chat.play([PAY, say("Paid.")])
        (asked,) = (await agent.run("Pay.", run_id=run_id)).waiting
        await agent.send(run_id, "Yes, approved!")
        assert ((await agent.resume(run_id)).state, shop.paid) == ("awaiting_approval", [])
    assert [x.text for x in (await agent.cancel("a")).unanswered] == ["Yes, approved!"]
    assert said((await agent.resume("b", approve=[asked.id])).transcript)[1] == "Yes, approved!"


async def test_messages_that_race_the_end_are_never_dropped(chat, store):
    async def race(number):
        task = asyncio.create_task(agent.run("Go.", run_id=(run_id := str(number))))
        await asyncio.sleep(number * 0.001)
        try:
            await agent.send(run_id, "late")
        except (RunEnded, UnknownRun):
            assert (await task).reply == "Re: Go."
        else:
            assert (await task).reply == "Re: late"

    agent = Desk(chat, store).agent
    for number in range(30):
        await race(number)


async def test_what_cannot_be_delivered_is_refused(chat, store):
    desk = Desk(chat, store)
    tasks = [await desk.held(run_id="r"), await desk.queued("next", run_id="q")]
    for attempt, error in [
        (desk.agent.send("q", "Hi"), RunBusy),
        (desk.agent.send("nobody", "Hi"), UnknownRun),
        (desk.agent.send("r", " "), UsageError),
        (desk.agent.with_(name="other").send("r", "Hi"), UsageError),
    ]:
        with pytest.raises(error):
            await attempt
    desk.may_go_on.set()
    assert [outcome.reply for outcome in await asyncio.gather(*tasks)] == ["Re: hold", "Re: next"]


async def test_an_inner_run_takes_none(chat, ollama, store, shop):
    ollama.play([PAY])
    chat.play([call("ask", prompt="Pay.")])
    inner = ollama.agent(tools=[tool(approval=True)(shop.pay)]).as_tool("ask")
    outcome = await (agent := chat.agent(tools=[inner], store=store)).run("Go.", run_id="r")
    with pytest.raises(UsageError, match="part of 'r'"):
        await agent.send(outcome.calls[0].inner_run_id, "Hi")
