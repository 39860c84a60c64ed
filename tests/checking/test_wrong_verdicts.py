"""Policies on which a careless prover would say "proved" or "refuted", and be wrong."""

import json

import pytest

from tests.support.command_line import invoke
from turnstate.checking.verdicts import NOTHING_LOOSER

PAID = """
facts:
  paid: {from: pay, key: args.id, value: args.cents}
  order: {from: find}
rules: {small: {tools: [pay], require: args.cents <= 500}}
"""
ORDERS = """
per: id
initial: new
tools: [find]
states: {new: {accepting: true}, open: {accepting: true, tools: [pay]}}
transitions: [{source: new, trigger: find, dest: open}]
"""


def rule(require, scope="tools: [pay]"):
    return f'rules: {{r: {{require: "{require}", {scope}}}}}\n'


def promise(always, scope=""):
    return f'promises: [{{says: P, always: "{always}", {scope}}}]\n'


@pytest.fixture
def with_agent(write, tmp_path):
    """Check a file against the tools `find` and `pay`, and return the verdicts."""

    def with_agent(text, tools, seconds=20):
        (path := tmp_path / "clerk.py").write_text(
            "from typing import Annotated\nfrom pydantic import Field\n"
            f"from turnstate import Agent, tool\n{tools}\n"
            f"agent = Agent('chat:m', tools=[find, pay], task={write(text)!r})\n"
        )
        result = invoke("check", "--agent", f"{path}:agent", "--json", "--seconds", str(seconds))
        return {x["says"]: x["verdict"] for x in json.loads(result.stdout)["verdicts"]}

    return with_agent


BY_NUMBER = """
@tool(effect="read")
def find(id: int) -> dict: ...
def pay(id: int): ...
"""


@pytest.mark.parametrize(
    ("always", "verdict"),
    [
        ("paid['A'] <= 500", "proved"),
        ("!has(facts.order) || paid['A'] <= 500", "proved"),
        ("paid['A'] <= '500'", "refuted"),
        ("paid.A.cents <= 500", "refuted"),
        ("paid['A']", "refuted"),
        ("paid['A'] <= '500' || paid['B'] <= 500", "refuted"),
        ("size(paid) < 2 || paid['A'] <= '500'", "refuted"),
        ("sum(paid) <= 500", "refuted"),
        ("paid[[1]] <= 500", "refuted"),
        ("paid['A'] != '501'", "unknown"),
        ("paid.all(id, !(paid[id] in ['501']))", "unknown"),
        ("paid != 501", "unknown"),
        ("paid['A'] <= 500 || paid['A'] != '501'", "proved"),
    ],
)
def test_a_promise_is_not_proved_by_its_own_mistake(write, verdicts, always, verdict):
    assert verdicts(write(PAID + promise(always)))["P"] == verdict


@pytest.mark.parametrize(
    ("always", "scope", "verdict", "why"),
    [
        ("states.shop['A'] in ['new', 'open']", "", "proved", ""),
        ("states.shop != 'open'", "", "unknown", "may hold only because"),
        ("states.shop['A'] != 'opne'", "", "unknown", "is named 'opne'"),
        ("tool != 'pya' || args.cents < 5", "tools: [pay]", "unknown", "is named 'pya'"),
        ("!('bos' in roles)", "tools: [pay]", "unknown", "is named 'bos'"),
        ("'boss' in roles || args.cents <= 500", "tools: [pay]", "proved", ""),
        ("args.cents != '501'", "tools: [pay]", "unknown", "only with one of type string"),
    ],
)
def test_a_comparison_that_can_never_match_is_named(write, always, scope, verdict, why):
    path = write(ORDERS + PAID + promise(always, scope))
    found = json.loads(invoke("check", path, "--json", "--seconds", "20").stdout)["verdicts"][0]
    assert (found["verdict"], why in found["why"]) == (verdict, True)


@pytest.mark.parametrize("always", ["paid['A'] > 1", "!('A' in paid)"])
def test_a_row_that_no_call_can_set_proves_nothing(with_agent, always):
    facts = "facts: {paid: {from: pay, key: args.id, value: '1'}}\n"
    assert with_agent(facts + promise(always), BY_NUMBER)["P"] == "unknown"


