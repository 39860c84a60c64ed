"""`erase_after` erases idle conversations, but none with a write in doubt."""

import time
from datetime import timedelta

from tests.serving.conftest import until
from tests.support.stores import change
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
