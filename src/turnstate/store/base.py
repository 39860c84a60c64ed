"""The interface of a store."""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from turnstate.errors import StoreError, UnknownRun
from turnstate.journal.ledger import UNREAD, Entry, Ledger
from turnstate.journal.records import (
    Letter,
    MessageReceived,
    OpenedOnServer,
    Record,
    Requested,
    Requirements,
    RequirementsChanged,
    Started,
    Transition,
)
from turnstate.machine.graph import StepCounts
from turnstate.run.folding import fold
from turnstate.run.line import LineMessage, Verdict
from turnstate.run.state import Run
from turnstate.store.line import Activities
from turnstate.store.summaries import ConversationSummary, Query, RunSummary


def now_by_both_clocks() -> tuple[float, float]:
    return time.monotonic(), time.time()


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
    outer: "Lease | None" = None
    """For an inner run that is to be created, the lease on its outer run."""
    conversation: str = ""
    """That of the run. The store sets it."""
    arrival: Verdict | None = None
    """What the line has said to the message that `create` has just stored."""
    withdrawal: Verdict | None = None
    """The verdict by which that message was withdrawn, if one was."""
    messages_seen: Collection[str] = ()
    """The ids of the messages in the run's inbox that the next `append` was decided with."""
    renewed_at: tuple[float, float] = field(default_factory=now_by_both_clocks)
    """A moment before the store last said that it holds."""

    @property
    def age(self) -> float:
        """Seconds since then. One clock stops while a machine sleeps, and the other can jump."""
        return max(
            now - then for now, then in zip(now_by_both_clocks(), self.renewed_at, strict=True)
        )

    def note_stop(self) -> None:
        if not self.is_stop_asked:
            self.is_stop_asked = True
            self.on_stop()


class NewMessages(Exception):
    """Nothing was appended, since the run's inbox is no longer as its owner has seen it."""


class LedgerMoved(Exception):
    """Nothing was stored, since the conversation's ledger is no longer as it was read."""


class KeyTakenElsewhere(Exception):
    """Nothing was stored, since another conversation has the business key with this digest."""


@dataclass(frozen=True)
class Posting:
    """A ledger with new changes, which were decided on its first `seen` ones."""

    conversation: str
    seen: int
    ledger: Ledger
    key_forms: dict[str, str] = field(default_factory=dict)
    """By tool, the form of the keys that these changes claim."""

    @property
    def changes(self) -> list[Entry]:
        return self.ledger.changes_since(self.seen)


@dataclass(frozen=True)
class EarlierKeys:
    """The keys of a tool's writes among the first `seen` changes of a ledger."""

    conversation: str
    seen: int
    tool: str
    form: str
    digests: Mapping[str, str]
    """By the id of each write's entry."""


@dataclass(frozen=True)
class StoredConversation:
    summary: ConversationSummary
    line: list[Run]
    branches: list[Run]
    ledger: Ledger


