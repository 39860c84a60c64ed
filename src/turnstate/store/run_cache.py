"""What this process has read of conversations, so that a new message reads only what is new."""

import threading
from collections import OrderedDict
from dataclasses import dataclass
from weakref import WeakValueDictionary

from turnstate.journal.ledger import Ledger
from turnstate.run.state import Run

_MOST_CHARACTERS = 16_000_000
"""For the runs, and again for the ledgers."""
_LEAST_CHARACTERS = 1000
Version = tuple[str, float, float]
"""A run's id, and when it was started and last added to. An id alone can be used again."""


@dataclass(eq=False)
class Cached:
    version: Version
    run: Run
    earlier: "Cached | None"
    characters: int
    """Of its journal and of all before it."""

    @property
    def own_characters(self) -> int:
        return self.characters - (self.earlier.characters if self.earlier else 0)


class RunCache:
    """For each recent conversation: its ledger, its latest ended run, and through that the rest."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._all: WeakValueDictionary[Version, Cached] = WeakValueDictionary()
        self._latest: OrderedDict[Version, Cached] = OrderedDict()
        self._characters = 0
        self._ledgers: OrderedDict[str, tuple[Ledger, int]] = OrderedDict()
        self._ledger_characters = 0

    def ledger_of(self, conversation: str) -> Ledger:
        with self._lock:
            return self._ledgers[conversation][0] if conversation in self._ledgers else Ledger()

    def keep_ledger(self, conversation: str, ledger: Ledger, new_characters: int) -> Ledger:
        with self._lock:
            known, characters = self._drop_ledger(conversation)
            characters += new_characters
            longer = known if known.length > ledger.length else ledger
            self._ledgers[conversation] = longer, characters
            self._ledger_characters += characters
            while self._ledger_characters > _MOST_CHARACTERS and len(self._ledgers) > 1:
                self._drop_ledger(next(iter(self._ledgers)))
        return ledger

    def forget_ledger(self, conversation: str) -> Ledger:
        with self._lock:
            self._drop_ledger(conversation)
        return Ledger()

    def _drop_ledger(self, conversation: str) -> tuple[Ledger, int]:
        if (known := self._ledgers.pop(conversation, None)) is None:
            return Ledger(), _LEAST_CHARACTERS
        self._ledger_characters -= known[1]
        return known

    def get(self, version: Version) -> Cached | None:
        with self._lock:
            return self._all.get(version)

    def add(self, version: Version, run: Run, earlier: Cached | None, characters: int) -> Cached:
        cached = Cached(version, run, earlier, characters + (earlier.characters if earlier else 0))
        with self._lock:
            self._drop(version)
            if earlier:
                self._drop(earlier.version)
            self._all[version] = self._latest[version] = cached
            self._characters += cached.characters
            while self._characters > _MOST_CHARACTERS and len(self._latest) > 1:
                self._drop(next(iter(self._latest)))
        return cached

    def clear(self) -> None:
        with self._lock:
            self._all.clear()
            self._latest.clear()
            self._ledgers.clear()
            self._characters = self._ledger_characters = 0

    def _drop(self, version: Version) -> None:
        if cached := self._latest.pop(version, None):
            self._characters -= cached.characters
