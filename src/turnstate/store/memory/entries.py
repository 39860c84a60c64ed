"""What the memory store keeps of a run, and of a conversation."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile

from turnstate.errors import RunBusy
from turnstate.journal.ledger import LedgerInMemory
from turnstate.journal.records import (
    Admitted,
    Letter,
    OpenedOnServer,
    Record,
    Requirements,
    Started,
    Transition,
)
from turnstate.run.folding import fold
from turnstate.run.line import SET_ASIDE, TAKEN_IN, Activity
from turnstate.run.state import Run
from turnstate.store.base import Lease
from turnstate.store.line import Activities, Line
from turnstate.store.refusals import unended_before
from turnstate.store.summaries import ConversationSummary, RunSummary, prompt_start


@dataclass(eq=False)
class Entry:
    start: Started
    records: list[Record]
    is_named: bool
    owner: Lease | None
    duty: Requirements | None
    step: Transition | None = None
    is_asked_for: bool = False
    is_stop_asked: bool = False
    at_work: Lease | None = None
    follows: "Entry | None" = field(default=None, repr=False)
    """The run before it when it joined a line. `after=` brings the earlier run along itself."""
    inner: "list[Entry]" = field(default_factory=list)
    inbox: dict[str, Letter] = field(default_factory=dict)
    heard: set[str] = field(default_factory=set)
    """The ids of the messages from `send` that it has heard."""
    place: int | None = None
    receiver: str | None = None

    @property
    def has_ended(self) -> bool:
        return self.step is not None and self.step.kind == "final"

    @property
    def state(self) -> str:
        return self.step.dest if self.step else "ready"

    @property
    def activity(self) -> Activity:
        return Activity(
            self.start.run_id,
            self.place,
            self.state,
            self.step.kind if self.step else "working",
            len(self.records),
            (self.step or self.start).at,
            self.owner is not None,
            self.is_stop_asked,
        )

    @property
    def summary(self) -> RunSummary:
        start, step = self.start, self.step
        return RunSummary(
            start.run_id,
            self.state,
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
            self.receiver if self.state == TAKEN_IN else None,
            list(step.needs) if step else [],
            step.deadline if step else None,
        )

    def family(self) -> "Iterator[Entry]":
        yield self
        for entry in self.inner:
            yield from entry.family()

    def ask_to_stop(self) -> None:
        for entry in self.family():
            entry.is_stop_asked = entry.is_asked_for = True
            if entry.owner:
                entry.owner.note_stop()

    def as_run(self) -> Run:
        run = fold(self.records)
        if run.awaits_turn and self.has_ended:
            with suppress(RunBusy):
                run.earlier = self.earlier()
        return run

    def earlier(self) -> Run | None:
        """Return the run that it follows. An admitted run brings along all before it."""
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
class Kept(Line):
    """A conversation, for as long as the store has any run of it."""

    id: str
    in_memory: LedgerInMemory
    entries: dict[str, Entry] = field(default_factory=dict)
    line: list[Entry] = field(default_factory=list)
    active: dict[str, Entry] = field(default_factory=dict)
    """Those of the entries that have not ended, or that have an owner."""
    labels: dict[tuple[str, str], None] = field(default_factory=dict)
    """In the order in which they were last given."""
    labels_of_deleted: dict[tuple[str, str], None] = field(default_factory=dict)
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

    def activities(self) -> Activities:
        return Activities(entry.activity for entry in self.active.values())

    def journal(self, run_id: str) -> list[Record]:
        return self.entries[run_id].records

    def stop(self, run_id: str) -> None:
        self.entries[run_id].ask_to_stop()

    def post(self, message_id: str, receiver: str) -> None:
        self.entries[message_id].receiver = receiver

    def set_aside(self, message_id: str, ending: Transition) -> None:
        entry = self.entries[message_id]
        entry.records.append(ending)
        entry.step, entry.owner = ending, None
        self.in_memory.driven.discard(message_id)
        self._leave_line(entry, is_in_histories=False)
        entry.follows = None
        for other in (other for other in self.active.values() if other.receiver == message_id):
            other.receiver = None

    def blank(self, start: Started, blank: Started) -> None:
        entry = self.entries[start.run_id]
        entry.start = entry.records[0] = blank
        self.labels = dict(self.labels_of_deleted)
        for other in self.entries.values():
            self._note_labels(other)

    def add(self, entry: Entry, *, is_in_line: bool) -> None:
        self.entries[entry.start.run_id] = self.active[entry.start.run_id] = entry
        if is_in_line:
            entry.place = (self.line[-1].place or 0) + 1 if self.line else 1
            self.line.append(entry)
        self._note_labels(entry)

    def _note_labels(self, entry: Entry) -> None:
        for label in entry.start.labels.items():
            self.labels.pop(label, None)
            self.labels[label] = None

    def remove(self, entry: Entry) -> None:
        del self.entries[entry.start.run_id]
        self.labels_of_deleted |= dict.fromkeys(entry.start.labels.items())
        self._leave_line(entry, is_in_histories=entry.has_ended)

    def _leave_line(self, entry: Entry, *, is_in_histories: bool) -> None:
        self.active.pop(entry.start.run_id, None)
        self.line, entry.place = [other for other in self.line if other is not entry], None
        for other in () if is_in_histories else self.entries.values():
            # A deleted run may stand between them, and is still in the other's history.
            last = other
            while last.follows and last.follows is not entry and not self._has(last.follows):
                last = last.follows
            if last.follows is entry:
                last.follows = entry.follows
        if not self.line:
            # A conversation is found by its line, so a branch takes the place of one that is gone.
            self.line = self.branches()[-1:]
            for branch in self.line:
                branch.place = 1

    def _has(self, entry: Entry) -> bool:
        return self.entries.get(entry.start.run_id) is entry

    def branches(self) -> list[Entry]:
        others = (x for x in self.entries.values() if x.place is None and not x.start.parent)
        return [entry for entry in others if entry.state not in SET_ASIDE]

    @property
    def summary(self) -> ConversationSummary:
        first, latest = self.line[0].summary, self.line[-1].summary
        unended = self.activities().line
        return ConversationSummary(
            self.id,
            unended[0].state if unended else latest.state,
            latest.agent,
            first.prompt,
            first.started_at,
            latest.updated_at,
            dict(self.labels.keys()),
            latest.cursor,
        )
