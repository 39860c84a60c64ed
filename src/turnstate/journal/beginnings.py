"""What a run begins with: its task files, its duty, and what the run before it leaves."""

from dataclasses import dataclass, field
from typing import Any

from turnstate.journal.ledger import Ledger
from turnstate.journal.receipts import Evidence, Receipt
from turnstate.protocols.history.translation import Origin
from turnstate.protocols.learnt import Tuning
from turnstate.protocols.server_state import Anchor
from turnstate.protocols.values import Object

States = dict[str, dict[str, str | None]]
"""By machine and key. One without `per` has the empty key, and None is an unknown state."""


@dataclass(frozen=True, slots=True)
class TaskStart:
    name: str
    state: str | None
    """The first state. It is empty for a file of rules alone."""
    per: str | None = None
    graph: Object = field(default_factory=dict)
    """Format 1 kept it here, and not in `TaskDrawn`."""
    lasts: bool = False
    """Whether its states outlast a task."""


@dataclass(frozen=True, slots=True)
class Owed:
    """A receipt without which the run cannot be `completed`."""

    tool: str
    on_server: bool = False
    conditions: int = 0
    """How many of the checks for this tool have a `where`."""


@dataclass(frozen=True, slots=True)
class Duty:
    """Whose run this is, and what it needs."""

    agent: str | None = None
    owed: list[Owed] = field(default_factory=list)
    has_deps: bool = False
    hooks: list[str] = field(default_factory=list)
    """Each as `CLASS.METHOD`."""
    holders: "Duty | None" = None
    """That of the agent to which the conversation has been handed, for as long as it has it."""


@dataclass(frozen=True, slots=True)
class Inheritance:
    """What a run takes over from the one before it. What was said stays in that run's journal."""

    after: str | None = None
    nudge: str | None = None
    """What turnstate says in place of a prompt, to carry on a task after an answer."""
    is_same_task: bool = False
    states: States = field(default_factory=dict)
    """Format 2 copied those of the machines that carry on."""
    container: str | None = None
    tuning: Tuning = field(default_factory=Tuning)
    anchor: Anchor | None = None
    is_ahead_of_anchor: bool = False
    origin: Origin | None = None
    """The model that last read the conversation, unless it is the one that the run names."""
    holder: str | None = None
    """The agent to which the conversation has been handed."""
    receipts: list[Receipt] = field(default_factory=list)
    """Those of the task so far, if the earlier run is not in the same store."""
    done_once: list[Receipt] = field(default_factory=list)
    errored: list[str] = field(default_factory=list)
    evidence: list[Evidence] = field(default_factory=list)
    """Formats 1 and 2 made these three copies. The migration has entered them in the ledger."""
    task: str | None = None
    """The id of the task that carries on, if the earlier run is not in the same store."""
    ledger: Ledger | None = field(default=None, compare=False, repr=False)
    """For the store to enter: that of the earlier run, if it is not in the same store."""
    earlier: Any = field(default=None, compare=False, repr=False)
    """The earlier run itself, folded. The store puts it here when it reads this one."""
