"""An answer is `completed` only when the business agrees."""

import json
from typing import Literal

import httpx2
import openai
import pytest
from pydantic import BaseModel

from tests.support.shop import LOOK, PAY, play, quick
from turnstate import Agent, ToolError, UsageError, receipt, tool
from turnstate.testing import call, say, server_call

FORMAT_FIELDS = {"text", "output_config", "response_format", "format"}


class Reply(BaseModel):
    paid: bool
    note: str = ""


def asks_for_format(request):
    return bool(FORMAT_FIELDS & request.body.keys())


async def test_words_are_no_receipt(model, shop):
    script = [say("I have refunded you.")]
    outcome = await play(model, script, tools=shop.tools, done_when=[receipt(shop.pay)])
    assert (outcome.state, len(model.requests)) == ("rejected", 3)
    assert "no successful call to pay" in outcome.explanation


async def test_the_model_is_told_what_is_missing(model, shop):
    script = [say("I have refunded you."), PAY, say("Now I have.")]
    outcome = await play(model, script, tools=shop.tools, done_when=[receipt(shop.pay)])
    assert outcome.output == "Now I have."
    assert "no successful call to pay" in model.requests[1].history[-1]["content"]


@pytest.mark.parametrize(("cents", "state"), [(1000, "completed"), (10, "rejected")])
async def test_where_looks_at_the_receipt(chat, shop, cents, state):
    check = receipt(shop.pay, where=lambda r: r.arguments["cents"] == 1000 and "paid" in r.result)
    script = [call("pay", cents=cents), say("Paid.")]
    assert (await play(chat, script, tools=shop.tools, done_when=[check])).state == state


async def test_a_failed_call_is_no_receipt(chat):
    def pay(cents: int):
        raise ToolError("No funds.")

    outcome = await play(chat, [PAY, say("Paid.")], tools=[pay], done_when=[receipt(pay)])
    assert outcome.state == "rejected"


async def test_predicates_see_the_output_the_receipts_and_deps(chat, shop):
    async def matches_ledger(answer):
        assert [r.name for r in answer.receipts] == ["pay"]
        return answer.output.paid == bool(answer.deps.paid) or "`paid` contradicts the ledger."

    def has_note(answer):
        """The note must not be empty."""
        return bool(answer.output.note)

    chat.play([PAY, say('{"paid": false}'), say('{"paid": true, "note": "ok"}')])
    agent = chat.agent(tools=shop.tools, output=Reply, done_when=[matches_ledger, has_note])
    assert (await agent.run("Pay.", deps=shop)).output == Reply(paid=True, note="ok")
    told = chat.requests[2].history[-1]["content"]
    assert "contradicts the ledger" in told
    assert "The note must not be empty." in told


async def test_a_check_that_raises_rejects_at_once(chat):
    outcome = await play(chat, [say("Hi")], done_when=[lambda answer: {}["hunter2"]])
    assert (outcome.state, len(chat.requests)) == ("rejected", 1)
    assert isinstance(outcome.exception, KeyError)
    assert "hunter2" not in outcome.explanation


async def test_a_denied_receipt_is_not_asked_for_again(chat, shop):
    pay = tool(approval=True)(shop.pay)
    chat.play([PAY, say("I could not pay.")])
    agent = chat.agent(tools=[pay], done_when=[receipt(pay)])
    waiting = await agent.run("Pay.")
    outcome = await agent.resume(waiting.run_id, deny=[waiting.waiting[0].id])
    assert (outcome.state, len(chat.requests)) == ("rejected", 2)


def test_a_receipt_must_be_of_one_of_the_tools(shop):
    with pytest.raises(UsageError, match="'pay', which is not in tools"):
        Agent("chat:m", tools=[shop.balance], done_when=[receipt(shop.pay)])


