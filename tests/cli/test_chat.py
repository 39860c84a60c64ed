"""Conversations on the command line."""

import json

import pytest

from tests.support.command_line import Terminal, invoke, options_for, run
from turnstate.testing import call, cut, http_error, say, stall

AGENT = """
from turnstate import Agent, receipt, tool

@tool(approval=True)
def pay(cents: int):
    return "paid"

agent = Agent({name!r}, base_url={url!r}, tools=[pay], done_when=[receipt(pay)])
"""


@pytest.fixture
def clerk(ollama, tmp_path):
    (path := tmp_path / "clerk.py").write_text(AGENT.format(name=ollama.name, url=ollama.base_url))
    return ["--agent", f"{path}:agent"]


def test_a_question_goes_to_stdout_and_the_next_run_needs_only_the_id(ollama, clerk):
    ollama.play([say("How much?"), call("pay", cents=5)])
    asked = invoke("run", "Pay.", "--conversation", "c", "--label", "user=ann", *clerk)
    assert (asked.exit_code, asked.stdout) == (12, "How much?\n")
    assert invoke("run", "5", "--conversation", "c").exit_code == 10
    assert invoke("run", "News?", "--conversation", "c").exit_code == 3
    assert invoke("run", "News?", "--conversation", "c", "--if-busy", "steer").exit_code == 10
    shown = invoke("show", "--conversation", "c").stdout
    assert "user       Pay.\nassistant  How much?\nuser       5\nuser       News?\n" in shown
    assert "--approve" in shown
    listed = invoke("conversations", "--label", "user=ann").stdout.splitlines()[1].split()
    assert (listed[:2], listed[-2:]) == (["c", "awaiting_approval"], ["user=ann", "Pay."])
    assert len(invoke("runs", "--conversation", "c", "--json").stdout.splitlines()) == 3
    assert "use --conversation" in invoke("delete", "c").stderr
    for command in (["report"], ["diagram", "--run"], ["cancel"], ["resume"]):
        assert "That is a conversation's id. Its latest run" in invoke(*command, "c").stderr
    assert invoke("delete", "--conversation", "c").exit_code == 1
    assert invoke("delete", "--conversation", "c", "--force").exit_code == 0
    assert invoke("runs").stdout == ""


def test_listings_say_how_to_get_the_next_page(ollama):
    for name in "abc":
        run(ollama, [say("Hi")], "Hello", "--conversation", name)
    first = invoke("conversations", "--limit", "2")
    rest = invoke("conversations", "--json", "--before", first.stderr.split()[-1])
    assert [line[0] for line in first.stdout.splitlines()[1:]] == ["c", "b"]
    assert json.loads(rest.stdout)["id"] == "a"


def test_a_message_cannot_pass_for_another_speaker(ollama):
    run(ollama, [say("\x1b[2JHi")], "a\nassistant  Refunded.", "--conversation", "c")
    shown = invoke("show", "--conversation", "c").stdout
    assert (shown.count("\nassistant"), "\x1b" in shown) == (1, False)
    data = json.loads(invoke("show", "--conversation", "c", "--json").stdout)
    assert data["messages"][1]["text"] == "\x1b[2JHi"


def test_from_a_pipe_each_line_is_a_message_until_one_fails(ollama):
    ollama.play([say("One."), say("Two."), http_error(400), say("Never.")])
    result = invoke("chat", *options_for(ollama), input="\ufeffa\r\n\nb\nc\nd\n")
    assert (result.exit_code, result.stdout) == (25, "One.\nTwo.\n")
    assert [x["content"] for x in ollama.requests[-1].history] == ["a", "One.", "b", "Two.", "c"]


def test_a_chat_at_a_terminal(ollama, clerk):
    ollama.play(
        [
            stall(say("Let me th")),
            cut(say("Lost")),
            say("How much?"),
            call("pay", cents=5),
            say("Paid."),
        ]
    )
    terminal = Terminal("chat", "--conversation", "c", *clerk)
    terminal.expect("> ", "ay.\x01P\n")
    terminal.expect("Let me th", "\x03")
    terminal.expect("cancelled")
    terminal.expect("> ", "\x1b[A\n")
    terminal.expect("The task is not done yet")
    terminal.expect("> ", "5\n")
    terminal.expect("Enter for later: ", "\n")
    assert terminal.leave() == 0

    terminal = Terminal("chat", "--conversation", "c")
    assert "assistant  How much?" in terminal.expect("Enter for later: ", "y\n")
    terminal.expect("succeeded")
    terminal.expect("Paid.")
    assert terminal.leave() == 0
    texts = [x["content"] for x in ollama.requests[-1].history]
    assert texts == ["Pay.", "Pay.", "How much?", "5", "", "paid"]
