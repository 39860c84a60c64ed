"""A run as a stream of events: for the caller who drives it, or for anyone who looks on."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, TypeVar

from turnstate.driver.owner import Owner, keep_alive
from turnstate.driver.presence import LocalOwner, listeners, presence_in
from turnstate.driver.runtime import Runtime
from turnstate.errors import UnknownRun
from turnstate.journal.call_events import CallRef, InnerWaits, Wait
from turnstate.journal.records import Record, Transition
from turnstate.observe.events import Progress
from turnstate.observe.viewer import Viewer
from turnstate.run.call import Call
from turnstate.run.folding import apply, fold
from turnstate.run.line import TAKEN_IN
from turnstate.run.state import Run
from turnstate.store.base import Store
from turnstate.store.line import Activities
from turnstate.support.waiters import Mailbox

T = TypeVar("T")


async def stream(
    runtime: Runtime,
    work: Callable[[Owner], Awaitable[Run]],
    deps: Any,
    last: Callable[[Run], Awaitable[T]],
    *,
    detach: bool,
) -> AsyncGenerator[Progress | T, None]:
    """Do the work, and yield its events. `last` makes the last one of the run."""
    events = Mailbox[Progress | None]()
    viewer = Viewer(events.put, runtime.plan.output)
    owner = Owner(runtime, deps, viewer, is_detached=detach)
    task = keep_alive(owner.guarded(lambda: work(owner)))
    task.add_done_callback(lambda _: events.put(None))
    try:
        while True:
            if not events:
                await events.arrival()
            if (event := events.popleft()) is None:
                break
            yield event
    finally:
        viewer.emit = lambda _: None
        if not task.done():
            owner.lose_viewer(task)
        if not detach and task.cancel():
            await asyncio.wait([task])
    yield await last(task.result())


async def attach(
    runtime: Runtime, run_id: str, last: Callable[[Run], Awaitable[T]]
) -> AsyncGenerator[Progress | T, None]:
    """Yield a run's events from its start, or its receiver's once a message is taken in."""
    async with aclosing(attach_in_batches(runtime, run_id)) as batches:
        async for batch in batches:
            if isinstance(batch, Run):
                yield await last(batch)
                return
            for event in batch:
                yield event


async def attach_in_batches(
    runtime: Runtime, run_id: str, local: Run | None = None
) -> AsyncGenerator[list[Progress] | Run, None]:
    """Yield the events that come together, and last of all the run, once nobody drives it.

    With `local`, which `driven_here` has just returned, the first reading is from the run's owner.
    """
    store, presence = runtime.store, presence_in(runtime.store)
    await presence.until_stored(run_id)
    if local:
        conversation = local.start.conversation_id
    else:
        while (summary := await store.summary(run_id)).receiver:
            run_id = summary.receiver
        conversation = summary.conversation_id
    events, seen = list[Progress](), None
    viewer = Viewer(events.append, runtime.plan.output)
    follower = _Follower(store, run_id, viewer, trusts_driver=local is not None)
    with listeners().following(conversation) as news:
        while True:
            news.clear()
            run = await follower.catch_up()
            if batch := events.copy():
                events.clear()
                yield batch
            if follower.has_no_owner or run.is_over:
                break
            if follower.is_settled and not follower.driver:
                seen = await store.until(conversation, partial(_differs, run_id, seen))
            elif follower.is_settled and not news:
                await news.arrival()
    # An owner elsewhere is not waited for, as it may have died after its last record.
    if run.is_over:
        await presence.until(run_id, lambda: run_id not in presence.live)
    if run.state != TAKEN_IN:
        yield _with_ledger_of(follower.driver, run) if local and run.is_over else run
        return
    async with aclosing(attach_in_batches(runtime, run_id)) as rest:
        async for shown in rest:
            yield shown


def driven_here(store: Store, run_id: str) -> Run | None:
    """Return a copy of a run that this process drives, without a trip to the store.

    Of a message in a line, only the store knows whether another run has taken it in.
    """
    owner = presence_in(store).live.get(run_id)
    run = _with_ledger_of(owner, fold(owner.recorded[:])) if owner else None
    return run if run and run.id == run_id and not run.awaits_turn else None


def _with_ledger_of(owner: LocalOwner | None, run: Run) -> Run:
    if owner and (held := owner.held) and held.start.nonce == run.start.nonce:
        run.ledger = held.ledger
    return run


def _differs(run_id: str, seen: Activities | None, now: Activities) -> bool:
    return not now.has_owner(run_id) or now != seen


class _Follower:
    """Shows a run, and its inner runs, to a viewer who does not drive them."""

    def __init__(
        self, store: Store, run_id: str, viewer: Viewer, *, trusts_driver: bool = False
    ) -> None:
        self._store, self._run_id, self._viewer = store, run_id, viewer
        self._run: Run | None = None
        self._inner: dict[str, _Follower] = {}
        self._progress: dict[str, tuple[str, float | None]] = {}
        self._live = presence_in(store).live
        self.driver: LocalOwner | None = None
        self._recorded: list[Record] = []
        self._trusts_driver = trusts_driver
        """Whether the first reading can do without the store."""
        self.has_no_owner = False
        self.is_settled = False
        """Whether the latest reading found nothing new, and so knows who drives the run."""

    async def catch_up(self, until: list[Wait] | None = None) -> Run:
        """Show what is new. `until` holds an inner run at the outer run's next wait."""
        records = await self._new_records(self._run) if self._run else None
        self.is_settled = records == []
        if self._run is None or records is None:
            self.driver = None
            is_local = self._trusts_driver and self._find_driver()
            start, *records = self._recorded if is_local else await self._store.read(self._run_id)
            self._run, self.has_no_owner = fold([start]), False
        run = self._run
        for record in records:
            if until and run.kind == "waiting" and _named(run.blocking_waits) == _named(until):
                return run
            match record:
                case InnerWaits():
                    await self._show_inner(run.calls[record.call_id], record.waits)
                case Transition(call_id=str(call_id)) if record.kind != "working":
                    if record.dest != "held":
                        await self._show_inner(run.calls[call_id])
            apply(run, record)
            self._viewer.show_records(run, [record])
        for call in run.in_flight.values():
            self._show_progress(call)
            await self._show_inner(call)
        is_reading = self.driver and run.state in ("generating", "retrieving")
        model = self.driver.model if self.driver and is_reading else None
        if model and (reader := model.reader_at(len(run.journal))):
            self._viewer.show_chunk(reader)
        return run

    async def _new_records(self, run: Run) -> list[Record] | None:
        """Return what the journal has gained, or None if another run has its id now."""
        known = len(run.journal)
        if self.driver and len(self._recorded) > known:
            return self._recorded[known:]
        followed = self._recorded
        if self._find_driver():
            is_same = self._recorded is followed or self._recorded[0] == run.start
            return self._recorded[known:] if is_same else None
        summary = await self._store.summary(self._run_id)
        self.has_no_owner = not summary.has_owner
        if summary.started_at != run.start.at:
            return None
        return await self._store.read_after(run)

    def _find_driver(self) -> bool:
        self.driver = driver = self._live.get(self._run_id)
        self._recorded = driver.recorded if driver else []
        return driver is not None

    def _show_progress(self, call: Call) -> None:
        latest = self.driver.progress.get(call.id) if self.driver else None
        if latest and latest != self._progress.get(call.id):
            self._progress[call.id] = latest
            self._viewer.show_progress(call, *latest)

    async def _show_inner(self, call: Call, until: list[Wait] | None = None) -> None:
        if not (call.spec.delegates and call.tries):
            return
        if call.id not in self._inner:
            viewer = self._viewer.for_inner_run(call.id, None)
            self._inner[call.id] = _Follower(self._store, call.inner_run_id, viewer)
        with suppress(UnknownRun):  # It has not begun yet.
            await self._inner[call.id].catch_up(until)


def _named(waits: list[Wait]) -> list[tuple[CallRef, str]]:
    return [(wait.ref, wait.state) for wait in waits]
