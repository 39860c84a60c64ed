"""What a caller can do with a run: start it, resume it or cancel it."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from turnstate.conversation.compaction import text_to_summarise
from turnstate.conversation.opening import Identity, Opening
from turnstate.driver.calls import outside
from turnstate.driver.calls.delegation import Outer, delegate
from turnstate.driver.creation import create, is_repeat
from turnstate.driver.messages.line import Help
from turnstate.driver.messages.sender import Sender
from turnstate.driver.presence import POLL_SECONDS
from turnstate.driver.request import RunRequest
from turnstate.driver.runtime import Runtime
from turnstate.errors import (
    HandedOver,
    RunBusy,
    UnknownRun,
    UsageError,
)
from turnstate.journal.call_events import CallEvent, Decision
from turnstate.journal.records import Started
from turnstate.journal.view_changes import Summarised, SummaryAsked, SummaryAttempt
from turnstate.observe.viewer import Viewer
from turnstate.run import effects as fx
from turnstate.run import events as e
from turnstate.run.calls.waiting import events_for, still_fitting
from turnstate.run.duty import duty_of, require_same_duty
from turnstate.run.folding import fold
from turnstate.run.plan import Plan
from turnstate.run.resuming.compatibility import (
    TAKE_OVER,
    require_same_protocol,
    require_task_files,
)
from turnstate.run.state import Run
from turnstate.store.base import Lease


@dataclass(frozen=True)
class Neighbours:
    """What a session needs when it moves another run of its conversation on."""

    on_superseded: Callable[[str], Awaitable[None]] | None = None


class Session(Sender):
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
        super().__init__(runtime, deps, viewer, outer, is_detached=is_detached)
        self._neighbours = neighbours or Neighbours()
        self._sender: Identity | None = None
        """That of the message which this session sees through."""
        self._has_deps_settled = deps is not None or outer is not None

    async def start(self, request: RunRequest) -> Run:
        self._sender, self._has_deps_settled = Identity.of(request.opening), True
        begin = self._send if request.opening.if_busy else self._start
        run = await begin(request)
        # The run that a steering message was left with is not its sender's to drive.
        own_id = self._held.id if self._held else request.run_id
        return await self._with_early_results(run) if run.id == own_id else run

    async def _start(self, request: RunRequest) -> Run:
        start, lease = None, self._lease(request.run_id)
        with self._presence.announcing(self, request.run_id):
            if not await is_repeat(self._runtime, request, self._deps, self._outer):
                prepared = await self._prepared(self._runtime, None, lease)
                start = await self._create(prepared.plan, request, lease, self._deps is not None)
        if start is None:
            return await self.resume(lease.run_id, ())
        async with self._holding(run := fold([start]), lease):
            if run.holder:
                prepared = await self._prepared(self._runtime.serving(run), None, lease)
            stopped = self._events.stopped
            event = e.Stop(stopped.result()) if stopped.done() else e.Begin()
            await self._drive_on(prepared, run, lease, event)
        return run

    async def enqueue(self, request: RunRequest) -> str:
        """Journal a run for someone else to drive."""
        if await self._accept(request, lease := self._lease(request.run_id), has_deps=None):
            await self._store.release(lease)
        return lease.run_id

    async def _help(self, run_id: str, how: Help) -> Run | None:
        deps = None
        if not self._runtime.deps_for:
            theirs = fold((await self._store.read(run_id))[:1]).start
            if self._sender == Identity.of(theirs):
                deps = self._deps
            elif how == "resume":
                raise UsageError(
                    f"Run {run_id!r} was begun with another given= or other labels=, so these deps "
                    "may be another user's. Resume it yourself, or give the agent a deps_for=."
                )
        helper = Session(self._runtime, deps, neighbours=self._neighbours)
        helper._is_helper = True
        work = helper.resume(run_id, ()) if how == "resume" else getattr(helper, how)(run_id)
        return await self._with_helper(helper, work)

    async def resume(
        self, run_id: str, decisions: Sequence[Decision], take_over: bool = False
    ) -> Run:
        # An inner run was put to these checks before its outer run recorded anything.
        self._take_over = take_over or self._outer is not None
        self._drops_files |= take_over
        may_leave = not self._outer and outside.are_deliveries(decisions)
        if decisions:
            await self._find_deps(run_id)
        if not self._outer:
            run_id, decisions = await outside.received(
                self._runtime, run_id, decisions, self._deps, take_over=take_over
            )
        try:
            run = await self._resume(run_id, decisions)
        except HandedOver as message:
            if decisions:
                raise
            return await self._follow_receiver(message)
        except RunBusy:
            if not may_leave:
                raise
            run = await self._leave_results(run_id, decisions)
        return await self._with_early_results(run)

    async def _leave_results(self, run_id: str, deliveries: Sequence[Decision]) -> Run:
        """An owner at work may be waiting for this very caller, who so must not wait for it."""
        await outside.post(self._runtime, run_id, deliveries)
        while True:
            with suppress(RunBusy):
                return await self._resume(run_id, ())
            run = fold(await self._store.read(run_id))
            if run.kind != "waiting" or self._events.stopped.done():
                return run
            await self._pause(POLL_SECONDS)

    async def _with_early_results(self, run: Run) -> Run:
        """Looked for after the run is let go, so that their sender or we are sure to go on."""
        if run.kind == "final" and any(call.took("delivered") for call in run.calls.values()):
            await outside.posted(self._runtime, run)
        with suppress(RunBusy):
            while run.kind == "waiting" and not self._outer:
                if not await outside.posted(self._runtime, run):
                    break
                run = await self._resume(run.id, ())
        return run

    async def _resume(self, run_id: str, decisions: Sequence[Decision]) -> Run:
        runtime = self._runtime
        if (await self._store.summary(run_id)).kind == "final":
            # No claim, so that any number of callers can ask for an outcome at once.
            run = fold(await self._store.read(run_id))
            if not run.is_busy:
                self._require_resumable(run, () if self._outer else decisions)
                return run
        await self._find_deps(run_id)
        lease, run = await self._claim(run_id)
        async with self._holding(run, lease):
            if self._outer:
                # All that was ever passed down comes again, and a result may have overtaken some.
                early, decisions = [], still_fitting(run, decisions)
            else:
                early = outside.early_for_inner_runs(run, decisions)
                decisions = [x for x in decisions if x not in early]
            self._require_resumable(run, decisions)
            self._sender = self._sender or Identity.of(run.start)
            if lease.is_stop_asked:
                await self._drive_stop(run, lease)
            if run.is_over:
                return run
            if self._deps is None and not (run.stopping or self._events.stopped.done()):
                runtime.require_deps(run)
            if run.awaits_turn:
                if not (self._take_over or self._is_helper):
                    require_task_files(runtime.plan, run, TAKE_OVER)
                await self._drive_in_turn(run, lease)
                return run
            if early:
                await outside.post(runtime, run_id, early)
            posted = await outside.posted(runtime, run) if run.unended else []
            prepared = await self._prepared(runtime.serving(run), run, lease, [*decisions, *posted])
            if self._events.stopped.done():
                await self._drive_stop(run, lease)
                # The stop may have ended a call that one of them was for.
                posted = await outside.posted(runtime, run) if posted else []
            if not run.is_over:
                decisions = [*decisions, *posted]
                duty = duty_of(prepared.plan, run.duty, has_deps=self._deps is not None)
                event = replace(self._resume_event(run, lease, decisions), duty=duty)
                await self._drive_on(prepared, run, lease, event)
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
        run = fold(await self._store.read(run_id))
        require_same_protocol(plan := self._runtime.serving(run).plan, run)
        if any(hook.takes_context for hook in plan.hooks.at("after_call")):
            await self._find_deps(run_id)
        while True:
            # Each time, as a message may be withdrawn, and sent again under the same id.
            await self._store.ask_to_stop(run_id)
            with suppress(RunBusy):
                lease, run = await self._claim(run_id)
                lease.is_stop_asked = True
                run = await self._take_up(lease, run, lambda _: None)
                with suppress(UsageError):  # To cancel takes less of the run's agent than this.
                    run = await self._with_early_results(run)
                return run
            await asyncio.sleep(POLL_SECONDS)

    async def supersede(self, run_id: str) -> Run:
        """Deny the calls that the run waits for, and end it."""
        run = await self._take_up(*await self._claim(run_id), _superseding)
        if tell := self._neighbours.on_superseded:
            await tell(run_id)
        return run

    async def _find_deps(self, run_id: str) -> None:
        """Ask the agent's `deps_for`, once, unless the caller has brought deps."""
        if self._has_deps_settled or self._runtime.deps_for is None:
            return
        self._has_deps_settled = True
        asking = self.loop.create_task(self._runtime.deps_of(run_id))
        try:
            await self._pause(None, asking)
        finally:
            is_unfinished = asking.cancel()
        if not is_unfinished:
            self._deps = asking.result()

    def _require_resumable(self, run: Run, decisions: Sequence[Decision]) -> None:
        plan, parent = self._runtime.serving(run).plan, run.start.parent
        if run.kind != "final" and parent and not self._outer:
            raise UsageError(f"Run {run.id!r} is part of {parent!r}. Resume that one.")
        if not self._take_over:
            require_same_duty(plan, run)
        if run.kind != "final":
            require_same_protocol(plan, run)
        events_for(run, decisions)

    async def _create(
        self, plan: Plan, request: RunRequest, lease: Lease, has_deps: bool | None
    ) -> Started | None:
        began = self.loop.time()
        start = await create(
            *(self._runtime, plan, request, lease),
            deps=self._deps,
            has_deps=has_deps,
            outer=self._outer,
            supersede=lambda run_id: Session(self._runtime).supersede(run_id),
        )
        if plan.hooks.at("on_prompt"):
            self._preparing_seconds += self.loop.time() - began
        return start

    async def _has_ended(self, run_id: str) -> bool:
        try:
            return (await self._store.summary(run_id)).kind == "final"
        except UnknownRun:
            return True

    async def _delegate(self, run: Run, lease: Lease, order: fx.Delegate) -> CallEvent:
        stopped = self._events.stopped
        outer = Outer(
            run.start,
            lease,
            order.call,
            order.budget,
            order.outside,
            stopped,
            run.tasks,
            self._drops_files,
        )

        def open_session(inner: Runtime) -> Session:
            own = self._viewer
            viewer = own.for_inner_run(order.call.id, inner.plan.output) if own else None
            return Session(inner, self._deps, viewer, outer=outer)

        return await delegate(order, self._runtime.serving(run), outer, open_session)

    async def _summarise(self, run: Run, asked: SummaryAsked) -> Summarised:
        runtime = self._runtime.serving(run).summariser(asked.strategy)
        written = await Session(runtime).start(RunRequest(Opening([text_to_summarise(run, asked)])))
        attempts = ((x.request.at, x.fullest) for x in written.attempts)
        return Summarised(
            written.state,
            [SummaryAttempt(at, x.at, x.reply, x.establishes) for at, x in attempts if x],
        )


def _superseding(run: Run) -> e.Event | None:
    return e.Supersede() if run.state in ("awaiting_approval", "awaiting_result") else None
