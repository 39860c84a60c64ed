"""The transcript is the same on every protocol, and the view is what was sent."""

import pytest

from tests.support.shop import PAY, play
from turnstate import receipt, tool
from turnstate.conversation.transcript import CallResults, ModelTurn, Transcript, UserMessage
from turnstate.conversation.view import View
from turnstate.run.state import apply, fold
from turnstate.testing import call, cut, say

SCRIPT = [cut(say("Lost.")), say("Paid."), say("Paying.") + PAY, say("Now it is paid.")]


def told(entry):
    match entry:
        case UserMessage():
            return "turnstate" if entry.is_ours else "user", entry.parts[0][:28]
        case ModelTurn():
            return "model", entry.text, *(call.arguments for call in entry.calls)
        case CallResults():
            return "tools", *(result.text for result in entry.results)


async def test_who_said_what(model, shop):
    outcome = await play(
        model, SCRIPT, tools=shop.tools, done_when=[receipt(shop.pay)], **no_retrieval(model)
    )
    assert list(map(told, Transcript(fold(outcome.journal)).entries())) == [
        ("user", "Go."),
        ("model", "Paid."),
        ("turnstate", "Your answer was not accepted"),
        ("model", "Paying.", {"cents": 1000}),
        ("tools", "paid 1000"),
        ("model", "Now it is paid."),
    ]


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
    sent = chat.requests[-1].history
    assert outcome.history[:-1] == (await agent.runs.get("r")).history[:-1] == sent
    assert outcome.receipts[0].result == {"rows": [3, 1, 2]}
