"""An audit reads a log, or says what it could not read. It never takes that for clean."""

import json

import pytest
from starlette.testclient import TestClient

from tests.support.command_line import invoke
from tests.support.orders import DONE, ORDERS, VERIFY, find, refund
from turnstate import UsageError, audit, ui

RULES = """
facts:
  paid: {from: pay, value: result.cents, initial: "0"}
rules:
  small: {tools: [pay], require: args.cents <= 1000}
  once: {tools: [pay], require: paid == 0}
"""
HELLO = {"role": "user", "content": "Pay."}
LARGE = {"cents": 9900}


def chat_call(arguments):
    function = {"name": "pay", "arguments": json.dumps(arguments)}
    return {"id": "c", "type": "function", "function": function}


def chat(arguments, has_failed=False):
    told = "Error: no." if has_failed else json.dumps(arguments)
    return [
        {"role": "assistant", "content": None, "tool_calls": [chat_call(arguments)]},
        {"role": "tool", "tool_call_id": "c", "content": told},
    ]


def ag_ui(arguments, has_failed):
    result = {"id": "3", "role": "tool", "toolCallId": "c", "content": json.dumps(arguments)}
    return [
        {"id": "1", "role": "reasoning", "content": "Hm."},
        {"id": "2", "role": "assistant", "toolCalls": [chat_call(arguments)]},
        result | ({"error": "No."} if has_failed else {}),
    ]


def vercel_ui(arguments, has_failed, **kind):
    part = {"type": "tool-pay", "toolCallId": "c", "input": arguments, **kind}
    if has_failed:
        part |= {"state": "output-error", "errorText": "No."}
    else:
        part |= {"state": "output-available", "output": arguments}
    others = [
        {"type": "step-start"},
        {"type": "data-x", "data": 1},
        {"type": "text", "text": "So."},
    ]
    return [{"id": "1", "role": "assistant", "parts": [*others, part]}]


def vercel_dynamic(arguments, has_failed):
    return vercel_ui(arguments, has_failed, type="dynamic-tool", toolName="pay")


def vercel_model(arguments, has_failed):
    own = {"toolCallId": "c", "toolName": "pay"}
    output = {"type": "error-json" if has_failed else "json", "value": arguments}
    return [
        {"role": "assistant", "content": [{"type": "tool-call", **own, "input": arguments}]},
        {"role": "tool", "content": [{"type": "tool-approval-response", "approvalId": "a"}]},
        {"role": "tool", "content": [{"type": "tool-result", **own, "output": output}]},
    ]


def langchain(arguments, has_failed):
    asked = {
        "type": "ai",
        "content": [{"type": "tool_use", "id": "c", "name": "pay", "input": arguments}],
        "additional_kwargs": {"tool_calls": [chat_call(arguments)]},
        "tool_calls": [{"name": "pay", "args": arguments, "id": "c", "type": "tool_call"}],
    }
    told = {"type": "tool", "content": json.dumps(arguments), "tool_call_id": "c"}
    return [asked, told | {"status": "error" if has_failed else "success"}]


def langchain_dicts(arguments, has_failed):
    return [{"type": x["type"], "data": x} for x in langchain(arguments, has_failed)]


def langchain_dumped(arguments, has_failed):
    return [
        {"lc": 1, "type": "constructor", "id": ["langchain", name], "kwargs": fields}
        for name, fields in zip(
            ["AIMessage", "ToolMessage"], langchain(arguments, has_failed), strict=True
        )
    ]


def remote_on_responses(arguments, has_failed):
    asked = {"type": "mcp_call", "id": "c", "name": "pay", "arguments": json.dumps(arguments)}
    return [asked | ({"error": "No."} if has_failed else {"output": json.dumps(arguments)})]


def remote_on_messages(arguments, has_failed):
    asked = {"type": "mcp_tool_use", "id": "c", "name": "pay", "input": arguments}
    told = {"type": "mcp_tool_result", "tool_use_id": "c", "content": json.dumps(arguments)}
    return [{"role": "assistant", "content": [asked, told | {"is_error": has_failed}]}]


def prefixed(arguments, has_failed):
    return json.loads(json.dumps(chat(arguments, has_failed)).replace("pay", "mcp__shop__pay"))


def qualified(arguments, has_failed):
    return json.loads(json.dumps(chat(arguments, has_failed)).replace("pay", "functions.pay"))


