"""The one place where a run moves: an event comes in, records and effects go out."""

from turnstate.errors import UsageError
from turnstate.protocols.reply import Reply
from turnstate.run import events as e
from turnstate.run import records as r
from turnstate.run.actions import ACTIONS, CALL_ACTIONS, vetted
from turnstate.run.decision import Decision
from turnstate.run.plan import Plan
from turnstate.run.state import IN_FLIGHT, Call, Run

_NOT_FINISHED = (*IN_FLIGHT, "queued", "awaiting_approval", "unknown")
_VERBS = {"approve": "approved", "deny": "denied", "applied": "settled", "not_applied": "settled"}


def decide(
    plan: Plan, run: Run, event: e.Event, at: float
) -> tuple[list[r.Record], list[e.Effect]]:
    """The records come back already applied to `run`. Store them before any effect starts."""
    step = Decision(plan, run, at, ACTIONS, CALL_ACTIONS)
    known = len(run.journal)
    match event:
        case Reply() | e.CallClosed() | e.Waited() | r.Checked() if run.kind == "final":
            pass  # A stop overtook it, and only an early read keeps the driver listening.
        case e.Begin():
            step.fire(plan.machine.spec.states[run.state].next)
        case Reply():
            _note_reply(step, event, event.trigger)
            step.fire(event.trigger)
        case e.CallClosed(wire=wire):
            step.facts.closed_call = vetted(plan, run, wire)
            step.fire("call_closed")
        case e.Waited(call_id=None):
            step.fire("waited")
        case e.Waited(call_id=str(call_id)):
            if plan.call_machine.accepts(run.calls[call_id].state, "waited"):
                step.fire_call(run.calls[call_id], "waited")
        case r.CallNoted():
            _note_call(step, event)
        case r.Checked():
            step.record(event)
            step.fire("checks_failed" if event.problems else "checks_passed")
        case e.Stop():
            _stop(step, event)
        case e.Resume():
            _resume(step, event)
        case e.Supersede():
            for call in (call for call in run.due if call.state == "awaiting_approval"):
                _note_call(step, r.CallNoted(call.id, "deny", message="They went on without it."))
            _stop(step, e.Stop("cancel"))
    if run.state == "pending_tool":
        _advance_calls(step)
    return run.journal[known:], step.effects


def _note_reply(step: Decision, reply: Reply, trigger: str | None) -> None:
    # Guards read the reply from the run, so it goes in before its meaning is known.
    replies = step.run.attempts[-1].replies
    replies.append(r.Replied(step.at, reply, ""))
    row = trigger and step.plan.machine.fire(step.run.state, trigger, step.facts, may_spend=False)
    replies.pop()
    step.record(r.Replied(step.at, reply, (row and row.dest) or "unknown_disconnect"))


def _note_call(step: Decision, news: r.CallNoted) -> None:
    call = step.run.calls[news.call_id]
    # A reconciler's answer can arrive after a stop has moved the call on.
    if step.plan.call_machine.accepts(call.state, news.trigger):
        step.record(news)
        step.fire_call(call, news.trigger)


def _stop(step: Decision, stop: e.Stop) -> None:
    step.stop_trigger = stop.trigger
    if stop.reply:
        was_whole = stop.reply.transport in ("complete", "retrieved")
        _note_reply(step, stop.reply, stop.reply.trigger if was_whole else None)
    if step.plan.machine.accepts(step.run.state, stop.trigger):
        step.fire(stop.trigger)
    for early_read in [call for call in step.run.in_flight.values() if not call.is_due]:
        step.fire_call(early_read, "stop")


def _resume(step: Decision, resume: e.Resume) -> None:
    run = step.run
    news = [x for x in resume.decisions.values() if _is_new(run, x)]
    known = len(run.journal)
    for call in run.due:
        if call.state != "unknown":
            continue
        late = resume.late_news.get(call.id)
        if late and late.is_still_running:
            _refuse_not_applied(resume.decisions.get(call.id))
        elif late:
            _note_call(step, late)
        if call.state == "unknown" and call.id not in resume.decisions:
            if call.is_still_running and not (late and late.is_still_running):
                step.record(r.CallNoted(call.id, "recheck", message=call.error))
            step.fire_call(call, "recheck")
    for decision in news:
        _note_call(step, decision)
    if run.kind == "waiting" and len(run.journal) > known:
        step.fire("resume")


def _refuse_not_applied(decision: r.CallNoted | None) -> None:
    if decision and decision.trigger == "not_applied":
        raise UsageError(
            f"Call {decision.call_id} is still running in this process, so it may yet be applied. "
            "Resume the run once it has finished."
        )


def _is_new(run: Run, decision: r.CallNoted) -> bool:
    """Repeating a decision is harmless. Contradicting one, or misplacing one, is a mistake."""
    call = run.calls.get(decision.call_id)
    if call is None:
        raise UsageError(f"Run {run.id!r} has no call {decision.call_id!r}. See Outcome.waiting.")
    is_approval = decision.trigger in ("approve", "deny")
    if call.state == ("awaiting_approval" if is_approval else "unknown"):
        return True
    if call.took(decision.trigger) or (decision.trigger == "applied" and call.state == "succeeded"):
        return False
    raise UsageError(
        f"Call {call.id} ({call.name}) cannot be {_VERBS[decision.trigger]}: "
        f"its state is {call.state}."
    )


def _advance_calls(step: Decision) -> None:
    run = step.run
    while startable := _startable(run.due):
        for call in startable:
            step.fire_call(call, "start")
    if not any(call.state in IN_FLIGHT for call in run.due):
        step.fire("calls_settled")


def _startable(due: list[Call]) -> list[Call]:
    """A write waits for every call before it. The reads go together, when the first one may."""
    reads = [call for call in due if call.effect == "read" and call.state == "queued"]
    for index, call in enumerate(due):
        if call.state not in _NOT_FINISHED:
            continue
        if call.effect == "read":
            return reads
        if any(earlier.effect == "read" for earlier in due[:index]) and reads:
            return reads
        return [call] if call.state == "queued" else []
    return []
