"""Real processes: killed, paused, and racing each other."""

import os
import signal
import sqlite3
import threading
import time
from contextlib import closing
from dataclasses import replace
from itertools import count

import pytest

from devtools.local_postgres import local_postgres
from tests.support import marathon
from tests.support.teller import PROCESSES, Teller, exit_code, script
from turnstate import Agent, Applied, NotApplied, StoreError
from turnstate.store import database
from turnstate.testing import call, say


@pytest.fixture
def teller(ollama, durable, tmp_path):
    ollama.play(script)
    return Teller(ollama.base_url, durable, tmp_path / "ledger")


@pytest.mark.parametrize("reconciles", [False, True])
def test_a_kill_at_every_point_never_pays_twice(teller, reconciles):
    teller = replace(teller, reconciles=reconciles)

    def is_killed_at(point):
        victim = replace(teller, signal_at=point, lease_seconds=0.3).spawn(str(point))
        assert exit_code(victim) in (0, -signal.SIGKILL)
        return victim.exitcode != 0

    writes = next(point for point in count() if not is_killed_at(point))
    assert writes == 16
    assert is_killed_at("before paying")
    assert is_killed_at("after paying")
    in_doubt = 0
    for run_id in map(str, [*range(writes), "before paying", "after paying"]):
        outcome = teller.take_over(run_id)
        if outcome.state == "unknown_effect":
            in_doubt += 1
            assert teller.rows(run_id) <= 1
            verdict = Applied() if teller.rows(run_id) else NotApplied()
            outcome = teller.agent().resume_sync(run_id, settle={outcome.waiting[0].id: verdict})
        assert (outcome.state, teller.rows(run_id)) == ("completed", 1), run_id
    # After the intent is stored, twice inside the tool, and before the result is stored.
    assert in_doubt == (0 if reconciles else 4)


def test_a_kill_at_every_point_of_every_detour(ollama, durable, tmp_path):
    ollama.play(marathon.script)
    teller = marathon.Marathon(ollama.base_url, durable, tmp_path / "ledger", reconciles=True)
    killed_in = set()
    for point in count():
        victim = replace(teller, signal_at=point, lease_seconds=0.3).spawn(str(point))
        if exit_code(victim) == 0:
            break
        assert victim.exitcode == -signal.SIGKILL
        for outcome in [teller.agent().runs.get_sync(str(point))] if point else ():
            killed_in |= {outcome.state, *(made.state for made in outcome.calls)}
    assert killed_in >= {
        *("falling_back", "compacting", "summarising"),
        *("screening", "handing_off", "awaiting_result"),
    }
    for run_id in map(str, range(point)):
        outcome = teller.take_over(run_id)
        assert (outcome.reply, teller.rows(run_id)) == ("Paid with [card].", 1), run_id
        said = [x.text for x in outcome.transcript if x.role == "user"]
        assert (said, outcome.handed_to) == (["Pay with [card].", "Hurry."], "billing")
        assert outcome.receipts[-1].arguments == {"cents": 5}
        assert marathon.CARD not in repr(outcome.transcript)


def test_eight_processes_approve_one_run(teller):
    teller = replace(teller, approval=True)
    ids = [teller.agent().run_sync("Pay.", run_id="r").waiting[0].id]
    barrier = PROCESSES.Barrier(8)
    codes = list(
        map(exit_code, [teller.spawn("r", barrier=barrier, approve=ids) for _ in range(8)])
    )
    assert 0 in codes
    assert (set(codes) - {0, 3}, teller.rows("r")) == (set(), 1)


def test_eight_processes_share_a_new_store(teller):
    barrier = PROCESSES.Barrier(8)
    batches = [[f"{process}-{run}" for run in range(10)] for process in range(8)]
    processes = [teller.spawn(*batch, barrier=barrier) for batch in batches]
    assert list(map(exit_code, processes)) == [0] * 8
    assert {teller.rows(run_id) for batch in batches for run_id in batch} == {1}


def _pause_outside_a_transaction(process, store):
    """A process that is paused inside a SQLite transaction holds the whole file."""
    while not store.startswith("postgresql:"):
        with closing(sqlite3.connect(store, timeout=1)) as connection:
            try:
                connection.execute("BEGIN IMMEDIATE")
                return
            except sqlite3.OperationalError:
                pytest.skip(f"process {process.pid} happened to pause while renewing its lease")


def test_a_paused_owner_can_record_nothing(teller, ollama):
    paused = replace(
        teller, signal_at="before paying", signal_number=signal.SIGSTOP, lease_seconds=1
    ).spawn("r")
    try:
        while len(ollama.requests) < 2:
            time.sleep(0.01)
        _pause_outside_a_transaction(paused, teller.store)
        taken = teller.take_over("r")
        assert (taken.state, teller.rows("r")) == ("unknown_effect", 0)
    finally:
        os.kill(paused.pid, signal.SIGCONT)
    # Its one call in flight lands, although the ledger was empty a moment ago.
    assert (exit_code(paused), teller.rows("r"), len(ollama.requests)) == (3, 1, 2)
    assert teller.agent().runs.get_sync("r").journal == taken.journal


@pytest.fixture(scope="module")
def own_server():
    """The shared one, with hundreds of databases, can take minutes to recover from a crash."""
    with local_postgres() as server:
        yield server


@pytest.mark.live
@pytest.mark.parametrize("outlasts_patience", [False, True])
def test_a_postgres_restart_loses_nothing(own_server, ollama, monkeypatch, outlasts_patience):
    paid, restart = [], threading.Timer(1, own_server.start)

    def pay(cents: int):
        paid.append(cents)
        own_server.stop()
        if not outlasts_patience:
            restart.start()
        return "paid"

    ollama.play([call(pay, cents=5), say("Paid.")])
    agent = ollama.agent(tools=[pay], store=own_server.new_database())
    if outlasts_patience:
        with monkeypatch.context() as patch, pytest.raises(StoreError, match="Resume it"):
            patch.setattr(database, "PATIENCE_SECONDS", 0.1)
            agent.run_sync("Pay.", run_id="r")
        restart.start()
        restart.join()
    outcome = agent.run_sync("Pay.", run_id="r")
    restart.join()
    assert (outcome.ok, paid, len(ollama.requests)) == (True, [5], 2)
    assert agent.runs.get_sync("r").journal == outcome.journal


@pytest.mark.live
@pytest.mark.parametrize("password", ["hunter2", "hun@ter2", "hun/ter2", "hun%ter2"])
def test_a_wrong_password_is_named_and_not_shown(postgres_server, password):
    url = postgres_server.url("postgres")
    url = f"postgresql://turnstate:{password}@{url.rpartition('@')[2]}"
    with pytest.raises(Exception, match="password") as error:
        Agent("chat:m", store=url).runs.find_sync()
    assert "ter2" not in str(error.value)
