"""The calls of a conversation that a person can settle."""

from collections.abc import Iterator
from dataclasses import dataclass

from turnstate.journal.call_refs import CallRef
from turnstate.journal.ledger import Entry, Ledger
from turnstate.protocols.values import Object, copied
from turnstate.run.state import Run
from turnstate.task.learning import why_unsure


@dataclass(frozen=True)
class Doubt:
    """A call that leaves something unknown, and whose `id` a person can settle with `resume`."""

    id: str
    name: str
    """The name of the tool."""
    arguments: Object
    why: str


def doubts_in(ledger: Ledger, run: Run) -> list[Doubt]:
    """List the writes of unknown effect, and the calls that the run's task files had doubts of."""
    blamed = dict(_blamed_in(run))
    return [
        Doubt(str(CallRef((x.call_id,), x.round)), x.name, copied(x.content.arguments), why)
        for x in ledger.entries()
        if (why := _why(x, blamed.get(x.call_id)))
    ]


def _why(entry: Entry, blame: str | None) -> str | None:
    is_followed = entry.status == "started" and entry.run_id and entry.server_id is None
    if is_followed or entry.status == "void" or (entry.is_settled and entry.content.result):
        return None
    if entry.is_in_doubt and (blame or entry.inner_run is None):
        return why_unsure(entry)
    if blame and entry.content.result is None:
        return f"the result of {entry.name} is not known"
    return blame


def _blamed_in(run: Run) -> Iterator[tuple[str, str]]:
    yield from run.state_doubts.items()
    for call in run.calls.values():
        yield from ((x.doubt, x.error or x.says) for x in call.broken_rules if x.doubt)
    for inner in run.inner.values():
        yield from _blamed_in(inner)
