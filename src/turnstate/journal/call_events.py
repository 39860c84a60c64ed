"""The records of what happens to a tool call, and their parts. Each is a trigger of `call.yaml`."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal, Self

import pydantic

from turnstate.journal.ledger import Effect, Evidence, ExactNumber, Receipt
from turnstate.journal.tags import Record, Triggering, from_data, tagged
from turnstate.journal.task_records import BrokenRule
from turnstate.machine.spec import USER
from turnstate.protocols.media import Media
from turnstate.protocols.reply import Usage, WireCall
from turnstate.protocols.values import JSON, Object

_TEXT = re.compile(r"(.*?)(?:\.([2-9]|[1-9][0-9]{1,8}))?", re.DOTALL)

Point = Literal["on_prompt", "before_call", "after_call", "on_answer"]

CONFIRMED = "A person confirmed that this call succeeded."
"""What the model is told in place of a result that nobody has."""
BEFORE_REASON = "The reason: "
AWAITING_A_PERSON = ("awaiting_confirmation", "awaiting_approval")
"""The states of a call, and of a run, that waits for someone to agree."""


@dataclass(frozen=True, slots=True)
class CallRef:
    """The name by which a person approves or settles a call, such as `1a2b-3/4c5d-1.2`."""

    path: tuple[str, ...]
    """Call ids, from one of this run's calls down through the inner runs that it started."""
    round: int = 1
    """It goes up each time that the call is tried or asked about again, so no old word counts."""

    @classmethod
    def parse(cls, text: str) -> Self:
        found = _TEXT.fullmatch(text)
        assert found, "every text fits"
        return cls(tuple(found[1].split("/")), int(found[2] or 1))

    def __str__(self) -> str:
        path = "/".join(self.path)
        return path if self.round == 1 else f"{path}.{self.round}"

    @property
    def is_inner(self) -> bool:
        return len(self.path) > 1

    def inside(self, outer_call_id: str) -> "CallRef":
        """Return the same call, as the outer run names it."""
        return CallRef((outer_call_id, *self.path), self.round)

    def inner(self) -> "CallRef":
        """Return the same call, as the inner run names it."""
        return CallRef(self.path[1:], self.round)


@dataclass(frozen=True, slots=True)
class HookVerdict:
    """What one hook made of a prompt, a call, a result or an answer."""

    hook: str
    """The name of its class, or `rules` for the task files' rules on results."""
    point: Point
    """The method that was asked."""
    verdict: Literal["passed", "replaced", "blocked"]
    reason: str = ""
    """Why it blocked."""
    exception: BaseException | None = field(default=None, compare=False, repr=False)
    """What a hook that failed raised. It is there only in the process that asked."""
    broken_rules: list[BrokenRule] = field(default_factory=list, repr=False)


def block_in(verdicts: Sequence[HookVerdict]) -> HookVerdict | None:
    return next((x for x in verdicts if x.verdict == "blocked"), None)


def have_changed(verdicts: Sequence[HookVerdict]) -> bool:
    return any(x.verdict != "passed" for x in verdicts)


@dataclass(frozen=True, slots=True)
class CallSpec:
    """What follows for a call from its tool and its arguments."""

    effect: Effect | None
    """None for a tool that the agent does not have."""
    problem: str | None = None
    """Why the call is invalid."""
    needs_approval: bool = False
    key: str | None = None
    """The business key, for a tool that is declared `once`."""
    defaults: Object = field(default_factory=dict)
    """For the arguments that the model left out: an approval covers those, too."""
    delegates: bool = False
    """Whether the tool is another agent."""
    fingerprint: str | None = None
    """For a write among several calls, a digest of the values that the tool would be given."""
    validated: Object | None = None
    """For rules: the arguments that validation has changed, as the tool is given them."""
    ends_run: bool = False
    polls: bool = False
    read_as: WireCall | None = None
    """The call as it was meant, if its name or its arguments were encoded, or as it was changed."""
    hands_to: str | None = None
    """The agent that gets the conversation."""
    exact: list[ExactNumber] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Decider:
    """Who has decided about a call, and as what."""

    by: str | None = None
    role: str | None = None
    at: float = 0
    """When the run took the decision."""


