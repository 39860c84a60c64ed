"""Wake whoever in this process waits for a SQL store, with one query for all of them."""

import asyncio
import threading
import time
from collections.abc import Callable, Collection
from typing import Any

from turnstate.errors import StoreError
from turnstate.store.database import Database
from turnstate.store.line import Activities
from turnstate.store.statements import listing
from turnstate.support.waiters import Waiters

# Another process's change is seen within this time. LISTEN would not work behind a pooler.
TICK_SECONDS = 0.07


class Watcher:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiters = Waiters[Activities]()
        self._changed = threading.Condition()
        self._due: set[str] = set()
        """The conversations to look at now, without waiting for the next tick."""
        self._told: dict[str, list[Any]] = {}
        """By conversation, the rows that its waiters have been told of."""
        self._is_running = False

    def until(
        self, conversation: str, is_awaited: Callable[[Activities], bool]
    ) -> asyncio.Future[Activities]:
        future = self._waiters.add(conversation, is_awaited)
        self.note_change(conversation)
        return future

    def note_change(self, conversation: str | None = None) -> None:
        """Have a conversation looked at, or else all of them, since this process has changed it."""
        if conversation is None:
            self._look_soon(self._waiters.waited_for())
        elif conversation in self._waiters:
            self._look_soon([conversation])

    def _look_soon(self, conversations: Collection[str]) -> None:
        with self._changed:
            self._due.update(conversations)
            self._changed.notify()
            if conversations and not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, name="turnstate-watcher", daemon=True).start()

    def _run(self) -> None:
        next_tick = time.monotonic() + TICK_SECONDS
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._due, next_tick - time.monotonic())
                due, self._due = self._due, set()
                is_tick = time.monotonic() >= next_tick
                if is_tick and not self._waiters.waited_for():
                    self._is_running, self._told = False, {}
                    return
            if due:
                self._look(due, is_tick=False)
            if is_tick:
                next_tick = time.monotonic() + TICK_SECONDS
                self._look(self._waiters.waited_for(), is_tick=True)

    def _look(self, conversations: Collection[str], *, is_tick: bool) -> None:
        """Tell the waiters how their conversations stand. A tick tells only what has changed."""
        try:
            found = listing.activity_rows(self._database.glance, conversations)
        except StoreError:
            self._told = {}
            # Each waiter then asks the store itself, and so waits for it or gets the error.
            for conversation in conversations if is_tick else ():
                self._waiters.tell(conversation, Activities(), to_all=True)
            return
        for conversation, rows in found.items():
            if not is_tick or rows != self._told.get(conversation):
                self._waiters.tell(conversation, listing.activities_in(rows))
        if is_tick:
            self._told = found
        else:
            self._told.update(found)
