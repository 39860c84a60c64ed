"""Promises, the checks that need no asking, and `--against`."""

import json
import os
import re
from pathlib import Path

import pytest

from tests.support.command_line import invoke
from turnstate.checking.proving import horn, induction
from turnstate.checking.verdicts import NOTHING_LOOSER

ROOT = Path(__file__).parents[2]
TOTAL = """
facts:
  total: {from: pay, initial: 0, value: total + args.cents}
  paid: {from: pay, key: args.id, value: args.cents}
"""
CAPPED = TOTAL + "rules: {cap: {tools: [pay], require: total + args.cents <= 500}}\n"
ORDER = "facts: {o: {from: find}}\n"


def rule(require, more=""):
    return f'rules: {{r: {{tools: [pay], require: "{require}", {more}}}}}\n'


def promise(always, scope="tools: [pay]"):
    return f'promises: [{{says: P, always: "{always}", {scope}}}]\n'


def pasted(output):
    return re.search(r"^tests:\n(?:  .*\n)+", output, re.MULTILINE)[0]


HOLES = {
    "a cap on each call": TOTAL + rule("args.cents <= 100") + promise("total <= 500", ""),
    "a negative amount": CAPPED + promise("args.cents <= 500"),
    "an approval for a ban": rule("args.n < 5", "else: approval") + promise("args.n < 5"),
    "a field that is not there": ORDER
    + rule("'limit' in o ? args.n <= min(o.limit, 100) : true")
    + promise("args.n <= 100"),
    "a null": ORDER + rule("o.blocked != true") + promise("o.blocked == false"),
    "a write that no file names": rule("args.n < 5") + promise("args.n < 5", "writes: true"),
    "a key that was asked for before its map was read": ORDER
    + rule("args.ids.all(x, x in o.cards)")
    + promise("size(args.ids.filter(x, o.cards[x].kind == 'gift')) < 2"),
    "a text that looks like a number": rule("args.id != ''") + promise("args.id != '1e3'"),
    "a row against a text": CAPPED + promise("paid['A'] <= '500'", ""),
    "a key taken for a row": CAPPED + promise("paid.all(x, x.cents <= 500)", ""),
    "a slip behind an or": CAPPED + promise("total <= 5 || total <= '500'", ""),
}


@pytest.mark.parametrize("hole", HOLES)
def test_a_refutation_is_a_test_that_fails(write, hole):
    found = invoke("check", write(HOLES[hole]), "--seconds", "20")
    assert (found.exit_code, "Refuted: P" in found.stdout) == (1, True)
    assert (
        "Tests: 0 passed, 1 failed"
        in invoke("check", write(HOLES[hole] + pasted(found.stdout))).stdout
    )


def test_the_pasted_test_passes_once_the_hole_is_closed(write):
    test = pasted(invoke("check", write(HOLES["an approval for a ban"])).stdout)
    mended = invoke("check", write(rule("args.n < 5") + promise("args.n < 5") + test))
    assert (mended.exit_code, "Tests: 1 passed" in mended.stdout) == (0, True)


NEEDS_BOSS = promise("args.n < 5 || 'boss' in roles")
SEEN = "facts: {o: {from: pay}}\n" + promise("o.n < 5", "")


@pytest.mark.parametrize(
    ("kept", "wrong", "right"),
    [
        (
            NEEDS_BOSS,
            rule("args.n < 5", "else: approval"),
            rule("args.n < 5", "else: approval, role: boss"),
        ),
        (
            NEEDS_BOSS,
            rule("args.n < 5", "else: approval, role: bos"),
            rule("args.n < 5", "else: approval, role: boss"),
        ),
        (promise("args.n < 5"), rule("!has(args.n) || args.n < 5"), rule("args.n < 5")),
        (SEEN, "", rule("result.n < 5", "about: result")),
    ],
)
def test_the_pasted_test_allows_for_each_way_to_close_it(write, kept, wrong, right):
    found = invoke("check", write(kept + wrong), "--seconds", "20").stdout
    assert "may lack arguments that a tool needs" in found
    before, after = (invoke("check", write(kept + x + pasted(found))) for x in (wrong, right))
    assert "Tests: 0 passed" in before.stdout and "Tests: 1 passed" in after.stdout


