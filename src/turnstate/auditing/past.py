"""A past conversation, as far as rules care."""

from dataclasses import dataclass, field

from turnstate.journal.ledger import Entry


@dataclass(eq=False)
class PastRun:
    """One message of a user, with the calls that followed it."""

    id: str | None
    earlier: "PastRun | None" = field(repr=False)
    is_same_task: bool | None
    """None if that depends on whether the task was done."""
    is_counted: bool = True
    """False for a deleted run or another agent's, which only adds to what the others know."""


@dataclass(frozen=True)
class PastChange:
    """A call was asked for, or ended. One that never started is `started` and then `void`."""

    run: PastRun
    entry: Entry
    place: str | int
    """The call's id in a store, or the index of its message in a file's conversation."""
    is_withheld: bool = False
    """Whether the call had a result that the log does not show."""


@dataclass(frozen=True)
class UnreadCall:
    """A sign of a call that a log does not show well enough to judge."""

    place: int
    names: tuple[str, ...]
    """Empty if not even the tool is known."""
    why: str
    is_vague: bool = False
    """Whether it counts only if the task files name the tool."""


@dataclass(frozen=True)
class PastConversation:
    name: str
    changes: list[PastChange]
    says_effects: bool = True
    """False where the record does not say which tools only read."""
    unread: list[UnreadCall] = field(default_factory=list)
