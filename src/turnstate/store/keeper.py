"""Keep this process's leases alive, from a thread that no busy event loop can hold up."""

import threading
from contextlib import suppress

from turnstate.errors import StoreError
from turnstate.store import tables
from turnstate.store.base import Lease
from turnstate.store.database import Database

# Also how long a request to cancel can go unnoticed.
_LONGEST_BEAT = 1.0
_BEATS_PER_LEASE = 5


class Keeper:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._changed = threading.Condition()
        self._beat: float | None = None
        """None while no thread runs."""
        self.owned: set[Lease] = set()
        self.at_work: set[Lease] = set()
        self.unreleased: set[Lease] = set()
        """Given up while the database was away."""

    def keep(self, lease: Lease, among: set[Lease]) -> None:
        beat = min(lease.seconds / _BEATS_PER_LEASE, _LONGEST_BEAT)
        with self._changed:
            among.add(lease)
            if self._beat is None:
                threading.Thread(target=self._run, name="turnstate-leases", daemon=True).start()
            elif self._beat <= beat:
                return
            self._beat = beat
            self._changed.notify()

    def release_overdue(self) -> None:
        for lease in list(self.unreleased):
            self._database.run(tables.release, lease, lease in self.at_work, is_patient=False)
            self.unreleased.discard(lease)

    def _run(self) -> None:
        while self._wait():
            with suppress(StoreError):
                self.release_overdue()
                leases = list(self.owned), list(self.at_work)
                for lease in self._database.run(tables.renew, *leases, is_patient=False):
                    lease.note_stop()

    def _wait(self) -> bool:
        with self._changed:
            self._changed.wait(self._beat)
            if not (self.owned or self.at_work or self.unreleased):
                self._beat = None
            return self._beat is not None
