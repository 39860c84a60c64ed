"""One tool call, as the journal knows it."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import dropwhile

from turnstate.journal import call_events as c
from turnstate.journal import records as r
from turnstate.journal.call_refs import CallRef, short_id
from turnstate.journal.receipts import Effect, Receipt
from turnstate.journal.rulings import BrokenRule
from turnstate.journal.verdicts import HookVerdict
from turnstate.protocols.media import Media
from turnstate.protocols.reply import Usage, WireCall, function_call
from turnstate.protocols.values import JSON, Object, copied

STARTED = ("running", "backing_off", "reconciling")
IN_FLIGHT = (*STARTED, "claiming", "screening")
RAN_ON_SERVER = "The server ran it, and no result was read."


@dataclass(slots=True)
class Call:
    """One tool call and what became of it. `id` is turnstate's own; providers reuse theirs."""

    id: str
    name: str
    arguments: JSON
    effect: Effect | None
    """As the tool declares it. None if the agent has no tool of that name."""
    state: str = "requested"
    """A state of `call.yaml`, such as `succeeded`, `denied` or `unknown`."""
    result: JSON = None
    error: str | None = None
    """Why there is no result, in words that are safe to show to the model."""
    exception: BaseException | None = field(default=None, repr=False, compare=False)
    """What the tool raised. It is there only in the process that ran the tool."""
    tries: int = 0
    """How often the tool was started."""
    broken_rules: list[BrokenRule] = field(default_factory=list)
    """Why the task files forbade it or wanted it approved, when they were last asked."""
    passed_rules: list[str] = field(default_factory=list, repr=False)
    """The names of the rules that held then."""
    verdicts: list[HookVerdict] = field(default_factory=list, repr=False)
    """What the hooks said of the call and of its result."""
    deadline: float | None = field(default=None, repr=False)
    """For a result from outside, as a Unix time."""
    changed_by: tuple[str, ...] = field(default=(), repr=False)
    """`person` or `hook`, for each that has changed the arguments that the model wrote."""
    first_signature: str | None = field(default=None, repr=False)
    is_screened: bool = field(default=False, repr=False)
    is_approved: bool = field(default=False, repr=False)
    """Each holds only for the arguments that the call has now."""
    edits: list[Object] = field(default_factory=list, repr=False)
    usage_by_model: dict[str, Usage] = field(default_factory=dict, repr=False)
    rival: str | None = field(default=None, repr=False)
    """The id of the call in doubt that may have its business key."""
    approved_rules: set[tuple[str, str | None]] = field(default_factory=set, repr=False)
    """By file and name, the broken rules that a person has seen and allowed."""
    path: list[r.Transition] = field(default_factory=list, repr=False)
    idempotency_key: str = field(default="", repr=False)
    wire: WireCall = field(repr=False, kw_only=True)
    terms: c.Terms = field(repr=False, kw_only=True)
    recorded_result: JSON = field(default=None, repr=False)
    """The journal's own, from which the history is made. Users may change what they are handed."""
    note_for_model: str | None = field(default=None, repr=False)
    """What the model is told in place of the result."""
    repeats: Receipt | None = field(default=None, repr=False)
    """The earlier call with the same business key, which this one stood down for."""
    media: list[Media] = field(default_factory=list, repr=False)
    usage: Usage | None = field(default=None, repr=False)
    """What the agent behind an `as_tool` call has used."""
    inner_waits: list[c.Wait] | None = field(default=None, repr=False)
    """What its inner run waited for when it last did. None if it never has."""
    forwarded: list[c.Decision] = field(default_factory=list, repr=False)
    is_still_running: bool = field(default=False, repr=False)
    is_due: bool = field(default=False, repr=False)
    """False for an early read until its turn is kept."""

    @property
    def provider_id(self) -> str:
        """The id that the provider gave the call."""
        return self.wire.id

    @property
    def undone(self) -> list[str]:
        """The encodings that were undone to read it, such as a number that came as text."""
        return list(self.wire.undone)

    @property
    def receipt(self) -> Receipt | None:
        """None unless the call succeeded, or an earlier one with its business key did."""
        if self.state != "succeeded" or self.effect is None:
            return self.repeats and self.repeats.copy()
        arguments, result = copied(self.wire.arguments), copied(self.recorded_result)
        return Receipt(self.id, self.name, arguments, result, self.effect, self.terms.key)

    @property
    def values(self) -> Object:
        """The arguments as the tool is given them."""
        return dict(self.terms.defaults | self.wire.arguments | (self.terms.validated or {}))

    @property
    def has_ended(self) -> bool:
        return bool(self.path) and self.path[-1].kind == "final"

    @property
    def ref(self) -> CallRef:
        # Once a person may have seen it in doubt, a reconciler's finding begins a new round too.
        since_doubt = dropwhile(lambda step: step.source != "unknown", self.path)
        retried = sum((x.trigger, x.dest) == ("not_applied", "queued") for x in since_doubt)
        asked = sum(step.dest == "awaiting_approval" for step in self.path)
        return CallRef((self.id,), retried + max(asked, 1))

    @property
    def may_have_written(self) -> bool:
        """It was started, and nothing is known of its effect yet."""
        return self.effect != "read" and self.state in (*STARTED, "unknown")

    @property
    def may_take_result(self) -> bool:
        """A result from outside can be quicker than the tool that waits for it."""
        return self.state in (*STARTED, "unknown", "awaiting_result") and not self.terms.delegates

    @property
    def inner_run_id(self) -> str:
        """For a call to another agent, the id of that agent's run."""
        return f"inner-{self.idempotency_key}"

    @property
    def signature(self) -> str:
        return json.dumps([self.name, self.wire.arguments | self.terms.defaults], sort_keys=True)

    @property
    def waits(self) -> list[c.Wait]:
        """What it waits for from outside: a word on itself, or on calls of its inner run."""
        if self.state == "held":
            return [replace(wait, ref=wait.ref.inside(self.id)) for wait in self.inner_waits or ()]
        if not self.path or self.path[-1].kind != "waiting":
            return []
        return [
            c.Wait(
                self.ref,
                self.state,
                self.wire,
                self.terms,
                self.error,
                self.tries,
                self.broken_rules,
                self.deadline,
            )
        ]

    def took(self, trigger: str) -> bool:
        return any(step.trigger == trigger for step in self.path)

    def note(self, event: c.CallEvent) -> None:
        """Take in what an event says. Which state follows is for the machine to decide."""
        match event:
            case c.WithResult():
                self.recorded_result, self.result = event.result, copied(event.result)
                self.media, self.note_for_model = event.media, event.note
                self.error = event.note if event.result is None else None
            case c.WithoutResult():
                self.error = event.message
            case c.KeyTaken():
                self.repeats = event.receipt
            case c.KeyInDoubt():
                self.error, self.rival = event.message, event.doubt
            case c.Forwarded():
                self.forwarded += event.decisions
            case c.WasDeferred():
                self.deadline, self.error = event.deadline, None
            case c.Edited(terms=c.Terms() as terms):
                self._change(terms, "person")
                self.is_screened = False
                self.edits.append(event.arguments)
            case c.Screened():
                self.verdicts, self.is_screened = self.verdicts + event.verdicts, True
                if event.terms:
                    self._change(event.terms, "hook")
                    self.is_approved = False
        if isinstance(event, c.InnerWaits):
            self.inner_waits = event.waits
        if isinstance(event, c.WithResult | c.WithoutResult):
            self.exception, self.usage = (
                event.exception or self.exception,
                event.usage or self.usage,
            )
            self.usage_by_model = event.usage_by_model or self.usage_by_model
            self.verdicts = self.verdicts + event.verdicts
        elif isinstance(event, c.Finding):
            self.exception = self.exception or event.exception
        self.is_still_running = c.says_still_running(event)

    def _change(self, terms: c.Terms, by: str) -> None:
        assert terms.read_as
        self.first_signature = self.first_signature or self.signature
        self.changed_by = (*(other for other in self.changed_by if other != by), by)
        self.terms, self.wire = terms, terms.read_as
        self.arguments = copied(self.wire.arguments)

    def move(self, step: r.Transition) -> None:
        self.path.append(step)
        self.state = step.dest
        self.tries += step.dest == "running"
        if step.trigger in ("approve", "edit"):
            self.is_approved = True
            self.approved_rules |= {(broken.task, broken.rule) for broken in self.broken_rules}
        self.tries -= (step.source, step.trigger) == ("running", "withheld")
        if step.trigger == "not_applied" and step.dest != "unknown":
            self.error = "The call was interrupted and had no effect."


