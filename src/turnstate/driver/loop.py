"""Take an event, decide, record, start the effects. Nothing else drives a run."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from turnstate.driver.effects import Effects, EventQueue
from turnstate.driver.hand_over import OwnerLeft
from turnstate.driver.presence import next_news, presence_in
from turnstate.driver.results import result_in_place_of
from turnstate.errors import RunBusy, StoreError
from turnstate.journal import call_events as c
from turnstate.journal.records import Letter, MessageReceived, Record, Released, Started, Transition
from turnstate.run.decide import decide
from turnstate.run.effects import AwaitKey, Effect
from turnstate.run.events import Event, LateResult, Leave, Resume, Stop
from turnstate.run.folding import rewind
from turnstate.run.plan import Plan
from turnstate.run.requirements import may_take_in
from turnstate.run.state import Run
from turnstate.store.base import (
    EarlierKeys,
    KeyTakenElsewhere,
    Lease,
    LedgerMoved,
    NewMessages,
    Posting,
    Store,
)
from turnstate.store.line import Activities
from turnstate.support.waiters import until_any
from turnstate.task.keys import BusinessKey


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
            records, requested = await _decide_and_store(plan, run, event, store, lease, effects)
            observe(run, records)
            for effect in requested:
                effects.start(effect)
            if records and isinstance(records[-1], Released):
                raise OwnerLeft
            is_let_go = not run.is_busy or isinstance(event, LateResult)
            if is_let_go or run.awaits_turn or run.awaits_switch:
                return
            event = await _next_event(effects.events, run, store)
    except StoreError as error:
        raise StoreError(
            f"{error} Run {run.id!r} stopped before its next step. "
            "Resume it once the store is back."
        ) from None
    finally:
        await effects.close()


async def _decide_and_store(
    plan: Plan, run: Run, event: Event, store: Store, lease: Lease, effects: Effects
) -> tuple[list[Record], list[Effect]]:
    """Decide on what is known here. If the store knows better, take that back and decide again."""
    sequence, ledger, taken_keys = len(run.journal), run.ledger, frozenset[str]()
    # To look in the inbox costs a read, so that waits until the store says that it pays.
    yes = event.yes if isinstance(event, Resume) else None
    inbox: Mapping[str, Letter] = await store.inbox(run.id) if yes else {}
    while True:
        if yes and yes.sent_as and yes.id not in inbox:
            raise RunBusy(f"The message {yes.id!r} was cancelled before it could count.")
        lease.messages_seen, messages = inbox.keys(), _messages_for(run, inbox)
        is_leaving = effects.events.hand_over.begun.done()
        records, requested = decide(
            plan, run, event, time.time(), messages, effects.deps, taken_keys, is_leaving
        )
        posting = None
        if run.ledger is not ledger or any(map(_rests_on_ledger, records)):
            posting = Posting(run.start.conversation_id, ledger.length, run.ledger)
            claimants = (x.name for x in posting.changes if x.claims)
            for key in filter(None, map(plan.key_of, claimants)):
                await enter_earlier_keys(store, key)
                posting.key_forms[key.tool] = key.form
        try:
            if records:
                await store.append(lease, sequence, records, posting)
            return records, requested
        except NewMessages:
            inbox = await store.inbox(run.id)
        except LedgerMoved:
            ledger = await store.ledger(run.start)
        except KeyTakenElsewhere as taken:
            taken_keys |= {str(taken)}
        rewind(run, sequence, ledger)
        effects.forget_view()


def _rests_on_ledger(record: Record) -> bool:
    return isinstance(record, Transition) and record.call_id is not None


def _messages_for(run: Run, inbox: Mapping[str, Letter]) -> list[MessageReceived]:
    """Return the messages that the run may hear. An answer to a question does not steer."""
    sent = (x for x in inbox.values() if isinstance(x, MessageReceived) and not x.answers)
    return sorted(
        (x for x in sent if x.sent_as is None or may_take_in(run, x.sent_as)), key=lambda x: x.at
    )


async def _next_event(events: EventQueue, run: Run, store: Store) -> Event:
    try:
        if not events:
            await events.arrival()
    except asyncio.CancelledError:
        if run.start.parent is not None:
            raise  # Its outer run decides whether it is stopped or taken up again.
        # Only a closing event loop cancels this task.
        if store.location is None:
            events.stop("cancel")  # No other process can carry it on, so it gets a true ending.
        else:
            events.hand_over.end_grace()
            return Leave(is_out_of_grace=True)
    if isinstance(event := events.popleft(), BaseException):
        raise event
    return event


async def await_key(
    store: Store, start: Started, events: EventQueue, order: AwaitKey
) -> c.CallEvent:
    """Return when the call that has the key has ended, or when nobody is driving its run."""
    conversation, run_id = start.conversation_id, str(order.holder.run_id)
    seen: object = "nothing yet"
    while not events.stopped.done():
        news = next_news(conversation)
        change = store.until(conversation, partial(_differs, run_id, seen))
        try:
            # Asked first, as the run may end between the two questions.
            is_driven = await store.is_driven(start, run_id)
            if order.holder.id not in (await store.ledger(start)).started:
                return c.KeyClaimed(order.call.id)
            if not is_driven or presence_in(store).is_held_up(run_id):
                return c.KeyInDoubt(order.call.id, doubt=order.holder.call_id)
            await until_any(news, change, unless=events.stopped)
        finally:
            news.cancel()
            change.cancel()
        seen = seen if change.cancelled() else change.result().get(run_id)
    return c.Withheld(order.call.id)


def _differs(run_id: str, seen: object, activities: Activities) -> bool:
    return activities.get(run_id) != seen


async def enter_earlier_keys(store: Store, key: BusinessKey) -> None:
    """Give the store the keys of the tool's writes from before its key was declared as it is."""
    while ledgers := await store.ledgers_without_keys(key.tool, key.form):
        for conversation, ledger in ledgers.items():
            digests = {x.id: digest for x in ledger.entries() if (digest := key.digest_of(x))}
            await store.add_keys(
                EarlierKeys(conversation, ledger.length, key.tool, key.form, digests)
            )
