"""The records of a run. A record is plain data, and says what happened, never what to do."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import pydantic

from turnstate.journal.call_events import CallSpec, Decision, HookVerdict, block_in
from turnstate.journal.ledger import Evidence, Ledger, LedgerInMemory, Receipt
from turnstate.journal.tags import Record as Record
from turnstate.journal.tags import from_data, tagged
from turnstate.journal.task_records import BrokenRule, TaskStart
from turnstate.machine.spec import Kind
from turnstate.protocols.history.translation import Origin
from turnstate.protocols.learnt import Tuning
from turnstate.protocols.media import Media
from turnstate.protocols.reply import Reply, WireCall
from turnstate.protocols.server_state import Anchor
from turnstate.protocols.values import JSON, Object

StopTrigger = Literal["cancel", "deadline"]
IfBusy = Literal["wait", "reject", "replace", "steer"]


@dataclass(frozen=True, slots=True)
class RequiredReceipt:
    """A receipt without which the run cannot be `completed`."""

    tool: str
    on_server: bool = False
    conditions: int = 0
    """How many of the checks for this tool have a `where`."""


@dataclass(frozen=True, slots=True)
class Requirements:
    """Which agent a run belongs to, and the receipts, deps and hooks that it needs."""

    agent: str | None = None
    owed: list[RequiredReceipt] = field(default_factory=list)
    has_deps: bool = False
    hooks: list[str] = field(default_factory=list)
    """Each as `CLASS.METHOD`."""
    holders: "Requirements | None" = None
    """The requirements of the agent that has been handed the conversation, while it has it."""


@dataclass(frozen=True, slots=True)
class Inheritance:
    """What a run takes over from the one before it. What was said stays in that run's journal."""

    after: str | None = None
    nudge: str | None = None
    """What turnstate says in place of a prompt, to carry on a task after an answer."""
    is_same_task: bool = False
    states: dict[str, dict[str, str | None]] = field(default_factory=dict)
    """Format 2 copied those of the machines that carry on, by machine and key."""
    container: str | None = None
    tuning: Tuning = field(default_factory=Tuning)
    anchor: Anchor | None = None
    is_ahead_of_anchor: bool = False
    origin: Origin | None = None
    """The model that last read the conversation, unless it is the one that the run names."""
    holder: str | None = None
    """The agent to which the conversation has been handed."""
    receipts: list[Receipt] = field(default_factory=list)
    """The receipts of the task so far, if the earlier run is not in the same store."""
    done_once: list[Receipt] = field(default_factory=list)
    errored: list[str] = field(default_factory=list)
    evidence: list[Evidence] = field(default_factory=list)
    """Formats 1 and 2 made these three copies. The migration has entered them in the ledger."""
    task: str | None = None
    """The id of the task that carries on, if the earlier run is not in the same store."""
    must_be_next: bool = False
    """Whether the store is to refuse the run if it would be a branch."""
    replaces: list[str] = field(default_factory=list)
    """The nonces of the runs right before it that its history leaves out."""
    ledger: Ledger | None = field(default=None, compare=False, repr=False)
    """For the store to enter: that of the earlier run, if it is not in the same store."""
    earlier: Any = field(default=None, compare=False, repr=False)
    """The earlier run itself, folded. The store puts it here when it reads this one."""


