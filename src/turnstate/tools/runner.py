"""Run tools and reconcilers, and report only what is known of them."""

import asyncio
from dataclasses import replace
from typing import Any
from weakref import WeakSet

from turnstate.errors import USER_FAILURES, ReportedError, ToolError
from turnstate.forks import PerProcess
from turnstate.logs import warn
from turnstate.protocols.media import Media
from turnstate.protocols.values import clean_text
from turnstate.run.call import UNFINISHED, Call
from turnstate.run.records import CallNoted
from turnstate.run.state import Run
from turnstate.run.validation import Invalid, to_json_data
from turnstate.tools import invocation
from turnstate.tools.base import Tool
from turnstate.tools.declare import Applied, Context, NotApplied
from turnstate.tools.invocation import Ending, Invocation

_RECONCILE_SECONDS = 60


def result_news(call_id: str, trigger: str, value: Any) -> CallNoted:
    parts = value if isinstance(value, list | tuple) else [value]
    if media := [part for part in parts if isinstance(part, Media)]:
        shown = [str(part) if isinstance(part, Media) else part for part in parts]
        value = shown if parts is value else shown[0]
    try:
        return CallNoted(call_id, trigger, to_json_data(value), media=media)
    except USER_FAILURES as error:
        warn("result_not_serialisable", error, call_id=call_id)
        # The effect is known to have happened; only its description is lost.
        note = (
            f"The call succeeded, but its result ({type(value).__name__}) cannot be shown as JSON."
        )
        return CallNoted(call_id, trigger, message=note, exception=error)


def verdict_news(call_id: str, verdict: Applied | NotApplied) -> CallNoted:
    if isinstance(verdict, Applied):
        return result_news(call_id, "applied", verdict.result)
    return CallNoted(call_id, "not_applied", message="The call was interrupted and had no effect.")


def _news(call: Call, ending: Ending, why_stopped: str | None = None) -> CallNoted:
    error = ending.exception
    if error is None:
        return result_news(call.id, "returned", ending.value)
    if isinstance(error, ToolError):
        return CallNoted(call.id, "declined", message=clean_text(str(error)), exception=error)
    if isinstance(error, ReportedError):
        return CallNoted(call.id, "errored", message=clean_text(str(error)))
    # An exception's text may hold secrets, so only its type is told.
    message = why_stopped or f"The tool raised {type(error).__name__}."
    return CallNoted(call.id, "interrupted", message=message, exception=error)


def _warn(event: str, error: BaseException | None, call: Call, run_id: str) -> None:
    warn(event, error, run_id=run_id, call_id=call.id, tool=call.name)


class ToolRunner:
    """One for each agent."""

    def __init__(self) -> None:
        self._invocations = PerProcess(dict[str, Invocation])
        self._watched: WeakSet[Invocation] = WeakSet()

    @property
    def _overdue(self) -> dict[str, Invocation]:
        """By idempotency key, calls that may write and whose ending is in no journal yet."""
        return self._invocations.get()

    async def run(
        self, tool: Tool, call: Call, context: Context[Any], interrupt: "asyncio.Future[None]"
    ) -> CallNoted:
        # While the last try is still at work, another try means waiting for it once more.
        running = self._overdue.pop(call.idempotency_key, None)
        if running is None or (running.ending and running.ending.exception):
            try:
                running = Invocation(tool.bound(tool.validated(call.wire.text), context))
            except Invalid as flaw:
                return CallNoted(call.id, "declined", message=f"Invalid arguments: {flaw}")
        timeout, why_stopped = tool.options.timeout, None
        try:
            await running.wait(timeout, interrupt)
        except asyncio.CancelledError:
            # The event loop is closing. The run still has to hear that this call was cut off.
            timeout = None
        if not running.ending:
            is_late = timeout and not interrupt.done()
            why_stopped = (
                f"The tool timed out after {timeout:g} seconds."
                if is_late
                else "The run was stopped before the tool returned."
            )
            if is_late:
                _warn("tool_timed_out", None, call, context.run_id)
            await running.stop()
        elif (error := running.ending.exception) and not isinstance(error, ToolError):
            _warn("tool_failed", error, call, context.run_id)
        if call.effect != "read" and not (running.ending and running.ending.exception):
            # A result is kept too, in case the store fails before it is recorded.
            self._overdue[call.idempotency_key] = running
        if running.ending:
            return _news(call, running.ending, why_stopped)
        return CallNoted(call.id, "interrupted", message=why_stopped, is_still_running=True)

    async def reconcile(self, tool: Tool, call: Call, context: Context[Any]) -> CallNoted:
        assert tool.options.reconcile, "call.yaml asks only a tool that has a reconciler"
        try:
            ask = tool.helper(tool.options.reconcile, tool.validated(call.wire.text), context)
            ending = await invocation.call(ask, max(tool.options.timeout or 0, _RECONCILE_SECONDS))
        except Invalid as error:
            ending = Ending(exception=error)
        if ending.exception:
            _warn("reconciler_failed", ending.exception, call, context.run_id)
        late = self._late_news(call)
        if late and late.trigger == "returned":
            return replace(late, trigger="applied")
        if isinstance(ending.value, Applied):
            self._overdue.pop(call.idempotency_key, None)
            return verdict_news(call.id, ending.value)
        # What a reconciler saw while the tool was still at work says nothing about the end.
        was_running = late is not None
        if isinstance(ending.value, NotApplied) and not was_running:
            return verdict_news(call.id, ending.value)
        return CallNoted(
            call.id,
            "not_applied" if isinstance(ending.value, NotApplied) else "cannot_tell",
            message=call.error,
            is_still_running=was_running,
            exception=None if call.exception else ending.exception,
        )

    def late_news(self, run: Run) -> dict[str, CallNoted]:
        found = (self._late_news(call) for call in run.due)
        return {news.call_id: news for news in found if news}

    def forget_recorded(self, run: Run) -> None:
        if self._overdue:
            for call in run.calls.values():
                if call.state not in UNFINISHED:
                    self._overdue.pop(call.idempotency_key, None)

    def newly_overdue(self, run: Run) -> list[Call]:
        """The calls that outlast the run's owner, and that nobody waits for yet."""
        found = []
        for call in run.due:
            running = self._overdue.get(call.idempotency_key)
            if running is None or running in self._watched or call.state not in UNFINISHED:
                continue
            if running.ending is None or call.is_still_running:
                self._watched.add(running)
                found.append(call)
        return found

    async def late_result(self, call: Call, run_id: str) -> bool:
        """Wait for an overdue call. True if its ending is news that no journal has yet."""
        if running := self._overdue.get(call.idempotency_key):
            await running.wait(None, None)
            error = running.ending.exception if running.ending else None
            if error and not isinstance(error, ToolError):
                _warn("tool_failed", error, call, run_id)
        late = self._late_news(call)
        return late is not None and late.trigger != "interrupted"

    def _late_news(self, call: Call) -> CallNoted | None:
        if (running := self._overdue.get(call.idempotency_key)) is None:
            return None
        if running.ending is None:
            return CallNoted(call.id, "interrupted", is_still_running=True)
        if running.ending.exception and not isinstance(running.ending.exception, ToolError):
            self._overdue.pop(call.idempotency_key, None)
        return _news(call, running.ending)
