"""Enter in the ledger a person's word on calls that no run waits for any more."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import cache, partial

from turnstate.driver.runtime import Runtime
from turnstate.journal import call_events as c
from turnstate.journal.ledger import Entry, Ledger
from turnstate.run.ledger.settling import entry_meant_by, settled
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
            if entry is None or (new := settled(entry, verdict, doubted)) is None:
                others.append(decision)
            elif new is not entry:
                if isinstance(verdict, c.FoundApplied) and verdict.result is not None:
                    new = settled(entry, await screen(entry, verdict), doubted) or new
                ledger = ledger.with_change(new)
        with suppress(LedgerMoved):
            if ledger is not seen:
                await runtime.store.amend(
                    run.start, Posting(run.start.conversation_id, seen.length, ledger)
                )
            return others


def _causes_of_doubt(runtime: Runtime, ledger: Ledger) -> set[str]:
    """Return the ids of the entries that leave a fact, a state or a key in doubt."""
    causes = set[str]()
    for depth, agent in runtime.at_each_depth():
        if policy := agent.plan.policy:
            causes |= {doubt.cause.id for doubt in ledger.fold(policy.fold_at(depth)).doubts()}
        for key in filter(None, (tool.business_key for tool in agent.toolbox.local.values())):
            causes |= {entry.id for entry in key.unreadable(ledger)}
    return causes
