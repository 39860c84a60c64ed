"""Business keys that hold for the whole store."""

import asyncio
from typing import Annotated

import pytest
from pydantic import AfterValidator

from tests.support.orders import DONE, fates
from tests.support.till import ask
from turnstate import Applied, NotApplied, UsageError, tool
from turnstate.testing import call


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


async def test_one_holder_does_not_give_back_what_another_has_used(till, agent):
    till.trouble = "lost"
    lost, till.trouble = await ask(till.agent()), None
    for name, each in [("d", till.agent()), ("e", agent)]:
        await ask(each, conversation=name)
    outcome = await agent.resume(lost.run_id, settle={lost.waiting[0].id: NotApplied()})
    assert (fates(outcome), till.paid) == (["contested"], ["A", "A"])


async def test_it_knows_a_later_write_by_an_agent_without_it(till, agent):
    await ask(agent, 'refund "B"')
    await ask(till.agent(), conversation="d")
    assert fates(await ask(agent, conversation="e")) == ["contested"]


def without_hyphens(order):
    return order.replace("-", "")


def plain(order: str, cents: int): ...


def tidied(order: Annotated[str, AfterValidator(lambda x: without_hyphens(x))], cents: int): ...


def with_reason(order: str, cents: int, reason: str): ...


@pytest.mark.parametrize(("conversation", "fate"), [("c", "repeated"), ("d", "contested")])
@pytest.mark.parametrize(
    ("before", "function", "now"),
    [
        ("order", tidied, "order"),
        ("order", plain, ("order", "cents")),
        (("order", "cents"), plain, "order"),
        (("order", "cents"), with_reason, "order"),
        ("order", plain, without_hyphens),
    ],
)
async def test_a_key_is_declared_anew(chat, store, before, function, now, conversation, fate):
    async def refund(function, once, conversation, **more):
        chat.play([call("refund", order="A-1", cents=5, **more), DONE])
        tools = [tool(name="refund", once=once, once_in="store")(function)]
        return await chat.agent(tools=tools, store=store).run("Go.", conversation=conversation)

    await refund(plain, before, "c")
    more = {"reason": "Late."} if function is with_reason else {}
    assert fates(await refund(function, now, conversation, **more)) == [fate]


async def test_a_key_that_cannot_be_worked_out_is_a_doubt(till):
    @tool(name="refund", once="number")
    def renamed(number: str): ...

    till.trouble = "errs"
    erred = await ask(before := till.agent())
    await before.resume(erred.run_id, settle={(call_id := erred.calls[0].id): Applied()})
    till.model.play(
        lambda x: DONE if x.history[-1]["role"] == "tool" else call(renamed, number="B")
    )
    stopped = await ask(agent := before.with_(tools=[renamed]))
    assert (fates(stopped), [x.id for x in stopped.doubts]) == (["contested"], [call_id])
    await agent.resume(stopped.run_id, settle={call_id: Applied()})
    assert fates(await ask(agent)) == ["succeeded"]
