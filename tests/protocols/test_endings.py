"""How each kind of response ends, through the real SDK clients on every protocol."""

import json

import pytest

from tests.support.shop import LOOK, PAY, play, quick, states
from turnstate import NotCompleted
from turnstate.testing import (
    ScriptedModel,
    call,
    cut,
    end_with,
    item,
    pause,
    refuse,
    say,
    server_call,
    think,
    truncate,
)


async def test_text(model):
    outcome = await play(model, [say("The balance is 42 €.").with_usage(7, 5)])
    assert (outcome.state, outcome.ok, outcome.output) == (
        "completed",
        True,
        "The balance is 42 €.",
    )
    assert states(outcome) == ["generating", "answered", "completed"]
    assert (outcome.usage.input_tokens, outcome.usage.output_tokens) == (7, 5)
    assert model.requests[0].body["stream"] is True


async def test_done_beside_a_call_is_no_answer(model, shop):
    outcome = await play(model, [say("Done!") + PAY, say("Paid.")], tools=shop.tools)
    assert (outcome.output, shop.paid) == ("Paid.", [1000])
    assert model.requests[1].results == ["paid 1000"]


async def test_each_attempt_records_four_facts(model, shop):
    outcome = await play(model, [say("Paying.") + PAY, say("Paid.")], tools=shop.tools)
    turn = outcome.turns[0]
    reason = {"responses": "completed", "messages": "tool_use", "chat": "tool_calls"}
    assert turn.transport == "complete"
    assert turn.generation.status == "finished"
    assert turn.generation.reason == reason.get(model.protocol, "stop")
    assert (turn.content.text, turn.content.calls[0].arguments) == ("Paying.", {"cents": 1000})
    assert [(a.name, a.state, a.result) for a in turn.actions] == [
        ("pay", "succeeded", "paid 1000")
    ]
    assert turn.request_id == "req_1"
    data = json.loads(json.dumps(outcome.to_dict()))
    assert data["turns"][0]["actions"][0]["state"] == "succeeded"
    assert (data["state"], data["output"]) == ("completed", "Paid.")


async def test_parallel_calls_with_interleaved_deltas(model, shop):
    calls = call("pay", cents=111) + LOOK + call("pay", cents=222)
    outcome = await play(model, [calls, say("Both paid.")], tools=shop.tools)
    assert outcome.ok
    assert shop.paid == [111, 222]
    assert model.requests[1].results == ["paid 111", "42", "paid 222"]


@pytest.mark.parametrize("protocol", ["responses", "messages", "chat"])
@pytest.mark.parametrize("step", [refuse(), refuse(PAY), refuse(say("4"))])
async def test_a_refusal_runs_nothing_and_is_not_retried(protocol, step, shop):
    with ScriptedModel(protocol) as model:
        outcome = await play(model, [step], tools=shop.tools, output=int)
    assert (outcome.state, shop.paid, len(model.requests)) == ("refused", [], 1)
    assert len(outcome.history) == 1


@pytest.mark.parametrize(
    ("protocol", "reason"),
    [
        ("chat", "content_filter"),
        ("responses", "incomplete.content_filter"),
        ("responses", "failed.bio_policy"),
    ],
)
async def test_a_filter_is_a_refusal(protocol, reason, shop):
    with ScriptedModel(protocol) as model:
        outcome = await play(model, [end_with(reason, PAY)], tools=shop.tools)
    assert (outcome.state, shop.paid, len(model.requests)) == ("refused", [], 1)


@pytest.mark.parametrize(
    "content",
    [say("The balance is 4"), call("pay", '{"cents": 10'), PAY],
    ids=["in text", "inside arguments", "after a whole call"],
)
async def test_the_users_cap_stands(model, shop, content):
    outcome = await play(
        model, [truncate(content)], tools=shop.tools, limits=quick(output_tokens=50)
    )
    assert (outcome.state, shop.paid, len(model.requests)) == ("incomplete", [], 1)
    assert outcome.turns[0].generation.status == "incomplete"
    assert len(outcome.history) == 1


async def test_only_a_completed_run_has_output(model):
    outcome = await play(model, [truncate(say("The balance is 4"))])
    assert outcome.preview == "The balance is 4"
    assert not outcome
    assert outcome.to_dict()["output"] is None
    with pytest.raises(NotCompleted, match="incomplete"):
        _ = outcome.output


@pytest.mark.parametrize("cleanly", [True, False])
async def test_a_stream_that_ends_after_a_closed_call_runs_nothing(model, shop, cleanly):
    outcome = await play(model, [cut(PAY, cleanly=cleanly)], tools=shop.tools)
    assert (outcome.state, shop.paid, len(model.requests)) == ("unknown_disconnect", [], 4)
    assert {(t.transport, t.generation.status) for t in outcome.turns} == {("lost", "unknown")}


@pytest.mark.parametrize("content", [say("Hello."), PAY])
async def test_an_unknown_reason(model, shop, content):
    outcome = await play(model, [end_with("brand_new", content)], tools=shop.tools)
    assert (outcome.state, shop.paid) == ("unrecognized", [])
    assert outcome.turns[0].generation.reason == "brand_new"
    assert "wire.brand_new" in outcome.explanation


