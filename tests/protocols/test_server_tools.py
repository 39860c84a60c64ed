"""The providers' own tools, those that they leave to the client, and raw schemas."""

import json

import pydantic
import pytest
from openai.types.responses.response_input_item_param import ResponseInputItemParam

from tests.support import recordings
from tests.support.shop import PAY, play
from turnstate import Context, Media, ToolError, UsageError, receipt, tool
from turnstate.testing import ScriptedModel, call, cut, item, pause, raw, say, server_call

DONE = say("Done.")
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
SCREEN = Media("image/png", "aGk=")
ASKS = {
    "type": "mcp_approval_request",
    "id": "q1",
    "name": "post",
    "server_label": "blog",
    "arguments": '{"a": 1}',
}
POSTED = ASKS | {"type": "mcp_call", "id": "c1", "approval_request_id": "q1", "output": "ok"}
BLOG = {"type": "mcp", "server_label": "blog"}


def accepted(item):
    """By the SDK's own type for an input item."""
    pydantic.TypeAdapter(ResponseInputItemParam).validate_python(item)
    return item


@pytest.mark.parametrize("protocol", ["responses", "messages"])
@pytest.mark.parametrize(("first", "state"), [(server_call(), "completed"), (say(""), "rejected")])
async def test_a_server_action_is_a_receipt(protocol, shop, first, state):
    with ScriptedModel(protocol) as model:
        settings = {"tools": [shop.pay, SEARCH], "done_when": [receipt("web_search")]}
        outcome = await play(model, [first + PAY, DONE], **settings)
    assert (outcome.state, model.requests[0].body["tools"][1]) == (state, SEARCH)
    assert len(outcome.to_dict()["server_actions"]) == outcome.ok


async def test_a_server_action_does_not_stand_in_for_a_local_tool(messages, shop):
    settings = {"tools": [shop.pay, SEARCH], "done_when": [receipt("pay")]}
    assert (await play(messages, [server_call("pay") + DONE], **settings)).state == "rejected"


@pytest.mark.parametrize(
    ("content", "state"),
    [([], "succeeded"), ({"type": "web_search_tool_result_error"}, "failed"), (None, "unknown")],
)
async def test_a_result_that_opens_the_next_response(messages, content, state):
    result = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1_0", "content": content}
    outcome = await play(messages, [pause(), DONE if content is None else item(result) + DONE])
    assert [action.state for action in outcome.server_actions] == [state]
    assert len(outcome.receipts) == (state == "succeeded")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("messages/web-fetch-error-json", {"failed"}),
        *(
            (f"messages/{x}", {"succeeded"})
            for x in ("mcp", "code-execution", "web-search-citations")
        ),
        *(
            (f"responses/openai-{x}", {"succeeded"})
            for x in ("code-interpreter", "file-search", "hosted-shell", "mcp-call-after-approval")
        ),
    ],
)
async def test_server_actions_in_real_traffic(name, expected):
    if not (path := recordings.FOLDER / f"{name}.json").exists():
        pytest.skip(f"no recordings in {recordings.FOLDER}")
    protocol, (exchange, *_) = recordings.load(path)
    with ScriptedModel(protocol) as model:
        outcome = await play(model, [raw(exchange["body"], content_type=exchange["content_type"])])
    assert {action.state for action in outcome.server_actions} == expected


@pytest.mark.parametrize("allow", [True, False])
async def test_a_remote_mcp_call_waits_for_approval(responses, allow):
    responses.play([item(ASKS), item(POSTED) + DONE if allow else DONE])
    agent = responses.agent(tools=[BLOG], done_when=[receipt("post")] * allow)
    waiting = await agent.run("Go.")
    assert (waiting.waiting[0].name, waiting.waiting[0].arguments) == ("post", {"a": 1})
    decision = {"approve" if allow else "deny": [waiting.waiting[0].id]}
    outcome = await agent.resume(waiting.run_id, **decision)
    assert accepted(responses.requests[1].history[-1])["approve"] == allow
    assert (outcome.ok, [r.result for r in outcome.receipts]) == (True, ["ok"] * allow)


