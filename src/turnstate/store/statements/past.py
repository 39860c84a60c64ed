"""Ended runs and their ledger entries, kept as the store's text until something looks at them.

A message to a long, summarised chat then decodes little more than its request shows. The text is
read at once all the same, so that the core does no I/O and an outcome outlasts an erasure.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from turnstate.errors import StoreError
from turnstate.journal import encoding
from turnstate.journal.ledger import Content, Entry
from turnstate.journal.records import Record
from turnstate.run.folding import fold
from turnstate.run.ledger import contents_in
from turnstate.run.state import Run
from turnstate.store.statements import journals
from turnstate.support.cached import cached_property
from turnstate.support.deferred import deferred, is_deferred

LedgerRow = tuple[str | None, str]
"""The id of the run that an entry points to, and its text."""


@dataclass
class _Journal:
    run_id: str
    conversation: str
    rows: Sequence[tuple[int, str]]
    earlier: Run | None

    @cached_property
    def records(self) -> list[Record]:
        return journals.in_conversation(journals.decoded(self.run_id, self.rows), self.conversation)

    def __call__(self) -> Run:
        return fold(self.records, self.earlier)


def run_of(
    run_id: str, conversation: str, rows: Sequence[tuple[int, str]], earlier: Run | None
) -> Run:
    known = {} if encoding.may_replace_runs(min(rows)[1]) else {"earlier": earlier}
    return deferred(Run, _Journal(run_id, conversation, rows, earlier), known)


class _Contents:
    def __init__(self, run: Run) -> None:
        self.run = run

    @cached_property
    def by_entry(self) -> dict[str, Content]:
        return contents_in(self.run)


def changes_of(rows: Sequence[LedgerRow], runs: Mapping[str, Run]) -> list[Entry]:
    """Return a ledger's changes, each with its content from the run that its call points to."""
    outlines = encoding.outlines_of([text for _, text in rows])
    latest = {outline["id"]: row for outline, row in zip(outlines, rows, strict=True)}
    contents = {run_id: _Contents(run) for run_id, run in runs.items()}
    changes = []
    for outline, row in zip(outlines, rows, strict=True):
        holder = latest[outline["id"]]
        source = contents.get(holder[0] or "")
        make = partial(_change, row, holder, source)
        # A deferred entry keeps its whole run in memory, which only pays while that is text.
        is_text = source is not None and is_deferred(source.run)
        changes.append(deferred(Entry, make, outline) if is_text else make())
    return changes


def entry_of(row: LedgerRow) -> Entry:
    """Return an entry as its row has it, which is without content if it points to a run."""
    return replace(encoding.decode_entry(row[1]), run_id=row[0])


def with_content(entry: Entry, latest: Content) -> Entry:
    """Give a call's earlier change the arguments of its latest, and a result only if it had one."""
    if entry.run_id is None:
        return entry
    return replace(
        entry, content=latest if entry.status == "succeeded" else replace(latest, result=None)
    )


def _change(row: LedgerRow, latest: LedgerRow, source: _Contents | None) -> Entry:
    entry = entry_of(row)
    if latest[0] is None:
        return with_content(entry, entry_of(latest).content)
    if source is None or entry.id not in source.by_entry:
        raise StoreError(
            f"The ledger has call {entry.call_id}, whose journal is missing. Restore the store "
            "from a backup."
        )
    return with_content(entry, source.by_entry[entry.id])
