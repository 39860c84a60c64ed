"""The part of a conversation that came before a run, by the runs that it is made of."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from turnstate.journal.ledger import Entry
from turnstate.outcome.outcome import Outcome, run_of
from turnstate.protocols.history.messages import Message
from turnstate.run.state import Run


@dataclass(frozen=True)
class InnerCall:
    within: list[str]
    """The names of the calls to further agents that lead to it."""
    entry: Entry


@dataclass(frozen=True)
class EarlierRun:
    run: Run | None
    """None for messages that came as a history."""
    messages: list[Message]
    inner_calls: dict[str, list[InnerCall]]
    """By the id of each call to another agent, the calls that the agent started."""


def earlier_runs(outcome: Outcome[Any]) -> Iterator[EarlierRun]:
    """Yield the earlier runs. Their inner runs are not at hand, but the ledger has their calls."""
    latest = run_of(outcome)
    runs = {run.id: run for run in latest.lineage()}
    entries: dict[str, list[Entry]] = {}
    for entry in latest.ledger.entries():
        entries.setdefault(entry.tasks[-1], []).append(entry)

    def started_in(inner_run: str, within: list[str]) -> Iterator[InnerCall]:
        for entry in entries.get(inner_run, ()):
            yield InnerCall(within, entry)
            if entry.inner_run:
                yield from started_in(entry.inner_run, [*within, entry.name])

    before = (message for message in outcome.transcript if message.run_id != outcome.run_id)
    for run_id, messages in groupby(before, lambda message: message.run_id):
        run = runs.get(run_id or "")
        calls = (call for call in run.calls.values() if call.spec.delegates) if run else ()
        inner_calls = {call.id: list(started_in(call.inner_run_id, [])) for call in calls}
        yield EarlierRun(run, list(messages), inner_calls)
