"""`turnstate delete` says what is gone, and what is not."""

import sqlite3
from contextlib import closing

import pytest

from tests.support.command_line import invoke
from tests.support.stores import bytes_in, change
from turnstate import Runs
from turnstate.store.sql import SqlStore
from turnstate.testing import say


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "runs.db")


def delete(path, *arguments):
    return invoke("delete", "--store", path, *arguments)


def make_old(path, *run_ids):
    for run_id in run_ids:
        change(path, f"UPDATE turnstate_runs SET updated_at = 100000 WHERE id = '{run_id}'")


def listed(path):
    return {run.run_id for run in Runs(path).find_sync()}


def test_only_runs_that_are_gone_count_as_deleted(chat, path, tmp_path):
    chat.play([say("Fine.")])
    agent = chat.agent(store=path)
    for run_id in ("idle-1", "idle-2", "live-1", "live-2"):
        agent.run_sync(f"SAID in {run_id}", conversation=run_id[:4], run_id=run_id)
    branched = agent.run_sync("a", run_id="trunk-1")
    agent.run_sync("b", after=branched, run_id="trunk-2")
    agent.run_sync("c", after=branched, run_id="branch")
    make_old(path, "idle-1", "idle-2", "live-1", "trunk-1", "trunk-2")
    result = delete(path, "--older-than", "30")
    assert result.stderr.startswith(
        "Erased 1 conversation, with 2 runs.\nKept 3 old runs of 2 conversations"
    )
    assert listed(path) == {"live-1", "live-2", "trunk-1", "trunk-2", "branch"}
    assert (result.exit_code, b"SAID in idle" in bytes_in(tmp_path)) == (0, False)


def test_what_a_server_holds_takes_an_agent(responses, path, tmp_path):
    responses.play([say("Fine.")])
    responses.agent(store=path, params={"store": True}).run_sync("Hi", run_id="r")
    result = delete(path, "--older-than", "0")
    assert (result.exit_code, listed(path)) == (1, {"r"})
    assert "--agent" in result.stderr
    assert result.stderr.endswith("Erased 0 conversations, with 0 runs.\n")
    (file := tmp_path / "desk.py").write_text(
        "from turnstate import Agent\n"
        f"agent = Agent({responses.name!r}, base_url={responses.base_url!r})"
    )
    result = delete(path, "--older-than", "0", "--agent", f"{file}:agent")
    assert (result.stderr, listed(path)) == ("Erased 1 conversation, with 1 run.\n", set())
    assert responses.other_requests == ["DELETE /v1/responses/resp_1"]


def test_bytes_that_are_still_there_are_an_error_and_go_with_the_next_try(
    chat, path, tmp_path, monkeypatch
):
    monkeypatch.setattr("turnstate.store.sqlite.PATIENCE_SECONDS", 0.05)
    chat.play([say("Fine.")])
    agent = chat.agent(store=path)
    agent.run_sync("SECRET")
    with closing(sqlite3.connect(path, isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM turnstate_runs").fetchall()
        result = delete(path, "--older-than", "0")
    assert (result.exit_code, "Deleted" in result.stderr) == (4, False)
    assert delete(path, "--older-than", "0").exit_code == 0
    assert b"SECRET" not in bytes_in(tmp_path)


def test_deleting_a_run_says_where_its_words_stay(responses, path):
    responses.play([say("Fine.")])
    for run_id in ("first", "second"):
        responses.agent(store=path).run_sync("Hi", conversation="c", run_id=run_id)
    responses.agent(store=path, params={"store": True}).run_sync("Hi", run_id="stored")
    assert "history of conversation 'c'" in delete(path, "first").stderr
    assert delete(path, "second").stderr == "Deleted 1 run.\n"
    assert "A server still holds" in delete(path, "stored").stderr


def test_ctrl_c_says_that_the_work_is_half_done(chat, path, tmp_path, monkeypatch):
    async def interrupted(store):
        raise KeyboardInterrupt

    chat.play([say("Fine.")])
    chat.agent(store=path).run_sync("SAID once", conversation="c")
    with monkeypatch.context() as patch:
        patch.setattr(SqlStore, "scrub", interrupted)
        result = delete(path, "--older-than", "0")
    assert (result.exit_code, "Run the command again" in result.stderr) == (130, True)
    assert delete(path, "--older-than", "0").exit_code == 0
    assert b"SAID" not in bytes_in(tmp_path)
