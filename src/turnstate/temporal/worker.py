"""A worker, whose activity drives a run through the same loop as `Agent.resume`."""

import asyncio
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

from temporalio import activity
from temporalio.client import Client, WorkflowHandle
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import Worker
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from turnstate.agent import Agent
from turnstate.driver.arguments import resuming
from turnstate.driver.confirming import QuestionClosed
from turnstate.driver.owner import Owner, keep_alive
from turnstate.driver.runtime import Runtime
from turnstate.errors import RunBusy, TurnstateError, UnknownRun, UsageError
from turnstate.journal.records import Decided, DecisionsRefused
from turnstate.outcome.outcome import Outcome
from turnstate.run.folding import fold
from turnstate.run.state import Run
from turnstate.serving.notices import OnChange
from turnstate.serving.service import doing_chores
from turnstate.store.base import Store
from turnstate.store.summaries import RunSummary
from turnstate.support.logs import logged
from turnstate.temporal.messages import ERASED, TASK_QUEUE, USAGE_ERROR, ActivityInput, Status
from turnstate.temporal.workflow import RunWorkflow

D = TypeVar("D")
_BEATS_PER_TIMEOUT = 4


def runtime_of(agent: Agent[Any]) -> Runtime:
    if agent.runs.durable_store is None:
        raise UsageError("On Temporal an agent needs a store that all workers share: PostgreSQL.")
    return agent._runtime


def handle_of(client: Client, run_id: str) -> WorkflowHandle[RunWorkflow, Status]:
    return client.get_workflow_handle_for(RunWorkflow.run, f"turnstate/{run_id}")


async def tell_of_ending(client: Client, run_id: str) -> None:
    """Tell a run's workflow, which may be waiting, that a later run has ended it."""
    with logged("workflow_not_told", RPCError, run_id=run_id):
        await _refresh(client, run_id)


async def _refresh(client: Client, run_id: str) -> None:
    """Have a run's workflow look at the run again, if it has one that is open."""
    try:
        await handle_of(client, run_id).signal(RunWorkflow.refresh)
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise


async def _tell_asking_run(client: Client, store: Store, message_id: str) -> None:
    """Refresh the workflow of the run whose question a message has answered, if it has.

    The message's owner has done so, unless its worker died first. This is tried until it succeeds.
    """
    with suppress(UnknownRun):
        message = fold((await store.read(message_id))[:1]).start
        if message.answers is None:
            return
        if receiver := (await store.summary(message_id)).receiver:
            await _refresh(client, receiver)
        elif declined := await store.earlier(message_id):
            await _refresh(client, declined.id)


async def nonce_of(store: Store, run_id: str) -> str:
    return fold((await store.read(run_id))[:1]).start.nonce


async def is_missing(store: Store, run_id: str, nonce: str | None) -> bool:
    """Return whether the store lacks the run with that nonce. Without one, its id counts."""
    try:
        return nonce not in (await nonce_of(store, run_id), None)
    except UnknownRun:
        return True


def worker(
    client: Client,
    agent: Agent[Any, D],
    *,
    task_queue: str = TASK_QUEUE,
    deps: D | None = None,
    deps_for: Callable[[str], Awaitable[D]] | None = None,
    max_runs: int = 100,
    shutdown_seconds: float = 30,
    take_over: bool = False,
    on_change: OnChange | None = None,
    erase_after: timedelta | None = None,
) -> Worker:
    """Make a worker for this agent, which needs a task queue of its own.

    `deps`, or `deps_for` as a function of a run's id, takes the place of the agent's `deps_for`.
    With `take_over`, it also drives the queue's runs that an agent of another name began.
    `on_change` and `erase_after` are as for `Agent.serving`.
    """
    runtime = replace(runtime_of(agent), is_unattended=True)

    async def deps_of_worker(run: RunSummary) -> Any:
        return await deps_for(run.run_id) if deps_for else deps

    if deps_for or deps is not None or runtime.deps_for is None:
        runtime = replace(runtime, deps_for=deps_of_worker)

    @activity.defn(name="turnstate.advance")
    async def advance(step: ActivityInput) -> Status:
        beating = asyncio.create_task(_beat())
        try:
            with _without_exception_text():
                if await is_missing(runtime.store, step.run_id, step.nonce):
                    return Status(ERASED, is_final=True, is_working=False)
                async with _refusal_through_inbox(runtime.store, step):
                    owner = Owner(runtime, on_answered=partial(tell_of_ending, client))
                    status = await _advance(owner, runtime, step, take_over)
                await _tell_asking_run(client, runtime.store, step.run_id)
                return status
        finally:
            beating.cancel()

    @activity.defn(name="turnstate.is_erased")
    async def is_erased(step: ActivityInput) -> bool:
        with _without_exception_text():
            return await is_missing(runtime.store, step.run_id, step.nonce)

    class WorkerWithChores(Worker):
        async def run(self) -> None:
            async with doing_chores(runtime, on_change, erase_after, max_runs=0):
                await super().run()

    return (WorkerWithChores if on_change or erase_after else Worker)(
        client,
        task_queue=task_queue,
        workflows=[RunWorkflow],
        activities=[advance, is_erased],
        max_concurrent_activities=max_runs,
        graceful_shutdown_timeout=timedelta(seconds=shutdown_seconds),
        # Otherwise the sandbox would import the whole package again for each run.
        workflow_runner=SandboxedWorkflowRunner(
            restrictions=SandboxRestrictions.default.with_passthrough_modules("turnstate")
        ),
    )


