"""Long, odd and repeated results."""

import pytest
from pydantic import BaseModel

from turnstate import Limits, tool
from turnstate.testing import call, say

DONE = say("Done.")


class RecordId:
    def __str__(self):
        return "64ab"


class Handle:
    def __repr__(self):
        return "Handle(password='hunter2')"


class Row(BaseModel):
    id: object


@pytest.mark.parametrize(
    ("odd", "shown"),
    [
        (RecordId(), "64ab"),
        (Handle(), "<Handle>"),
        (OSError("hunter2"), "<OSError>"),
        (b"\xff", "<bytes>"),
        ({RecordId(): [RecordId()]}, {"64ab": ["64ab"]}),
        (Row(id=RecordId()), {"id": "64ab"}),
    ],
)
async def test_an_odd_value_does_not_hide_the_rest(chat, odd, shown):
    def customer():
        return {"odd": odd, "name": "Ann"}

    chat.play([call(customer), DONE])
    (made,) = (await chat.agent(tools=[customer]).run("Go.")).calls
    assert made.result == {"odd": shown, "name": "Ann"}


async def test_a_cut_result_keeps_its_start_and_its_end(chat):
    def run_tests():
        return f"collected{'.' * 1000}1 failed"

    chat.play([call(run_tests), DONE])
    await chat.agent(tools=[run_tests], limits=Limits(result_chars=20)).run("Go.")
    told = "collected.\n[Cut: 997 of 1,017 characters are left out here.]\n..1 failed"
    assert chat.requests[1].results == [told]


@pytest.mark.parametrize(
    ("polls", "step", "turns", "limit"),
    [
        (True, call("status"), 12, "Limits.turns"),
        (False, call("status"), 4, "Limits.repeats"),
        (True, call("status", wrong=1), 4, "Limits.repeats"),
    ],
)
async def test_only_a_poll_may_repeat_itself(chat, polls, step, turns, limit):
    status = tool(name="status", effect="read", polls=polls)(lambda: "running")
    chat.play([step])
    outcome = await chat.agent(tools=[status], limits=Limits(turns=12, repeats=3)).run("Go.")
    assert len(outcome.turns) == turns and limit in outcome.explanation
