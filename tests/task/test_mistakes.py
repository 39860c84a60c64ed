"""Mistakes in task files are found before any run, with their place."""

import subprocess
import sys

import pytest
from pydantic import BaseModel

from tests.support.command_line import invoke
from tests.support.orders import ORDERS
from turnstate import Agent, MachineError, UsageError, diagram, tool
from turnstate.testing import call, say

RULE = "rules:\n  r:\n    tools: [issue_refund]\n    require: "


def complaint(orders, *files, tools=None):
    with pytest.raises(MachineError) as raised:
        Agent("chat:m", tools=tools or orders.tools, task=files)
    return str(raised.value)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("order.customer_id == customer", "order.customer_id = customer", "Write == to compare"),
        ("order.customer_id == customer", "true and true", "Write &&"),
        ("== customer", "== custmer", "unknown name 'custmer'. Did you mean 'customer'?"),
        (
            "order.customer_id",
            "order.customerid",
            "'customerid' in the result of find_order. Did you mean 'customer_id'?",
        ),
        (
            "args.cents",
            "args.cent",
            "'cent' in the arguments of issue_refund. Did you mean 'cents'?",
        ),
        ("args.cents", "args.cents.whole", "no field 'whole'"),
        ("args.cents <= 10000", "has(args.cent)", "no field 'cent'"),
        ("args.cents <= 10000", "has(facts.custmer)", "unknown fact 'custmer'"),
        ("args.cents <= 10000", "states.order == 1", "unknown machine 'order'"),
        ("args.cents <= 10000", "result.ok", "before its call has a result"),
        ("args.cents <= 10000", "size(args.order_id)", "must be true or false"),
        ("args.cents <= 10000", "sise(args.order_id) > 1", "Did you mean 'size'?"),
        ("args.cents <= 10000", "now > 5", "types do not fit"),
        ("args.cents <= 10000", "1" + " " * 5000 + "> 0", "4,000 characters"),
        ("args.cents <= 10000", "[" * 200 + "true" + "]" * 200, "not valid CEL"),
        ("result.status", "result.state", "no field 'state'"),
        ("'720h'", "'30d'", "duration('720h')"),
        ("orders[args.order_id]", "orders[args.id]", "no field 'id'"),
        ("orders[args.order_id]", "order", "circle: order -> order"),
        ("  order: orders", "  now: orders", "means something else"),
        ("  order: orders", "  customer: orders", "already a fact"),
        ("from: verify_customer, ", "", "no tool supplies the fact 'customer'"),
        ("from: verify_customer", "from: verify_custom", "Did you mean 'verify_customer'?"),
        ("key: args.order_id", "each: result", "needs a 'key'"),
        ("value: result}", "value: item}", "'item' cannot be used here"),
        ("value: result}", "value: states.orders}", "from receipts alone"),
        ("small: {tools: [issue_refund]", "small: {tools: [refund]", "no tool 'refund'"),
        ("small: {tools: [issue_refund]", "small: {tools: []", "names no tool"),
        (
            "small: {tools: [issue_refund]",
            "small: {tools: [issue_refund, find_order]",
            "in the arguments of find_order",
        ),
        ("else: approval", "else: approve", "Did you mean 'approval'?"),
        ("lasts: conversation", "lasts: no", "cannot be 'no'"),
        ("per: order_id", "per: order", "has no argument 'order'. Did you mean 'order_id'?"),
    ],
)
def test_a_mistake_is_named_with_its_line(orders, task_file, old, new, words):
    path = task_file(ORDERS.replace(old, new, 1))
    line = ORDERS[: ORDERS.index(old)].count("\n")
    assert words in (message := complaint(orders, path))
    assert message.startswith(f"{path}:{line}: ")


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("args.cents > 5 ? true : false", "double quotes"),
        ("args.order_id == 'order #5'", "from ' #', as a comment"),
        ("true\n    says: See desk #5", "from ' #', as a comment"),
        ("! has(args.cents)", "begins an expression"),
        ("!has(args.cents)", "begins an expression"),
        ("'A' == args.order_id", "double quotes"),
        ("[1, 2].exists(x, x == args.cents)", "double quotes"),
        ("args.order_id == no", """"'no'\""""),
        ("no", "unknown name 'no'"),
        ("True", "Did you mean 'true'?"),
        ("args.order_id == ‘A’", "straight quotes"),  # noqa: RUF001
        ("", "is empty"),
        ("true\nlet: {today: 2024-05-15}", "subtraction"),
        ("true\nlet: {a: size([1]) > 0}", "double quotes"),
        ("true\nlet:\n  a:\n    b: 1", "must be an expression"),
        ("true\nper: order_id", "needs 'states'"),
    ],
)
def test_yaml_as_people_type_it_names_the_cause(orders, task_file, typed, words):
    assert words in complaint(orders, task_file(RULE + typed))


