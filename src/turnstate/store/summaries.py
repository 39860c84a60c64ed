"""What a store says of its runs and conversations in a listing, and how it is asked."""

import math
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

from turnstate.journal.call_events import AWAITING_A_PERSON
from turnstate.journal.records import Started
from turnstate.machine.spec import Kind

_PROMPT_START = 200
Due = Literal["interrupted", "overdue", "expired"]
Position = tuple[float, str]
"""Of a run in a listing: when it started, and its id."""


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
    conversation_id: str = ""
    labels: dict[str, str] = field(default_factory=dict, hash=False)
    """As the run itself was given them."""
    receiver: str | None = None
    """For a message that is `taken_in`, the id of the run that has taken it in."""
    needs: list[str] = field(default_factory=list, hash=False)
    """While it waits, the roles that can decide now."""
    deadline: float | None = None
    """While it waits, when the first of its waits runs out."""
    obstacle: str | None = None
    """Why a service could not resume it."""

    @property
    def due(self) -> Due | None:
        """Why it needs to be resumed, if it does.

        `overdue` is for a result that has not come in time, and `expired` for a decision.
        """
        if self.is_interrupted:
            return "interrupted"
        if self.has_owner or self.parent or time.time() < (self.deadline or math.inf):
            return None
        return "expired" if self.state in AWAITING_A_PERSON else "overdue"

    @property
    def is_interrupted(self) -> bool:
        """The run was at work, and its owner is gone. `resume` carries it on."""
        return self.kind == "working" and not self.has_owner and self.parent is None

    @property
    def cursor(self) -> str:
        """Pass it as `before=` for the next page."""
        return cursor_at((self.started_at, self.run_id))


@dataclass(frozen=True)
class ConversationSummary:
    """One conversation in a listing. Its times are Unix times."""

    id: str
    state: str
    """That of the first run that has not ended, or else of the latest."""
    agent: str | None
    """The `name` of the latest run's agent."""
    prompt: str
    """The first 200 characters of the first message."""
    started_at: float
    updated_at: float
    labels: dict[str, str] = field(hash=False)
    """The latest value of each label that a run of it was given."""
    cursor: str
    """Pass it as `before=` for the next page."""


@dataclass(frozen=True)
class Query:
    states: Collection[str] = ()
    updated_before: float | None = None
    limit: int | None = None
    agent: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    conversation: str | None = None
    before: Position | None = None
    is_stuck: bool = False
    """Only outer runs that have not ended, and that nobody drives."""
    needs: str | None = None
    """Only outer runs that wait for this role."""
    due: Collection[Due] = ()


def cursor_at(position: Position) -> str:
    return "{!r}:{}".format(*position)


def position_of(cursor: str) -> Position:
    """Read a cursor, or raise `ValueError`."""
    at, run_id = cursor.split(":", 1)
    if not (math.isfinite(float(at)) and run_id.isprintable()):
        raise ValueError(cursor)
    return float(at), run_id


def prompt_start(start: Started) -> str:
    # PostgreSQL's text cannot hold a NUL.
    return (start.prompt or "")[:_PROMPT_START].replace("\0", " ")
