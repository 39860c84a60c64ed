"""Refuse a person's edit that the task files forbid, so that it does not use up the approval."""

import time
from collections.abc import Sequence
from dataclasses import replace

from turnstate.driver.delegation import inner_runtime
from turnstate.driver.runtime import Runtime
from turnstate.journal.call_events import Decision, Edited
from turnstate.run.folding import fold
from turnstate.run.plan import Plan
from turnstate.run.policy import policy_for_inner_runs
from turnstate.run.resuming import has_taken, require_allowed_edit
from turnstate.run.state import Run


async def require_allowed_edits(
    runtime: Runtime, plan: Plan, run: Run, decisions: Sequence[Decision]
) -> None:
    """Put each edit to the rules before anything is recorded. `run` is an outermost run."""
    if edits := [x for x in decisions if isinstance(x.verdict, Edited) and not has_taken(run, x)]:
        run = replace(run, ledger=await runtime.store.ledger(run.start))
    for edit in edits:
        await _require_allowed(runtime, plan, run, edit)


async def _require_allowed(runtime: Runtime, plan: Plan, run: Run, edit: Decision) -> None:
    assert isinstance(edit.verdict, Edited)
    call = run.calls[edit.ref.path[0]]
    if not edit.ref.is_inner:
        require_allowed_edit(plan, run, call, edit.verdict, time.time())
    elif inner := inner_runtime(runtime, call):
        inner_run = fold(await runtime.store.read(call.inner_run_id))
        inner_run.ledger, inner_run.outer_tasks = run.ledger, run.tasks
        serving = inner.serving(inner_run)
        prepared = await serving.with_all_tools(await serving.connected())
        inner_plan = replace(prepared.plan, parent_policy=policy_for_inner_runs(plan, run))
        await _require_allowed(serving, inner_plan, inner_run, replace(edit, ref=edit.ref.inner()))
