"""Whose run it is and which receipts it owes, and what follows when another agent takes it up."""

from collections import Counter

from turnstate.errors import UsageError
from turnstate.journal.beginnings import Duty, Owed
from turnstate.journal.records import Started
from turnstate.run.answer.acceptance import Check, ReceiptCheck
from turnstate.run.plan import Plan
from turnstate.run.resuming.compatibility import require_holder
from turnstate.run.state import Run


def _owed_by(plan: Plan) -> dict[str, Owed]:
    checks = [check for check in plan.done_when if isinstance(check, ReceiptCheck)]
    conditions = Counter(check.tool for check in checks if check.where)
    return {x.tool: Owed(x.tool, x.on_server, conditions[x.tool]) for x in checks}


def duty_of(plan: Plan, earlier: Duty | None, *, has_deps: bool) -> Duty:
    """What was owed `earlier` stays owed."""
    earlier = earlier or Duty()
    owed = {x.tool: Owed(x.tool, x.on_server) for x in earlier.owed} | _owed_by(plan)
    return Duty(plan.agent, list(owed.values()), has_deps or earlier.has_deps)


def checks_for(plan: Plan, run: Run) -> list[Check]:
    """The agent's own checks, and one for each receipt that the run owes besides."""
    own, owed = _owed_by(plan), run.duty.owed if run.duty else ()
    inherited = (ReceiptCheck(x.tool, None, None, x.on_server) for x in owed if x.tool not in own)
    return [*plan.done_when, *inherited, *plan.team.holders_checks]


def may_take_in(run: Run, message: Started) -> bool:
    """Whether the run owes all that the message's own run would, so that its outcome will do."""
    ours, theirs = run.duty or Duty(), message.duty or Duty()
    tasks = [([x.name for x in start.tasks], start.given) for start in (run.start, message)]
    owed = {(x.tool, x.conditions) for x in ours.owed}
    owes_as_much = all((x.tool, x.conditions) in owed for x in theirs.owed) and tasks[0] == tasks[1]
    return run.start.is_chat and ours.agent == theirs.agent and owes_as_much


def require_same_agent(plan: Plan, run: Run) -> None:
    if run.duty and run.duty.agent != plan.agent:
        theirs, ours = (
            "an agent with no name" if name is None else f"the agent {name!r}"
            for name in (run.duty.agent, plan.agent)
        )
        raise UsageError(
            f"Run {run.id!r} belongs to {theirs}, and this is {ours}. Use that agent, or resume "
            "with take_over=True (--take-over on the command line)."
        )


def require_same_conditions(plan: Plan, run: Run, remedy: str) -> None:
    """A receipt's `where` is code, and so cannot be taken from the journal."""
    own = _owed_by(plan)
    for owed in run.duty.owed if run.duty else ():
        if owed.conditions > own.get(owed.tool, Owed(owed.tool)).conditions:
            raise UsageError(
                f"Run {run.id!r} owes a receipt of {owed.tool} that meets a condition, and this "
                f"agent lacks that receipt({owed.tool}, where=...). Add it, or {remedy}."
            )


def require_same_duty(plan: Plan, run: Run) -> None:
    """What only `take_over=True` lets pass."""
    require_same_agent(plan, run)
    if run.kind != "final":
        require_holder(plan, run)
        require_same_conditions(plan, run, "pass take_over=True, and any receipt will do")
