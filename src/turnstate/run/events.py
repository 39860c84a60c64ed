"""What the driver tells `decide`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from turnstate.journal.call_events import CallEvent, Decision, Returned
from turnstate.journal.records import (
    Acknowledged,
    Checked,
    Inheritance,
    MessageReceived,
    OpenedOnServer,
    Requirements,
    StopTrigger,
)
from turnstate.journal.view_changes import ViewEvent
from turnstate.protocols.reply import Reply, WireCall


class Signal:
    """An event that is neither a reply nor a record."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Begin(Signal):
    pass


@dataclass(frozen=True, slots=True)
class Admit(Signal):
    """The run's turn has come in its conversation."""

    inherited: Inheritance | None
    requirements: Requirements
    drops_files: bool = False


@dataclass(frozen=True, slots=True)
class Switch(Signal):
    """The plan is now that of the model or the agent whose turn it is."""


@dataclass(frozen=True, slots=True)
class CallClosed(Signal):
    wire: WireCall


@dataclass(frozen=True, slots=True)
class Waited(Signal):
    call_id: str | None


@dataclass(frozen=True, slots=True)
class Stop(Signal):
    trigger: StopTrigger
    reply: Reply | None = None
    """What had arrived of a response that was under way."""


LateNews = Mapping[str, CallEvent]
"""What this process knows of calls whose endings the journal lacks, by call id."""


@dataclass(frozen=True, slots=True)
class Resume(Signal):
    decisions: Sequence[Decision]
    """Approvals, denials, settlements and results."""
    late_news: LateNews
    finds_tool_at_work: bool
    requirements: Requirements | None = None
    drops_files: bool = False
    """Whether the run goes on without the task files that the agent lacks."""
    yes: MessageReceived | None = None
    """The user's message for which the decisions stand."""


@dataclass(frozen=True, slots=True)
class Cancel(Signal):
    """A stop for a run that nobody is driving."""

    late_news: LateNews
    trigger: StopTrigger = "cancel"


@dataclass(frozen=True, slots=True)
class LateResult(Signal):
    """The result of an interrupted run's call. It is recorded, and the run is left as it is."""

    result: Returned


@dataclass(frozen=True, slots=True)
class Supersede(Signal):
    """The conversation goes on without the approvals that this run waits for."""

    by: str | None = None
    """Who wrote the message that it goes on with."""


@dataclass(frozen=True, slots=True)
class Leave(Signal):
    """The owner wants to let the run go, for another to carry it on."""

    is_out_of_grace: bool = False
    """Whether it waits no longer for a write that is under way."""


Event = Signal | Reply | CallEvent | ViewEvent | OpenedOnServer | Acknowledged | Checked
