"""Whether an agent can carry on a run that another version of it began."""

from collections.abc import Collection, Mapping

from turnstate.errors import UsageError
from turnstate.journal.call_events import (
    Approved,
    CallEvent,
    Delivery,
    Denied,
    Edited,
    FoundApplied,
)
from turnstate.run.call import Call
from turnstate.run.plan import Plan
from turnstate.run.state import Run

_CAUTION = {"read": 0, "idempotent": 1, "write": 2, None: 2}


def require_same_protocol(plan: Plan, run: Run) -> None:
    if run.is_bound_to_protocol and run.origin.protocol != plan.protocol.name:
        raise UsageError(
            f"Run {run.id!r} is in the middle of a turn on the {run.origin.protocol!r} protocol, "
            f"and this agent speaks {plan.protocol.name!r}. Use an agent that speaks that one."
        )


def require_holder(plan: Plan, run: Run) -> None:
    if (holder := run.next_server[0]) not in (None, plan.agent, *plan.team.names):
        raise UsageError(
            f"Run {run.id!r} was handed to the agent {holder!r}, to which this agent has no "
            "handoff. Add that, or resume with take_over=True (--take-over on the command line)."
        )


def require_same_task_machine(plan: Plan, run: Run) -> None:
    """A file of rules alone may be added, since it can only forbid more."""
    tasks = {task.name: task for task in plan.policy.tasks} if plan.policy else {}
    then = {(x.name, x.per, x.state != "") for x in run.start.tasks}
    now = {(x.name, x.per, bool(x.spec.states)) for x in tasks.values()}
    if then - now or any(has_states for _, _, has_states in now - then):
        raise UsageError(
            f"Run {run.id!r} began with {_files(then)}, and this agent has {_files(now)}."
        )
    for name, copies in run.task_states.items():
        for state in {*copies.values()} - {None, *tasks[name].spec.states}:
            raise UsageError(
                f"The task of run {run.id!r} is in the state {state!r}, which "
                f"{tasks[name].spec.place.file} no longer has."
            )


def _files(files: Collection[tuple[str, str | None, bool]]) -> str:
    return (
        " and ".join(
            f"the {'task machine' if has_states else 'rules'} {name!r}" + f" per {per}" * bool(per)
            for name, per, has_states in sorted(files, key=str)
        )
        or "no task machine"
    )


def require_compatible_tools(plan: Plan, run: Run, events: Mapping[str, CallEvent]) -> None:
    """Only a call that may still start needs its tool to be what it was."""
    for call in run.unended.values():
        event = events.get(call.id)
        is_held = bool(call.waits) and not event
        if isinstance(event, Denied | FoundApplied | Delivery):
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
            plan, call, is_approved=isinstance(event, Approved | Edited) or call.is_approved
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
