"""A past conversation, as far as rules care."""

from dataclasses import dataclass, field

from turnstate.journal.call_events import CallDecision
from turnstate.journal.ledger import Entry
from turnstate.task.facts import Dialogue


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
    dialogue: Dialogue
    is_withheld: bool = False
    """Whether the call had a result that the log does not show."""
    decisions: list[CallDecision] = field(default_factory=list)


@dataclass(frozen=True)
class PastText:
    """The model wrote something for the user. The words are the dialogue's `text`."""

    run: PastRun
    entry: Entry
    """It stands for no call, and holds the time and what was given."""
    place: int
    """The number of the run's response in a store, or the index of the message in a file."""
    dialogue: Dialogue
    was_seen: bool = True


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
    changes: list[PastChange | PastText]
    says_effects: bool = True
    """False where the record does not say which tools only read."""
    unread: list[UnreadCall] = field(default_factory=list)
