"""A workflow for each run. It only decides when the one loop is to be given another turn."""

import asyncio
from dataclasses import replace
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

from turnstate.temporal.messages import (
    ERASED,
    NONCE,
    USAGE_ERROR,
    ActivityInput,
    Assignment,
    Decisions,
    Status,
)

# Retrying is always safe, because the journal decides what may start. `Limits` end the run.
_RETRY = RetryPolicy(maximum_interval=timedelta(seconds=10))
_NO_LIMIT = timedelta(days=365)
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 3600.0
# Each look adds to the history, and a run may wait for years.
_FIRST_LOOK, _RAREST_LOOK = 60.0, 86_400.0
_LOOK_TIMEOUT = timedelta(minutes=1)
_AWAITING_A_PERSON = ("awaiting_approval", "awaiting_confirmation")


@workflow.defn(name="turnstate.run")
class RunWorkflow:
    @workflow.init
    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._nonce: str | None = workflow.memo_value(NONCE, None)
        self._status = Status()
        self._watcher: asyncio.Task[None] | None = None
        self._steps_under_way = 0
        self._pause = 0.0
        self._waiting_since: dict[str, float] = {}

    @workflow.run
    async def run(self, assignment: Assignment) -> Status:
        try:
            await self._advance(ActivityInput(assignment.run_id))
            # A workflow that was already waiting at an upgrade has no looks in its history.
            if not self._status.is_final and workflow.patched("looks-for-erasure"):
                self._watcher = asyncio.create_task(self._watch_for_erasure())
            while not self._status.is_final:
                await self._wait()
        except (asyncio.CancelledError, ActivityError):
            if workflow.cancellation_reason() is None:
                raise
            await self._advance(ActivityInput(assignment.run_id, cancels=True))
            raise asyncio.CancelledError from None
        await workflow.wait_condition(workflow.all_handlers_finished)
        return self.status()

    async def _wait(self) -> None:
        """Until the run has moved, a wait has timed out, or a tool may have ended."""
        seen, patience, left = self._status.length, self._assignment.approval_seconds, None
        oldest = None
        if patience and self._waiting_since:
            oldest = min(self._waiting_since.values())
            left = max(oldest + patience - workflow.time(), 0.001)
        elif self._status.is_tool_at_work:
            left = self._pause = min(self._pause * 2 or _FIRST_PAUSE, _LONGEST_PAUSE)
        if deadline := self._status.deadline:
            # A worker's clock may be behind this one.
            until_then = max(deadline - workflow.time(), _FIRST_PAUSE)
            if left is None or until_then < left:
                left, oldest = until_then, None
        try:
            await workflow.wait_condition(
                lambda: self._status.length > seen or self._status.state == ERASED, timeout=left
            )
        except TimeoutError:
            expired = [call for call, since in self._waiting_since.items() if since == oldest]
            await self._advance(ActivityInput(self._assignment.run_id, expired=expired))

    async def _watch_for_erasure(self) -> None:
        """Look now and then whether the run is erased. Whoever erases it cannot tell us."""
        pause = _FIRST_LOOK
        while True:
            await workflow.sleep(pause)
            await self._look_for_run()
            pause = min(pause * 2, _RAREST_LOOK)

    @workflow.update
    async def is_erased(self) -> bool:
        """Ask a worker whether the run has left its store. If so, the workflow ends."""
        await self._look_for_run()
        return self._status.state == ERASED

    async def _look_for_run(self) -> None:
        is_erased: bool = await workflow.execute_activity(
            "turnstate.is_erased",
            ActivityInput(self._assignment.run_id, nonce=self._nonce),
            result_type=bool,
            start_to_close_timeout=_LOOK_TIMEOUT,
            retry_policy=_RETRY,
        )
        if is_erased:
            self._status = Status(ERASED, is_final=True)

    @workflow.update
    async def decide(self, decisions: Decisions) -> Status:
        try:
            await self._advance(ActivityInput(self._assignment.run_id, decisions))
        except ActivityError as error:
            cause = error.cause.message if isinstance(error.cause, ApplicationError) else str(error)
            raise ApplicationError(cause, type=USAGE_ERROR) from None
        return self.status()

    @workflow.update
    async def cancel(self) -> Status:
        await self._advance(ActivityInput(self._assignment.run_id, cancels=True))
        return self.status()

    @workflow.signal
    async def refresh(self) -> None:
        """Look at the run again, since it was moved on without its workflow."""
        await self._advance(ActivityInput(self._assignment.run_id))

    @workflow.query
    def status(self) -> Status:
        return replace(self._status, is_working=self._steps_under_way > 0)

    async def _advance(self, step: ActivityInput) -> None:
        self._steps_under_way += 1
        try:
            status: Status = await workflow.execute_activity(
                "turnstate.advance",
                replace(step, nonce=self._nonce),
                result_type=Status,
                start_to_close_timeout=_NO_LIMIT,
                heartbeat_timeout=timedelta(seconds=self._assignment.heartbeat_seconds),
                retry_policy=_RETRY,
            )
        finally:
            self._steps_under_way -= 1
        if self._status.state == ERASED:
            return
        if status.length >= self._status.length or status.state == ERASED:
            self._status, since = status, self._waiting_since
            asked = status.waiting if status.state in _AWAITING_A_PERSON else []
            self._waiting_since = {call: since.get(call, workflow.time()) for call in asked}
