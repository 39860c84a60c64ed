"""What this process is doing with each store's runs right now."""

import asyncio
import typing
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary, WeakValueDictionary

from turnstate.journal.records import Record
from turnstate.store.base import Store
from turnstate.support.blocking import BLOCKED_LOOPS
from turnstate.support.forks import PerProcess

if TYPE_CHECKING:
    from turnstate.transport.client import ModelClient

POLL_SECONDS = 0.05


class Driver(typing.Protocol):
    """Whoever drives a run in this process, as others see it."""

    loop: asyncio.AbstractEventLoop
    model: "ModelClient | None"
    recorded: list[Record]

    def stop_from_any_thread(self) -> None: ...


@dataclass
class Presence:
    starting: dict[Driver, str | None] = field(default_factory=dict)
    """The ids of runs that are being prepared, and so are not in the store yet."""
    live: dict[str, Driver] = field(default_factory=dict)
    """The runs that are being driven."""
    recording_late: set[str] = field(default_factory=set)
    """Runs that are held for a moment, only to take down a late result."""

    _doors: WeakValueDictionary[object, asyncio.Lock] = field(default_factory=WeakValueDictionary)

    def door_of(self, conversation: str) -> asyncio.Lock:
        """Held while a message is stored, so that those of one event loop keep their order."""
        return self._doors.setdefault((asyncio.get_running_loop(), conversation), asyncio.Lock())

    @contextmanager
    def announcing(self, driver: Driver, run_id: str | None) -> Iterator[None]:
        self.starting[driver] = run_id
        try:
            yield
        finally:
            del self.starting[driver]

    def preparing(self, run_id: str) -> list[Driver]:
        return [driver for driver, name in self.starting.copy().items() if name == run_id]

    async def until_prepared(self, run_id: str) -> None:
        """A run that this process is still preparing is not in the store yet."""
        while self.preparing(run_id) and not self.is_held_up(run_id):
            await asyncio.sleep(POLL_SECONDS)

    async def until_let_go(self, run_id: str) -> None:
        while run_id in self.live and not self.is_held_up(run_id):
            await asyncio.sleep(POLL_SECONDS)

    def is_held_up(self, run_id: str) -> bool:
        """Whether the run is on an event loop that waits for the present `_sync` call."""
        drivers = [*self.preparing(run_id), self.live.get(run_id)]
        return any(x and x.loop in BLOCKED_LOOPS.get() for x in drivers)


_by_store = PerProcess(WeakKeyDictionary[Store, Presence])


def presence_in(store: Store) -> Presence:
    known = _by_store.get()
    return known.get(store) or known.setdefault(store, Presence())
