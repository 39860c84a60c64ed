"""An agent as another agent's tool. Its run is journaled in the outer run's store."""

import asyncio
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from turnstate.driver.runtime import Runtime
from turnstate.driver.session import Session
from turnstate.errors import RunBusy, UnknownRun, UsageError
from turnstate.protocols.base import ToolSchema
from turnstate.run.conversation import Opening
from turnstate.run.events import Delegate
from turnstate.run.outcome import Outcome
from turnstate.run.records import CallNoted, Held
from turnstate.run.state import Run
from turnstate.run.validation import Invalid
from turnstate.store.base import Store
from turnstate.tools.base import Tool
from turnstate.tools.declare import Context, ToolOptions

_RETRY_SECONDS = 0.2
_PARAMETERS = {
    "type": "object",
    "properties": {"prompt": {"type": "string", "description": "The task, with all it needs."}},
    "required": ["prompt"],
    "additionalProperties": False,
}


class AgentTool(Tool):
    """Idempotent, since the inner run's id comes from the call: another try resumes that run."""

    delegates = True

    def __init__(self, runtime: Runtime, name: str, description: str, approval: bool) -> None:
        schema = ToolSchema(name, description, _PARAMETERS)
        super().__init__(schema, ToolOptions("idempotent", approval))
        self.runtime = runtime

    def validated(self, text: str) -> dict[str, Any]:
        arguments: dict[str, Any] = json.loads(text)
        if not (arguments.keys() == {"prompt"} and isinstance(arguments["prompt"], str)):
            raise Invalid("they must be one string, named prompt")
        if not arguments["prompt"].strip():
            raise Invalid("prompt is empty")
        return arguments

    def bound(self, arguments: dict[str, Any], context: Context[Any]) -> Callable[[], Any]:
        raise AssertionError("call.yaml delegates these calls; it never runs them")

    async def delegate(
        self,
        order: Delegate,
        context: Context[Any],
        store: Store,
        interrupt: "asyncio.Future[None]",
    ) -> CallNoted:
        runtime, call = replace(self.runtime, store=store), order.call
        while True:
            session = Session(runtime, context.deps, parent=context.run_id, budget=order.budget)
            interrupt.add_done_callback(session.stop)
            try:
                run = await self._advance(session, order)
                # A doubt that a late result has just cleared up only needs another resume.
                if run.kind == "final" or run.waiting:
                    return _news(call.id, run)
            except asyncio.CancelledError:
                return CallNoted(call.id, "interrupted", message="Its run was interrupted.")
            except RunBusy:
                # The inner run's lease can outlast the outer one's by a moment.
                if interrupt.done():
                    return CallNoted(call.id, "interrupted", message="Its run has another owner.")
            except UnknownRun:
                if call.held is None:
                    return CallNoted(call.id, "errored", message="It was stopped before it began.")
                return CallNoted(call.id, "interrupted", message="Its run has been deleted.")
            except UsageError as error:
                trigger = "held" if call.held else "interrupted"
                return CallNoted(call.id, trigger, message=str(error), held=call.held)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _advance(self, session: Session, order: Delegate) -> Run:
        call = order.call
        if order.is_stopping:
            run = await session.cancel(call.inner_run_id)
            verdicts = [x for x in call.forwarded if x.trigger not in ("approve", "deny")]
            is_news = run.kind != "final" and not all(map(run.has_taken, verdicts))
            return await session.resume(run.id, verdicts) if is_news else run
        if call.held is not None:
            return await session.resume(call.inner_run_id, call.forwarded)
        return await session.start(Opening([call.arguments["prompt"]]), call.inner_run_id, None)

    async def abandon(self, order: Delegate, context: Context[Any], store: Store) -> None:
        session = Session(replace(self.runtime, store=store), parent=context.run_id)
        with suppress(UnknownRun):
            await session.cancel(order.call.inner_run_id)


def _news(call_id: str, run: Run) -> CallNoted:
    outcome: Outcome[Any] = Outcome(run)
    if outcome.ok and run.verdict:
        return CallNoted(call_id, "returned", run.verdict.output, usage=outcome.usage)
    if run.kind == "final":
        message = f"The agent did not complete its task ({run.state}). {outcome.explanation}"
        return CallNoted(call_id, "errored", message=message, usage=outcome.usage)
    held = [
        Held(call.id, call.state, call.opened, call.error, call.tries) for call in outcome.waiting
    ]
    return CallNoted(call_id, "held", usage=outcome.usage, held=held)
