"""The journal's vocabulary. A record is plain data, and says what happened, never what to do."""

from dataclasses import dataclass, field
from typing import Any, Literal

from turnstate.machine.spec import Kind
from turnstate.protocols.media import Media
from turnstate.protocols.reply import Reply, Usage, WireCall
from turnstate.protocols.values import JSON, Object

Effect = Literal["read", "idempotent", "write"]
StopTrigger = Literal["cancel", "deadline"]


@dataclass(frozen=True, slots=True)
class Receipt:
    """Evidence that a call succeeded. `arguments` and `result` are JSON data."""

    id: str
    name: str
    arguments: Object
    result: JSON
    effect: Effect
    key: str | None = None
    """The business key of a tool that is declared `once`."""
    on_server: bool = False


@dataclass(frozen=True, slots=True)
class Tuning:
    """What the run has learnt about its server. None stands for the default."""

    cap: int | None = None
    cap_field: str | None = None
    cap_ceiling: int | None = None
    window: int | None = None


@dataclass(frozen=True, slots=True)
class Anchor:
    """The server holds the history's first `length` items under `id`."""

    id: str
    length: int
    basis: str


@dataclass(frozen=True, slots=True)
class TaskStart:
    name: str
    state: str | None
    graph: Object
    """So that the run can be drawn without the machine's file."""


@dataclass(frozen=True, slots=True)
class Owed:
    """A receipt without which the run cannot be `completed`."""

    tool: str
    on_server: bool = False
    has_condition: int = 0
    """How many of the checks for this tool have a `where`."""


@dataclass(frozen=True, slots=True)
class Duty:
    """Whose run this is, and what it needs. It is recorded again whenever a resume changes it."""

    agent: str | None = None
    owed: list[Owed] = field(default_factory=list)
    has_deps: bool = False


@dataclass(frozen=True, slots=True)
class Started:
    at: float
    run_id: str
    nonce: str
    """Random, and the root of every call id and idempotency key of this run."""
    protocol: str
    model: str
    machine: str
    prompt: str | None
    history: list[JSON]
    after: str | None = None
    receipts: list[Receipt] = field(default_factory=list)
    """From earlier runs at the same task."""
    container: str | None = None
    tuning: Tuning = Tuning()
    done_once: list[Receipt] = field(default_factory=list)
    """The receipts with a business key, from the whole conversation so far."""
    label: str | None = None
    task: TaskStart | None = None
    anchor: Anchor | None = None
    errored: list[str] = field(default_factory=list)
    """The writes of this conversation that reported an error, by name and arguments."""
    parent: str | None = None
    """The run that started this one through `as_tool`."""
    parent_call: str | None = None
    duty: Duty | None = None
    """None in a journal of the first release, which did not record it."""
    conversation: str | None = None
    """The nonce of the conversation's first run, unless this is that run."""
    keys: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """For the memory store: the conversation's business keys, for as long as it can go on."""


@dataclass(frozen=True, slots=True)
class Transition:
    """A change of state in the run's machine or, when `call_id` is set, in one call's."""

    at: float
    machine: str
    source: str
    trigger: str
    dest: str
    kind: Kind
    why: str = ""
    call_id: str | None = None


@dataclass(frozen=True, slots=True)
class TaskMoved:
    """A receipt moved the task machine. `dest` is None when one of its guards raised."""

    at: float
    machine: str
    source: str
    trigger: str
    dest: str | None
    call_id: str
    why: str = ""


@dataclass(frozen=True, slots=True)
class Requested:
    at: float
    cap: int | None
    cap_field: str | None
    has_format: bool
    basis: str | None = None
    """Set when the server is asked to hold the conversation: a digest of what else it holds."""
    is_shortened: bool = False
    model: str | None = None
    fixed_size: int | None = None
    """How many characters the request held besides its history: instructions, tools and so on."""


@dataclass(frozen=True, slots=True)
class Acknowledged:
    """The id of a background job, by which it can be found after a crash."""

    response_id: str


@dataclass(frozen=True, slots=True)
class Recovered:
    """A new owner found the run at work. The time since the last record was not work."""

    at: float


@dataclass(frozen=True, slots=True)
class Replied:
    at: float
    reply: Reply
    establishes: str
    """The state that this reply leads to when nothing is retried."""


@dataclass(frozen=True, slots=True)
class Tuned:
    tuning: Tuning


@dataclass(frozen=True, slots=True)
class TurnKept:
    """The latest reply enters the history."""


@dataclass(frozen=True, slots=True)
class CallOpened:
    id: str
    wire: WireCall
    effect: Effect | None
    """None for a tool that the agent does not have."""
    problem: str | None = None
    needs_approval: bool = False
    key: str | None = None
    defaults: Object = field(default_factory=dict)
    """For the arguments that the model left out: an approval covers those, too."""
    delegates: bool = False
    """Whether the tool is another agent."""
    fingerprint: str | None = None
    """For a call that may write, a digest of the values that the tool would be given."""


@dataclass(frozen=True, slots=True)
class CallsDue:
    """The calls of the turn just kept, in the model's order."""

    call_ids: list[str]


@dataclass(frozen=True, slots=True)
class Held:
    """A call at which an inner run waits."""

    id: str
    state: str
    opened: CallOpened
    error: str | None
    tries: int


@dataclass(frozen=True, slots=True)
class CallNoted:
    """News of a call. `trigger` is what it means to the call's machine."""

    call_id: str
    trigger: str
    result: JSON = None
    message: str | None = None
    is_still_running: bool = False
    exception: BaseException | None = field(default=None, compare=False, repr=False)
    """For the developer, in this process only: its text may hold secrets."""
    media: list[Media] = field(default_factory=list)
    usage: Usage | None = None
    """All that an inner run has used so far."""
    held: list[Held] | None = None
    forwarded: "list[CallNoted]" = field(default_factory=list)
    """Decisions for an inner run."""
    receipt: Receipt | None = None
    """Of the call that has used this one's business key."""


@dataclass(frozen=True, slots=True)
class KeySettled:
    """A call has used its business key for good or, without a receipt, gives it back."""

    call_id: str
    receipt: Receipt | None = None


@dataclass(frozen=True, slots=True)
class ResultsReturned:
    items: list[JSON]
    fingerprint: str


@dataclass(frozen=True, slots=True)
class Checked:
    problems: list[str]
    output: JSON = None
    can_be_repaired: bool = True
    lacks_only_format: bool = False
    member: str | None = None
    """Which member of a union the output is, where its JSON alone does not say."""
    named: JSON = None
    """The output with the name of each such member, where they lie deeper inside it."""
    value: tuple[object] | None = field(default=None, compare=False, repr=False)
    """The very object that passed the checks, in this process only."""
    exception: BaseException | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class RepairAsked:
    message: JSON


@dataclass(frozen=True, slots=True)
class Stopping:
    trigger: StopTrigger


Record = (
    Started
    | Duty
    | KeySettled
    | Transition
    | TaskMoved
    | Requested
    | Acknowledged
    | Recovered
    | Replied
    | Tuned
    | TurnKept
    | CallOpened
    | CallsDue
    | CallNoted
    | ResultsReturned
    | Checked
    | RepairAsked
    | Stopping
)
