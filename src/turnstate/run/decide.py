"""The one place where a run moves: an event comes in, records and effects go out."""

from itertools import takewhile

from turnstate.protocols.reply import Reply
from turnstate.run import events as e
from turnstate.run import records as r
from turnstate.run.actions import ACTIONS, vetted
from turnstate.run.call import IN_FLIGHT, UNFINISHED, Call
from turnstate.run.call_actions import CALL_ACTIONS
from turnstate.run.call_guards import CallFacts, task_allows
from turnstate.run.decision import Decision
from turnstate.run.plan import Plan
from turnstate.run.resumption import give_up_calls, resume
from turnstate.run.state import Run
from turnstate.run.task import Task


def decide(
    plan: Plan, run: Run, event: e.Event, at: float
) -> tuple[list[r.Record], list[e.Effect]]:
    """The records come back already applied to `run`. Store them before any effect starts."""
    step = Decision(plan, run, at, ACTIONS, CALL_ACTIONS)
    known = len(run.journal)
    match event:
        case Reply() | e.CallClosed() | e.Waited() | r.Checked() if run.kind == "final":
            pass  # A stop overtook it, and only an early read keeps the driver listening.
        case Reply():
            step.take_reply(event)
        case r.CallNoted():
            step.note_call(event)
        case e.Begin():
            step.fire(plan.machine.spec.states[run.state].next)
        case r.Acknowledged():
            step.record(event)
        case e.CallClosed(wire=wire):
            step.facts.closed_call = vetted(plan, run, wire)
            step.fire("call_closed")
        case e.Waited(call_id=None):
            step.fire("waited")
        case e.Waited(call_id=str(call_id)):
            if plan.call_machine.accepts(run.calls[call_id].state, "waited"):
                step.fire_call(run.calls[call_id], "waited")
        case r.Checked():
            step.record(event)
            step.fire("checks_failed" if event.problems else "checks_passed")
        case e.Stop():
            _stop(step, event)
        case e.Resume():
            resume(step, event)
        case e.Cancel():
            give_up_calls(step, event)
            _stop(step, e.Stop(event.trigger, run.lost_reply()))
        case e.LateResult(news=news):
            step.record(r.Recovered(at))
            step.note_call(news)
        case e.Supersede():
            for call in (call for call in run.due if call.state == "awaiting_approval"):
                step.note_call(r.CallNoted(call.id, "deny", message="They went on without it."))
            _stop(step, e.Stop("cancel"))
    if run.state == "pending_tool" and not isinstance(event, e.LateResult):
        _advance_calls(step)
    return run.journal[known:], step.effects


def _stop(step: Decision, stop: e.Stop) -> None:
    step.stop_trigger = stop.trigger
    if stop.reply:
        was_whole = stop.reply.transport in ("complete", "retrieved")
        step.note_reply(stop.reply, stop.reply.trigger if was_whole else None)
    if step.plan.machine.accepts(step.run.state, stop.trigger):
        step.fire(stop.trigger)
    for early_read in [call for call in step.run.in_flight.values() if not call.is_due]:
        step.fire_call(early_read, "stop")


def _advance_calls(step: Decision) -> None:
    run, task = step.run, step.plan.task
    while startable := (_next_in_task(step.plan, run, task) if task else _startable(run.due)):
        for call in startable:
            step.fire_call(call, "start")
    # An inner run can come to wait at the very moment when the outer one is stopped.
    for call in (call for call in run.due if call.state == "held" and run.stopping):
        step.fire_call(call, "stop")
    if not any(call.state in IN_FLIGHT for call in run.due):
        step.fire("calls_settled")


def _startable(due: list[Call]) -> list[Call]:
    """A write waits for every call before it. The reads go together, when the first one may."""
    reads = [call for call in due if call.effect == "read" and call.state == "queued"]
    for index, call in enumerate(due):
        if call.state not in UNFINISHED:
            continue
        if call.effect == "read":
            return reads
        if any(earlier.effect == "read" for earlier in due[:index]) and reads:
            return reads
        return [call] if call.state == "queued" else []
    return []


def _next_in_task(plan: Plan, run: Run, task: Task) -> list[Call]:
    """Nothing overtakes a call that may move the task, so each is judged in its proper state."""
    open_calls = [call for call in run.due if call.state in UNFINISHED]
    reads = takewhile(lambda c: c.effect == "read" and c.name not in task.moving_tools, open_calls)
    return [
        call
        for call in list(reads) or open_calls[:1]
        if call.state == "queued"
        or (call.state == "awaiting_approval" and not task_allows(CallFacts(plan, run, call)))
    ]
