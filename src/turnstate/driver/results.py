"""Results that reach a run by another way than its own call: delivered, settled or late."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from turnstate.conversation.opening import Opening
from turnstate.driver.presence import presence_in
from turnstate.driver.runtime import Runtime
from turnstate.errors import RunBusy, StoreError, UnknownRun, UsageError
from turnstate.journal import call_events as c
from turnstate.journal.call_events import BEFORE_REASON, CallRef, Decision, Delivery, Returned
from turnstate.journal.ledger import Entry, Ledger
from turnstate.journal.records import Posted
from turnstate.run import events as e
from turnstate.run.call import Call, as_call, wait_for_server
from turnstate.run.events import Event, Waited
from turnstate.run.folding import fold
from turnstate.run.ledger import Doubted, entry_meant_by, require_same_result, settled
from turnstate.run.plan import Hook
from turnstate.run.requirements import require_compatible_agent
from turnstate.run.resuming import events_for, has_taken
from turnstate.run.state import Run
from turnstate.store.base import Lease, LedgerMoved, Posting, Store
from turnstate.support.logs import warn
from turnstate.tools.declare import Context, context_of
from turnstate.tools.hooks import E, after_call, brings_content, deadline_in, on_prompt
from turnstate.tools.results import flaw_in_result


@dataclass(frozen=True)
class _Addressee:
    """The innermost run that a decision is for."""

    run: Run
    decision: Decision
    runtime: Runtime
    hooks: Sequence[Hook]

    @property
    def has_news(self) -> bool:
        """Raises `UsageError` if its call cannot take the decision."""
        return bool(events_for(self.run, [self.decision]).get(self.decision.ref.path[0]))


def are_deliveries(decisions: Sequence[Decision]) -> bool:
    return bool(decisions) and all(isinstance(x.verdict, Delivery) for x in decisions)


def early_for_inner_runs(run: Run, decisions: Sequence[Decision]) -> list[Decision]:
    """Return the results for inner runs that the run does not know to be waiting."""
    at_work = [call.id for call in run.unended.values() if call.state != "held"]
    return [
        x for x in decisions if x.ref.is_inner and are_deliveries([x]) and x.ref.path[0] in at_work
    ]


async def received(
    runtime: Runtime, run_id: str, decisions: Sequence[Decision], deps: Any, *, take_over: bool
) -> tuple[str, Sequence[Decision]]:
    """Return the run to resume, and the decisions as they may be stored."""
    store = runtime.store
    # An inner agent's tool knows only the ids of its own run.
    while are_deliveries(decisions) and (await store.summary(run_id)).parent:
        start = fold((await store.read(run_id))[:1]).start
        outer_call = CallRef.parse(start.parent_call or "").path[0]
        run_id = str(start.parent)
        decisions = [replace(x, ref=x.ref.inside(outer_call)) for x in decisions]
    decisions = [await _with_screened_reason(runtime, run_id, x, deps) for x in decisions]
    has_settlements = any("unknown" in decision.answers for decision in decisions)
    if has_settlements or any(brings_content(x.verdict) for x in decisions):
        run = fold(await store.read(run_id))
        # Another agent would lack the hooks, and its result may be stored before any other check.
        if not take_over:
            require_compatible_agent(runtime.serving(run).plan, run)
        if has_settlements:
            screen = partial(_screened_for_ledger, runtime, run, deps)
            decisions = await settle_in_ledger(runtime, run, decisions, screen)
        decisions = [
            await _screened(runtime, run, x, deps)
            for x in decisions
            if not await _was_taken_inside(runtime, run, x)
        ]
    return run_id, decisions


async def _with_screened_reason(
    runtime: Runtime, run_id: str, decision: Decision, deps: Any
) -> Decision:
    """Put the reason for a denial to `on_prompt`. If that blocks it, the denial has none."""
    denial = decision.verdict
    if not (isinstance(denial, c.Denied) and denial.message):
        return decision
    run = fold(await runtime.store.read(run_id))
    context = Context(deps, run_id, "", "", run.start.conversation_id)
    reason = Opening([denial.message.removeprefix(BEFORE_REASON)])
    passed = (await on_prompt(runtime.serving(run).plan, reason, context)).prompt
    return replace(decision, verdict=replace(denial, message=passed and BEFORE_REASON + passed))


async def _was_taken_inside(runtime: Runtime, run: Run, decision: Decision) -> bool:
    """Return whether an inner run has had the result from its own inbox."""
    if not (decision.ref.is_inner and are_deliveries([decision])) or _waits_for(run, decision):
        return False
    found = await _addressee(runtime, run, decision)
    return has_taken(found.run, found.decision)


def _waits_for(run: Run, delivery: Decision) -> bool:
    """Then it must be passed down even if the inner run has it, or the run would never go on."""
    return any(wait.ref.path == delivery.ref.path for wait in run.waits)


def _is_needed(run: Run, delivery: Decision, addressee: _Addressee) -> bool:
    """Whatever is needed will be recorded, and so must pass the hooks first."""
    return addressee.has_news or _waits_for(run, delivery)


async def _screened(runtime: Runtime, run: Run, decision: Decision, deps: Any) -> Decision:
    if not brings_content(decision.verdict) or has_taken(run, decision):
        return decision
    found = await _addressee(runtime, run, decision)
    is_checked = isinstance(decision.verdict, c.WithResult) or found.hooks
    call = found.run.calls.get(found.decision.ref.path[0])
    if not (is_checked and _is_needed(run, decision, found) and call):
        return decision
    await _require_fitting([found.runtime], call.name, decision)
    if not found.hooks:
        return decision
    verdict = await _after_hooks(runtime, run, found, call, decision.verdict, deps)
    return replace(decision, verdict=verdict)


async def _screened_for_ledger(
    runtime: Runtime, run: Run, deps: Any, entry: Entry, verdict: c.FoundApplied
) -> c.FoundApplied:
    """Facts and repeated calls pass such a result on, so it is checked like any other."""
    agents = [agent for depth, agent in runtime.at_each_depth() if depth < len(entry.tasks)]
    decision = Decision(CallRef((entry.call_id,)), verdict)
    if entry.server_id is not None:
        return verdict
    await _require_fitting(agents[::-1], entry.name, decision)
    owners = [runtime, *[x for x in agents if entry.name in x.toolbox.local]]
    hooks = [*dict.fromkeys(x for owner in owners[::-1] for x in owner.plan.hooks.at("after_call"))]
    call = as_call(wait_for_server(entry.id, entry.name, entry.content.arguments))
    call.idempotency_key = entry.id
    found = _Addressee(run, decision, runtime, hooks)
    return await _after_hooks(runtime, run, found, call, verdict, deps) if hooks else verdict


async def _after_hooks(
    runtime: Runtime, run: Run, found: _Addressee, call: Call, verdict: E, deps: Any
) -> E:
    if deps is None and any(hook.may_read_deps for hook in found.hooks):
        runtime.require_deps(run)
    found.run.ledger = await runtime.store.ledger(run.start)
    context = context_of(found.runtime.plan, found.run, call, deps)
    deadline = deadline_in(runtime.plan.limits.seconds)
    return await after_call(found.hooks, call, verdict, context, deadline)


async def _require_fitting(agents: Sequence[Runtime], name: str, decision: Decision) -> None:
    """Refuse a result that the tool could not have returned, before it earns a receipt."""
    verdict = decision.verdict
    if not isinstance(verdict, c.WithResult) or (verdict.result is None and verdict.note):
        return
    for agent in agents:
        box = agent.toolbox
        tools = box.local if name in box.local or not box.sources else await box.all_tools()
        if name in tools:
            if flaw := flaw_in_result(tools[name], verdict, agent.plan.limits.result_bytes):
                raise UsageError(
                    f"The result for call {decision.ref} ({name}) is not taken: {flaw}"
                )
            return


async def _addressee(runtime: Runtime, run: Run, decision: Decision) -> _Addressee:
    store, hooks = runtime.store, list[Hook]()
    while True:
        serving, ref = runtime.serving(run), decision.ref
        hooks = serving.plan.hooks.then(hooks).at("after_call")
        call = run.calls.get(ref.path[0]) if ref.is_inner else None
        if call is None or call.name not in serving.inner:
            return _Addressee(run, decision, serving, hooks)
        try:
            inner = fold(await store.read(call.inner_run_id))
        except UnknownRun:
            return _Addressee(run, decision, serving, hooks)
        inner.outer_tasks = run.tasks
        run, runtime = inner, serving.inner[call.name]
        decision = replace(decision, ref=ref.inner())


async def post(runtime: Runtime, run_id: str, deliveries: Sequence[Decision]) -> None:
    """Leave results with a run that someone is driving. Of two for one call, the first stands."""
    run = fold(await runtime.store.read(run_id))
    found = [(delivery, await _addressee(runtime, run, delivery)) for delivery in deliveries]
    for delivery, addressee in [pair for pair in found if pair[1].has_news]:
        await runtime.store.post(
            run_id, letter_id := _letter_id(run, delivery.ref), Posted(delivery)
        )
        first = (await runtime.store.inbox(run_id)).get(letter_id, Posted(delivery))
        assert isinstance(first, Posted)
        if type(first.decision.verdict) is not type(delivery.verdict):
            raise UsageError(f"Call {delivery.ref} was given both a result and an error.")
        # The outer run's letter wakes it. An inner run looks in its own inbox before a new try.
        if (inner := addressee.run) is not run:
            own = replace(first.decision, ref=addressee.decision.ref)
            await runtime.store.post(inner.id, _letter_id(inner, own.ref), Posted(own))


def _letter_id(run: Run, ref: CallRef) -> str:
    return f"result {run.start.nonce} {'/'.join(ref.path)}"


async def result_in_place_of(store: Store, run: Run, event: Event) -> Event:
    """Return a result that has come, in place of a new try or a reconciler's denial."""
    kinds = c.Interrupted | c.Declined | c.FoundNotApplied | c.FoundNothing | c.WasDeferred | Waited
    if not (
        isinstance(event, kinds) and event.call_id and run.calls[event.call_id].may_take_result
    ):
        return event
    letter = (await store.inbox(run.id)).get(_letter_id(run, CallRef((event.call_id,))))
    is_result = isinstance(letter, Posted) and isinstance(letter.decision.verdict, c.Delivered)
    return letter.decision.verdict if isinstance(letter, Posted) and is_result else event


