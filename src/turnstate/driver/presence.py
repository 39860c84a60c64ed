"""What this process is doing with each store's runs right now, and the ways to wait for that."""

import asyncio
import typing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary, WeakValueDictionary

from turnstate.driver.hand_over import Custody
from turnstate.journal.records import Record
from turnstate.run.state import Run
from turnstate.store.base import Store
from turnstate.support.blocking import BLOCKED_LOOPS
from turnstate.support.forks import PerProcess
from turnstate.support.waiters import Waiters, until_any

if TYPE_CHECKING:
    from turnstate.transport.client import ModelClient


class LocalOwner(typing.Protocol):
    """Whoever drives a run in this process, as others see it."""

    loop: asyncio.AbstractEventLoop
    model: "ModelClient | None"
    recorded: list[Record]
    """The stored journal. It grows in place, and each hold on a run has a list of its own."""
    held: Run | None
    progress: dict[str, tuple[str, float | None]]

    def stop_from_any_thread(self) -> None: ...


@dataclass
class Presence:
    live: dict[str, LocalOwner] = field(default_factory=dict)
    """The runs that are being driven."""
    custodies: dict[str | None, Custody] = field(default_factory=dict)
    """By the name of the agent that is being served."""
    _starting: dict[LocalOwner, str] = field(default_factory=dict)
    """The ids of runs that are being prepared, and so are not in the store yet."""
    _recording_late: set[str] = field(default_factory=set)
    _locks: WeakValueDictionary[object, asyncio.Lock] = field(default_factory=WeakValueDictionary)
    _waiters: Waiters[None] = field(default_factory=Waiters)
    """By run id."""

    def lock_for(self, conversation: str) -> asyncio.Lock:
        """Return the lock under which one event loop's messages are stored, to keep their order."""
        return self._locks.setdefault((asyncio.get_running_loop(), conversation), asyncio.Lock())

    @contextmanager
    def starting(self, owner: LocalOwner, run_id: str) -> Iterator[None]:
        self._starting[owner] = run_id
        try:
            yield
        finally:
            del self._starting[owner]
            self._waiters.tell(run_id, None)

    @contextmanager
    def recording_late(self, run_id: str) -> Iterator[None]:
        """Mark a run that is held for a moment, only to take down a late result."""
        self._recording_late.add(run_id)
        try:
            yield
        finally:
            self._recording_late.discard(run_id)
            self._waiters.tell(run_id, None)

    def let_go(self, run_id: str, owner: LocalOwner) -> None:
        if self.live.get(run_id) is owner:
            del self.live[run_id]
        self._waiters.tell(run_id, None)

    def starters_of(self, run_id: str) -> list[LocalOwner]:
        return [owner for owner, name in self._starting.copy().items() if name == run_id]

    def is_recording_late(self, run_id: str) -> bool:
        return run_id in self._recording_late

    def is_held_up(self, run_id: str) -> bool:
        """Return whether the run is on an event loop that waits for the present `_sync` call."""
        if not (blocked := BLOCKED_LOOPS.get()):
            return False
        owners = [*self.starters_of(run_id), self.live.get(run_id)]
        return any(owner and owner.loop in blocked for owner in owners)

    async def until_stored(self, run_id: str) -> None:
        await self.until(run_id, lambda: not self.starters_of(run_id))

    async def until(self, run_id: str, holds: Callable[[], bool]) -> None:
        """Wait until something holds of the run here, unless this call is what holds it up."""
        while not (holds() or self.is_held_up(run_id)):
            changed = self._waiters.add(run_id, lambda _: True)
            if holds():  # Another thread has just been quicker.
                changed.cancel()
            else:
                await until_any(changed)


_by_store = PerProcess(WeakKeyDictionary[Store, Presence])
# Not by store, since the memory stores of two agents can share a conversation.
_listeners = PerProcess(Waiters[None])


def presence_in(store: Store) -> Presence:
    known = _by_store.get()
    return known.get(store) or known.setdefault(store, Presence())


def listeners() -> Waiters[None]:
    """Return, by conversation, who waits for a record, a delta or a release in this process."""
    return _listeners.get()


def next_news(conversation: str) -> asyncio.Future[None]:
    return listeners().add(conversation, lambda _: True)
