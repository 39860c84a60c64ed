"""Token caps and context windows, on servers that tell the truth and on those that do not."""

import pytest

from tests.support.shop import LOOK, PAY, play, quick
from turnstate.testing import (
    ScriptedModel,
    end_with,
    http_error,
    item,
    say,
    server_call,
    stream_error,
    truncate,
)
from turnstate.testing.wire import WIRES

OVERFLOW = http_error(400, "the input length exceeds the context length")


@pytest.fixture(params=["responses", "messages", "chat"])
def imitation(request):
    with ScriptedModel(request.param) as model:
        yield model


def caps(model):
    return [WIRES[model.protocol].cap(request.body) for request in model.requests]


def windows(model):
    return [request.body["options"].get("num_ctx") for request in model.requests]


async def test_our_own_cap_is_raised_within_bounds(model):
    assert (await play(model, [truncate(say("4")), say("42")])).output == "42"
    assert (await play(model, [truncate(say("4"))])).state == "incomplete"
    assert caps(model) == [8192, 16384, 32768]


async def test_a_cap_in_params_is_the_users(chat):
    outcome = await play(chat, [truncate(say("4"))], params={"max_completion_tokens": 9})
    assert (outcome.state, caps(chat)) == ("incomplete", [9])
    assert "max_tokens" not in chat.requests[0].body


async def test_a_cap_is_not_raised_after_possible_server_effects(model):
    params = {"tools": [{"type": "code_interpreter"}]}
    assert (await play(model, [truncate(say("4")), say("42")], params=params)).state == "incomplete"


async def test_our_cap_leaves_room_for_a_thinking_budget(messages):
    await play(
        messages, [say("Hi")], params={"thinking": {"type": "enabled", "budget_tokens": 10_000}}
    )
    assert caps(messages) == [18_192]


@pytest.mark.parametrize("content", [say("The balance is 4"), PAY])
async def test_a_normal_label_at_the_cap_is_truncation(imitation, shop, content):
    outcome = await play(imitation, [truncate(content, admit=False)], tools=shop.tools)
    assert (outcome.state, shop.paid) == ("incomplete", [])


async def test_one_token_under_the_cap_is_believed(imitation):
    assert (await play(imitation, [say("Hi").with_usage(5, 49)], limits=quick(output_tokens=50))).ok


@pytest.mark.parametrize("content", [say("What task?"), PAY])
async def test_input_tokens_that_fall_in_a_tool_loop_mean_a_cut_prompt(imitation, shop, content):
    script = [LOOK.with_usage(200, 9), content.with_usage(30, 9)]
    outcome = await play(imitation, script, tools=shop.tools)
    assert (outcome.state, shop.paid) == ("incomplete", [])
    assert "context window overflowed" in outcome.explanation


@pytest.mark.parametrize("protocol", ["responses", "messages"])
@pytest.mark.parametrize("server_work", [server_call(), item({"type": "compaction"})])
async def test_honest_counts_pass_the_cap_and_fall_after_server_work(protocol, shop, server_work):
    script = [(server_work + LOOK).with_usage(900, 9000), say("42").with_usage(30, 9)]
    with ScriptedModel(protocol) as model:
        assert (await play(model, script, tools=shop.tools)).ok
        assert len(model.requests) == 2


async def test_counts_may_fall_after_a_repair_since_reasoning_is_dropped(imitation):
    assert (await play(imitation, [say("").with_usage(200, 9), say("Hi").with_usage(30, 9)])).ok


@pytest.mark.parametrize(
    ("message", "cap"),
    [
        ("max_tokens: 8192 > 4096, which is the maximum allowed number of output tokens", 4096),
        ("`max_tokens` must be less than or equal to `6,000`", 6000),
        ("max_output_tokens is too large", 4096),
        (
            "This model's maximum context length is 2048 tokens. However, you requested 8292 "
            "tokens (100 in the messages, 8192 in the completion).",
            1024,
        ),
    ],
)
async def test_a_400_about_our_cap_lowers_it_for_good(imitation, message, cap):
    outcome = await play(imitation, [http_error(400, message), truncate(say("4"))])
    assert (outcome.state, caps(imitation)) == ("incomplete", [8192, cap])


async def test_the_users_cap_is_never_lowered(imitation):
    step = http_error(400, "max_tokens: 9000 > 4096")
    outcome = await play(imitation, [step], limits=quick(output_tokens=9000))
    assert (outcome.state, caps(imitation)) == ("failed", [9000])


async def test_a_400_about_the_fields_name_changes_the_name(chat):
    step = http_error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens'.")
    assert (await play(chat, [step, say("Hi")], limits=quick(output_tokens=70))).ok
    assert chat.requests[1].body["max_completion_tokens"] == 70
    assert "max_tokens" not in chat.requests[1].body


async def test_endless_objections_end(imitation):
    assert (await play(imitation, [http_error(400, "bad max_tokens")])).state == "failed"


@pytest.mark.parametrize(
    "step",
    [
        http_error(400, "Too much.", code="context_length_exceeded"),
        http_error(400, "prompt is too long: 210000 tokens > 200000 maximum"),
        http_error(500, "the request exceeds the available context size, try increasing it"),
        stream_error(type="exceed_context_size_error"),
    ],
)
async def test_an_overflow_ends_incomplete_and_says_so(imitation, step):
    outcome = await play(imitation, [step])
    assert (outcome.state, len(imitation.requests)) == ("incomplete", 1)
    assert "context window" in outcome.explanation


async def test_a_full_window_is_not_cured_by_a_larger_cap(messages):
    outcome = await play(messages, [end_with("model_context_window_exceeded", say("4"))])
    assert (outcome.state, len(messages.requests)) == ("incomplete", 1)


@pytest.mark.parametrize(
    ("own_window", "tried"), [(131_072, [None, 8192, 16384, 32768]), (10_000, [None, 8192, 10_000])]
)
async def test_native_ollama_widens_its_window_in_steps(ollama, own_window, tried):
    ollama.routes["/api/show"] = {"model_info": {"llama.context_length": own_window}}
    assert (await play(ollama, [OVERFLOW])).state == "incomplete"
    assert windows(ollama) == tried
    assert {(r.body["truncate"], r.body["shift"]) for r in ollama.requests} == {(False, False)}


async def test_a_window_that_is_already_wide_is_never_narrowed(ollama):
    ollama.routes["/api/ps"] = {"models": [{"name": "scripted:latest", "context_length": 65536}]}
    assert (await play(ollama, [OVERFLOW])).state == "incomplete"
    assert windows(ollama) == [None]


async def test_a_window_that_fills_during_output_is_widened_and_stays_so(ollama):
    ollama.play([truncate(say("4")).with_usage(4000, 96), say("42")])
    agent = ollama.agent(limits=quick(output_tokens=500))
    assert (await agent.run("More.", after=await agent.run("Go."))).ok
    assert windows(ollama) == [None, 8192, 8192]


@pytest.mark.parametrize("step", [OVERFLOW, truncate(say("4")).with_usage(500, 12)])
async def test_the_users_window_stands(ollama, step):
    outcome = await play(ollama, [step], params={"options": {"num_ctx": 512}})
    assert (outcome.state, windows(ollama)) == ("incomplete", [512])
    assert "context window" in outcome.explanation
