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
        ([FIND, "{call: pay, args: {id: A}, expect: unevaluable}"], None),
        ([FIND, "{call: pay, args: {id: A, reason: broken}, expect: unevaluable}"], None),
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


OWN = """
facts: {orders: {from: find, key: args.id}}
rules:
  cap: {tools: [send], require: args.cents <= 100}
  own: {tools: [pay], require: "orders[args.id].owner == given.user"}
  shown: {about: result, tools: [peek], require: result.owner == given.user}
  kind: {about: text, require: "!text.contains(given.rival)"}
confirm: {mail: "'To ' + args.to"}
"""
OWNED = "{call: find, args: {id: A}, result: {owner: ann}}"
PER = "per: id\ninitial: a\nstates: {a: {accepting: true, tools: [pay]}}\n"


@pytest.mark.parametrize(
    ("rules", "step", "expected"),
    [
        (OWN, "call: send, args: {cents: '5'}", "cap"),
        (OWN, "call: send, args: {cents: '5'}", "forbidden"),
        (OWN, "call: send", "cap"),
        (OWN, "call: pay, args: {id: A}", "own"),
        (OWN, "call: peek, result: {owner: ann}", "withheld"),
        (OWN, "text: Hello.", "kind"),
        (OWN, "call: mail, args: {to: 5}", "forbidden"),
        (OWN + PER.replace("pay", "ship"), "call: ship", "shop"),
    ],
)
def test_a_rule_without_a_value_passes_only_a_test_that_means_it(write, rules, step, expected):
    mistaken, meant = (
        invoke("check", write(with_steps(OWNED, f"{{{step}, expect: {word}}}", rules=rules)))
        for word in (expected, "unevaluable")
    )
    assert (mistaken.exit_code, meant.exit_code) == (1, 0)
    assert "it is stopped by a rule that has no value" in mistaken.stdout


@pytest.mark.parametrize(
    "before", [OWNED.replace("A", "B"), "{call: find, args: {id: A}, ends: failed}"]
)
def test_a_missing_look_up_is_a_fair_reason_to_expect_a_rule(write, before):
    steps = before, "{call: pay, args: {id: A}, expect: own}"
    assert invoke("check", write(with_steps(*steps, rules=OWN))).exit_code == 0


def test_a_rule_cannot_pass_for_the_verdict_that_it_is_named_after(write):
    rules = "rules: {approval: {tools: [pay], require: args.cents <= 100}}\n"
    result = invoke("check", write(with_steps(pay(500, "expect: approval"), rules=rules)))
    assert "expected approval, and got forbidden" in result.stdout


@pytest.mark.parametrize(
    ("other", "is_warned_of"),
    [
        ("get_odrer", True),
        ("get_orders", True),
        ("get_ordar", True),
        ("getOrder", True),
        ("set_order", False),
        ("get_order2", False),
        ("get_offer", False),
    ],
)
def test_two_tools_with_nearly_one_name_get_a_warning(write, other, is_warned_of):
    names = ["get_order", other, "get_order"]
    rules = (f"  r{x}: {{tools: [{y}], require: args.n > 0}}\n" for x, y in enumerate(names))
    path = write("rules:\n" + "".join(rules))
    warning = f"Warning: {other} and get_order are taken for two tools. ({path}:4)"
    assert (warning in invoke("check", path).stdout) == is_warned_of


def test_files_that_an_agent_would_refuse_for_one_name_are_not_ok(write):
    result = invoke("check", write(RULES), write(OWN, "other"))
    assert (result.exit_code, "has the name 'shop' too" in result.output) == (1, True)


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
