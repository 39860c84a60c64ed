"""Start runs on Temporal, and decide about them."""

import asyncio
import uuid
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from temporalio.client import (
    Client,
    WorkflowHandle,
    WorkflowUpdateFailedError,
    WorkflowUpdateRPCTimeoutOrCancelledError,
)
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from turnstate.agent import Agent
from turnstate.driver import arguments, confirming
from turnstate.driver.creation import After
from turnstate.driver.owner import Owner
from turnstate.driver.results import received
from turnstate.errors import UnknownRun, UsageError
from turnstate.journal.records import Decided, DecisionsRefused, IfBusy
from turnstate.outcome.outcome import Outcome
from turnstate.protocols.media import Parts
from turnstate.store.refusals import require_own_run
from turnstate.temporal.messages import NONCE, TASK_QUEUE, Assignment, Decisions, Status
from turnstate.temporal.worker import handle_of, is_missing, nonce_of, runtime_of, tell_of_ending
from turnstate.temporal.workflow import RunWorkflow

T = TypeVar("T")
D = TypeVar("D")

_ANSWER_SECONDS = 10.0


class TemporalAgent(Generic[T]):
    """Start and steer an agent's runs, which Temporal's workers drive.

    Nothing here calls a model or a tool. `deps` is for the hooks that must be asked before a prompt
    or a result is stored, and so are asked here. `take_over` is as for `worker`.
    """

    def __init__(
        self,
        agent: Agent[T, D],
        client: Client,
        *,
        task_queue: str = TASK_QUEUE,
        approval_seconds: float | None = None,
        deps: D | None = None,
        take_over: bool = False,
    ) -> None:
        self._deps: Any = deps
        self._take_over = take_over
        if approval_seconds is not None and not approval_seconds > 0:
            raise UsageError("approval_seconds must be above zero, or None to wait for ever.")
        self._agent, self._runtime, self._client = agent, runtime_of(agent), client
        self._task_queue, self._approval_seconds = task_queue, approval_seconds

    async def start(
        self,
        prompt: arguments.Prompt = None,
        *,
        run_id: str | None = None,
        after: After = None,
        history: arguments.History = None,
        conversation: str | None = None,
        labels: arguments.Labels = None,
        if_busy: IfBusy = "wait",
        given: arguments.Given = None,
        by: str | None = None,
    ) -> str:
        """Journal the prompt, and queue the run. With a `run_id` it is safe to repeat.

        A yes to the question of the run in `after=` resumes that run, and returns its id.
        """
        request = arguments.request_for(
            self._runtime.plan.protocol,
            prompt,
            run_id,
            after,
            history,
            conversation,
            labels,
            if_busy,
            given,
            by,
        )
        if yes := await confirming.yes_after(self._runtime, request, self._deps):
            await self._decide(str(request.after_id), Decided([], yes))
            return str(request.after_id)
        if run_id is not None:
            await self._require_own_workflow(run_id)
        run_id = await Owner(self._runtime, self._deps).enqueue(request)
        lease_seconds = self._runtime.plan.limits.lease_seconds
        try:
            await self._client.start_workflow(
                RunWorkflow.run,
                Assignment(run_id, self._approval_seconds, lease_seconds),
                id=self.handle(run_id).id,
                task_queue=self._task_queue,
                memo={NONCE: await self._nonce(run_id)},
            )
        except WorkflowAlreadyStartedError:
            await self._require_own_workflow(run_id)
        if request.after_id is not None:
            await tell_of_ending(self._client, request.after_id)
        return run_id

    async def _nonce(self, run_id: str) -> str | None:
        with suppress(UnknownRun):
            return await nonce_of(self._runtime.store, run_id)
        return None

    async def _require_own_workflow(self, run_id: str) -> None:
        """End a workflow that has outlived its run, and refuse one that is another store's.

        A run id is unique in its store, but one namespace may serve several stores.
        """
        try:
            found = await self.handle(run_id).describe()
        except RPCError as error:
            if error.status == RPCStatusCode.NOT_FOUND:
                return
            raise
        if found.close_time:
            return
        if not await is_missing(self._runtime.store, run_id, await found.memo_value(NONCE, None)):
            return
        try:
            is_free = await _end_if_erased(self._client, found.id, found.run_id)
        except TimeoutError:
            raise UsageError(
                f"The workflow {found.id!r} drives a run that was erased, or one of another store. "
                f"No worker on the task queue {found.task_queue!r} has said which. Try again when "
                "one is free."
            ) from None
        if not is_free:
            raise UsageError(
                f"The workflow {found.id!r} drives a run of another store. Give each store a "
                "Temporal namespace, or run ids, of its own."
            )

    def handle(self, run_id: str) -> WorkflowHandle[RunWorkflow, Status]:
        """Temporal's own handle for the run's workflow."""
        return handle_of(self._client, run_id)

    async def status(self, run_id: str) -> Status:
        """Ask the workflow how the run stands."""
        await self._require_own_workflow(run_id)
        return await self.handle(run_id).query(RunWorkflow.status)

    async def outcome(self, run_id: str) -> Outcome[T]:
        """Wait until the run is in a final or a waiting state.

        For a yes, or a message that steers, it is the run that the message was left with.
        """
        store = self._runtime.store
        while True:
            summary = await store.summary(run_id)
            if summary.kind != "working" and not summary.receiver:
                return await self._agent.runs.get(run_id)
            seen = await store.activities(summary.conversation_id)
            for front in seen.line[:1] if summary.state == "queued" else ():
                # A yes lies in the inbox too, until a worker has resumed the run with it.
                is_held_up = front.kind == "waiting" and front.state != "awaiting_confirmation"
                if is_held_up and run_id in await store.inbox(front.run_id):
                    return await self._agent.runs.get(front.run_id)
            run_id = summary.receiver or run_id
            if run_id in seen and seen[run_id].kind == "working":
                await store.until(summary.conversation_id, seen.__ne__)

    async def resume(
        self,
        run_id: str,
        *,
        approve: Iterable[str] = (),
        deny: arguments.Denials = (),
        edit: arguments.Edits = None,
        results: arguments.Results = None,
        settle: arguments.Settlements | None = None,
        by: str | None = None,
        role: str | None = None,
    ) -> Outcome[T]:
        """As `Agent.resume`, on a worker."""
        given = arguments.decisions_of(approve, deny, settle, results, edit, by, role)
        run_id, decisions = await received(
            self._runtime, run_id, given, self._deps, take_over=self._take_over
        )
        if not await self._decide(run_id, Decided([*decisions])):
            # The run has ended, so this starts nothing. It tells a repeat from a contradiction.
            await Owner(self._runtime).resume(run_id, decisions)
        return await self._agent.runs.get(run_id)

    async def _decide(self, run_id: str, decided: Decided) -> bool:
        """Have a worker resume the run with these. Return False if it had ended."""
        await self._require_own_workflow(run_id)
        sent = Decisions(f"decisions-{uuid.uuid4().hex}")
        await self._runtime.store.post(run_id, sent.letter, decided)
        # After any other failure, a worker may still be about to read the letter.
        try:
            was_taken = await self._update(run_id, RunWorkflow.decide, sent)
        except UsageError:
            if reason := await self._clear_letters(run_id, sent):
                raise UsageError(reason) from None
            raise
        await self._clear_letters(run_id, sent)
        return was_taken

    async def _clear_letters(self, run_id: str, sent: Decisions) -> str | None:
        """Take the decisions out of the inbox, and return the worker's reason if it refused."""
        store = self._runtime.store
        await store.discard(sent.letter)
        refusal = (await store.inbox(run_id)).get(sent.refusal)
        if not isinstance(refusal, DecisionsRefused):
            return None
        await store.discard(sent.refusal)
        return refusal.reason

    async def send(self, run_id: str, text: str | Parts, *, message_id: str | None = None) -> str:
        """As `Agent.send`."""
        return await self._agent.send(run_id, text, message_id=message_id, deps=self._deps)

    async def cancel(self, run_id: str) -> Outcome[T]:
        """As `Agent.cancel`, through the run's workflow."""
        if (summary := require_own_run(await self._runtime.store.summary(run_id))).kind != "final":
            if summary.parent:
                raise UsageError(f"Run {run_id!r} is part of {summary.parent!r}. Cancel that one.")
            await self._require_own_workflow(run_id)
            # Through the journal too, so that the owner hears of it even if no worker is free.
            await self._runtime.store.ask_to_stop(run_id)
            await self._update(run_id, RunWorkflow.cancel)
        return await self._agent.runs.get(run_id)

    async def _update(self, run_id: str, update: Any, *arguments: Any) -> bool:
        """Send an update. Return False if the run had ended, and its workflow with it."""
        try:
            await self.handle(run_id).execute_update(update, args=arguments)
        except (RPCError, WorkflowUpdateFailedError) as error:
            if (await self._runtime.store.summary(run_id)).kind == "final":
                return False
            if isinstance(error, RPCError):
                raise
            raise UsageError(getattr(error.cause, "message", str(error))) from None
        return True


async def _end_if_erased(client: Client, workflow_id: str, execution_id: str) -> bool:
    """Return whether the workflow has ended. Only its own workers can look into its store."""
    handle = client.get_workflow_handle(workflow_id, run_id=execution_id)
    try:
        async with asyncio.timeout(_ANSWER_SECONDS):
            try:
                if not await handle.execute_update(RunWorkflow.is_erased):
                    return False
            except WorkflowUpdateRPCTimeoutOrCancelledError:
                # Temporal renames a cancellation, and the timeout would not know its own.
                raise asyncio.CancelledError from None
        # It would end by itself, but only after a step that waits for its next try.
        await handle.terminate("Its run was erased.")
    except (RPCError, WorkflowUpdateFailedError):
        if not (await handle.describe()).close_time:
            raise
    return True
