"""Claim a call's business key."""

import asyncio

from turnstate.driver.event_queue import EventQueue
from turnstate.driver.presence import presence_in
from turnstate.journal import call_events as c
from turnstate.run.call import Call
from turnstate.store.base import Lease, Store

_FIRST_POLL_SECONDS, _LAST_POLL_SECONDS = 0.01, 0.5


async def claim_key(store: Store, lease: Lease, call: Call, events: EventQueue) -> c.CallEvent:
    """While another run is at work on the same key, wait for what comes of that."""
    pause = _FIRST_POLL_SECONDS
    while not events.stopped.done():
        holder = await store.claim_key(lease, call.id, call.name, str(call.terms.key))
        if holder is None:
            return c.KeyClaimed(call.id)
        if holder.receipt:
            return c.KeyTaken(call.id, holder.receipt)
        if not holder.live_run or presence_in(store).is_held_up(holder.live_run):
            return c.KeyInDoubt(call.id)
        await asyncio.wait([events.stopped], timeout=(pause := min(pause * 2, _LAST_POLL_SECONDS)))
    return c.Withheld(call.id)