def wait_for_server(entry_id: str, name: str, arguments: JSON) -> c.Wait:
    """Describe a write by one of the server's own tools as a call that waits to be settled."""
    ref = CallRef((short_id(entry_id),))
    wire = function_call(str(ref), name, arguments if isinstance(arguments, dict) else {})
    return c.Wait(ref, "unknown", wire, c.Terms("write"), RAN_ON_SERVER, tries=1)


def as_call(wait: c.Wait) -> Call:
    """Return a call of an inner run or of the server, as far as this run knows it."""
    wire, terms = wait.wire, wait.terms
    return Call(
        *(str(wait.ref), wire.name, copied(wire.arguments), terms.effect, wait.state),
        error=wait.error,
        tries=wait.tries,
        broken_rules=wait.broken_rules,
        deadline=wait.deadline,
        wire=wire,
        terms=terms,
    )


def fingerprint(calls: Sequence[Call]) -> str:
    """The same for two rounds with the same calls and results, whatever their ids or order.

    It is empty for a round of nothing but polls.
    """
    if not (calls := [x for x in calls if not (x.terms.polls and x.state == "succeeded")]):
        return ""
    rows = [
        json.dumps([call.name, call.arguments, call.state, call.result, call.error], sort_keys=True)
        for call in calls
    ]
    return hashlib.sha256("".join(sorted(rows)).encode()).hexdigest()[:16]