def test_only_the_rules_to_blame_are_named(write):
    rules = """
facts: {total: {from: pay, value: total + args.n}}
rules:
  positive: {tools: [pay], require: args.n > 0}
  cap: {tools: [pay], require: total + args.n <= 500}
  small: {tools: [pay], require: args.n <= 100}
"""
    said = invoke("check", path := write(rules), "--seconds", "20").stdout
    assert f"({path}:6)\n  It can never run: no call gets past the rule cap.\n" in said


def test_a_refutation_has_plain_values(write):
    text = ORDER + rule("args.n <= o.n && args.id != ''") + promise("o.user == given.user")
    (verdict, *_) = json.loads(invoke("check", write(text), "--json", "--seconds", "20").stdout)[
        "verdicts"
    ]
    find, pay = verdict["test"]["steps"]
    texts = verdict["test"]["given"]["user"], find["result"]["user"], pay["args"]["id"]
    assert (sorted(texts), find["result"]["n"], pay["args"]["n"]) == (["A", "B", "C"], 1, 1)


def test_a_cap_on_a_running_total_is_proved_for_any_length(write, verdicts):
    assert verdicts(write(CAPPED + promise("total <= 500", "")))["P"] == "proved"


def test_files_are_proved_together(write, tmp_path, verdicts):
    own = write(TOTAL + promise("total <= 500", ""))
    (other := tmp_path / "cap.yaml").write_text("name: cap\n" + rule("total + args.cents <= 500"))
    assert (verdicts(own)["P"], verdicts(own, str(other))["P"]) == ("refuted", "proved")


def test_what_is_not_translated_is_unknown_with_its_place(write):
    path = write(rule("args.to.endsWith('@example.com')") + promise("args.to.contains('@')"))
    result = invoke("check", path, "--seconds", "0.3")
    assert (result.exit_code, f"Not translated: {path}:" in result.stdout) == (6, True)


def test_rules_that_exclude_one_another(write, verdicts):
    rules = """
rules:
  small: {tools: [pay], require: args.n <= 100}
  large: {tools: [pay], require: args.n >= 500}
"""
    assert verdicts(write(rules))["pay can run."] == "refuted"


def test_a_look_up_that_is_legal_only_afterwards(write, verdicts):
    machine = """
initial: open
states: {open: {tools: [pay]}, paid: {accepting: true, tools: [find]}}
transitions: [{source: open, trigger: pay, dest: paid}]
"""
    found = verdicts(write(machine + ORDER + rule("args.n <= o.n")))
    assert found["The task of shop can be done."] == "refuted"


def test_a_rule_that_can_never_fail_is_a_warning(write):
    result = invoke("check", write(rule("args.n < 5 || args.n >= 5 || true")))
    assert (result.exit_code, "Warning: The rule r can never fail" in result.stdout) == (0, True)


ASKS = "else: approval, role: "
UNTIMED = "{tools: [pay], require: args.n < 5, else: approval, role: a}"
POLITE = "rules: {polite: {about: text, require: \"!text.contains('fool')\"}}\n"
STEPS = """
initial: open
states: {open: {accepting: true, tools: [pay]}, paid: {tools: [tell], %s}, told: {accepting: true}}
transitions: [{source: open, trigger: pay, dest: paid}, {source: paid, trigger: tell, dest: told}]
"""


def timed(limit, within):
    return rule(f"args.n < {limit}", f"{ASKS}a, within: {within}")


def quote(text):
    return f'confirm: {{pay: "{text}"}}\n'


