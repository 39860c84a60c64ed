"""`erase_after` erases idle conversations, but none with a write in doubt."""

import time
from datetime import timedelta

from tests.serving.conftest import interrupt, until
from tests.support.stores import change, query
from turnstate import tool
from turnstate.serving import retention
from turnstate.testing import call, say


@tool(effect="write")
def lose() -> str:
    raise ConnectionError


def by_prompt(request):
    prompt = request.history[-1]["content"]
    if prompt == "clerk":
        return call("clerk", prompt="refund")
    return call(prompt) if prompt in ("lose", "refund") else say("Done.")


async def test_what_goes_and_what_stays(site, monkeypatch):
    monkeypatch.setattr(retention, "_BATCH", 2)
    site.model.play(by_prompt)
    agent = site.worker(tools=[*site.tools, lose, site.worker(name="clerk").as_tool()])
    for name in ("idle", "refund", "clerk", "lose", "active"):
        await agent.run(name, conversation=name)
    await site.worker(name="faq").run("Hi.", conversation="of another agent")
    old = time.time() - 2 * 86400
    change(site.source, f"UPDATE turnstate_runs SET started_at = {old}, updated_at = {old}")
    await agent.run("Hi again.", conversation="active")
    async with agent.serving(erase_after=timedelta(days=1)):
        await until(lambda: len(agent.conversations.find_sync()) == 3)
    left = {chat.id for chat in await agent.conversations.find()}
    assert left == {"lose", "active", "of another agent"}


async def test_a_message_that_has_yet_to_be_heard_keeps_its_conversation(site):
    site.model.play(by_prompt)
    agent = site.worker()
    await agent.run("refund", conversation="sent to", run_id="r")
    await agent.run("refund", conversation="forgotten")
    await interrupt(site, "left", conversation="unanswered")
    idle_since = time.time()
    await agent.send("r", "Any news?")
    await retention.erase_idle(agent._runtime, agent._runtime.store, idle_since)
    assert {chat.id for chat in await agent.conversations.find()} == {"sent to", "unanswered"}


async def test_what_deleted_runs_left_on_a_server_goes_too(responses, durable):
    responses.play(lambda _: say("Hello."))
    agent = responses.agent(name="desk", store=durable, params={"store": True})
    for each in (agent, agent.with_(name="faq")):
        await each.runs.delete((await each.run("Hi.")).run_id)
    await retention.erase_idle(agent._runtime, agent._runtime.store, 0)
    assert query(durable, "SELECT agent FROM turnstate_on_server") == [("faq",)]
    assert len(responses._memory.histories) == 1