class _Refused(Exception):
    """A person's decisions were wrong, and would stay so however often they were tried."""


@asynccontextmanager
async def _refusal_through_inbox(store: Store, step: ActivityInput) -> AsyncIterator[None]:
    """Send the reason back as the decisions came, since it may quote a call's arguments."""
    try:
        yield
    except (UsageError, QuestionClosed) as error:
        if not (step.decisions and step.decisions.letter):
            raise
        await store.post(step.run_id, step.decisions.refusal, DecisionsRefused(str(error)))
        raise _Refused from None


@contextmanager
def _without_exception_text() -> Iterator[None]:
    """Give Temporal only an exception's type. It would store the text, the causes and the source.

    All but a refusal is tried again: a store comes back, and a worker may be replaced.
    """
    try:
        yield
    except asyncio.CancelledError:
        raise asyncio.CancelledError from None
    except _Refused:
        raise ApplicationError(
            "The decisions were refused.", type=USAGE_ERROR, non_retryable=True
        ) from None
    except RunBusy:
        raise ApplicationError(
            "The run, or an earlier one, is busy.", category=ApplicationErrorCategory.BENIGN
        ) from None
    except BaseException as error:
        kind, frame = type(error).__name__, traceback.extract_tb(error.__traceback__)[-1]
        words = error if isinstance(error, TurnstateError) else f"{frame.filename}:{frame.lineno}"
        activity.logger.warning("%s: %s", kind, words)
        raise ApplicationError(f"{kind}. The worker's log says more.", type=kind) from None


async def _beat() -> None:
    timeout = activity.info().heartbeat_timeout or timedelta(seconds=10)
    while True:
        await asyncio.sleep(timeout.total_seconds() / _BEATS_PER_TIMEOUT)
        activity.heartbeat()


async def _advance(owner: Owner, runtime: Runtime, step: ActivityInput, take_over: bool) -> Status:
    work = keep_alive(_work(owner, runtime, step, take_over))
    try:
        run = await asyncio.shield(work)
    except asyncio.CancelledError:
        # Temporal giving up on this try is not the user cancelling the run. The run goes on here,
        # and the next try finds it busy or done; only a worker that stops has to let go of it.
        work.add_done_callback(lambda done: done.cancelled() or done.exception())
        if activity.is_worker_shutdown():
            owner.hand_over.begin(runtime.plan.limits.grace_seconds)
            await asyncio.wait([work])
        raise
    if run.id != step.run_id:
        return await _status_of_steering(runtime, step.run_id, run)
    waiting = [call.id for call in Outcome(run).waiting]
    status = Status(run.state, run.kind == "final", False, waiting, len(run.journal))
    status.deadline = run.deadline_in(run.state)
    status.is_tool_at_work = await _may_hear_from_tool(runtime, run)
    return status


async def _status_of_steering(runtime: Runtime, message_id: str, receiver: Run) -> Status:
    """Until the receiver has heard it, the message may still need a run of its own."""
    if (await runtime.store.summary(message_id)).receiver:
        return Status(receiver.state, is_final=True, is_working=False, length=len(receiver.journal))
    raise RunBusy(f"The message lies in the inbox of run {receiver.id!r}.")


async def _may_hear_from_tool(runtime: Runtime, run: Run) -> bool:
    if run.state != "unknown_effect":
        return False
    summary = await runtime.store.summary(run.id)
    # Its result may have been recorded this very moment.
    if summary.is_tool_at_work or await runtime.store.read_after(run):
        return True
    for call in (call for call in run.due if call.state == "held"):
        with suppress(UnknownRun):
            inner = fold(await runtime.store.read(call.inner_run_id))
            if inner.kind == "final" and inner.has_server_work:
                continue  # It waits for a person's word on the server's write.
            if not inner.waiting or await _may_hear_from_tool(runtime, inner):
                return True
    return False


async def _work(owner: Owner, runtime: Runtime, step: ActivityInput, take_over: bool) -> Run:
    if step.cancels:
        return await owner.cancel(step.run_id)
    if step.decisions and step.decisions.letter:
        letter = (await runtime.store.inbox(step.run_id)).get(step.decisions.letter)
        if not isinstance(letter, Decided):
            raise UsageError("The decisions are not in the run's inbox. Use TemporalAgent.resume.")
        if letter.yes:
            return await owner.confirm(step.run_id, letter.yes)
        return await owner.resume(step.run_id, letter.decisions, take_over)
    waiting = fold(await runtime.store.read(step.run_id)).waiting if step.expired else ()
    deny = {call.id: "Nobody answered in time." for call in waiting if call.id in step.expired}
    return await resuming(step.run_id, (), deny, None, take_over)(owner)
