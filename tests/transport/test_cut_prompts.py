"""Telling a prompt that the server cut from one that it did not. `live` has the real Ollama."""

import json

import pytest

from tests.support.shop import LOOK, PAY, play
from turnstate import tool
from turnstate.testing import ScriptedModel, raw, say
from turnstate.testing.server import Answer

LONG = [{"role": "user", "content": "word " * 400}, {"role": "assistant", "content": "Noted."}]
OVERFLOW = 400, {"error": "the input length exceeds the context length"}


@pytest.fixture(params=["chat", "responses", "messages"])
def ollama_v1(request):
    """It has a window of 512 tokens, and its native endpoint answers with `native`."""
    with ScriptedModel(request.param) as model:
        model.routes["/api/ps"] = {"models": [{"name": "scripted:latest", "context_length": 512}]}
        model.native, model.tried, respond = (200, {}), [], model._server.respond

        def with_native(method, path, headers, data):
            if path != "/api/chat":
                return respond(method, path, headers, data)
            model.tried.append(json.loads(data))
            return Answer(model.native[0], {}, [json.dumps(model.native[1]).encode()])

        model._server.respond = with_native
        yield model


@pytest.mark.parametrize(
    ("native", "state"),
    [(OVERFLOW, "incomplete"), ((500, {}), "incomplete"), ((200, {}), "completed")],
)
async def test_a_prompt_that_may_not_fit_is_tried(ollama_v1, shop, native, state):
    ollama_v1.native = native
    ollama_v1.play([PAY.with_usage(100, 5), say("Paid.").with_usage(120, 5)])
    agent = ollama_v1.agent(tools=shop.tools, instructions="Be brief.")
    outcome = await agent.run("Go.", history=LONG)
    assert (outcome.state, bool(shop.paid)) == (state, state == "completed")
    first = ollama_v1.tried[0]
    assert [x["role"] for x in first["messages"]] == ["system", "user", "assistant", "user"]
    assert (first["truncate"], first["options"], len(first["tools"])) == (
        False,
        {"num_predict": 1},
        2,
    )


@pytest.mark.parametrize(
    ("usage", "state"),
    [
        ((30, 5), "completed"),
        ((480, 5), "completed"),
        ((512, 5), "incomplete"),
        ((480, 90), "incomplete"),
    ],
)
async def test_where_the_counts_settle_it_nothing_is_tried(ollama_v1, usage, state):
    outcome = await play(ollama_v1, [say("Hi.").with_usage(*usage)])
    assert (outcome.state, ollama_v1.tried) == (state, [])


async def test_another_server_is_asked_once(chat):
    chat.routes["/api/ps"] = "Welcome."
    agent = chat.agent()
    chat.play([say("Hi.")])
    assert all([await agent.run("Go.", history=LONG) for _ in range(2)])
    assert chat.other_requests == ["GET /api/ps"]


@pytest.mark.parametrize("protocol", ["chat", "responses", "messages"])
@pytest.mark.parametrize(
    ("words", "state"), [(10, "completed"), (300, "incomplete"), (400, "incomplete")]
)
async def test_fewer_tokens_are_no_sign_when_we_sent_less(protocol, shop, words, state):
    with ScriptedModel(protocol, [PAY.with_usage(900, 5), say("Paid.").with_usage(90, 5)]) as model:
        agent = model.agent(
            tools=[tool(approval=True)(shop.pay)], instructions=lambda n: "word " * n
        )
        waiting = await agent.run("Go.", deps=300)
        outcome = await agent.resume(waiting.run_id, approve=[waiting.waiting[0].id], deps=words)
    assert outcome.state == state


@pytest.mark.parametrize(("cached", "state"), [(890, "completed"), (50, "incomplete")])
async def test_nor_when_cached_tokens_explain_them(chat, shop, cached, state):
    usage = {"prompt_tokens": 60, "prompt_tokens_details": {"cached_tokens": cached}}
    frame = {"choices": [{"delta": {"content": "42"}, "finish_reason": "stop"}], "usage": usage}
    script = [LOOK.with_usage(900, 5), raw(f"data: {json.dumps(frame)}\n\n")]
    assert (await play(chat, script, tools=shop.tools)).state == state
