"""Eight processes send to one conversation at once, and some are killed."""

import itertools
import os
import random
import signal
from collections import Counter

import pytest

from tests.support.chatting import said
from tests.support.teller import PROCESSES, exit_code
from turnstate import Agent, Applied, Limits, NotApplied, tool
from turnstate.protocols.history.messages import read_history
from turnstate.store.database import Database
from turnstate.store.statements import runs
from turnstate.testing import call, say

SENDERS, MESSAGES = 8, 3


def script(request):
    """Pay for each message that has not been paid for, and then answer."""
    messages = read_history(request.history)
    paid = {x.calls[0].arguments["note"] for x in messages if x.role == "tool"}
    owed = [x.text for x in messages if x.role == "user" and x.text not in paid]
    return call("pay", note=owed[0]) if owed else say("Paid.")


def clerk(base_url, store, ledger, reach=lambda: None):
    def find(note: str):
        # Right in this test alone, where an earlier owner is known to be dead.
        return Applied("paid") if note in ledger.read_text().split() else NotApplied()

    @tool(reconcile=find)
    def pay(note: str):
        reach()
        with ledger.open("a") as file:
            file.write(f"{note}\n")
        reach()
        return "paid"

    limits = Limits(lease_seconds=2, backoff_seconds=0)
    return Agent("ollama:scripted", base_url=base_url, tools=[pay], store=store, limits=limits)


def send(place, number, if_busy, dies_at, barrier):
    """Its points lie before and after each journal write and each payment."""
    points, plain = itertools.count(), Database.run

    def reach():
        if next(points) == dies_at:
            os.kill(os.getpid(), signal.SIGKILL)

    def counted(database, work, *arguments, **options):
        is_write = work in (runs.create, runs.append)
        if is_write:
            reach()
        result = plain(database, work, *arguments, **options)
        if is_write:
            reach()
        return result

    Database.run = counted
    agent = clerk(*place, reach)
    barrier.wait()
    for text in texts_of(number):
        assert agent.run_sync(text, conversation="c", run_id=text, if_busy=if_busy).ok


def texts_of(sender):
    return [f"s{sender}m{number}" for number in range(MESSAGES)]


@pytest.mark.parametrize(("seed", "if_busy"), [(1, "wait"), (2, "steer")])
def test_one_ordered_history_and_no_payment_twice(ollama, durable, tmp_path, seed, if_busy):
    ollama.play(script)
    (ledger := tmp_path / "ledger").touch()
    place, rng = (ollama.base_url, durable, ledger), random.Random(seed)
    agent, barrier = clerk(*place), PROCESSES.Barrier(SENDERS)
    agent.runs.find_sync()
    deaths = [
        rng.randrange(1, 16 if if_busy == "wait" else 6) if n % 2 else None for n in range(SENDERS)
    ]
    senders = [
        PROCESSES.Process(target=send, args=(place, n, if_busy, deaths[n], barrier), daemon=True)
        for n in range(SENDERS)
    ]
    for sender in senders:
        sender.start()
    assert list(map(exit_code, senders)) == [0, -signal.SIGKILL] * (SENDERS // 2)
    texts = [text for sender in range(SENDERS) for text in texts_of(sender)]
    for text in texts:  # As clients do that got no answer, or think so.
        assert agent.run_sync(text, conversation="c", run_id=text, if_busy=if_busy).ok

    conversation = agent.conversations.get_sync("c")
    asked = said(x for x in conversation.messages if x.role == "user")
    assert Counter(asked) == Counter(texts)
    assert ledger.read_text().split() == asked
    for sender in range(SENDERS):
        assert [text for text in asked if text in texts_of(sender)] == texts_of(sender)
    whole = conversation.runs[-1].history
    assert all(x.history == whole[: len(x.history)] for x in [*ollama.requests, *conversation.runs])
    assert {run.state for run in conversation.runs} == {"completed"}
