"""The first record of a run, which is all that it takes over from an earlier one."""

from dataclasses import replace

from turnstate.errors import RunBusy, UsageError
from turnstate.protocols.values import clean_text
from turnstate.run.changes import require_same_task_machine
from turnstate.run.plan import Plan
from turnstate.run.records import Started
from turnstate.run.results import repair_request
from turnstate.run.state import Run

_LONGEST_RUN_ID = 200


def start_record(
    plan: Plan,
    prompt: str | None,
    earlier: Run | None,
    *,
    run_id: str,
    nonce: str,
    at: float,
    label: str | None,
) -> Started:
    protocol = plan.protocol
    opening = [] if prompt is None else [protocol.user_message(clean_text(prompt))]
    start = Started(
        at,
        run_id,
        nonce,
        protocol.name,
        plan.model,
        plan.machine.spec.name,
        prompt and clean_text(prompt),
        opening,
        label=label,
        task=plan.task.start() if plan.task else None,
    )
    if earlier is None:
        return start
    start = replace(
        start,
        after=earlier.id,
        container=earlier.container,
        done_once=[*earlier.done_once.values()],
    )
    if earlier.start.model == plan.model:
        start = replace(start, tuning=earlier.tuning)
    if prompt is not None:
        return replace(start, history=protocol.before_new_prompt(earlier.history) + opening)
    # A history that ends with an answer needs a user's word before the model can go on.
    if earlier.state in ("completed", "rejected") and earlier.verdict:
        problems = earlier.verdict.problems
        opening = [protocol.user_message(repair_request(problems) if problems else "Continue.")]
    require_same_task_machine(plan, earlier)
    if start.task:
        start = replace(start, task=replace(start.task, state=earlier.task_state))
    receipts = earlier.receipts(seen_by_model=True)
    return replace(start, history=earlier.history + opening, receipts=receipts)


def checked_run_id(run_id: object) -> str:
    if isinstance(run_id, str) and run_id.isprintable() and 0 < len(run_id) <= _LONGEST_RUN_ID:
        return run_id
    raise UsageError(f"A run id must be a string of 1 to {_LONGEST_RUN_ID} printable characters.")


def require_same_task(run: Run, prompt: str | None, after: str | None) -> None:
    if (run.start.prompt, run.start.after) != (prompt and clean_text(prompt), after):
        raise UsageError(
            f"Run {run.id!r} exists with another prompt or another after=. Choose a new "
            "run_id, and pass after= to continue its conversation."
        )


def require_final(run: Run) -> None:
    if run.state == "unknown_effect":
        raise UsageError(
            f"Run {run.id!r} has a call whose effect is not known, so its conversation cannot go "
            "on. Settle the call first, with resume(settle=...)."
        )
    if run.kind != "final":
        raise RunBusy(f"Run {run.id!r} has not ended. Wait for it, or resume it if it crashed.")
