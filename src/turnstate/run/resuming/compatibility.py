"""Whether an agent can carry on a run that another version of it began."""

from collections.abc import Mapping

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
from turnstate.run.ledger.standings import missing_files
from turnstate.run.plan import Plan
from turnstate.run.state import Run

TAKE_OVER = "resume with take_over=True (--take-over on the command line) to go on without it"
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


def require_task_files(plan: Plan, run: Run, remedy: str) -> None:
    """A file may be added, edited or renamed. One that is simply not there may be an oversight."""
    for name in missing_files(plan, run):
        raise UsageError(
            f"Run {run.id!r} began with the task file {name!r}, which this agent lacks. "
            f"Add it, or {remedy}."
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
