"""What a run takes over from the one before it."""

from dataclasses import replace

from turnstate.conversation.phrases import repair_request
from turnstate.conversation.view import View, items_before
from turnstate.errors import RunBusy, UsageError
from turnstate.journal.beginnings import Duty, Inheritance
from turnstate.journal.records import Started
from turnstate.protocols.history.normalising import CARRY_ON
from turnstate.protocols.history.translation import Origin
from turnstate.protocols.server_state import Anchor
from turnstate.run.duty import duty_of, require_same_agent, require_same_conditions
from turnstate.run.folding import latest_at_work
from turnstate.run.plan import Plan
from turnstate.run.resuming.compatibility import require_task_files
from turnstate.run.state import Run

_ANSWERED = ("completed", "rejected", "awaiting_user")


def inheritance(plan: Plan, start: Started, earlier: Run | None) -> tuple[Inheritance | None, Duty]:
    """With the duty that the new run then has."""
    if earlier is None:
        return None, duty_of(plan, start.duty, has_deps=False)
    latest, has_prompt = latest_at_work(earlier), bool(start.parts)
    # The prompt of a run that ended in the line is as new as this run's own.
    is_asked_anew = has_prompt or earlier.awaits_turn
    is_same_task = not is_asked_anew or (_can_go_on(plan, latest) and _is_open(plan, latest))
    anchor = _reusable_anchor(latest, is_asked_anew)
    inherited = Inheritance(
        earlier.id,
        None if has_prompt else _nudge(earlier),
        is_same_task,
        container=latest.container,
        tuning=latest.tuning,
        anchor=anchor,
        is_ahead_of_anchor=bool(anchor) and earlier.is_ahead_of_anchor,
        origin=None if latest.origin == Origin(start.protocol, start.model) else latest.origin,
        holder=holder_after(plan, earlier),
        earlier=earlier,
    )
    has_deps = bool(start.duty and start.duty.has_deps)
    duty = duty_of(plan, latest.duty if is_same_task else start.duty, has_deps=has_deps)
    return inherited, replace(duty, has_deps=has_deps) if is_asked_anew else duty


def holder_after(plan: Plan, earlier: Run | None) -> str | None:
    """An agent that was handed the conversation keeps it, for as long as the same one is asked."""
    if earlier is None or (latest := latest_at_work(earlier)).holder not in plan.team.names:
        return None
    return latest.holder if latest.duty and latest.duty.agent == plan.agent else None


def with_own_copy(start: Started) -> Started:
    """For a store that does not hold the earlier run."""
    assert start.inherited
    earlier: Run = start.inherited.earlier
    latest, is_same_task = latest_at_work(earlier), start.inherited.is_same_task
    inherited = replace(
        start.inherited,
        receipts=latest.receipts(seen_by_model=True) if is_same_task else [],
        task=latest.task_id if is_same_task else None,
        ledger=earlier.ledger,
        earlier=None,
    )
    origin = latest.origin
    history = items_before(earlier, origin, has_prompt=bool(start.parts))
    return replace(start, history=history, inherited=inherited)


def _is_open(plan: Plan, run: Run) -> bool:
    """Whether the next message carries the run's task on.

    One that broke off stays open only while that cannot make a different request pass for done.
    """
    if _has_caused_doubt(run):
        return False
    if run.state in _ANSWERED or not run.start.is_chat:
        return run.state == "awaiting_user"
    if run.unknown_server_writes() or any(x.effect != "read" for x in run.own_receipts()):
        return False
    owed = {owed.tool for owed in run.duty.owed} if run.duty else set()
    lacks_receipt = not owed <= {receipt.name for receipt in run.receipts()}
    machines = plan.policy.tasks if plan.policy else ()
    return lacks_receipt or any(
        not machine.is_done_in(run.task_states.get(machine.name, {}).values())
        for machine in machines
        if machine.spec.states and machine.name not in plan.team.unowed_tasks
    )


def _has_caused_doubt(run: Run) -> bool:
    """Whether a call of the run's task has left a state in doubt, so that it can never be done."""
    if not run.state_doubts:
        return False
    moves = (move for each in run.at_this_task() for move in each.task_path)
    calls = (call_id for each in run.at_this_task() for call_id in each.calls)
    return any(move.dest is None for move in moves) or not run.state_doubts.keys().isdisjoint(calls)


def _can_go_on(plan: Plan, run: Run) -> bool:
    """A changed agent begins a new task, so that no deployment can block a conversation."""
    try:
        require_same_agent(plan, run)
        _require_same_task(plan, run)
    except UsageError:
        return False
    return True


def _require_same_task(plan: Plan, run: Run) -> None:
    require_task_files(plan, run, "give a prompt, which begins a new task")
    require_same_conditions(plan, run, "give a prompt, which begins a new task")


def _reusable_anchor(run: Run, has_prompt: bool) -> Anchor | None:
    if not (run.anchor and run.anchor.can_branch):
        return None
    view = View(run)
    is_unaltered = items_before(run, run.origin, has_prompt=has_prompt) == view.items()
    return view.located(run.anchor) if is_unaltered else None


def _nudge(earlier: Run) -> str | None:
    """A history that ends with an answer needs a user's word before the model can go on."""
    if earlier.state not in _ANSWERED or not earlier.verdict:
        return None
    return repair_request(problems) if (problems := earlier.verdict.problems) else CARRY_ON


def require_continuable(plan: Plan, earlier: Run, *, has_prompt: bool) -> None:
    """Everything that can refuse an `after=`, asked before the earlier run is touched."""
    if earlier.start.is_blocked and not has_prompt:
        raise UsageError(f"The prompt of run {earlier.id!r} was blocked. Give another one.")
    if not (has_prompt or earlier.awaits_turn):
        _require_same_task(plan, earlier)
        _require_server_writes_settled(earlier)
    if earlier.state != "awaiting_approval" or any(
        x.state == "awaiting_result" for x in earlier.waits
    ):
        require_final(earlier)
    elif earlier.start.parent:
        raise UsageError(f"Run {earlier.id!r} is part of {earlier.start.parent!r}. Use that one.")
    else:
        # To go on from a waiting run is to deny its calls, which is its own agent's business.
        require_same_agent(plan, earlier)


def _require_server_writes_settled(earlier: Run) -> None:
    """The same task could otherwise repeat such a write, or complete without it."""
    for entry in earlier.ledger.started.values():
        if entry.server_id and entry.tasks == earlier.tasks:
            raise UsageError(
                f"The server ran {entry.name} in the task of run {earlier.id!r}, and its effect is "
                f"not known. Settle it first, with resume(settle={{{entry.call_id!r}: ...}})."
            )


def require_final(run: Run) -> None:
    if run.state == "unknown_effect":
        raise UsageError(
            f"Run {run.id!r} has a call whose effect is not known, so its conversation cannot go "
            "on. Settle the call first, with resume(settle=...)."
        )
    if any(wait.state == "awaiting_result" for wait in run.waits):
        raise RunBusy(f"Run {run.id!r} waits for a result. Pass it with resume(results=...).")
    if run.kind != "final":
        raise RunBusy(f"Run {run.id!r} has not ended. Wait for it, or resume it if it crashed.")
