"""What the memory store keeps of a run, and of a conversation."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile

from turnstate.errors import RunBusy
from turnstate.journal.beginnings import Duty
from turnstate.journal.ledger import LedgerInMemory
from turnstate.journal.records import Admitted, Letter, OpenedOnServer, Record, Started, Transition
from turnstate.run.folding import fold
from turnstate.run.state import Run
from turnstate.store.base import Lease
from turnstate.store.refusals import unended_before
from turnstate.store.summaries import ConversationSummary, RunSummary, prompt_start


@dataclass(eq=False)
class Entry:
    start: Started
    records: list[Record]
    is_named: bool
    owner: Lease | None
    duty: Duty | None
    step: Transition | None = None
    is_asked_for: bool = False
    is_stop_asked: bool = False
    at_work: Lease | None = None
    follows: "Entry | None" = field(default=None, repr=False)
    """The run before it when it joined a line. `after=` brings the earlier run along itself."""
    inner: "list[Entry]" = field(default_factory=list)
    inbox: dict[str, Letter] = field(default_factory=dict)
    heard: list[str] = field(default_factory=list)

    @property
    def has_ended(self) -> bool:
        return self.step is not None and self.step.kind == "final"

    @property
    def summary(self) -> RunSummary:
        start, step = self.start, self.step
        return RunSummary(
            start.run_id,
            step.dest if step else "ready",
            step.kind if step else "working",
            f"{start.protocol}:{start.model}",
            prompt_start(start),
            start.at,
            (step or start).at,
            self.owner is not None,
            self.duty.agent if self.duty else None,
            start.parent,
            self.at_work is not None,
            start.conversation_id,
            dict(start.labels),
        )

    def family(self) -> "Iterator[Entry]":
        yield self
        for entry in self.inner:
            yield from entry.family()

    def as_run(self) -> Run:
        run = fold(self.records)
        if run.awaits_turn and self.has_ended:
            with suppress(RunBusy):
                run.earlier = self.earlier()
        return run

    def earlier(self) -> Run | None:
        """An admitted run brings along all before it."""
        chain: list[Entry] = []
        entry, run = self, None
        while entry.follows and not any(isinstance(x, Admitted) for x in entry.records if chain):
            chain.append(entry := entry.follows)
        for entry in reversed(chain):
            if not entry.has_ended:
                raise unended_before(self.start.run_id)
            run = fold(entry.records, run)
        return run


@dataclass(eq=False)
class Kept:
    """A conversation, for as long as the store has any run of it."""

    id: str
    in_memory: LedgerInMemory
    entries: dict[str, Entry] = field(default_factory=dict)
    line: list[Entry] = field(default_factory=list)
    labels: dict[tuple[str, str], None] = field(default_factory=dict)
    """In the order in which they were last given."""
    on_server: set[OpenedOnServer] = field(default_factory=set)
    keyed: dict[tuple[str, str], int] = field(default_factory=dict)
    """By tool and form of key, how long the ledger was when the store last took its keys."""
    deleted: dict[str, set[str]] = field(default_factory=dict)
    """By nonce, the deleted runs that a later one still follows, each with its family's nonces."""

    def detach_deleted(self) -> None:
        """Leave in the ledger only what stays of the deleted runs that nothing follows any more."""
        followed = self._followed()
        gone = {
            x for nonce in [*self.deleted] if nonce not in followed for x in self.deleted.pop(nonce)
        }
        ledger = self.in_memory.ledger
        left = ledger.left_of(lambda x: x.run_id is not None and x.id.partition("-")[0] in gone)
        self.in_memory.ledger = ledger.with_changes(left)

    def _followed(self) -> set[str]:
        nonces: set[str] = set()
        for entry in self.entries.values():
            while entry.follows and entry.follows.start.nonce not in nonces:
                nonces.add((entry := entry.follows).start.nonce)
            earlier = entry.start.inherited and entry.start.inherited.earlier
            for run in takewhile(
                lambda x: x.start.nonce not in nonces, earlier.lineage() if earlier else ()
            ):
                nonces.add(run.start.nonce)
        return nonces

    def unended(self, before: Entry | None = None) -> list[Entry]:
        ahead = self.line[: self.line.index(before)] if before else self.line
        return [entry for entry in ahead if not entry.has_ended]

    def add(self, entry: Entry, *, is_in_line: bool) -> None:
        self.entries[entry.start.run_id] = entry
        self.line += [entry] * is_in_line
        for label in entry.start.labels.items():
            self.labels.pop(label, None)
            self.labels[label] = None

    def remove(self, entry: Entry, *, is_in_histories: bool) -> None:
        del self.entries[entry.start.run_id]
        self.line = [other for other in self.line if other is not entry]
        for other in self.entries.values():
            other.inbox.pop(entry.start.run_id, None)
            if other.follows is entry and not is_in_histories:
                other.follows = entry.follows
        if not self.line:
            self.line = [x for x in self.entries.values() if not x.start.parent][-1:]

    @property
    def summary(self) -> ConversationSummary:
        first, latest = self.line[0].summary, self.line[-1].summary
        state = next((entry.summary for entry in self.unended()), latest).state
        return ConversationSummary(
            *(self.id, state, latest.agent, first.prompt, first.started_at, latest.updated_at),
            dict(self.labels.keys()),
            latest.cursor,
        )
