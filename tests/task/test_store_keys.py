"""Business keys that hold for the whole store."""

import asyncio

import pytest

from tests.support.orders import fates
from tests.support.till import ask
from turnstate import NotApplied, UsageError, tool


@pytest.fixture
def agent(till):
    return till.agent("key", once_in="store")


@pytest.mark.parametrize("order", ["A", "a "])
async def test_another_conversation_neither_runs_it_nor_sees_the_receipt(till, agent, order):
    await ask(agent)
    other = await ask(agent, f'refund "{order}"', conversation="d")
    assert (fates(other), other.receipts, till.paid) == (["contested"], [], ["A"])
    assert "cents" not in till.model.requests[-1].results[-1]
    assert fates(await ask(agent)) == ["repeated"]


async def test_by_default_a_key_holds_in_one_conversation(till):
    for name in "cd":
        await ask(till.agent("key"), conversation=name)
    assert till.paid == ["A", "A"]


async def test_it_outlasts_an_erasure(till, agent):
    await ask(agent)
    await agent.conversations.delete("c")
    assert fates(await ask(agent)) == ["contested"]


@pytest.mark.parametrize("way", [None, "key"])
async def test_it_knows_the_writes_from_before(till, agent, way):
    await ask(till.agent(way))
    assert fates(await ask(agent, conversation="d")) == ["contested"]


async def test_many_conversations_at_once(till, agent):
    await asyncio.gather(*(ask(agent, conversation=f"c{x}") for x in range(8)))
    assert till.paid == ["A"]


async def test_it_is_held_in_doubt_and_given_back_if_nothing_happened(till, agent):
    till.trouble = "lost"
    lost = await ask(agent)
    till.trouble = "declines"
    assert fates(await ask(agent, conversation="d")) == ["contested"]
    await agent.resume(lost.run_id, settle={lost.waiting[0].id: NotApplied()})
    till.trouble = None
    assert fates(await ask(agent, conversation="d")) == ["succeeded"]


@pytest.mark.parametrize("options", [{"once_in": "store"}, {"once": "order", "once_in": "world"}])
def test_mistakes(chat, options):
    def refund(order: str): ...

    with pytest.raises(UsageError, match="once_in"):
        chat.agent(tools=[tool(**options)(refund)])
