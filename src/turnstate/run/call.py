"""One tool call, as the journal knows it."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import dropwhile
from typing import Any, NamedTuple

from turnstate.journal import call_events as c
from turnstate.journal import records as r
from turnstate.journal.ledger import Effect, Receipt, short_id
from turnstate.journal.task_records import BrokenRule
from turnstate.machine.spec import USER
from turnstate.protocols.media import Media
from turnstate.protocols.reply import Usage, WireCall, function_call
from turnstate.protocols.values import JSON, Object, copied

STARTED = ("running", "backing_off", "reconciling")
IN_FLIGHT = (*STARTED, "claiming", "screening", "quoting")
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
    unscreened: Object | None = None
    """The arguments that the hooks were given ahead of its turn. They are given them again."""
    approved_rules: frozenset[tuple[str, str | None, str | None]] = frozenset()
    """By file, name and role, the broken rules that a person has seen and allowed."""
    quoted: str = ""
    """What the tool's `confirm` function has last said."""
    confirmed: str | None = None
    """The quote to which the user has said yes."""
    guidance: tuple[str, ...] = ()
    """The `tells_model` of the states that its receipt has led to."""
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
    released_tries: int = 0
    """How many of its tries were under way when an owner let the run go."""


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
    """For a result from outside or an approval, as a Unix time."""
    needs: list[str] = field(default_factory=list, repr=False)
    """While it waits, the roles that have still to agree, with `user` first."""
    quote: str | None = field(default=None, repr=False)
    """What the user was last asked to confirm."""
    decisions: list[c.CallDecision] = field(default_factory=list, repr=False)
    """What people have decided about it, in order."""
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
        asked = sum(step.dest in c.AWAITING_A_PERSON for step in self.path)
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
                self.needs,
                self.quote,
                self.decisions,
            )
        ]

    @property
    def declined(self) -> list[tuple[str, str | None]]:
        """The name and the quote of the call, or of its inner calls, if the user said no yes."""
        if self.state == "denied" and self.path[-1].source == "awaiting_confirmation":
            return [(self.name, self.quote)]
        was_stopped = any((x.source, x.trigger) == ("held", "stop") for x in self.path)
        asked = (self.internal.inner_waits or ()) if was_stopped else ()
        return [(x.wire.name, x.quote) for x in asked if x.state == "awaiting_confirmation"]

    def unapproved(self, broken_rules: Iterable[BrokenRule]) -> list[BrokenRule]:
        """Return the rules that want an approval which it lacks. The user's yes is none."""
        asking = (x for x in broken_rules if x.asks_approval and x.role != USER)
        return [x for x in asking if (x.task, x.rule, x.role) not in self.internal.approved_rules]

    def may_be_approved_as(self, role: str | None) -> bool:
        """Return whether an approval in that role would give something that it waits for."""
        if self.state == "awaiting_confirmation" or role == USER:
            return (self.state, role) == ("awaiting_confirmation", USER)
        is_open_to_anyone = (self.spec.needs_approval and not self.is_approved) or any(
            broken.role is None for broken in self.unapproved(self.broken_rules)
        )
        return role in self.needs or is_open_to_anyone or not self.needs

    def other_role_of(self, by: str | None, role: str | None) -> str | None:
        """Return a role in which that person has agreed already, and so cannot fill `role` too."""
        if by is None or role not in self.needs:
            return None
        agreed = (x for x in self.decisions if x.by == by and x.verdict in ("approved", "edited"))
        others = [x.role for x in agreed if x.role not in (None, role)]
        if role == USER:
            # Users may give an approval that names no role, and must then still be able to say yes.
            filled = {named for _, _, named in self.internal.approved_rules}
            others = [other for other in others if other in filled]
        return next(iter(others), None)

    def took(self, trigger: str) -> bool:
        return any(step.trigger == trigger for step in self.path)


