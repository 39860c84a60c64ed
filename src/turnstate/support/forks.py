"""State that must not cross a fork."""

import os
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class PerProcess(Generic[T]):
    """A value that each process makes for itself, on first use."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        # A child keeps its parent's value too. Finalising it would close what the parent uses.
        self._by_pid: dict[int, T] = {}

    def get(self) -> T:
        if (pid := os.getpid()) not in self._by_pid:
            self._by_pid.setdefault(pid, self._make())
        return self._by_pid[pid]
