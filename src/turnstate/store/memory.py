"""The default store, which writes nothing to disk."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

from turnstate.run.records import Record, Started, Transition
from turnstate.store.base import Lease, Store, busy, unknown_run


@dataclass
class _Entry:
    records: list[Record]
    is_wanted: bool
    epoch: int = 1
    is_owned: bool = True


class MemoryStore(Store):
    """Keeps only the runs that someone can ask for again, so that memory stays flat."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        # One agent may serve several threads, each with an event loop of its own.
        self._lock = threading.Lock()

    async def create(self, start: Started, *, is_named: bool) -> Lease | None:
        entry = _Entry([start], is_wanted=is_named)
        is_new = self._entries.setdefault(start.run_id, entry) is entry
        return Lease(start.run_id, entry.epoch) if is_new else None

    async def claim(self, run_id: str) -> tuple[Lease, list[Record]]:
        with self._lock:
            entry = self._entry(run_id)
            if entry.is_owned:
                raise busy(run_id)
            entry.epoch, entry.is_owned = entry.epoch + 1, True
            return Lease(run_id, entry.epoch), list(entry.records)

    async def read(self, run_id: str) -> list[Record]:
        return list(self._entry(run_id).records)

    async def append(self, lease: Lease, sequence: int, records: Sequence[Record]) -> None:
        with self._lock:
            entry = self._entry(lease.run_id)
            if (entry.epoch, entry.is_owned, len(entry.records)) != (lease.epoch, True, sequence):
                raise busy(lease.run_id)
            entry.records += records
            entry.is_wanted = entry.is_wanted or any(
                isinstance(record, Transition) and record.kind == "waiting" for record in records
            )

    async def release(self, lease: Lease) -> None:
        with self._lock:
            entry = self._entries.get(lease.run_id)
            if entry and entry.epoch == lease.epoch:
                entry.is_owned = False
                if not entry.is_wanted:
                    del self._entries[lease.run_id]

    def _entry(self, run_id: str) -> _Entry:
        if (entry := self._entries.get(run_id)) is None:
            raise unknown_run(run_id)
        return entry
