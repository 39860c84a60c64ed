"""Take up a run that waits, or whose owner was lost."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from turnstate.errors import UsageError
from turnstate.run import events as e
from turnstate.run import records as r
from turnstate.run.call import IN_FLIGHT, Call, without_try
from turnstate.run.changes import require_compatible_tools, require_same_task_machine
from turnstate.run.decision import Decision
from turnstate.run.plan import Plan
from turnstate.run.state import Run

_VERBS = {"approve": "approved", "deny": "denied", "applied": "settled", "not_applied": "settled"}


def new_decisions(run: Run, given: Sequence[r.CallNoted]) -> dict[str, r.CallNoted]:
    """By call id, the decisions that the run has not taken yet. A misplaced one raises."""
    own = (_if_new(run, x) for x in given if "/" not in x.call_id)
    return {x.call_id: x for x in [*filter(None, own), *_for_inner_runs(run, given)]}


def checked_decisions(plan: Plan, run: Run, event: e.Resume) -> dict[str, r.CallNoted]:
    """Everything that can refuse a resume. It changes nothing."""
    decisions = new_decisions(run, event.decisions)
    if run.kind != "final":
        require_same_task_machine(plan, run)
    require_compatible_tools(plan, run, decisions)
    for call in (run.calls[x.call_id] for x in decisions.values() if x.trigger == "not_applied"):
        late = event.late_news.get(call.id)
        if late.is_still_running if late else event.finds_tool_at_work:
            raise UsageError(
                f"Call {call.id} is still running in a thread, so it may yet be applied. "
                "Resume the run once it has finished."
            )
    return decisions


def resume(step: Decision, event: e.Resume) -> None:
    run = step.run
    decisions = checked_decisions(step.plan, run, event)
    if event.duty and event.duty != run.duty and run.kind != "final":
        step.record(event.duty)
    known = len(run.journal)
    unknown = [call for call in run.due if call.state == "unknown"]
    was_at_work = run.kind == "working"
    if run.is_busy:
        step.record(r.Recovered(step.at))
    for call in [*run.in_flight.values(), *unknown]:
        _catch_up(step, call, event, decisions.get(call.id))
    for decision in decisions.values():
        step.note_call(decision)
    if was_at_work:
        step.fire("recover")
    elif run.kind == "waiting" and (len(run.journal) > known or not run.waiting):
        step.fire("resume")


def give_up_calls(step: Decision, event: e.Cancel) -> None:
    """Before a cancellation: say what is known of a lost owner's calls, and start nothing."""
    if step.run.is_busy:
        step.record(r.Recovered(step.at))
    if step.run.due and not step.run.stopping and step.run.in_flight:
        step.record(r.Stopping(event.trigger))
    for call in list(step.run.calls.values()):
        if (late := event.late_news.get(call.id)) and late.trigger == "returned":
            step.note_call(late)
        elif call.state in IN_FLIGHT:
            step.note_call(_loss(call, "orphaned"))


def _loss(call: Call, trigger: str) -> r.CallNoted:
    return r.CallNoted(
        call.id, trigger, message="The run was interrupted before a result was recorded."
    )


def _catch_up(step: Decision, call: Call, event: e.Resume, decision: r.CallNoted | None) -> None:
    """Record what has become of a call while nobody drove its run."""
    late = event.late_news.get(call.id)
    # The journal may not know of the thread: its owner can have lost the store, or the run.
    is_at_work_elsewhere = not late and event.finds_tool_at_work and call.may_have_written
    if late and late.trigger != "interrupted":
        step.note_call(late)
    if call.state in IN_FLIGHT:
        step.note_call(_loss(call, "orphaned" if decision or is_at_work_elsewhere else "recover"))
    elif call.state == "unknown" and not is_at_work_elsewhere:
        if call.is_still_running and not (late and late.is_still_running):
            step.record(r.CallNoted(call.id, "recheck", message=call.error))
        if not decision:
            step.fire_call(call, "recheck")


def _for_inner_runs(run: Run, given: Sequence[r.CallNoted]) -> Iterator[r.CallNoted]:
    """An inner run with an unknown effect is resumed even without news, for its reconciler."""
    blockers = {x.id: x for call in run.due for x in call.blockers}
    new = [x for x in given if "/" in x.call_id and not run.has_taken(x)]
    for decision in new:
        state = "awaiting_approval" if decision.trigger in ("approve", "deny") else "unknown"
        if decision.call_id not in blockers or blockers[decision.call_id].state != state:
            raise UsageError(
                f"Call {decision.call_id} is not waiting to be {_VERBS[decision.trigger]}."
            )
    for call in (call for call in run.due if call.state == "held"):
        prefix = f"{call.id}/"
        inner = [
            replace(x, call_id=x.call_id.removeprefix(prefix))
            for x in new
            if x.call_id.startswith(prefix)
        ]
        if inner or not any(x.state == "awaiting_approval" for x in call.blockers):
            yield r.CallNoted(call.id, "forward", forwarded=inner)


def _if_new(run: Run, decision: r.CallNoted) -> r.CallNoted | None:
    """Repeating a decision is harmless. Contradicting one, or misplacing one, is a mistake."""
    call = run.calls.get(without_try(decision.call_id))
    if call is None:
        raise UsageError(f"Run {run.id!r} has no call {decision.call_id!r}. See Outcome.waiting.")
    trigger = decision.trigger
    if trigger in ("approve", "deny"):
        is_open = call.state == "awaiting_approval"
    else:
        is_open = call.may_have_written
    # "It did not happen" speaks of one try. Sent twice, it must not vouch for the next.
    is_stale = trigger == "not_applied" and decision.call_id != call.waiting_id
    if is_open and not is_stale:
        return replace(decision, call_id=call.id)
    if call.took(trigger) or (trigger == "applied" and call.state == "succeeded"):
        return None
    raise UsageError(
        f"Call {decision.call_id} ({call.name}) cannot be {_VERBS[trigger]}: "
        f"its state is {call.state}."
    )
