"""A queue with one reader and no bound. It makes fewer objects than `asyncio.Queue`."""

import asyncio
from collections import deque
from typing import TypeVar

T = TypeVar("T")


class Mailbox(deque[T]):
    _arrival: asyncio.Future[None] | None = None

    def put(self, item: T) -> None:
        self.append(item)
        self._announce()

    def put_first(self, item: T) -> None:
        self.appendleft(item)
        self._announce()

    def _announce(self) -> None:
        if self._arrival is not None and not self._arrival.done():
            self._arrival.set_result(None)

    def arrival(self) -> asyncio.Future[None]:
        """Return a future that is done at the next `put`. Cancelling it loses no item."""
        self._arrival = asyncio.get_running_loop().create_future()
        return self._arrival
