"""One caller's turn at a run: get hold of it, drive it, and let go."""

import asyncio
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from turnstate.blocking import on_shared_loop
from turnstate.driver.effects import Effects, Inbox
from turnstate.driver.late import record_late
from turnstate.driver.loop import drive
from turnstate.driver.runtime import Prepared, Runtime
from turnstate.errors import RunBusy, UnknownRun, UsageError
from turnstate.observe.log import log_transitions
from turnstate.observe.tracing import RunTrace, start_trace
from turnstate.observe.viewer import Viewer
from turnstate.run import events as e
from turnstate.run.changes import require_same_protocol
from turnstate.run.conversation import Opening, require_final, require_same_task, start_record
from turnstate.run.outcome import Outcome
from turnstate.run.plan import Plan
from turnstate.run.records import CallNoted, Record, Started
from turnstate.run.state import Run, fold
from turnstate.store.base import Lease

if TYPE_CHECKING:
    from turnstate.transport.client import ModelClient

T = TypeVar("T")
After = Outcome[Any] | str | None

_POLL_SECONDS = 0.05
# asyncio holds tasks weakly, and a run may have no caller left.
_live_tasks: set[asyncio.Future[Any]] = set()


def keep_alive(work: Awaitable[T]) -> asyncio.Future[T]:
    _live_tasks.add(task := asyncio.ensure_future(work))
    task.add_done_callback(_live_tasks.discard)
    return task


