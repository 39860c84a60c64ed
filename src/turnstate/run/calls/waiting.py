"""Find the call that each word from outside is meant for: this run's own, or an inner run's."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from turnstate.errors import UsageError
from turnstate.journal import call_events as c
from turnstate.run.call import Call
from turnstate.run.state import Run

_VERBS = {
    c.Approved: "approved",
    c.Edited: "edited",
    c.Denied: "denied",
    c.Delivered: "given a result",
    c.FailedOutside: "given an error",
    c.FoundApplied: "settled",
    c.FoundNotApplied: "settled",
}


def events_for(run: Run, decisions: Sequence[c.Decision]) -> dict[str, c.CallEvent]:
    """By call id, what the decisions that are new mean for this run's calls.

    Repeating a decision is harmless. One that contradicts an earlier one, or fits no call, raises.
    """
    new = [decision for decision in decisions if _is_new(run, decision)]
    events: dict[str, c.CallEvent] = {
        x.ref.path[0]: _as_recorded(run.calls[x.ref.path[0]], x.verdict)
        for x in new
        if not x.ref.is_inner
    }
    for call in (call for call in run.unended.values() if call.state == "held"):
        inner = [replace(x, ref=x.ref.inner()) for x in new if x.ref.path[0] == call.id]
        # An inner run with an unknown effect is resumed even without news, for its reconciler.
        if inner or all(wait.state == "unknown" for wait in call.waits):
            events[call.id] = c.Forwarded(call.id, inner)
    return events


def still_fitting(run: Run, decisions: Sequence[c.Decision]) -> list[c.Decision]:
    """Those that are new to the run, and that it could take."""
    fitting = []
    for decision in decisions:
        with suppress(UsageError):
            if _is_new(run, decision):
                fitting.append(decision)
    return fitting


def expiries(run: Run, now: float) -> dict[str, c.CallEvent]:
    """By call id, what it means that a deadline for a result has passed."""
    return {
        call.id: c.Forwarded(call.id) if call.state == "held" else c.Expired(call.id)
        for call in run.unended.values()
        if any(wait.is_overdue(now) for wait in call.waits)
    }


def _as_recorded(call: Call, verdict: c.Verdict) -> c.Verdict:
    """Return a plain approval for an edit that changes nothing, and any other verdict as it is."""
    if not isinstance(verdict, c.Edited):
        return verdict
    # As text, since Python takes 1 and True for equal.
    before, after = (
        json.dumps(call.terms.defaults | arguments, sort_keys=True)
        for arguments in (call.wire.arguments, verdict.arguments)
    )
    return c.Approved(call.id) if before == after else verdict


def _gist(verdict: c.Verdict) -> object:
    return type(verdict), isinstance(verdict, c.Edited) and verdict.arguments


def has_taken(run: Run, decision: c.Decision) -> bool:
    if (call := run.calls.get(decision.ref.path[0])) is None:
        return False
    if decision.ref.is_inner:
        same = decision.ref.inner(), _gist(decision.verdict)
        return any((x.ref, _gist(x.verdict)) == same for x in call.forwarded)
    if isinstance(decision.verdict, c.FoundApplied | c.Delivered):
        return call.state == "succeeded"
    if isinstance(decision.verdict, c.FoundNotApplied) and call.state == "failed":
        return True  # The tool has said the same, perhaps after the person was asked.
    if isinstance(decision.verdict, c.FoundNotApplied) and decision.ref == call.ref:
        return call.took("not_applied") and not call.may_have_written
    if isinstance(decision.verdict, c.Edited) and decision.verdict.arguments in call.edits:
        return True
    verdict = _as_recorded(call, decision.verdict)
    if isinstance(verdict, c.Edited):
        return False
    return call.took(verdict.trigger) or (isinstance(verdict, c.Denied) and call.state == "denied")


def _is_new(run: Run, decision: c.Decision) -> bool:
    ref, verb = decision.ref, _VERBS[type(decision.verdict)]
    if ref.is_inner:
        if has_taken(run, decision):
            return False
        if any((wait.ref, wait.state) == (ref, decision.answers) for wait in run.waits):
            return True
        # The outer run knows only of the calls that hold the inner one up.
        outer = run.calls.get(ref.path[0])
        if isinstance(decision.verdict, c.Delivery) and outer and outer.state == "held":
            return True
        raise UsageError(f"Call {ref} is not waiting to be {verb}.")
    if (call := run.calls.get(ref.path[0])) is None:
        raise UsageError(
            f"Run {run.id!r} has no call {str(ref)!r}. See Outcome.waiting. To settle a doubt, "
            "use the agent that has it, with its task files."
        )
    # After a crash, a call is in doubt although the journal still has it as started.
    is_open = {
        "unknown": call.may_have_written,
        "awaiting_result": call.may_take_result,
        "awaiting_approval": call.state == "awaiting_approval",
    }[decision.answers]
    # "It did not happen" speaks of one try, and an approval of one question. Sent twice, neither
    # may vouch for the next.
    is_for_one_round = isinstance(decision.verdict, c.FoundNotApplied | c.Approved | c.Edited)
    if is_open and not (is_for_one_round and ref != call.ref):
        return True
    if has_taken(run, decision):
        return False
    late = " Its deadline had passed." * call.took("expired")
    raise UsageError(f"Call {ref} ({call.name}) cannot be {verb}: its state is {call.state}.{late}")
