"""Let runs go, for other owners to carry them on. A hand-over cancels nothing."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from turnstate.driver.runtime import Runtime

# After the grace, an owner still has to stop its tool, add a record and give up its lease.
_SECONDS_TO_LET_GO = 2.0


class OwnerLeft(BaseException):
    """Unwinds an owner that has let its run go. Like a cancellation, it is no failure."""


class HandOver:
    """How far one owner is in leaving. `tell` hears of each step: whether its grace is over."""

    def __init__(self, tell: Callable[[bool], None]) -> None:
        self._tell, self._loop = tell, asyncio.get_running_loop()
        self.begun: asyncio.Future[None] = self._loop.create_future()
        self.out_of_grace: asyncio.Future[None] = self._loop.create_future()

    def begin(self, grace_seconds: float | None = None) -> None:
        """Start nothing new. Without `grace_seconds`, a write may take as long as it needs."""
        if not self.begun.done():
            self.begun.set_result(None)
            self._tell(False)
        if grace_seconds is not None:
            self._loop.call_later(grace_seconds, self.end_grace)

    def begin_from_any_thread(self, grace_seconds: float) -> None:
        if asyncio._get_running_loop() is self._loop:
            self.begin(grace_seconds)
            return
        with suppress(RuntimeError):  # The event loop has closed.
            self._loop.call_soon_threadsafe(self.begin, grace_seconds)

    def end_grace(self) -> None:
        self.begin()
        if not self.out_of_grace.done():
            self.out_of_grace.set_result(None)
            self._tell(True)

    def follow(self, leader: "HandOver") -> None:
        """Leave together with the owner for whom this one works."""
        if leader.begun.done():
            self.begin()
        leader.begun.add_done_callback(lambda _: self.begin())
        leader.out_of_grace.add_done_callback(lambda _: self.end_grace())


class Custody:
    """The runs that belong to a service in this process, and not to those who asked for them."""

    def __init__(self, grace_seconds: float, admit: "Callable[[Runtime, object], None]") -> None:
        self._grace_seconds = grace_seconds
        self.admit = admit
        """Raises for an agent, with its deps, whose runs the service could not carry on."""
        self._lock = threading.Lock()
        self._at_work: dict[HandOver, concurrent.futures.Future[None]] = {}
        self._is_leaving = False

    def take(self, hand_over: HandOver, work: asyncio.Future[Any]) -> None:
        """Keep an owner until its work is done. It may be on any event loop."""
        with self._lock:
            self._at_work[hand_over] = concurrent.futures.Future()
            if self._is_leaving:
                hand_over.begin(self._grace_seconds)
        work.add_done_callback(lambda _: self._forget(hand_over))

    def _forget(self, hand_over: HandOver) -> None:
        with self._lock:
            self._at_work.pop(hand_over).set_result(None)

    async def hand_over(self) -> None:
        """Have every owner leave, and return once they have."""
        with self._lock:
            self._is_leaving, owners = True, list(self._at_work)
        for owner in owners:
            owner.begin_from_any_thread(self._grace_seconds)
        with suppress(TimeoutError):  # The store is away. The leases lapse by themselves.
            async with asyncio.timeout(self._grace_seconds + _SECONDS_TO_LET_GO):
                while at_work := self._at_work.copy():
                    await asyncio.wait([asyncio.wrap_future(x) for x in at_work.values()])
