"""Resume a run that waits or has lost its owner, and match each decision to its call."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from turnstate.errors import UsageError
from turnstate.journal import call_events as c
from turnstate.journal import records as r
from turnstate.machine.spec import USER
from turnstate.run import events as e
from turnstate.run.call import Call, apply_event
from turnstate.run.call_guards import verdict_is_final
from turnstate.run.plan import Plan
from turnstate.run.requirements import require_compatible_tools
from turnstate.run.state import Run
from turnstate.run.update import CallFacts, RunUpdate, Takeover
from turnstate.run.vetting import spec_with

_VERBS = {
    c.Approved: "approved",
    c.Edited: "edited",
    c.Denied: "denied",
    c.Delivered: "given a result",
    c.FailedOutside: "given an error",
    c.FoundApplied: "settled",
    c.FoundNotApplied: "settled",
}


def checked_events(plan: Plan, run: Run, event: e.Resume) -> dict[str, c.CallEvent]:
    """Turn the decisions into events of the run's calls, or refuse the resume."""
    events = events_for(run, event.decisions)
    require_compatible_tools(plan, run, events)
    for edit in [x for x in events.values() if isinstance(x, c.Edited)]:
        events[edit.call_id] = _vetted(plan, run.calls[edit.call_id], edit)
    for call_id in (x.call_id for x in events.values() if isinstance(x, c.FoundNotApplied)):
        late = event.late_news.get(call_id)
        if c.says_still_running(late) if late else event.finds_tool_at_work:
            raise UsageError(
                f"Call {call_id} is still running in a thread, so it may yet be applied. "
                "Resume the run once it has finished."
            )
    return events


def _vetted(plan: Plan, call: Call, edit: c.Edited) -> c.Edited:
    spec = spec_with(plan, call.wire, edit.arguments)
    if problem := "It was started before." if call.tries else spec.problem:
        raise UsageError(
            f"Call {call.ref} ({call.name}) cannot be edited so, and still waits. {problem}"
        )
    return replace(edit, terms=spec)


def require_allowed_edit(plan: Plan, run: Run, call: Call, edit: c.Edited, at: float) -> None:
    """Refuse an edit that a rule forbids, unless an earlier call may yet change the verdict."""
    facts = CallFacts(plan, run, call, Takeover(), at, None, frozenset(), is_leaving=False)
    is_a_change = isinstance(_as_recorded(call, edit), c.Edited)
    if not (is_a_change and verdict_is_final(facts)) or call.id in expiries(run, at):
        return
    edited = replace(call)
    apply_event(edited, _vetted(plan, call, edit))
    if forbidding := replace(facts, call=edited).ruling.forbidding:
        reasons = " ".join(dict.fromkeys(broken.says for broken in forbidding))
        raise UsageError(
            f"Call {call.ref} ({call.name}) cannot be edited so, and still waits. {reasons}"
        )


def resume(update: RunUpdate, event: e.Resume) -> None:
    run = update.run
    expired = expiries(run, update.at)
    # A result that comes late is still true. An approval that comes late is none.
    too_late = {x: expired[x] for x in expired if run.calls[x].state in c.AWAITING_A_PERSON}
    events = expired | checked_events(update.plan, run, event) | too_late
    if event.requirements and event.requirements != run.requirements and run.kind != "final":
        update.record(r.RequirementsChanged(event.requirements))
    if run.kind != "final":
        update.restate_tasks(drops_files=event.drops_files)
    known, kind = len(run.journal), run.kind
    update.takeover = Takeover(False, events, event.late_news, event.finds_tool_at_work)
    _catch_up(update, event.late_news)
    if event.yes:
        update.record(event.yes)
    for call_event in events.values():
        update.take_call_event(call_event)
    update.has_news = len(run.journal) > known
    if run.state in ("falling_back", "handing_off"):
        update.fire("switched")
    else:
        update.fire("resume" if kind == "waiting" else "recover")


def give_up_calls(update: RunUpdate, event: e.Cancel) -> None:
    """Record what is known of a lost owner's calls before a cancellation, and start nothing."""
    run = update.run
    if run.due and run.in_flight and not run.stopping:
        update.record(r.Stopping(event.trigger))
    update.takeover = Takeover(came_to_stop=True)
    _catch_up(update, {x.call_id: x for x in event.late_news.values() if isinstance(x, c.Returned)})


def _catch_up(update: RunUpdate, late_news: e.LateNews) -> None:
    """Record what has become of the started calls while nobody drove their run."""
    run = update.run
    if run.is_busy:
        update.record(r.Recovered(update.at))
    for call in list((run.in_flight | run.unended).values()):
        if not update.plan.call_machine.accepts(call.state, "recover"):
            continue
        late, steps_so_far = late_news.get(call.id), len(call.path)
        if late and not isinstance(late, c.Interrupted):
            update.take_call_event(late)
        if len(call.path) > steps_so_far:
            continue
        if call.id in run.in_flight:
            update.record(c.OwnerLost(call.id))
        elif call.internal.is_still_running and _has_thread_ended(update.takeover, late):
            update.record(c.ThreadEnded(call.id))
        update.fire_call(call, "recover")