async def posted(runtime: Runtime, run: Run) -> list[Decision]:
    """Return the posted results that the run can take now, and discard those of no more use."""
    usable = []
    for letter_id, letter in (await runtime.store.inbox(run.id)).items():
        if not isinstance(letter, Posted):
            continue
        delivery = letter.decision
        if not await _is_of_use(runtime, run, delivery):
            # Once it has been let go, the run may have gone on to the call that this is for.
            with suppress(UnknownRun):
                if not await _is_of_use(runtime, fold(await runtime.store.read(run.id)), delivery):
                    await runtime.store.discard(letter_id)
        elif not delivery.ref.is_inner or run.calls[delivery.ref.path[0]].state == "held":
            usable.append(delivery)
    return usable


async def _is_of_use(runtime: Runtime, run: Run, delivery: Decision) -> bool:
    try:
        if run.kind == "final" or has_taken(run, delivery):
            return False
        return _is_needed(run, delivery, await _addressee(runtime, run, delivery))
    except UsageError:
        return False


Screen = Callable[[Entry, c.FoundApplied], Awaitable[c.FoundApplied]]


async def settle_in_ledger(
    runtime: Runtime, run: Run, decisions: Sequence[c.Decision], screen: Screen
) -> list[c.Decision]:
    """Enter all such settlements or none. Returns the decisions that are for the run itself."""
    while True:
        run.ledger = ledger = seen = await runtime.store.ledger(run.start)
        doubted, others = cache(partial(_causes_of_doubt, runtime, seen)), []
        for decision in decisions:
            verdict, entry = decision.verdict, entry_meant_by(decision, run)
            new = entry and settled(entry, verdict, doubted)
            if new is None:
                others.append(decision)
            if entry and new and new is not entry:
                if isinstance(verdict, c.FoundApplied) and verdict.result is not None:
                    new = settled(entry, await screen(entry, verdict), doubted) or new
                if new.id not in _causes_of_doubt(runtime, ledger.with_change(new)):
                    new = replace(new, cleared_at=time.time())
                ledger = ledger.with_change(new)
            elif entry and not _may_change_results(runtime):
                require_same_result(entry, verdict, run)
        with suppress(LedgerMoved):
            if ledger is not seen:
                await runtime.store.amend(
                    run.start, Posting(run.start.conversation_id, seen.length, ledger)
                )
            return others


