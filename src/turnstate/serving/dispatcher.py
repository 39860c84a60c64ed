"""Look for due runs and untold changes, and see to a bounded number of them at a time."""

import asyncio
from collections import Counter
from contextlib import suppress
from functools import partial

from turnstate.driver.owner import CannotCarryOn, Owner
from turnstate.driver.runtime import Runtime
from turnstate.errors import (
    RunBusy,
    StoreError,
    TurnstateError,
    UnknownRun,
)
from turnstate.serving.notices import OnChange, tell
from turnstate.store.chores import Chore, Chores
from turnstate.support.logs import logged, warn, without_text

# A run that another worker lets go is found within this time. An idle worker asks nothing else.
TICK_SECONDS = 0.4
_MOST_NOTICES = 32


class Dispatcher:
    def __init__(
        self, runtime: Runtime, chores: Chores, on_change: OnChange | None, max_runs: int
    ) -> None:
        self._runtime, self._chores, self._on_change = runtime, chores, on_change
        self.max_runs = max_runs
        self._under_way: dict[Chore, asyncio.Task[None]] = {}

    async def keep_dispatching(self) -> None:
        was_away = False
        while True:
            try:
                has_backlog, was_away = await self._dispatch(), False
            except Exception as error:
                if not was_away:
                    warn("service_lost_store", error, agent=self._chores.agent)
                has_backlog, was_away = False, True
            if has_backlog:
                started = self._under_way.values()
                await asyncio.wait(
                    started, timeout=TICK_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
            else:
                await asyncio.sleep(TICK_SECONDS)

    async def finish(self) -> None:
        """Tell of the last changes, within the grace. Other workers see to what is left."""
        self.max_runs = 0
        with suppress(TimeoutError, StoreError):
            async with asyncio.timeout(max(self._runtime.plan.limits.grace_seconds, TICK_SECONDS)):
                for _ in range(2):  # A notice that is under way keeps its run's next from a look.
                    await self._dispatch()
                    await self._wait_for_all()
        for task in self._under_way.values():
            task.cancel()
        await self._wait_for_all()

    async def _wait_for_all(self) -> None:
        if self._under_way:
            await asyncio.wait(self._under_way.values())

    async def _dispatch(self) -> bool:
        """Start the chores for which there is room. Return whether more may be waiting for it."""
        most = {"resume": self.max_runs, "tell": _MOST_NOTICES if self._on_change else 0}
        taken = Counter[str](chore.kind for chore in self._under_way)
        if all(taken[kind] >= most[kind] for kind in most):
            return bool(self._under_way)
        # Chores that are under way may be found again, so they do not make the search shorter.
        found = await self._chores.find(to_resume=most["resume"], to_tell=most["tell"])
        has_backlog = False
        for chore in found:
            if chore not in self._under_way and taken[chore.kind] < most[chore.kind]:
                self._under_way[chore] = task = asyncio.create_task(self._see_to(chore))
                task.add_done_callback(partial(self._forget, chore))
                taken[chore.kind] += 1
                has_backlog |= taken[chore.kind] == most[chore.kind]
        return has_backlog

    def _forget(self, chore: Chore, _: object) -> None:
        del self._under_way[chore]

    async def _see_to(self, chore: Chore) -> None:
        with logged("chore_failed", Exception, run_id=chore.run_id), suppress(UnknownRun):
            if chore.kind == "resume":
                await self._resume(chore.run_id)
            elif self._on_change:
                await tell(self._runtime, self._chores, chore.run_id, self._on_change)

    async def _resume(self, run_id: str) -> None:
        if not (self.max_runs and await self._chores.take_run(run_id)):
            return
        if self.max_runs:
            await self._carry_on(run_id)
        if not self.max_runs:  # This worker has begun to leave, which is no failure of the run's.
            await self._chores.give_back(run_id)

    async def _carry_on(self, run_id: str) -> None:
        owner = Owner(self._runtime)
        try:
            await owner.guarded(partial(owner.resume, run_id, ()))
        except Exception as error:
            if isinstance(error, RunBusy | StoreError) and not isinstance(error, CannotCarryOn):
                return  # Another has it, it waits in line, or the store is away.
            obstacle = str(error) if isinstance(error, TurnstateError) else without_text(error)
            if await self._chores.note_obstacle(run_id, obstacle):
                warn("run_not_resumed", error, run_id=run_id)
