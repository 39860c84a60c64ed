"""The one place where a run moves: an event comes in, records and effects go out."""

from collections.abc import Sequence

from turnstate.journal import call_events as c
from turnstate.journal import records as r
from turnstate.journal import view_changes as v
from turnstate.journal.rulings import TaskDrawn
from turnstate.journal.verdicts import block_in
from turnstate.protocols.reply import Reply
from turnstate.run import effects as fx
from turnstate.run import events as e
from turnstate.run.calls.vetting import terms_of
from turnstate.run.ledger.server_writes import settlements_due
from turnstate.run.loop.switching import switch
from turnstate.run.plan import Plan
from turnstate.run.resuming.resumption import give_up_calls, resume
from turnstate.run.state import Run
from turnstate.run.step import Step

_VIEW_TRIGGERS = {
    v.Mended: "mended",
    v.NotMended: "not_mended",
    v.Compacted: "compacted",
    v.NotCompacted: "not_compacted",
    v.SummaryAsked: "summary_due",
    v.Summarised: "summarised",
}


def decide(
    plan: Plan,
    run: Run,
    event: e.Event,
    at: float,
    messages: Sequence[r.Heard] = (),
    deps: object = None,
    taken_keys: frozenset[str] = frozenset(),
) -> tuple[list[r.Record], list[fx.Effect]]:
    """The records come back already applied to `run`, and to its ledger.

    Store them before any effect starts, and only if that ledger is still the latest.

    `messages` are those in the run's inbox.
    """
    step = Step(plan, run, messages=messages, deps=deps, taken_keys=taken_keys, at=at)
    known = len(run.journal)
    for settlement in settlements_due(run):
        step.record(settlement)
    match event:
        case Reply():
            step.take_reply(event)
        case c.CallEvent():
            step.take_call_event(event)
        case e.Begin():
            if not run.awaits_turn:
                switch(step)
            step.fire(plan.machine.spec.states[run.state].next)
        case e.Admit(inherited=inherited, duty=duty):
            if duty != run.duty:
                step.record(r.DutyChanged(duty))
            step.admission = r.Admitted(inherited)
            step.fire("admit")
        case e.Switch():
            step.fire("switched")
        case (
            v.Compacted()
            | v.NotCompacted()
            | v.SummaryAsked()
            | v.Summarised()
            | v.Mended()
            | v.NotMended()
        ):
            _take(step, event, _VIEW_TRIGGERS[type(event)])
        case r.Acknowledged():
            step.record(event)
        case r.OpenedOnServer():
            step.record(event)
            step.effects.append(fx.FillOnServer())
        case e.CallClosed(wire=wire):
            step.closed_call = wire, terms_of(plan, wire)
            step.fire("call_closed")
        case e.Waited(call_id=None):
            step.fire("waited")
        case e.Waited(call_id=str(call_id)):
            step.fire_call(run.calls[call_id], "waited")
        case r.Checked():
            trigger = "checks_failed" if event.problems else "checks_passed"
            _take(step, event, "blocked" if block_in(event.verdicts) else trigger)
        case e.Stop():
            _stop(step, event)
        case e.Resume():
            resume(step, event)
        case e.Cancel():
            give_up_calls(step, event)
            _stop(step, e.Stop(event.trigger, run.lost_reply()))
        case e.LateResult(result=result):
            step.record(r.Recovered(at))
            step.take_call_event(result)
            return run.journal[known:], step.effects
        case e.Supersede():
            step.stop_trigger = "cancel"
            step.fire("supersede")
    if isinstance(event, e.Begin | e.Admit) and not run.awaits_turn:
        step.restate_tasks(drops_files=isinstance(event, e.Admit) and event.drops_files)
    if isinstance(event, e.Begin | e.Admit | e.Resume) and not run.awaits_turn:
        _draw_tasks(step)
    if "calls_settled" in plan.machine.spec.states[run.state].triggers:
        _offer_turns(step)
    if run.kind != "working":
        step.enter_server_actions()
    if run.kind == "final":
        _tie_up(step)
    return run.journal[known:], step.effects


def _tie_up(step: Step) -> None:
    # They have no run of their own, and so stay in the conversation unanswered.
    for message in (message for message in step.messages if message.sent_as is None):
        step.record(message)
    for early_read in [x for x in step.run.calls.values() if x.state == "awaiting_result"]:
        step.fire_call(early_read, "stop")


def _take(step: Step, record: r.Record, trigger: str) -> None:
    if not step.is_too_late(trigger):
        step.record(record)
        step.fire(trigger)


def _draw_tasks(step: Step) -> None:
    for task in step.plan.policy.tasks if step.plan.policy else ():
        if task.graph != step.run.graph_of_task(task.name):
            step.record(TaskDrawn(task.name, task.graph))


def _stop(step: Step, stop: e.Stop) -> None:
    step.stop_trigger = stop.trigger
    if stop.reply:
        step.note_reply(stop.reply)
    step.fire(stop.trigger)
    for early_read in [call for call in step.run.in_flight.values() if not call.is_due]:
        step.fire_call(early_read, "stop")


def _offer_turns(step: Step) -> None:
    """Offer each call that has not started its turn. The rows for `start` say which may take it."""
    run = step.run
    for call in list(run.unended.values()):
        if step.plan.call_machine.accepts(call.state, "start"):
            step.fire_call(call, "start")
    if run.in_flight.keys().isdisjoint(run.unended):
        step.fire("calls_settled")
