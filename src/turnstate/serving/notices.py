"""Tell `on_change` of each time that a run has come to wait or has ended, in order."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

from turnstate.driver.runtime import Runtime
from turnstate.journal.records import Record
from turnstate.outcome.outcome import Outcome
from turnstate.run.folding import fold
from turnstate.store.base import latest_step
from turnstate.store.chores import Chores, Untold
from turnstate.support.logs import warn
from turnstate.tools import invocation

OnChange = Callable[[Outcome[Any]], Awaitable[object]]

TIMEOUT_SECONDS = 60.0
FIRST_WAIT_SECONDS = 1.0
_MOST_DOUBLINGS = 9


async def tell(runtime: Runtime, chores: Chores, run_id: str, on_change: OnChange) -> None:
    """Tell of a run's untold changes, unless another worker is at it. One that fails is put off."""
    store, lease_seconds = runtime.store, runtime.plan.limits.lease_seconds
    if (untold := await chores.take_untold(run_id, lease_seconds)) is None:
        return
    wait = 0.0
    try:
        journal = await store.read(run_id)
        for end in _ends_of_changes(journal, await chores.steps_from(untold)):
            outcome: Outcome[Any] = Outcome(
                await store.surround(fold(journal[:end])), runtime.plan.output
            )
            await _call_while_holding(on_change, outcome, chores, untold, lease_seconds)
            untold = replace(untold, position=end, failures=0)
        untold = replace(untold, position=len(journal))
    except Exception as error:
        warn("on_change_failed", error, run_id=run_id, failures=untold.failures + 1)
        wait = FIRST_WAIT_SECONDS * 2 ** min(untold.failures, _MOST_DOUBLINGS)
        untold = replace(untold, failures=untold.failures + 1)
    finally:
        await chores.put_off(untold, wait)


def _ends_of_changes(journal: Sequence[Record], steps: Sequence[int]) -> Iterator[int]:
    """Yield the journal's length after each of these steps that left the run waiting or ended."""
    for start, end in pairwise([*(x for x in steps if x < len(journal)), len(journal)]):
        if (step := latest_step(journal[start:end])) and step.kind != "working":
            yield end


async def _call_while_holding(
    on_change: OnChange, outcome: Outcome[Any], chores: Chores, untold: Untold, seconds: float
) -> None:
    """Call the function, and keep other workers from the same change until it returns."""
    calling = asyncio.create_task(invocation.call(partial(on_change, outcome), TIMEOUT_SECONDS))
    try:
        while not (await asyncio.wait([calling], timeout=seconds / 3))[0]:
            await chores.put_off(untold, seconds)
    finally:
        calling.cancel()
    if isinstance(error := calling.result().exception, Exception):
        raise error
    if error:
        raise RuntimeError(f"on_change raised {type(error).__name__}.") from error