@pytest.mark.parametrize(
    ("output", "text", "value"),
    [
        (Reply, '{"paid": true}', Reply(paid=True)),
        (Reply, '```json\n{"paid": true}\n```', Reply(paid=True)),
        (list[int], '{"value": [1, 2]}', [1, 2]),
        (list[int], "[1, 2]", [1, 2]),
        (Literal["yes", "no"], '{"value": "no"}', "no"),
        (Reply | None, '{"value": null}', None),
        (dict[str, int], '{"value": 1}', {"value": 1}),
    ],
)
async def test_any_type_as_output(model, output, text, value):
    assert (await play(model, [say(text)], output=output)).output == value


async def test_the_output_type_goes_through_the_protocols_structured_output(model):
    await play(model, [say('{"paid": true}')], output=Reply)
    body = model.requests[0].body
    schema = {
        "responses": lambda: body["text"]["format"]["schema"],
        "messages": lambda: body["output_config"]["format"]["schema"],
        "chat": lambda: body["response_format"]["json_schema"]["schema"],
        "ollama": lambda: body["format"],
    }[model.protocol]()
    assert schema["properties"]["paid"] == {"type": "boolean"}


@pytest.mark.parametrize("text", ["Paid!", '{"paid": "yes"}', '{"paid": true} Also...', "[" * 5000])
async def test_the_wrong_output_type_is_rejected_after_the_repairs(model, text):
    outcome = await play(model, [say(text)], output=Reply, limits=quick(repairs=1))
    assert (outcome.state, len(model.requests)) == ("rejected", 2)


async def test_a_local_servers_grammar_waits_until_the_tools_have_run(model, shop):
    script = [say("Paid!"), PAY, say("Paid!"), say('{"paid": true}')]
    settings = {"tools": shop.tools, "output": Reply, "done_when": [receipt(shop.pay)]}
    assert (await play(model, script, **settings)).output.paid
    assert list(map(asks_for_format, model.requests)) == [False, False, False, True]
    assert "with this schema" in json.dumps(model.requests[0].body)


async def test_the_vendors_own_server_gets_the_format_with_the_tools_and_no_cap(shop):
    bodies = []

    def answer(request):
        bodies.append(json.loads(request.content))
        return httpx2.Response(400)

    http_client = httpx2.AsyncClient(transport=httpx2.MockTransport(answer))
    client = openai.AsyncOpenAI(api_key="k", http_client=http_client)
    await Agent("chat:m", client=client, tools=shop.tools, output=Reply).run("Pay.")
    assert bodies[0].keys() == {
        *("model", "messages", "tools", "response_format", "stream", "stream_options")
    }


async def test_structured_output_is_read_from_after_the_server_tools(messages):
    step = say("Let me search.") + server_call() + say('{"paid": true}')
    assert (await play(messages, [step], output=Reply)).output.paid


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>[{"name": "pay", "arguments": {"cents": 10}}]</tool_call>',
        'Sure:\n```json\n{\n  "name": "pay",\n  "parameters": {"cents": 10}\n}\n```',
        '{"arguments": {"cents": 10}, "name": "pay"}',
        "<function=pay><parameter=cents>10</parameter></function>",
        '<invoke name="pay"><parameter name="cents">10</parameter></invoke>',
        '[TOOL_CALLS]pay[ARGS]{"cents": 10}',
        "<tool_call>pay\n<arg_key>cents</arg_key>",
        "[pay(cents=10)]",
    ],
)
async def test_a_call_written_as_text_is_neither_run_nor_delivered(chat, shop, text):
    assert (await play(chat, [say(text)], tools=shop.tools)).state == "rejected"
    assert shop.paid == []
    assert (await play(chat, [say(text), LOOK, say("42")], tools=shop.tools)).output == "42"


@pytest.mark.parametrize(
    "text",
    [
        "You can pay (by card) tomorrow.",
        "I used pay(cents=10) and it worked.",
        '{"name": "Ann", "arguments": "wants to pay"}',
        '{"name": "payroll", "arguments": {}}',
    ],
)
async def test_prose_about_a_tool_is_an_answer(chat, shop, text):
    assert (await play(chat, [say(text)], tools=shop.tools)).output == text
