"""What a run requires of its agent, and whether a changed agent can carry the run on."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from turnstate.errors import UsageError
from turnstate.journal.call_events import (
    Approved,
    CallEvent,
    Delivery,
    Denied,
    Edited,
    FoundApplied,
)
from turnstate.journal.records import RequiredReceipt, Requirements, Started
from turnstate.protocols.values import Object
from turnstate.run.answer.acceptance import Check, ReceiptCheck
from turnstate.run.call import Call
from turnstate.run.plan import Plan
from turnstate.run.policy import missing_files
from turnstate.run.state import Run
from turnstate.support.advice import Advice, Sentence, advised

_ITS_OWN_AGENT = "Start the console with the agent that began the run."
TAKE_OVER = Advice(
    "Add it, or resume with take_over=True to go on without it.",
    shell="Add it, or resume with --take-over to go on without it.",
    page=_ITS_OWN_AGENT,
)
_USE_THAT_AGENT = Advice(
    "Use that agent, or resume with take_over=True.",
    shell="Use that agent, or resume with --take-over.",
    page=_ITS_OWN_AGENT,
)
_CAUTION = {"read": 0, "idempotent": 1, "write": 2, None: 2}


class Message(Protocol):
    @property
    def given(self) -> Object | None: ...

    @property
    def labels(self) -> dict[str, str]: ...


@dataclass(frozen=True)
class Identity:
    """What a message says of whose it is. `deps` are not stored, and so cannot be compared."""

    given: str
    """As JSON, since Python takes 1 and true for equal, and rules do not."""
    labels: dict[str, str]

    @classmethod
    def of(cls, message: Message) -> "Identity":
        return cls(json.dumps(message.given or {}, sort_keys=True), message.labels)


def _owed_by(all_checks: Sequence[Check]) -> dict[str, RequiredReceipt]:
    checks = [check for check in all_checks if isinstance(check, ReceiptCheck)]
    conditions = Counter(check.tool for check in checks if check.where)
    return {x.tool: RequiredReceipt(x.tool, x.on_server, conditions[x.tool]) for x in checks}


def _still_owed(checks: Sequence[Check], earlier: Requirements | None) -> list[RequiredReceipt]:
    before = {x.tool: RequiredReceipt(x.tool, x.on_server) for x in earlier.owed} if earlier else {}
    return list((before | _owed_by(checks)).values())


def requirements_of(plan: Plan, earlier: Requirements | None, *, has_deps: bool) -> Requirements:
    """Return what a run of the plan requires. A receipt that `earlier` required stays so."""
    earlier, team, of_active_agent = earlier or Requirements(), plan.team, None
    if plan.active_agent:
        owed = _still_owed(team.active_checks, _of_active_agent(plan, earlier))
        of_active_agent = Requirements(plan.active_agent, owed, hooks=[*team.active_hook_names])
    owed = _still_owed(plan.done_when, earlier)
    return Requirements(
        plan.agent, owed, has_deps or earlier.has_deps, [*team.hook_names], of_active_agent
    )


def _of_active_agent(plan: Plan, requirements: Requirements) -> Requirements | None:
    theirs = requirements.holders
    return theirs if theirs and theirs.agent == plan.active_agent else None


def _parts(plan: Plan, run: Run) -> Iterator[tuple[Sequence[Check], Sequence[str], Requirements]]:
    """Yield the checks, hooks and requirements of the first agent, and then of the active one."""
    requirements, team = run.requirements or Requirements(), plan.team
    yield plan.done_when, team.hook_names, requirements
    of_active_agent = _of_active_agent(plan, requirements) or Requirements()
    yield team.active_checks, team.active_hook_names, of_active_agent


def checks_for(plan: Plan, run: Run) -> Iterator[Check]:
    """Yield the agent's own checks, and one for each receipt that the run owes besides."""
    for checks, _, requirements in _parts(plan, run):
        yield from checks
        inherited = (x for x in requirements.owed if x.tool not in _owed_by(checks))
        yield from (ReceiptCheck(x.tool, None, None, x.on_server) for x in inherited)


