"""Hold back a model's requests: while too many are under way, or while its server wants a pause."""

import asyncio
import math
import threading
import time
from collections import deque
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager


class Gate:
    """One for each `Model` in a process. Threads with their own event loops share it."""

    def __init__(self, most: int | None) -> None:
        self._free = most or math.inf
        self._waiting = deque[Future[None]]()
        self._lock = threading.Lock()
        self._closed_until = 0.0

    def pause(self, seconds: float) -> float:
        """Hold requests back for `seconds`, and return the time at which the pause ends."""
        with self._lock:
            self._closed_until = max(self._closed_until, end := time.monotonic() + seconds)
        return end

    @asynccontextmanager
    async def passage(self, own_pause: float | None, longest_wait: float) -> AsyncIterator[float]:
        """Wait for a turn. Yield what is left of a pause that is too long to sit out, or 0.

        A run that began a pause does its own waiting, by its own strategy.
        """
        if (left := self._left(own_pause)) > longest_wait:
            yield left
            return
        await self._enter()
        try:
            while 0 < (left := self._left(own_pause)) <= longest_wait:
                await asyncio.sleep(left)
            yield left
        finally:
            self._leave()

    def _left(self, own_pause: float | None) -> float:
        end = self._closed_until
        return 0 if end == own_pause else max(0, end - time.monotonic())

    async def _enter(self) -> None:
        with self._lock:
            if self._free:
                self._free -= 1
                return
            self._waiting.append(turn := Future[None]())
        try:
            await asyncio.wrap_future(turn)
        except asyncio.CancelledError:
            # Its turn may have come in the same moment.
            if not turn.cancel():
                self._leave()
            raise

    def _leave(self) -> None:
        with self._lock:
            while self._waiting:
                if (turn := self._waiting.popleft()).set_running_or_notify_cancel():
                    turn.set_result(None)
                    return
            self._free += 1
