"""Wait in a conversation's line until every run ahead has ended."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, Literal

from turnstate.driver.presence import presence_in
from turnstate.driver.runtime import Runtime
from turnstate.errors import ConversationBlocked, HandedOver, RunBusy, UnknownRun, UsageError
from turnstate.run.duty import may_take_in, require_same_agent
from turnstate.run.folding import fold
from turnstate.run.state import Run
from turnstate.store.base import as_letter
from turnstate.store.refusals import check_not_blocking
from turnstate.store.summaries import RunSummary

_FIRST_PAUSE, _LONGEST_PAUSE, _LONGEST_PAUSE_AT_THE_FRONT = 0.005, 1.0, 0.1


Help = Literal["resume", "cancel", "supersede"]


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
        take_up: Callable[[str, Help], Awaitable[Run | None]],
        outlasts_decisions: bool,
    ) -> None:
        self._runtime, self._store, self._run, self._stopped = runtime, runtime.store, run, stopped
        self._pause, self._enqueue, self._take_up = pause, enqueue, take_up
        self._outlasts_decisions = outlasts_decisions
        self._told: set[str] = set()
        """The runs ahead that have been asked to stop, or have been left the message."""

    async def wait_for_turn(self) -> None:
        """Or for a stop. Raises `HandedOver` once the message is another run's to answer."""
        seconds = _FIRST_PAUSE
        while not self._stopped.done() and (ahead := await self._store.ahead_of(self._run.id)):
            try:
                if await self._move_on(ahead):
                    continue
                longest = min(_LONGEST_PAUSE_AT_THE_FRONT * len(ahead), _LONGEST_PAUSE)
            except ConversationBlocked:
                if not self._outlasts_decisions:
                    raise
                longest = _LONGEST_PAUSE
            await self._pause(seconds := min(seconds * 2, longest))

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
                return await self._help(front, "supersede" if is_waiting else "cancel")
        if start.if_busy == "steer":
            if front.run_id not in self._told:
                await self._store.post(front.run_id, start.run_id, as_letter(start))
                self._told.add(front.run_id)
            if is_waiting:
                await self._leave_with(front)
        if front.kind == "working" and not front.has_owner:
            return await self._help(front, "resume")
        require_not_held_up(self._runtime, front.run_id)
        return False

    async def _leave_with(self, front: RunSummary) -> None:
        start = self._run.start
        try:
            receiver = fold(await self._store.read(front.run_id))
        except UnknownRun:
            return
        if may_take_in(receiver, start):
            raise HandedOver(start.run_id, front.run_id)
        raise ConversationBlocked(
            f"Run {front.run_id!r} waits for a decision, and cannot take this message in: it was "
            "begun with other checks.",
            front.run_id,
        )

    async def _ask_to_stop(self, ahead: Sequence[RunSummary]) -> None:
        """From the back, so that none of them starts when the one before it ends."""
        with suppress(UnknownRun):
            if ahead[0].kind == "waiting":
                front = fold(await self._store.read(ahead[0].run_id))
                require_same_agent(self._runtime.plan, front)
                _require_no_deferred_write(front)
        for run in reversed(ahead):
            if run.kind == "working" and run.run_id not in self._told:
                with suppress(UnknownRun):
                    await self._store.ask_to_stop(run.run_id)
                self._told.add(run.run_id)

    async def _help(self, front: RunSummary, how: Help) -> bool:
        """False if another caller was quicker."""
        try:
            run = await self._take_up(front.run_id, how)
            return run is not None and run.state != front.state
        except (RunBusy, UnknownRun):
            return False
        except UsageError as error:
            raise ConversationBlocked(
                f"Conversation {self._run.start.conversation!r} is held up by run "
                f"{front.run_id!r}, which this agent cannot carry on. {error} Or cancel it with "
                'if_busy="replace".',
                front.run_id,
            ) from None


def _require_no_deferred_write(front: Run) -> None:
    """To cancel would leave it in doubt, and so block the message all the same."""
    for wait in front.waits:
        if wait.state == "awaiting_result" and wait.terms.effect != "read":
            raise ConversationBlocked(
                f"Run {front.id!r} waits for the result of {wait.wire.name}, which may have "
                "changed something. Pass that result first, with resume(results=...).",
                front.id,
            )


def require_not_held_up(runtime: Runtime, run_id: str) -> None:
    if presence_in(runtime.store).is_held_up(run_id):
        raise ConversationBlocked(
            f"Run {run_id!r} is on the event loop that this call blocks. Use `await run`.", run_id
        )