def may_take_in(run: Run, message: Started) -> bool:
    """Whether the run is the same sender's, and owes all that the message's own run would."""
    ours, theirs = run.requirements or Requirements(), message.duty or Requirements()
    tasks = [
        ([x.name for x in start.tasks], start.given, start.labels) for start in (run.start, message)
    ]
    owed = {(x.tool, x.conditions) for x in ours.owed}
    owes_as_much = all((x.tool, x.conditions) in owed for x in theirs.owed) and tasks[0] == tasks[1]
    return run.start.is_chat and ours.agent == theirs.agent and owes_as_much


def require_same_agent(plan: Plan, run: Run) -> None:
    if run.requirements and run.requirements.agent != plan.agent:
        theirs, ours = (
            "an agent with no name" if name is None else f"the agent {name!r}"
            for name in (run.requirements.agent, plan.agent)
        )
        error = UsageError(f"Run {run.id!r} belongs to {theirs}, and this is {ours}.")
        raise advised(error, _USE_THAT_AGENT)


def require_same_conditions(plan: Plan, run: Run, remedy: Sentence) -> None:
    """Refuse an agent that lacks a receipt's `where`, which is code and not in the journal."""
    for checks, _, requirements in _parts(plan, run):
        ours = _owed_by(checks)
        for owed in requirements.owed:
            if owed.conditions > ours.get(owed.tool, RequiredReceipt(owed.tool)).conditions:
                error = UsageError(
                    f"Run {run.id!r} owes a receipt of {owed.tool} that meets a condition, and "
                    f"this agent lacks that receipt({owed.tool}, where=...)."
                )
                raise advised(error, remedy)


def require_same_hooks(plan: Plan, run: Run) -> None:
    for _, names, requirements in _parts(plan, run):
        for name in (name for name in requirements.hooks if name not in names):
            error = UsageError(f"Run {run.id!r} has the hook {name}, and this agent lacks it.")
            raise advised(error, TAKE_OVER)


def require_compatible_agent(plan: Plan, run: Run) -> None:
    """Refuse an agent that needs `take_over=True`. `plan` is of the agent whose turn it is."""
    require_same_agent(plan, run)
    if run.kind == "final":
        return
    if (active := run.next_agent_and_rank[0]) not in (None, plan.agent, *plan.team.names):
        error = UsageError(
            f"Run {run.id!r} was handed to the agent {active!r}, to which this agent has no "
            "handoff."
        )
        raise advised(error, TAKE_OVER)
    require_same_hooks(plan, run)
    require_same_conditions(plan, run, TAKE_OVER)


def require_same_protocol(plan: Plan, run: Run) -> None:
    if run.is_bound_to_protocol and run.origin.protocol != plan.protocol.name:
        raise UsageError(
            f"Run {run.id!r} is in the middle of a turn on the {run.origin.protocol!r} protocol, "
            f"and this agent speaks {plan.protocol.name!r}. Use an agent that speaks that one."
        )


def require_task_files(plan: Plan, run: Run, remedy: Sentence) -> None:
    """Refuse an agent that lacks one of the run's task files, which may be an oversight.

    A file may be added, edited or renamed.
    """
    for name in missing_files(plan, run):
        known = f"Run {run.id!r} began with the task file {name!r}, which this agent lacks."
        raise advised(UsageError(known), remedy)


def require_compatible_tools(plan: Plan, run: Run, events: Mapping[str, CallEvent]) -> None:
    """Refuse an agent in which the tool of a call that may still start has changed."""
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
    for name, default in call.spec.defaults.items():
        if now.defaults.get(name, default) != default:
            return f"now has another default for {name!r}"
    if now.needs_approval and not (is_approved or call.spec.needs_approval):
        return "now needs an approval that nobody was asked for"
    return None
