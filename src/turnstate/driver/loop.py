"""Take an event, decide, record, start the effects. Nothing else drives a run."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from turnstate.driver.calls.keys import enter_earlier_keys
from turnstate.driver.calls.outside import result_in_place_of
from turnstate.driver.effects import Effects
from turnstate.driver.event_queue import EventQueue
from turnstate.errors import StoreError
from turnstate.journal.records import Heard, Letter, Record, Transition
from turnstate.run.decide import decide
from turnstate.run.duty import may_take_in
from turnstate.run.effects import Effect
from turnstate.run.events import Event, LateResult, Stop
from turnstate.run.folding import rewind
from turnstate.run.plan import Plan
from turnstate.run.state import Run
from turnstate.store.base import KeyTakenElsewhere, Lease, LedgerMoved, NewMessages, Posting, Store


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


async def _decide_and_store(
    plan: Plan, run: Run, event: Event, store: Store, lease: Lease, effects: Effects
) -> tuple[list[Record], list[Effect]]:
    """Decide on what is known here. If the store knows better, take that back and decide again."""
    sequence, ledger, taken_keys = len(run.journal), run.ledger, frozenset[str]()
    # To look in the inbox costs a read, so that waits until the store says that it pays.
    inbox: Mapping[str, Letter] = {}
    while True:
        lease.messages_seen, messages = inbox.keys(), _messages_for(run, inbox)
        records, requested = decide(
            plan, run, event, time.time(), messages, effects.deps, taken_keys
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