async def test_yaml_as_people_type_it_works_where_it_can(chat, orders, task_file):
    text = (
        RULE
        + "args.order_id in ids && limit == 5  # Why.\n    says: no\n"
        + "let:\n  ids: ['A', 'B']\n  limit: 5"
    )
    (path := task_file("")).write_bytes(f"\ufeffname: é\n{text}\n".replace("\n", "\r\n").encode())
    chat.play([call("issue_refund", order_id=x) for x in "AC"] + [say("Done.")])
    outcome = await chat.agent(tools=orders.tools, task=path).run("Go.")
    assert [made.error for made in outcome.calls] == [None, "no"]


def test_fields_are_followed_through_lists_unions_and_raw_schemas(orders, task_file):
    class Line(BaseModel):
        sku: str

    class Failure(BaseModel):
        error: str

    def lines() -> list[Line] | Failure: ...

    schema = {"properties": {"rows": {"type": "array", "items": {"properties": {"n": {}}}}}}
    tools = [lines, tool(schema=schema, name="issue_refund")(lambda **_: None)]
    text = (
        RULE
        + "args.rows.all(x, x.n > 0) && all[args.rows[0].n].sku != ''\n"
        + "facts:\n  all: {from: lines, when: '!has(result.error)', each: result, key: item.sku}"
    )
    Agent("chat:m", tools=tools, task=task_file(text))
    for old, new in [
        ("x.n", "x.m"),
        ("[0].n", "[0].m"),
        ("].sku", "].m"),
        ("item.sku", "item.m"),
        ("result.error", "result.m"),
    ]:
        assert "no field 'm'" in complaint(orders, task_file(text.replace(old, new)), tools=tools)


def test_several_files(orders, task_file):
    one, other = (task_file("let: {limit: 5}") for _ in range(2))
    user = task_file(RULE + "args.cents < limit")
    Agent("chat:m", tools=orders.tools, task=[one, user])
    assert "is defined at" in complaint(orders, one, other, user)
    assert "has the name 't0' too" in complaint(orders, one, one)
    assert "must pass" in diagram(user)
    assert (
        invoke("check", str(one), str(user)).exit_code,
        invoke("check", str(user)).exit_code,
    ) == (0, 1)
    with pytest.raises(UsageError, match="names no file"):
        Agent("chat:m", task=one.parent.glob("*.yml"))


async def test_lets_cannot_grow_without_bound(chat, orders, task_file):
    def chain(length):
        lets = "".join(f"\n  a{n + 1}: a{n} + a{n}" for n in range(length))
        return task_file(f"{RULE}size(a{length}) > 0\nlet:\n  a0: args.order_id{lets}")

    assert "32 deep" in complaint(orders, chain(400))
    chat.play([call("issue_refund", order_id="A"), say("Done.")])
    outcome = await chat.agent(tools=orders.tools, task=chain(30)).run("Go.")
    assert "1,000,000" in outcome.calls[0].broken_rules[0].error


def test_check_lists_the_writes_that_nothing_governs(tmp_path, task_file):
    task = str(task_file(ORDERS + "ungoverned: [note]"))
    (path := tmp_path / "clerk.py").write_text(
        f"""
from tests.support.orders import Orders
from turnstate import Agent

def email(to: str): ...
def note(text: str): ...
def wipe(): ...

inner = Agent("chat:m", tools=[wipe]).as_tool("helper")
agent = Agent("chat:m", tools=[*Orders().tools, email, note, inner], task={task!r})
"""
    )
    result = invoke("check", "--agent", f"{path}:agent")
    assert "ok (3 states, 5 rows, 2 facts, 3 rules)" in result.stdout
    assert "\nWrite tools that nothing governs: email, wipe.\n" in result.stdout
    wrong = invoke("check", str(task_file(RULE + "args.euros < 5")), "--agent", f"{path}:agent")
    assert (wrong.exit_code, "no field 'euros'" in wrong.stderr) == (1, True)


def test_the_evaluator_is_loaded_only_for_expressions():
    code = (
        "import sys; from examples.verified_refund import TASK; import turnstate; "
        "turnstate.load_machine(TASK); print([x for x in sys.modules if x.startswith('cel')])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
