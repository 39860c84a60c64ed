"""An audit says what a live run would have done."""

import json

import pytest

from tests.support.command_line import invoke
from tests.support.orders import DONE, ORDERS, VERIFY, find, refund
from turnstate import Conversations, Runs, UsageError, audit
from turnstate.testing import ScriptedModel, call, cut, http_error, refuse, say, truncate

SCRIPT = [
    *(VERIFY + find("A1") + find("B1"), DONE),
    *(refund("B1") + refund("A1", 20000) + refund("A2"), call("issue_refund", "{"), DONE),
    *(refund("A1", 5), DONE),
]
BLOCKED = [("B1", ["own_order"]), ("A2", [None, "own_order", "in_time"]), ("A1", [None])]


def gist(findings):
    return [(x.arguments["order_id"], [y.rule for y in x.broken_rules]) for x in findings]


async def talk(model, orders, **settings):
    model.play(SCRIPT)
    agent = model.agent(tools=orders.tools, **settings)
    return [await agent.run("Go.", conversation="c") for _ in range(3)][-1]


async def test_a_file_in_each_protocols_format(model, orders, task_file, tmp_path):
    history = (await talk(model, orders)).history
    lines = [json.dumps({"id": "x", model.wire.history_field: history}), "", json.dumps(history)]
    (path := tmp_path / "past.jsonl").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    found = audit(task_file(ORDERS), path)
    assert (gist(found.blocked), gist(found.approvals)) == (BLOCKED * 2, [("A1", ["small"])] * 2)
    assert (found.conversations, found.calls) == (2, 14)
    assert [x.conversation for x in found.approvals] == ["x", "line 3"]
    assert found.by_rule == {
        "orders.own_order": 4,
        "orders": 4,
        "orders.in_time": 2,
        "orders.small": 2,
    }
    path.write_text("\n".join(map(json.dumps, history)))
    assert gist(audit(task_file(ORDERS), path).blocked) == BLOCKED


async def test_a_store(chat, orders, task_file, durable):
    last = await talk(chat, orders, store=durable, name="clerk")
    ran, first = list(orders.refunded), (await Conversations(durable).get("c")).runs[0]
    await Runs(durable).delete(first.run_id)
    found = audit([task_file(ORDERS)], durable)
    assert (gist(found.blocked), found.conversations, orders.refunded) == (BLOCKED, 1, ran)
    assert (found.blocked[-1].run_id, found.blocked[-1].place) == (last.run_id, last.calls[0].id)
    with pytest.raises(UsageError, match="no conversation of an agent named 'other'"):
        audit(task_file(ORDERS), durable, agent="other")


async def test_the_calls_of_inner_agents_count(chat, ollama, orders, task_file, durable):
    chat.play([VERIFY + call("helper", prompt="Go.") + refund("A1"), DONE])
    ollama.play([find("A1") + refund("A1") + refund("A2"), DONE])
    tools = [*orders.tools, ollama.agent(tools=orders.tools).as_tool("helper")]
    await chat.agent(tools=tools, store=durable).run("Go.")
    assert gist(audit(task_file(ORDERS), durable).blocked) == BLOCKED[1:]


async def test_the_command(ollama, orders, task_file, tmp_path):
    await talk(ollama, orders, store=(store := str(tmp_path / "runs.db")))
    files = [str(task_file(x)) for x in (ORDERS, "rules: {r: {tools: [typo], require: 'false'}}")]
    shown = invoke("audit", "--task", *files, store).stdout
    assert (
        'orders: rule own_order forbids it; it saw order.customer_id = "B", customer = "A"' in shown
    )
    assert "      2  orders.own_order" in shown
    assert "never called: typo" in shown
    assert shown.endswith(
        "Blocked: 3, of which 3 went through at the time. Held for a yes: 0. "
        "Held for approval: 1. Could not be checked: 0.\n"
    )
    assert (
        len(json.loads(invoke("audit", "--task", files[0], store, "--json").stdout)["blocked"]) == 3
    )


def test_a_line_may_bring_its_time_and_what_was_given(task_file, tmp_path):
    asked = [{"type": "function_call", "call_id": "1", "name": "pay", "arguments": "{}"}]
    lines = [{"input": asked, "now": "2001-01-01T00:00:00Z", "given": {"ok": True}}, asked]
    (path := tmp_path / "past.jsonl").write_text("\n".join(map(json.dumps, lines)))
    task = task_file("rules: {r: {tools: pay, require: given.ok && now.getFullYear() == 2001}}")
    assert [x.conversation for x in audit(task, path).blocked] == ["line 2"]
    assert not audit(task, path, given={"ok": True}, now="2001-05-05T00:00:00+02:00").blocked


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"[]\n{", "past.jsonl:2: this is not JSON"),
        (b'[]\n{"id": 1}', "past.jsonl:2: this is no list of messages"),
        (b'{"messages": ["Hi"]}', "no list of messages"),
        (b'{"input": "Hi", "now": "2001-01-01"}', "with its zone"),
        ("[]".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(task_file, tmp_path, data, words):
    (path := tmp_path / "past.jsonl").write_bytes(data)
    with pytest.raises(UsageError, match=words):
        audit(task_file(ORDERS), path)


@pytest.mark.parametrize("last", [DONE, refuse(DONE), truncate(refund("A1")), http_error(400)])
async def test_a_stored_run_plays_again(model, orders, durable, last):
    model.play(
        [http_error(429), cut(say("Hm")), say("So.") + VERIFY + call("find_order", "{"), last]
    )
    outcome = await model.agent(tools=orders.tools, store=durable).run("Go.")
    with ScriptedModel.from_run(await Runs(durable).get(outcome.run_id)) as again:
        replayed = await again.agent(tools=orders.tools).run(outcome.prompt)
    assert (replayed.transcript[1].text, replayed.state) == ("So.", outcome.state)
    assert [x.dest for x in replayed.path] == [x.dest for x in outcome.path]


async def test_a_conversation_plays_again_under_new_rules(chat, orders, task_file, durable):
    await talk(chat, orders, store=durable)
    orders.refunded.clear()
    past = await Conversations(durable).get("c")
    with ScriptedModel.from_run(past, "messages") as model:
        agent = model.agent(tools=orders.tools, task=task_file(ORDERS.replace("10000", "99999")))
        for run in past.runs:
            assert (await agent.run(run.prompt, conversation="c")).ok
    assert orders.refunded == ["A1"]