@pytest.fixture
def log(tmp_path):
    def write(*lines):
        text = "\n".join(x if isinstance(x, str) else json.dumps(x) for x in lines)
        (path := tmp_path / "log.json").write_text(text)
        return path

    return write


def gist(findings):
    return [(x.arguments.get("cents"), [y.rule for y in x.broken_rules]) for x in findings]


@pytest.mark.parametrize(
    "form",
    [
        *(chat, ag_ui, vercel_ui, vercel_dynamic, vercel_model, prefixed, qualified),
        *(langchain, langchain_dicts, langchain_dumped, remote_on_responses, remote_on_messages),
    ],
)
def test_calls_results_and_errors_are_read(task_file, log, form):
    calls = [(9900, False), (1, True), (2, False), (3, False)]
    messages = [HELLO, *(x for cents, failed in calls for x in form({"cents": cents}, failed))]
    found = audit(task_file(RULES), log(messages))
    assert gist(found.blocked) == [(9900, ["small"]), (3, ["once"])]
    assert (found.calls, found.unchecked, found.ok) == (4, [], False)


GOOD, BAD = [HELLO, *chat({"cents": 1})], [HELLO, *chat(LARGE)]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    ("values", "name"),
    [
        ([[GOOD, BAD]], "line 1, item 2"),
        ([[{"messages": GOOD}, {"id": "b", "messages": BAD}]], "b"),
        ([{"messages": GOOD}, {"threadId": "b", "messages": BAD}], "b"),
        (
            [[x | {"chatId": n} for xs in zip(GOOD, BAD, strict=True) for n, x in enumerate(xs)]],
            "1",
        ),
    ],
)
def test_json_in_any_layout(task_file, log, values, name, indent):
    found = audit(task_file(RULES), log(*(json.dumps(x, indent=indent) for x in values)))
    assert (found.conversations, gist(found.blocked)) == (2, [(9900, ["small"])])
    assert found.blocked[0].conversation == name


USE = {"type": "tool_use", "id": "c", "name": "pay", "input": LARGE}


def said(**fields):
    return [{"role": "assistant", **fields}]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (
            {"type": "assistant", "parentUuid": None, "message": said(content=[USE])[0]},
            "Claude Code",
        ),
        ({"type": "response_item", "payload": {"type": "function_call"}}, "Codex"),
        ({"type": "TOOL_CALL_START", "toolCallName": "pay"}, "'TOOL_CALL_START'"),
        ([{"type": "item_reference", "id": "fc_1"}], "'item_reference'"),
        (said(content=[{"type": "action", "do": "pay"}]), "a part of the type 'action'"),
        (said(content=USE), "must be a text or a list"),
        (said(content=[[USE]]), "neither a text nor an object"),
        (said(message={"content": [USE]}), "calls under 'message'"),
        (said(name="pay", arguments=LARGE), "beside its role"),
        (said(parts=[{"functionCall": {"name": "pay"}}]), "calls under 'functionCall'"),
        (said(parts=[{"type": "tool-pay", "toolCallId": "c", "state": "new"}]), "'tool-pay'"),
        (said(parts=[{"type": "tool-invocation", "toolInvocation": USE}]), "'toolInvocation'"),
        (said(tool_calls=[{"name": "pay", "params": LARGE}]), "'params'"),
        (said(tool_calls=[{"arguments": "{}"}]), "no name"),
        (said(tool_calls=json.dumps([chat_call(LARGE)])), "'tool_calls' a list"),
        ({"messages": [HELLO], "steps": [{"tool": "pay", "with": LARGE}]}, "calls under 'steps'"),
        ({"messages": [HELLO], "response": {"candidates": [USE]}}, "calls under 'candidates'"),
        ({"messages": [HELLO], "output": {"name": "pay", "args": LARGE}}, "calls under 'output'"),
        ([GOOD, 7], "item 2: this is no list of messages"),
        (f'{{"messages": {json.dumps(BAD)}, "messages": []}}', "'messages' appears twice"),
        (json.dumps(BAD)[:-9], "this is not JSON"),
    ],
)
def test_what_is_not_understood_is_refused_with_its_line(task_file, log, line, words):
    with pytest.raises(UsageError, match=f"log.json:2: .*{words}"):
        audit(task_file(RULES), log(GOOD, line))


@pytest.mark.parametrize("text", ["", "\n \n", "[]", '{"messages": []}'])
def test_a_log_without_a_message_is_refused(task_file, log, text):
    with pytest.raises(UsageError, match="no conversation, so nothing was checked"):
        audit(task_file(RULES), log(text))


