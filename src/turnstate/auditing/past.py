"""A past conversation, as far as rules care."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from turnstate.journal.receipts import Effect
from turnstate.protocols.values import JSON, Object


@dataclass(frozen=True)
class PastCall:
    place: str | int
    """The call's id in a store, or the index of its message in a file's conversation."""
    tool: str
    arguments: Object
    at: float
    effect: Effect | None = None
    """None where the record does not say."""
    result: tuple[JSON] | None = None
    """None unless it succeeded."""
    inner: "Sequence[PastCall]" = ()
    key: str | None = None
    """Its business key."""
    is_repeat: bool = False
    """It did not run. All else here is of the earlier call that it stood down for."""


@dataclass(eq=False)
class PastRun:
    """One message of a user, and the calls that followed it."""

    conversation: str
    id: str | None
    earlier: "PastRun | None" = field(repr=False)
    given: Object
    is_same_task: bool | None
    """None if that depends on whether the task was done."""
    calls: list[PastCall] = field(default_factory=list)
    is_counted: bool = True
    """False for a deleted run, which only adds to what later ones know."""
