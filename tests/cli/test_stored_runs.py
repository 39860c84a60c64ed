"""The commands that work on stored runs."""

import json
import os
import pty
import subprocess

import pytest

from tests.support.command_line import COMMAND, invoke, options_for, run
from turnstate import Runs
from turnstate.cli.stores import default_store, home
from turnstate.testing import call, cut, say

TOOLS = """
from pathlib import Path
from turnstate import tool
from turnstate.errors import ReportedError

@tool(approval=True)
def pay(cents: int, currency: str = "EUR"):
    with Path(__file__).with_name("ledger").open("a") as ledger:
        print(cents, file=ledger)
    if cents == 13:
        raise OSError
    if cents == 14:
        raise ReportedError("It went wrong.")
"""


@pytest.fixture
def paying(chat, tmp_path):
    (tools := tmp_path / "tools.py").write_text(TOOLS)
    (ledger := tmp_path / "ledger").touch()

    def start(cents=5, *more):
        script = [call("pay", cents=cents), say("Done.")]
        return run(chat, script, "Pay.", "--tools", str(tools), "--run-id", "r", *more)

    start.tools, start.rows = str(tools), lambda: ledger.read_text().split()
    return start


def suggested(result, word):
    return next(line.split()[1:] for line in result.stderr.splitlines()[1:] if word in line)


def test_the_suggested_commands_approve_and_settle(chat, paying):
    waiting = paying(13)
    assert (waiting.exit_code, paying.rows()) == (10, [])
    assert 'pay({"cents": 13, "currency": "EUR"})' in waiting.stderr
    in_doubt = invoke(*suggested(waiting, "--approve"))
    assert in_doubt.exit_code == 11
    settle = next(line for line in in_doubt.stderr.splitlines() if line.endswith("=applied"))
    assert invoke(*f'{settle}:{{"id":7}}'.split()[1:]).stdout == "Done.\n"
    assert (paying.rows(), chat.requests[1].results) == (["13"], ['{"id": 7}'])


def test_the_suggested_command_settles_a_doubt_of_a_run_that_has_ended(paying):
    ended = invoke(*suggested(paying(14), "--approve"))
    assert (ended.exit_code, "In doubt: pay reported an error" in ended.stderr) == (0, True)
    assert "In doubt" in invoke("show", "r").output
    settle = next(line for line in ended.stderr.splitlines() if line.endswith("=not-applied"))
    assert "In doubt" not in invoke(*settle.split()[1:]).stderr
    assert Runs(default_store()).get_sync("r").doubts == []


def test_denying_all_with_a_reason(chat, paying):
    paying()
    assert invoke("resume", "r", "--deny", "all", "--reason", "Too much.").exit_code == 0
    assert (paying.rows(), chat.requests[1].results[0][-9:]) == ([], "Too much.")


def test_a_conversation(chat):
    run(chat, [say("Hello."), say("Ann.")], "I am Ann.", "--run-id", "r")
    assert invoke("run", "Who am I?", "--after", "r").stdout == "Ann.\n"
    assert len(chat.requests[1].history) == 3


def test_a_journal_from_elsewhere_names_no_code(chat, paying):
    paying()
    for launch in (home() / "launches").iterdir():
        launch.unlink()
    result = invoke("resume", "r", "--approve", "all")
    assert (result.exit_code, paying.rows()) == (2, [])
    assert "--model chat:scripted" in result.stderr
    again = invoke("resume", "r", "--approve", "all", *options_for(chat), "--tools", paying.tools)
    assert (again.exit_code, paying.rows()) == (0, ["5"])


def test_a_remembered_key_does_not_go_to_another_server(chat):
    key = {"MY_KEY": "k1"}
    run(chat, [say("Hi")], "Hi", "--api-key-env", "MY_KEY", "--run-id", "r", env=key)
    invoke("run", "More", "--after", "r", env=key)
    invoke("run", "More", "--after", "r", "--base-url", f"{chat.base_url}/", env=key)
    assert ["authorization" in request.headers for request in chat.requests] == [True, True, False]


def test_listing_cancelling_and_deleting(chat, paying):
    assert (invoke("runs").stderr, default_store().exists()) == ("No runs.\n", False)
    paying()
    run(chat, [say("Hi")], "Hi \x1b[2J", "--run-id", "done")
    listed = invoke("runs").stdout
    assert [line.split()[:2] for line in listed.splitlines()[1:]] == [
        ["done", "completed"],
        ["r", "awaiting_approval"],
    ]
    assert "\x1b" not in listed
    assert json.loads(invoke("runs", "--state", "completed", "--json").stdout)["run_id"] == "done"
    assert invoke("delete", "--older-than", "1").stderr == "Erased 0 conversations, with 0 runs.\n"
    told = invoke("delete", "--older-than", "0").stderr
    assert told.startswith("Erased 1 conversation, with 1 run.\nKept 1 old run")
    assert invoke("delete", "r").exit_code == 1
    assert invoke("cancel", "r").stderr.startswith("cancelled")
    assert invoke("delete", "r").exit_code == 0
    assert Runs(default_store()).find_sync() == []


def test_show_says_what_is_known_what_is_not_and_what_ran(chat, paying):
    paying()
    chat.play([cut(say("I have pa\x1b[2J"))])
    assert invoke("resume", "r", "--approve", "all").exit_code == 23
    shown = invoke("show", "r").stdout
    assert shown.startswith("r: unknown_disconnect\n")
    assert "not known   Whether the model finished in attempts 2, 3, 4, 5" in shown
    assert "pay ran and succeeded" in shown
    assert r"unconfirmed I have pa\x1b[2J" in shown


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["show", "absent"], 2, "no run 'absent'"),
        (["runs", "--store", "absent.db"], 2, "no store at"),
        (["runs", "--store", "README.md"], 4, "not a database"),
        (["runs", "--state", "complete"], 2, "Did you mean 'completed'?"),
        (["resume", "r", "--settle", "x=done"], 2, "CALL=applied"),
        (["delete"], 2, "--older-than"),
    ],
)
def test_mistakes(arguments, status, cause):
    result = invoke(*arguments)
    assert (result.exit_code, result.stderr.count("\n")) == (status, 1)
    assert cause in result.stderr


@pytest.mark.parametrize(("keys", "status", "rows"), [(b"y\n", 0, ["5"]), (b"\n", 10, [])])
def test_a_terminal_asks_for_approval(ollama, paying, keys, status, rows):
    ollama.play([call("pay", cents=5), say("Done.")])
    ours, theirs = pty.openpty()
    os.write(ours, b"n\n")  # Typed too early to be an answer.
    command = [COMMAND, "run", "Pay.", *options_for(ollama), "--tools", paying.tools]
    with subprocess.Popen(command, stdin=theirs, stdout=subprocess.DEVNULL, stderr=theirs) as child:
        screen = b""
        while b"Allow it?" not in screen:
            screen += os.read(ours, 4096)
        os.write(ours, keys)
    os.close(ours)
    os.close(theirs)
    assert (child.returncode, paying.rows()) == (status, rows)


def test_the_report_is_as_private_as_the_journal(paying, tmp_path):
    paying()
    assert invoke("report", "r", "-o", str(page := tmp_path / "run.html")).exit_code == 0
    assert page.stat().st_mode & 0o777 == 0o600
    assert "it waits for approval" in page.read_text()