SENDS = quote("'Send %.2f euros to %s.'.format([args.n / 100.0, args.to])")


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        (rule("args.n < 5"), rule("args.n < 4"), "proved"),
        (rule("args.n < 5"), rule("args.n < 6"), "refuted"),
        (rule("args.n < 5", ASKS + "boss"), rule("args.n < 5", ASKS + "intern"), "refuted"),
        (rule("args.n < 5").replace("[pay]", "['p*']"), rule("args.n < 5"), "refuted"),
        (rule("false").replace("tools: [pay]", "writes: true"), rule("false"), "refuted"),
        (rule("false", ASKS + "a, within: 1h"), rule("false", ASKS + "a"), "refuted"),
        (timed(5, "1h"), timed(5, "2h"), "refuted"),
        (timed(5, "1h"), timed(4, "30m"), "proved"),
        (timed(5, "1h"), timed(9, "1h").replace("}}", f"}}, s: {UNTIMED}}}"), "refuted"),
        (rule("result.n < 5", "about: result"), rule("true", "about: result"), "refuted"),
        (
            rule("result.n < 5", "about: result"),
            rule("!has(result.n) || result.n < 5", "about: result"),
            "refuted",
        ),
        (SENDS, SENDS, "proved"),
        (SENDS + rule("args.n < 5"), SENDS + rule("args.n < 4"), "proved"),
        (SENDS, SENDS.replace("Send %.2f", "Pay out %.2f"), "proved"),
        (SENDS, quote("'Send %s'.format([args.n])"), "refuted"),
        (quote("'To ' + args.to"), quote("'For ' + args.to + '.'"), "proved"),
        (quote("args.n > 5 ? '' : 'Pay'"), quote("args.n > 5 ? 'Much' : 'Pay'"), "refuted"),
        (quote("args.note"), quote("args.note + '.'"), "refuted"),
        (POLITE + quote("'To ' + args.to"), POLITE + quote("'For ' + args.to"), "unknown"),
        (STEPS % "turn: model, accepting: true", STEPS % "accepting: true", "unknown"),
        (STEPS % "accepting: false", STEPS % "accepting: true", "unknown"),
        (STEPS % "accepting: true", STEPS % "accepting: false", "proved"),
    ],
)
def test_against(write, verdicts, old, new, verdict):
    assert verdicts(write(new), "--against", write(old, "old"))[NOTHING_LOOSER] == verdict


@pytest.mark.parametrize(
    "require",
    [
        "'%x'.format([args.n]) != 'ff'",
        "[args.a, args.b].join('-') != 'a-b'",
        "args.to == {'name': args.name}",
        "zip(args.a + args.b, [1, 2]).all(pair, pair[0] == pair[1])",
        "[args.a, args.b].map(x, x.trim()).join() != ''",
    ],
)
def test_what_is_not_translated_is_the_same_in_both_policies(write, require):
    path = write(rule(require))
    said = invoke("check", path, "--against", path, "--seconds", "0.5").stdout
    assert f"Proved: {NOTHING_LOOSER}" in said


def test_a_lost_deadline_is_named_beside_a_quote(write):
    old, new = SENDS + timed(5, "20s"), SENDS + rule("args.n < 5", ASKS + "a")
    said = invoke("check", write(new), "--against", write(old, "old"), "--seconds", "20").stdout
    assert "only the old policy has a deadline as short as 20 s" in said


def test_a_changed_role_gives_a_test_that_only_the_old_file_passes(write):
    old, new = (rule("args.n < 5", ASKS + role) for role in ("boss", "intern"))
    test = pasted(invoke("check", write(new), "--against", write(old, "old")).stdout)
    assert [invoke("check", write(x + test)).exit_code for x in (old, new)] == [0, 1]


@pytest.mark.parametrize(
    ("declared", "inner", "verdict"),
    [
        ("Annotated[int, Field(le=100)]", "", "proved"),
        ("int", "", "refuted"),
        ("Annotated[int, Field(le=100)] = 500", "", "unknown"),
        ("Annotated[int, Field(le=100), AfterValidator(lambda x: x * 100)]", "", "unknown"),
        ("int", "Agent('chat:m', tools=[tool(small, name='pay')]).as_tool('helper')", "refuted"),
    ],
)
def test_types_come_from_the_agent(write, tmp_path, declared, inner, verdict):
    (path := tmp_path / "clerk.py").write_text(
        f"""
from typing import Annotated
from pydantic import AfterValidator, Field
from turnstate import Agent, tool

def pay(n: {declared}): ...
def small(n: Annotated[int, Field(le=100)]): ...

task = {write(rule("args.n > 0") + promise("args.n <= 100"))!r}
agent = Agent("chat:m", tools=[pay, {inner}], task=task)
"""
    )
    seconds = "0.3" if verdict == "unknown" else "20"
    result = invoke("check", "--agent", f"{path}:agent", "--json", "--seconds", seconds)
    assert json.loads(result.stdout)["verdicts"][0]["verdict"] == verdict