def _may_change_results(runtime: Runtime) -> bool:
    return any(agent.plan.hooks.at("after_call") for _, agent in runtime.at_each_depth())


def _causes_of_doubt(runtime: Runtime, ledger: Ledger) -> Doubted:
    causes: dict[str, list[str]] = {}
    for depth, agent in runtime.at_each_depth():
        policy = agent.plan.policy
        for subject, doubt in ledger.fold(policy.fold_at(depth)).doubts() if policy else ():
            waivers = causes.setdefault(doubt.cause.id, [])
            if doubt.lacks == "waiver":
                waivers.append(subject)
        for key in filter(None, (tool.business_key for tool in agent.toolbox.local.values())):
            for entry in key.unreadable(ledger):
                causes.setdefault(entry.id, []).append(key.subject)
    return causes


Recorder = Callable[[str, Callable[[Run], e.Event | None]], Awaitable[None]]


async def record_late(runtime: Runtime, earlier: Lease, call: Call, record: Recorder) -> None:
    """Wait for a thread that outlasted its run's owner, and write down what it returns."""
    run_id, store, has_warned = earlier.run_id, runtime.store, False
    try:
        while await runtime.tools.late_result(call, run_id):
            try:
                with presence_in(store).recording_late(run_id):
                    await record(run_id, partial(_late_news, runtime, call))
                return
            except RunBusy:
                await store.until(earlier.conversation, lambda runs: not runs.has_owner(run_id))
            except StoreError as error:
                if not has_warned:
                    warn("late_result_delayed", error, run_id=run_id, call_id=call.id)
                has_warned = True
                await asyncio.sleep(earlier.seconds / 10)
            except Exception as error:
                warn("late_result_lost", error, run_id=run_id, call_id=call.id)
                return
    finally:
        await runtime.store.end_work(earlier)


def _late_news(runtime: Runtime, call: Call, run: Run) -> e.Event | None:
    news = runtime.tools.late_news(run).get(call.id)
    if not (news and run.is_busy):
        return news
    # Carrying on is left for `resume`, which has the run's `deps`.
    return e.LateResult(news) if isinstance(news, Returned) else None
