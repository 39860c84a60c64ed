"""Keep this process's leases alive, from a thread that no busy event loop can hold up."""

import threading
from collections.abc import Collection

from turnstate.errors import StoreError
from turnstate.store.base import Lease, now_by_both_clocks
from turnstate.store.database import Database
from turnstate.store.statements import runs
from turnstate.support.logs import warn

# Also how long a request to cancel can go unnoticed.
_LONGEST_BEAT = 1.0
_BEATS_PER_LEASE = 5


def beat_seconds(lease: Lease) -> float:
    return min(lease.seconds / _BEATS_PER_LEASE, _LONGEST_BEAT)


class LeaseRenewer:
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
        beat = beat_seconds(lease)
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
            self._database.run(runs.release, lease, lease in self.at_work, patience=0)
            self.unreleased.discard(lease)

    def renew(self, owned: list[Lease], at_work: list[Lease], patience: float) -> Collection[Lease]:
        """Renew the leases, and return those of `owned` that still hold."""
        asked_at = now_by_both_clocks()
        holding = self._database.run(runs.renew, owned, at_work, patience=patience)
        for lease, is_stop_wanted in holding.items():
            lease.renewed_at = asked_at
            if is_stop_wanted:
                lease.note_stop()
        return holding

    def _run(self) -> None:
        was_away = False
        while self._wait():
            try:
                self.release_overdue()
                self.renew(list(self.owned), list(self.at_work), patience=0)
            except StoreError as error:
                if not was_away:
                    warn("leases_not_renewed", error)
                was_away = True
            else:
                was_away = False

    def _wait(self) -> bool:
        with self._changed:
            self._changed.wait(self._beat)
            if not (self.owned or self.at_work or self.unreleased):
                self._beat = None
            return self._beat is not None
