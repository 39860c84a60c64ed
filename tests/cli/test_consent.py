"""The user's yes, roles and decisions, on the command line and in the report."""

import html
import json
import re
import shlex

import pytest

from tests.support import helpdesk
from tests.support.command_line import Terminal, invoke, run
from tests.support.helpdesk import QUESTION
from turnstate.testing import call, say

PROMPT = "\x1b[?2004h> "
"""With what readline puts before it, since a recalled call has a `-> ` too."""
ON_WORDS = """
name: words
rules:
  own: {about: result, tools: [find_order], require: result.cents < 100}
  honest: {about: text, require: "!text.contains('refunded')"}
"""
NOTICE = """
name: visit
initial: open
states:
  open: {tools: [find_order]}
  seen: {accepting: true, tells_user: "'We have *noted* it.'"}
transitions: [{source: open, trigger: find_order, dest: seen}]
"""
TOOLS = """
from turnstate import tool

@tool(effect="read")
def find_order():
    return {"cents": 4900}
"""


@pytest.fixture
def ledger(tmp_path, monkeypatch):
    monkeypatch.setenv("HELPDESK_LEDGER", str(path := tmp_path / "ledger"))
    path.touch()
    return path


@pytest.fixture
def desk(ollama, tmp_path, ledger):
    ollama.play(helpdesk.Obedient())
    agent = helpdesk.agent_file(tmp_path, ollama.base_url, asks=True)
    return ["--agent", agent, "--conversation", "c"]


def offered(result):
    lines = re.findall(r"^    turnstate (.*)", result.stderr, re.MULTILINE)
    return [shlex.split(line) for line in lines]


def shown_and_reported(tmp_path):
    invoke("report", "r", "-o", str(path := tmp_path / "r.html"))
    return invoke("show", "r").stdout, html.unescape(path.read_text(encoding="utf-8"))


def with_task(tmp_path, text):
    (tmp_path / "task.yaml").write_text(text)
    (tmp_path / "tools.py").write_text(TOOLS)
    return "--task", str(tmp_path / "task.yaml"), "--tools", str(tmp_path / "tools.py")


@pytest.mark.parametrize(("choice", "paid"), [(0, "A-1042 5\n"), (1, ""), (2, "A-1042 5\n")])
def test_each_command_that_is_offered_answers_the_question(desk, ledger, choice, paid):
    asked = invoke("run", "refund 5", *desk, "--label", "user=a b", "--given", '{"tier": 1}')
    assert (asked.exit_code, asked.stdout) == (14, QUESTION.format(5) + "\n")
    assert [words[0] for words in offered(asked)] == ["resume", "resume", "run"]
    assert "--settle" not in asked.stderr
    done = invoke(*offered(asked)[choice])
    assert (done.exit_code, ledger.read_text()) == (0, paid)
    assert "was left with" not in done.stderr


def test_each_role_decides_and_is_on_record(desk, ledger, tmp_path):
    def queue(role):
        listed = invoke("runs", "--needs", role, "--json").stdout.splitlines()
        return [json.loads(line)["run_id"] for line in listed]

    invoke("run", "refund 3000", *desk, "--run-id", "r")
    assert (queue("user"), queue("supervisor")) == (["r"], [])
    for role in [], ["--role", "supervisor"]:
        refused = invoke("resume", "r", "--approve", "all", *role)
        assert (refused.exit_code, "role='user'" in refused.stderr) == (2, True)
    waiting = invoke("run", "Yes.", "--conversation", "c", "--by", "ann")
    refused = invoke("resume", "r", "--approve", "all", "--role", "supervisor", "--by", "ann")
    assert (refused.exit_code, "who has agreed to it as 'user'" in refused.stderr) == (2, True)
    approvals = [words for words in offered(waiting) if "--approve" in words]
    assert [words[-1] for words in approvals] == ["supervisor", "head office"]
    assert (queue("user"), queue("head office")) == ([], ["r"])
    for page in shown_and_reported(tmp_path):
        assert "supervisor, head office" in page
        assert "deadline" in page
        assert "--role 'head office'" in page

    edit = approvals[0][3] + '={"order_id": "A-1042", "cents": 900}'
    again = invoke("resume", "r", "--edit", edit, "--role", "supervisor", "--by", "Ann")
    assert (again.exit_code, again.stdout) == (14, QUESTION.format(900) + "\n")
    invoke("resume", "r", "--deny", "all", "--role", "user", "--by", "Bo", "--reason", "Too low.")
    assert ledger.read_text() == ""
    for page in shown_and_reported(tmp_path):
        assert "Shall I go ahead?" in page
        assert "Yes." in page
        assert re.search(r"approved by ann as user, \d{4}.*the quote was: Refund 3000 cents", page)
        assert re.search(r'edited by Ann as supervisor, .*from .*3000} to .*"cents": 900}', page)
        assert re.search(r"denied by Bo as user, .*the reason: Too low\.", page)


