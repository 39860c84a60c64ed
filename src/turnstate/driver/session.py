"""One caller's turn at a run: get hold of it, drive it, and let go."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from turnstate.blocking import on_shared_loop
from turnstate.driver.delegation import Outer, delegate, require_resumable
from turnstate.driver.effects import Effects
from turnstate.driver.inbox import Inbox
from turnstate.driver.keys import claim_key
from turnstate.driver.late import record_late
from turnstate.driver.loop import drive
from turnstate.driver.presence import presence_in
from turnstate.driver.runtime import Prepared, Runtime
from turnstate.errors import RunBusy, UnknownRun, UsageError
from turnstate.observe.log import log_transitions
from turnstate.observe.tracing import RunTrace, start_trace
from turnstate.observe.viewer import Viewer
from turnstate.run import events as e
from turnstate.run.changes import require_same_protocol
from turnstate.run.conversation import (
    Opening,
    require_continuable,
    require_final,
    require_same_task,
    start_record,
)
from turnstate.run.duty import duty_of, require_same_duty
from turnstate.run.outcome import Outcome
from turnstate.run.plan import Plan
from turnstate.run.records import CallNoted, Record, Started
from turnstate.run.resumption import new_decisions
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
        outer: Outer | None = None,
    ) -> None:
        self._runtime, self._deps, self._viewer, self._outer = runtime, deps, viewer, outer
        self._store, self._presence = runtime.store, presence_in(runtime.store)
        self._inbox = Inbox()
        self.loop = asyncio.get_running_loop()
        self._leaving: asyncio.Future[RunBusy] = self.loop.create_future()
        self._preparing_seconds, self._take_over = 0.0, False
        self._trace: RunTrace | None = None
        self.model: ModelClient | None = None
        self.recorded: list[Record] = []
        """The journal as far as it is stored."""
        if outer and outer.stopped.done():
            self.stop()
        elif outer:
            outer.stopped.add_done_callback(self._stop_once)

    async def guarded(self, work: Callable[[], Awaitable[T]]) -> T:
        """Turn the caller's cancellation into an event, so that the run ends on a true record."""
        task = keep_alive(work())
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            self.stop()
            await asyncio.wait([task])
            raise

    def stop(self) -> None:
        self._inbox.stop("cancel")

    def leave(self) -> None:
        """Let go of the run as it stands, as a crash would, for another owner to take it up."""
        self._leaving.set_result(error := RunBusy("The run was handed over to another owner."))
        self._inbox.put_nowait(error)

    async def start(self, opening: Opening, run_id: str | None, after: After) -> Run:
        self._presence.starting[self] = run_id
        try:
            start, lease = None, self._lease(run_id)
            if not await self._is_repeat(opening, run_id, after):
                prepared = await self._prepared(None, lease)
                start = await self._create(prepared.plan, opening, lease, run_id, after)
        finally:
            del self._presence.starting[self]
        if start is None:
            return await self.resume(lease.run_id, ())
        async with self._holding(run := fold([start]), lease):
            stopped = self._inbox.stopped
            event = e.Stop(stopped.result()) if stopped.done() else e.Begin()
            await self._drive(prepared, run, lease, event)
        return run

    async def enqueue(self, opening: Opening, run_id: str | None, after: After) -> str:
        """Journal a run for someone else to drive."""
        if self._runtime.plan.limits.cost is not None:
            await self._runtime.require_prices()
        lease, plan = self._lease(run_id), self._runtime.plan
        is_repeat = await self._is_repeat(opening, run_id, after)
        if not is_repeat and await self._create(plan, opening, lease, run_id, after, drives=False):
            await self._store.release(lease)
        return lease.run_id

    async def resume(
        self, run_id: str, decisions: Sequence[CallNoted], take_over: bool = False
    ) -> Run:
        # An inner run was put to these checks before its outer run recorded anything.
        runtime, self._take_over = self._runtime, take_over or self._outer is not None
        if (await self._store.summary(run_id)).kind == "final":
            # No claim, so that any number of callers can ask for an outcome at once.
            run = fold(await self._store.read(run_id))
            if not run.is_busy:
                self._require_resumable(run, () if self._outer else decisions)
                return run
        lease, run = await self._claim(run_id)
        async with self._holding(run, lease):
            self._require_resumable(run, decisions)
            if lease.is_stop_asked:
                await self._drive_stop(run, lease)
            if run.kind == "final" and not run.is_busy:
                return run
            if self._deps is None and not run.stopping:
                runtime.require_deps(run)
            prepared = await self._prepared(run, lease, decisions)
            if self._inbox.stopped.done():
                await self._drive_stop(run, lease)
            if run.kind != "final" or run.is_busy:
                duty = duty_of(prepared.plan, run.duty, has_deps=self._deps is not None)
                event = replace(self._resume_event(run, lease, decisions), duty=duty)
                await self._drive(prepared, run, lease, event)
        return run

    async def cancel(self, run_id: str) -> Run:
        """Whoever owns the run, now or next, acts on the request. If nobody does, we do."""
        if self._presence.is_held_up(run_id):
            raise UsageError(
                f"Run {run_id!r} is on the event loop that this call blocks. Use `await cancel`."
            )
        while starting := [
            x for x, name in self._presence.starting.copy().items() if name == run_id
        ]:
            for session in starting:
                session._stop_from_any_thread()
            await asyncio.sleep(_POLL_SECONDS)
        if (summary := await self._store.summary(run_id)).kind == "final":
            return fold(await self._store.read(run_id))
        if summary.parent and not self._outer and not await self._has_ended(summary.parent):
            raise UsageError(f"Run {run_id!r} is part of {summary.parent!r}. Cancel that one.")
        require_same_protocol(self._runtime.plan, fold((await self._store.read(run_id))[:1]))
        await self._store.ask_to_stop(run_id)
        while True:
            with suppress(RunBusy):
                return await self._take_up(*await self._claim(run_id), lambda _: None)
            await asyncio.sleep(_POLL_SECONDS)

    def _require_resumable(self, run: Run, decisions: Sequence[CallNoted]) -> None:
        plan, parent = self._runtime.plan, run.start.parent
        if run.kind != "final" and parent and not self._outer:
            raise UsageError(f"Run {run.id!r} is part of {parent!r}. Resume that one.")
        if not self._take_over:
            require_same_duty(plan, run)
        if run.kind != "final":
            require_same_protocol(plan, run)
        new_decisions(run, decisions)

    def _resume_event(self, run: Run, lease: Lease, decisions: Sequence[CallNoted]) -> e.Resume:
        return e.Resume(decisions, self._runtime.tools.late_news(run), lease.finds_tool_at_work)

    async def _prepared(
        self, run: Run | None, lease: Lease, decisions: Sequence[CallNoted] = ()
    ) -> Prepared:
        """If a stop or the deadline comes first, it shows in the inbox, and this is only a part."""
        runtime, inbox = self._runtime, self._inbox
        prepared = await runtime.connected()

        async def complete() -> Prepared:
            whole = await runtime.completed(prepared, self._deps, run)
            if run:
                if any(x.may_have_written and not whole.plan.delegates(x) for x in run.due):
                    await self._store.listen_for_tool(lease)
                event = self._resume_event(run, lease, decisions)
                await require_resumable(runtime, whole.plan, run, event, take_over=self._take_over)
            return whole

        if (run or not runtime.is_complete(prepared)) and not inbox.stopped.done():
            began, task = self.loop.time(), self.loop.create_task(complete())
            racers: list[asyncio.Future[Any]] = [task, inbox.stopped, self._leaving]
            patience = self._seconds_left(None if run and run.stopping else run)
            try:
                await asyncio.wait(racers, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
            finally:
                is_unfinished = task.cancel()
            self._preparing_seconds += self.loop.time() - began
            if not is_unfinished:
                prepared = task.result()
            elif not inbox.stopped.done():
                inbox.stop("deadline")
        if self._leaving.done():
            raise self._leaving.result()
        if self._outer is None or (budget := self._outer.budget) == e.Budget():
            return prepared
        limits = prepared.plan.limits.within(budget.total_tokens, budget.cost)
        return replace(prepared, plan=replace(prepared.plan, limits=limits))

    def _seconds_left(self, run: Run | None) -> float | None:
        limit = self._runtime.plan.limits.seconds
        return limit and limit - self._preparing_seconds - (run.worked_seconds if run else 0)

    async def _is_repeat(self, opening: Opening, run_id: str | None, after: After) -> bool:
        """Whether this very run exists already. Another run under its id raises."""
        try:
            records = await self._store.read(run_id) if run_id else None
        except UnknownRun:
            return False
        if records:
            after_id = after.run_id if isinstance(after, Outcome) else after
            require_same_task(fold(records[:1]), opening, after_id)
        return bool(records)

    async def _create(
        self,
        plan: Plan,
        opening: Opening,
        lease: Lease,
        run_id: str | None,
        after: After,
        *,
        drives: bool = True,
    ) -> Started | None:
        """None if another caller was quicker with this very run."""
        earlier, outer = None if after is None else await self._read(after), self._outer
        if earlier:
            require_continuable(plan, earlier, opening)
            if drives and self._deps is None and not opening.parts:
                self._runtime.require_deps(earlier)
            earlier = await self._ended(earlier)
        start = start_record(
            *(plan, opening, earlier),
            run_id=lease.run_id,
            nonce=uuid.uuid4().hex,
            at=time.time(),
            has_deps=self._deps is not None,
        )
        start = replace(start, label=self._runtime.label)
        if origin := outer.start if outer else earlier and earlier.start:
            conversation = await self._store.conversation_of(origin)
            start = replace(start, conversation=conversation, keys=origin.keys)
        if outer:
            start = replace(start, parent=outer.start.run_id, parent_call=outer.call.waiting_id)
        if await self._store.create(lease, start, is_named=run_id is not None):
            return start
        await self._is_repeat(opening, run_id, after)
        return None

    async def _read(self, after: Outcome[Any] | str) -> Run:
        """The run to continue from. An outcome that has not ended may be out of date."""
        if isinstance(after, str):
            return fold(await self._store.read(after))
        if (known := fold(after.journal)).kind == "final":
            return known
        if (run := fold(await self._store.read(known.id))).start.nonce != known.start.nonce:
            raise UnknownRun(f"The run {run.id!r} in this agent's store is not that of after=.")
        return run

    async def _ended(self, run: Run) -> Run:
        if run.state == "awaiting_approval":
            closer = Session(self._runtime)
            run = await closer._take_up(*await closer._claim(run.id), _superseding)
        require_final(run)
        return run

    async def _has_ended(self, run_id: str) -> bool:
        try:
            return (await self._store.summary(run_id)).kind == "final"
        except UnknownRun:
            return True

    def _lease(self, run_id: str | None) -> Lease:
        run_id = run_id or f"run-{uuid.uuid4().hex[:16]}"
        return Lease(run_id, self._runtime.plan.limits.lease_seconds, self._stop_from_any_thread)

    def _stop_from_any_thread(self) -> None:
        with suppress(RuntimeError):  # The event loop has closed.
            self.loop.call_soon_threadsafe(self._stop_once)

    def _stop_once(self, *_: object) -> None:
        """One cancellation can arrive by several ways, and a second would end a write's grace."""
        if not self._inbox.stopped.done():
            self.stop()

    async def _claim(self, run_id: str) -> tuple[Lease, Run]:
        held_briefly, lease = self._presence.recording_late, self._lease(run_id)
        while True:
            was_held = run_id in held_briefly
            try:
                return lease, fold(await self._store.claim(lease))
            except RunBusy:
                if not (was_held or run_id in held_briefly):
                    raise
            await asyncio.sleep(_POLL_SECONDS)

    async def _take_up(self, lease: Lease, run: Run, news: Callable[[Run], e.Event | None]) -> Run:
        """For an event that starts no tool, and so needs no preparation."""
        async with self._holding(run, lease):
            if lease.is_stop_asked:
                await self._drive_stop(run, lease)
            if run.kind != "final" and (event := news(run)):
                await self._drive(await self._runtime.for_stopping(), run, lease, event)
        return run

    @asynccontextmanager
    async def _holding(self, run: Run, lease: Lease) -> AsyncIterator[None]:
        runtime, live = self._runtime, self._presence.live
        self.recorded, live[run.id] = list(run.journal), self
        self._trace = trace = start_trace(run, runtime.plan.agent, runtime.trace_content)
        failure = None
        try:
            yield
            runtime.tools.forget_recorded(run)
        except BaseException as error:
            failure = error
            raise
        finally:
            if trace:
                trace.end(run, failure)
            if live.get(run.id) is self:
                del live[run.id]
            overdue = runtime.tools.newly_overdue(run)
            await self._store.release(lease, is_tool_at_work=bool(overdue))
            for call in overdue:
                on_shared_loop(record_late(runtime, lease, call, partial(_record, runtime)))

    async def _drive_stop(self, run: Run, lease: Lease) -> None:
        stopped = self._inbox.stopped
        trigger = stopped.result() if stopped.done() else "cancel"
        event = e.Cancel(self._runtime.tools.late_news(run), trigger)
        await self._drive(await self._runtime.for_stopping(), run, lease, event)

    async def _drive(self, prepared: Prepared, run: Run, lease: Lease, event: e.Event) -> None:
        from turnstate.transport.client import ModelClient

        plan, inbox = prepared.plan, self._inbox
        self.model = model = ModelClient(plan, prepared.connection, prepared.price)
        model.on_chunk = self._viewer.show_chunk if self._viewer else None
        effects = Effects(
            *(plan, run, inbox, model, self._runtime.tools, self._deps, self._trace),
            claim_key=lambda call: claim_key(self._store, lease, call, inbox),
            delegate=partial(self._delegate, run),
        )
        if isinstance(event, e.Begin | e.Resume):
            effects.start_clock(self._seconds_left(run))
        await drive(
            plan, run, event, store=self._store, lease=lease, effects=effects, observe=self._observe
        )

    async def _delegate(self, run: Run, order: e.Delegate) -> CallNoted:
        outer = Outer(run.start, order.call, order.budget, self._inbox.stopped)
        return await delegate(
            order, self._runtime, outer, partial(Session, deps=self._deps, outer=outer)
        )

    def _observe(self, run: Run, records: Sequence[Record]) -> None:
        self.recorded += records
        log_transitions(run, records)
        for observer in filter(None, [self._trace, self._viewer]):
            observer.show_records(run, records)


async def _record(runtime: Runtime, run_id: str, news: Callable[[Run], e.Event | None]) -> None:
    session = Session(runtime)
    run = fold(await runtime.store.claim(lease := session._lease(run_id)))
    await session._take_up(lease, run, news)


def _superseding(run: Run) -> e.Event | None:
    return e.Supersede() if run.state == "awaiting_approval" else None
