"""Results, edits, messages and fallbacks on the command line."""

import pytest

from tests.support.command_line import invoke, run
from turnstate import Runs
from turnstate.cli.stores import default_store
from turnstate.testing import call, http_error, say

TOOLS = """
from turnstate import Deferred, tool

@tool(approval=True)
def export(rows: int):
    raise Deferred
"""


@pytest.fixture
def call_id(chat, tmp_path):
    (tools := tmp_path / "tools.py").write_text(TOOLS)
    script = [call("export", rows=9), say("Done.")]
    assert run(chat, script, "Go.", "--tools", str(tools), "--run-id", "r").exit_code == 10
    return Runs(default_store()).get_sync("r").waiting[0].id


@pytest.mark.parametrize(
    ("option", "value", "told"),
    [
        ("--result", '{"a":1}', '{"a": 1}'),
        ("--result", "1.10", "1.10"),
        ("--error", "No.", "Error: No."),
    ],
)
def test_an_edit_a_message_and_a_result(chat, call_id, option, value, told):
    assert invoke("resume", "r", "--edit", f"{call_id}=5").exit_code == 2
    repeated = invoke("resume", "r", "--edit", f'{call_id}={{"rows": 9, "rows": 5}}')
    assert (repeated.exit_code, "not valid JSON" in repeated.stderr) == (2, True)
    waiting = invoke("resume", "r", "--edit", f'{call_id}={{"rows": 5}}')
    assert (waiting.exit_code, f"{option} {call_id}=" in waiting.stderr) == (13, True)
    assert invoke("send", "r", "Hurry.").exit_code == 0
    assert invoke("resume", "r", option, f"{call_id}={value}").stdout == "Done.\n"
    assert chat.requests[1].results[0].endswith(f'{{"rows": 5}}.\n{told}')
    assert chat.requests[1].history[-1]["content"] == "Hurry."
    assert invoke("send", "r", "Too late.").exit_code == 5


def test_a_fallback(chat, ollama, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", ollama.base_url)
    ollama.play([say("Hello.")])
    result = run(chat, [http_error(402)], "Hi", "--fallback", ollama.name, "--run-id", "r")
    assert result.stdout == "Hello.\n"
    assert "The fallback ollama:scripted took over" in invoke("show", "r").stdout
