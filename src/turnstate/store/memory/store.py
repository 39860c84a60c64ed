"""The store's interface, on plain objects."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from turnstate.journal.ledger import Ledger, LedgerInMemory
from turnstate.journal.records import (
    Letter,
    MessageReceived,
    OpenedOnServer,
    Record,
    Started,
    Transition,
)
from turnstate.journal.task_records import TaskMoved
from turnstate.machine.graph import StepCounts, counted_name
from turnstate.run.line import SET_ASIDE, TAKEN_IN, WITHDRAWN, LineMessage, Verdict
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
from turnstate.store.line import Activities, verdict_for_missing
from turnstate.store.memory.entries import Entry, Kept
from turnstate.store.refusals import (
    busy,
    check_deletable,
    check_idle,
    ended,
    require_own_run,
    unknown_conversation,
    unknown_run,
)
from turnstate.store.summaries import ConversationSummary, Query, RunSummary, position_of
from turnstate.support.forks import PerProcess
from turnstate.support.waiters import Waiters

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
        self._waiters = Waiters[Activities]()
        self._left_on_servers: dict[str, set[OpenedOnServer]] = {}
        """By conversation, from runs that have been deleted."""
        self._keys: dict[str, set[str]] = {}
        """The keys that hold for the whole store: by digest, the entries that have each."""

    async def create(self, lease: Lease, start: Started, *, is_named: bool) -> Started | None:
        with _LOCK.get():
            if (same := self._entries.get(start.run_id)) and same.state != WITHDRAWN:
                return None
            outer = None if start.parent is None else self._entry(start.parent)
            lease.conversation = name = start.conversation_id
            kept = self._conversations.get(name) or Kept(name, start.in_memory)
            latest = kept.line[-1] if kept.line else None
            summary = latest.summary if latest else None
            start, lease.arrival = kept.arrive(start, summary, lease.seconds)
            if same:
                self._forget(same)
            if latest:
                is_named = is_named or latest.is_named
                start = replace(start, in_memory=kept.in_memory)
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
            if lease.arrival:
                kept.carry_out(start.run_id, lease.arrival)
            self._entries[start.run_id], self._conversations[name] = entry, kept
            return start

    async def claim(self, lease: Lease) -> list[Record]:
        with _LOCK.get():
            entry = self._entry(lease.run_id)
            if entry.owner:
                raise busy(lease.run_id)
            entry.owner, lease.conversation = lease, entry.start.conversation_id
            self._kept(entry).active[lease.run_id] = entry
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
            if entry.inbox or lease.messages_seen or len(self._kept(entry).active) > 1:
                base.require_messages_seen(lease, records, lambda: self._inbox(entry))
            if posting:
                self._post(entry.start.in_memory, posting)
            entry.records += records
            entry.duty = base.latest_duty(records) or entry.duty
            if step := base.latest_step(records):
                entry.step = step
                entry.is_asked_for = entry.is_asked_for or step.kind == "waiting"
            for record in records:
                if isinstance(record, MessageReceived | OpenedOnServer):
                    self._note(entry, record)
            self._tell_waiters(lease.conversation)

    def _note(self, entry: Entry, record: MessageReceived | OpenedOnServer) -> None:
        if isinstance(record, OpenedOnServer):
            self._kept(entry).on_server.add(record)
        elif record.sent_as:
            self._kept(entry).take_in(record.id, entry.start.run_id)
        else:
            entry.inbox.pop(record.id, None)
            entry.heard.add(record.id)

    async def activities(self, conversation: str) -> Activities:
        with _LOCK.get():
            return self._activities(conversation)

    def _activities(self, conversation: str) -> Activities:
        kept = self._conversations.get(conversation)
        return kept.activities() if kept else Activities()

    def until(
        self, conversation: str, is_awaited: Callable[[Activities], bool]
    ) -> asyncio.Future[Activities]:
        with _LOCK.get():
            future = self._waiters.add(conversation, is_awaited)
            self._tell_waiters(conversation)
            return future

    def _tell_waiters(self, conversation: str) -> None:
        if conversation in self._waiters:
            self._waiters.tell(conversation, self._activities(conversation))

    async def earlier(self, run_id: str) -> Run | None:
        with _LOCK.get():
            return self._entry(run_id).earlier()

    async def look(self, lease: Lease, message: LineMessage, trigger: str) -> Verdict:
        with _LOCK.get():
            entry = self._entries.get(lease.run_id)
            if entry is None or entry.start.nonce != message.start.nonce:
                return verdict_for_missing(lease.run_id, trigger)
            if entry.state == TAKEN_IN:
                return Verdict(TAKEN_IN, receiver=entry.receiver)
            kept = self._kept(self._owned(lease))
            verdict = kept.look(message, trigger, lease.seconds)
            if not kept.line:
                self._forget(entry)
            return verdict

    async def post(
        self, run_id: str, letter_id: str, letter: Letter, started_at: float | None = None
    ) -> None:
        with _LOCK.get():
            if letter_id in (entry := self._entry(run_id, started_at)).heard:
                return
            if entry.has_ended and isinstance(letter, MessageReceived):
                raise ended(run_id)
            entry.inbox.setdefault(letter_id, letter)

    async def inbox(self, run_id: str) -> dict[str, Letter]:
        with _LOCK.get():
            return self._inbox(entry) if (entry := self._entries.get(run_id)) else {}

    def _inbox(self, entry: Entry) -> dict[str, Letter]:
        others = self._kept(entry).active.values()
        left = (x for x in others if x.receiver == entry.start.run_id)
        steering = (x.start for x in left if not (x.is_stop_asked or x.has_ended))
        return {start.run_id: base.as_letter(start) for start in steering} | entry.inbox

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
            if entry and entry.owner is lease:
                entry.at_work = lease if is_tool_at_work else entry.at_work
                self._let_go(entry)
            self._tell_waiters(lease.conversation)

    def _let_go(self, entry: Entry) -> None:
        entry.start.in_memory.driven.discard(entry.start.run_id)
        entry.owner = None
        if entry.has_ended:
            del self._kept(entry).active[entry.start.run_id]
        if entry.is_named or entry.start.parent is not None:
            return
        if not entry.is_asked_for:
            self._forget(entry)
        elif entry.has_ended:
            self._ended.append(entry)
            if len(self._ended) > _RECENT_ENDINGS:
                self._forget(self._ended.popleft())

    async def end_work(self, lease: Lease) -> None:
        if (entry := self._entries.get(lease.run_id)) and entry.at_work is lease:
            entry.at_work = None

    async def ask_to_stop(self, run_id: str) -> None:
        with _LOCK.get():
            self._entry(run_id).ask_to_stop()

    async def read(self, run_id: str) -> list[Record]:
        return self._entry(run_id).records[:]

    async def read_after(self, known: Run) -> list[Record]:
        return self._entry(known.id, known.start.at).records[len(known.journal) :]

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
                and (query.states or run.state not in SET_ASIDE)
                and (query.needs is None or (query.needs in run.needs and not run.parent))
                and (not query.due or run.due in query.due)
                and not (query.is_stuck and (run.kind == "final" or run.has_owner or run.parent))
            ),
        )

    async def count_steps(self) -> StepCounts:
        with _LOCK.get():
            runs = (entry for entry in self._entries.values() if entry.state not in SET_ASIDE)
            records = [record for entry in runs for record in entry.records]
        counts = StepCounts()
        for step in records:
            if isinstance(step, Transition):
                counts[step.machine, step.source, step.dest] += 1
            elif isinstance(step, TaskMoved) and step.dest and not step.why:
                counts[counted_name(step.machine), step.source, step.dest] += 1
        return counts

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

    async def has_any(self, *run_ids: str) -> bool:
        return any(run_id in self._entries for run_id in run_ids)

    async def read_conversation(
        self, conversation: str, last: int | None = None
    ) -> StoredConversation:
        with _LOCK.get():
            kept = self._conversation(conversation)
            runs = ([entry.as_run() for entry in part] for part in (kept.line, kept.branches()))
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
            if require_own_run((entry := self._entry(run_id)).summary).parent is not None:
                return False
            check_deletable([member.summary for member in entry.family()], force)
            if opened := (kept := self._kept(entry)).on_server:
                self._left_on_servers.setdefault(kept.id, set()).update(opened)
            self._forget(entry)
            kept.deleted[entry.start.nonce] = {member.start.nonce for member in entry.family()}
            kept.detach_deleted()
            self._tell_waiters(kept.id)
            return True

    def _forget(self, entry: Entry) -> None:
        if self._entries.get(run_id := entry.start.run_id) is not entry:
            return
        kept = self._kept(entry)
        left_with_it = [x for x in kept.entries.values() if x.receiver == run_id]
        for member in [*entry.family(), *(x for x in left_with_it if x.state == TAKEN_IN)]:
            self._unlist(member)
            kept.remove(member)
        for message in left_with_it:
            message.receiver = None
        if not kept.line:
            for member in kept.entries.values():
                self._unlist(member)
            del self._conversations[kept.id]

    def _unlist(self, entry: Entry) -> None:
        del self._entries[entry.start.run_id]
        entry.start.in_memory.driven.discard(entry.start.run_id)
        if entry.is_asked_for and entry in self._ended:
            self._ended.remove(entry)

    def _kept(self, entry: Entry) -> Kept:
        return self._conversations[entry.start.conversation_id]

    def _conversation(self, conversation: str) -> Kept:
        if (kept := self._conversations.get(conversation)) is None:
            raise unknown_conversation(conversation)
        return kept

    def _entry(self, run_id: str, started_at: float | None = None) -> Entry:
        entry = self._entries.get(run_id)
        if entry is None or started_at not in (None, entry.start.at):
            raise unknown_run(run_id)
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
