"""The store's interface, on plain objects."""

import threading
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from turnstate.errors import HandedOver
from turnstate.journal.ledger import Ledger, LedgerInMemory
from turnstate.journal.records import (
    Heard,
    Letter,
    OpenedOnServer,
    Record,
    Started,
    Transition,
)
from turnstate.journal.rulings import TaskMoved
from turnstate.machine.graph import StepCounts
from turnstate.run.state import Run
from turnstate.store import base
from turnstate.store.base import (
    EarlierKeys,
    KeyTakenElsewhere,
    Lease,
    LedgerMoved,
    Posting,
    Store,
    StoredConversation,
)
from turnstate.store.memory.entries import Entry, Kept
from turnstate.store.refusals import (
    busy,
    check_beginnable,
    check_deletable,
    check_idle,
    check_joinable,
    ended,
    unknown_conversation,
    unknown_run,
)
from turnstate.store.summaries import ConversationSummary, Query, RunSummary, position_of
from turnstate.support.forks import PerProcess

# A repeated approval or cancellation should still find the run that it ended.
_RECENT_ENDINGS = 256
# One for all stores, since the runs of two agents can share a conversation and its ledger.
_LOCK = PerProcess(threading.Lock)


Summary = TypeVar("Summary", RunSummary, ConversationSummary)


