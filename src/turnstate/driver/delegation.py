"""Drive the run of an agent that is another's tool, and check a resume down through such runs.

An inner run is journaled in the outer run's store.
"""

import asyncio
import time
import typing
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from turnstate.conversation.opening import Opening
from turnstate.driver.agent_tool import AgentTool
from turnstate.driver.creation import Parent, RunRequest
from turnstate.driver.runtime import Runtime
from turnstate.errors import RunBusy, UnknownRun, UsageError
from turnstate.journal import call_events as c
from turnstate.journal.call_events import Decision, Edited
from turnstate.journal.ledger import Ledger
from turnstate.outcome.explanation import explain_run
from turnstate.outcome.outcome import Outcome
from turnstate.run import effects as fx
from turnstate.run import events as e
from turnstate.run.call import Call
from turnstate.run.folding import fold
from turnstate.run.ledger import accounts_of, waits_inside
from turnstate.run.plan import Plan
from turnstate.run.policy import policy_for_inner_runs
from turnstate.run.requirements import TAKE_OVER, require_compatible_agent, require_task_files
from turnstate.run.resuming import checked_events, has_taken, require_allowed_edit
from turnstate.run.state import Run
from turnstate.support.logs import warn
from turnstate.support.waiters import until_any


class InnerOwner(typing.Protocol):
    """What an outer run needs of the owner of an inner one."""

    async def start(self, request: RunRequest, /) -> Run: ...

    async def resume(self, run_id: str, decisions: Sequence[c.Decision], /) -> Run: ...

    async def cancel(self, run_id: str, /) -> Run: ...


def inner_runtime(outer: Runtime, call: Call) -> Runtime | None:
    inner = outer.inner.get(call.name)
    return inner and replace(inner, store=outer.store, is_unattended=outer.is_unattended)


async def require_resumable(
    runtime: Runtime, plan: Plan, run: Run, event: e.Resume, *, take_over: bool, must_go_on: bool
) -> None:
    """Raise whatever an inner run would raise, before its outer run has recorded anything.

    A run whose task file is gone can start no call. So it goes on only if something depends on
    that, such as a denial or a later message, and never with an approval.
    """
    events = checked_events(plan, run, event)
    approves = any(isinstance(x.verdict, c.Approved | c.Edited) for x in event.decisions)
    must_go_on = not approves and (must_go_on or bool(event.decisions or run.stopping))
    if run.kind != "final" and not (take_over or must_go_on):
        require_task_files(plan, run, TAKE_OVER)
    for call in run.due:
        forward = found if isinstance(found := events.get(call.id), c.Forwarded) else None
        if not ((forward or call.state == "running") and (inner := inner_runtime(runtime, call))):
            continue
        try:
            summary = await inner.store.summary(call.inner_run_id)
            inner_run = fold(await inner.store.read(call.inner_run_id))
        except UnknownRun:
            continue
        if inner_run.kind != "final":
            decisions = forward.decisions if forward else ()
            inner_event = e.Resume(
                [x for x in decisions if not _is_overtaken(x, call, inner_run)],
                inner.tools.late_news(inner_run),
                summary.is_tool_at_work,
            )
            serving = inner.serving(inner_run)
            prepared = await serving.with_all_tools(await serving.connected())
            if not take_over:
                require_compatible_agent(prepared.plan, inner_run)
            await require_resumable(
                serving,
                prepared.plan,
                inner_run,
                inner_event,
                take_over=take_over,
                must_go_on=must_go_on,
            )


def _is_overtaken(decision: Decision, call: Call, inner_run: Run) -> bool:
    """Whether the decision answers a wait that the outer run shows, and the inner one has left.

    A process that has lost the outer run can still move the inner one. To refuse such a decision
    would keep the outer run from ever learning of that.
    """

    def is_among(waits: Sequence[c.Wait]) -> bool:
        return any(x.ref == decision.ref and x.state in decision.answers for x in waits)

    return is_among(call.internal.inner_waits or ()) and not is_among(inner_run.waits)


