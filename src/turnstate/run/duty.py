"""Whose run it is and which receipts it owes, and what follows when another agent takes it up."""

from collections import Counter
from collections.abc import Iterator, Sequence

from turnstate.errors import UsageError
from turnstate.journal.beginnings import Duty, Owed
from turnstate.journal.records import Started
from turnstate.run.answer.acceptance import Check, ReceiptCheck
from turnstate.run.plan import Plan
from turnstate.run.resuming.compatibility import require_holder
from turnstate.run.state import Run


def _owed_by(all_checks: Sequence[Check]) -> dict[str, Owed]:
    checks = [check for check in all_checks if isinstance(check, ReceiptCheck)]
    conditions = Counter(check.tool for check in checks if check.where)
    return {x.tool: Owed(x.tool, x.on_server, conditions[x.tool]) for x in checks}


def _still_owed(checks: Sequence[Check], earlier: Duty | None) -> list[Owed]:
    before = {x.tool: Owed(x.tool, x.on_server) for x in earlier.owed} if earlier else {}
    return list((before | _owed_by(checks)).values())


def duty_of(plan: Plan, earlier: Duty | None, *, has_deps: bool) -> Duty:
    """What was owed `earlier` stays owed."""
    earlier, team, holders = earlier or Duty(), plan.team, None
    if plan.holder:
        owed = _still_owed(team.holders_checks, _holders(plan, earlier))
        holders = Duty(plan.holder, owed, hooks=[*team.holders_hook_names])
    owed = _still_owed(plan.done_when, earlier)
    return Duty(plan.agent, owed, has_deps or earlier.has_deps, [*team.hook_names], holders)


def _holders(plan: Plan, duty: Duty) -> Duty | None:
    return duty.holders if duty.holders and duty.holders.agent == plan.holder else None


def _parts(plan: Plan, run: Run) -> Iterator[tuple[Sequence[Check], Sequence[str], Duty]]:
    """The checks and the hooks of the first agent, and of the holder, each with its duty."""
    duty, team = run.duty or Duty(), plan.team
    yield plan.done_when, team.hook_names, duty
    yield team.holders_checks, team.holders_hook_names, _holders(plan, duty) or Duty()


def checks_for(plan: Plan, run: Run) -> Iterator[Check]:
    """The agent's own checks, and one for each receipt that the run owes besides."""
    for checks, _, duty in _parts(plan, run):
        yield from checks
        inherited = (x for x in duty.owed if x.tool not in _owed_by(checks))
        yield from (ReceiptCheck(x.tool, None, None, x.on_server) for x in inherited)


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
    for checks, _, duty in _parts(plan, run):
        for owed in duty.owed:
            if owed.conditions > _owed_by(checks).get(owed.tool, Owed(owed.tool)).conditions:
                raise UsageError(
                    f"Run {run.id!r} owes a receipt of {owed.tool} that meets a condition, and "
                    f"this agent lacks that receipt({owed.tool}, where=...). Add it, or {remedy}."
                )


def require_same_hooks(plan: Plan, run: Run) -> None:
    for _, names, duty in _parts(plan, run):
        for name in (name for name in duty.hooks if name not in names):
            raise UsageError(
                f"Run {run.id!r} has the hook {name}, and this agent lacks it. Add it, or resume "
                "with take_over=True (--take-over on the command line) to go on without it."
            )


def require_same_duty(plan: Plan, run: Run) -> None:
    """What only `take_over=True` lets pass. `plan` is that of the agent whose turn it is."""
    require_same_agent(plan, run)
    if run.kind != "final":
        require_holder(plan, run)
        require_same_hooks(plan, run)
        require_same_conditions(plan, run, "pass take_over=True, and any receipt will do")