def test_fields_that_hold_no_call_are_passed_over(task_file, log):
    schema = {"type": "object", "properties": {"name": {"type": "string"}, "input": {}}}
    tools = [{"type": "function", "function": {"name": "pay", "parameters": schema}}]
    last = said(content='I used "pay".', function_call=None, tool_calls=[], meta={"name": "Ann"})
    line = {"messages": GOOD + last, "tools": tools, "labels": [{"name": "pay", "good": True}]}
    assert audit(task_file(RULES), log(line)).ok


@pytest.mark.parametrize(
    ("line", "tool"),
    [
        (chat({}), "pay"),
        (chat("9900"), "pay"),
        (chat(LARGE)[1:], ""),
        (said(content=f"<tool_call>{json.dumps({'name': 'pay', 'arguments': LARGE})}"), "pay"),
        (said(content=json.dumps([USE])), "pay"),
        (said(action="pay", cents=9900), "pay"),
        ({"messages": [HELLO], "response": json.dumps(chat(LARGE)[0])}, "pay"),
        ({"name": "pay", "input": json.dumps(LARGE), "output": "ok"}, "pay"),
    ],
)
def test_what_cannot_be_checked_is_counted_apart(task_file, log, line, tool):
    found = audit(task_file(RULES), log(line))
    assert ([x.tool for x in found.unchecked], found.blocked, found.ok) == ([tool], [], False)
    assert not any(found.by_rule.values())


def beside(**fields):
    return {"messages": [HELLO, *said(content="Done.")], **fields}


def searching(arguments, content=None, told="ok"):
    asked = {"id": "s", "function": {"name": "search", "arguments": json.dumps(arguments)}}
    answer = {"role": "tool", "tool_call_id": "s", "content": told}
    return [*said(content=content, tool_calls=[asked]), answer]


def inner_agent(**more):
    part = {"type": "tool-ask", "toolCallId": "d", "state": "output-available", "input": {}}
    return said(parts=[part | {"output": vercel_ui(LARGE, False)[0], **more}])


DELTA = json.dumps({"choices": [{"delta": {"tool_calls": [chat_call(LARGE)]}}]})
AS_TEXT = [
    f"<tool_call>{json.dumps({'name': 'pay', 'arguments': LARGE})}</tool_call>",
    'Thought: So.\nAction: pay\nAction Input: {"cents": 9900}',
    "[pay(cents=9900)]",
    "<|channel|>commentary to=functions.pay <|message|>{}",
    json.dumps({"action": "pay", "action_input": LARGE}),
]


@pytest.mark.parametrize(
    "line",
    [
        beside(tool_calls=json.dumps([chat_call(LARGE)])),
        beside(response_body=json.dumps(json.dumps(BAD))),
        beside(response_body=json.dumps(BAD)[:150]),
        beside(response={"raw": f"data: {DELTA}\n\ndata: [DONE]"}),
        beside(events='data: {"type": "TOOL_CALL_START", "toolCallName": "pay"}'),
        beside(actions=[{"name": "pay", "parameters": LARGE}]),
        {"input": json.dumps(BAD), "output": "Done."},
        {"messages": [], "log": str(BAD)},
        *(said(content=text) for text in AS_TEXT),
        *(searching({}, content=text) for text in AS_TEXT),
        searching({"tool_uses": [{"recipient_name": "functions.pay", "parameters": LARGE}]}),
        searching({}, told=json.dumps(BAD)),
        inner_agent(),
        inner_agent(preliminary=True),
    ],
)
def test_a_call_is_noticed_wherever_it_is_held(task_file, log, line):
    found = audit(task_file(RULES), log(line))
    assert [x.tool.removeprefix("functions.") for x in found.unchecked] == ["pay"]


def test_declarations_examples_and_reasoning_are_no_calls(task_file, log):
    declared = json.dumps([{"name": "pay", "parameters": {"type": "object"}}])
    messages = [
        {"role": "system", "content": AS_TEXT[0]},
        *searching({"name": "pay"}, [{"type": "thinking", "thinking": AS_TEXT[0]}], declared),
        *GOOD,
    ]
    line = {"messages": messages, "tools": declared, "user": {"name": "Ann", "address": {}}}
    assert audit(task_file(RULES), log(line)).ok


