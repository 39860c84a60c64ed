"""The records that make a request differ from what was said: who reads it, and what is left out."""

from dataclasses import dataclass, field

from turnstate.journal.tags import tagged
from turnstate.protocols.history.translation import Origin
from turnstate.protocols.reply import Reply


@tagged("model_changed")
@dataclass(frozen=True, slots=True)
class ModelChanged:
    """Another model reads the conversation from here on."""

    to: Origin
    left_out: list[str] = field(default_factory=list)
    """The kinds of thing that it cannot be shown, such as `reasoning`."""


@tagged("handed_off")
@dataclass(frozen=True, slots=True)
class HandedOff:
    """Another agent has the conversation from here on."""

    agent: str | None
    """None for the agent whose run it is."""


@dataclass(frozen=True, slots=True)
class Span:
    """The beginning of a conversation, up to some entry of one run's transcript."""

    nonce: str
    entries: int


@tagged("compacted")
@dataclass(frozen=True, slots=True)
class Compacted:
    """The view is made smaller, for this run and all that follow it."""

    share_left: float
    """How large it is now, as a share of what it was."""
    results: dict[str, int] = field(default_factory=dict)
    """By call id, how many characters of the result are still shown."""
    summarised: Span | None = None
    """The part for which the latest summary stands."""


@tagged("not_compacted")
@dataclass(frozen=True, slots=True)
class NotCompacted:
    """Nothing more can be left out."""


@tagged("summary_asked")
@dataclass(frozen=True, slots=True)
class SummaryAsked:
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


@dataclass(frozen=True, slots=True)
class SummaryAttempt:
    started_at: float
    at: float
    reply: Reply
    establishes: str


@tagged("summarised")
@dataclass(frozen=True, slots=True)
class Summarised:
    state: str
    """How the asking ended, as a run would."""
    attempts: list[SummaryAttempt]


ViewChange = ModelChanged | HandedOff | Compacted | NotCompacted | SummaryAsked | Summarised
