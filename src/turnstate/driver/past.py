"""Decode in a thread the part of a stored chat that a run will look at.

A store leaves ended runs as text until then. Any that is missed here is decoded when it is used,
which gives the same result and holds up the event loop meanwhile.
"""

from collections.abc import Iterable, Iterator

from turnstate.journal.ledger import Entry, Ledger
from turnstate.run.plan import Plan
from turnstate.run.policy import governors
from turnstate.run.state import Run
from turnstate.support.deferred import Deferrable, fill, is_deferred
from turnstate.support.threads import in_thread


class _Writes:
    """A fold that adds up nothing. The ledger remembers how far it has come."""

    first = None

    def concerns(self, entry: Entry) -> bool:
        return entry.is_write

    def step(self, value: None, entry: Entry) -> None:
        return None


_WRITES = _Writes()


def needed_by(plan: Plan, earlier: Run | None, ledger: Ledger) -> Iterator[Deferrable]:
    """Yield the runs and calls that the plan's task files and business keys rest on."""
    for governor in governors(plan):
        if earlier and governor.policy.reads_earlier_runs:
            yield from earlier.lineage()
        yield from ledger.still_to_fold(governor.policy.fold_at(governor.depth))
    if plan.policies or any(tool.business_key for tool in plan.tools.values()):
        yield from ledger.still_to_fold(_WRITES)
        ledger.fold(_WRITES)


async def decode(past: Iterable[Deferrable]) -> None:
    """Decode all of it. The thread does the rest of the walk too, since a step may decode."""
    past = iter(past)
    if (first := next(filter(is_deferred, past), None)) is not None:
        await in_thread(_fill_all, first, past)


def _fill_all(first: Deferrable, others: Iterable[Deferrable]) -> None:
    fill(first)
    for other in others:
        fill(other)
