"""Ended runs that this process has read, so that a new message reads only the one before it."""

import threading
from collections import OrderedDict
from dataclasses import dataclass
from weakref import WeakValueDictionary

from turnstate.run.state import Run

_MOST_CHARACTERS = 16_000_000
Version = tuple[str, float, float]
"""A run's id, and when it was started and last added to. An id alone can be used again."""


@dataclass(eq=False)
class Cached:
    version: Version
    run: Run
    earlier: "Cached | None"
    characters: int
    """Of its journal and of all before it."""


class RunCache:
    """It holds the latest run of each recent conversation, and through that the earlier ones."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._all: WeakValueDictionary[Version, Cached] = WeakValueDictionary()
        self._latest: OrderedDict[Version, Cached] = OrderedDict()
        self._characters = 0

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
            self._characters = 0

    def _drop(self, version: Version) -> None:
        if cached := self._latest.pop(version, None):
            self._characters -= cached.characters