def test_a_promise_about_writes_needs_one(with_agent):
    tools = BY_NUMBER.replace("def pay", "@tool(effect='read')\ndef pay")
    text = rule("args.id > 0") + promise("false", "writes: true")
    assert with_agent(text, tools)["P"] == "unknown"


@pytest.mark.parametrize(
    "text",
    [
        "given: {level: integer}\n" + rule("args.level == given.level"),
        rule("args.ids == [1, 2]"),
        rule("size(args.a) > 0 && (args.a + args.b).all(x, x > 0)"),
        rule("args.items.all(x, x.ok) && args.i >= 0 && args.items[args.i].ok"),
        rule("size(args.a) > 0 && args.a < args.b"),
        rule("[args.a].exists(x, x == null)"),
        rule("dyn(args.a) > 0"),
    ],
)
def test_types_from_use_allow_the_calls_that_pass(write, verdicts, text):
    assert verdicts(write(text + promise("false", "tools: [pay]")))["P"] == "refuted"


@pytest.mark.parametrize(
    "text",
    [
        "facts: {o: {from: find}}\n" + rule("o.id == args.id"),
        "facts: {o: {from: find, key: result.id}}\n" + rule("args.id in o"),
        ORDERS + rule("states.shop['7'] == 'open'"),
    ],
)
def test_a_declared_type_reaches_the_values_that_it_meets(with_agent, text):
    assert with_agent(text, BY_NUMBER)["pay can run."] == "proved"


def test_a_number_and_its_text_name_one_copy(with_agent):
    found = with_agent(ORDERS + promise("!('7' in states.shop)"), BY_NUMBER)
    assert found["P"] == "refuted"


def test_a_truth_can_be_a_key(with_agent):
    text = "facts: {o: {from: pay, key: args.id, value: '1'}}\n" + promise("o.all(k, k != true)")
    assert with_agent(text, BY_NUMBER.replace("int", "bool"))["P"] == "refuted"


def test_a_default_from_a_function_can_get_past_a_bound(with_agent):
    default = "Annotated[int, Field(le=100, default_factory=lambda: 500)]"
    tools = BY_NUMBER.replace("pay(id: int)", f"pay(id: {default})")
    text = rule("args.id > 0") + promise("args.id <= 100", "tools: [pay]")
    assert with_agent(text, tools, seconds=0.3)["P"] != "proved"


SHIPPING = """
initial: new
states: {new: {tools: [pay]}, paid: {tools: [find]}, done: {accepting: true}}
transitions: [{source: new, trigger: pay, dest: paid}, {source: paid, trigger: find, dest: done}]
facts:
  owed:
    - {from: pay, initial: 0, value: owed + 1}
    - {from: find, value: owed - 1}
""" + promise("owed >= 0")
ONCE = "def find(): ...\n@tool(once='id')\ndef pay(id: str): ..."


def test_each_shipment_is_paid_for_without_once(with_agent):
    assert with_agent(SHIPPING, ONCE.replace("once='id'", ""))["P"] == "proved"


def test_a_repeat_moves_a_new_task_and_sets_no_fact(with_agent, write, tmp_path):
    pay = "{call: pay, args: {id: A}"
    steps = (
        f"{pay}}}, {{call: find}}, {{new_task: true}}, {pay}, expect: forbidden}}, {{call: find}}"
    )
    text = f"{SHIPPING}tests: [{{says: T, steps: [{steps}]}}]"
    assert with_agent(text, ONCE, seconds=0.5)["P"] == "unknown"
    said = invoke("check", "--agent", f"{tmp_path}/clerk.py:agent", "--seconds", "0.01").stdout
    assert "step 5, find: it breaks the promise: P It saw owed = -1." in said