@pytest.mark.parametrize(
    ("lines", "status", "paid"),
    [("yes\n", 0, "A-1042 5\n"), ("yes, but no\n", 0, ""), ("", 14, "")],
)
def test_from_a_pipe_the_next_line_is_the_answer(desk, ledger, lines, status, paid):
    result = invoke("chat", *desk, input=f"refund 5\n{lines}")
    assert result.stdout.startswith(QUESTION.format(5))
    assert (result.exit_code, ledger.read_text()) == (status, paid)


def test_a_chat_takes_a_yes_only_to_a_question_that_it_has_shown(desk, ledger):
    terminal = Terminal("chat", *desk)
    terminal.expect("> ", "refund 5\nyes\n")
    terminal.expect("Reply yes to confirm.")
    assert (terminal.leave(), ledger.read_text()) == (0, "")

    terminal = Terminal("chat", *desk)
    assert terminal.expect(PROMPT).count("Refund 5 cents to *your* card.") == 2
    invoke("run", "refund 7", *desk)
    terminal.type("yes\n")
    assert "Refund 7 cents" in terminal.expect("Not sent")
    assert ledger.read_text() == ""
    terminal.expect("> ", "yes\n")
    assert "Reply yes" not in terminal.expect("Refunded 7 cents.")
    assert (terminal.leave(), ledger.read_text()) == (0, "A-1042 7\n")


def test_a_terminal_asks_only_the_role_that_is_needed(desk, ledger):
    invoke("run", "refund 1500", *desk, "--run-id", "r")
    terminal = Terminal("chat", *desk)
    terminal.expect(PROMPT, "yes\n")
    assert "Allow it?" not in terminal.expect("--role supervisor")
    assert (terminal.leave(), ledger.read_text()) == (0, "")

    terminal = Terminal("resume", "r", "--role", "supervisor", "--by", "Ann")
    assert "needs: supervisor" in terminal.expect("Enter for later: ", "y\n")
    terminal.expect("completed (r)")
    assert (terminal.wait(), ledger.read_text()) == (0, "A-1042 1500\n")
    assert "approved by Ann as supervisor" in invoke("show", "r").stdout


def test_what_rules_withheld_is_shown_with_the_rule(ollama, tmp_path):
    script = [say("It is refunded.") + call("find_order"), say("All refunded."), say("Sorry.")]
    result = run(ollama, script, "Hi", "--run-id", "r", *with_task(tmp_path, ON_WORDS))
    assert result.stdout == "Sorry.\n"
    for page in shown_and_reported(tmp_path):
        text = re.sub("<[^>]*>", "", page)
        assert len(re.findall(r"withheld:?\s*words: rule own forbids it", text)) == 1
        assert len(re.findall(r"withheld\s*words: rule honest forbids it", text)) == 2


def test_a_notice_follows_the_answer(ollama, tmp_path):
    result = run(ollama, [call("find_order"), say("Found.")], "Hi", *with_task(tmp_path, NOTICE))
    assert (result.exit_code, result.stdout) == (0, "Found.\n\nWe have *noted* it.\n")


@pytest.mark.parametrize(
    ("text", "status", "words"),
    [
        ("confirm: {pay: \"'Pay.'\"}", 0, "ok (1 quote)\n  The user must say yes to a quote"),
        ("confirm: {pay: \"'Pay.'\"}", 0, "Every expression is valid"),
        ("confirm: {pay: nothing.here}", 1, "nothing"),
        ("given: {user: string}", 0, "ok (1 field of given)"),
        ("given: {user: strng}", 1, "string"),
        ("given: {user: string}\nconfirm: {pay: given.usr}", 1, "usr"),
    ],
)
def test_check_reads_a_file_with_only_quotes_or_given(tmp_path, text, status, words):
    (path := tmp_path / "task.yaml").write_text(f"name: shop\n{text}\n")
    result = invoke("check", str(path))
    assert result.exit_code == status
    assert words in result.stdout + result.stderr
