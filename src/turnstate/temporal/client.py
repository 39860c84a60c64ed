"""Start runs on Temporal, and decide about them."""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, Generic, TypeVar

from temporalio.client import Client, WorkflowHandle, WorkflowUpdateFailedError
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from turnstate.agent import Agent
from turnstate.driver import arguments
from turnstate.driver.session import Session
from turnstate.errors import UnknownRun, UsageError
from turnstate.journal import call_events as c
from turnstate.outcome.outcome import Outcome
from turnstate.run.state import fold
from turnstate.support.logs import logged
from turnstate.temporal.messages import TASK_QUEUE, Assignment, Decisions, Status
from turnstate.temporal.worker import runtime_of
from turnstate.temporal.workflow import RunWorkflow

T = TypeVar("T")

_FIRST_POLL_SECONDS, _LAST_POLL_SECONDS = 0.05, 1.0
_NONCE = "turnstate_nonce"


class TemporalAgent(Generic[T]):
    """Start and steer an agent's runs, which Temporal's workers drive.

    Nothing here calls a model or a tool.
    """

    def __init__(
        self,
        agent: Agent[T],
        client: Client,
        *,
        task_queue: str = TASK_QUEUE,
        approval_seconds: float | None = None,
    ) -> None:
        if approval_seconds is not None and not approval_seconds > 0:
            raise UsageError("approval_seconds must be above zero, or None to wait for ever.")
        self._agent, self._runtime, self._client = agent, runtime_of(agent), client
        self._task_queue, self._approval_seconds = task_queue, approval_seconds

    async def start(
        self,
        prompt: arguments.Prompt = None,
        *,
        run_id: str | None = None,
        after: arguments.After = None,
        history: arguments.History = None,
    ) -> str:
        """Journal the prompt, and queue the run. With a `run_id` it is safe to repeat."""
        opening = arguments.opening_for(self._runtime.plan.protocol, prompt, run_id, after, history)
        if run_id is not None:
            await self._require_own_workflow(run_id)
        run_id = await Session(self._runtime).enqueue(opening, run_id, after)
        lease_seconds = self._runtime.plan.limits.lease_seconds
        try:
            await self._client.start_workflow(
                RunWorkflow.run,
                Assignment(run_id, self._approval_seconds, lease_seconds),
                id=self.handle(run_id).id,
                task_queue=self._task_queue,
                memo={_NONCE: await self._nonce(run_id)},
            )
        except WorkflowAlreadyStartedError:
            await self._require_own_workflow(run_id)
        if after is not None:
            await self._tell_of_ending(after.run_id if isinstance(after, Outcome) else after)
        return run_id

    async def _nonce(self, run_id: str) -> str | None:
        with suppress(UnknownRun):
            return fold((await self._runtime.store.read(run_id))[:1]).start.nonce
        return None

    async def _require_own_workflow(self, run_id: str) -> None:
        """A run id is unique in its store, but one namespace may serve several stores."""
        try:
            found = await self.handle(run_id).describe()
        except RPCError as error:
            if error.status == RPCStatusCode.NOT_FOUND:
                return
            raise
        nonce = await found.memo_value(_NONCE, None)
        if not found.close_time and nonce and nonce != await self._nonce(run_id):
            raise UsageError(
                f"The workflow {found.id!r} drives a run of another store. Give each store a "
                "Temporal namespace, or run ids, of its own."
            )

    async def _tell_of_ending(self, run_id: str) -> None:
        """`after=` has closed that run, perhaps while its workflow waited for an approval."""
        with logged("workflow_not_told", RPCError, run_id=run_id):
            if (await self.handle(run_id).describe()).close_time:
                return
            await self.handle(run_id).signal(RunWorkflow.refresh)

    def handle(self, run_id: str) -> WorkflowHandle[RunWorkflow, Status]:
        """Temporal's own handle for the run's workflow."""
        return self._client.get_workflow_handle_for(RunWorkflow.run, f"turnstate/{run_id}")

    async def status(self, run_id: str) -> Status:
        """Ask the workflow how the run stands."""
        await self._require_own_workflow(run_id)
        return await self.handle(run_id).query(RunWorkflow.status)

    async def outcome(self, run_id: str) -> Outcome[T]:
        """Wait until the run is in a final or a waiting state."""
        pause = _FIRST_POLL_SECONDS
        while (await self._runtime.store.summary(run_id)).kind == "working":
            await asyncio.sleep(pause := min(pause * 2, _LAST_POLL_SECONDS))
        return await self._agent.runs.get(run_id)

    async def resume(
        self,
        run_id: str,
        *,
        approve: Iterable[str] = (),
        deny: arguments.Denials = (),
        settle: arguments.Settlements | None = None,
    ) -> Outcome[T]:
        """As `Agent.resume`, on a worker."""
        decisions = Decisions()
        for decision in arguments.decisions_of(approve, deny, settle):
            call_id = str(decision.ref)
            match decision.verdict:
                case c.Approved():
                    decisions.approve.append(call_id)
                case c.Denied():
                    decisions.deny[call_id] = deny[call_id] if isinstance(deny, Mapping) else ""
                case c.FoundApplied(result=result):
                    decisions.applied[call_id] = result
                case c.FoundNotApplied():
                    decisions.not_applied.append(call_id)
        await self._require_own_workflow(run_id)
        if not await self._update(run_id, RunWorkflow.decide, decisions):
            # The run has ended, so this starts nothing. It tells a repeat from a contradiction.
            return await self._agent.resume(
                run_id, approve=decisions.approve, deny=decisions.deny, settle=settle
            )
        return await self._agent.runs.get(run_id)

    async def cancel(self, run_id: str) -> Outcome[T]:
        """As `Agent.cancel`, through the run's workflow."""
        if (summary := await self._runtime.store.summary(run_id)).kind != "final":
            if summary.parent:
                raise UsageError(f"Run {run_id!r} is part of {summary.parent!r}. Cancel that one.")
            await self._require_own_workflow(run_id)
            # Through the journal too, so that the owner hears of it even if no worker is free.
            await self._runtime.store.ask_to_stop(run_id)
            await self._update(run_id, RunWorkflow.cancel)
        return await self._agent.runs.get(run_id)

    async def _update(self, run_id: str, update: Any, *arguments: Any) -> bool:
        """False if the run had ended, and its workflow with it."""
        try:
            await self.handle(run_id).execute_update(update, args=arguments)
        except (RPCError, WorkflowUpdateFailedError) as error:
            if (await self._runtime.store.summary(run_id)).kind == "final":
                return False
            if isinstance(error, RPCError):
                raise
            raise UsageError(getattr(error.cause, "message", str(error))) from None
        return True
