"""The calls of a conversation that a person can settle."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from turnstate.journal.call_refs import CallRef
from turnstate.journal.ledger import Entry, Ledger
from turnstate.protocols.values import Object, copied
from turnstate.run.state import Run
from turnstate.task.facts import why_unsure


@dataclass(frozen=True)
class Doubt:
    """A call that leaves something unknown, and whose `id` a person can settle with `resume`."""

    id: str
    name: str
    """The name of the tool."""
    arguments: Object
    why: str
    lacks: Literal["effect", "result"] | None
    """What is not known of it. None if a file or a key cannot account for what is known."""


def doubts_in(ledger: Ledger, run: Run) -> list[Doubt]:
    """List the writes of unknown effect, and the calls that the run's task files had doubts of."""
    blamed = {call_id: (why, at) for call_id, why, at in _blamed_in(run)}
    found = []
    for entry in ledger.entries():
        blame, at = blamed.get(entry.call_id, (None, 0))
        is_current = at >= max(entry.at, entry.cleared_at)
        if why := _why(entry, blame if is_current else None):
            ref, arguments = CallRef((entry.call_id,), entry.round), entry.content.arguments
            found.append(Doubt(str(ref), entry.name, copied(arguments), why, _lack_of(entry)))
    return found


def _lack_of(entry: Entry) -> Literal["effect", "result"] | None:
    if why_unsure(entry) or not entry.is_write:
        return "effect"
    return None if entry.content.result else "result"


def _why(entry: Entry, blame: str | None) -> str | None:
    if entry.status == "started" and entry.run_id and entry.server_id is None:
        return blame and f"{entry.name} is open in run {entry.run_id!r}, and is settled there"
    if entry.is_in_doubt and (blame or entry.inner_run is None):
        return why_unsure(entry)
    return None if entry.status == "void" else blame


def _blamed_in(run: Run) -> Iterator[tuple[str, str, float]]:
    """Yield the id of each call that the run had a doubt of, with why and when."""
    for call_id, why in run.state_doubts.items():
        yield call_id, why, run.path[-1].at if run.path else run.start.at
    for call in run.calls.values():
        for broken in (broken for broken in call.broken_rules if broken.doubt):
            yield str(broken.doubt), broken.error or broken.says, call.path[-1].at
        if call.rival:
            yield call.rival, f"it may have the business key of call {call.id}", call.path[-1].at
    for inner in run.inner.values():
        yield from _blamed_in(inner)