class Session:
    def __init__(
        self,
        runtime: Runtime,
        deps: Any = None,
        viewer: Viewer | None = None,
        *,
        parent: str | None = None,
        budget: e.Budget | None = None,
    ) -> None:
        self._parent, self._budget = parent, budget
        self._runtime, self._deps, self._viewer = runtime, deps, viewer
        self._store = runtime.store
        self._inbox = Inbox()
        self._loop = asyncio.get_running_loop()
        self._trace: RunTrace | None = None
        self.model: ModelClient | None = None
        self.recorded: list[Record] = []
        """The journal as far as it is stored."""

    async def guarded(self, work: Callable[[], Awaitable[T]]) -> T:
        """Turn the caller's cancellation into an event, so that the run ends on a true record."""
        task = keep_alive(work())
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            self.stop()
            await asyncio.wait([task])
            raise

    def stop(self, *_: object) -> None:
        self._inbox.put_nowait(e.Stop("cancel"))

    def leave(self) -> None:
        """Let go of the run as it stands, as a crash would, for another owner to take it up."""
        self._inbox.put_nowait(RunBusy("The run was handed over to another owner."))

    async def start(self, opening: Opening, run_id: str | None, after: After) -> Run:
        prepared = await self._prepare(is_new=True)
        lease, start = await self._create(prepared.plan, opening, run_id, after)
        if start is None:
            return await self.resume(lease.run_id, ())
        return await self._drive(prepared, fold([start]), lease, lambda _: e.Begin())

    async def enqueue(self, opening: Opening, run_id: str | None, after: After) -> str:
        """Journal a run for someone else to drive."""
        if self._runtime.plan.limits.cost is not None:
            await self._runtime.require_prices()
        lease, start = await self._create(self._runtime.plan, opening, run_id, after)
        if start:
            await self._store.release(lease)
        return lease.run_id

    async def _create(
        self, plan: Plan, opening: Opening, run_id: str | None, after: After
    ) -> tuple[Lease, Started | None]:
        """Without a record if this very run exists already."""
        lease = self._lease(run_id or f"run-{uuid.uuid4().hex[:16]}")
        # Continuing a conversation may close the earlier run, which a repeat must not do.
        if after is None or run_id is None or not await self._exists(run_id):
            earlier = None if after is None else await self._ended(after)
            start = start_record(
                plan, opening, earlier, run_id=lease.run_id, nonce=uuid.uuid4().hex, at=time.time()
            )
            start = replace(start, label=self._runtime.label, parent=self._parent)
            if await self._store.create(lease, start, is_named=bool(run_id and not self._parent)):
                return lease, start
        after_id = after.run_id if isinstance(after, Outcome) else after
        require_same_task(fold((await self._store.read(lease.run_id))[:1]), opening, after_id)
        return lease, None

    async def _prepare(self, *, is_new: bool) -> Prepared:
        prepared = await self._runtime.for_working(self._deps, is_new=is_new)
        if self._budget is None or self._budget == e.Budget():
            return prepared
        limits = prepared.plan.limits.within(self._budget.total_tokens, self._budget.cost)
        return replace(prepared, plan=replace(prepared.plan, limits=limits))

    async def resume(self, run_id: str, decisions: Sequence[CallNoted]) -> Run:
        if (await self._store.summary(run_id)).kind == "final":
            # No claim, so that any number of callers can ask for an outcome at once.
            run = fold(await self._store.read(run_id))
            if not run.is_busy and all(run.has_taken(decision) for decision in decisions):
                return run
        prepared = await self._prepare(is_new=False)
        lease, run = await self._claim(run_id)
        late_news = self._runtime.tools.late_news
        return await self._drive(
            prepared,
            run,
            lease,
            lambda run: e.Resume(decisions, late_news(run), lease.finds_tool_at_work),
        )

    async def cancel(self, run_id: str) -> Run:
        """Whoever owns the run, now or next, acts on the request. If nobody does, we do."""
        if (await self._store.summary(run_id)).kind == "final":
            return fold(await self._store.read(run_id))
        prepared = await self._runtime.for_stopping()
        await self._store.ask_to_stop(run_id)
        while True:
            with suppress(RunBusy):
                lease, run = await self._claim(run_id)
                return await self._drive(prepared, run, lease, lambda _: None)
            await asyncio.sleep(_POLL_SECONDS)

    def _lease(self, run_id: str) -> Lease:
        return Lease(run_id, self._runtime.plan.limits.lease_seconds, self._on_stop)

    def _on_stop(self) -> None:
        with suppress(RuntimeError):  # The event loop has closed.
            self._loop.call_soon_threadsafe(self.stop)

    async def _claim(self, run_id: str) -> tuple[Lease, Run]:
        held_briefly, lease = self._runtime.recording_late, self._lease(run_id)
        while True:
            was_held = run_id in held_briefly
            try:
                return lease, fold(await self._store.claim(lease))
            except RunBusy:
                if not (was_held or run_id in held_briefly):
                    raise
            await asyncio.sleep(_POLL_SECONDS)

    async def _exists(self, run_id: str) -> bool:
        try:
            await self._store.summary(run_id)
        except UnknownRun:
            return False
        return True

    async def _ended(self, after: Outcome[Any] | str) -> Run:
        """The run to continue from. An outcome in a waiting state may be out of date."""
        run = fold(after.journal if isinstance(after, Outcome) else await self._store.read(after))
        if isinstance(after, Outcome) and run.kind != "final":
            run = fold(await self._store.read(run.id))
        require_same_protocol(self._runtime.plan, run)
        if run.state == "awaiting_approval":
            closer, prepared = Session(self._runtime), await self._runtime.for_stopping()
            lease, run = await closer._claim(run.id)
            run = await closer._drive(prepared, run, lease, _superseding)
        require_final(run)
        return run

    async def _drive(
        self, prepared: Prepared, run: Run, lease: Lease, opening: Callable[[Run], e.Event | None]
    ) -> Run:
        from turnstate.transport.client import ModelClient

        runtime, tools = self._runtime, self._runtime.tools
        self.recorded = list(run.journal)
        runtime.live[run.id] = self
        self._trace = trace = start_trace(run, runtime.name, runtime.trace_content)
        failure = None
        try:
            event = opening(run)
            if isinstance(event, e.Resume) and run.start.parent != self._parent:
                raise UsageError(
                    f"Run {run.id!r} is part of {run.start.parent!r}. Resume that one."
                )
            require_same_protocol(runtime.plan, run)
            plan = prepared.plan
            self.model = model = ModelClient(plan, prepared.connection, prepared.price)
            model.on_chunk = self._viewer.show_chunk if self._viewer else None

            async def handle(event: e.Event) -> None:
                effects = Effects(
                    plan, run, self._inbox, model, tools, self._deps, self._store, trace
                )
                await drive(
                    *(plan, run, event),
                    store=self._store,
                    lease=lease,
                    effects=effects,
                    observe=self._observe,
                )

            if lease.is_stop_asked and not isinstance(event, e.Begin):
                await handle(e.Cancel(tools.late_news(run)))
                event = event if run.kind != "final" else None
            if event:
                await handle(event)
            tools.forget_recorded(run)
        except BaseException as error:
            failure = error
            raise
        finally:
            if trace:
                trace.end(run, failure)
            if runtime.live.get(run.id) is self:
                del runtime.live[run.id]
            overdue = tools.newly_overdue(run)
            await self._store.release(lease, is_tool_at_work=bool(overdue))
            for call in overdue:
                on_shared_loop(record_late(runtime, lease, call, partial(_record, runtime)))
        return run

    def _observe(self, run: Run, records: Sequence[Record]) -> None:
        self.recorded += records
        log_transitions(run, records)
        for observer in filter(None, [self._trace, self._viewer]):
            observer.show_records(run, records)


async def _record(runtime: Runtime, run_id: str, news: Callable[[Run], e.Event | None]) -> None:
    session, prepared = Session(runtime), await runtime.for_stopping()
    run = fold(await runtime.store.claim(lease := session._lease(run_id)))
    await session._drive(prepared, run, lease, news)


def _superseding(run: Run) -> e.Event | None:
    return e.Supersede() if run.state == "awaiting_approval" else None