async def delegate(
    runtime: Runtime, parent: Parent, owner_for: Callable[[Runtime], InnerOwner]
) -> c.CallEvent:
    order, call = parent.order, parent.order.call
    while True:
        try:
            inner = inner_runtime(runtime, call) or runtime.standing_in_for(
                fold(await runtime.store.read(call.inner_run_id))
            )
            owner = owner_for(replace(inner, outer_hooks=order.parent_policy.hooks))
            run = await _advance(owner, order, runtime.toolbox.local.get(call.name))
            # A doubt that a late result has just cleared up only needs another resume.
            if run.kind == "final" or run.waiting:
                ledger = await inner.store.ledger(run.start) if run.has_server_work else Ledger()
                return _event_of(call.id, run, ledger)
        except asyncio.CancelledError:
            return c.Interrupted(call.id, "Its run was interrupted.")
        except RunBusy:
            # The inner run's lease can outlast the outer one's by a moment.
            if parent.stopped.done():
                order = replace(order, is_stopping=True)
        except UnknownRun:
            waits = call.internal.inner_waits or ()
            if order.is_stopping and all(x.state in c.AWAITING_A_PERSON for x in waits):
                return c.Errored(call.id, "It was stopped, and has no run.")
            return c.Interrupted(call.id, "Its run is not in the store, and may have been deleted.")
        except UsageError as error:
            warn("inner_run_refused", error, run_id=parent.start.run_id, call_id=call.id)
            if call.internal.inner_waits and not order.is_stopping:
                return c.InnerWaits(call.id, str(error), waits=call.internal.inner_waits)
            return c.Interrupted(call.id, str(error))
        is_free = runtime.store.until(
            parent.start.conversation_id, lambda runs: not runs.has_owner(call.inner_run_id)
        )
        await until_any(is_free, unless=None if order.is_stopping else parent.stopped)


async def _advance(owner: InnerOwner, order: fx.Delegate, tool: object) -> Run:
    call = order.call
    if order.is_stopping:
        run = await owner.cancel(call.inner_run_id)
        verdicts = [x for x in call.internal.forwarded if x.answers != c.AWAITING_A_PERSON]
        is_news = run.kind != "final" and not all(has_taken(run, x) for x in verdicts)
        return await owner.resume(run.id, verdicts) if is_news else run
    # After a person's word that nothing happened, a run that is gone may begin again.
    if call.internal.inner_waits is None or call.path[-1].trigger == "start":
        if not isinstance(tool, AgentTool):
            raise UsageError(f"{call.name} was an agent and no longer is.")
        return await owner.start(RunRequest(Opening([tool.prompt_for(call)]), call.inner_run_id))
    return await owner.resume(call.inner_run_id, call.internal.forwarded)


def _may_have_had_effects(run: Run) -> bool:
    wrote = any(x.effect != "read" and x.tries and x.state != "failed" for x in run.calls.values())
    replies = [replied.reply for attempt in run.attempts for replied in attempt.replies]
    return wrote or any(reply.server_items or reply.transport != "complete" for reply in replies)


def _event_of(call_id: str, run: Run, ledger: Ledger) -> c.CallEvent:
    outcome: Outcome[Any] = Outcome(run)
    used: dict[str, Any] = {"usage": outcome.usage, "usage_by_model": outcome.usage_by_model}
    if run.kind == "final" and not waits_inside(run.id, ledger):
        used["notices"] = run.task.notices
    if outcome.ok:
        return c.Returned(call_id, outcome.output_json, **used)
    if run.kind != "final":
        return c.InnerWaits(call_id, waits=run.blocking_waits, **used)
    # Told of an error, the outer model would ask again, and the server would write again.
    if waits := waits_inside(run.id, ledger):
        return c.InnerWaits(call_id, waits=waits, **used)
    if run.state == "cancelled" and not _may_have_had_effects(run):
        return c.Declined(call_id, "The agent was stopped before it had changed anything.", **used)
    on_server = (x for x in ledger.entries() if x.server_id and x.is_write and run.id in x.tasks)
    ending = f"The agent did not complete its task ({run.state})."
    message = " ".join([ending, explain_run(run, None, for_model=True), *accounts_of(on_server)])
    return c.Errored(call_id, message, **used)


async def require_allowed_edits(
    runtime: Runtime, plan: Plan, run: Run, decisions: Sequence[Decision]
) -> None:
    """Refuse an edit that the task files forbid, so that it does not use up the approval.

    Nothing has been recorded yet. `run` is an outermost run.
    """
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
