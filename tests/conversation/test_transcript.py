"""The transcript is the same on every protocol, and the view is what was sent."""

import json

import pytest

from tests.support.shop import PAY, play
from turnstate import Media, Message, MessageCall, receipt, tool
from turnstate.conversation.view import View
from turnstate.protocols.history.messages import read_history
from turnstate.run.folding import apply, fold
from turnstate.testing import call, cut, say

SCRIPT = [cut(say("Lost.")), say("Paid."), say("Paying.") + PAY, say("Now it is paid.")]


async def test_who_said_what(model, shop):
    outcome = await play(
        model, SCRIPT, tools=shop.tools, done_when=[receipt(shop.pay)], **no_retrieval(model)
    )
    paid = MessageCall(outcome.calls[0].id, "pay", {"cents": 1000}, "succeeded", "paid 1000")
    assert [(x.role, x.text[:28], x.calls, x.is_internal) for x in outcome.transcript] == [
        ("user", "Go.", [], False),
        ("assistant", "Paid.", [], True),
        ("system", "Your answer was not accepted", [], True),
        ("assistant", "Paying.", [paid], False),
        ("tool", "paid 1000", [paid], False),
        ("assistant", "Now it is paid.", [], False),
    ]
    assert {x.run_id for x in outcome.transcript} == {outcome.run_id}
    assert (times := [x.at for x in outcome.transcript]) == sorted(times)
    assert json.loads(json.dumps(outcome.transcript[4].to_dict()))["calls"][0]["name"] == "pay"


async def test_a_history_reads_like_the_runs_that_made_it(model, shop):
    def gist(messages):
        return [
            (x.role, x.text, x.media, [(c.name, c.arguments) for c in x.calls], x.is_internal)
            for x in messages
        ]

    model.play(SCRIPT[1:])
    agent = model.agent(tools=shop.tools, done_when=[receipt(shop.pay)])
    first = await agent.run(["Pay this.", Media.from_bytes(b"GIF89a", "image/gif")])
    second = await model.agent().run("Thanks.", history=first.history)
    assert gist(second.transcript[:-2]) == gist(first.transcript)
    assert first.transcript[0].media


@pytest.mark.parametrize(
    "item",
    [
        {"role": "user", "content": [5, {"type": "image", "source": 3}, {"text": None}]},
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "https://x"}}]},
        {"role": "user", "images": [5, "", "é"]},
        {"role": "assistant", "content": None, "tool_calls": [{}, 3, {"function": 4}]},
        {"role": "tool", "content": {"rows": 1}},
        {"role": 5, "content": {}},
        {"type": "shell_call_output", "call_id": None, "output": [{"stdout": "x"}]},
        {"type": "reasoning"},
    ],
)
def test_an_odd_history_is_read_as_far_as_it_goes(item):
    messages = read_history([item, {"role": "user", "content": "Hi"}])
    assert messages[-1] == Message("user", "Hi")
    assert all(isinstance(x.text, str) and not x.media for x in messages)


def no_retrieval(model):
    return {"params": {"store": False}} if model.protocol == "responses" else {}


async def test_the_journal_alone_gives_the_history_of_each_request(model, shop):
    outcome = await play(model, SCRIPT[1:], tools=shop.tools, done_when=[receipt(shop.pay)])
    start, *records = outcome.journal
    view, seen = View(run := fold([start])), []
    for record in records:
        apply(run, record)
        if type(record).__name__ == "Requested":
            seen.append(list(view.items()))
    assert seen == [request.history for request in model.requests]


@pytest.mark.parametrize("once", [None, "table"])
async def test_changing_what_an_outcome_hands_out_changes_no_history(chat, once):
    @tool(once=once)
    def export(table: str):
        return {"rows": [3, 1, 2]}

    def sorts(answer):
        answer.receipts[0].result["rows"].sort()
        return True

    chat.play([call(export, table="a"), call(export, table="a"), say("Done.")])
    agent = chat.agent(tools=[export], done_when=[sorts])
    outcome = await agent.run("Go.", run_id="r")
    for made in [*outcome.calls, *outcome.receipts]:
        made.result.clear()
        made.arguments.clear()
    outcome.history[1].clear()
    outcome.transcript[2].calls[0].result.clear()
    sent = chat.requests[-1].history
    assert outcome.history[:-1] == (await agent.runs.get("r")).history[:-1] == sent
    assert outcome.receipts[0].result == {"rows": [3, 1, 2]}
