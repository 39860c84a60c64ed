"""Get a run's agent and model ready, at its start and whenever another one takes over."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from turnstate.driver.calls.delegation import Outer, require_resumable
from turnstate.driver.owner import Owner
from turnstate.driver.runtime import Prepared, Runtime
from turnstate.journal.call_events import Decision
from turnstate.observe.viewer import Viewer
from turnstate.run import events as e
from turnstate.run.state import Run
from turnstate.store.base import Lease


class PreparingOwner(Owner):
    def __init__(
        self, runtime: Runtime, deps: Any, viewer: Viewer | None, outer: Outer | None
    ) -> None:
        super().__init__(runtime, deps, viewer)
        self._outer, self._take_over = outer, False
        self._outer_tasks = outer.tasks if outer else ()
        self._drops_files = bool(outer and outer.drops_files)
        self._is_helper = False
        """Whether it takes up the run only because a later message is waiting."""
        if outer and outer.stopped.done():
            self.stop()
        elif outer:
            outer.stopped.add_done_callback(self._stop_once)

    async def _drive_on(self, prepared: Prepared, run: Run, lease: Lease, event: e.Event) -> None:
        await self._drive(prepared, run, lease, event)
        while run.awaits_switch:
            prepared = await self._prepared(self._runtime.serving(run), run, lease)
            if self._events.stopped.done():
                await self._drive_stop(run, lease)
            else:
                await self._drive(prepared, run, lease, e.Switch())

    def _resume_event(self, run: Run, lease: Lease, decisions: Sequence[Decision]) -> e.Resume:
        late_news = self._runtime.tools.late_news(run)
        return e.Resume(
            decisions, late_news, lease.finds_tool_at_work, drops_files=self._drops_files
        )

    async def _prepared(
        self, runtime: Runtime, run: Run | None, lease: Lease, decisions: Sequence[Decision] = ()
    ) -> Prepared:
        """If a stop or the deadline comes first, the event queue shows it, and this is a part."""
        events = self._events
        prepared = await runtime.connected()

        async def complete() -> Prepared:
            whole = await runtime.completed(prepared, self._deps, run)
            if run:
                if any(x.may_have_written and not whole.plan.delegates(x) for x in run.due):
                    await self._store.listen_for_tool(lease)
                event = self._resume_event(run, lease, decisions)
                await require_resumable(
                    runtime,
                    whole.plan,
                    run,
                    event,
                    take_over=self._take_over,
                    must_go_on=self._is_helper,
                )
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
