"""Own a run: claim its lease, drive it, hear of stops, and let go."""

import asyncio
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from turnstate.driver.calls.keys import await_key
from turnstate.driver.calls.late_results import record_late
from turnstate.driver.effects import Effects
from turnstate.driver.event_queue import EventQueue
from turnstate.driver.loop import drive
from turnstate.driver.presence import POLL_SECONDS, presence_in
from turnstate.driver.runtime import Prepared, Runtime
from turnstate.errors import RunBusy
from turnstate.journal.call_events import CallEvent
from turnstate.journal.ledger import UNREAD, Ledger
from turnstate.journal.records import Record, Transition
from turnstate.journal.view_changes import Summarised, SummaryAsked
from turnstate.observe.log import log_transitions
from turnstate.observe.tracing import RunTrace, start_trace
from turnstate.observe.viewer import Viewer
from turnstate.run import effects as fx
from turnstate.run import events as e
from turnstate.run.folding import fold
from turnstate.run.state import Run
from turnstate.store.base import Lease
from turnstate.support.blocking import on_shared_loop
from turnstate.support.tasks import let_fail_quietly
from turnstate.transport.gate import Gate

if TYPE_CHECKING:
    from turnstate.transport.client import ModelClient

T = TypeVar("T")
# asyncio holds tasks weakly, and a run may have no caller left.
_live_tasks: set[asyncio.Future[Any]] = set()


def keep_alive(work: Awaitable[T]) -> asyncio.Future[T]:
    _live_tasks.add(task := asyncio.ensure_future(work))
    task.add_done_callback(_live_tasks.discard)
    return task