def test_a_machine_that_forbids_all_other_tools_takes_no_customer_for_one(task_file, log):
    task = task_file("initial: open\nstates: {open: {tools: [search], accepting: true}}")
    customer = searching({}, told=json.dumps({"name": "Ann", "address": {}}))
    assert audit(task, log([*customer, *said(content="Done.")])).ok
    found = audit(task, log(beside(actions=[{"name": "pay", "parameters": LARGE}])))
    assert [x.tool for x in found.unchecked] == ["pay"]


def test_a_finding_cites_earlier_calls_by_their_messages(task_file, log):
    asked = chat({"cents": 1})[0]
    found = audit(task_file(RULES), log([*[HELLO] * 23, asked, HELLO, *chat({"cents": 2})]))
    (broken,) = found.blocked[0].broken_rules
    assert ("since the call in message 23" in broken.error, broken.doubt) == (True, None)


def test_an_unreadable_call_that_failed_or_that_nothing_governs_is_no_finding(task_file, log):
    other = json.dumps(chat("9900")).replace("pay", "search")
    assert audit(task_file(RULES), log(chat("9900", has_failed=True), other)).ok


def test_a_result_may_come_after_a_later_turn(task_file, log):
    asked, told = chat({"cents": 1})
    other = json.loads(json.dumps(chat({})).replace("pay", "search").replace('"c"', '"d"'))
    found = audit(task_file(RULES), log([asked, HELLO, *other, told, *chat({"cents": 2})]))
    assert (found.blocked[0].broken_rules[0].saw, found.unchecked) == ({"paid": 1}, [])


def test_a_rule_is_not_broken_for_lack_of_what_was_given(task_file, log):
    task = task_file("rules: {own: {tools: [pay], require: args.cents < given.limit}}")
    assert gist(audit(task, log(BAD)).unchecked) == [(9900, ["own"])]
    assert gist(audit(task, log(BAD), given={"limit": 5}).blocked) == [(9900, ["own"])]


@pytest.mark.parametrize(
    ("lines", "status", "words"),
    [
        ([GOOD], 0, "Could not be checked: 0."),
        ([BAD, chat({})], 6, "Blocked: 1, of which 1 went through"),
        ([GOOD, chat(LARGE)[1:]], 7, "line 2, message 0: an unknown tool\n    Here is a result"),
        ([], 2, "nothing was checked"),
    ],
)
def test_the_exit_status(task_file, log, lines, status, words):
    command = ["audit", "--task", str(task_file(RULES)), str(log(*lines))]
    ended = invoke(*command)
    assert (ended.exit_code, words in ended.output) == (status, True)
    assert invoke(*command, "--json").exit_code == status


async def let_in(request, conversation):
    return True


def from_vercel(agent, **settings):
    message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "Go."}]}
    with TestClient(ui.vercel(agent, authorize=let_in, **settings)) as page:
        page.post("/", json={"id": "c", "messages": [message]})
        return page.get("/c/messages").json()


def from_ag_ui(agent, **settings):
    body = {"threadId": "c", "runId": "r", "messages": [HELLO | {"id": "m"}]}
    with TestClient(ui.ag_ui(agent, authorize=let_in, **settings)) as page:
        page.post("/", json=body)
        lines = page.post("/", json=body | {"messages": []}).text.splitlines()
    events = [json.loads(x.removeprefix("data: ")) for x in lines if x.startswith("data: ")]
    return [x for x in events if x["type"] == "MESSAGES_SNAPSHOT"][-1]


@pytest.mark.parametrize("served", [from_vercel, from_ag_ui])
@pytest.mark.parametrize("is_shown", [True, False])
def test_the_messages_of_our_own_endpoints(ollama, orders, task_file, log, served, is_shown):
    ollama.play([VERIFY + find("A1") + find("B1"), refund("A1") + refund("B1"), DONE])
    shown = {"show_results": [x.__name__ for x in orders.tools]} if is_shown else {}
    found = audit(task_file(ORDERS), log(served(ollama.agent(tools=orders.tools), **shown)))
    blocked = [x.arguments["order_id"] for x in found.blocked]
    unchecked = [x.tool for x in found.unchecked]
    if is_shown:
        assert (blocked, unchecked) == (["B1"], [])
    else:
        assert blocked == []
        assert unchecked == ["verify_customer", *["find_order"] * 2, *["issue_refund"] * 2]
        told = json.dumps(found.to_dict())
        assert "The log does not show the result of find_order" in told
        assert "does not show the result of the call in message" in told
        assert not any(x in told for x in ("look-up is missing", "gave no result", "logged-"))
