"""Perform what `decide` asks for. Effects run side by side and report to one queue."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from turnstate.conversation.compaction import next_step
from turnstate.conversation.mending import next_mend
from turnstate.conversation.view import View
from turnstate.driver.backoff import Backoff, WaitStrategy
from turnstate.driver.hand_over import HandOver
from turnstate.errors import USER_FAILURES
from turnstate.journal import call_events as c
from turnstate.journal.records import Acknowledged, OpenedOnServer, StopTrigger
from turnstate.journal.view_changes import Summarised, SummaryAsked
from turnstate.observe.tracing import RunTrace
from turnstate.protocols.learnt import Tuning
from turnstate.protocols.reply import Reply, WireCall
from turnstate.protocols.values import Object
from turnstate.run import effects as fx
from turnstate.run import events as e
from turnstate.run.call import Call
from turnstate.run.events import Event, Stop
from turnstate.run.plan import Plan
from turnstate.run.state import Run
from turnstate.support.cached import cached_property
from turnstate.support.waiters import Mailbox
from turnstate.tools import hooks
from turnstate.tools.checks import check_answer
from turnstate.tools.declare import Context, context_of
from turnstate.tools.runner import ToolRunner

if TYPE_CHECKING:
    from turnstate.transport.client import ModelClient

_Work = Callable[[], Coroutine[Any, Any, e.Event]]
_CutOff = Callable[[str], c.CallEvent]


def _interrupted(call_id: str) -> c.CallEvent:
    return c.Interrupted(call_id, "It was cut off.")


class EventQueue(Mailbox[Event | BaseException]):
    """A stop waits its turn like any event, but shows at once, so that nothing new starts."""

    def __init__(self) -> None:
        super().__init__()
        self.stopped: asyncio.Future[StopTrigger] = asyncio.get_running_loop().create_future()
        self.hand_over = HandOver(self._leave)

    def _leave(self, is_out_of_grace: bool) -> None:
        self.put(e.Leave(is_out_of_grace))

    def stop(self, trigger: StopTrigger) -> None:
        self.put(Stop(trigger))
        if not self.stopped.done():
            self.stopped.set_result(trigger)


class Effects:
    def __init__(
        self,
        plan: Plan,
        run: Run,
        events: EventQueue,
        model: "ModelClient",
        tools: ToolRunner,
        deps: Any,
        trace: RunTrace | None,
        *,
        backoff: WaitStrategy | None,
        confirm_lease: Callable[[], Awaitable[None]],
        await_key: Callable[[fx.AwaitKey], Coroutine[Any, Any, c.CallEvent]],
        delegate: Callable[[fx.Delegate], Coroutine[Any, Any, Event]],
        summarise: Callable[[SummaryAsked], Coroutine[Any, Any, Summarised]],
        show_progress: Callable[[Call, str, float | None], None],
    ) -> None:
        self.events, self.deps, self._summarise = events, deps, summarise
        self._show_progress = show_progress
        self._trace, self._await_key, self._delegate = trace, await_key, delegate
        self._confirm_lease = confirm_lease
        self._plan, self._run, self._model, self._tools = plan, run, model, tools
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._farewells: list[asyncio.Task[None]] = []
        self._timers: list[asyncio.TimerHandle] = []
        self._response: asyncio.Task[None] | None = None
        self._deadline = hooks.deadline_in(plan.limits.seconds)
        self._first_tuning: Tuning | None = None
        self._view: View | None = None
        self._strategy = backoff
        self._backoffs: dict[str | None, Backoff] = {}
        """By call id. None stands for the requests to the model."""
        self._interrupts: dict[str, asyncio.Future[None]] = {}

    def start_clock(self, seconds_left: float | None) -> None:
        if seconds_left is None or self._run.stopping:
            return
        self._deadline = hooks.deadline_in(seconds_left)
        if seconds_left > 0:
            self._timers.append(self._loop.call_later(seconds_left, self.events.stop, "deadline"))
        else:
            self.events.stop("deadline")

    def start(self, effect: fx.Effect) -> None:
        match effect:
            case fx.Generate():
                self._start_response(self._generation(effect))
            case fx.Compact():
                self.events.put(next_step(self._run, self._plan.compaction, time.time()))
            case fx.Mend():
                self.events.put(next_mend(self._run))
            case fx.Summarise(asked=asked):
                self._spawn(partial(self._summarise, asked))
            case fx.AskHooks(call=call, is_early=is_early):
                ask = partial(hooks.before_call, self._plan, call, self._context(call), is_early)
                self._spawn(ask, call.id, if_cut_off=c.Withheld)
            case fx.AskForQuote(call=call):
                ask = partial(hooks.ask_for_quote, self._tool(call), call, self._context(call))
                self._spawn(ask, call.id, if_cut_off=c.Withheld)
            case fx.FillOnServer():
                self._may_fill.set()
            case fx.Retrieve():
                self._start_response(partial(self._retrieve, effect))
            case fx.CancelRemoteJob(response_id=response_id):
                self._farewells.append(self._loop.create_task(self._model.cancel_job(response_id)))
            case fx.BackOff(call_id=call_id):
                self._later(self._seconds_for(effect), e.Waited(call_id))
            case fx.RunTool(call=call):
                self._interrupts[call.id] = self._loop.create_future()
                self._spawn(partial(self._run_tool, call), call.id)
            case fx.AwaitKey(call=call):
                self._spawn(partial(self._await_key, effect), call.id, if_cut_off=c.Withheld)
            case fx.Delegate(call=call):
                self._spawn(partial(self._delegate, effect), call.id)
            case fx.Reconcile(call=call) if self.events.stopped.done():
                # The stop may have been dealt with already, and then nothing else would report.
                unasked = c.FoundNothing(call.id, is_still_running=call.internal.is_still_running)
                self.events.put(unasked)
            case fx.Reconcile(call=call):
                tool, limit = self._tool(call), self._plan.limits.result_bytes
                self._spawn(partial(self._tools.reconcile, tool, call, self._context(call), limit))
            case fx.Interrupt(call=call, grace_seconds=grace):
                self._timers.append(self._loop.call_later(grace, self._interrupt, call.id))
            case fx.CheckAnswer():
                self._spawn(partial(check_answer, self._plan, self._run, self.deps))

    async def screened(self, event: e.Event) -> e.Event:
        """Return the event with each result in it as `after_call` leaves it."""
        if not self._plan.hooks.at("after_call"):
            return event
        match event:
            case c.CallEvent():
                return await self._screened(event)
            case e.LateResult():
                return replace(event, result=await self._screened(event.result))
            case e.Resume() | e.Cancel():
                news = {key: await self._screened(x) for key, x in event.late_news.items()}
                return replace(event, late_news=news)
        return event

    async def _screened(self, event: hooks.E) -> hooks.E:
        if (call := self._run.calls[event.call_id]).has_ended or not hooks.brings_content(event):
            return event
        asked = self._plan.hooks.at("after_call")
        grace = 0 if call.effect == "read" else self._plan.limits.grace_seconds
        deadline = self._deadline + grace
        return await hooks.after_call(asked, call, event, self._context(call), deadline)

    def forget_view(self) -> None:
        self._view = None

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
        # Both are as long as the conversation, and callbacks keep this object until a collection.
        self.forget_view()
        self._model.expect_exchange(len(self._run.journal))

    def _start_response(self, work: _Work) -> None:
        self._model.expect_exchange(len(self._run.journal))
        self._response = self._spawn(work)

    def _generation(self, effect: fx.Generate) -> _Work:
        if self._view is None or self._view.is_stale:
            self._view = View(self._run)
        plan, view = self._plan, self._view
        self._first_tuning = since = self._first_tuning or effect.draft.tuning
        body = plan.requests.body(effect.draft, view.items_to_send(), view.located(effect.anchor))
        return partial(self._generate, effect, body, view, since)

    async def _generate(
        self, effect: fx.Generate, body: Object, view: View, since: Tuning
    ) -> Reply:
        plan = self._plan
        reply = await self._model.generate(
            body,
            effect.id_prefix,
            is_whole=effect.anchor is None,
            longest_wait=effect.longest_wait,
            past=view.encoded_past,
            on_closed_call=self._note_closed_call if plan.early_reads else None,
            on_response_id=self._note_response,
            on_opened=self._note_opened,
        )
        if reply.transport == "complete":
            plan.model.memory.keep(effect.draft.tuning, since)
        return reply

    def _seconds_for(self, effect: fx.BackOff) -> float:
        """Return the wait that the server asked for, or else the strategy's."""
        if effect.hint is not None:
            return effect.hint
        if effect.call_id not in self._backoffs:
            first_wait = self._plan.limits.backoff_seconds
            self._backoffs[effect.call_id] = Backoff(first_wait, self._strategy)
        return self._backoffs[effect.call_id].seconds(effect.retry, effect.cause)

    async def _run_tool(self, call: Call) -> c.CallEvent:
        if self.events.stopped.done():
            return c.Withheld(call.id)
        interrupt = self._interrupts[call.id]
        tool, context, limit = self._tool(call), self._context(call), self._plan.limits.result_bytes
        return await self._tools.run(tool, call, context, interrupt, self._confirm_lease, limit)

    async def _retrieve(self, effect: fx.Retrieve) -> Reply:
        await asyncio.sleep(self._polling.seconds(effect.earlier_tries, "It has not ended."))
        return await self._model.retrieve(effect)

    @cached_property
    def _polling(self) -> Backoff:
        """To ask for a response by its id is no retry, so the agent's own strategy has no say."""
        return Backoff(self._plan.limits.backoff_seconds)

    def _note_closed_call(self, wire: WireCall) -> None:
        self.events.put(e.CallClosed(wire))

    def _note_response(self, response_id: str) -> None:
        model = self._plan.model
        if model.stores_responses:
            stored = self._model.on_server(
                response_id, "job" if model.runs_in_background else "response"
            )
            # Ahead of a stop that may be waiting, after which no event is taken.
            self.events.put_first(stored)
        if model.runs_in_background:
            self.events.put(Acknowledged(response_id))

    async def _note_opened(self, opened: OpenedOnServer) -> None:
        """Nothing goes into an object that a crash could leave us unable to erase."""
        self._may_fill.clear()
        self.events.put(opened)
        await self._may_fill.wait()

    @cached_property
    def _may_fill(self) -> asyncio.Event:
        return asyncio.Event()

    def _interrupt(self, call_id: str) -> None:
        # An inner run has none: it hears of the stop at once, and gives its own writes their time.
        if (interrupt := self._interrupts.get(call_id)) and not interrupt.done():
            interrupt.set_result(None)

    def _tool(self, call: Call) -> Any:
        return self._plan.tools[call.name]

    def _context(self, call: Call) -> Context[Any]:
        context = context_of(self._plan, self._run, call, self.deps)

        def show(message: str, share: float | None) -> None:
            if not self._run.calls[call.id].has_ended:
                self._show_progress(call, message, share)

        def from_any_thread(message: str, share: float | None) -> None:
            with suppress(RuntimeError):  # The event loop has closed.
                self._loop.call_soon_threadsafe(show, message, share)

        return replace(context, on_progress=from_any_thread)

    def _later(self, seconds: float, event: e.Event) -> None:
        self._timers.append(self._loop.call_later(seconds, self.events.put, event))

    def _spawn(
        self, work: _Work, call_id: str | None = None, if_cut_off: _CutOff = _interrupted
    ) -> asyncio.Task[None]:
        context = self._trace.context_for(call_id) if self._trace else None
        self._tasks.add(task := self._loop.create_task(self._report(work), context=context))
        task.add_done_callback(partial(self._note_end, call_id, if_cut_off))
        return task

    async def _report(self, work: _Work) -> None:
        try:
            self.events.put(await work())
        except USER_FAILURES as error:
            # A fault of our own. The loop raises it, so that no run hangs on it.
            self.events.put(error)

    def _note_end(self, call_id: str | None, if_cut_off: _CutOff, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        # A closing event loop can cancel a call's task before it is able to report.
        if call_id and task.cancelled():
            self.events.put(if_cut_off(call_id))