class Owner(ABC):
    """It serves one caller, on that caller's event loop."""

    def __init__(self, runtime: Runtime, deps: Any = None, viewer: Viewer | None = None) -> None:
        self._runtime, self._deps, self._viewer = runtime, deps, viewer
        self._store, self._presence = runtime.store, presence_in(runtime.store)
        self._events = EventQueue()
        self.loop = asyncio.get_running_loop()
        self._leaving: asyncio.Future[RunBusy] = self.loop.create_future()
        self._preparing_seconds = 0.0
        self._outer_tasks: tuple[str, ...] = ()
        self._trace: RunTrace | None = None
        self._held: Run | None = None
        self._helping: tuple[Owner, asyncio.Future[Any]] | None = None
        """Another owner, who drives someone else's run on this caller's behalf."""
        self.model: ModelClient | None = None
        self.recorded: list[Record] = []
        """The journal as far as it is stored."""

    @abstractmethod
    async def _delegate(self, run: Run, lease: Lease, order: fx.Delegate) -> CallEvent:
        """Drive the inner run of a call to another agent."""

    @abstractmethod
    async def _summarise(self, run: Run, asked: SummaryAsked) -> Summarised:
        """Have a summary written, by a run that is in no store."""

    async def guarded(self, work: Callable[[], Awaitable[T]]) -> T:
        """Turn the caller's cancellation into an event, so that the run ends on a true record."""
        task = keep_alive(work())
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            self._stop_once()
            # Nobody is left to hear of an error, and the run's journal says where it stands.
            let_fail_quietly(task)
            await asyncio.wait([task])
            raise

    def stop(self) -> None:
        self._events.stop("cancel")

    def leave(self) -> None:
        """Let go of the run as it stands, as a crash would, for another owner to take it up."""
        self._leaving.set_result(error := RunBusy("The run was handed over to another owner."))
        self._events.put(error)

    async def _with_helper(self, helper: "Owner", work: Awaitable[Run]) -> Run | None:
        """None if a stop comes first."""
        self._helping = helper, (task := keep_alive(work))
        await self._pause(None, task)
        if not task.done():
            return None
        self._helping = None
        return task.result()

    async def _stop_helping(self) -> None:
        """That run is not ours to cancel. It is let go between calls, so that none is in doubt."""
        if self._helping is None:
            return
        (helper, task), self._helping = self._helping, None
        while not task.done() and helper._held and helper._held.in_flight:
            await asyncio.wait([task], timeout=POLL_SECONDS)
        if not task.done():
            helper.leave()
        await asyncio.gather(task, return_exceptions=True)

    def stop_from_any_thread(self) -> None:
        with suppress(RuntimeError):  # The event loop has closed.
            self.loop.call_soon_threadsafe(self._stop_once)

    def _stop_once(self, *_: object) -> None:
        """One cancellation can arrive by several ways, and a second would end a write's grace."""
        if not self._events.stopped.done():
            self.stop()

    async def _pause(self, seconds: float | None, *work: asyncio.Future[Any]) -> None:
        """Until the time is up, the work is done, or a stop comes. Raises if we are to leave."""
        racers = [*work, self._events.stopped, self._leaving]
        await asyncio.wait(racers, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        if self._leaving.done():
            raise self._leaving.result()

    def _seconds_left(self, run: Run | None) -> float | None:
        limit = self._runtime.plan.limits.seconds
        return limit and limit - self._preparing_seconds - (run.worked_seconds if run else 0)

    def _lease(self, run_id: str | None) -> Lease:
        run_id = run_id or f"run-{uuid.uuid4().hex[:16]}"
        return Lease(run_id, self._runtime.plan.limits.lease_seconds, self.stop_from_any_thread)

    async def _claim(self, run_id: str) -> tuple[Lease, Run]:
        held_briefly, lease = self._presence.recording_late, self._lease(run_id)
        while True:
            was_held = run_id in held_briefly
            try:
                return lease, fold(await self._store.claim(lease))
            except RunBusy:
                if not (was_held or run_id in held_briefly):
                    raise
            await asyncio.sleep(POLL_SECONDS)

    async def _take_up(self, lease: Lease, run: Run, news: Callable[[Run], e.Event | None]) -> Run:
        """For an event that starts no tool, and so needs no preparation."""
        async with self._holding(run, lease):
            if lease.is_stop_asked:
                await self._drive_stop(run, lease)
            if run.kind != "final" and (event := news(run)):
                await self._drive_bare(run, lease, event)
        return run

    @asynccontextmanager
    async def _holding(self, run: Run, lease: Lease) -> AsyncIterator[None]:
        runtime, live = self._runtime, self._presence.live
        self.recorded, self._held, live[run.id] = list(run.journal), run, self
        run.outer_tasks = self._outer_tasks
        self._trace = trace = start_trace(run, runtime.plan.agent, runtime.trace_content)
        failure = None
        try:
            yield
            runtime.tools.forget_recorded(run.calls.values())
            if run.start.parent is None:
                await self._store.surround(run)  # The memory store may be about to forget them.
        except BaseException as error:
            failure = error
            # This owner may claim the run again. A stop still shows in `stopped`.
            self._events.clear()
            raise
        finally:
            if trace:
                trace.end(run, failure)
            if live.get(run.id) is self:
                del live[run.id]
            overdue = runtime.tools.newly_overdue(run)
            await self._store.release(lease, is_tool_at_work=bool(overdue))
            for call in overdue:
                on_shared_loop(
                    record_late(
                        runtime, lease, call, partial(self._record_apart, runtime, self._deps)
                    )
                )
            await self._stop_helping()

    async def _drive_stop(self, run: Run, lease: Lease) -> None:
        if run.is_over:
            return
        stopped = self._events.stopped
        trigger = stopped.result() if stopped.done() else "cancel"
        event = e.Cancel(self._runtime.tools.late_news(run), trigger)
        await self._drive_bare(run, lease, event)

    async def _drive_bare(self, run: Run, lease: Lease, event: e.Event) -> None:
        await self._drive(await self._runtime.serving(run).for_stopping(), run, lease, event)

    async def _drive(self, prepared: Prepared, run: Run, lease: Lease, event: e.Event) -> None:
        from turnstate.transport.client import ModelClient

        plan, events = prepared.plan, self._events
        await self._read_ledger(run, event)
        if outer_hooks := self._runtime.outer_hooks:
            plan = replace(plan, hooks=plan.hooks.then(outer_hooks))
        gate = endpoint.gate.get() if (endpoint := prepared.runtime.endpoint) else Gate(None)
        self.model = model = ModelClient(plan, prepared.connection, prepared.price, gate)
        model.on_chunk = self._viewer.show_chunk if self._viewer else None
        effects = Effects(
            *(plan, run, events, model, self._runtime.tools, self._deps, self._trace),
            backoff=prepared.runtime.backoff,
            confirm_lease=partial(self._store.confirm, lease),
            await_key=partial(await_key, self._store, run.start, events),
            delegate=partial(self._delegate, run, lease),
            summarise=partial(self._summarise, run),
            viewer=self._viewer,
        )
        joins_line = isinstance(event, e.Begin) and run.awaits_turn
        if isinstance(event, e.Begin | e.Admit | e.Resume | e.Switch) and not joins_line:
            effects.start_clock(self._seconds_left(run))
        await drive(
            plan, run, event, store=self._store, lease=lease, effects=effects, observe=self._observe
        )

    async def _read_ledger(self, run: Run, event: e.Event) -> None:
        """Read it before the first step that may need it. The store checks each later step."""
        if isinstance(event, e.Begin) and (run.awaits_turn or run.start.conversation is None):
            run.ledger = UNREAD if run.awaits_turn else Ledger()
        elif not isinstance(event, e.Switch):
            run.ledger = await self._store.ledger(run.start)

    def _observe(self, run: Run, records: Sequence[Record]) -> None:
        self.recorded += records
        moved = (run.calls[x.call_id] for x in records if isinstance(x, Transition) and x.call_id)
        self._runtime.tools.forget_recorded(moved)
        log_transitions(run, records)
        for observer in filter(None, [self._trace, self._viewer]):
            observer.show_records(run, records)

    @classmethod
    async def _record_apart(
        cls, runtime: Runtime, deps: Any, run_id: str, news: Callable[[Run], e.Event | None]
    ) -> None:
        """Hold a run for a moment, from another event loop than its last owner's."""
        owner = cls(runtime, deps)
        run = fold(await runtime.store.claim(lease := owner._lease(run_id)))
        await owner._take_up(lease, run, news)
