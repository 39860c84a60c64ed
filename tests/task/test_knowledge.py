"""What rules know when a receipt is odd, repeated, old, or an inner agent's."""

import asyncio
import json
from typing import Annotated

import pytest
from pydantic import AfterValidator

from tests.support.orders import DONE, fates
from turnstate import UsageError, audit, receipt, tool
from turnstate.testing import ScriptedModel, call, say

Id = Annotated[str, AfterValidator(str.upper)]
ONCE = """
facts:
  refunded: {from: refund, key: args.order_id, value: "true"}
rules:
  once: {tools: [refund, ship], require: "!(args.order_id in refunded)"}
"""
VERIFY_FIRST = """
initial: a
states: {a: {accepting: true, tools: [verify]}, b: {accepting: true, tools: [refund]}}
transitions: [{source: a, trigger: verify, dest: b}]
"""
REFUND, ASK = call("refund", order_id="a1"), call("ask", prompt="Do it.")


def refunding(**options):
    @tool(**options)
    def refund(order_id: Id, cents: int = 1):
        return "refunded"

    return refund


def ship(order_id: Id):
    return "shipped"


@tool(once="user")
def verify(user: str = "ann"):
    return "verified"


def screen(order_id: str = "A1", risk: int | str = 0):
    return {"risk": risk}


@pytest.fixture
def inner():
    with ScriptedModel("chat") as model:
        yield model


async def blocked(task, store):
    return [finding.tool for finding in (await asyncio.to_thread(audit, task, store)).blocked]


@pytest.mark.parametrize(
    ("key", "require", "other_order"),
    [
        (", key: args.order_id", "!(args.order_id in odd) || odd[args.order_id] != 1", "succeeded"),
        (", key: args.order_id", "!odd.exists(id, id == args.order_id)", "forbidden"),
        ("", "!has(facts.odd) || odd != 1", "forbidden"),
        ("", "args.order_id == 'B2' || !has(facts.odd)", "succeeded"),
    ],
)
async def test_what_is_in_doubt_is_not_taken_for_absent(chat, task_file, key, require, other_order):
    task = task_file(
        f"facts: {{odd: {{from: screen, value: result.missing{key}}}}}\n"
        f'rules: {{only: {{tools: [ship], require: "{require}"}}}}'
    )
    chat.play([call(screen), call(ship, order_id="A1"), call(ship, order_id="B2"), DONE])
    outcome = await chat.agent(tools=[screen, ship], task=task).run("Go.")
    assert fates(outcome) == ["succeeded", "forbidden", other_order]
    assert "in doubt" in (error := outcome.calls[1].broken_rules[0].error) and "missing" in error


@pytest.mark.parametrize(
    ("per", "require"),
    [
        ("", "states.risk != 'frozen'"),
        ("per: order_id", "!(args.source in states.risk) || states.risk[args.source] != 'frozen'"),
    ],
)
@pytest.mark.parametrize("order", ["A1", 7])
@pytest.mark.parametrize(
    ("risk", "fate"), [(1, "succeeded"), (99, "forbidden"), ("x", "forbidden")]
)
async def test_a_rule_on_a_state(chat, task_file, per, require, order, risk, fate):
    def look(order_id: int | str, risk: int | str) -> dict:
        return {"risk": risk}

    def merge(source: int | str):
        return "merged"

    task = task_file(f"""
        name: risk
        {per}
        initial: fine
        tools: [look{"" if per else ", merge"}]
        states: {{fine: {{accepting: true}}, frozen: {{accepting: true}}}}
        transitions: [{{source: fine, trigger: look, when: result.risk > 50, dest: frozen}}]
        rules: {{only: {{tools: [merge], require: "{require}"}}}}
    """)
    chat.play([call(look, order_id=order, risk=risk), call(merge, source=order), DONE])
    assert fates(await chat.agent(tools=[look, merge], task=task).run("Go."))[1] == fate


async def test_a_receipt_that_inner_runs_repeat_counts_once(chat, inner, task_file, tmp_path):
    task = task_file("""
        facts: {count: {from: verify, value: count + 1, initial: "0"}}
        rules: {only: {tools: [ship], require: count == 1}}
    """)
    inner.play([call(verify), call(ship, order_id="A"), DONE] * 2)
    chat.play([call(verify), ASK, call("ask", prompt="Again."), call(ship, order_id="B"), DONE])
    tools = [verify, ship, inner.agent(tools=[verify, ship]).as_tool("ask", "Ask.")]
    outcome = await chat.agent(tools=tools, task=task, store=tmp_path / "r.db").run("Go.")
    assert fates(outcome) == ["succeeded"] * 4
    assert [request.results[-1] for request in inner.requests[2::3]] == ["shipped"] * 2
    assert await blocked(task, tmp_path / "r.db") == []