async def test_an_approval_whose_response_was_lost_is_never_sent_again(responses):
    responses.play([item(ASKS), cut(), DONE])
    agent = responses.agent(tools=[BLOG])
    waiting = await agent.run("Go.")
    lost = await agent.resume(waiting.run_id, approve=[waiting.waiting[0].id])
    assert (lost.state, lost.receipts) == ("unknown_disconnect", [])
    assert "may have had effects" in lost.explanation
    await agent.run(after=lost)
    assert [request.history[-1].get("approve") for request in responses.requests] == [
        None,
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("vendor", "fields", "result", "expected"),
    [
        (
            {"type": "custom", "name": "sql"},
            {"type": "custom_tool_call", "name": "sql", "input": "SELECT 1"},
            "1",
            {"type": "custom_tool_call_output", "output": "1"},
        ),
        (
            {"type": "shell"},
            {"type": "shell_call", "action": {"commands": ["ls"], "timeout_ms": None}},
            [{"stdout": "a", "exit_code": 2}],
            {
                "output": [
                    {"stdout": "a", "stderr": "", "outcome": {"type": "exit", "exit_code": 2}}
                ]
            },
        ),
        (
            {"type": "local_shell"},
            {"type": "local_shell_call", "action": {"command": ["ls"]}},
            "a",
            {"id": "c", "output": "a"},
        ),
        (
            {"type": "apply_patch"},
            {"type": "apply_patch_call", "operation": {"type": "delete_file", "path": "a"}},
            "gone",
            {"status": "completed"},
        ),
        (
            {"type": "computer"},
            {"type": "computer_call", "action": {"type": "wait"}, "pending_safety_checks": []},
            SCREEN,
            {"output": {"type": "computer_screenshot", "image_url": SCREEN.url}},
        ),
        (
            {"type": "tool_search", "execution": "client"},
            {"type": "tool_search_call", "execution": "client", "arguments": {"goal": "x"}},
            [],
            {"type": "tool_search_output", "tools": []},
        ),
    ],
)
@pytest.mark.parametrize("declines", [False, True])
async def test_a_built_in_with_a_handler(responses, vendor, fields, result, expected, declines):
    @tool(vendor=vendor)
    async def handler(**arguments):
        if declines:
            raise ToolError("Not now.")
        return result

    outcome = await play(responses, [item(fields | {"call_id": "c"}), DONE], tools=[handler])
    assert (outcome.ok, len(outcome.receipts)) == (True, not declines)
    assert responses.requests[0].body["tools"] == [vendor]
    answer, *notes = map(accepted, responses.requests[1].history[2:])
    if not declines:
        assert answer | expected == answer
    elif vendor["type"] != "tool_search":
        assert "Not now." in json.dumps([answer, notes])


async def test_safety_checks_need_a_person(responses):
    @tool(vendor={"type": "computer"})
    def screen(actions: list[dict], **more):
        return SCREEN

    checks = [{"id": "s1", "code": "malicious_instructions"}]
    fields = {
        "type": "computer_call",
        "call_id": "c",
        "actions": [],
        "pending_safety_checks": checks,
    }
    responses.play([item(fields | {"action": {"type": "wait"}}), DONE])
    agent = responses.agent(tools=[screen], done_when=[receipt(screen)])
    waiting = await agent.run("Go.")
    assert (await agent.resume(waiting.run_id, approve=[waiting.waiting[0].id])).ok
    assert responses.requests[1].history[-1]["acknowledged_safety_checks"] == checks


async def test_the_editor_and_a_toolset_on_messages(messages):
    @tool(vendor={"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"})
    def edit(command: str, path: str, **more):
        return f"{command} {path}"

    @tool(vendor={"type": "computer_toolset_20260801"})
    def computer(action: str, input: dict):
        return f"{action} {input}"

    click = {
        "type": "tool_use",
        "id": "t",
        "name": "key",
        "toolset_name": "computer",
        "input": {"a": 1},
    }
    script = [call("str_replace_based_edit_tool", command="view", path="a") + item(click), DONE]
    await play(messages, script, tools=[edit, computer])
    assert messages.requests[1].results == ["view a", "key {'a': 1}"]
    assert messages.requests[1].history[1]["content"][1] == click
    assert messages.requests[1].history[2]["content"][1]["toolset_name"] == "computer"


def test_a_handler_for_a_tool_that_the_server_runs_is_refused(messages):
    with pytest.raises(UsageError, match="clients do not run"):
        messages.agent(tools=[tool(vendor=SEARCH)(lambda: None)])


async def test_more_fields_for_a_declaration_and_beta_headers(messages, shop):
    deferred = tool(vendor={"defer_loading": True})(shop.pay)
    settings = {"headers": {"Anthropic-Beta": "a"}, "params": {"betas": ["b"]}}
    await play(messages, [DONE], tools=[deferred], **settings)
    request = messages.requests[0]
    assert (request.body["tools"][0]["defer_loading"], request.body["tools"][0]["name"]) == (
        True,
        "pay",
    )
    assert (request.headers["anthropic-beta"], "betas" in request.body) == ("a,b", False)


async def test_a_tool_from_a_raw_schema(model):
    @tool(schema={"type": "object", "properties": {"to-whom": {"enum": ["Ann"]}}}, name="send")
    def handler(ctx: Context[None], **arguments):
        return arguments

    bad = call("send", {"to-whom": "Bob"}) + call("send", ctx=1)
    outcome = await play(model, [bad + call("send", {"to-whom": "Ann"}), DONE], tools=[handler])
    assert [call.state for call in outcome.calls] == ["invalid"] * 2 + ["succeeded"]
    assert outcome.receipts[0].result == {"to-whom": "Ann"}


def test_a_reference_in_a_schema_is_never_fetched(chat):
    linked = tool(name="send", schema={"properties": {"link": {"$ref": f"{chat.base_url}/s"}}})
    with pytest.raises(UsageError, match="which is not in it"):
        chat.agent(tools=[linked(lambda **_: None)])
    assert chat.other_requests == []
