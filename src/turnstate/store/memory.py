"""The default store, which writes nothing to disk."""

import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from turnstate.run.records import Record, Started, Transition
from turnstate.store import base
from turnstate.store.base import Lease, Query, RunSummary, Store

# A repeated approval or cancellation should still find the run that it ended.
_RECENT_ENDINGS = 256


@dataclass
class _Entry:
    start: Started
    records: list[Record]
    is_named: bool
    owner: Lease | None
    step: Transition | None = None
    is_asked_for: bool = False
    is_stop_asked: bool = False
    at_work: Lease | None = None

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
        )


class MemoryStore(Store):
    """Keeps only the runs that someone can ask for again, so that memory stays flat."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._ended: deque[_Entry] = deque()
        # One agent may serve several threads, each with an event loop of its own.
        self._lock = threading.Lock()

    async def create(self, lease: Lease, start: Started, *, is_named: bool) -> bool:
        entry = _Entry(start, [start], is_named, lease)
        return self._entries.setdefault(start.run_id, entry) is entry

    async def claim(self, lease: Lease) -> list[Record]:
        with self._lock:
            entry = self._entry(lease.run_id)
            if entry.owner:
                raise base.busy(lease.run_id)
            entry.owner = lease
            lease.is_stop_asked = entry.is_stop_asked
            lease.finds_tool_at_work = entry.at_work is not None
            return list(entry.records)

    async def append(self, lease: Lease, sequence: int, records: Sequence[Record]) -> None:
        with self._lock:
            entry = self._entries.get(lease.run_id)
            if not (entry and entry.owner is lease and len(entry.records) == sequence):
                raise base.busy(lease.run_id)
            entry.records += records
            if step := base.latest_step(records):
                entry.step = step
                entry.is_asked_for = entry.is_asked_for or step.kind == "waiting"

    async def release(self, lease: Lease, *, is_tool_at_work: bool = False) -> None:
        with self._lock:
            entry = self._entries.get(lease.run_id)
            if not (entry and entry.owner is lease):
                return
            entry.owner = None
            entry.at_work = lease if is_tool_at_work else entry.at_work
            if entry.is_named:
                return
            if not entry.is_asked_for:
                del self._entries[lease.run_id]
            elif entry.summary.kind == "final":
                self._keep_for_a_while(entry)

    def _keep_for_a_while(self, entry: _Entry) -> None:
        self._ended.append(entry)
        if len(self._ended) > _RECENT_ENDINGS:
            oldest = self._ended.popleft()
            if self._entries.get(oldest.start.run_id) is oldest:
                del self._entries[oldest.start.run_id]

    async def end_work(self, lease: Lease) -> None:
        if (entry := self._entries.get(lease.run_id)) and entry.at_work is lease:
            entry.at_work = None

    async def ask_to_stop(self, run_id: str) -> None:
        with self._lock:
            entry = self._entry(run_id)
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
        ][: query.limit]

    async def delete(self, run_id: str, *, force: bool) -> None:
        with self._lock:
            base.check_deletable(self._entry(run_id).summary, force)
            del self._entries[run_id]

    def _entry(self, run_id: str) -> _Entry:
        if (entry := self._entries.get(run_id)) is None:
            raise base.unknown_run(run_id)
        return entry