@dataclass(frozen=True, slots=True)
class CallDecision:
    """What someone has decided about a call that waited."""

    by: str | None
    """As passed to `resume`, or to `run` with the message that answered a question."""
    role: str | None
    at: float
    """As a Unix time."""
    verdict: Literal["approved", "edited", "denied", "expired", "applied", "not_applied"]
    reason: str = ""
    """That of a denial."""
    quote: str | None = None
    """What the user was asked, if it is their answer."""
    arguments_before: Object | None = None
    arguments_after: Object | None = None
    """These two are set for an edit."""


@dataclass(frozen=True, slots=True)
class Wait:
    """A call that waits for word from outside, in this run or in an inner one."""

    ref: CallRef
    state: str
    """A waiting state of `call.yaml`, other than `held`."""
    wire: WireCall
    terms: CallSpec
    error: str | None
    tries: int
    broken_rules: list[BrokenRule] = field(default_factory=list)
    deadline: float | None = None
    needs: list[str] = field(default_factory=list)
    quote: str | None = None
    decisions: list[CallDecision] = field(default_factory=list)

    def is_overdue(self, now: float) -> bool:
        return self.state != "unknown" and now >= (self.deadline or math.inf)

    @property
    def deciding_roles(self) -> list[str]:
        """The roles that can decide now. Nobody is asked to approve before the user's yes."""
        return [USER] if self.state == "awaiting_confirmation" else self.needs


@dataclass(frozen=True, slots=True)
class CallEvent(Triggering):
    call_id: str


@dataclass(frozen=True, slots=True, kw_only=True)
class _Report(CallEvent):
    """What comes back from a call, with or without a result."""

    usage: Usage | None = None
    """All that an inner run has used so far."""
    evidence: list[Evidence] = field(default_factory=list)
    """Format 2 copied an inner run's receipts here."""
    usage_by_model: dict[str, Usage] = field(default_factory=dict)
    verdicts: list[HookVerdict] = field(default_factory=list)
    exception: BaseException | None = field(default=None, compare=False, repr=False)
    decider: Decider | None = None
    notices: list[str] = field(default_factory=list)
    """What an inner run's task files have to tell the user."""


@dataclass(frozen=True, slots=True)
class WithResult(_Report):
    result: JSON = None
    media: list[Media] = field(default_factory=list)
    note: str | None = None
    """What the model is told in place of the result."""


@dataclass(frozen=True, slots=True)
class WithoutResult(_Report):
    message: str | None = None
    """Why there is none, in words that are safe to show to the model."""


@dataclass(frozen=True, slots=True)
class Finding(CallEvent):
    """What a reconciler or a person found, other than that the call had its effect."""

    is_still_running: bool = False
    """Whether the tool's thread was still at work when the reconciler looked."""
    exception: BaseException | None = field(default=None, compare=False, repr=False)
    decider: Decider | None = None


@tagged("returned")
class Returned(WithResult):
    """The tool returned."""


@tagged("declined")
class Declined(WithoutResult):
    """The tool said that this try had no effect."""


@tagged("errored")
class Errored(WithoutResult):
    """The tool reported an error, possibly after some effect."""


@tagged("interrupted")
class Interrupted(WithoutResult):
    """The tool raised, timed out or was stopped."""

    is_still_running: bool = False


@tagged("withheld")
class Withheld(CallEvent):
    """A stop came while the start was being recorded, so the tool was not called."""


@tagged("owner_lost", trigger="recover")
class OwnerLost(WithoutResult):
    """The run has a new owner, who found the call under way."""

    message: str | None = "The run was interrupted before a result was recorded."


@tagged("thread_ended", trigger="recover")
class ThreadEnded(CallEvent):
    """A new owner found that the thread which outlasted the call is gone."""


@tagged("approved", trigger="approve")
class Approved(CallEvent):
    """A person allowed the call."""

    decider: Decider | None = None


@tagged("quoted")
class Quoted(CallEvent):
    """The tool's `confirm` function has said what the call would do."""

    text: str


@tagged("confirmation_asked")
class ConfirmationAsked(Record):
    """The user is to be asked about a call, in these words."""

    call_id: str
    quote: str


