"""The records of what happens to a tool call. Each is a trigger of `call.yaml`."""

import math
from dataclasses import dataclass, field
from typing import Annotated, ClassVar

import pydantic

from turnstate.journal.call_refs import CallRef
from turnstate.journal.receipts import Effect, Evidence, ExactNumber, Receipt
from turnstate.journal.rulings import BrokenRule
from turnstate.journal.tags import from_data, tagged
from turnstate.journal.verdicts import HookVerdict
from turnstate.protocols.media import Media
from turnstate.protocols.reply import Usage, WireCall
from turnstate.protocols.values import JSON, Object

CONFIRMED = "A person confirmed that this call succeeded."
"""What the model is told in place of a result that nobody has."""


@dataclass(frozen=True, slots=True)
class Terms:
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
class Wait:
    """A call that waits for word from outside, in this run or in an inner one."""

    ref: CallRef
    state: str
    """`awaiting_approval`, `awaiting_result` or `unknown`."""
    wire: WireCall
    terms: Terms
    error: str | None
    tries: int
    broken_rules: list[BrokenRule] = field(default_factory=list)
    deadline: float | None = None

    def is_overdue(self, now: float) -> bool:
        return self.state == "awaiting_result" and now >= (self.deadline or math.inf)


@dataclass(frozen=True, slots=True)
class CallEvent:
    trigger: ClassVar[str]
    call_id: str


@dataclass(frozen=True, slots=True)
class WithResult(CallEvent):
    result: JSON = None
    media: list[Media] = field(default_factory=list)
    note: str | None = None
    """What the model is told in place of the result."""
    usage: Usage | None = None
    """All that an inner run has used so far."""
    evidence: list[Evidence] = field(default_factory=list)
    """Format 2 copied an inner run's receipts here."""
    usage_by_model: dict[str, Usage] = field(default_factory=dict)
    verdicts: list[HookVerdict] = field(default_factory=list)
    exception: BaseException | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class WithoutResult(CallEvent):
    message: str | None = None
    """Why there is none, in words that are safe to show to the model."""
    usage: Usage | None = None
    evidence: list[Evidence] = field(default_factory=list)
    usage_by_model: dict[str, Usage] = field(default_factory=dict)
    verdicts: list[HookVerdict] = field(default_factory=list)
    exception: BaseException | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class Finding(CallEvent):
    """What a reconciler or a person found, other than that the call had its effect."""

    is_still_running: bool = False
    """Whether the tool's thread was still at work when the reconciler looked."""
    exception: BaseException | None = field(default=None, compare=False, repr=False)


@tagged("returned")
@dataclass(frozen=True, slots=True)
class Returned(WithResult):
    """The tool returned."""

    trigger = "returned"


@tagged("declined")
@dataclass(frozen=True, slots=True)
class Declined(WithoutResult):
    """The tool said that this try had no effect."""

    trigger = "declined"


@tagged("errored")
@dataclass(frozen=True, slots=True)
class Errored(WithoutResult):
    """The tool reported an error, possibly after some effect."""

    trigger = "errored"


@tagged("interrupted")
@dataclass(frozen=True, slots=True)
class Interrupted(WithoutResult):
    """The tool raised, timed out or was stopped."""

    trigger = "interrupted"
    is_still_running: bool = False


@tagged("withheld")
@dataclass(frozen=True, slots=True)
class Withheld(CallEvent):
    """A stop came while the start was being recorded, so the tool was not called."""

    trigger = "withheld"


@tagged("owner_lost")
@dataclass(frozen=True, slots=True)
class OwnerLost(WithoutResult):
    """The run has a new owner, who found the call under way."""

    trigger = "recover"
    message: str | None = "The run was interrupted before a result was recorded."


@tagged("thread_ended")
@dataclass(frozen=True, slots=True)
class ThreadEnded(CallEvent):
    """A new owner found that the thread which outlasted the call is gone."""

    trigger = "recover"


@tagged("approved")
@dataclass(frozen=True, slots=True)
class Approved(CallEvent):
    """A person allowed the call."""

    trigger = "approve"


@tagged("edited")
@dataclass(frozen=True, slots=True)
class Edited(CallEvent):
    """A person allowed the call with other arguments."""

    trigger = "edit"
    arguments: Object
    terms: Terms | None = None
    """Filled in by the run whose call it is."""


