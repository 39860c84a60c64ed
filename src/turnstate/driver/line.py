"""Wait in a conversation's line until every run ahead has ended."""

import asyncio
import typing
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

from turnstate.driver.owner import keep_alive
from turnstate.driver.presence import presence_in
from turnstate.driver.runtime import Runtime
from turnstate.errors import HandedOver, LineBlocked, RunBusy, UnknownRun, UsageError
from turnstate.journal.call_events import Decision
from turnstate.run.duty import require_same_agent
from turnstate.run.state import Run, fold
from turnstate.store.base import as_letter
from turnstate.store.refusals import check_not_blocking
from turnstate.store.summaries import RunSummary

_FIRST_PAUSE, _LONGEST_PAUSE, _LONGEST_PAUSE_AT_THE_FRONT = 0.005, 1.0, 0.1


class Helper(typing.Protocol):
    """A session, as far as it is needed to move a run ahead on."""

    async def resume(self, run_id: str, decisions: Sequence[Decision], /) -> Run: ...

    async def cancel(self, run_id: str, /) -> Run: ...

    async def supersede(self, run_id: str, /) -> Run: ...

    async def leave_between_calls(self, work: asyncio.Future[Any], /) -> None: ...


class Line:
    """For the owner of one run that has not been admitted."""

    def __init__(
        self,
        runtime: Runtime,
        run: Run,
        stopped: asyncio.Future[Any],
        *,
        pause: Callable[..., Awaitable[None]],
        enqueue: Callable[[], Awaitable[None]],
        helper_for: Callable[[str], Awaitable[Helper]],
        outlasts_decisions: bool,
    ) -> None:
        self._runtime, self._store, self._run, self._stopped = runtime, runtime.store, run, stopped
        self._pause, self._enqueue, self._helper_for = pause, enqueue, helper_for
        self._outlasts_decisions = outlasts_decisions
        self._told: set[str] = set()
        """The runs ahead that have been asked to stop, or have been left the message."""
        self._helping: tuple[Helper, asyncio.Future[Any]] | None = None

    async def wait_for_turn(self) -> None:
        """Or for a stop. Raises `HandedOver` once the message is another run's to answer."""
        seconds = _FIRST_PAUSE
        while not self._stopped.done() and (ahead := await self._store.ahead_of(self._run.id)):
            try:
                if await self._move_on(ahead):
                    continue
                longest = min(_LONGEST_PAUSE_AT_THE_FRONT * len(ahead), _LONGEST_PAUSE)
            except LineBlocked:
                if not self._outlasts_decisions:
                    raise
                longest = _LONGEST_PAUSE
            await self._pause(seconds := min(seconds * 2, longest))

    async def stop_helping(self) -> None:
        """The run that we were carrying on is someone else's message, so it is not cancelled."""
        if self._helping:
            helper, work = self._helping
            await helper.leave_between_calls(work)
            _ = work.cancelled() or work.exception()

    async def _move_on(self, ahead: Sequence[RunSummary]) -> bool:
        """Do what this message's `if_busy` says. Returns whether the run at the front has moved."""
        start, front = self._run.start, ahead[0]
        if self._run.state != "queued":
            await self._enqueue()
        check_not_blocking(start, front)
        is_waiting = front.kind == "waiting" and not front.has_owner
        if start.if_busy == "replace":
            await self._ask_to_stop(ahead)
            if not front.has_owner:
                return await self._help(front, lambda x: x.supersede if is_waiting else x.cancel)
        if start.if_busy == "steer":
            if front.run_id not in self._told:
                await self._store.post(front.run_id, start.run_id, as_letter(start))
                self._told.add(front.run_id)
            if is_waiting:
                raise HandedOver(start.run_id, front.run_id)
        if front.kind == "working" and not front.has_owner:
            return await self._help(front, lambda x: lambda run_id: x.resume(run_id, ()))
        require_not_held_up(self._runtime, front.run_id)
        return False

    async def _ask_to_stop(self, ahead: Sequence[RunSummary]) -> None:
        """From the back, so that none of them starts when the one before it ends."""
        with suppress(UnknownRun):
            if ahead[0].kind == "waiting":
                front = fold(await self._store.read(ahead[0].run_id))
                require_same_agent(self._runtime.plan, front)
        for run in reversed(ahead):
            if run.kind == "working" and run.run_id not in self._told:
                with suppress(UnknownRun):
                    await self._store.ask_to_stop(run.run_id)
                self._told.add(run.run_id)

    async def _help(
        self, front: RunSummary, method: Callable[[Helper], Callable[[str], Awaitable[Run]]]
    ) -> bool:
        """Take up a run that nobody drives. False if another caller was quicker."""
        helper = await self._helper_for(front.run_id)
        self._helping = helper, (work := keep_alive(method(helper)(front.run_id)))
        await self._pause(None, work)
        if not work.done():
            return False
        self._helping = None
        try:
            return work.result().state != front.state
        except (RunBusy, UnknownRun):
            return False
        except UsageError as error:
            raise LineBlocked(
                f"Conversation {self._run.start.conversation!r} is held up by run "
                f"{front.run_id!r}, which this agent cannot carry on. {error} Or cancel it with "
                'if_busy="replace".'
            ) from None


def require_not_held_up(runtime: Runtime, run_id: str) -> None:
    if presence_in(runtime.store).is_held_up(run_id):
        raise LineBlocked(
            f"Run {run_id!r} is on the event loop that this call blocks. Use `await run`."
        )
