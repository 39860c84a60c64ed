"""The tests that a task file holds, from the command line and from pytest."""

import json
import subprocess
import sys

import pytest

from tests.support.command_line import invoke
from turnstate.checking import report

RULES = """
facts:
  orders: {from: find, key: args.id}
  total: {from: pay, initial: 0, value: total + args.cents}
rules:
  price: {tools: [pay], require: "args.cents <= orders[args.id].cents"}
  large: {tools: [pay], require: args.cents <= 100, else: approval, role: boss}
  cap: {tools: [pay], require: total + args.cents <= 1000}
  own: {about: result, tools: [find], require: result.cents > 0}
  polite: {about: text, require: "!text.contains('fool')"}
confirm: {pay: "'Pay ' + string(args.cents)"}
"""
FIND = "{call: find, args: {id: A}, result: {cents: 500}}"


def with_steps(*steps, rules=RULES):
    return f"{rules}tests:\n  - says: T\n    steps:\n" + "".join(f"      - {x}\n" for x in steps)


def pay(cents, more):
    return f"{{call: pay, args: {{id: A, cents: {cents}}}, {more}}}"


@pytest.fixture(autouse=True)
def without_prover(monkeypatch):
    monkeypatch.setattr(report, "find_spec", lambda _: None)


@pytest.mark.parametrize(
    ("steps", "passes"),
    [
        ([pay(5, "expect: allowed")], True),
        ([pay(5, "expect: approval")], False),
        ([pay(5, "expect: confirmation, quote: Pay 5")], True),
        ([pay(5, "quote: Pay 6")], False),
        ([pay(200, "expect: boss")], True),
        ([pay(200, "expect: allowed")], False),
        ([pay(501, "expect: price")], True),
        ([pay(501, "expect: cap")], False),
        ([pay(501, "result: 1")], False),
        ([pay(5, "ends: lost"), pay(5, "expect: forbidden")], True),
        ([pay(5, "ends: failed"), pay(5, "expect: forbidden")], False),
        (["{call: find, args: {id: B}, result: {cents: 0}, expect: withheld}"], True),
        (["{text: You fool., expect: polite}"], True),
        (["{text: Hello., expect: polite}"], False),
    ],
)
def test_a_step_gets_what_it_expects_or_fails(write, steps, passes):
    result = invoke("check", write(with_steps(FIND, *steps)))
    assert (result.exit_code, "Tests: 1 passed" in result.stdout) == (0 if passes else 1, passes)


def test_a_failure_names_the_step_the_rule_and_the_values(write):
    said = invoke("check", write(with_steps(FIND, pay(501, "expect: allowed")))).stdout
    assert "step 2, pay: expected allowed, and got forbidden." in said
    assert (
        "  It breaks the rule price. It saw args.cents = 501, orders[args.id].cents = 500" in said
    )


def test_a_rule_without_says_that_has_no_value_is_named_once(write):
    said = invoke("check", write(with_steps(FIND, pay("five", "expect: allowed")))).stdout
    assert "  The rule price could not be checked. It saw" in said
    assert said.count("rule price") == 2  # The summary has it too.


@pytest.mark.parametrize(
    ("steps", "slip"),
    [
        ([FIND, "{call: pay, args: {id: A, cnets: 5}, expect: forbidden}"], "'cnets' in place of"),
        ([FIND, "{call: pay, args: {id: A, amount: 5}, expect: price}"], "'amount' in place of"),
        (
            [FIND, "{call: pay, args: {idd: A, cnets: 5}, expect: price}"],
            "'idd' in place of 'id' and",
        ),
        ([FIND.replace("id:", "order:"), pay(5, "expect: forbidden")], "'order' in place of 'id'"),
        (["{call: find, args: {id: A}, result: {cent: 5}, expect: own}"], "'cent' in place of"),
        ([FIND, "{call: pay, args: {id: A}, expect: forbidden}"], None),
        ([FIND, "{call: pay, args: {id: A, reason: broken}, expect: forbidden}"], None),
        ([FIND, "{call: pay, args: {id: A, cents: 501, cent: 1}, expect: forbidden}"], None),
    ],
)
def test_a_stop_must_not_come_from_a_misspelt_name(write, steps, slip):
    result = invoke("check", write(with_steps(*steps)))
    expected = f"it is stopped only because the test has {slip}" if slip else "Tests: 1 passed"
    assert (result.exit_code, expected in result.stdout) == (1 if slip else 0, True)


def test_nor_from_a_misspelt_field_of_given(write):
    rules = "rules: {own: {tools: [pay], require: args.owner == given.user}}\n"
    step = "{call: pay, args: {owner: ann}, given: {usr: ann}, expect: own}"
    assert (
        "'usr' in place of 'user'" in invoke("check", write(with_steps(step, rules=rules))).stdout
    )


def test_the_summary_names_what_no_test_has_made_fail(write):
    steps = FIND, pay(501, "expect: price"), pay(5, "expect: allowed")
    untried = json.loads(invoke("check", "--json", write(with_steps(*steps))).stdout)["untried"]
    assert [line.partition("the rule ")[2] for line in untried] == [
        "cap fail.",
        "own fail.",
        "polite pass or fail.",
    ]


@pytest.mark.parametrize(
    ("step", "hint"),
    [
        (pay(5, "expect: prize"), "'price'"),
        ("{call: finds}", "'find'"),
        (pay(5, "expects: cap"), "'expect'"),
        (pay(5, "ends: lots"), "'lost'"),
    ],
)
def test_a_slip_in_a_step_gets_the_nearest_word(write, step, hint):
    result = invoke("check", write(with_steps(step)))
    assert (result.exit_code, hint in result.output) == (1, True)


def test_a_misspelt_tool_is_not_taken_for_another_write(write):
    rules = (
        "rules: {a: {writes: true, require: 'true'}, b: {tools: [give_credit], require: 'true'}}\n"
    )
    result = invoke("check", write(with_steps("{call: give_credt}", rules=rules)))
    assert "there is no tool 'give_credt'" in result.stdout


def test_without_the_extra_nothing_is_called_proved(write):
    result = invoke("check", write(RULES + "promises: [{says: P, always: total <= 1000}]"))
    assert (result.exit_code, "Unknown: P" in result.stdout) == (6, True)
    assert "turnstate[prove]" in result.stdout and "Proved" not in result.stdout


@pytest.mark.parametrize(
    ("listed", "summary"),
    [("good.yaml\n  bad.yaml", "1 failed, 1 passed"), ("god.yaml", "god.yaml, which is no file")],
)
def test_pytest_runs_the_files_that_its_settings_list(write, tmp_path, listed, summary):
    write(with_steps(FIND), "good")
    write(with_steps(pay(5, "expect: allowed")), "bad")
    (tmp_path / "pytest.ini").write_text(f"[pytest]\nturnstate_policies = {listed}\n")
    command = [sys.executable, "-m", "pytest", "-q"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert summary in done.stdout + done.stderr
