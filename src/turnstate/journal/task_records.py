"""The records of a run's task files: what they said of a call, and how their machines moved."""

from dataclasses import dataclass, field

from turnstate.journal.tags import Record, tagged
from turnstate.machine.spec import USER
from turnstate.protocols.values import Object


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
class BrokenRule:
    """One reason why a task file forbids a call, or wants it approved."""

    task: str
    """The `name` of the file."""
    rule: str | None
    """The rule's name. None if it is the machine's state that does not allow the tool."""
    says: str
    """What the model is told: the rule's own words, or the look-up that is missing."""
    saw: Object = field(default_factory=dict)
    """The values that the rule read, by their expressions. Each is cut at 200 characters."""
    error: str | None = None
    """Why the rule could not be evaluated, if it could not."""
    asks_approval: bool = False
    """Whether a person may allow the call all the same."""
    doubt: str | None = None
    """The id of the earlier call that has left something in doubt, which a person can settle."""
    role: str | None = None
    """Who must approve the call. None if anyone may."""
    within: float | None = None
    """How many seconds they have for that."""


@tagged("ruled")
class Ruled(Record):
    """`at` is the `now` that the rules saw."""

    call_id: str
    at: float
    passed: list[str] = field(default_factory=list)
    broken: list[BrokenRule] = field(default_factory=list)
    quotes: list[str | None] = field(default_factory=list, compare=False)
    """What each file wants the user to confirm. None stands for the call as it is."""

    @property
    def forbidding(self) -> list[BrokenRule]:
        return [broken for broken in self.broken if not broken.asks_approval]

    @property
    def asks_user(self) -> bool:
        """Whether the files want the user's yes."""
        return bool(self.quotes) or any(broken.role == USER for broken in self.broken)


@tagged("text_ruled")
class TextRuled(Record):
    """The text of the latest reply was put to the rules. It is shown only if it breaks none."""

    broken: list[BrokenRule] = field(default_factory=list)


@tagged("task_moved")
class TaskMoved(Record):
    """A receipt moved a task machine. `dest` is None when it is not known where to."""

    at: float
    machine: str
    source: str
    trigger: str
    dest: str | None
    call_id: str
    why: str = ""
    key: str = ""
    """Which copy of a machine with `per` it is."""
    ends_run: bool = False
    tells_model: str = ""
    """Words that are added to the call's result."""
    tells_user: str = ""
    """Words that are added to the next reply."""
    run_id: str = field(default="", compare=False, repr=False, kw_only=True)
    attempt: int = field(default=0, compare=False, repr=False, kw_only=True)
    """These two are set in a stream's events, and not in `Outcome.task_path`."""


@tagged("task_drawn")
class TaskDrawn(Record):
    """So that this run, and later ones, can be drawn without the file."""

    name: str
    graph: Object


@tagged("tasks_changed")
class TasksChanged(Record):
    """The run goes on under other task files than it had."""

    tasks: list[TaskStart]


@tagged("states_refolded")
class StatesRefolded(Record):
    """A machine's states are not as the moves in this run's history would have them.

    Its file has changed, or the ledger has: on another branch, or by a settlement.
    """

    machine: str
    states: dict[str, str | None]
    is_whole: bool = False
    """Whether the copies that are not listed are gone."""


@tagged("states_doubted")
class StatesDoubted(Record):
    """These calls, and no others, leave a machine's state in doubt."""

    causes: dict[str, str]
    """By call id, why."""


@tagged("not_followed")
class NotFollowed(Record):
    """Format 2's note that a call's receipts came while the task files were not at hand."""

    call_id: str
