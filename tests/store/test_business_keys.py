"""`once=` across the branches, racing runs and inner agents of a conversation."""

import asyncio

import pytest

from tests.support.faulty_store import FaultyStore, entering
from turnstate import Applied, NotApplied, StoreError, ToolError, UsageError, receipt, tool
from turnstate.testing import call, http_error, say

PAY = call("pay", order="A")


def paying(request):
    last = request.history[-1]
    return PAY if last["content"] == "Pay." else say("Done.")


class Bank:
    """`troubles` are raised by its first calls. While `is_open` is clear, a call waits."""

    def __init__(self, *troubles):
        self.calls, self.entered, self.is_open = 0, asyncio.Event(), asyncio.Event()
        self.is_open.set()

        @tool(once="order")
        async def pay(order: str):
            self.calls += 1
            self.entered.set()
            await self.is_open.wait()
            if self.calls <= len(troubles):
                raise troubles[self.calls - 1]
            return f"payment {self.calls}"

        self.pay = pay


@pytest.fixture
async def begin(chat, store):
    async def begin(bank):
        chat.play(paying)
        agent = chat.agent(tools=[bank.pay], store=store)
        return agent, await agent.run("Hi.")

    return begin


async def test_branches_share_a_key_and_conversations_do_not(begin):
    agent, root = await begin(bank := Bank())
    first, second = [await agent.run("Pay.", after=root) for _ in range(2)]
    assert (second.calls[0].state, second.receipts, bank.calls) == ("repeated", first.receipts, 1)
    await agent.run("Pay.", history=root.history)
    assert bank.calls == 2


async def test_racing_runs_wait_for_the_one_payment(begin):
    agent, root = await begin(bank := Bank())
    outcomes = await asyncio.gather(*(agent.run("Pay.", after=root) for _ in range(8)))
    assert ({x.receipts[0].result for x in outcomes}, bank.calls) == ({"payment 1"}, 1)


async def test_agents_with_memory_stores_of_their_own(chat):
    chat.play(paying)
    bank, root = Bank(), await chat.agent().run("Hi.")
    agents = [chat.agent(tools=[bank.pay], done_when=[receipt(bank.pay)]) for _ in range(3)]
    assert all(await asyncio.gather(*(agent.run("Pay.", after=root) for agent in agents)))
    assert bank.calls == 1


async def test_a_call_that_declined_gives_its_key_back(begin):
    agent, root = await begin(bank := Bank(ToolError("Not now.")))
    outcomes = await asyncio.gather(*(agent.run("Pay.", after=root) for _ in range(3)))
    assert sorted(x.calls[0].state for x in outcomes) == ["failed", "repeated", "succeeded"]
    assert bank.calls == 2


@pytest.mark.parametrize(("verdict", "calls"), [(Applied("found"), 1), (NotApplied(), 2)])
async def test_a_key_in_doubt_is_not_used_until_it_is_settled(begin, chat, verdict, calls):
    agent, root = await begin(bank := Bank(OSError()))
    doubt = await agent.run("Pay.", after=root)
    other = await agent.run("Pay.", after=root)
    assert (other.calls[0].state, other.receipts, bank.calls) == ("contested", [], 1)
    assert "not known" in chat.requests[-1].results[0]
    await agent.resume(doubt.run_id, settle={doubt.waiting[0].id: verdict})
    assert (await agent.run("Pay.", after=root)).calls[0].state == "repeated"
    assert bank.calls == calls


async def test_a_run_that_waits_for_a_key_can_be_cancelled(begin):
    agent, root = await begin(bank := Bank())
    bank.is_open.clear()
    first = asyncio.create_task(agent.run("Pay.", after=root))
    await bank.entered.wait()
    second = asyncio.create_task(agent.run("Pay.", after=root, run_id="second"))
    await asyncio.sleep(0)
    while not any(x.run_id == "second" for x in await agent.runs.find("pending_tool")):
        await asyncio.sleep(0.01)
    assert (await agent.cancel("second")).calls[0].state == "skipped"
    bank.is_open.set()
    assert ((await first).ok, (await second).state, bank.calls) == (True, "cancelled", 1)


async def test_inner_runs_and_their_outer_run_share_keys(chat, ollama, store):
    ask, bank = call("clerk", prompt="Pay."), Bank()
    ollama.play(lambda request: http_error(400) if request.results else PAY)
    chat.play([ask, ask, PAY, say("Done.")])
    tools = [ollama.agent(tools=[bank.pay]).as_tool("clerk"), bank.pay]
    outcome = await chat.agent(tools=tools, store=store).run("Go.")
    assert ([x.state for x in outcome.calls], bank.calls) == (["errored", "errored", "repeated"], 1)


async def test_a_key_outlives_its_run_and_goes_with_the_conversation(chat, tmp_path):
    chat.play(paying)
    bank = Bank()
    agent = chat.agent(tools=[bank.pay], store=tmp_path / "runs.db")
    await agent.run("Hi.", run_id="root")
    for _ in range(2):
        await agent.run("Pay.", after="root", run_id="branch")
        await agent.runs.delete("branch")
    assert bank.calls == 1
    await agent.runs.delete("root")
    assert not any(b"payment 1" in file.read_bytes() for file in tmp_path.glob("runs.db*"))


@pytest.mark.parametrize("then", ["resume", "cancel"])
async def test_a_crash_just_before_the_start(chat, durable, then):
    chat.play(paying)
    bank = Bank()
    agent = chat.agent(tools=[bank.pay], store=durable)
    await agent.run("Hi.", run_id="root")
    with pytest.raises(StoreError):
        broken = agent.with_store(FaultyStore(durable, entering("running")))
        await broken.run("Pay.", after="root", run_id="r")
    await getattr(agent, then)("r")
    assert ((await agent.run("Pay.", after="root")).receipts[0].result, bank.calls) == (
        "payment 1",
        1,
    )


async def test_a_sync_call_does_not_wait_for_a_run_on_the_loop_that_it_blocks(chat, store):
    (bank := Bank()).is_open.clear()
    chat.play(paying)
    agent = chat.agent(tools=[bank.pay], store=store)
    first = await agent.run("Hello.")
    paid = asyncio.create_task(agent.run("Pay.", after=first, run_id="r"))
    await bank.entered.wait()
    with pytest.raises(UsageError, match="await cancel"):
        agent.cancel_sync("r")
    assert agent.run_sync("Pay.", after=first).calls[0].state == "contested"
    bank.is_open.set()
    assert ((await paid).ok, bank.calls) == (True, 1)