@tagged("started")
class Started(Record):
    at: float
    run_id: str
    nonce: str
    """Random, and the root of every call id and idempotency key of this run."""
    protocol: str
    model: str
    machine: str
    parts: list[str | Media] = field(default_factory=list)
    """The user's prompt."""
    history: list[JSON] = field(default_factory=list)
    """What came before it in the vendor's own JSON, unless a run of this store holds that."""
    prompt_as_sent: JSON = None
    """Format 1 kept the prompt's media only inside the vendor's message."""
    inherited: Inheritance | None = None
    """From `after=`."""
    label: str | None = None
    """The launch id, from `Agent.with_store`. It is none of the `labels`."""
    labels: dict[str, str] = field(default_factory=dict)
    """From `labels=`: a caller finds the run by them."""
    tasks: list[TaskStart] = field(default_factory=list)
    given: Object = field(default_factory=dict)
    is_under_rules: bool = False
    """Format 2 noted whether it is an inner run of one that has task files."""
    parent: str | None = None
    """The run that started this one through `as_tool`."""
    parent_call: str | None = None
    duty: Requirements | None = None
    """None for a run of format 1, which did not record it."""
    conversation: str | None = None
    """None if this run begins a conversation that has no name, and so is named after the nonce."""
    is_chat: bool = False
    """Whether a user is there to answer a question."""
    if_busy: IfBusy | None = None
    """Set if the run takes a place in its conversation's line, and waits to be `Admitted`."""
    verdicts: list[HookVerdict] = field(default_factory=list)
    """What the hooks said of the prompt. A prompt that they blocked is not in `parts`."""
    answers: str | None = None
    """The id of turnstate's question that was open when the store accepted the message."""
    by: str | None = None
    """From `by=`: who wrote the prompt."""
    in_memory: LedgerInMemory = field(default_factory=LedgerInMemory, compare=False, repr=False)
    """For the memory store, which may forget the run while its conversation can still go on."""

    @property
    def prompt(self) -> str | None:
        """The prompt as text, in which a short note stands for each image or PDF."""
        return "\n\n".join(map(str, self.parts)) or None

    @property
    def is_blocked(self) -> bool:
        return block_in(self.verdicts) is not None

    @property
    def has_made_up_conversation(self) -> bool:
        """Whether the conversation's id is one that turnstate makes up for a run without any."""
        return re.fullmatch("auto-[0-9a-f]{32}", self.conversation_id) is not None

    @property
    def conversation_id(self) -> str:
        return self.conversation or f"auto-{self.nonce}"


@tagged("admitted")
class Admitted(Record):
    """Every run ahead of this one in its conversation has ended."""

    inherited: Inheritance | None = None


@tagged("heard")
class MessageReceived(Record):
    """A user's message joins the run at work. One that steers has its `run_id` as `id`."""

    id: str
    at: float
    parts: list[str | Media]
    verdicts: list[HookVerdict] = field(default_factory=list)
    sent_as: Started | None = field(default=None, compare=False, repr=False)
    """In the inbox: the first record of the run that it would be otherwise. `send` makes none."""
    answers: str | None = None
    """For a yes, the id of the question. The model hears of a yes with the calls' results."""
    by: str | None = None


@tagged("told_user")
class ToldUser(Record):
    """turnstate's own words in a reply: what task files tell the user, and then any question."""

    at: float
    text: str
    question: str | None = None
    """The question's id."""


@tagged("decided")
class Decided:
    """A person's decisions, while they lie in a run's inbox."""

    decisions: list[Decision]
    yes: Annotated[MessageReceived | None, pydantic.PlainValidator(from_data)] = None
    """In their place, the user's message that confirms the calls."""


@tagged("decisions_refused")
class DecisionsRefused:
    """Why a worker did not take a `Decided`, for its sender to read in the run's inbox."""

    reason: str


@tagged("posted")
class Posted:
    """A call's result from outside, which came while someone was driving the run."""

    decision: Decision


Letter = MessageReceived | Decided | DecisionsRefused | Posted
"""What anyone may put in a run's inbox in the store."""


ServerObjectKind = Literal["conversation", "response", "job"]
"""A job is a response that is made in the background."""


@tagged("opened_on_server")
class OpenedOnServer(Record):
    """An object that holds all or part of the conversation on a server, and is ours to erase."""

    id: str
    server: str
    """Its URL. Empty for an object of format 1, which did not record it."""
    kind: ServerObjectKind = "conversation"
    account: str = ""
    """A few digits that tell the credentials which made it from others. Empty before format 3."""


@tagged("duty_changed")
class RequirementsChanged(Record):
    """Another agent has taken the run over, or its own has other checks now."""

    duty: Requirements


@tagged("transition")
class Transition(Record):
    """A change of state in the run's machine or, when `call_id` is set, in one call's.

    The machine went from `source` to `dest` because of `trigger`. `at` is a Unix time.
    """

    at: float
    machine: str
    source: str
    trigger: str
    dest: str
    kind: Kind
    why: str = ""
    call_id: str | None = None
    pattern: str | None = None
    """The row's trigger, such as `wire.*`, if the row does not name this trigger itself."""
    needs: tuple[str, ...] = field(default=(), repr=False)
    """If the run comes to wait, the roles that can decide now."""
    deadline: float | None = field(default=None, repr=False)
    """If the run comes to wait, when the first of its waits runs out."""
    run_id: str = field(default="", compare=False, repr=False, kw_only=True)
    attempt: int = field(default=0, compare=False, repr=False, kw_only=True)
    """These two are set in a stream's events, and not in `Outcome.path`."""