@tagged("confirmed", trigger="confirm")
class Confirmed(CallEvent):
    """The user has said yes to the call's quote."""

    decider: Decider | None = None


@tagged("edited", trigger="edit")
class Edited(CallEvent):
    """A person allowed the call with other arguments."""

    arguments: Object
    terms: CallSpec | None = None
    """Filled in by the run whose call it is."""
    decider: Decider | None = None


@tagged("screened", trigger="passed")
class Screened(CallEvent):
    """The hooks let the call go ahead."""

    verdicts: list[HookVerdict]
    terms: CallSpec | None = None
    """Set if they have changed its arguments."""
    is_early: bool = False
    """Whether they were asked ahead of the call's turn, for a question, and so are asked again."""


@tagged("call_blocked", trigger="blocked")
class CallBlocked(WithoutResult):
    """A hook stopped the call."""


@tagged("deferred")
class WasDeferred(CallEvent):
    """The tool said that its result will come from outside."""

    deadline: float | None = None


@tagged("delivered")
class Delivered(WithResult):
    """The result came from outside."""


@tagged("failed_outside")
class FailedOutside(WithoutResult):
    """Word came from outside that the call had no effect."""


@tagged("expired")
class Expired(WithoutResult):
    """The deadline for a result from outside, or for an approval, has passed."""

    message: str | None = "Its result did not arrive in time."


@tagged("denied", trigger="deny")
class Denied(WithoutResult):
    """A person said no."""


@tagged("superseded", trigger="supersede")
class Superseded(WithoutResult):
    """The conversation went on while the call waited for someone to agree."""

    message: str | None = "They went on without it."


@tagged("found_applied", trigger="applied")
class FoundApplied(WithResult):
    """A reconciler or a person found that the call had its effect."""


@tagged("found_not_applied", trigger="not_applied")
class FoundNotApplied(Finding):
    """A reconciler or a person found that the call had no effect."""


@tagged("found_nothing", trigger="cannot_tell")
class FoundNothing(Finding):
    """The reconciler could not tell."""


@tagged("key_claimed", trigger="claimed")
class KeyClaimed(CallEvent):
    """The call that it waited for, which had the same business key, has ended."""


@tagged("key_taken", trigger="taken")
class KeyTaken(CallEvent):
    """Another call has used the business key, and this is its receipt."""

    receipt: Receipt


@tagged("key_in_doubt", trigger="in_doubt")
class KeyInDoubt(CallEvent):
    """Another call has the business key, or may have, and there is no receipt to give."""

    message: str | None = None
    doubt: str | None = None
    """The id of that call, if a person can settle it."""


@tagged("inner_waits", trigger="held")
class InnerWaits(WithoutResult):
    """The agent behind the call waits for word from outside."""

    waits: list[Wait] = field(default_factory=list)


def says_still_running(event: CallEvent) -> bool:
    """Whether the event reports that the tool's thread is still at work."""
    return isinstance(event, Interrupted | Finding) and event.is_still_running


Delivery = Delivered | FailedOutside
WithDecider = WithResult | WithoutResult | Finding | Approved | Confirmed | Edited
Verdict = Approved | Edited | Denied | FoundApplied | FoundNotApplied | Delivery


@dataclass(frozen=True, slots=True)
class Decision:
    """A word from outside about a call that waits."""

    ref: CallRef
    verdict: Annotated[Verdict, pydantic.PlainValidator(from_data)]

    @property
    def answers(self) -> tuple[str, ...]:
        """The states in which a call waits for it."""
        if isinstance(self.verdict, Approved | Edited | Denied):
            return AWAITING_A_PERSON
        return ("awaiting_result",) if isinstance(self.verdict, Delivery) else ("unknown",)

    @property
    def by(self) -> str | None:
        return self.verdict.decider.by if self.verdict.decider else None

    @property
    def role(self) -> str | None:
        return self.verdict.decider.role if self.verdict.decider else None


@tagged("forwarded", trigger="forward")
class Forwarded(CallEvent):
    """The inner run is resumed, with these decisions."""

    decisions: list[Decision] = field(default_factory=list)
