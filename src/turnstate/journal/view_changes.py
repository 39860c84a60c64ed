"""The records that make a request differ from what was said: who reads it, and what is left out."""

from dataclasses import dataclass, field
from typing import NamedTuple

from turnstate.journal.tags import Record, Triggering, tagged
from turnstate.protocols.faults import MendName
from turnstate.protocols.history.translation import Origin
from turnstate.protocols.reply import Reply


@dataclass(frozen=True, slots=True)
class ViewEvent(Triggering):
    """A record of compacting or mending, which is also a trigger of `loop.yaml`."""


@tagged("model_changed")
class ModelChanged(Record):
    """Another model reads the conversation from here on."""

    to: Origin
    left_out: list[str] = field(default_factory=list)
    """The kinds of thing that it cannot be shown, such as `reasoning`."""


@tagged("handed_off")
class HandedOff(Record):
    """Another agent has the conversation from here on."""

    agent: str | None
    """None for the agent whose run it is."""


@dataclass(frozen=True, slots=True)
class Span:
    """The beginning of a conversation, up to some entry of one run's transcript."""

    nonce: str
    entries: int


@dataclass(frozen=True, slots=True)
class Residue:
    """What the view still takes from the runs before the one in which a span ends.

    With it, a process need not read those runs to find out.
    """

    writes: int = 0
    """How many writes they have tried."""
    runs: list[int] = field(default_factory=list)
    """How many runs further back each one is that has one of the latest writes, or a mend."""


@tagged("compacted")
class Compacted(ViewEvent):
    """The view is made smaller, for this run and all that follow it."""

    share_left: float
    """How large it is now, as a share of what it was."""
    results: dict[str, int] = field(default_factory=dict)
    """By call id, how many characters of the result are still shown."""
    summarised: Span | None = None
    """The part for which the latest summary stands."""


@tagged("not_compacted")
class NotCompacted(ViewEvent):
    """Nothing more can be left out."""


@tagged("summary_asked", trigger="summary_due")
class SummaryAsked(ViewEvent):
    at: float
    strategy: int
    """Its place in `compact=`."""
    model: str
    span: Span
    size: int
    """How many characters the summary is to stand for."""
    most_read: int
    """How many of them its model is shown."""
    view_size: int
    residue: Residue | None = None
    """Format 2 kept none."""


@dataclass(frozen=True, slots=True)
class SummaryAttempt:
    started_at: float
    at: float
    reply: Reply
    establishes: str


@tagged("summarised")
class Summarised(ViewEvent):
    state: str
    """How the asking ended, as a run would."""
    attempts: list[SummaryAttempt]


class Place(NamedTuple):
    """Where an entry of a transcript comes from: a run, and a record of its journal."""

    nonce: str
    record: int


OF_HISTORY = -1
"""In a `Place`, it stands for the history that the run began with. Its items count down from it."""


@tagged("mended")
class Mended(ViewEvent):
    """A part of the history that a server has rejected is left out or replaced.

    It holds for later runs too, once a response has come after it.
    """

    mend: MendName
    reader: Origin | None
    """The model for which it holds. None for all."""
    entries: list[Place] | None = None
    """None for all, and for those to come."""


@tagged("not_mended")
class NotMended(ViewEvent):
    """No mend is left that would meet the server's objection."""
