"""One tool call, as the journal knows it."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import dropwhile
from typing import NamedTuple

from turnstate.journal import call_events as c
from turnstate.journal import records as r
from turnstate.journal.ledger import Effect, Receipt, short_id
from turnstate.journal.task_records import BrokenRule
from turnstate.protocols.media import Media
from turnstate.protocols.reply import Usage, WireCall, function_call
from turnstate.protocols.values import JSON, Object, copied

STARTED = ("running", "backing_off", "reconciling")
IN_FLIGHT = (*STARTED, "claiming", "screening")
RAN_ON_SERVER = "The server ran it, and no result was read."


class CallInternals(NamedTuple):
    """The loop's bookkeeping for a call. It never changes, so a copy of a call stays as it was."""

    is_due: bool = False
    """False for an early read until its turn is kept."""
    is_screened: bool = False
    """Whether the hooks have passed the arguments that the call has now."""
    first_signature: str | None = None
    """The signature that the call had before its arguments were changed."""
    edits: tuple[Object, ...] = ()
    approved_rules: frozenset[tuple[str, str | None]] = frozenset()
    """By file and name, the broken rules that a person has seen and allowed."""
    rival: str | None = None
    """The id of the call in doubt that may have its business key."""
    repeats: Receipt | None = None
    """The receipt of the earlier call with the same business key, which it stood down for."""
    recorded_result: JSON = None
    """The journal's own, from which the history is made. Users may change `Call.result`."""
    note_for_model: str | None = None
    """What the model is told in place of the result."""
    inner_waits: list[c.Wait] | None = None
    """What its inner run waited for when it last did. None if it never has."""
    forwarded: Sequence[c.Decision] = ()
    is_still_running: bool = False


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
    verdicts: list[c.HookVerdict] = field(default_factory=list, repr=False)
    """What the hooks said of the call and of its result."""
    deadline: float | None = field(default=None, repr=False)
    """For a result from outside, as a Unix time."""
    changed_by: tuple[str, ...] = field(default=(), repr=False)
    """`person` or `hook`, for each that has changed the arguments that the model wrote."""
    is_approved: bool = field(default=False, repr=False)
    """Whether a person has allowed it, with the arguments that it has now."""
    idempotency_key: str = field(default="", repr=False)
    """The same for each try of the call, and unique in any store."""
    usage: Usage | None = field(default=None, repr=False)
    """What the agent behind an `as_tool` call has used."""
    usage_by_model: dict[str, Usage] = field(default_factory=dict, repr=False)
    """`usage`, by each model's `PROTOCOL:NAME`."""

    # The remaining fields are not public.
    wire: WireCall = field(repr=False, kw_only=True)
    spec: c.CallSpec = field(repr=False, kw_only=True)
    path: list[r.Transition] = field(default_factory=list, repr=False)
    media: list[Media] = field(default_factory=list, repr=False)
    internal: CallInternals = field(default=CallInternals(), repr=False)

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
        """Its receipt.

        None unless the call succeeded, or an earlier one with its business key did.
        """
        if self.state != "succeeded" or self.effect is None:
            return self.internal.repeats and self.internal.repeats.copy()
        arguments, result = copied(self.wire.arguments), copied(self.internal.recorded_result)
        return Receipt(self.id, self.name, arguments, result, self.effect, self.spec.key)

    @property
    def values(self) -> Object:
        """The arguments as the tool is given them."""
        return dict(self.spec.defaults | self.wire.arguments | (self.spec.validated or {}))

    @property
    def has_ended(self) -> bool:
        return bool(self.path) and self.path[-1].kind == "final"

    @property
    def ref(self) -> c.CallRef:
        # Once a person may have seen it in doubt, a reconciler's finding begins a new round too.
        since_doubt = dropwhile(lambda step: step.source != "unknown", self.path)
        retried = sum((x.trigger, x.dest) == ("not_applied", "queued") for x in since_doubt)
        asked = sum(step.dest == "awaiting_approval" for step in self.path)
        return c.CallRef((self.id,), retried + max(asked, 1))

    @property
    def may_have_written(self) -> bool:
        """Whether it was started, and nothing is known of its effect yet."""
        return self.effect != "read" and self.state in (*STARTED, "unknown")

    @property
    def may_take_result(self) -> bool:
        """Whether a result from outside fits, which can come before the tool has returned."""
        return self.state in (*STARTED, "unknown", "awaiting_result") and not self.spec.delegates

    @property
    def inner_run_id(self) -> str:
        """For a call to another agent, the id of that agent's run."""
        return f"inner-{self.idempotency_key}"

    @property
    def signature(self) -> str:
        return json.dumps([self.name, self.wire.arguments | self.spec.defaults], sort_keys=True)

    @property
    def waits(self) -> list[c.Wait]:
        """What it waits for from outside: a word on itself, or on calls of its inner run."""
        if self.state == "held":
            return [
                replace(wait, ref=wait.ref.inside(self.id))
                for wait in self.internal.inner_waits or ()
            ]
        if not self.path or self.path[-1].kind != "waiting":
            return []
        return [
            c.Wait(
                self.ref,
                self.state,
                self.wire,
                self.spec,
                self.error,
                self.tries,
                self.broken_rules,
                self.deadline,
            )
        ]

    def took(self, trigger: str) -> bool:
        return any(step.trigger == trigger for step in self.path)


