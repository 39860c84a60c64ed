"""Wait for a business key, and make the store know the keys of earlier writes."""

import asyncio

from turnstate.driver.event_queue import EventQueue
from turnstate.driver.presence import presence_in
from turnstate.journal import call_events as c
from turnstate.journal.records import Started
from turnstate.run.effects import AwaitKey
from turnstate.store.base import EarlierKeys, Store
from turnstate.task.keys import BusinessKey

_FIRST_POLL_SECONDS, _LAST_POLL_SECONDS = 0.01, 0.5


async def await_key(
    store: Store, start: Started, events: EventQueue, order: AwaitKey
) -> c.CallEvent:
    """Return when the call that has the key has ended, or when nobody is driving its run."""
    pause, run_id = _FIRST_POLL_SECONDS, str(order.holder.run_id)
    while not events.stopped.done():
        # Asked first, as the run may end between the two questions.
        is_driven = await store.is_driven(start, run_id)
        if order.holder.id not in (await store.ledger(start)).started:
            return c.KeyClaimed(order.call.id)
        if not is_driven or presence_in(store).is_held_up(run_id):
            return c.KeyInDoubt(order.call.id, doubt=order.holder.call_id)
        await asyncio.wait([events.stopped], timeout=(pause := min(pause * 2, _LAST_POLL_SECONDS)))
    return c.Withheld(order.call.id)


async def enter_earlier_keys(store: Store, key: BusinessKey) -> None:
    """Give the store the keys of the tool's writes from before its key was declared as it is."""
    while ledgers := await store.ledgers_without_keys(key.tool, key.form):
        for conversation, ledger in ledgers.items():
            digests = {x.id: digest for x in ledger.entries() if (digest := key.digest_of(x))}
            await store.add_keys(
                EarlierKeys(conversation, ledger.length, key.tool, key.form, digests)
            )