class Store(ABC):
    """Each method that names a run raises `UnknownRun` for one that is not there.

    A conversation's *line* is its runs in order, without branches and inner runs.
    """

    @property
    def location(self) -> str | None:
        """A SQLite file's path, `postgresql` for that, or None for memory. It holds no secret."""
        return None

    async def surround(self, run: Run) -> Run:
        """Give a run its ledger and its inner runs, for those who will look at it."""
        run.kept_in = self.location
        if run.ledger is UNREAD:
            run.ledger = await self.ledger(run.start)
        for call in run.calls.values():
            if call.spec.delegates and call.tries and call.id not in run.inner:
                with suppress(UnknownRun, StoreError):
                    inner = fold(await self.read(call.inner_run_id))
                    inner.ledger, inner.outer_tasks = run.ledger, run.tasks
                    run.inner[call.id] = await self.surround(inner)
        return run

    @abstractmethod
    async def count_steps(self) -> StepCounts:
        """Count the changes of state, by reading every journal."""

    @abstractmethod
    async def create(self, lease: Lease, start: Started, *, is_named: bool) -> Started | None:
        """Begin a journal and own it. Returns the record as stored, or None if the id is taken.

        A run with `if_busy` joins the end of its conversation's line, or is refused. Any other
        joins it only if it follows the latest. A withdrawn message's id is free.

        `UnknownRun` says that the run which it follows is not here, or that it is an inner run
        that was begun before and is gone, or whose outer run is no longer this owner's.
        """

    @abstractmethod
    async def claim(self, lease: Lease) -> list[Record]:
        """Own an existing run, or raise `RunBusy`."""

    @abstractmethod
    async def append(
        self, lease: Lease, sequence: int, records: Sequence[Record], posting: Posting | None = None
    ) -> None:
        """Add all or nothing. Raises `RunBusy` unless the lease holds and `sequence` is next.

        Before a request and at an ending it may raise `NewMessages`, so that none is passed by.
        With a `posting` it may raise `LedgerMoved` or `KeyTakenElsewhere`.
        """

    async def confirm(self, lease: Lease) -> None:  # noqa: B027
        """Make sure that the lease holds for a while yet, or raise `RunBusy`."""

    @abstractmethod
    async def release(self, lease: Lease, *, is_tool_at_work: bool = False) -> None:
        """Give up the lease, and never raise. A tool at work shows to others until `end_work`."""

    @abstractmethod
    async def end_work(self, lease: Lease) -> None: ...

    async def listen_for_tool(self, lease: Lease) -> None:  # noqa: B027
        """Give an owner that went quiet the time to say that its tool is still at work."""

    @abstractmethod
    async def ledger(self, start: Started) -> Ledger:
        """Return the ledger of that run's conversation. It is empty if there is none."""

    @abstractmethod
    async def amend(self, start: Started, posting: Posting) -> None:
        """Change that ledger and no journal, or raise `LedgerMoved`."""

    @abstractmethod
    async def is_driven(self, start: Started, run_id: str) -> bool:
        """Return whether a run of the same conversation as `start` has an owner."""

    @abstractmethod
    async def ledgers_without_keys(self, tool: str, form: str) -> dict[str, Ledger]:
        """Return, by conversation, some whose writes of the tool have no keys here in that form."""

    @abstractmethod
    async def add_keys(self, keys: EarlierKeys) -> None:
        """Keep them, unless their ledger has moved."""

    @abstractmethod
    async def activities(self, conversation: str) -> Activities: ...

    @abstractmethod
    def until(
        self, conversation: str, is_awaited: Callable[[Activities], bool]
    ) -> asyncio.Future[Activities]:
        """Return a future for the moment, now or later, when the conversation passes the test.

        The test runs on any thread. If the store fails, the future is done early, with no runs.
        """

    @abstractmethod
    async def earlier(self, run_id: str) -> Run | None:
        """Return the run that it follows, with all before. Raise `RunBusy` unless they ended."""

    async def earlier_and_ledger(self, start: Started) -> tuple[Run | None, Ledger]:
        """Return what a message needs at its turn. A store may read both at once."""
        return await self.earlier(start.run_id), await self.ledger(start)

    @abstractmethod
    async def look(self, lease: Lease, message: LineMessage, trigger: str) -> Verdict:
        """Fire a trigger of `line.yaml` for an owned message, and do the store's part of the row.

        Raises `RunBusy` if the lease does not hold, unless that is because it has been taken in.
        """

    @abstractmethod
    async def post(
        self, run_id: str, letter_id: str, letter: Letter, started_at: float | None = None
    ) -> None:
        """Put a letter in the run's inbox, unless its id has been there.

        A message raises `RunEnded` if it comes too late. One that steers is posted by `look`.
        With `started_at`, a later run of the same id is as unknown as none.
        """

    @abstractmethod
    async def inbox(self, run_id: str) -> dict[str, Letter]:
        """Return the run's letters by id. A message goes once it is in the journal."""

    @abstractmethod
    async def discard(self, letter_id: str) -> None: ...

    @abstractmethod
    async def ask_to_stop(self, run_id: str) -> None:
        """Tell the run's owner, present or next, to cancel it. Its inner runs are told too."""

    @abstractmethod
    async def read(self, run_id: str) -> list[Record]: ...

    @abstractmethod
    async def read_after(self, known: Run) -> list[Record]:
        """Return what the journal has gained. Raises `UnknownRun` if another run has its id now."""

    @abstractmethod
    async def summary(self, run_id: str) -> RunSummary: ...

    @abstractmethod
    async def find(self, query: Query) -> list[RunSummary]:
        """Return the runs that fit, the newest first."""

    @abstractmethod
    async def delete(self, run_id: str, *, force: bool) -> bool:
        """Delete a run with its inner runs. False for an inner run whose outer one is there.

        What a later run needs of it stays, out of sight, for as long as that run does.
        """

    @abstractmethod
    async def find_conversations(self, query: Query) -> list[ConversationSummary]:
        """Return the conversations that fit, the one with the newest message first."""

    @abstractmethod
    async def has_any(self, *run_ids: str) -> bool: ...

    @abstractmethod
    async def read_conversation(
        self, conversation: str, last: int | None = None
    ) -> StoredConversation:
        """Read a conversation. With `last`, it may leave out all ended runs but that many."""

    @abstractmethod
    async def delete_conversation(
        self,
        conversation: str,
        *,
        force: bool,
        gone: Collection[OpenedOnServer],
        idle_since: float | None = None,
    ) -> list[OpenedOnServer]:
        """Delete a conversation, once none of its objects is left on a server.

        It forgets the objects that are `gone`. If there are others, it returns those and deletes
        nothing else. A run that has changed since `idle_since` raises `RunBusy`.
        """

    @abstractmethod
    async def left_on_servers(self, conversation: str) -> list[OpenedOnServer]:
        """Return the conversation's objects on servers, also if it has no run any more."""

    async def scrub(self) -> None:  # noqa: B027
        """Wipe what is left of all that has been deleted. One call serves many deletions."""


def latest_step(records: Sequence[Record]) -> Transition | None:
    for record in reversed(records):
        if isinstance(record, Transition) and record.call_id is None:
            return record
    return None


def require_messages_seen(
    lease: Lease, records: Sequence[Record], inbox: Callable[[], Mapping[str, Letter]]
) -> None:
    heard = {
        x.id for x in records if isinstance(x, MessageReceived) and x.id in lease.messages_seen
    }
    if heard and not heard <= inbox().keys():
        raise NewMessages  # One has been cancelled or withdrawn since.
    step = latest_step(records)
    if (step and step.kind == "final") or any(isinstance(x, Requested) for x in records):
        for letter_id, letter in inbox().items():
            if isinstance(letter, MessageReceived) and letter_id not in lease.messages_seen:
                raise NewMessages


def latest_duty(records: Sequence[Record]) -> Requirements | None:
    return next((x.duty for x in reversed(records) if isinstance(x, RequirementsChanged)), None)


def as_letter(start: Started) -> MessageReceived:
    return MessageReceived(
        start.run_id, start.at, start.parts, start.verdicts, start, start.answers, start.by
    )


def inbox_key(run_id: str, letter_id: str, letter: Letter) -> str:
    """Return a key that no other run's letter has. A message's id is made of its sender's words."""
    return f"{run_id}\x01{letter_id}" if isinstance(letter, MessageReceived) else letter_id