def apply_event(call: Call, event: c.CallEvent) -> None:
    """Take in what an event says. Which state follows is for the machine to decide."""
    internal = call.internal
    match event:
        case c.WithResult():
            internal = internal._replace(recorded_result=event.result, note_for_model=event.note)
            call.result, call.media = copied(event.result), event.media
            call.error = event.note if event.result is None else None
        case c.InnerWaits():
            internal = internal._replace(inner_waits=event.waits)
            call.error = event.message
        case c.WithoutResult():
            call.error = event.message
        case c.KeyTaken():
            internal = internal._replace(repeats=event.receipt)
        case c.KeyInDoubt():
            internal = internal._replace(rival=event.doubt)
            call.error = event.message
        case c.Forwarded():
            internal = internal._replace(forwarded=(*internal.forwarded, *event.decisions))
        case c.WasDeferred():
            call.deadline, call.error = event.deadline, None
        case c.Edited(terms=c.CallSpec() as spec):
            _change_arguments(call, spec, "person")
            edits = (*internal.edits, event.arguments)
            internal = call.internal._replace(is_screened=False, edits=edits)
        case c.Screened():
            if event.terms:
                _change_arguments(call, event.terms, "hook")
                call.is_approved = False
            internal = call.internal._replace(is_screened=True)
            call.verdicts = call.verdicts + event.verdicts
    if isinstance(event, c.WithResult | c.WithoutResult):
        call.exception = event.exception or call.exception
        call.usage = event.usage or call.usage
        call.usage_by_model = event.usage_by_model or call.usage_by_model
        call.verdicts = call.verdicts + event.verdicts
    elif isinstance(event, c.Finding):
        call.exception = call.exception or event.exception
    if (is_still_running := c.says_still_running(event)) != internal.is_still_running:
        internal = internal._replace(is_still_running=is_still_running)
    call.internal = internal


def _change_arguments(call: Call, spec: c.CallSpec, by: str) -> None:
    assert spec.read_as
    if call.internal.first_signature is None:
        call.internal = call.internal._replace(first_signature=call.signature)
    call.changed_by = (*(other for other in call.changed_by if other != by), by)
    call.spec, call.wire = spec, spec.read_as
    call.arguments = copied(call.wire.arguments)


def apply_transition(call: Call, step: r.Transition) -> None:
    call.path.append(step)
    call.state = step.dest
    if step.dest == "running":
        call.tries += 1
    if (step.source, step.trigger) == ("running", "withheld"):
        call.tries -= 1
    if step.trigger in ("approve", "edit"):
        call.is_approved = True
        seen = call.internal.approved_rules | {(x.task, x.rule) for x in call.broken_rules}
        call.internal = call.internal._replace(approved_rules=seen)
    if step.trigger == "not_applied" and step.dest != "unknown":
        call.error = "The call was interrupted and had no effect."


def wait_for_server(entry_id: str, name: str, arguments: JSON) -> c.Wait:
    """Describe a write by one of the server's own tools as a call that waits to be settled."""
    ref = c.CallRef((short_id(entry_id),))
    wire = function_call(str(ref), name, arguments if isinstance(arguments, dict) else {})
    return c.Wait(ref, "unknown", wire, c.CallSpec("write"), RAN_ON_SERVER, tries=1)


def as_call(wait: c.Wait) -> Call:
    """Return a call of an inner run or of the server, as far as this run knows it."""
    wire, spec = wait.wire, wait.terms
    return Call(
        str(wait.ref),
        wire.name,
        copied(wire.arguments),
        spec.effect,
        wait.state,
        error=wait.error,
        tries=wait.tries,
        broken_rules=wait.broken_rules,
        deadline=wait.deadline,
        wire=wire,
        spec=spec,
    )


def fingerprint(calls: Sequence[Call]) -> str:
    """Digest a round's calls and results, whatever their ids or order.

    The digest is empty for a round of nothing but polls.
    """
    if not (calls := [x for x in calls if not (x.spec.polls and x.state == "succeeded")]):
        return ""
    rows = [
        json.dumps([call.name, call.arguments, call.state, call.result, call.error], sort_keys=True)
        for call in calls
    ]
    return hashlib.sha256("".join(sorted(rows)).encode()).hexdigest()[:16]
