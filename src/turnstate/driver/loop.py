"""Take an event, decide, record, start the effects. Nothing else drives a run."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from turnstate.driver.calls.outside import result_in_place_of
from turnstate.driver.effects import Effects
from turnstate.driver.event_queue import EventQueue
from turnstate.errors import StoreError
from turnstate.journal.records import Heard, Letter, Record
from turnstate.run.decide import decide
from turnstate.run.duty import may_take_in
from turnstate.run.events import Event, LateResult, Stop
from turnstate.run.folding import rewind
from turnstate.run.plan import Plan
from turnstate.run.state import Run
from turnstate.store.base import Lease, NewMessages, Store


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
    """Move the run on until it ends, waits, stands in line, or needs another plan."""
    try:
        while True:
            if isinstance(event, Stop):
                event = replace(event, reply=effects.abandon_response())
            event = await effects.screened(await result_in_place_of(store, run, event))
            sequence = len(run.journal)
            # To look in the inbox costs a read, so that waits until the store says that it pays.
            inbox: Mapping[str, Letter] = {}
            while True:
                lease.messages_seen, messages = inbox.keys(), _messages_for(run, inbox)
                records, requested = decide(plan, run, event, time.time(), messages, effects.deps)
                try:
                    if records:
                        await store.append(lease, sequence, records)
                    break
                except NewMessages:
                    rewind(run, sequence)
                    effects.forget_view()
                    inbox = await store.inbox(run.id)
            observe(run, records)
            for effect in requested:
                effects.start(effect)
            is_let_go = not run.is_busy or isinstance(event, LateResult)
            if is_let_go or run.awaits_turn or run.awaits_switch:
                return
            event = await _next_event(effects.events, is_inner=run.start.parent is not None)
    except StoreError as error:
        raise StoreError(
            f"{error} Run {run.id!r} stopped before its next step. "
            "Resume it once the store is back."
        ) from None
    finally:
        await effects.close()


def _messages_for(run: Run, inbox: Mapping[str, Letter]) -> list[Heard]:
    sent = (x for x in inbox.values() if isinstance(x, Heard))
    return sorted(
        (x for x in sent if x.sent_as is None or may_take_in(run, x.sent_as)), key=lambda x: x.at
    )


async def _next_event(events: EventQueue, *, is_inner: bool) -> Event:
    try:
        if not events:
            await events.arrival()
    except asyncio.CancelledError:
        if is_inner:
            raise  # Its outer run decides whether it is stopped or taken up again.
        # Only a closing event loop cancels this task. The run still gets a true ending.
        events.stop("cancel")
    if isinstance(event := events.popleft(), BaseException):
        raise event
    return event
