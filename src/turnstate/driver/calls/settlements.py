"""Enter in the ledger a person's word on calls that no run waits for any more."""

import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

from turnstate.driver.runtime import Runtime
from turnstate.journal import call_events as c
from turnstate.journal.ledger import Entry, Ledger
from turnstate.run.ledger.settling import Doubted, entry_meant_by, require_same_result, settled
from turnstate.run.state import Run
from turnstate.store.base import LedgerMoved, Posting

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
            causes.setdefault(doubt.cause.id, []).extend([subject] * (doubt.lacks == "waiver"))
        for key in filter(None, (tool.business_key for tool in agent.toolbox.local.values())):
            for entry in key.unreadable(ledger):
                causes.setdefault(entry.id, []).append(key.subject)
    return causes
