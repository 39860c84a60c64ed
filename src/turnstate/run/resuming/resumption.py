"""Take up a run that waits, or whose owner was lost."""

from dataclasses import replace

from turnstate.errors import UsageError
from turnstate.journal import call_events as c
from turnstate.journal import records as r
from turnstate.run import events as e
from turnstate.run.call import Call
from turnstate.run.calls.vetting import terms_with
from turnstate.run.calls.waiting import events_for, expiries
from turnstate.run.facts import Takeover
from turnstate.run.plan import Plan
from turnstate.run.resuming.compatibility import require_compatible_tools
from turnstate.run.state import Run
from turnstate.run.step import Step


def checked_events(plan: Plan, run: Run, event: e.Resume) -> dict[str, c.CallEvent]:
    """What the decisions mean for the run's calls. All that can refuse a resume is asked here."""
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
    terms = terms_with(plan, call.wire, edit.arguments)
    if problem := "It was started before." if call.tries else terms.problem:
        raise UsageError(
            f"Call {call.ref} ({call.name}) cannot be edited so, and still waits. {problem}"
        )
    return replace(edit, terms=terms)


def resume(step: Step, event: e.Resume) -> None:
    run = step.run
    events = expiries(run, step.at) | checked_events(step.plan, run, event)
    if event.duty and event.duty != run.duty and run.kind != "final":
        step.record(r.DutyChanged(event.duty))
    if run.kind != "final":
        step.restate_tasks(drops_files=event.drops_files)
    known, kind = len(run.journal), run.kind
    step.takeover = Takeover(False, events, event.late_news, event.finds_tool_at_work)
    _catch_up(step, event.late_news)
    for call_event in events.values():
        step.take_call_event(call_event)
    step.has_news = len(run.journal) > known
    if run.state in ("falling_back", "handing_off"):
        step.fire("switched")
    else:
        step.fire("resume" if kind == "waiting" else "recover")


def give_up_calls(step: Step, event: e.Cancel) -> None:
    """Before a cancellation: say what is known of a lost owner's calls, and start nothing."""
    run = step.run
    if run.due and run.in_flight and not run.stopping:
        step.record(r.Stopping(event.trigger))
    step.takeover = Takeover(came_to_stop=True)
    _catch_up(step, {x.call_id: x for x in event.late_news.values() if isinstance(x, c.Returned)})


def _catch_up(step: Step, late_news: e.LateNews) -> None:
    """Record what has become of the started calls while nobody drove their run."""
    run = step.run
    if run.is_busy:
        step.record(r.Recovered(step.at))
    for call in list((run.in_flight | run.unended).values()):
        if not step.plan.call_machine.accepts(call.state, "recover"):
            continue
        late, steps_so_far = late_news.get(call.id), len(call.path)
        if late and not isinstance(late, c.Interrupted):
            step.take_call_event(late)
        if len(call.path) > steps_so_far:
            continue
        if call.id in run.in_flight:
            step.record(c.OwnerLost(call.id))
        elif call.is_still_running and _has_thread_ended(step.takeover, late):
            step.record(c.ThreadEnded(call.id))
        step.fire_call(call, "recover")


def _has_thread_ended(takeover: Takeover, late: c.CallEvent | None) -> bool:
    if late:
        return not c.says_still_running(late)
    return not (takeover.finds_tool_at_work or takeover.came_to_stop)
