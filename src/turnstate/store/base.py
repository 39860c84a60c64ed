"""The interface of a store."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from turnstate.errors import RunBusy, UnknownRun, UsageError
from turnstate.journal.receipts import Receipt
from turnstate.journal.records import Duty, DutyChanged, Record, Started, Transition
from turnstate.machine.spec import Kind

_PROMPT_START = 200


@dataclass(eq=False)
class Lease:
    """The right to add to one run's journal. It lapses `seconds` after its owner's last sign."""

    run_id: str
    seconds: float
    on_stop: Callable[[], object] = lambda: None
    """Called once, from any thread, when someone asks the owner to cancel the run."""
    epoch: int = field(default_factory=lambda: secrets.randbits(62))
    """Chosen by the owner, who can then tell its own claim after a lost acknowledgement."""
    is_stop_asked: bool = False
    finds_tool_at_work: bool = False
    """Whether an earlier owner still has a thread inside one of the run's tools."""
    follows_silence: bool = False
    """Whether an earlier owner went quiet without letting go. It may only have lost the store."""
    is_given_up: bool = False

    def note_stop(self) -> None:
        if not self.is_stop_asked:
            self.is_stop_asked = True
            self.on_stop()


@dataclass(frozen=True)
class RunSummary:
    """One run in a listing. Its times are Unix times."""

    run_id: str
    state: str
    kind: Kind
    """`working`, `waiting` or `final`."""
    model: str
    prompt: str
    """Its first 200 characters."""
    started_at: float
    updated_at: float
    has_owner: bool
    """Whether some process is driving the run right now."""
    agent: str | None = None
    """The `name` of the agent whose run it is."""
    parent: str | None = None
    """For the run of an agent that is another's tool, the id of the outer run."""
    is_tool_at_work: bool = False
    """Whether a tool's thread goes on after the run's owner has let go."""

    @property
    def is_interrupted(self) -> bool:
        """The run was at work, and its owner is gone. `resume` carries it on."""
        return self.kind == "working" and not self.has_owner and self.parent is None


@dataclass(frozen=True)
class KeyHolder:
    """The other call that has claimed a business key."""

    receipt: Receipt | None
    live_run: str | None = None
    """The id of its run, if someone is driving that, so that a receipt may come soon."""


@dataclass(frozen=True)
class Query:
    states: Collection[str] = ()
    updated_before: float | None = None
    limit: int | None = None
    agent: str | None = None


class Store(ABC):
    """Each method that names a run raises `UnknownRun` for one that is not there."""

    @abstractmethod
    async def create(self, lease: Lease, start: Started, *, is_named: bool) -> bool:
        """Begin a journal and own it. False if the id is taken.

        An inner run that was begun before and is gone raises `UnknownRun`.
        """

    @abstractmethod
    async def claim(self, lease: Lease) -> list[Record]:
        """Own an existing run, or raise `RunBusy`."""

    @abstractmethod
    async def append(self, lease: Lease, sequence: int, records: Sequence[Record]) -> None:
        """Add all or nothing. Raises `RunBusy` unless the lease holds and `sequence` is next."""

    @abstractmethod
    async def release(self, lease: Lease, *, is_tool_at_work: bool = False) -> None:
        """Never raises. A tool at work shows to later owners until `end_work`."""

    @abstractmethod
    async def end_work(self, lease: Lease) -> None: ...

    async def listen_for_tool(self, lease: Lease) -> None:  # noqa: B027
        """Give an owner that went quiet the time to say that its tool is still at work."""

    @abstractmethod
    async def claim_key(self, lease: Lease, call_id: str, tool: str, key: str) -> KeyHolder | None:
        """Take a business key for the run's conversation, until a `KeySettled` is appended.

        Returns None if this call has it now.
        """

    async def conversation_of(self, start: Started) -> str:
        return start.conversation or start.nonce

    @abstractmethod
    async def ask_to_stop(self, run_id: str) -> None:
        """Tell the run's owner, present or next, to cancel it. Its inner runs are told too."""

    @abstractmethod
    async def read(self, run_id: str, start: int = 0) -> list[Record]:
        """`start` is the length of an earlier reading."""

    @abstractmethod
    async def summary(self, run_id: str) -> RunSummary: ...

    @abstractmethod
    async def find(self, query: Query) -> list[RunSummary]:
        """The newest first."""

    @abstractmethod
    async def delete(self, run_id: str, *, force: bool) -> bool:
        """Delete a run with its inner runs. False for an inner run whose outer one is there."""


def latest_step(records: Sequence[Record]) -> Transition | None:
    for record in reversed(records):
        if isinstance(record, Transition) and record.call_id is None:
            return record
    return None


def latest_duty(records: Sequence[Record]) -> Duty | None:
    return next((x.duty for x in reversed(records) if isinstance(x, DutyChanged)), None)


def prompt_start(start: Started) -> str:
    # PostgreSQL's text cannot hold a NUL.
    return (start.prompt or "")[:_PROMPT_START].replace("\0", " ")


def unknown_run(run_id: str) -> UnknownRun:
    return UnknownRun(f"The store has no run {run_id!r}.")


def busy(run_id: str) -> RunBusy:
    return RunBusy(
        f"Run {run_id!r} is being driven by another caller. Try again once it stops, or "
        "Limits.lease_seconds after its process has died."
    )


def check_deletable(family: Sequence[RunSummary], force: bool) -> None:
    """`family` is a run, followed by its inner runs."""
    run = family[0]
    if any(member.has_owner for member in family):
        raise busy(run.run_id)
    if run.kind != "final" and not force:
        raise UsageError(
            f"Run {run.run_id!r} is {run.state}, and its journal may be the only record of a call "
            "that is still open. End the run first, or force the deletion."
        )
