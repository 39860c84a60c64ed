"""The interface of a store."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from turnstate.errors import RunBusy, UnknownRun
from turnstate.run.records import Record, Started


@dataclass(frozen=True)
class Lease:
    """The right to add to one run's journal. Each new owner gets a higher epoch."""

    run_id: str
    epoch: int


class Store(ABC):
    @abstractmethod
    async def create(self, start: Started, *, is_named: bool) -> Lease | None:
        """Begin a journal and own it. None if the id is taken."""

    @abstractmethod
    async def claim(self, run_id: str) -> tuple[Lease, list[Record]]:
        """Own an existing run. Raises `UnknownRun` or `RunBusy`."""

    @abstractmethod
    async def read(self, run_id: str) -> list[Record]:
        """Raises `UnknownRun`."""

    @abstractmethod
    async def append(self, lease: Lease, sequence: int, records: Sequence[Record]) -> None:
        """Add all or nothing. Raises `RunBusy` unless the lease holds and `sequence` is next."""

    @abstractmethod
    async def release(self, lease: Lease) -> None: ...


def unknown_run(run_id: str) -> UnknownRun:
    return UnknownRun(f"The store has no run {run_id!r}.")


def busy(run_id: str) -> RunBusy:
    return RunBusy(f"Run {run_id!r} is being driven by another caller. Try again once it stops.")