def _has_thread_ended(takeover: Takeover, late: c.CallEvent | None) -> bool:
    if late:
        return not c.says_still_running(late)
    return not (takeover.finds_tool_at_work or takeover.came_to_stop)


def events_for(run: Run, decisions: Sequence[c.Decision]) -> dict[str, c.CallEvent]:
    """Return, by call id, what the decisions that are new mean for this run's calls.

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
    """Return the decisions that are new to the run, and that it could take."""
    fitting = []
    for decision in decisions:
        with suppress(UsageError):
            if _is_new(run, decision):
                fitting.append(decision)
    return fitting


def expiries(run: Run, now: float) -> dict[str, c.CallEvent]:
    """Return, by call id, an event for each call whose deadline has passed."""
    return {
        call.id: c.Forwarded(call.id) if call.state == "held" else _expiry_of(call)
        for call in run.unended.values()
        if any(wait.is_overdue(now) for wait in call.waits)
    }


def _expiry_of(call: Call) -> c.Expired:
    if call.state in c.AWAITING_A_PERSON:
        return c.Expired(call.id, "Nobody allowed it in time.")
    return c.Expired(call.id)


def _as_recorded(call: Call, verdict: c.Verdict) -> c.CallEvent:
    """Return an approval for an edit that changes nothing, and a yes for the user's approval."""
    if isinstance(verdict, c.Edited):
        # As text, since Python takes 1 and True for equal.
        before, after = (
            json.dumps(call.spec.defaults | arguments, sort_keys=True)
            for arguments in (call.wire.arguments, verdict.arguments)
        )
        verdict = c.Approved(call.id, verdict.decider) if before == after else verdict
    if isinstance(verdict, c.Approved) and verdict.decider and verdict.decider.role == USER:
        return c.Confirmed(call.id, verdict.decider)
    return verdict


def _gist(decision: c.Decision) -> object:
    verdict = decision.verdict
    return type(verdict), decision.role, isinstance(verdict, c.Edited) and verdict.arguments


def has_taken(run: Run, decision: c.Decision) -> bool:
    if (call := run.calls.get(decision.ref.path[0])) is None:
        return False
    if decision.ref.is_inner:
        same = decision.ref.inner(), _gist(decision)
        return any((x.ref, _gist(x)) == same for x in call.internal.forwarded)
    if isinstance(decision.verdict, c.FoundApplied | c.Delivered):
        return call.state == "succeeded"
    if isinstance(decision.verdict, c.FoundNotApplied) and call.state == "failed":
        return True  # The tool has said the same, perhaps after the person was asked.
    if isinstance(decision.verdict, c.FoundNotApplied) and decision.ref == call.ref:
        return call.took("not_applied") and not call.may_have_written
    if isinstance(decision.verdict, c.Edited) and decision.verdict.arguments in call.internal.edits:
        return True
    verdict = _as_recorded(call, decision.verdict)
    if isinstance(verdict, c.Edited):
        return False
    if isinstance(verdict, c.Approved | c.Confirmed):
        return any((x.verdict, x.role) == ("approved", decision.role) for x in call.decisions)
    return call.took(verdict.trigger) or (isinstance(verdict, c.Denied) and call.state == "denied")


def _is_new(run: Run, decision: c.Decision) -> bool:
    ref, verb = decision.ref, _VERBS[type(decision.verdict)]
    if ref.is_inner:
        if has_taken(run, decision):
            return False
        if any(wait.ref == ref and wait.state in decision.answers for wait in run.waits):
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
    if "unknown" in decision.answers:
        is_open = call.may_have_written
    elif "awaiting_result" in decision.answers:
        is_open = call.may_take_result
    else:
        is_open = call.state in decision.answers
    is_approval = isinstance(decision.verdict, c.Approved | c.Edited)
    lacks_role = is_open and is_approval and not call.may_be_approved_as(decision.role)
    # "It did not happen" speaks of one try, and an approval of one question. Sent twice, neither
    # may vouch for the next.
    is_for_one_round = is_approval or isinstance(decision.verdict, c.FoundNotApplied)
    if is_open and not (lacks_role or (is_for_one_round and ref != call.ref)):
        if is_approval and (other := call.other_role_of(decision.by, decision.role)):
            raise UsageError(
                f"Call {ref} ({call.name}) cannot be {verb} by {decision.by!r}, who has agreed to "
                f"it as {other!r}. It still waits for another person as {decision.role!r}."
            )
        return True
    if has_taken(run, decision):
        return False
    if lacks_role:
        (wait,) = call.waits
        wanted = " or ".join(f"role={role!r}" for role in wait.deciding_roles) or "another role"
        given = f"the role {decision.role!r}" if decision.role else "no role"
        raise UsageError(
            f"Call {ref} ({call.name}) cannot be {verb} with {given}, and still waits. "
            f"It needs {wanted}."
        )
    late = " Its deadline had passed." if call.took("expired") else ""
    raise UsageError(f"Call {ref} ({call.name}) cannot be {verb}: its state is {call.state}.{late}")