@tagged("screened")
@dataclass(frozen=True, slots=True)
class Screened(CallEvent):
    """The hooks let the call go ahead."""

    trigger = "passed"
    verdicts: list[HookVerdict]
    terms: Terms | None = None
    """Set if they have changed its arguments."""


@tagged("call_blocked")
@dataclass(frozen=True, slots=True)
class CallBlocked(WithoutResult):
    """A hook stopped the call."""

    trigger = "blocked"


@tagged("deferred")
@dataclass(frozen=True, slots=True)
class WasDeferred(CallEvent):
    """The tool said that its result will come from outside."""

    trigger = "deferred"
    deadline: float | None = None


@tagged("delivered")
@dataclass(frozen=True, slots=True)
class Delivered(WithResult):
    """The result came from outside."""

    trigger = "delivered"


@tagged("failed_outside")
@dataclass(frozen=True, slots=True)
class FailedOutside(WithoutResult):
    """Word came from outside that the call had no effect."""

    trigger = "failed_outside"


@tagged("expired")
@dataclass(frozen=True, slots=True)
class Expired(WithoutResult):
    """The deadline for a result from outside has passed."""

    trigger = "expired"
    message: str | None = "Its result did not arrive in time."


@tagged("denied")
@dataclass(frozen=True, slots=True)
class Denied(WithoutResult):
    """A person said no."""

    trigger = "deny"


@tagged("superseded")
@dataclass(frozen=True, slots=True)
class Superseded(WithoutResult):
    """The conversation went on while the call waited for approval."""

    trigger = "supersede"
    message: str | None = "They went on without it."


@tagged("found_applied")
@dataclass(frozen=True, slots=True)
class FoundApplied(WithResult):
    """A reconciler or a person found that the call had its effect."""

    trigger = "applied"


@tagged("found_not_applied")
@dataclass(frozen=True, slots=True)
class FoundNotApplied(Finding):
    """A reconciler or a person found that the call had no effect."""

    trigger = "not_applied"


@tagged("found_nothing")
@dataclass(frozen=True, slots=True)
class FoundNothing(Finding):
    """The reconciler could not tell."""

    trigger = "cannot_tell"


@tagged("key_claimed")
@dataclass(frozen=True, slots=True)
class KeyClaimed(CallEvent):
    """The call that it waited for, which had the same business key, has ended."""

    trigger = "claimed"


@tagged("key_taken")
@dataclass(frozen=True, slots=True)
class KeyTaken(CallEvent):
    """Another call has used the business key, and this is its receipt."""

    trigger = "taken"
    receipt: Receipt


@tagged("key_in_doubt")
@dataclass(frozen=True, slots=True)
class KeyInDoubt(CallEvent):
    """Another call has the business key, or may have, and there is no receipt to give."""

    trigger = "in_doubt"
    message: str | None = None
    doubt: str | None = None
    """The id of that call, if a person can settle it."""


@tagged("inner_waits")
@dataclass(frozen=True, slots=True)
class InnerWaits(WithoutResult):
    """The agent behind the call waits for word from outside."""

    trigger = "held"
    waits: list[Wait] = field(default_factory=list)


def says_still_running(event: CallEvent) -> bool:
    """Whether the event reports that the tool's thread is still at work."""
    return isinstance(event, Interrupted | Finding) and event.is_still_running


Delivery = Delivered | FailedOutside
Verdict = Approved | Edited | Denied | FoundApplied | FoundNotApplied | Delivery


@dataclass(frozen=True, slots=True)
class Decision:
    """A word from outside about a call that waits."""

    ref: CallRef
    verdict: Annotated[Verdict, pydantic.PlainValidator(from_data)]

    @property
    def answers(self) -> str:
        """The state in which a call waits for it."""
        if isinstance(self.verdict, Approved | Edited | Denied):
            return "awaiting_approval"
        return "awaiting_result" if isinstance(self.verdict, Delivery) else "unknown"


@tagged("forwarded")
@dataclass(frozen=True, slots=True)
class Forwarded(CallEvent):
    """The inner run is resumed, with these decisions."""

    trigger = "forward"
    decisions: list[Decision] = field(default_factory=list)
