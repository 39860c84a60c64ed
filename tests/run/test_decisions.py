"""Decisions that could be read in two ways, and calls that are refused: nothing changes."""

import pytest

from examples.verified_refund import TASK, TOOLS
from tests.support.shop import PAY
from tests.support.troubled_tools import CHARGE, flaky
from turnstate import Applied, Context, NotApplied, UnknownRun, UsageError, tool
from turnstate.testing import call, say

DONE = say("Done.")


class Form:
    """Like a web framework's fields: it has keys, and is no Mapping."""

    def __init__(self, fields):
        self.keys, self._fields = fields.keys, fields

    def __iter__(self):
        return iter(self._fields)


async def unchanged_by(agent, refused, match=None):
    before = (await agent.runs.get("r")).journal
    with pytest.raises(UsageError, match=match):
        await refused
    assert (await agent.runs.get("r")).journal == before


@pytest.mark.parametrize(
    "decide",
    [
        lambda id: {"approve": {id: False}},
        lambda id: {"approve": {id: True}},
        lambda id: {"approve": {id: {"cents": 1}}},
        lambda id: {"approve": Form({id: "no"})},
        lambda id: {"approve": [(id, False)]},
        lambda id: {"approve": True},
        lambda id: {"approve": None},
        lambda id: {"approve": [f"{id}.no"]},
        lambda id: {"approve": [id], "deny": [f"{id}.2"]},
        lambda id: {"approve": [f"{id}.2"], "deny": [id]},
        lambda id: {"deny": {id: False}},
        lambda id: {"deny": {id: None}},
        lambda id: {"deny": Form({id: False})},
        lambda id: {"approve": [id], "settle": [id]},
        lambda id: {"approve": [id], "take_over": "no"},
    ],
)
async def test_an_unclear_approval_is_refused(chat, shop, decide):
    chat.play([PAY, DONE])
    agent = chat.agent(tools=[tool(approval=True)(shop.pay)])
    (waiting,) = (await agent.run("Go.", run_id="r")).waiting
    await unchanged_by(agent, agent.resume("r", **decide(waiting.id)))
    assert shop.paid == []


@pytest.mark.parametrize(
    "settle",
    [
        lambda id: {id: False},
        lambda id: {id: NotApplied},
        lambda id: [(id, NotApplied())],
        lambda id: {id: Applied(map(str, [1]))},
        lambda id: {f"{id}.1": Applied(), id: NotApplied()},
    ],
)
async def test_an_unclear_settlement_is_refused(chat, settle):
    chat.play([CHARGE, DONE])
    charge, keys = flaky(OSError())
    agent = chat.agent(tools=[charge])
    (waiting,) = (await agent.run("Go.", run_id="r")).waiting
    await unchanged_by(agent, agent.resume("r", settle=settle(waiting.id)))
    assert len(keys) == 1


@pytest.mark.parametrize("has_ended", [True, False])
async def test_a_contradiction_is_refused_after_a_cancel(chat, shop, store, has_ended):
    chat.play([PAY])
    agent = chat.agent(tools=[tool(approval=True)(shop.pay)], store=store)
    first = (await agent.run("Go.", run_id="r")).waiting[0].id
    await agent.resume("r", approve=[first])
    await (agent.cancel("r") if has_ended else store.ask_to_stop("r"))
    for call_id in (first, "unheard-of"):
        await unchanged_by(agent, agent.resume("r", deny=[call_id]))
    assert (await agent.resume("r", approve=[first])).state == "cancelled"


async def test_a_refused_after_leaves_the_call_waiting(chat, store):
    chat.play([call("find_order")])
    tools = [tool(effect="read", approval=True)(TOOLS[0]), *TOOLS[1:]]
    agent = chat.agent(tools=tools, task=TASK, store=store)
    await agent.run("Go.", run_id="r")
    await unchanged_by(agent, chat.agent(tools=tools, store=store).run(after="r"), "task file")
    assert len(await agent.runs.find()) == 1


async def test_an_outcome_of_another_store_closes_nothing_here(chat, shop, tmp_path):
    chat.play([PAY])
    ours = chat.agent(tools=[tool(approval=True)(shop.pay)], store=tmp_path / "ours")
    await ours.run("Go.", run_id="r")
    theirs = await ours.with_store(tmp_path / "theirs").run("Go.", run_id="r")
    with pytest.raises(UnknownRun):
        await ours.run("Never mind.", after=theirs)
    assert (await ours.runs.get("r")).state == "awaiting_approval"


@tool(approval=True)
def refund(ctx: Context[list]) -> str:
    ctx.deps.append("paid")
    return "paid"


@pytest.mark.parametrize("reader", ["tool", "inner tool", "instructions", "check"])
async def test_a_resume_without_the_deps_is_refused(chat, ollama, shop, store, reader):
    plain, deps = tool(approval=True, name="refund")(lambda: "paid"), []
    ollama.play([call(refund), DONE])
    chat.play([call("clerk", prompt="Go.") if reader == "inner tool" else call(refund), DONE])
    settings = {
        "tool": {"tools": [refund]},
        "inner tool": {"tools": [ollama.agent(tools=[refund]).as_tool("clerk")]},
        "instructions": {"tools": [plain], "instructions": str},
        "check": {"tools": [plain], "done_when": [lambda answer: answer.deps is deps]},
    }
    agent = chat.agent(**settings[reader], store=store)
    approve = [(await agent.run("Go.", run_id="r", deps=deps)).waiting[0].id]
    await unchanged_by(agent, agent.resume("r", approve=approve), "deps=")
    await unchanged_by(agent, agent.run(after="r"), "deps=")
    assert (await agent.resume("r", approve=approve, deps=deps)).ok


@pytest.mark.parametrize(("kind", "deps"), [(None, "unused"), (list, None)])
async def test_deps_that_nothing_reads_or_that_were_never_given_are_not_missed(chat, kind, deps):
    @tool(approval=True)
    def pay(ctx: Context[kind]):
        return ctx.idempotency_key

    chat.play([call(pay), DONE])
    agent = chat.agent(tools=[pay])
    waiting = await agent.run("Go.", deps=deps)
    assert (await agent.resume(waiting.run_id, approve=[waiting.waiting[0].id])).ok


async def test_what_an_inner_run_refuses_is_not_recorded_outside(chat, ollama, shop, store):
    chat.play([call("clerk", prompt="Go."), DONE])
    ollama.play([PAY, DONE])

    def team(*tools):
        return chat.agent(tools=[ollama.agent(tools=tools).as_tool("clerk")], store=store)

    agent = team(tool(approval=True)(shop.pay))
    (waiting,) = (await agent.run("Go.", run_id="r")).waiting
    await unchanged_by(agent, team().resume("r", approve=[waiting.id]), "does not have")
    assert ((await agent.resume("r", deny=[waiting.id])).ok, shop.paid) == (True, [])