def apply_event(call: Call, event: c.CallEvent) -> None:
    """Take in what an event says. Which state follows is for the machine to decide."""
    if decision := _decision_in(event, call):
        call.decisions = [*call.decisions, decision]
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
            internal = call.internal._replace(is_screened=False, unscreened=None, edits=edits)
        case c.Screened():
            unscreened = call.wire.arguments if event.is_early else None
            if event.terms:
                _change_arguments(call, event.terms, "hook")
            internal = call.internal._replace(is_screened=True, unscreened=unscreened)
            call.verdicts = call.verdicts + event.verdicts
        case c.Quoted():
            internal = internal._replace(quoted=event.text)
        case c.Confirmed():
            internal = internal._replace(confirmed=call.quote)
    if isinstance(event, c.WithResult | c.WithoutResult):
        call.exception = event.exception or call.exception
        call.usage = event.usage or call.usage
        call.usage_by_model = event.usage_by_model or call.usage_by_model
        call.verdicts = call.verdicts + event.verdicts
        if withholding := [broken for x in event.verdicts for broken in x.broken_rules]:
            call.broken_rules = call.broken_rules + withholding
    elif isinstance(event, c.Finding):
        call.exception = call.exception or event.exception
    if (is_still_running := c.says_still_running(event)) != internal.is_still_running:
        internal = internal._replace(is_still_running=is_still_running)
    call.internal = internal
    if isinstance(event, c.Approved | c.Edited):
        _approve(call, event.decider.role if event.decider else None)


_VERDICTS: dict[str, Any] = {
    "approve": "approved",
    "confirm": "approved",
    "edit": "edited",
    "deny": "denied",
    "supersede": "denied",
    "expired": "expired",
    "applied": "applied",
    "not_applied": "not_applied",
}


def _decision_in(event: c.CallEvent, call: Call) -> c.CallDecision | None:
    """Return the decision that an event holds. A reconciler's finding is none."""
    decider = event.decider if isinstance(event, c.WithDecider) else None
    if event.trigger not in _VERDICTS or not (decider or call.state in c.AWAITING_A_PERSON):
        return None
    decider = decider or c.Decider()
    said = (event.message or "") if isinstance(event, c.Denied) else ""
    is_edit = isinstance(event, c.Edited)
    return c.CallDecision(
        decider.by,
        decider.role,
        decider.at,
        _VERDICTS[event.trigger],
        said.removeprefix(c.BEFORE_REASON),
        call.quote if call.state == "awaiting_confirmation" else None,
        copied(call.wire.arguments) if is_edit else None,
        copied(event.arguments) if isinstance(event, c.Edited) else None,
    )


def _approve(call: Call, role: str | None) -> None:
    """Take an approval for the rules that name its role, and for all that names none."""
    if role != USER:
        covered = {(x.task, x.rule, x.role) for x in call.broken_rules if x.role in (None, role)}
        approved = call.internal.approved_rules | covered
        call.is_approved, call.internal = True, call.internal._replace(approved_rules=approved)
        note_needs(call)


def note_needs(call: Call) -> None:
    """Work out who has still to agree to a call that waits for that, and by when."""
    if call.state not in c.AWAITING_A_PERSON:
        return
    pending = call.unapproved(call.broken_rules)
    call.needs = list(dict.fromkeys(broken.role for broken in pending if broken.role))
    if call.state == "awaiting_confirmation":
        call.needs.insert(0, USER)
        pending = [broken for broken in call.broken_rules if broken.role == USER]
    call.deadline = min((call.path[-1].at + x.within for x in pending if x.within), default=None)


def _change_arguments(call: Call, spec: c.CallSpec, by: str) -> None:
    assert spec.read_as
    if call.internal.first_signature is None:
        call.internal = call.internal._replace(first_signature=call.signature)
    call.changed_by = (*(other for other in call.changed_by if other != by), by)
    call.spec, call.wire = spec, spec.read_as
    call.arguments = copied(call.wire.arguments)
    # Whoever has approved it so far has approved another call.
    call.is_approved, call.internal = False, call.internal._replace(approved_rules=frozenset())


def apply_transition(call: Call, step: r.Transition) -> None:
    call.path.append(step)
    call.state = step.dest
    if step.dest == "running":
        call.tries += 1
    if (step.source, step.trigger) == ("running", "withheld"):
        call.tries -= 1
    if step.source in c.AWAITING_A_PERSON:
        call.needs, call.deadline = [], None
        # Before format 3, a decision had no time of its own.
        call.decisions = [replace(x, at=x.at or step.at) for x in call.decisions]
    note_needs(call)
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
        needs=list(wait.needs),
        quote=wait.quote,
        decisions=list(wait.decisions),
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