@pytest.mark.parametrize("first", [REFUND, ASK], ids=["own", "inner"])
async def test_a_new_rule_knows_the_writes_before_it(chat, inner, task_file, tmp_path, first):
    inner.play([REFUND, DONE])
    chat.play([first, DONE, REFUND, DONE])
    tools = [refunding(), ship, inner.agent(tools=[refunding()]).as_tool("ask", "Ask.")]
    settings = {"tools": tools, "store": tmp_path / "r.db"}
    await chat.agent(**settings).run("Go.", conversation="c")
    again = await chat.agent(**settings, task=task_file(ONCE)).run("Again.", conversation="c")
    assert fates(again) == ["forbidden"]


async def test_a_repeat_on_a_branch_sets_facts_with_validated_arguments(chat, task_file, tmp_path):
    chat.play([DONE, REFUND, DONE, REFUND, call(ship, order_id="A1"), DONE])
    tools = [refunding(once="order_id"), ship]
    agent = chat.agent(tools=tools, task=task_file(ONCE), store=tmp_path / "r.db")
    first = await agent.run("Hello.", conversation="c")
    await agent.run("Go.", conversation="c")
    assert fates(await agent.run("Go.", after=first)) == ["repeated", "forbidden"]


async def test_an_approval_covers_only_the_rules_that_were_shown(chat, task_file):
    task = task_file("""
        facts: {total: {from: refund, value: total + args.cents, initial: "0"}}
        rules:
          big: {tools: [refund], require: args.cents <= 100, else: approval}
          daily: {tools: [refund], require: total + args.cents <= 1000, else: approval}
    """)
    both = call("refund", order_id="A", cents=600) + call("refund", order_id="B", cents=600)
    chat.play([both, DONE])
    agent = chat.agent(tools=[refunding()], task=task)
    asked = await agent.run("Go.")
    for _ in range(2):
        outcome = await agent.resume(asked.run_id, approve=[each.id for each in asked.waiting])
        assert fates(outcome) == ["succeeded", "awaiting_approval"]
    (second,) = outcome.waiting
    assert [broken.rule for broken in second.broken_rules] == ["big", "daily"]
    assert fates(await agent.resume(asked.run_id, approve=[second.id])) == ["succeeded"] * 2


async def test_nobody_is_asked_about_a_call_that_an_earlier_one_has_ruled_out(chat, task_file):
    @tool(approval=True)
    def email():
        return "sent"

    @tool(approval=True)
    def ship(order_id: Id):
        return "shipped"

    chat.play([REFUND + call(email) + call(ship, order_id="a1"), DONE])
    outcome = await chat.agent(tools=[refunding(), email, ship], task=task_file(ONCE)).run("Go.")
    assert fates(outcome) == ["succeeded", "awaiting_approval", "forbidden"]


async def test_what_is_given_does_not_reach_the_model(chat, inner, task_file):
    outer = task_file("""
        facts:
          who: {from: verify, value: given.user}
          risks: {from: screen, key: args.order_id}
        rules: {only: {tools: [ship], require: "risks[who].risk == 0"}}
    """)
    own = task_file("""
        initial: a
        states: {a: {tools: [screen]}, b: {accepting: true}}
        transitions: [{source: a, trigger: screen, when: "result[given.user]", dest: b}]
    """)
    inner.play([call(screen), DONE])
    chat.play([call(verify), call(ship, order_id="A"), ASK, DONE])
    tools = [verify, screen, ship, inner.agent(tools=[screen], task=own).as_tool("ask", "Ask.")]
    outcome = await chat.agent(tools=tools, task=outer).run("Go.", given={"user": "SECRET"})
    assert fates(outcome) == ["succeeded", "forbidden", "errored"]
    assert "SECRET" not in json.dumps(chat.requests[-1].body)


async def test_the_look_up_that_is_named_is_the_one_that_is_missing(chat, task_file):
    task = task_file("""
        facts:
          risks: {from: screen, key: args.order_id}
          sent: {from: ship, key: args.order_id, value: args}
        rules:
          only:
            tools: [ship]
            require: "risks[args.order_id].risk == 0 && sent.all(id, sent[id].order_id != 'X')"
    """)
    chat.play([call(ship, order_id="A"), DONE])
    await chat.agent(tools=[screen, ship], task=task).run("Go.")
    told = 'Not run: A look-up is missing. This must succeed first: screen, for "A".'
    assert chat.requests[-1].results == [told]