@tagged("ignored")
class Ignored(Record):
    """A trigger came too late to matter, as a timer does after a cancellation."""

    state: str
    trigger: str
    call_id: str | None = None


@tagged("requested")
class Requested(Record):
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
    is_held_back: bool = False
    """Whether the response's text is shown only once the hooks or the rules have passed it."""
    may_write: bool = False
    """Whether the request offers the model a tool that the server runs, and that may write."""


@tagged("acknowledged")
class Acknowledged(Record):
    """The id of a background job, by which it can be found after a crash."""

    response_id: str


@tagged("recovered")
class Recovered(Record):
    """A new owner found the run at work. The time since the last record was not work."""

    at: float


@tagged("replied")
class Replied(Record):
    at: float
    reply: Reply
    establishes: str
    """The state that this reply leads to when nothing is retried."""


@tagged("tuned")
class Tuned(Record):
    tuning: Tuning


@tagged("turn_kept")
class TurnKept(Record):
    """The latest reply enters the history."""


@tagged("call_opened")
class CallOpened(Record):
    id: str
    asked: int | WireCall
    """Its place among the latest reply's calls, or the call itself if that reply is not in yet."""
    terms: CallSpec


@tagged("forbidden")
class Forbidden(Record):
    """Format 1's word for why the task machine did not allow a call."""

    call_id: str
    message: str


@tagged("calls_due")
class CallsDue(Record):
    """The calls of the turn just kept, in the model's order."""

    call_ids: list[str]


@tagged("key_settled")
class KeySettled(Record):
    """Format 2's note that a call had used its business key for good, or gave it back."""

    call_id: str
    is_used: bool


@tagged("server_write_settled")
class ServerWriteSettled(Record):
    """A person has said what became of a write by one of the server's own tools."""

    entry_id: str
    is_applied: bool
    result: JSON = None


@tagged("told")
class ServerWritesReported(Record):
    """The model is told of the server's writes in responses that are not in the history."""

    text: str
    about: list[str]
    """Each entry's id, with the status that it had then."""


@tagged("results_returned")
class ResultsReturned(Record):
    """The model is told what became of the calls that were due."""

    fingerprint: str
    """The same for two rounds with the same calls and results. Empty if they only polled."""
    limit: int | None = None
    """How many characters of each result it is shown."""
    as_sent: list[JSON] | None = None
    """Format 1 kept the vendor's messages too."""


@tagged("checked")
class Checked(Record):
    """The latest reply was put to the agent's checks. Without problems, it has passed."""

    problems: list[str]
    can_be_repaired: bool = True
    lacks_only_format: bool = False
    lacks_only_evidence: bool = False
    """The answer is sound, and the task's receipts or its machine are not there yet."""
    output_at: str | None = None
    """Where in the reply the output stands. See `read_at`."""
    output: JSON = None
    """The output, if validation made it differ from what the model wrote."""
    member: str | None = None
    """Which member of a union the output is, where its JSON alone does not say."""
    named_at: str | None = None
    """Where the output stands with the names of such members, if they lie deeper inside it."""
    undone: list[str] = field(default_factory=list)
    """What stood around the output's JSON, in words."""
    verdicts: list[HookVerdict] = field(default_factory=list)
    replacement: str | None = None
    """What a hook made of the answer. That is what was checked."""
    broken_rules: list[BrokenRule] = field(default_factory=list)
    """The rules about text that the answer breaks."""
    value: tuple[object] | None = field(default=None, compare=False, repr=False)
    """The very object that passed the checks."""
    exception: BaseException | None = field(default=None, compare=False, repr=False)


@tagged("repair_asked")
class RepairAsked(Record):
    """The model is told the problems of its latest answer."""


@tagged("stopping")
class Stopping(Record):
    trigger: StopTrigger


@tagged("released")
class Released(Record):
    """The owner let the run go on purpose, as in a deploy. What that cuts off uses no retry."""

    at: float
