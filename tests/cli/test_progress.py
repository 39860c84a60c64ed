"""A long command shows a terminal how far it has got, and a pipe nothing of that."""

import json
from pathlib import Path

import pytest

from tests.support.command_line import Terminal, invoke
from turnstate import audit
from turnstate.support.progress import LISTENER
from turnstate.testing import say

RULES = str(Path(__file__).parents[2] / "examples" / "refund_rules.yaml")
COMMANDS = {
    "audit": (["audit", RULES, "runs.db"], "Auditing", "Conversations: 1."),
    "check": (["check", RULES, "--seconds", "20"], "Proving promises", "Also shown"),
    "count": (["diagram", "chat", "--counts", "--store", "runs.db"], "Counting", "1 time"),
    "erase": (["delete", "--older-than", "0", "--store", "runs.db"], "Erasing", "with 1 run."),
    "delete": (["delete", "r", "--store", "runs.db"], "Deleting", "Deleted 1 run."),
}


@pytest.fixture(params=COMMANDS)
def command(request, chat, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chat.play([say("Fine.")])
    chat.agent(store=tmp_path / "runs.db").run_sync("Hi", run_id="r")
    return COMMANDS[request.param]


def test_a_terminal_sees_progress_and_then_the_result(command):
    arguments, doing, result = command
    terminal = Terminal(*arguments)
    terminal.expect(doing)
    assert "\x1b[?25h" in terminal.expect(result)  # The cursor is back.
    assert terminal.wait() == 0


def test_a_pipe_gets_the_result_alone(command, monkeypatch):
    arguments, doing, result = command
    monkeypatch.setenv("FORCE_COLOR", "1")
    output = invoke(*arguments).output
    assert (result in output, doing in output, "\x1b" in output) == (True, False, False)


CHATS = [[{"role": "user", "content": "Grüß dich", "chat_id": number}] for number in range(200)]
LOGS = {
    "lines": "\n".join(json.dumps({"messages": chat}, ensure_ascii=False) for chat in CHATS),
    "indented": "\n".join(json.dumps({"messages": chat}, indent=2) for chat in CHATS),
    "an array": json.dumps([{"messages": chat} for chat in CHATS]),
    "single messages": "\n".join(json.dumps(message) for (message,) in CHATS),
}


@pytest.mark.parametrize("layout", LOGS)
def test_an_audit_gets_to_the_end_of_any_log(tmp_path, layout):
    (log := tmp_path / "log.json").write_text(LOGS[layout], encoding="utf-8")
    shares = []
    token = LISTENER.set(lambda _, done, total: shares.append(done / total))
    try:
        assert audit(RULES, log).conversations == len(CHATS)
    finally:
        LISTENER.reset(token)
    assert (shares[0], 0.99 < shares[-1] < 1, len(shares) >= len(CHATS)) == (0, True, True)
