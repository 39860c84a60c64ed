"""Take an event, decide, record, start the effects. Nothing else drives a run."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from turnstate.driver.effects import Effects
from turnstate.driver.event_queue import EventQueue
from turnstate.errors import StoreError
from turnstate.journal.call_events import CallEvent
from turnstate.journal.records import Checked, Heard, Letter, Record
from turnstate.protocols.reply import Reply
from turnstate.run.decide import decide
from turnstate.run.duty import may_take_in
from turnstate.run.events import Admit, Event, LateResult, Resume, Stop, Waited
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
    """Move the run on until it is in a final or a waiting state, or stands in line."""
    try:
        while True:
            if isinstance(event, Stop):
                event = replace(event, reply=effects.abandon_response())
            may_hear = run.start.is_chat and _may_lead_to_a_request(event)
            messages = _messages_for(run, await store.inbox(run.id)) if may_hear else ()
            sequence = len(run.journal)
            records, requested = decide(plan, run, event, time.time(), messages)
            if records:
                await store.append(lease, sequence, records)
                observe(run, records)
            for effect in requested:
                effects.start(effect)
            if not run.is_busy or run.awaits_turn or isinstance(event, LateResult):
                return
            event = await _next_event(effects.events, is_inner=run.start.parent is not None)
    except StoreError as error:
        raise StoreError(
            f"{error} Run {run.id!r} stopped before its next step. "
            "Resume it once the store is back."
        ) from None
    finally:
        await effects.close()


def _may_lead_to_a_request(event: Event) -> bool:
    """To look in the inbox costs a read, and a plain answer has no use for it."""
    if isinstance(event, Reply):
        return event.transport != "complete" or bool(event.calls or event.server_items)
    if isinstance(event, Checked):
        return bool(event.problems)
    return isinstance(event, Admit | Resume | Waited | CallEvent)


def _messages_for(run: Run, inbox: Mapping[str, Letter]) -> list[Heard]:
    sent = (x for x in inbox.values() if isinstance(x, Heard))
    return sorted(
        (x for x in sent if x.sent_as and may_take_in(run, x.sent_as)), key=lambda x: x.at
    )


async def _next_event(events: EventQueue, *, is_inner: bool) -> Event:
    try:
        event = await events.get()
    except asyncio.CancelledError:
        if is_inner:
            raise  # Its outer run decides whether it is stopped or taken up again.
        # Only a closing event loop cancels this task. The run still gets a true ending.
        events.stop("cancel")
        event = events.get_nowait()
    if isinstance(event, BaseException):
        raise event
    return event
