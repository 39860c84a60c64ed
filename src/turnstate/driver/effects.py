"""Perform what `decide` asks for. Effects run side by side and report to one inbox."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from typing import TYPE_CHECKING, Any

from turnstate.driver.inbox import Inbox
from turnstate.errors import USER_FAILURES
from turnstate.observe.tracing import RunTrace
from turnstate.protocols.reply import Reply, WireCall
from turnstate.run import events as e
from turnstate.run.call import Call
from turnstate.run.plan import Plan
from turnstate.run.records import Acknowledged, CallNoted
from turnstate.run.state import Run
from turnstate.tools.checks import check_answer
from turnstate.tools.declare import Context
from turnstate.tools.runner import ToolRunner
from turnstate.transport.backoff import backoff_seconds

if TYPE_CHECKING:
    from turnstate.transport.client import ModelClient

_Work = Callable[[], Coroutine[Any, Any, e.Event]]


class Effects:
    def __init__(
        self,
        plan: Plan,
        run: Run,
        inbox: Inbox,
        model: "ModelClient",
        tools: ToolRunner,
        deps: Any,
        trace: RunTrace | None,
        *,
        claim_key: Callable[[Call], Coroutine[Any, Any, CallNoted]],
        delegate: Callable[[e.Delegate], Coroutine[Any, Any, CallNoted]],
    ) -> None:
        self.inbox = inbox
        self._trace, self._claim_key, self._delegate = trace, claim_key, delegate
        self._plan, self._run, self._model, self._tools, self._deps = plan, run, model, tools, deps
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._farewells: list[asyncio.Task[None]] = []
        self._timers: list[asyncio.TimerHandle] = []
        self._response: asyncio.Task[None] | None = None
        self._interrupts: dict[str, asyncio.Future[None]] = {}

    def start_clock(self, seconds_left: float | None) -> None:
        if seconds_left is None or self._run.stopping:
            return
        if seconds_left > 0:
            self._timers.append(self._loop.call_later(seconds_left, self.inbox.stop, "deadline"))
        else:
            self.inbox.stop("deadline")

    def start(self, effect: e.Effect) -> None:
        match effect:
            case e.Generate():
                on_closed = self._note_closed_call if self._plan.early_reads else None
                on_id = self._note_job if self._plan.params.get("background") else None
                self._start_response(partial(self._model.generate, effect, on_closed, on_id))
            case e.Retrieve():
                self._start_response(partial(self._retrieve, effect))
            case e.CancelRemoteJob(response_id=response_id):
                self._farewells.append(self._loop.create_task(self._model.cancel_job(response_id)))
            case e.Wait(retry=retry, hint=hint, call_id=call_id):
                seconds = backoff_seconds(retry, self._plan.limits.backoff_seconds, hint)
                self._later(seconds, e.Waited(call_id))
            case e.RunTool(call=call):
                self._interrupts[call.id] = self._loop.create_future()
                self._spawn(partial(self._run_tool, call), call.id)
            case e.ClaimKey(call=call):
                self._spawn(partial(self._claim_key, call), call.id, if_cut_off="withheld")
            case e.Delegate(call=call):
                self._spawn(partial(self._delegate, effect), call.id)
            case e.Reconcile(call=call) if not self.inbox.stopped.done():
                self._spawn(
                    partial(self._tools.reconcile, self._tool(call), call, self._context(call))
                )
            case e.Interrupt(call=call, grace_seconds=grace):
                self._timers.append(self._loop.call_later(grace, self._interrupt, call.id))
            case e.CheckAnswer():
                self._spawn(partial(check_answer, self._plan, self._run, self._deps))

    def abandon_response(self) -> Reply | None:
        """Stop reading, and return what had arrived."""
        if self._response is None or self._run.state not in ("generating", "retrieving"):
            return None
        self._response.cancel()
        return self._model.snapshot()

    async def close(self) -> None:
        for timer in self._timers:
            timer.cancel()
        for task in self._tasks:
            task.cancel()
        if tasks := [*self._tasks, *self._farewells]:
            await asyncio.wait(tasks)

    def _start_response(self, work: _Work) -> None:
        self._model.expect_exchange(len(self._run.journal))
        self._response = self._spawn(work)

    async def _run_tool(self, call: Call) -> CallNoted:
        if self.inbox.stopped.done():
            return CallNoted(call.id, "withheld")
        interrupt = self._interrupts[call.id]
        return await self._tools.run(self._tool(call), call, self._context(call), interrupt)

    async def _retrieve(self, effect: e.Retrieve) -> Reply:
        await asyncio.sleep(
            backoff_seconds(effect.earlier_tries, self._plan.limits.backoff_seconds)
        )
        return await self._model.retrieve(effect)

    def _note_closed_call(self, wire: WireCall) -> None:
        self.inbox.put_nowait(e.CallClosed(wire))

    def _note_job(self, response_id: str) -> None:
        self.inbox.put_nowait(Acknowledged(response_id))

    def _interrupt(self, call_id: str) -> None:
        # An inner run has none: it hears of the stop at once, and gives its own writes their time.
        if (interrupt := self._interrupts.get(call_id)) and not interrupt.done():
            interrupt.set_result(None)

    def _tool(self, call: Call) -> Any:
        return self._plan.tools[call.name]

    def _context(self, call: Call) -> Context[Any]:
        return Context(self._deps, self._run.id, call.id, call.idempotency_key)

    def _later(self, seconds: float, event: e.Event) -> None:
        self._timers.append(self._loop.call_later(seconds, self.inbox.put_nowait, event))

    def _spawn(
        self, work: _Work, call_id: str | None = None, if_cut_off: str = "interrupted"
    ) -> asyncio.Task[None]:
        async def report() -> None:
            try:
                self.inbox.put_nowait(await work())
            except USER_FAILURES as error:
                # A fault of our own. The loop raises it, so that no run hangs on it.
                self.inbox.put_nowait(error)

        context = self._trace.context_for(call_id) if self._trace else None
        self._tasks.add(task := self._loop.create_task(report(), context=context))
        task.add_done_callback(partial(self._note_end, call_id, if_cut_off))
        return task

    def _note_end(self, call_id: str | None, trigger: str, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        # A closing event loop can cancel a call's task before it is able to report.
        if call_id and task.cancelled():
            self.inbox.put_nowait(CallNoted(call_id, trigger, message="It was cut off."))