@pytest.mark.parametrize(
    ("guarded", "require", "promised"),
    [
        ("tools: ['send_*']", "tool == 'send_sms' || args.ok", "tools: ['send_*']"),
        ("writes: true", "tool.startsWith('log') || args.ok", "writes: true"),
        ("tools: ['send_a*']", "args.ok", "tools: ['send_*']"),
        ("tools: [pay_a]", "args.ok", "tools: ['pay_[ab]']"),
        ("writes: true", "args.ok", "tools: ['*']"),
    ],
)
def test_a_pattern_stands_for_all_its_tools(write, verdicts, guarded, require, promised):
    new, old = rule(require, guarded), write(rule("args.ok", promised), "old")
    found = verdicts(write(new + promise("args.ok", promised)), "--against", old)
    assert (found["P"], found[NOTHING_LOOSER]) == ("refuted", "refuted")


def test_a_tool_that_needs_a_second_user_is_not_said_never_to_run(write):
    text = "facts: {maker: {from: propose, value: given.user}}\n" + rule("maker != given.user")
    result = invoke("check", write(text), "--seconds", "20")
    assert (result.exit_code, "Unknown: pay can run." in result.stdout) == (0, True)


def test_a_comparison_says_that_it_rests_on_one_user(write):
    facts = "facts: {maker: {from: propose, value: given.user}}\n"
    new, old = write(facts + rule("has(facts.maker)")), facts + rule("maker == given.user")
    said = invoke("check", new, "--against", write(old, "old"), "--seconds", "20").stdout
    assert "It holds as long as `given` stays the same" in said


def test_a_copy_that_no_call_is_about_is_no_dead_end(write, verdicts):
    machine = """
per: id
initial: new
states: {new: {tools: [pay]}, paid: {tools: [find]}, done: {accepting: true}}
transitions: [{source: new, trigger: pay, dest: paid}, {source: paid, trigger: find, dest: done}]
"""
    found = verdicts(write(machine + rule("args.id != 'closed'")))
    assert found["From wherever shop is, it can still be done."] == "unknown"


def test_the_user_is_never_among_the_roles(write):
    asks = rule("args.n < 5", "tools: [pay], else: approval, role: user")
    result = invoke("check", write(asks + promise("!('user' in roles)", "tools: [pay]")))
    assert (result.exit_code, "'user' is never in roles" in result.stdout) == (6, True)


@pytest.mark.parametrize(("inner_cap", "verdict"), [(100, "Unknown"), (1000, "Refuted")])
def test_no_refutation_has_a_call_that_an_inner_agent_stops(write, tmp_path, inner_cap, verdict):
    inner = write(rule(f"args.n <= {inner_cap}"), "inner")
    outer = write(rule("args.n <= 1000") + promise("args.n <= 100", "tools: [pay]"))
    (path := tmp_path / "clerk.py").write_text(
        "from turnstate import Agent\ndef pay(n: int): ...\n"
        f"inner = Agent('chat:m', tools=[pay], task={inner!r})\n"
        f"agent = Agent('chat:m', tools=[inner.as_tool('helper')], task={outer!r})\n"
    )
    seconds = "0.5" if verdict == "Unknown" else "20"
    said = invoke("check", "--agent", f"{path}:agent", "--seconds", seconds).stdout
    assert f"{verdict}: P" in said
    assert f"Not checked, and no proof counts on them: the inner agents' {inner}." in said


@pytest.mark.parametrize(
    ("always", "calls"), [("has(facts.user)", None), ("args.n < 5", ["find", "pay"])]
)
def test_a_refutation_gets_to_an_inner_tool_by_way_of_its_agent(write, tmp_path, always, calls):
    gate = "facts: {user: {from: find}}\n" + rule("has(facts.user)", "tools: [helper]")
    outer = write(gate + promise(always, "tools: [pay]"))
    (path := tmp_path / "clerk.py").write_text(
        "from turnstate import Agent\ndef pay(n: int): ...\ndef find() -> int: ...\n"
        "helper = Agent('chat:m', tools=[pay]).as_tool('helper')\n"
        f"agent = Agent('chat:m', tools=[find, helper], task={outer!r})\n"
    )
    said = invoke(
        "check", "--agent", f"{path}:agent", "--json", "--seconds", "20" if calls else "0.5"
    )
    test = json.loads(said.stdout)["verdicts"][0]["test"]
    assert (test and [step["call"] for step in test["steps"]]) == calls
