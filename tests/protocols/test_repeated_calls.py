"""A call that arrives more than once in a response runs once."""

import json
from datetime import datetime
from decimal import Decimal

import pytest
from pydantic import BaseModel, SecretStr

from examples.verified_refund import TASK, TOOLS
from tests.support.shop import LOOK, PAY, play
from turnstate import tool
from turnstate.testing import call, end_with, item, raw, say

DONE = say("Done.")
WHOLE = '{"days":30,"box":"old"}'


@pytest.fixture
def purge():
    @tool
    def purge(days: float = 0, box: str = ""):
        purge.ran.append((days, box))

    purge.ran = []
    return purge


def chat_stream(pieces):
    entries = [
        {"index": index, "id": id, "function": {"name": name, "arguments": text}}
        for text, name, id, index in ((*piece, 0)[:4] for piece in pieces)
    ]
    choices = [{"delta": {"tool_calls": [entry]}} for entry in entries]
    choices.append({"delta": {}, "finish_reason": "tool_calls"})
    return raw("".join(f"data: {json.dumps({'choices': [x]})}\n\n" for x in choices))


@pytest.mark.parametrize("later", [("purge", "c1"), ("purge", None), (None, "c1"), (None, None)])
@pytest.mark.parametrize(
    "texts",
    [
        ["{}", WHOLE],
        [WHOLE, "{}"],
        [WHOLE, WHOLE],
        ["{} ", '{"days"', ':30,"box":"old"}'],
        ['{"days"', '{"days":3', '{"days":30,"box":"o', WHOLE],
        ['{"days":3}', '{"days":30}', '{"days":30,"box":"o"}', WHOLE],
        ['{"days": ', '30, "box": ', '"old"}', '{ "box":"old", "days":30 }'],
    ],
)
async def test_one_streamed_call_stays_one(chat, purge, texts, later):
    pieces = [(texts[0], "purge", "c1"), *((text, *later) for text in texts[1:])]
    outcome = await play(chat, [chat_stream(pieces), DONE], tools=[purge])
    assert (outcome.ok, len(outcome.calls), purge.ran) == (True, 1, [(30, "old")])


async def test_a_summary_under_another_index(chat, purge):
    pieces = [("{}", "purge", "c1", 0), (WHOLE, "purge", "c1", 1)]
    await play(chat, [chat_stream(pieces), DONE], tools=[purge])
    assert purge.ran == [(30, "old")]


async def test_versions_that_disagree_run_nothing(chat, purge):
    pieces = [('{"days":30}', "purge", "c1"), ('{"days":7}', None, None)]
    outcome = await play(chat, [chat_stream(pieces), DONE], tools=[purge])
    assert ([call.state for call in outcome.calls], purge.ran) == (["invalid"], [])


async def test_an_object_inside_an_object_is_no_snapshot(chat):
    @tool
    def keep(a: dict):
        return a

    pieces = [('{"a":', "keep", "c1"), ('{"a":', None, None), ("1}}", None, None)]
    outcome = await play(chat, [chat_stream(pieces), DONE], tools=[keep])
    assert outcome.receipts[0].result == {"a": 1}


@pytest.mark.parametrize("first", [{}, {"days": 30}, {"days": 30, "box": "old"}])
async def test_a_placeholder_on_the_other_protocols(messages, responses, ollama, purge, first):
    versions = [first, json.loads(WHOLE)]
    blocks = [item({"type": "tool_use", "id": "c", "name": "purge", "input": x}) for x in versions]
    fields = {"type": "function_call", "call_id": "c", "name": "purge"}
    items = [item(fields | {"arguments": json.dumps(x)}) for x in versions]
    entries = [{"id": "c", "function": {"name": "purge", "arguments": x}} for x in versions]
    lines = [{"message": {"tool_calls": [x]}, "done": False} for x in entries]
    lines.append({"done": True, "done_reason": "stop"})
    for model, step in [
        (messages, end_with("tool_use", blocks[0] + blocks[1])),
        (responses, items[0] + items[1]),
        (ollama, raw("".join(f"{json.dumps(line)}\n" for line in lines))),
    ]:
        outcome = await play(model, [step, DONE], tools=[purge])
        assert (outcome.ok, len(outcome.calls)) == (True, 1)
    assert purge.ran == [(30, "old")] * 3


async def test_identical_writes_run_once_and_the_model_is_told(model, purge):
    same = call(purge) + call(purge, '{"days": 0.0}') + call(purge, days=1) + call(purge, box="")
    outcome = await play(model, [same, call(purge), DONE], tools=[purge])
    fates = [call.state for call in outcome.calls]
    assert fates == ["succeeded", "duplicate", "succeeded", "duplicate", "succeeded"]
    assert purge.ran == [(0, ""), (1, ""), (0, "")]
    assert "is identical" in model.requests[1].results[1]


async def test_identical_reads_all_run(chat, shop):
    await play(chat, [LOOK + LOOK, DONE], tools=shop.tools)
    assert len(shop.looked) == 2


@pytest.mark.parametrize(("decision", "paid"), [("approve", [1000]), ("deny", [])])
async def test_a_person_is_asked_once(chat, shop, decision, paid):
    chat.play([PAY + PAY, DONE])
    agent = chat.agent(tools=[tool(approval=True)(shop.pay)])
    (waiting,) = (await agent.run("Go.", run_id="r")).waiting
    assert ((await agent.resume("r", **{decision: [waiting.id]})).ok, shop.paid) == (True, paid)


async def test_the_twin_of_a_forbidden_call_still_needs_its_approval(chat):
    refund = call("issue_refund", cents=4900)
    script = [refund + call("verify_customer", postcode="0150") + refund, DONE]
    outcome = await play(chat, script, tools=[*TOOLS[:2], tool(approval=True)(TOOLS[2])], task=TASK)
    assert [x.state for x in outcome.calls] == ["forbidden", "succeeded", "awaiting_approval"]


class Refund(BaseModel):
    currency: str = "EUR"


@pytest.mark.parametrize("once", [None, "value"])
@pytest.mark.parametrize(
    ("kind", "first", "second", "runs"),
    [
        (Refund, {}, {"currency": "EUR"}, 1),
        (Decimal, "49.5", 49.5, 1),
        (set[str], ["a", "b"], ["b", "a"], 1),
        (datetime, "2027-01-01T10:00:00Z", "2027-01-01T11:00:00+01:00", 1),
        (bool | int, 1, True, 2),
        (SecretStr, "one", "two", 2),
    ],
)
async def test_writes_are_the_same_if_the_tool_gets_the_same(chat, once, kind, first, second, runs):
    ran = []

    @tool(once=once)
    def put(value: kind):
        ran.append(value)

    await play(chat, [call("put", value=first) + call("put", value=second), DONE], tools=[put])
    assert len(ran) == runs