class MemoryStore(Store):
    """Keeps only the runs that someone can ask for again, so that memory stays flat."""

    def __init__(self) -> None:
        self._entries: dict[str, Entry] = {}
        self._ended: deque[Entry] = deque()
        self._conversations: dict[str, Kept] = {}
        self._receivers: dict[str, str] = {}
        """The run that heard each message which steered."""
        self._left_on_servers: dict[str, set[OpenedOnServer]] = {}
        """By conversation, from runs that have been deleted."""
        self._keys: dict[str, set[str]] = {}
        """The keys that hold for the whole store: by digest, the entries that have each."""

    async def create(self, lease: Lease, start: Started, *, is_named: bool) -> Started | None:
        with _LOCK.get():
            if start.run_id in self._entries or start.run_id in self._receivers:
                return None
            outer = None if start.parent is None else self._entry(start.parent)
            name = start.conversation_id
            kept = self._conversations.get(name) or Kept(name, start.in_memory)
            latest = kept.line[-1] if kept.line else None
            unended = kept.unended() if start.if_busy else []
            if latest and start.if_busy:
                check_joinable(start, lease.seconds, [x.summary for x in unended])
            if latest is None:
                check_beginnable(start)
            else:
                is_named = is_named or latest.is_named
                start = replace(base.later_than(start, latest.summary), in_memory=kept.in_memory)
            is_named = is_named or start.is_chat or bool(start.labels)
            entry = Entry(start, [start], is_named, lease, start.duty)
            entry.follows = latest if start.if_busy else None
            earlier = start.inherited and start.inherited.earlier
            goes_on = bool(latest and earlier and earlier.start.nonce == latest.start.nonce)
            kept.add(entry, is_in_line=not latest or bool(start.if_busy) or goes_on)
            kept.in_memory.driven.add(start.run_id)
            if earlier:
                kept.in_memory.ledger = kept.in_memory.ledger.with_missing(earlier.ledger)
            if outer:
                outer.inner.append(entry)
            if unended and start.if_busy == "steer":
                unended[0].inbox[start.run_id] = base.as_letter(start)
            self._entries[start.run_id], self._conversations[name] = entry, kept
            return start

    async def claim(self, lease: Lease) -> list[Record]:
        with _LOCK.get():
            entry = self._entry(lease.run_id)
            if entry.owner:
                raise busy(lease.run_id)
            entry.owner = lease
            entry.start.in_memory.driven.add(lease.run_id)
            lease.is_stop_asked = entry.is_stop_asked
            lease.finds_tool_at_work = entry.at_work is not None
            return list(entry.records)

    async def append(
        self, lease: Lease, sequence: int, records: Sequence[Record], posting: Posting | None = None
    ) -> None:
        with _LOCK.get():
            if len((entry := self._owned(lease)).records) != sequence:
                raise busy(lease.run_id)
            if entry.inbox or lease.messages_seen:
                base.require_messages_seen(lease, records, lambda: self._inbox(entry))
            if posting:
                self._post(entry.start.in_memory, posting)
            entry.records += records
            entry.duty = base.latest_duty(records) or entry.duty
            if step := base.latest_step(records):
                entry.step = step
                entry.is_asked_for = entry.is_asked_for or step.kind == "waiting"
            for record in records:
                if isinstance(record, Heard | OpenedOnServer):
                    self._note(entry, record)

    def _note(self, entry: Entry, record: Heard | OpenedOnServer) -> None:
        if isinstance(record, OpenedOnServer):
            self._kept(entry).on_server.add(record)
        else:
            if sent := self._kept(entry).entries.get(record.id):
                self._forget(sent, is_in_histories=False)
            entry.inbox.pop(record.id, None)
            entry.heard.append(record.id)
            self._receivers[record.id] = entry.start.run_id

    async def ahead_of(self, run_id: str) -> list[RunSummary]:
        with _LOCK.get():
            entry = self._entry(run_id)
            return [ahead.summary for ahead in self._kept(entry).unended(entry)]

    async def earlier(self, run_id: str) -> Run | None:
        with _LOCK.get():
            return self._entry(run_id).earlier()

    async def withdraw(self, lease: Lease) -> None:
        with _LOCK.get():
            if receiver := self._receivers.get(lease.run_id):
                raise HandedOver(lease.run_id, receiver)
            if lease.run_id in self._entries and not (entry := self._owned(lease)).has_ended:
                self._forget(entry)

    async def post(self, run_id: str, letter_id: str, letter: Letter) -> None:
        with _LOCK.get():
            steers = isinstance(letter, Heard) and letter.sent_as
            if letter_id in self._receivers or (steers and letter_id not in self._entries):
                return
            if (
                (entry := self._entry(run_id)).has_ended
                and isinstance(letter, Heard)
                and not steers
            ):
                raise ended(run_id)
            entry.inbox.setdefault(letter_id, letter)

    async def inbox(self, run_id: str) -> dict[str, Letter]:
        with _LOCK.get():
            return self._inbox(entry) if (entry := self._entries.get(run_id)) else {}

    def _inbox(self, entry: Entry) -> dict[str, Letter]:
        return {
            letter_id: letter
            for letter_id, letter in entry.inbox.items()
            if not (sent := self._entries.get(letter_id))
            or not (sent.is_stop_asked or sent.has_ended)
        }

    async def discard(self, letter_id: str) -> None:
        with _LOCK.get():
            for entry in self._entries.values():
                entry.inbox.pop(letter_id, None)

    async def ledger(self, start: Started) -> Ledger:
        return start.in_memory.ledger

    async def amend(self, start: Started, posting: Posting) -> None:
        with _LOCK.get():
            self._post(start.in_memory, posting)

    def _post(self, kept: LedgerInMemory, posting: Posting) -> None:
        if kept.ledger.length != posting.seen:
            raise LedgerMoved
        changes = posting.changes
        given_back = {entry.id for entry in changes if entry.status == "void"}
        claims = {x.claims: x.id for x in changes if x.claims}
        for digest in claims:
            if self._keys.get(digest, set()) - given_back:
                raise KeyTakenElsewhere(digest)
        for holders in self._keys.values() if given_back else ():
            holders.difference_update(given_back)
        self._keys |= {digest: {entry_id} for digest, entry_id in claims.items()}
        kept.ledger = posting.ledger

    async def is_driven(self, start: Started, run_id: str) -> bool:
        return run_id in start.in_memory.driven

    async def ledgers_without_keys(self, tool: str, form: str) -> dict[str, Ledger]:
        with _LOCK.get():
            return {
                name: kept.in_memory.ledger
                for name, kept in self._conversations.items()
                if kept.keyed.get((tool, form), 0) != kept.in_memory.ledger.length
            }

    async def add_keys(self, keys: EarlierKeys) -> None:
        with _LOCK.get():
            kept = self._conversations.get(keys.conversation)
            if kept and kept.in_memory.ledger.length == keys.seen:
                kept.keyed[keys.tool, keys.form] = keys.seen
                for entry_id, digest in keys.digests.items():
                    self._keys.setdefault(digest, set()).add(entry_id)

    async def release(self, lease: Lease, *, is_tool_at_work: bool = False) -> None:
        with _LOCK.get():
            entry = self._entries.get(lease.run_id)
            if not (entry and entry.owner is lease):
                return
            entry.start.in_memory.driven.discard(lease.run_id)
            entry.owner = None
            entry.at_work = lease if is_tool_at_work else entry.at_work
            if entry.is_named or entry.start.parent is not None:
                return
            if not entry.is_asked_for:
                self._forget(entry)
            elif entry.summary.kind == "final":
                self._ended.append(entry)
                if len(self._ended) > _RECENT_ENDINGS:
                    self._forget(self._ended.popleft())

    async def end_work(self, lease: Lease) -> None:
        if (entry := self._entries.get(lease.run_id)) and entry.at_work is lease:
            entry.at_work = None

    async def ask_to_stop(self, run_id: str) -> None:
        with _LOCK.get():
            for entry in self._entry(run_id).family():
                entry.is_stop_asked = entry.is_asked_for = True
                if entry.owner:
                    entry.owner.note_stop()

    async def read(self, run_id: str, start: int = 0) -> list[Record]:
        return self._entry(run_id).records[start:]

    async def summary(self, run_id: str) -> RunSummary:
        return self._entry(run_id).summary

    async def find(self, query: Query) -> list[RunSummary]:
        with _LOCK.get():
            runs = [entry.summary for entry in self._entries.values()]
        return _page(
            query,
            (
                run
                for run in runs
                if query.labels.items() <= run.labels.items()
                and query.conversation in (None, run.conversation_id)
                and not (query.is_stuck and (run.kind == "final" or run.has_owner or run.parent))
            ),
        )

    async def count_steps(self) -> StepCounts:
        with _LOCK.get():
            records = [record for entry in self._entries.values() for record in entry.records]
        steps = (
            x
            for x in records
            if isinstance(x, Transition) or (isinstance(x, TaskMoved) and not x.why)
        )
        return StepCounts((x.machine, x.source, x.dest) for x in steps if x.dest)

    async def find_conversations(self, query: Query) -> list[ConversationSummary]:
        with _LOCK.get():
            return _page(
                query,
                (
                    kept.summary
                    for kept in self._conversations.values()
                    if query.labels.items() <= kept.labels.keys()
                ),
            )

    async def read_conversation(self, conversation: str) -> StoredConversation:
        with _LOCK.get():
            kept = self._conversation(conversation)
            line = {*kept.line}
            branches = [x for x in kept.entries.values() if not (x in line or x.start.parent)]
            runs = ([entry.as_run() for entry in part] for part in (kept.line, branches))
            return StoredConversation(kept.summary, next(runs), next(runs), kept.in_memory.ledger)

    async def delete_conversation(
        self,
        conversation: str,
        *,
        force: bool,
        gone: Collection[OpenedOnServer],
        idle_since: float | None = None,
    ) -> list[OpenedOnServer]:
        with _LOCK.get():
            on_servers = self._left_on_servers.get(conversation, set())
            if on_servers:
                kept = self._conversations.get(conversation) or Kept(conversation, LedgerInMemory())
            else:
                kept = self._conversation(conversation)
            runs = [entry.summary for entry in kept.entries.values()]
            check_idle(runs, idle_since)
            check_deletable(runs, force)
            kept.on_server.difference_update(gone)
            on_servers.difference_update(gone)
            if not (left := list(kept.on_server | on_servers)):
                for entry in kept.entries.values():
                    self._unlist(entry)
                self._conversations.pop(conversation, None)
                self._left_on_servers.pop(conversation, None)
            return left

    async def left_on_servers(self, conversation: str) -> list[OpenedOnServer]:
        with _LOCK.get():
            left = self._left_on_servers.get(conversation, set())
            kept = self._conversations.get(conversation)
            return list(left | kept.on_server if kept else left)

    async def delete(self, run_id: str, *, force: bool) -> bool:
        with _LOCK.get():
            if (entry := self._entry(run_id)).start.parent is not None:
                return False
            check_deletable([member.summary for member in entry.family()], force)
            if opened := (kept := self._kept(entry)).on_server:
                self._left_on_servers.setdefault(kept.id, set()).update(opened)
            self._forget(entry)
            kept.deleted[entry.start.nonce] = {member.start.nonce for member in entry.family()}
            kept.detach_deleted()
            return True

    def _forget(self, entry: Entry, *, is_in_histories: bool = True) -> None:
        if self._entries.get(entry.start.run_id) is not entry:
            return
        kept = self._kept(entry)
        for member in entry.family():
            self._unlist(member)
            kept.remove(member, is_in_histories=is_in_histories and member.has_ended)
        if not kept.entries:
            del self._conversations[kept.id]

    def _unlist(self, entry: Entry) -> None:
        del self._entries[entry.start.run_id]
        entry.start.in_memory.driven.discard(entry.start.run_id)
        for message_id in entry.heard:
            del self._receivers[message_id]
        if entry.is_asked_for and entry in self._ended:
            self._ended.remove(entry)

    def _kept(self, entry: Entry) -> Kept:
        return self._conversations[entry.start.conversation_id]

    def _conversation(self, conversation: str) -> Kept:
        if (kept := self._conversations.get(conversation)) is None:
            raise unknown_conversation(conversation)
        return kept

    def _entry(self, run_id: str) -> Entry:
        if (entry := self._entries.get(run_id)) is None:
            receiver = self._receivers.get(run_id)
            raise HandedOver(run_id, receiver) if receiver else unknown_run(run_id)
        return entry

    def _owned(self, lease: Lease) -> Entry:
        entry = self._entries.get(lease.run_id)
        if not (entry and entry.owner is lease):
            raise busy(lease.run_id)
        return entry


def _page(query: Query, summaries: Iterable[Summary]) -> list[Summary]:
    found = [
        summary
        for summary in summaries
        if (not query.states or summary.state in query.states)
        and (query.updated_before is None or summary.updated_at < query.updated_before)
        and query.agent in (None, summary.agent)
        and (query.before is None or position_of(summary.cursor) < query.before)
    ]
    return sorted(found, key=lambda x: position_of(x.cursor), reverse=True)[: query.limit]
