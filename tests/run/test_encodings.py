"""What models write in place of a plain call or answer."""

import json
from datetime import datetime
from decimal import Decimal
from typing import Literal, TypedDict

import pytest
from pydantic import BaseModel

from turnstate import Limits, Runs, tool
from turnstate.testing import (
    PROTOCOLS,
    ScriptedModel,
    call,
    end_with,
    http_error,
    item,
    say,
    stream_error,
    truncate,
)

DONE = say("Done.")


class Box(BaseModel):
    kind: Literal["box"]
    size: int


class Letter(BaseModel):
    kind: Literal["letter"]
    size: str


class Filter(TypedDict, total=False):
    owner: str


def send(
    count: int = 1,
    rate: float = 0.5,
    tags: list[int] = (),
    code: str | int = "",
    fast: bool = False,
    what: Box | Letter | None = None,
    amount: Decimal = Decimal(0),
    where: Filter | None = None,
    days: list[datetime] = (),
    line: int | Literal["end"] = "end",
):
    return [count, rate, tags, code, fast, what]


def got(**changes):
    usual = {"count": 1, "rate": 0.5, "tags": [], "code": "", "fast": False, "what": None}
    return list((usual | changes).values())


@pytest.mark.parametrize(
    ("step", "result", "undone"),
    [
        (call(send, count="3", code="007"), got(count=3, code="007"), "count was JSON inside"),
        (call(send, rate="1.50", fast="true"), got(rate=1.5, fast=True), "rate was"),
        (call(send, tags='[1, "2"]'), got(tags=[1, 2]), "tags[1] was"),
        (call(send, line="3", days=["2024-01-02T00:00:00Z"]), got(), "line was"),
        (call(send, count=None), got(), "null, for its default"),
        (call(send, "null"), got(), "null, for none"),
        (call(send, json.dumps('{"count": 2}')), got(count=2), "arguments were JSON inside"),
        (call("send<|channel|>commentary", count="2"), got(count=2), "markup followed"),
        (
            call(send, what='{"kind": "box", "size": "2"}'),
            got(what={"kind": "box", "size": 2}),
            "what.size was",
        ),
    ],
)
async def test_an_encoding_with_one_reading_is_undone(chat, tmp_path, step, result, undone):
    chat.play([step, DONE])
    outcome = await chat.agent(tools=[send], store=tmp_path / "r.db").run("Go.")
    (made,) = (await Runs(tmp_path / "r.db").get(outcome.run_id)).calls
    assert (made.name, made.result) == ("send", result) and undone in " ".join(made.undone)


@pytest.mark.parametrize(
    "step",
    [
        *(call(send, count=text) for text in ("007", "3.5", "1,000", "true", "", "3 boxes")),
        call(send, rate="0.1234567890123456789012"),
        call(send, '{"count": "3", "amount": 0.1234567890123456789012}'),
        call(send, rate="9007199254740993"),
        call(send, rate="1e-99999999999999999999"),
        call(send, where={"owner": None}),
        call(send, what={"kind": "box", "size": 1, "dryRun": True}),
        *(call(send, days=[day]) for day in ("20240102", 0)),
        call(send, tags="1"),
        call(send, tags="[1, 2"),
        call(send, count=True),
        call(send, what={"kind": "letter", "size": 2}),
        call("sent<|channel|>commentary"),
        call("raw", note=None),
    ],
)
async def test_nothing_is_guessed_or_completed(chat, step):
    schema = {"properties": {"note": {"type": "string"}}}
    chat.play([step, DONE])
    outcome = await chat.agent(tools=[send, tool(name="raw", schema=schema)(lambda **_: 1)]).run(
        "Go."
    )
    assert [(each.state, each.tries) for each in outcome.calls] == [("invalid", 0)]


async def test_a_person_and_a_business_key_see_the_call_as_it_was_meant(chat):
    chat.play([call(send, count="3"), call(send, count=3), DONE])
    agent = chat.agent(tools=[tool(approval=True, once="count")(send)])
    asked = await agent.run("Go.")
    assert asked.waiting[0].arguments == {"count": 3}
    outcome = await agent.resume(asked.run_id, approve=[asked.waiting[0].id])
    assert [each.state for each in outcome.calls] == ["succeeded", "repeated"]


async def test_a_run_that_ends_over_invalid_calls_says_so(chat):
    chat.play([call(send, count="many")])
    outcome = await chat.agent(tools=[send]).run("Go.")
    assert outcome.state == "exhausted"
    assert "latest calls were invalid" in outcome.explanation and "count:" in outcome.explanation


