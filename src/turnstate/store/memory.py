"""The default store, which writes nothing to disk."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from turnstate.journal.receipts import Receipt
from turnstate.journal.records import Duty, KeySettled, Record, Started, Transition
from turnstate.store import base
from turnstate.store.base import KeyHolder, Lease, Query, RunSummary, Store
from turnstate.support.forks import PerProcess

# A repeated approval or cancellation should still find the run that it ended.
_RECENT_ENDINGS = 256
# One for all stores, since the runs of two agents can share a conversation and its keys.
_LOCK = PerProcess(threading.Lock)


@dataclass
class _Entry:
    start: Started
    records: list[Record]
    is_named: bool
    owner: Lease | None
    duty: Duty | None
    step: Transition | None = None
    is_asked_for: bool = False
    is_stop_asked: bool = False
    at_work: Lease | None = None
    inner: "list[_Entry]" = field(default_factory=list)
    keys: dict[str, str] = field(default_factory=dict)
    """The unsettled business keys, by call id."""

    @property
    def summary(self) -> RunSummary:
        start, step = self.start, self.step
        return RunSummary(
            start.run_id,
            step.dest if step else "ready",
            step.kind if step else "working",
            f"{start.protocol}:{start.model}",
            base.prompt_start(start),
            start.at,
            (step or start).at,
            self.owner is not None,
            self.duty.agent if self.duty else None,
            start.parent,
            self.at_work is not None,
        )

    def family(self) -> "Iterator[_Entry]":
        yield self
        for entry in self.inner:
            yield from entry.family()


class MemoryStore(Store):
    """Keeps only the runs that someone can ask for again, so that memory stays flat."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._ended: deque[_Entry] = deque()

    async def create(self, lease: Lease, start: Started, *, is_named: bool) -> bool:
        entry = _Entry(start, [start], is_named, lease, start.duty)
        with _LOCK.get():
            if start.run_id in self._entries:
                return False
            if start.parent is not None:
                self._entry(start.parent).inner.append(entry)
            self._entries[start.run_id] = entry
            return True

    async def claim(self, lease: Lease) -> list[Record]:
        with _LOCK.get():
            entry = self._entry(lease.run_id)
            if entry.owner:
                raise base.busy(lease.run_id)
            entry.owner = lease
            lease.is_stop_asked = entry.is_stop_asked
            lease.finds_tool_at_work = entry.at_work is not None
            return list(entry.records)

    async def append(self, lease: Lease, sequence: int, records: Sequence[Record]) -> None:
        with _LOCK.get():
            if len((entry := self._owned(lease)).records) != sequence:
                raise base.busy(lease.run_id)
            entry.records += records
            entry.duty = base.latest_duty(records) or entry.duty
            if step := base.latest_step(records):
                entry.step = step
                entry.is_asked_for = entry.is_asked_for or step.kind == "waiting"
            for record in records if entry.keys else ():
                if isinstance(record, KeySettled) and (name := entry.keys.pop(record.call_id, "")):
                    if record.receipt:
                        entry.start.keys[name] = record.receipt
                    else:
                        del entry.start.keys[name]

    async def claim_key(self, lease: Lease, call_id: str, tool: str, key: str) -> KeyHolder | None:
        with _LOCK.get():
            entry, name = self._owned(lease), f"{tool} {key}"
            if name not in entry.start.keys:
                entry.start.keys[name], entry.keys[call_id] = entry, name
            if call_id in entry.keys:
                return None
            if isinstance(holder := entry.start.keys[name], Receipt):
                return KeyHolder(holder)
            is_live = holder is not entry and holder.owner is not None
            return KeyHolder(None, holder.start.run_id if is_live else None)

    async def release(self, lease: Lease, *, is_tool_at_work: bool = False) -> None:
        with _LOCK.get():
            entry = self._entries.get(lease.run_id)
            if not (entry and entry.owner is lease):
                return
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
        return [
            run
            for run in (entry.summary for entry in reversed(list(self._entries.values())))
            if (not query.states or run.state in query.states)
            and (query.updated_before is None or run.updated_at < query.updated_before)
            and query.agent in (None, run.agent)
        ][: query.limit]

    async def delete(self, run_id: str, *, force: bool) -> bool:
        with _LOCK.get():
            if (entry := self._entry(run_id)).start.parent is not None:
                return False
            base.check_deletable([member.summary for member in entry.family()], force)
            self._forget(entry)
            return True

    def _forget(self, entry: _Entry) -> None:
        for member in entry.family():
            if self._entries.get(member.start.run_id) is member:
                del self._entries[member.start.run_id]

    def _entry(self, run_id: str) -> _Entry:
        if (entry := self._entries.get(run_id)) is None:
            raise base.unknown_run(run_id)
        return entry

    def _owned(self, lease: Lease) -> _Entry:
        entry = self._entries.get(lease.run_id)
        if not (entry and entry.owner is lease):
            raise base.busy(lease.run_id)
        return entry
