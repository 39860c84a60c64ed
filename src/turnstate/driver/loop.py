"""Take an event, decide, record, start the effects. Nothing else drives a run."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from turnstate.driver.effects import Effects
from turnstate.driver.inbox import Inbox
from turnstate.errors import StoreError
from turnstate.journal.records import Record
from turnstate.run.decide import decide
from turnstate.run.events import Event, LateResult, Stop
from turnstate.run.plan import Plan
from turnstate.run.state import Run
from turnstate.store.base import Lease, Store


async def drive(
    plan: Plan,
    run: Run,
    event: Event,
    *,
    store: Store,
    lease: Lease,
    effects: Effects,
    observe: Callable[[Run, Sequence[Record]], None],
) -> None:
    """Move the run on until it is in a final or a waiting state."""
    try:
        while True:
            if isinstance(event, Stop):
                event = replace(event, reply=effects.abandon_response())
            sequence = len(run.journal)
            records, requested = decide(plan, run, event, time.time())
            if records:
                await store.append(lease, sequence, records)
                observe(run, records)
            for effect in requested:
                effects.start(effect)
            if not run.is_busy or isinstance(event, LateResult):
                return
            event = await _next_event(effects.inbox, is_inner=run.start.parent is not None)
    except StoreError as error:
        raise StoreError(
            f"{error} Run {run.id!r} stopped before its next step. "
            "Resume it once the store is back."
        ) from None
    finally:
        await effects.close()


async def _next_event(inbox: Inbox, *, is_inner: bool) -> Event:
    try:
        event = await inbox.get()
    except asyncio.CancelledError:
        if is_inner:
            raise  # Its outer run decides whether it is stopped or taken up again.
        # Only a closing event loop cancels this task. The run still gets a true ending.
        inbox.stop("cancel")
        event = inbox.get_nowait()
    if isinstance(event, BaseException):
        raise event
    return event
