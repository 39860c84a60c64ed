"""Drive the run of an agent that is another's tool. It is journaled in the outer run's store."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from turnstate.driver.runtime import Runtime
from turnstate.errors import RunBusy, UnknownRun, UsageError
from turnstate.logs import warn
from turnstate.run import events as e
from turnstate.run.call import Call
from turnstate.run.conversation import Opening
from turnstate.run.duty import require_same_duty
from turnstate.run.outcome import Outcome
from turnstate.run.plan import Plan
from turnstate.run.records import CallNoted, Held, Started, StopTrigger
from turnstate.run.resumption import checked_decisions
from turnstate.run.state import Run, fold

if TYPE_CHECKING:
    from turnstate.driver.session import Session

_RETRY_SECONDS = 0.2


@dataclass(frozen=True)
class Outer:
    """What an inner run has of the run that started it."""

    start: Started
    call: Call
    budget: e.Budget
    stopped: "asyncio.Future[StopTrigger]"


def _inner_runtime(outer: Runtime, call: Call) -> Runtime | None:
    inner = outer.inner.get(call.name)
    return inner and replace(inner, store=outer.store)


async def require_resumable(
    runtime: Runtime, plan: Plan, run: Run, event: e.Resume, *, take_over: bool
) -> None:
    """Raise whatever an inner run would raise, before its outer run has recorded anything."""
    decisions = checked_decisions(plan, run, event)
    for call in run.due:
        forward = decisions.get(call.id) if call.state == "held" else None
        if not ((forward or call.state == "running") and (inner := _inner_runtime(runtime, call))):
            continue
        try:
            summary = await inner.store.summary(call.inner_run_id)
            inner_run = fold(await inner.store.read(call.inner_run_id))
        except UnknownRun:
            continue
        if inner_run.kind != "final":
            inner_event = e.Resume(
                forward.forwarded if forward else (),
                inner.tools.late_news(inner_run),
                summary.is_tool_at_work,
            )
            prepared = await inner.with_all_tools(await inner.connected())
            if not take_over:
                require_same_duty(prepared.plan, inner_run)
            await require_resumable(
                inner, prepared.plan, inner_run, inner_event, take_over=take_over
            )


async def delegate(
    order: e.Delegate, runtime: Runtime, outer: Outer, open_session: Callable[[Runtime], "Session"]
) -> CallNoted:
    call = order.call
    while True:
        try:
            inner = _inner_runtime(runtime, call) or runtime.standing_in_for(
                fold(await runtime.store.read(call.inner_run_id))
            )
            run = await _advance(open_session(inner), order)
            # A doubt that a late result has just cleared up only needs another resume.
            if run.kind == "final" or run.waiting:
                return _news(call.id, run)
        except asyncio.CancelledError:
            return CallNoted(call.id, "interrupted", message="Its run was interrupted.")
        except RunBusy:
            # The inner run's lease can outlast the outer one's by a moment.
            if outer.stopped.done():
                order = replace(order, is_stopping=True)
        except UnknownRun:
            if order.is_stopping and all(held.state != "unknown" for held in call.held or ()):
                return CallNoted(call.id, "errored", message="It was stopped, and has no run.")
            return CallNoted(call.id, "interrupted", message="Its run has been deleted.")
        except UsageError as error:
            warn("inner_run_refused", error, run_id=outer.start.run_id, call_id=call.id)
            trigger = "held" if call.held and not order.is_stopping else "interrupted"
            return CallNoted(call.id, trigger, message=str(error), held=call.held)
        await asyncio.sleep(_RETRY_SECONDS)


async def _advance(session: "Session", order: e.Delegate) -> Run:
    call = order.call
    if order.is_stopping:
        run = await session.cancel(call.inner_run_id)
        verdicts = [x for x in call.forwarded if x.trigger not in ("approve", "deny")]
        is_news = run.kind != "final" and not all(map(run.has_taken, verdicts))
        return await session.resume(run.id, verdicts) if is_news else run
    # After a person's word that nothing happened, a run that is gone may begin again.
    if call.held is None or call.path[-1].trigger == "start":
        return await session.start(Opening([call.arguments["prompt"]]), call.inner_run_id, None)
    return await session.resume(call.inner_run_id, call.forwarded)


def _may_have_had_effects(run: Run) -> bool:
    wrote = any(x.effect != "read" and x.tries and x.state != "failed" for x in run.calls.values())
    replies = [replied.reply for attempt in run.attempts for replied in attempt.replies]
    return wrote or any(reply.server_items or reply.transport != "complete" for reply in replies)


def _news(call_id: str, run: Run) -> CallNoted:
    outcome: Outcome[Any] = Outcome(run)
    if outcome.ok:
        return CallNoted(call_id, "returned", outcome.output_json, usage=outcome.usage)
    if run.state == "cancelled" and not _may_have_had_effects(run):
        message = "The agent was stopped before it had changed anything."
        return CallNoted(call_id, "declined", message=message, usage=outcome.usage)
    if run.kind == "final":
        message = f"The agent did not complete its task ({run.state}). {outcome.explanation}"
        return CallNoted(call_id, "errored", message=message, usage=outcome.usage)
    held = [
        Held(call.id, call.state, call.opened, call.error, call.tries) for call in outcome.waiting
    ]
    return CallNoted(call_id, "held", usage=outcome.usage, held=held)