@pytest.mark.parametrize("reason", ["incomplete.brand_new", "completed.max_output_tokens"])
async def test_an_unknown_or_contradictory_detail(responses, reason):
    assert (await play(responses, [end_with(reason, say("Hi"))])).state == "unrecognized"


@pytest.mark.parametrize("empty", [say(""), say(" \n"), think("Hmm.")])
async def test_an_empty_answer_is_repaired_and_then_rejected(model, empty):
    assert (await play(model, [empty, say("Here.")])).output == "Here."
    assert "empty" in model.requests[1].history[-1]["content"]
    assert (await play(model, [empty])).state == "rejected"
    assert len(model.requests) == 3


async def test_commentary_alone_is_no_answer(responses):
    content = [{"type": "output_text", "text": "Let me see."}]
    aside = item(
        {"type": "message", "role": "assistant", "phase": "commentary", "content": content}
    )
    outcome = await play(responses, [aside, aside + say("42")])
    assert (outcome.output, len(responses.requests)) == ("42", 2)


async def test_pause_turn_with_a_server_tool_named_like_a_local_one(messages, shop):
    outcome = await play(messages, [pause(server_call("pay")), say("Done.")], tools=shop.tools)
    assert (outcome.state, shop.paid) == ("unknown_effect", [])  # No result has come for it.
    assert "paused_server_turn" in states(outcome)
    first, second = messages.requests
    assert second.history[-1] == {"role": "assistant", "content": first.rendered.whole["content"]}
    assert second.body["tools"] == first.body["tools"]


async def test_endless_pauses_end(messages):
    assert (await play(messages, [pause()], limits=quick(turns=4))).state == "exhausted"
    assert len(messages.requests) == 4


async def test_a_pause_never_leaves_a_client_call_waiting(messages, shop):
    outcome = await play(messages, [pause(PAY)], tools=shop.tools)
    assert (outcome.state, shop.paid) == ("unrecognized", [])


@pytest.mark.parametrize(("protocol", "reason"), [("messages", "tool_use"), ("chat", "tool_calls")])
async def test_a_tool_reason_without_a_call(protocol, reason):
    with ScriptedModel(protocol) as model:
        assert (await play(model, [end_with(reason, say("Hi"))])).state == "unrecognized"


async def test_schema_enforcement_failure_runs_none_of_its_calls(messages, shop):
    script = [end_with("schema_enforcement_failed", PAY), say("Fine.")]
    assert (await play(messages, script, tools=shop.tools)).ok
    assert shop.paid == []


async def test_reasoning_and_server_items_go_back_untouched(model, shop):
    await play(model, [think("Pay it.") + server_call() + PAY, say("Paid.")], tools=shop.tools)
    whole, sent = model.requests[0].rendered.whole, model.requests[1].history[1:-1]
    expected = {
        "responses": lambda: whole["output"],
        "messages": lambda: [{"role": "assistant", "content": whole["content"]}],
        "chat": lambda: [whole["choices"][0]["message"]],
        "ollama": lambda: [whole["message"]],
    }
    assert sent == expected[model.protocol]()
    assert "Pay it." in json.dumps(sent)


@pytest.mark.parametrize(
    "fields",
    [
        {"type": "computer_call", "call_id": "c", "action": {"type": "screenshot"}},
        {"type": "shell_call", "call_id": "c", "action": {"commands": ["ls"]}},
        {"type": "custom_tool_call", "call_id": "c", "name": "pay", "input": "1"},
        {"type": "function_call", "call_id": "c", "name": "pay", "namespace": "bank"},
    ],
    ids=lambda fields: fields["type"],
)
async def test_a_client_item_without_a_handler(responses, shop, fields):
    outcome = await play(responses, [say("All done.") + PAY + item(fields)], tools=shop.tools)
    assert states(outcome) == ["generating", "pending_tool", "unrecognized"]
    assert (shop.paid, len(outcome.history)) == ([], 1)


async def test_a_declared_built_in_without_a_handler(messages):
    params = {"tools": [{"type": "bash_20250124", "name": "bash"}]}
    outcome = await play(messages, [call("bash", command="ls")], params=params)
    assert outcome.state == "unrecognized"


@pytest.mark.parametrize("protocol", ["responses", "messages"])
async def test_an_unknown_item_is_never_success(protocol):
    with ScriptedModel(protocol) as model:
        outcome = await play(model, [say("All done.") + item({"type": "teleport"})])
    assert outcome.state == "unrecognized"
    assert "teleport" in outcome.explanation


async def test_an_item_marked_unfinished_outranks_the_status(responses, shop):
    fields = {"type": "function_call", "call_id": "c", "name": "pay", "status": "incomplete"}
    step = item(fields | {"arguments": '{"cents": 10}'})
    assert (await play(responses, [step], tools=shop.tools)).state == "incomplete"
    assert shop.paid == []


async def test_one_json_body_in_place_of_a_stream(model, shop):
    outcome = await play(model, [PAY.as_json(), say("Paid.").as_json()], tools=shop.tools)
    assert (outcome.output, shop.paid) == ("Paid.", [1000])


async def test_a_stop_sequence_ends_an_answer_on_messages(messages):
    outcome = await play(messages, [end_with("stop_sequence", say("One, two"))])
    assert (outcome.output, outcome.turns[0].generation.reason) == ("One, two", "stop_sequence")
