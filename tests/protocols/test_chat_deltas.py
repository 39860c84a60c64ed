"""The ways in which Chat servers split calls, beyond those in the recordings."""

import json

import pytest

from turnstate.outcome.captured import explain_body
from turnstate.protocols import PROTOCOLS


def delta(arguments, name=None, **fields):
    return {**fields, "function": {"name": name, "arguments": arguments}}


def read(deltas, reasons=("tool_calls",)):
    choices = [{"delta": {"tool_calls": [entry]}} for entry in deltas]
    choices += [{"delta": {}, "finish_reason": reason} for reason in reasons]
    body = "".join(f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices)
    return explain_body(PROTOCOLS["chat"], [body.encode()])


ONE, TWO = '{"n": 1}', '{"n": 2}'


@pytest.mark.parametrize(
    ("deltas", "numbers"),
    [
        ([delta(ONE, "f", id="a"), delta(TWO, "f", id="b")], [1, 2]),
        ([delta(ONE, "f", id="a", index=0), delta(ONE, "f", id="b", index=0)], [1, 1]),
        ([delta(ONE, "f", index=0), delta(TWO, "f", index=0)], [1, 2]),
        ([delta(ONE, "f", id="a", index=0), delta(TWO, "f", id="a", index=1)], [1, 2]),
        (
            [
                delta('{"n"', "f", id="a"),
                delta('{"n"', "f", id="b"),
                delta(":1}", id="a"),
                delta(":2}", id="b"),
            ],
            [1, 2],
        ),
        ([delta('{"n"', "f", id="a", index=0), delta(": 1}", "f", id="a", index=0)], [1]),
        ([delta('{"n"', "f", id="a", index=0), delta(": 1}", id="b", index=0)], [1]),
        ([delta(ONE, "f", id="a", index=0), delta(ONE, "f", id="a", index=0)], [1]),
        ([delta({"n": 1}, "f", id="a", index=0)], [1]),
    ],
    ids=[
        *("no index", "one index", "one index and no ids", "one id", "interleaved by id"),
        *("name repeated", "id changes", "whole call repeated", "arguments as an object"),
    ],
)
def test_calls_are_told_apart_and_get_ids_of_their_own(deltas, numbers):
    found = read(deltas)
    assert [(call.name, call.arguments) for call in found.calls] == [
        ("f", {"n": n}) for n in numbers
    ]
    ids = [entry["id"] for entry in found.reply.history[0]["tool_calls"]]
    assert ids == [call.id for call in found.calls]
    assert len(set(ids) - {""}) == len(numbers)


def test_a_signature_in_a_delta_of_its_own_goes_back():
    signature = {"google": {"thought_signature": "s"}}
    found = read([delta(ONE, "f", id="a"), {"extra_content": signature}], ["stop"])
    assert found.reply.history[0]["tool_calls"][0]["extra_content"] == signature


@pytest.mark.parametrize(
    "reasons", [("length", "stop"), ("tool_calls", "length"), ("length", "tool_calls")]
)
def test_of_two_finish_reasons_the_bad_news_is_believed(reasons):
    assert read([delta(ONE, "f", id="a")], reasons).state == "incomplete"
