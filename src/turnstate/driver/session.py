"""What a caller can do with a run: start it, resume it or cancel it."""

import asyncio
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from turnstate.conversation.opening import (
    Opening,
    require_continuable,
    require_final,
    require_same_task,
    start_record,
)
from turnstate.driver.delegation import Outer, delegate, require_resumable
from turnstate.driver.owner import POLL_SECONDS, Owner
from turnstate.driver.runtime import Prepared, Runtime
from turnstate.errors import RunBusy, UnknownRun, UsageError
from turnstate.journal.call_events import CallEvent, Decision
from turnstate.journal.records import Started
from turnstate.observe.viewer import Viewer
from turnstate.outcome.outcome import Outcome
from turnstate.run import effects as fx
from turnstate.run import events as e
from turnstate.run.calls.waiting import events_for
from turnstate.run.compatibility import require_same_protocol
from turnstate.run.duty import duty_of, require_same_duty
from turnstate.run.plan import Plan
from turnstate.run.state import Run, fold
from turnstate.store.base import Lease

After = Outcome[Any] | str | None


class Session(Owner):
    def __init__(
        self,
        runtime: Runtime,
        deps: Any = None,
        viewer: Viewer | None = None,
        *,
        outer: Outer | None = None,
    ) -> None:
        super().__init__(runtime, deps, viewer)
        self._outer, self._take_over = outer, False
        if outer and outer.stopped.done():
            self.stop()
        elif outer:
            outer.stopped.add_done_callback(self._stop_once)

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
        self, run_id: str, decisions: Sequence[Decision], take_over: bool = False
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
            if run.is_over:
                return run
            if self._deps is None and not run.stopping:
                runtime.require_deps(run)
            prepared = await self._prepared(run, lease, decisions)
            if self._inbox.stopped.done():
                await self._drive_stop(run, lease)
            if not run.is_over:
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
        while starting := self._presence.preparing(run_id):
            for session in starting:
                session.stop_from_any_thread()
            await asyncio.sleep(POLL_SECONDS)
        if (summary := await self._store.summary(run_id)).kind == "final":
            return fold(await self._store.read(run_id))
        if summary.parent and not self._outer and not await self._has_ended(summary.parent):
            raise UsageError(f"Run {run_id!r} is part of {summary.parent!r}. Cancel that one.")
        require_same_protocol(self._runtime.plan, fold((await self._store.read(run_id))[:1]))
        await self._store.ask_to_stop(run_id)
        while True:
            with suppress(RunBusy):
                return await self._take_up(*await self._claim(run_id), lambda _: None)
            await asyncio.sleep(POLL_SECONDS)

    def _require_resumable(self, run: Run, decisions: Sequence[Decision]) -> None:
        plan, parent = self._runtime.plan, run.start.parent
        if run.kind != "final" and parent and not self._outer:
            raise UsageError(f"Run {run.id!r} is part of {parent!r}. Resume that one.")
        if not self._take_over:
            require_same_duty(plan, run)
        if run.kind != "final":
            require_same_protocol(plan, run)
        events_for(run, decisions)

    def _resume_event(self, run: Run, lease: Lease, decisions: Sequence[Decision]) -> e.Resume:
        return e.Resume(decisions, self._runtime.tools.late_news(run), lease.finds_tool_at_work)

    async def _prepared(
        self, run: Run | None, lease: Lease, decisions: Sequence[Decision] = ()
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
        if self._outer is None or (budget := self._outer.budget) == fx.Budget():
            return prepared
        limits = prepared.plan.limits.within(budget.total_tokens, budget.cost)
        return replace(prepared, plan=replace(prepared.plan, limits=limits))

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
            start = replace(start, parent=outer.start.run_id, parent_call=str(outer.call.ref))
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

    async def _delegate(self, run: Run, order: fx.Delegate) -> CallEvent:
        outer = Outer(run.start, order.call, order.budget, self._inbox.stopped)
        return await delegate(
            order, self._runtime, outer, partial(Session, deps=self._deps, outer=outer)
        )


def _superseding(run: Run) -> e.Event | None:
    return e.Supersede() if run.state == "awaiting_approval" else None
