"""Nothing starts after a cancel, and a run's preparation is bounded like the rest of it."""

import asyncio
import sys

import pytest

from tests.support.faulty_store import entering
from tests.support.shop import PAY, quick
from turnstate import MCPServer, tool
from turnstate.store.memory.store import MemoryStore
from turnstate.testing import call, say


class Instructions:
    def __init__(self, *, hangs):
        self.hangs, self.entered = hangs, asyncio.Event()

    async def __call__(self, deps):
        if self.hangs:
            self.entered.set()
            await asyncio.Event().wait()
        return "Be brief."


@pytest.mark.parametrize("how", ["task", "cancel", "deadline"])
@pytest.mark.parametrize("is_resume", [False, True])
async def test_instructions_that_hang(chat, shop, store, how, is_resume):
    chat.play([PAY, say("Paid.")])
    instructions = Instructions(hangs=not is_resume)
    settings = {
        "tools": [tool(approval=True)(shop.pay)],
        "instructions": instructions,
        "store": store,
    }
    agent = chat.agent(**settings, limits=quick(seconds=0.2 if how == "deadline" else 600))
    if is_resume:
        approve = [(await chat.agent(**settings).run("Go.", run_id="r")).waiting[0].id]
        instructions.hangs = True
    work = agent.resume("r", approve=approve) if is_resume else agent.run("Go.", run_id="r")
    running = asyncio.create_task(work)
    if how != "deadline":
        await instructions.entered.wait()
        running.cancel() if how == "task" else await agent.cancel("r")
    await asyncio.wait([running])
    assert running.cancelled() == (how == "task")
    outcome = await agent.runs.get("r")
    assert outcome.state == ("exhausted" if how == "deadline" else "cancelled")
    assert (shop.paid, len(chat.requests)) == ([], is_resume)


async def test_an_mcp_server_that_never_answers(chat):
    async with MCPServer(sys.executable, ["-c", "import sys; sys.stdin.read()"]) as server:
        outcome = await chat.agent(tools=[server], limits=quick(seconds=0.3)).run("Go.")
    assert (outcome.state, chat.requests) == ("exhausted", [])


class StoppedAt(MemoryStore):
    """The cancellation arrives while a call's start is being recorded."""

    def __init__(self, state, times=1):
        super().__init__()
        self._is_it, self._left = entering(state), times

    async def append(self, lease, sequence, records, posting=None):
        await super().append(lease, sequence, records, posting)
        self._left -= self._is_it(records)
        if not self._left:
            await self.ask_to_stop("r")


@pytest.mark.parametrize("once", [None, "cents"])
async def test_a_cancel_while_the_start_is_recorded(chat, shop, once):
    chat.play([PAY])
    agent = chat.agent(tools=[tool(once=once)(shop.pay)], store=StoppedAt("running"))
    outcome = await agent.run("Go.", run_id="r")
    (made,) = outcome.calls
    assert (outcome.state, made.state, made.tries, shop.paid) == ("cancelled", "skipped", 0, [])


async def test_a_withheld_second_try_leaves_the_first_in_doubt(chat):
    tries = []

    @tool(effect="idempotent")
    def pay():
        tries.append(1)
        raise OSError

    chat.play([call(pay)])
    outcome = await chat.agent(tools=[pay], store=StoppedAt("running", 2)).run("Go.", run_id="r")
    assert (outcome.state, tries) == ("unknown_effect", [1])


@pytest.mark.parametrize("times", [1, 2])
async def test_a_cancel_while_an_inner_run_starts(chat, ollama, shop, times):
    chat.play([call("clerk", prompt="Pay.")])
    ollama.play([PAY])
    clerk = ollama.agent(tools=shop.tools).as_tool("clerk")
    agent = chat.agent(tools=[clerk], store=StoppedAt("running", times))
    assert ((await agent.run("Go.", run_id="r")).state, shop.paid) == ("cancelled", [])
    assert {run.state for run in await agent.runs.find()} == {"cancelled"}
