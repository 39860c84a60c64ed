"""An explanation or an error says what is known, and each interface adds its own advice."""

import pickle
import re

import pytest

from tests.support import helpdesk
from tests.support.command_line import invoke
from turnstate import ConversationBlocked
from turnstate.outcome.outcome import explanation_of
from turnstate.support.advice import message_of
from turnstate.testing import http_error

KEYWORD, OPTION = re.compile(r"\w="), re.compile(r"--\w")


@pytest.fixture
def desk(ollama, tmp_path, monkeypatch):
    monkeypatch.setenv("HELPDESK_LEDGER", str(tmp_path / "ledger"))
    ollama.play(helpdesk.Obedient())
    return helpdesk.make(ollama.base_url, store=tmp_path / "db")


@pytest.mark.parametrize(
    ("text", "known", "keyword"),
    [
        ("refund 5", "Waiting for a person to allow or deny: issue_refund.", "approve="),
        ("refund 13", "whether it had its effect is not known.", "settle="),
        ("export", "Waiting for a result from outside: export.", "results="),
    ],
)
def test_a_wait_and_a_message_that_it_holds_up(desk, tmp_path, text, known, keyword):
    outcome = desk.run_sync(text, conversation="c", run_id="r")
    if text == "refund 13":
        outcome = desk.resume_sync("r", approve=[outcome.waiting[0].id])
    shown = invoke("show", "r", "--store", str(tmp_path / "db")).stdout
    on_page = explanation_of(outcome, "page")
    assert [known in each for each in (outcome.explanation, shown, on_page)] == [True] * 3
    assert (keyword in outcome.explanation, keyword in shown) == (True, False)
    assert not (KEYWORD.search(on_page) or OPTION.search(on_page))

    with pytest.raises(ConversationBlocked) as raised:
        desk.run_sync("Any news?", conversation="c")
    error = pickle.loads(pickle.dumps(raised.value))
    in_shell, on_page = message_of(error, "shell"), message_of(error, "page")
    assert (str(error), error.run_id) == (message_of(error, "python"), "r")
    assert 'if_busy="steer"' in str(error)
    assert "--if-busy steer" in in_shell
    assert on_page.startswith("Conversation 'c' waits in run 'r' for ")
    assert not (KEYWORD.search(in_shell) or KEYWORD.search(on_page) or OPTION.search(on_page))


def test_the_way_on_after_a_failure(chat):
    chat.play([http_error(400)])
    outcome = chat.agent().run_sync("Go.")
    known = explanation_of(outcome, None)
    advice = [explanation_of(outcome, x).removeprefix(known) for x in ("python", "shell", "page")]
    assert advice == [
        " Once the cause is gone, run again with after= to carry on.",
        " Once the cause is gone, run again with --after to carry on.",
        " Once the cause is gone, start a run after this one to carry on.",
    ]
