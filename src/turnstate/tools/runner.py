"""Run tools and reconcilers, and report only what is known of them."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Any
from weakref import WeakSet

from turnstate.errors import Deferred, ToolError
from turnstate.journal import call_events as c
from turnstate.run.answer.validation import Invalid
from turnstate.run.call import Call
from turnstate.run.state import Run
from turnstate.support.forks import PerProcess
from turnstate.support.logs import warn
from turnstate.tools import invocation
from turnstate.tools.base import Tool
from turnstate.tools.declare import Applied, Context, NotApplied
from turnstate.tools.invocation import Ending, Invocation
from turnstate.tools.results import event_of, flaw_in_result, with_result

_RECONCILE_SECONDS = 60
_UNFIT = "The call succeeded, but its result is not known."


def _warn(event: str, error: BaseException | None, call: Call, run_id: str) -> None:
    warn(event, error, run_id=run_id, call_id=call.id, tool=call.name)


class _ToolInvocation(Invocation):
    def __init__(self, function: Callable[[], Any], most_bytes: int) -> None:
        self.most_bytes = most_bytes
        """Its result may come when the run, with its limits, is no longer at hand."""
        super().__init__(function)


class ToolRunner:
    """One for each agent."""

    def __init__(self) -> None:
        self._invocations = PerProcess(dict[str, _ToolInvocation])
        self._watched: WeakSet[Invocation] = WeakSet()

    @property
    def _overdue(self) -> dict[str, _ToolInvocation]:
        """By idempotency key, calls that may write and whose ending is in no journal yet."""
        return self._invocations.get()

    async def run(
        self,
        tool: Tool,
        call: Call,
        context: Context[Any],
        interrupt: "asyncio.Future[None]",
        confirm_lease: Callable[[], Awaitable[None]],
        most_bytes: int,
    ) -> c.CallEvent:
        # While the last try is still at work, another try means waiting for it once more.
        running = self._overdue.pop(call.idempotency_key, None)
        if running is None or (running.ending and running.ending.exception):
            try:
                work = tool.bound(tool.validated(call.wire.text), context)
            except Invalid as flaw:
                return c.Declined(call.id, f"Invalid arguments: {flaw}")
            # Last of all: this process may have been paused since it recorded the start.
            await confirm_lease()
            running = _ToolInvocation(work, most_bytes)
        timeout, why_stopped = tool.options.timeout, None
        try:
            await running.wait(timeout, interrupt)
        except asyncio.CancelledError:
            # The event loop is closing. The run still has to hear that this call was cut off.
            timeout = None
        if not running.ending:
            why_stopped = "The run was stopped before the tool returned."
            if timeout and not interrupt.done():
                why_stopped = f"The tool timed out after {timeout:g} seconds."
                _warn("tool_timed_out", None, call, context.run_id)
            await running.stop()
        elif (error := running.ending.exception) and not isinstance(error, ToolError | Deferred):
            _warn("tool_failed", error, call, context.run_id)
        if call.effect != "read" and not (running.ending and running.ending.exception):
            # A result is kept too, in case the store fails before it is recorded.
            self._overdue[call.idempotency_key] = running
        if running.ending:
            return event_of(call.id, running.ending, most_bytes, why_stopped)
        return c.Interrupted(call.id, why_stopped, is_still_running=True)

    async def reconcile(
        self, tool: Tool, call: Call, context: Context[Any], most_bytes: int
    ) -> c.CallEvent:
        assert tool.options.reconcile, "call.yaml asks only a tool that has a reconciler"
        try:
            ask = tool.helper(tool.options.reconcile, tool.validated(call.wire.text), context)
            ending = await invocation.call(ask, max(tool.options.timeout or 0, _RECONCILE_SECONDS))
        except Invalid as error:
            ending = Ending(exception=error)
        if ending.exception:
            _warn("reconciler_failed", ending.exception, call, context.run_id)
        if isinstance(late := self._late_news(call), c.Returned):
            return late
        if isinstance(ending.value, Applied):
            self._overdue.pop(call.idempotency_key, None)
            applied = with_result(c.FoundApplied, call.id, ending.value.result, most_bytes)
            if applied.result is not None and flaw_in_result(tool, applied, most_bytes):
                _warn("reconciled_result_unfit", None, call, context.run_id)
                return c.FoundApplied(call.id, note=_UNFIT)
            return applied
        found = c.FoundNotApplied if isinstance(ending.value, NotApplied) else c.FoundNothing
        # A thread that has ended by now may have been at work while the reconciler looked.
        return found(call.id, is_still_running=late is not None, exception=ending.exception)

    def late_news(self, run: Run) -> dict[str, c.CallEvent]:
        found = (self._late_news(call) for call in run.due)
        return {news.call_id: news for news in found if news}

    def forget_recorded(self, calls: Iterable[Call]) -> None:
        if self._overdue:
            for call in calls:
                if call.has_ended:
                    self._overdue.pop(call.idempotency_key, None)

    def newly_overdue(self, run: Run, *, has_lost_store: bool = False) -> list[Call]:
        """Return the calls that outlast the run's owner, and that nobody waits for yet."""
        found = []
        for call in run.due:
            running = self._overdue.get(call.idempotency_key)
            if running is None or running in self._watched or call.has_ended:
                continue
            if running.ending is None or call.internal.is_still_running or has_lost_store:
                self._watched.add(running)
                found.append(call)
        return found

    async def late_result(self, call: Call, run_id: str) -> bool:
        """Wait for an overdue call. True if its ending is news that no journal has yet."""
        if running := self._overdue.get(call.idempotency_key):
            await running.wait(None, None)
            error = running.ending.exception if running.ending else None
            if error and not isinstance(error, ToolError | Deferred):
                _warn("tool_failed", error, call, run_id)
        late = self._late_news(call)
        return late is not None and not isinstance(late, c.Interrupted)

    def _late_news(self, call: Call) -> c.CallEvent | None:
        if (running := self._overdue.get(call.idempotency_key)) is None:
            return None
        if running.ending is None:
            return c.Interrupted(call.id, is_still_running=True)
        if running.ending.exception and not isinstance(running.ending.exception, ToolError):
            self._overdue.pop(call.idempotency_key, None)
        return event_of(call.id, running.ending, running.most_bytes)
