"""What a caller can do with a run: start it, resume it or cancel it."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from turnstate.conversation.inheritance import inheritance
from turnstate.driver.calls.delegation import Outer, delegate, require_resumable
from turnstate.driver.creation import create, is_repeat
from turnstate.driver.line import Help, Line, require_not_held_up
from turnstate.driver.owner import POLL_SECONDS, Owner
from turnstate.driver.request import RunRequest
from turnstate.driver.runtime import Prepared, Runtime
from turnstate.errors import (
    ConversationBlocked,
    HandedOver,
    RunBusy,
    StoreError,
    UnknownRun,
    UsageError,
)
from turnstate.journal.call_events import CallEvent, Decision
from turnstate.journal.records import Started
from turnstate.observe.viewer import Viewer
from turnstate.run import effects as fx
from turnstate.run import events as e
from turnstate.run.calls.waiting import events_for
from turnstate.run.duty import duty_of, require_same_agent, require_same_duty
from turnstate.run.folding import fold
from turnstate.run.plan import Plan
from turnstate.run.resuming.compatibility import require_same_protocol, require_same_task_machine
from turnstate.run.state import Run
from turnstate.store.base import Lease

_LONGEST_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class Neighbours:
    """What a session needs when it moves another run of its conversation on."""

    deps_for: Callable[[str], Awaitable[Any]] | None = None
    on_superseded: Callable[[str], Awaitable[None]] | None = None


class Session(Owner):
    def __init__(
        self,
        runtime: Runtime,
        deps: Any = None,
        viewer: Viewer | None = None,
        *,
        outer: Outer | None = None,
        neighbours: Neighbours | None = None,
        is_detached: bool = False,
    ) -> None:
        super().__init__(runtime, deps, viewer)
        self._outer, self._take_over = outer, False
        self._neighbours, self._is_detached = neighbours or Neighbours(), is_detached
        if outer and outer.stopped.done():
            self.stop()
        elif outer:
            outer.stopped.add_done_callback(self._stop_once)

    async def start(self, request: RunRequest) -> Run:
        if request.opening.if_busy:
            return await self._send(request)
        start, lease = None, self._lease(request.run_id)
        with self._presence.announcing(self, request.run_id):
            if not await is_repeat(self._store, request):
                prepared = await self._prepared(None, lease)
                start = await self._create(prepared.plan, request, lease, self._deps is not None)
        if start is None:
            return await self.resume(lease.run_id, ())
        async with self._holding(run := fold([start]), lease):
            stopped = self._events.stopped
            event = e.Stop(stopped.result()) if stopped.done() else e.Begin()
            await self._drive(prepared, run, lease, event)
        return run

    async def enqueue(self, request: RunRequest) -> str:
        """Journal a run for someone else to drive."""
        if await self._accept(request, lease := self._lease(request.run_id), has_deps=None):
            await self._store.release(lease)
        return lease.run_id

    async def _accept(
        self, request: RunRequest, lease: Lease, has_deps: bool | None
    ) -> Started | None:
        """Store the run before it is prepared, so that its place does not depend on that."""
        async with self._presence.door_of(request.opening.conversation or lease.run_id):
            if self._runtime.plan.limits.cost is not None:
                await self._runtime.require_prices()
            if await is_repeat(self._store, request):
                return None
            return await self._create(self._runtime.plan, request, lease, has_deps)

    async def _send(self, request: RunRequest) -> Run:
        """A message that takes its place in a conversation's line."""
        while True:
            lease = self._lease(request.run_id)
            with self._presence.announcing(self, request.run_id):
                start = await self._accept(request, lease, self._deps is not None)
            if start is None:
                # If the first sender is turned away, the id is free again.
                with suppress(UnknownRun):
                    return await self._follow(lease.run_id, is_own=True)
                continue
            try:
                async with self._holding(run := fold([start]), lease):
                    await self._drive_in_turn(run, lease, may_withdraw=not self._is_detached)
            except HandedOver as message:
                return await self._follow(message.receiver)
            return run

    async def _drive_in_turn(self, run: Run, lease: Lease, *, may_withdraw: bool) -> None:
        """A sender who gets an error will send again, so then the message must not stay."""

        async def enqueue() -> None:
            await self._drive(await self._runtime.for_stopping(), run, lease, e.Begin())

        line = Line(
            *(self._runtime, run, self._events.stopped),
            pause=self._pause,
            enqueue=enqueue,
            take_up=self._help,
            outlasts_decisions=self._is_detached,
        )
        try:
            await line.wait_for_turn()
            prepared = await self._prepared(None, lease)
            if self._events.stopped.done():
                await self._drive_stop(run, lease)
                return
            earlier = await self._store.earlier(run.id)
        except HandedOver:
            raise
        except Exception:
            with suppress(StoreError):
                # This raises `HandedOver` if the run at the front has heard it meanwhile.
                await self._store.summary(run.id)
                if may_withdraw:
                    await self._store.withdraw(lease)
            raise
        await self._drive(
            prepared, run, lease, e.Admit(*inheritance(prepared.plan, run.start, earlier))
        )

    async def _help(self, run_id: str, how: Help) -> Run | None:
        """Take up another sender's run, which nobody drives."""
        deps_for = self._neighbours.deps_for
        deps = await deps_for(run_id) if deps_for else self._deps
        helper = Session(self._runtime, deps, neighbours=self._neighbours)
        work = helper.resume(run_id, ()) if how == "resume" else getattr(helper, how)(run_id)
        return await self._with_helper(helper, work)

    async def _follow(self, run_id: str, *, is_own: bool = False) -> Run:
        """The run as it next stops, whoever drives it. If nobody does, we do."""
        seconds = POLL_SECONDS / 8
        while True:
            try:
                summary = await self._store.summary(run_id)
                if summary.kind != "working" or self._events.stopped.done():
                    run = fold(await self._store.read(run_id))
                    if is_own:
                        require_same_agent(self._runtime.plan, run)
                    if run.kind != "working" or self._events.stopped.done():
                        return run
                elif is_own and not summary.has_owner:
                    return await self.resume(run_id, ())
                elif not summary.has_owner:
                    await self._help(run_id, "resume")
                    await self._stop_helping()
                    continue
            except HandedOver as message:
                run_id, is_own = message.receiver, False
            except ConversationBlocked:
                raise
            except RunBusy:
                pass
            require_not_held_up(self._runtime, run_id)
            await self._pause(seconds := min(seconds * 2, _LONGEST_POLL_SECONDS))

    async def resume(
        self, run_id: str, decisions: Sequence[Decision], take_over: bool = False
    ) -> Run:
        try:
            return await self._resume(run_id, decisions, take_over)
        except HandedOver as message:
            if decisions:
                raise
            return await self._follow(message.receiver)

    async def _resume(self, run_id: str, decisions: Sequence[Decision], take_over: bool) -> Run:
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
            if run.awaits_turn:
                require_same_task_machine(runtime.plan, run)
                await self._drive_in_turn(run, lease, may_withdraw=False)
                return run
            prepared = await self._prepared(run, lease, decisions)
            if self._events.stopped.done():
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

    async def supersede(self, run_id: str) -> Run:
        """Deny the calls that the run waits for, and end it."""
        run = await self._take_up(*await self._claim(run_id), _superseding)
        if tell := self._neighbours.on_superseded:
            await tell(run_id)
        return run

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
        """If a stop or the deadline comes first, the event queue shows it, and this is a part."""
        runtime, events = self._runtime, self._events
        prepared = await runtime.connected()

        async def complete() -> Prepared:
            whole = await runtime.completed(prepared, self._deps, run)
            if run:
                if any(x.may_have_written and not whole.plan.delegates(x) for x in run.due):
                    await self._store.listen_for_tool(lease)
                event = self._resume_event(run, lease, decisions)
                await require_resumable(runtime, whole.plan, run, event, take_over=self._take_over)
            return whole

        if (run or not runtime.is_complete(prepared)) and not events.stopped.done():
            began, task = self.loop.time(), self.loop.create_task(complete())
            patience = self._seconds_left(None if run and run.stopping else run)
            try:
                await self._pause(patience, task)
            finally:
                is_unfinished = task.cancel()
            self._preparing_seconds += self.loop.time() - began
            if not is_unfinished:
                prepared = task.result()
            elif not events.stopped.done():
                events.stop("deadline")
        if self._leaving.done():
            raise self._leaving.result()
        if (outer := self._outer) is None:
            return prepared
        limits = prepared.plan.limits.within(outer.budget.total_tokens, outer.budget.cost)
        return replace(prepared, plan=replace(prepared.plan, limits=limits, outside=outer.outside))

    async def _create(
        self, plan: Plan, request: RunRequest, lease: Lease, has_deps: bool | None
    ) -> Started | None:
        return await create(
            *(self._runtime, plan, request, lease),
            has_deps=has_deps,
            outer=self._outer,
            supersede=lambda run_id: Session(self._runtime).supersede(run_id),
        )

    async def _has_ended(self, run_id: str) -> bool:
        try:
            return (await self._store.summary(run_id)).kind == "final"
        except UnknownRun:
            return True

    async def _delegate(self, run: Run, order: fx.Delegate) -> CallEvent:
        outer = Outer(run.start, order.call, order.budget, order.outside, self._events.stopped)
        return await delegate(
            order, self._runtime, outer, partial(Session, deps=self._deps, outer=outer)
        )


def _superseding(run: Run) -> e.Event | None:
    return e.Supersede() if run.state == "awaiting_approval" else None
