import json
import os
import pty
import signal
import subprocess
from functools import partial

import pytest

from tests.support.command_line import COMMAND, invoke, options_for, run
from turnstate import State, diagram
from turnstate.cli import exit_status
from turnstate.run.machines import load_machine
from turnstate.testing import call, http_error, say, stall, truncate

TOOLS = """
from turnstate import tool

print("loading")

def helper(x): ...

@tool(effect="read")
def balance(account: str) -> int:
    print("looking")
    return 42

@tool(effect="write")
def crash() -> None:
    raise OSError("disk on fire")
"""


@pytest.fixture
def tools(tmp_path):
    (path := tmp_path / "tools.py").write_text(TOOLS)
    return str(path)


def test_only_the_answer_goes_to_stdout(model, tools):
    script = [say("Looking.") + call("balance", account="a"), say("It is 42 €.")]
    result = run(model, script, "Balance?", "--tools", tools)
    assert (result.exit_code, result.stdout) == (0, "It is 42 €.\n")
    assert result.stderr.startswith('loading\nlooking\nbalance({"account": "a"}) succeeded\n')


def test_nothing_goes_to_stdout_unless_completed(chat):
    result = run(chat, [truncate(say("It is 4"))], "Balance?")
    assert (result.exit_code, result.stdout) == (22, "")
    assert result.stderr.startswith("incomplete: The response hit the token cap")


@pytest.mark.parametrize("arguments", [[], ["-"]])
def test_the_prompt_from_stdin_and_the_outcome_as_json(chat, arguments):
    result = run(chat, [say("Hi")], "--json", *arguments, input="\ufeffGrüß dich\r\n".encode())
    assert json.loads(result.stdout)["output"] == "Hi"
    assert chat.requests[0].history == [{"role": "user", "content": "Grüß dich"}]


def test_a_tools_exception_is_a_traceback_for_the_developer(chat, tools):
    result = run(chat, [call("crash")], "Go.", "--tools", tools)
    assert result.exit_code == 11
    assert 'raise OSError("disk on fire")' in result.stderr


def test_an_agent_from_a_file(chat, tmp_path):
    (path := tmp_path / "mine.py").write_text(
        "from turnstate import Agent\n"
        f"bot = Agent('chat:m', base_url={chat.base_url!r}, output=list[int])"
    )
    chat.play([say("[1, 2]")])
    assert invoke("run", "Count.", "--agent", f"{path}:bot").stdout == "[1, 2]\n"


def test_the_key_comes_from_the_named_variable(chat):
    run(chat, [say("Hi")], "Hi", "--api-key-env", "MY_KEY", env={"MY_KEY": "k1"})
    assert chat.requests[0].headers["authorization"] == "Bearer k1"


@pytest.mark.parametrize(
    ("step", "remedy"),
    [
        (http_error(404, "model 'scripted' not found"), "ollama pull scripted"),
        (http_error(400, "scripted does not support tools"), "Choose a model that supports tools"),
        (http_error(401, "No\nkey \x1b[2J"), "--api-key-env"),
        (http_error(404, "page not found"), "Check the base URL"),
    ],
)
def test_a_failure_is_one_line_with_the_remedy(model, step, remedy):
    result = run(model, [step], "Hi")
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (25, "", 1)
    assert remedy in result.stderr
    assert "\x1b" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (["run", "Hi"], "--model"),
        (["run", "Hi", "--model", "qwen3"], "PROTOCOL:NAME"),
        (["run", "Hi", "--model", "chat:m", "--tools", "absent.py"], "absent.py is not"),
        (["run", "Hi", "--model", "chat:m", "--api-key-env", "ABSENT"], "not set"),
        (["run", "--model", "chat:m"], "prompt"),
        (["run", "Hi", "--agent", "file.py"], "FILE.py:NAME"),
        (["diagram", "mesages"], "Did you mean 'messages'?"),
    ],
)
def test_wrong_usage_is_one_line_and_status_2(arguments, remedy):
    result = invoke(*arguments)
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert remedy in result.stderr


def test_a_broken_tools_file_is_named_with_its_line(tmp_path):
    (path := tmp_path / "tools.py").write_text("\nimport absent_module")
    result = invoke("run", "Hi", "--model", "chat:m", "--tools", str(path))
    assert f"{path}:2: ModuleNotFoundError" in result.stderr


@pytest.mark.parametrize("format", ["mermaid", "dot"])
def test_diagram(format):
    assert invoke("diagram", "chat", "--format", format).stdout == diagram("chat", format)


def test_every_resting_state_has_its_own_exit_status():
    states = load_machine("loop").spec.states
    resting = {state for state in State if state in states and states[state].kind != "working"}
    assert exit_status.BY_STATE.keys() == resting
    assert len(set(exit_status.BY_STATE.values()) - {1, 2, 3, 4}) == len(resting)


def test_a_terminal_shows_a_live_preview_as_text_and_ctrl_c_cancels(ollama):
    ollama.play([stall(say("[red]Half\x1b]0;title\x07 way"))])
    ours, theirs = pty.openpty()
    command = [COMMAND, "run", "Hi", *options_for(ollama)]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    # A suite that was started in the background ignores SIGINT, and children inherit that.
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        command, stdout=theirs, stderr=theirs, env=environment, preexec_fn=heed_ctrl_c
    ) as process:
        os.close(theirs)
        screen = b""
        while b" way" not in screen or b"generating" not in screen:
            screen += os.read(ours, 4096)
        process.send_signal(signal.SIGINT)
        while b"cancelled:" not in screen:
            screen += os.read(ours, 4096)
    os.close(ours)
    assert rb"[red]Half\x1b]0;title\x07 way" in screen
    assert process.returncode == 130
