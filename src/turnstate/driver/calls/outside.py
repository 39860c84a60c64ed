"""Results that come from outside: find their call, screen them, and keep those that come early."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from turnstate.driver.runtime import Runtime
from turnstate.errors import UnknownRun, UsageError
from turnstate.journal.call_events import Decision, Delivery
from turnstate.journal.call_refs import CallRef
from turnstate.journal.records import Posted
from turnstate.run.calls.waiting import events_for, has_taken
from turnstate.run.folding import fold
from turnstate.run.hooks import Hook
from turnstate.run.plan import Plan
from turnstate.run.state import Run
from turnstate.tools.declare import context_of
from turnstate.tools.hooks import after_call, brings_content


@dataclass(frozen=True)
class _Addressee:
    """The innermost run that a decision is for."""

    run: Run
    decision: Decision
    plan: Plan
    hooks: Sequence[Hook]

    @property
    def has_news(self) -> bool:
        """Raises `UsageError` if its call cannot take the decision."""
        return bool(events_for(self.run, [self.decision]).get(self.decision.ref.path[0]))


def are_deliveries(decisions: Sequence[Decision]) -> bool:
    return bool(decisions) and all(isinstance(x.verdict, Delivery) for x in decisions)


async def received(
    runtime: Runtime, run_id: str, decisions: Sequence[Decision], deps: Any
) -> tuple[str, Sequence[Decision]]:
    """The run to resume, and the decisions as they may be stored."""
    store = runtime.store
    # An inner agent's tool knows only the ids of its own run.
    while are_deliveries(decisions) and (await store.summary(run_id)).parent:
        start = fold((await store.read(run_id))[:1]).start
        outer_call = CallRef.parse(start.parent_call or "").path[0]
        run_id = str(start.parent)
        decisions = [replace(x, ref=x.ref.inside(outer_call)) for x in decisions]
    if any(brings_content(x.verdict) for x in decisions) and any(
        each.plan.hooks.at("after_call") for each in runtime.everyone()
    ):
        run = fold(await store.read(run_id))
        decisions = [await _screened(runtime, run, x, deps) for x in decisions]
    return run_id, decisions


async def _screened(runtime: Runtime, run: Run, decision: Decision, deps: Any) -> Decision:
    if not brings_content(decision.verdict) or has_taken(run, decision):
        return decision
    found = await _addressee(runtime, run, decision)
    if not (found.has_news and found.hooks):
        return decision
    call = found.run.calls[found.decision.ref.path[0]]
    context = context_of(found.plan, found.run, call, deps)
    return replace(decision, verdict=await after_call(found.hooks, call, decision.verdict, context))


async def _addressee(runtime: Runtime, run: Run, decision: Decision) -> _Addressee:
    store, hooks = runtime.store, list[Hook]()
    while True:
        serving, ref = runtime.serving(run), decision.ref
        hooks = serving.plan.hooks.then(hooks).at("after_call")
        call = run.calls.get(ref.path[0]) if ref.is_inner else None
        if call is None or call.name not in serving.inner:
            return _Addressee(run, decision, serving.plan, hooks)
        try:
            run, runtime = fold(await store.read(call.inner_run_id)), serving.inner[call.name]
        except UnknownRun:
            return _Addressee(run, decision, serving.plan, hooks)
        decision = replace(decision, ref=ref.inner())


async def post(runtime: Runtime, run_id: str, deliveries: Sequence[Decision]) -> None:
    """For a run that someone is driving. Of two results for one call, the first stands."""
    run = fold(await runtime.store.read(run_id))
    new = [x for x in deliveries if (await _addressee(runtime, run, x)).has_news]
    for delivery in new:
        letter_id = f"result {run.start.nonce} {'/'.join(delivery.ref.path)}"
        await runtime.store.post(run_id, letter_id, Posted(delivery))


async def posted(runtime: Runtime, run: Run) -> list[Decision]:
    """Those that the run can take now. Any that has lost its use is thrown away."""
    usable = []
    for letter_id, letter in (await runtime.store.inbox(run.id)).items():
        if not isinstance(letter, Posted):
            continue
        delivery = letter.decision
        if not await _is_of_use(runtime, run, delivery):
            await runtime.store.discard(letter_id)
        elif not delivery.ref.is_inner or run.calls[delivery.ref.path[0]].state == "held":
            usable.append(delivery)
    return usable


async def _is_of_use(runtime: Runtime, run: Run, delivery: Decision) -> bool:
    try:
        is_open = run.kind != "final" and not has_taken(run, delivery)
        return is_open and (await _addressee(runtime, run, delivery)).has_news
    except UsageError:
        return False