async def test_an_inner_agent_does_nothing_once_it_has_ended_the_task(chat, inner, task_file):
    task = task_file("""
        initial: a
        states: {a: {tools: [verify, ask]}, b: {accepting: true, ends: true}}
        transitions: [{source: a, trigger: verify, dest: b}]
    """)
    inner.play([call(verify), call(ship, order_id="A"), DONE])
    chat.play([ASK, DONE])
    tools = [inner.agent(tools=[verify, ship]).as_tool("ask", "Ask.")]
    assert (await chat.agent(tools=tools, task=task).run("Go.")).ok
    assert inner.requests[-1].results[-1].startswith("Not run: The task has ended.")


async def test_a_long_table_is_read_like_a_short_one(chat, task_file):
    def rows() -> list[dict]:
        return [{"id": f"A{number}", "risk": number} for number in range(200)]

    task = task_file("""
        facts: {risks: {from: rows, each: result, key: item.id, when: "!(item.id in risks)"}}
        rules:
          low: {tools: [ship], require: "risks[args.order_id].risk < 150 && size(risks) == 200"}
          listed: {tools: [ship], require: args.order_id in risks}
    """)
    chat.play([call(rows), *(call(ship, order_id=x) for x in ("A149", "A150", "B")), DONE])
    outcome = await chat.agent(tools=[rows, ship], task=task).run("Go.")
    broken = [[x.rule for x in each.broken_rules] for each in outcome.calls[1:]]
    assert broken == [[], ["low"], ["low", "listed"]]


@pytest.mark.parametrize(
    ("script", "checks"),
    [
        ([call(verify), say("Which order?"), REFUND, DONE], [receipt("refund")]),
        ([call(verify), DONE, call(verify), REFUND, DONE], []),
    ],
    ids=["question", "repeat"],
)
async def test_an_audit_allows_what_the_run_allowed(chat, task_file, tmp_path, script, checks):
    chat.play(script)
    task, store = task_file(VERIFY_FIRST), tmp_path / "r.db"
    agent = chat.agent(tools=[verify, refunding()], task=task, store=store, done_when=checks)
    await agent.run("Go.", conversation="c")
    assert fates(await agent.run("A1.", conversation="c"))[-1] == "succeeded"
    assert await blocked(task, store) == []


def asking(name, **more):
    calls = [{"id": "c", "function": {"name": name, "arguments": '{"order_id": "A"}'}}]
    return {"role": "assistant", "tool_calls": calls, **more}


def answered(name, **more):
    return [asking(name, **more), {"role": "tool", "tool_call_id": "c", "content": "ok", **more}]


HELLO = {"role": "user", "content": "Hello."}


@pytest.mark.parametrize(
    "lines",
    [
        [{"messages": [HELLO], "choices": [{"message": asking("refund")}]}],
        [{"messages": [HELLO], "response": {"choices": [{"message": asking("refund")}]}}],
        [{"messages": [HELLO], "response": asking("refund")}],
        [*answered("verify", session_id=1), *answered("refund", session_id=2)],
    ],
)
def test_no_call_of_a_log_escapes_an_audit(task_file, tmp_path, lines):
    (path := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert [finding.tool for finding in audit(task_file(VERIFY_FIRST), path).blocked] == ["refund"]


def test_each_message_of_a_log_may_have_its_time(task_file, tmp_path):
    lines = [x for year in (2020, 2022) for x in answered("ship", now=f"{year}-01-01T00:00:00Z")]
    (path := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, lines)))
    task = task_file("rules: {only: {tools: [ship], require: now.getFullYear() < 2021}}")
    assert [finding.place for finding in audit(task, path).blocked] == [2]


@pytest.mark.parametrize(
    "fields",
    [{"function_call": {"name": "refund"}}, {"content": [{"toolUse": {"name": "refund"}}]}],
)
def test_calls_that_cannot_be_read_are_not_taken_for_none(task_file, tmp_path, fields):
    (path := tmp_path / "log.jsonl").write_text(json.dumps([{"role": "assistant", **fields}]))
    with pytest.raises(UsageError, match="jsonl:1: message 0: it has calls under"):
        audit(task_file(VERIFY_FIRST), path)


def test_a_role_that_is_not_known_is_refused(task_file, tmp_path):
    (path := tmp_path / "log.jsonl").write_text(json.dumps([asking("refund", role="Assistant")]))
    with pytest.raises(UsageError, match="the role 'Assistant'"):
        audit(task_file(VERIFY_FIRST), path)


async def test_an_accent_that_an_editor_has_split(chat, task_file):
    chat.play([call(ship, order_id="\u00c5"), DONE])
    task = task_file("rules: {only: {tools: [ship], require: args.order_id != 'A\u030a'}}")
    assert fates(await chat.agent(tools=[ship], task=task).run("Go.")) == ["forbidden"]
