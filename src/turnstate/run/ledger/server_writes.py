"""Tell people and models of the writes that a server's own tools made, or may have made."""

import json
from collections.abc import Iterable, Iterator

from turnstate.journal.call_events import Wait
from turnstate.journal.ledger import Entry, Ledger
from turnstate.journal.records import ServerWriteSettled, Told
from turnstate.run.call import wait_for_server
from turnstate.run.state import Run

_LONGEST = 2000
_HEADING = (
    "[From turnstate, not the user: a response of yours was lost after the server ran tools.]"
)
_FATES = {
    "succeeded": "succeeded. Do not repeat it",
    "errored": "reported an error, possibly after some effect",
    "started": "was started, and whether it had its effect is not known. Do not repeat it",
    "void": "had no effect, as a person has found",
}


class _UnheardWrites:
    first: tuple[Entry, ...] = ()

    def concerns(self, entry: Entry) -> bool:
        return entry.is_write and entry.server_id is not None

    def step(self, value: tuple[Entry, ...], entry: Entry) -> tuple[Entry, ...]:
        return (*value, entry) if entry.is_unheard else value


_UNHEARD_WRITES = _UnheardWrites()


def news_for_model(run: Run) -> Told | None:
    """Return what the history lacks of the server's writes, unless the model has been told."""
    ledger = run.ledger
    if not ledger.length or (run.attempts and not run.server_settlements):
        return None
    settled = filter(None, map(ledger.get, run.server_settlements))
    started = (entry for entry in ledger.started.values() if entry.is_unheard)
    untold = {
        f"{entry.id} {entry.status}": entry
        for entry in [*ledger.fold(_UNHEARD_WRITES), *started, *settled]
        if entry.tasks[1:] == run.tasks[1:]
    }
    for each in run.lineage():
        if not untold:
            return None
        untold = {mark: entry for mark, entry in untold.items() if mark not in each.told}
    return Told("\n".join([_HEADING, *accounts_of(untold.values())]), [*untold]) if untold else None


def accounts_of(entries: Iterable[Entry]) -> Iterator[str]:
    """Yield a sentence for each. What a tool wrote stays inside its JSON."""
    for entry in entries:
        content, name = entry.content, json.dumps(entry.name)
        account = f"The server's {name}({content.written[:_LONGEST]}) {_FATES[entry.status]}."
        if content.result:
            account += f" Its result: {json.dumps(*content.result, ensure_ascii=False)[:_LONGEST]}"
        yield account


def settlements_due(run: Run) -> Iterator[ServerWriteSettled]:
    """Yield what a person has said in the ledger of the server's writes that the run waits for."""
    for entry_id in run.unknown_server_writes() if run.waits_for_server else ():
        if (entry := run.ledger.get(entry_id)) and entry.is_settled:
            yield ServerWriteSettled(entry_id, entry.status == "succeeded", entry.receipt.result)


def waits_inside(inner_run: str, ledger: Ledger) -> list[Wait]:
    """Return the server's writes of an ended inner run of which nothing is known."""
    return [
        wait_for_server(entry.id, entry.name, entry.content.arguments)
        for entry in ledger.started.values()
        if entry.server_id is not None and inner_run in entry.tasks
    ]