def test_the_diagram_has_each_call_of_the_refutation(write, tmp_path):
    text = ORDER + rule("args.n <= o.n") + promise("args.n <= 100")
    invoke("check", write(text), "--diagram", str(drawn := tmp_path / "why.mmd"))
    assert re.findall(r"#35;\d<br/>(\w+)", drawn.read_text()) == ["find", "pay"]
    words = drawn.read_text().replace("<br/>", " ")
    assert all(x in words for x in ("args#58;", "result#58;", "Refuted#58; P", "<u>r</u>: args.n"))


def test_the_values_of_a_format_keep_their_own_kinds(write):
    said = invoke("check", write(SENDS + promise("args.n < 5")), "--json").stdout
    arguments = json.loads(said)["verdicts"][0]["test"]["steps"][0]["args"]
    assert (type(arguments["n"]), type(arguments["to"])) == (int, str)


@pytest.mark.parametrize(("name", "count"), [("refund_rules", 6), ("airline/policy", 16)])
def test_the_examples_pass_and_keep_their_promises(name, count):
    result = invoke("check", str(ROOT / f"examples/{name}.yaml"), "--seconds", "20")
    assert (result.exit_code, result.stdout.count("Proved: ")) == (0, count)


def test_the_airlines_two_files_pass_their_tests_together(monkeypatch):
    monkeypatch.setattr("turnstate.checking.report.find_spec", lambda _: None)  # No slow proofs.
    paths = [str(ROOT / f"examples/airline/{name}.yaml") for name in ("policy", "consent")]
    assert "Tests: 8 passed, 0 failed." in invoke("check", *paths).stdout


@pytest.mark.parametrize("page", ["README.md", "docs/proving.md"])
def test_the_manuals_policies_do_too(tmp_path, page):
    text = re.search(r"```yaml\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]
    (path := tmp_path / "refunds.yaml").write_text(text)
    result = invoke("check", str(path), "--seconds", "20")
    assert (result.exit_code, "Tests: 1 passed" in result.stdout) == (0, True)
    assert "Proved: " in result.stdout


def test_a_crash_of_the_horn_solver_costs_only_that_proof(write, verdicts):
    path = write(CAPPED + promise("total <= 500", ""))
    horn._worker().submit(os._exit, 1).exception()
    assert invoke("check", path, "--seconds", "0.5").exit_code == 6
    assert verdicts(path)["P"] == "proved"


CHAIN = """
facts:
  badge: {from: sign_in}
  key: {from: unlock}
  total: {from: pay, initial: 0, value: total + args.cents}
  notes: {from: note, initial: 0, value: notes + 1}
rules:
  signed_in: {tools: [unlock], require: badge.ok}
  unlocked: {tools: [pay], require: key.ok && total + args.cents <= 500}
  few: {tools: [note], require: notes < 3}
"""


def test_a_search_makes_the_calls_that_its_goal_needs_at_any_remove(write):
    said = invoke("check", write(CHAIN + promise("total < 500", "")), "--json").stdout
    steps = json.loads(said)["verdicts"][0]["test"]["steps"]
    assert [step["call"] for step in steps] == ["sign_in", "unlock", "pay"]


def test_an_invariant_leaves_out_the_facts_that_have_no_say(write, verdicts, monkeypatch):
    widths, has_invariant = [], induction._has_invariant

    def measured(clauses, deadline):
        widths.append(len(clauses[0].after))
        return has_invariant(clauses, deadline)

    monkeypatch.setattr(induction, "_has_invariant", measured)
    without_notes = "".join(x for x in CHAIN.splitlines(keepends=True) if "notes" not in x)
    widest = []
    for text in (CHAIN, without_notes):
        widths.clear()
        assert verdicts(write(text + promise("total <= 500", "")))["P"] == "proved"
        widest.append(max(widths))
    assert widest[0] == widest[1]
