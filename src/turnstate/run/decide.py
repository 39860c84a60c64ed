"""The one place where a run moves: an event comes in, records and effects go out."""

from collections.abc import Sequence

from turnstate.journal import call_events as c
from turnstate.journal import records as r
from turnstate.journal.task_records import TaskDrawn
from turnstate.journal.view_changes import ViewEvent
from turnstate.protocols.reply import Reply
from turnstate.run import effects as fx
from turnstate.run import events as e
from turnstate.run.ledger import settlements_due
from turnstate.run.loop_actions import switch
from turnstate.run.loop_guards import safe_to_regenerate
from turnstate.run.plan import Plan
from turnstate.run.resuming import give_up_calls, resume
from turnstate.run.state import Run
from turnstate.run.update import RunUpdate
from turnstate.run.vetting import spec_of


def decide(
    plan: Plan,
    run: Run,
    event: e.Event,
    at: float,
    messages: Sequence[r.MessageReceived] = (),
    deps: object = None,
    taken_keys: frozenset[str] = frozenset(),
    is_leaving: bool = False,
) -> tuple[list[r.Record], list[fx.Effect]]:
    """Take an event, and return the records and effects that follow from it.

    The records are already applied to `run` and to its ledger. Store them before any effect starts,
    and only if the ledger is still the latest. `messages` are those in the run's inbox.
    """
    update = RunUpdate(
        plan, run, messages=messages, deps=deps, taken_keys=taken_keys, is_leaving=is_leaving, at=at
    )
    known = len(run.journal)
    for settlement in settlements_due(run):
        update.record(settlement)
    match event:
        case Reply():
            update.take_reply(event)
        case c.CallEvent():
            update.take_call_event(event)
        case e.Begin():
            if not run.awaits_turn:
                switch(update)
            update.fire(plan.machine.spec.states[run.state].next)
        case e.Admit(inherited=inherited, requirements=requirements):
            if requirements != run.requirements:
                update.record(r.RequirementsChanged(requirements))
            update.admission = r.Admitted(inherited)
            update.fire("admit")
        case e.Switch():
            update.fire("switched")
        case ViewEvent():
            _take(update, event, event.trigger)
        case r.Acknowledged():
            update.record(event)
        case r.OpenedOnServer():
            update.record(event)
            update.effects.append(fx.FillOnServer())
        case e.CallClosed(wire=wire):
            update.closed_call = wire, spec_of(plan, wire)
            update.fire("call_closed")
        case e.Waited(call_id=None):
            update.fire("waited")
        case e.Waited(call_id=str(call_id)):
            update.fire_call(run.calls[call_id], "waited")
        case r.Checked():
            trigger = "checks_failed" if event.problems else "checks_passed"
            _take(update, event, "blocked" if c.block_in(event.verdicts) else trigger)
        case e.Stop():
            _stop(update, event)
        case e.Resume():
            resume(update, event)
        case e.Cancel():
            give_up_calls(update, event)
            _stop(update, e.Stop(event.trigger, run.lost_reply()))
        case e.LateResult(result=result):
            update.record(r.Recovered(at))
            update.take_call_event(result)
            return run.journal[known:], update.effects
        case e.Supersede():
            update.stop_trigger, update.superseded_by = "cancel", event.by
            update.fire("supersede")
    if isinstance(event, e.Begin | e.Admit) and not run.awaits_turn:
        update.restate_tasks(drops_files=isinstance(event, e.Admit) and event.drops_files)
    if isinstance(event, e.Begin | e.Admit | e.Resume) and not run.awaits_turn:
        _draw_tasks(update)
    if "calls_settled" in plan.machine.spec.states[run.state].triggers:
        _offer_turns(update)
    if run.kind != "working":
        update.enter_server_actions()
    if run.kind == "final":
        _tie_up(update)
    if is_leaving and _may_release(update, event):
        update.record(r.Released(at))
        update.effects.clear()
    return run.journal[known:], update.effects


def _may_release(update: RunUpdate, event: e.Event) -> bool:
    """Return whether an owner that is leaving is done: nothing may be writing, or time is up."""
    run = update.run
    if isinstance(event, e.Leave) and event.is_out_of_grace:
        return run.is_busy
    if run.kind != "working" or run.awaits_turn:
        return False
    if run.state == "generating" and not (safe_to_regenerate(update) or run.attempt.job_id):
        return False
    return not any(x.state == "running" and x.effect != "read" for x in run.in_flight.values())


def _tie_up(update: RunUpdate) -> None:
    # They have no run of their own, and so stay in the conversation unanswered.
    for message in (message for message in update.messages if message.sent_as is None):
        update.record(message)
    for early_read in [x for x in update.run.calls.values() if x.state == "awaiting_result"]:
        update.fire_call(early_read, "stop")


def _take(update: RunUpdate, record: r.Record, trigger: str) -> None:
    if not update.is_too_late(trigger):
        update.record(record)
        update.fire(trigger)


def _draw_tasks(update: RunUpdate) -> None:
    """Record each file's graph. After a summary, do so again if that spares a look behind it."""
    if (policy := update.plan.policy) is None:
        return
    at_hand = update.run.lineage if policy.reads_earlier_runs else update.run.since_summary
    for task in policy.tasks:
        drawn = (run.task.graphs.get(task.name) for run in at_hand())
        if task.graph != next(filter(None, drawn), None):
            update.record(TaskDrawn(task.name, task.graph))


def _stop(update: RunUpdate, stop: e.Stop) -> None:
    update.stop_trigger = stop.trigger
    if stop.reply:
        update.note_reply(stop.reply)
    update.fire(stop.trigger)
    for early_read in [call for call in update.run.in_flight.values() if not call.internal.is_due]:
        update.fire_call(early_read, "stop")


def _offer_turns(update: RunUpdate) -> None:
    """Offer each call that has not started its turn. The rows for `start` say which may take it."""
    run = update.run
    for call in list(run.unended.values()):
        if update.plan.call_machine.accepts(call.state, "start"):
            update.fire_call(call, "start")
    if run.in_flight.keys().isdisjoint(run.unended):
        update.fire("calls_settled")
