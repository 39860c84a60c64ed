"""A write by one of the server's own tools counts only with evidence."""

import asyncio
import threading
from dataclasses import replace

import pytest

from tests.support.by_hand import Hand, wire
from turnstate import Applied, Context, Deferred, NotApplied, ToolError, UsageError, tool
from turnstate.journal.records import Checked
from turnstate.run import events as e
from turnstate.testing import ScriptedModel, call, cut, item, say

WIRE = {"id": "mcp_1", "name": "wire"}
ITEM = WIRE | {"type": "mcp_call", "server_label": "bank", "arguments": '{"cents": 5}'}
USE = item(WIRE | {"type": "mcp_tool_use", "server_name": "bank", "input": {"cents": 5}})
UNKNOWN = {"responses": item(ITEM | {"status": "calling"}), "messages": USE}
SENT = {
    "responses": item(ITEM | {"status": "completed", "output": "Sent as W-7."}),
    "messages": USE
    + item({"type": "mcp_tool_result", "tool_use_id": "mcp_1", "content": "Sent as W-7."}),
}
PAID = say("It is paid.")


@pytest.fixture(params=UNKNOWN)
def server(request):
    with ScriptedModel(request.param) as model:
        model.unknown, model.sent = UNKNOWN[request.param], SENT[request.param]
        yield model
    assert not model.rejections


async def in_doubt(server, store, *then):
    server.play([server.unknown + PAID, *then])
    agent = server.agent(store=store)
    outcome = await agent.run("Pay.", run_id="r", conversation="c")
    (waiting,) = outcome.waiting
    assert (outcome.state, waiting.name, waiting.arguments) == (
        "unknown_effect",
        "wire",
        {"cents": 5},
    )
    return agent, waiting.id


async def test_it_completes_on_a_persons_word(server, store):
    agent, call_id = await in_doubt(server, store)
    assert (await agent.resume("r")).state == "unknown_effect"
    with pytest.raises(UsageError, match="Settle"):
        await agent.run(after="r")
    outcome = await agent.resume("r", settle={call_id: Applied("W-7")})
    assert (outcome.output, [x.result for x in outcome.receipts]) == ("It is paid.", ["W-7"])
    assert (outcome.doubts, len(server.requests)) == ([], 1)


async def test_the_model_is_asked_again_if_it_did_not_happen(server, store):
    agent, call_id = await in_doubt(server, store, say("It is not paid."))
    outcome = await agent.resume("r", settle={call_id: NotApplied()})
    assert (outcome.output, outcome.receipts) == ("It is not paid.", [])
    assert "had no effect" in str(server.requests[1].history)


async def test_a_cancelled_run_ends_once_it_is_settled(server, store):
    agent, call_id = await in_doubt(server, store)
    assert (await agent.cancel("r")).state == "unknown_effect"
    assert (await agent.resume("r", settle={call_id: NotApplied()})).state == "cancelled"


async def test_it_takes_a_result_for_an_early_read_whose_response_was_lost(server, store):
    has_posted = threading.Event()

    @tool(effect="read")
    async def look(ctx: Context[None]):
        await agent.resume(ctx.run_id, results={ctx.call_id: ToolError("No.")})
        has_posted.set()
        raise Deferred

    def script(_):
        if len(server.requests) == 1:
            return cut(call(look) + say("And"))
        has_posted.wait(10)
        return server.unknown + PAID

    server.play(script)
    agent = server.agent(tools=[look], store=store, early_reads=True)
    outcome = await asyncio.wait_for(agent.run("Pay."), 30)
    assert (outcome.state, [x.state for x in outcome.calls]) == ("unknown_effect", ["failed"])


async def test_a_call_that_ends_the_run_does_not_get_past_it(server):
    server.play([server.unknown + call("close")])
    agent = server.agent(tools=[tool(name="close", ends=True)(lambda: "Closed.")])
    outcome = await agent.run("Pay.")
    assert outcome.state == "unknown_effect"
    assert (await agent.resume(outcome.run_id, settle={outcome.waiting[0].id: Applied()})).ok


async def test_one_that_succeeded_in_a_cut_response_is_told_once(server, store):
    server.play([cut(server.sent + PAID), PAID, PAID])
    agent = server.agent(store=store)
    assert (await agent.run("Pay.", conversation="c")).state == "unknown_disconnect"
    for _ in range(2):
        await agent.run("Is it paid?", conversation="c")
        assert str(server.requests[-1].history).count("Sent as W-7.") == 1
    shown = [x.text for x in (await agent.conversations.get("c")).messages if not x.is_internal]
    assert "W-7" not in str(shown)


@pytest.mark.parametrize("is_cut", [False, True])
async def test_an_outer_agent_waits_and_does_not_ask_again(server, chat, store, is_cut):
    step = server.unknown + PAID
    server.play([cut(step) if is_cut else step])
    chat.play(lambda request: PAID if request.results else call("bank", prompt="Pay."))
    agent = chat.agent(tools=[server.agent(name="bank").as_tool()], store=store)
    outcome = await agent.run("Pay.", run_id="r")
    assert (outcome.state, len(chat.requests)) == ("unknown_effect", 1)
    outcome = await agent.resume("r", settle={x.id: Applied() for x in outcome.waiting})
    assert (outcome.ok, len(server.requests)) == (True, 1)


@pytest.mark.parametrize(
    ("first", "then", "state"),
    [
        ([e.Cancel({})], e.Resume((), {}, False), "cancelled"),
        ([], e.Cancel({}, "deadline"), "exhausted"),
    ],
)
def test_a_stop_holds_after_the_settlement(first, then, state):
    items = [ITEM | {"status": "calling"}]
    reply = wire("completed", text="Paid.", answer="Paid.", items=items, server_items=["mcp_call"])
    hand = Hand("responses").tell(reply, Checked([]), *first)
    (started,) = hand.run.ledger.entries()
    settled = replace(started, status="succeeded", is_settled=True)
    hand.run.ledger = hand.run.ledger.with_change(settled)
    assert hand.tell(then).run.state == state
