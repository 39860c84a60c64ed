"""See a message through: into its conversation's line, and on to the run that answers it."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from turnstate.conversation.inheritance import holder_after, inheritance
from turnstate.driver.calls.delegation import Outer
from turnstate.driver.creation import is_repeat
from turnstate.driver.messages.line import Help, Line, require_not_held_up
from turnstate.driver.preparation import PreparingOwner
from turnstate.driver.presence import POLL_SECONDS
from turnstate.driver.request import RunRequest
from turnstate.driver.runtime import Runtime
from turnstate.errors import (
    ConversationBlocked,
    HandedOver,
    RunBusy,
    StoreError,
    UnknownRun,
    UsageError,
)
from turnstate.journal.call_events import Decision
from turnstate.journal.records import Heard, Started
from turnstate.observe.viewer import Viewer
from turnstate.run import events as e
from turnstate.run.duty import require_same_agent
from turnstate.run.folding import fold
from turnstate.run.plan import Plan
from turnstate.run.state import Run
from turnstate.store.base import Lease

_LONGEST_POLL_SECONDS = 0.25


class Sender(PreparingOwner):
    def __init__(
        self,
        runtime: Runtime,
        deps: Any,
        viewer: Viewer | None,
        outer: Outer | None,
        *,
        is_detached: bool,
    ) -> None:
        super().__init__(runtime, deps, viewer, outer)
        self._is_detached, self._has_stored_message = is_detached, False

    @abstractmethod
    async def resume(self, run_id: str, decisions: Sequence[Decision]) -> Run:
        """Take up a run of this caller's own."""

    @abstractmethod
    async def _help(self, run_id: str, how: Help) -> Run | None:
        """Take up another sender's run, which nobody drives."""

    @abstractmethod
    async def _create(
        self, plan: Plan, request: RunRequest, lease: Lease, has_deps: bool | None
    ) -> Started | None:
        """Store a new run. None if the request only repeats one that is there."""

    async def _accept(
        self, request: RunRequest, lease: Lease, has_deps: bool | None
    ) -> Started | None:
        """Store the run before it is prepared, so that its place does not depend on that."""
        async with self._presence.door_of(request.opening.conversation or lease.run_id):
            if self._runtime.plan.limits.cost is not None:
                await self._runtime.require_prices()
            if await is_repeat(self._runtime, request, self._deps):
                return None
            return await self._create(self._runtime.plan, request, lease, has_deps)

    async def _send(self, request: RunRequest) -> Run:
        """A message that takes its place in a conversation's line."""
        while True:
            lease = self._lease(request.run_id)
            try:
                with self._presence.announcing(self, request.run_id):
                    start = await self._accept(request, lease, self._deps is not None)
            except ConversationBlocked as blocked:
                if await self._end_overdue_wait(blocked.run_id):
                    continue
                raise
            if start is None:
                # If the first sender is turned away, the id is free again.
                with suppress(UnknownRun):
                    return await self._follow(lease.run_id, is_own=True)
                continue
            self._has_stored_message = True
            try:
                async with self._holding(run := fold([start]), lease):
                    await self._drive_in_turn(run, lease)
            except HandedOver as message:
                return await self._follow_receiver(message)
            except RunBusy as error:
                if isinstance(error, ConversationBlocked) or self._leaving.done():
                    raise
                # Another owner has taken it over. An error would say that it was not accepted.
                return await self._follow(run.id, is_own=True)
            return run

    async def _end_overdue_wait(self, run_id: str) -> bool:
        """Nobody drives a run that waits, so a deadline is noticed by whoever comes next."""
        with suppress(UsageError, RunBusy):
            waits = fold(await self._store.read(run_id)).blocking_waits
            if any(wait.is_overdue(time.time()) for wait in waits):
                run = await self._help(run_id, "resume")
                return run is not None and run.blocking_waits != waits
        await self._stop_helping()
        return False

    async def _drive_in_turn(self, run: Run, lease: Lease) -> None:
        """A sender who gets an error will send again, so then the message must not stay."""

        async def enqueue() -> None:
            await self._drive_bare(run, lease, e.Begin())

        if run.start.is_blocked:
            await enqueue()
            return
        line = Line(
            *(self._runtime, run, self._events.stopped),
            pause=self._pause,
            enqueue=enqueue,
            take_up=self._help,
            outlasts_decisions=self._is_detached,
        )
        try:
            await line.wait_for_turn()
            stopped, runtime = self._events.stopped, self._runtime
            earlier = None if stopped.done() else await self._store.earlier(run.id)
            serving = runtime.held_by(holder_after(runtime.plan, earlier))
            prepared = await self._prepared(serving, None, lease)
            if stopped.done():
                await self._drive_stop(run, lease)
                return
        except HandedOver:
            raise
        except Exception:
            # A detached sender may leave after its first event, and would then never hear of this.
            may_have_left = self._is_detached and run.state == "queued"
            # Each raises `HandedOver` if the run at the front has heard it meanwhile.
            if self._has_stored_message and not may_have_left:
                await self._store.withdraw(lease)
            else:
                with suppress(StoreError):
                    await self._store.summary(run.id)
            raise
        inherited, duty = inheritance(prepared.plan, run.start, earlier)
        await self._drive_on(prepared, run, lease, e.Admit(inherited, duty, self._drops_files))

    async def _follow_receiver(self, message: HandedOver) -> Run:
        """A run can end without taking the message in, which then has its own turn after all."""
        run = await self._follow(message.receiver)
        heard = (record.id for record in run.journal if isinstance(record, Heard))
        if run.kind != "final" or message.run_id in heard:
            return run
        return await self._follow(message.run_id, is_own=True)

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