@pytest.mark.parametrize(
    ("text", "is_taken"),
    [
        ('<think>{"size": 1}</think>\n```JSON\r\n{"kind": "box", "size": 2}\r\n```', True),
        ('Two, then.</think>{"kind": "box", "size": 2}', True),
        ('<think>{"kind": "box", "size": 2}', False),
        ('```json\n{"kind": "box", "size": 2}', True),
        ('```json\n{"kind": "box", "size": 2', False),
        ('Not {"kind": "box", "size": 2}', False),
    ],
)
async def test_what_stands_around_whole_json(chat, tmp_path, text, is_taken):
    chat.play([say(text)])
    agent = chat.agent(output=Box, store=tmp_path / "r.db")
    outcome = await Runs(tmp_path / "r.db").get((await agent.run("Go.")).run_id)
    assert outcome.to_dict()["output"] == ({"kind": "box", "size": 2} if is_taken else None)
    assert any(getattr(record, "undone", None) for record in outcome.journal) == is_taken


BROKEN = {
    "groq": (
        "chat",
        http_error(400, "Failed to call a function.", code="tool_use_failed"),
        "failed",
    ),
    "gemini": ("chat", end_with("function_call_filter: MALFORMED_FUNCTION_CALL"), "failed"),
    "dropped block": ("messages", end_with("tool_use", say("Let me look.")), "unrecognized"),
    **{
        x: ("chat", end_with(x, DONE), "unrecognized")
        for x in ("tool_calls", "tool_call", "tool_use")
    },
    **{
        f"{x} 500": (x, http_error(500, "error parsing tool call: end"), "failed")
        for x in PROTOCOLS
    },
    **{
        f"{x} stream": (x, stream_error(message="Failed to parse tool call"), "failed")
        for x in PROTOCOLS
    },
}


@pytest.mark.parametrize("kind", BROKEN)
async def test_a_malformed_or_dropped_call_is_regenerated_within_the_bound(kind):
    protocol, step, state = BROKEN[kind]
    with ScriptedModel(protocol, [step, call(send), DONE, step]) as model:
        agent = model.agent(tools=[send], limits=Limits(retries=2, backoff_seconds=0))
        assert [each.state for each in (await agent.run("Go.")).calls] == ["succeeded"]
        outcome = await agent.run("Go.")
    assert (outcome.state, len(outcome.turns)) == (state, 3)
    assert "could not parse" in outcome.explanation or "holds no call" in outcome.explanation


@pytest.mark.parametrize("word", ["eos", "eos_token", "end_turn", "stop_sequence", "STOP"])
@pytest.mark.parametrize("for_calls", [None, "tool_call", "tool_use"])
async def test_other_words_for_a_normal_ending(chat, word, for_calls):
    chat.play([end_with(for_calls or word, call(send)), end_with(word, DONE)])
    outcome = await chat.agent(tools=[send]).run("Go.")
    assert outcome.ok and outcome.calls[0].state == "succeeded"


async def test_a_search_that_xai_has_run():
    with ScriptedModel("responses", [item({"type": "x_search_call", "id": "x"}) + DONE]) as model:
        assert (await model.agent().run("Go.")).ok


AS_JSON = '{"name": "send", "arguments": {"count": 2}}'
TAGGED = f"<tool_call>\n{AS_JSON}\n</tool_call>"


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(
    "text",
    [
        TAGGED,
        f"<think>Two.</think>\n{TAGGED}\n",
        f"```json\n{AS_JSON}\n```",
        f"[TOOL_CALLS][{AS_JSON}]",
        "<tool_call><function=send>\n<parameter=count>\n2\n</parameter>\n</function></tool_call>",
    ],
)
async def test_a_call_in_the_text_is_taken_if_asked(protocol, text):
    with ScriptedModel(protocol, [say(text), DONE]) as model:
        outcome = await model.agent(tools=[send], text_calls=True).run("Go.")
    (made,) = outcome.calls
    assert outcome.ok and made.result == got(count=2) and "written as text" in made.undone[0]
    assert len(model.requests[1].results) == 1
    assert json.dumps(text)[1:-1] in json.dumps(model.requests[1].history)


@pytest.mark.parametrize(
    "step",
    [
        say(f"You could write {TAGGED}"),
        say(f"{TAGGED} Shall I?"),
        say(f"{TAGGED}<tool_call>{AS_JSON}"),
        say(f"<think>{TAGGED}"),
        say("<function=send><parameter=code>a<parameter=fast>true</parameter></function>"),
        say("<function=send><parameter=code>null</parameter></function>"),
        say(TAGGED.replace("send", "sent")),
        truncate(say(TAGGED)),
        truncate(say(TAGGED), admit=False),
        end_with("content_filter", say(TAGGED)),
    ],
)
async def test_no_call_is_taken_from_text_that_holds_more_or_was_cut(chat, step):
    chat.play([step])
    outcome = await chat.agent(tools=[send], text_calls=True).run("Go.")
    assert not outcome.ok and outcome.calls == [] and "text_calls" not in outcome.explanation


async def test_by_default_the_servers_parser_is_blamed(chat):
    chat.play([say(TAGGED)])
    outcome = await chat.agent(tools=[send]).run("Go.")
    assert (outcome.state, outcome.calls) == ("rejected", [])
    assert "chat template" in outcome.explanation and "text_calls=True" in outcome.explanation
