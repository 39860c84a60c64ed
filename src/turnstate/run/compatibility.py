"""Whether an agent can carry on a run that another version of it began."""

from collections.abc import Mapping

from turnstate.errors import UsageError
from turnstate.journal.call_events import Approved, CallEvent, Denied, FoundApplied
from turnstate.run.call import Call
from turnstate.run.plan import Plan
from turnstate.run.state import Run

_CAUTION = {"read": 0, "idempotent": 1, "write": 2, None: 2}


def require_same_protocol(plan: Plan, run: Run) -> None:
    if run.start.protocol != plan.protocol.name:
        raise UsageError(
            f"Run {run.id!r} spoke the {run.start.protocol!r} protocol, and this agent speaks "
            f"{plan.protocol.name!r}. A history is the vendor's own JSON and is never translated."
        )


def require_same_task_machine(plan: Plan, run: Run) -> None:
    then, now = run.start.task, plan.task and plan.task.spec
    if (then and then.name) != (now and now.name):
        had, has = (f"the task machine {x.name!r}" if x else "no task machine" for x in (then, now))
        raise UsageError(f"Run {run.id!r} began with {had}, and this agent has {has}.")
    if now and run.task_state and run.task_state not in now.states:
        raise UsageError(
            f"The task of run {run.id!r} is in the state {run.task_state!r}, which "
            f"{now.place.file} no longer has."
        )


def require_compatible_tools(plan: Plan, run: Run, events: Mapping[str, CallEvent]) -> None:
    """Only a call that may still start needs its tool to be what it was."""
    for call in run.unended.values():
        event = events.get(call.id)
        is_held = bool(call.waits) and not event
        if isinstance(event, Denied | FoundApplied):
            continue
        if run.stopping and call.state != "held":
            continue
        if plan.protocol.runs_on_server(call.wire):
            continue
        tool = plan.tools.get(call.name)
        may_go_on = tool and (tool.has_reconciler or call.effect == "idempotent")
        if is_held and not (call.state == "unknown" and may_go_on):
            continue
        if change := _change(
            plan, call, is_approved=isinstance(event, Approved) or call.took("approve")
        ):
            raise UsageError(
                f"Run {run.id!r} has an open call, {call.id}, to {call.name}, which {change}. "
                "Resume it with the tool as it was, or deny or settle the call, or cancel the run."
            )


def _change(plan: Plan, call: Call, *, is_approved: bool) -> str | None:
    if (tool := plan.tools.get(call.name)) is None:
        return "this agent does not have"
    if plan.delegates(call) and not tool.delegates:
        return "was an agent and no longer is"
    if _CAUTION[tool.effect] > _CAUTION[call.effect]:
        return f"was declared {call.effect!r} and is now {tool.effect!r}"
    now = tool.vet(call.wire)
    if now.problem:
        return f"no longer takes its arguments ({now.problem.rstrip('.')})"
    for name, default in call.terms.defaults.items():
        if now.defaults.get(name, default) != default:
            return f"now has another default for {name!r}"
    if now.needs_approval and not (is_approved or call.terms.needs_approval):
        return "now needs an approval that nobody was asked for"
    return None
