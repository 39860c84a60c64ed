"""Own a run for one caller: claim it, wait for its turn, prepare, drive, and release it."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from turnstate.conversation.compaction import text_to_summarise
from turnstate.conversation.opening import Opening, active_agent_after, inheritance
from turnstate.driver import confirming, past, results
from turnstate.driver.creation import Parent, RunRequest, create, is_repeat
from turnstate.driver.delegation import delegate, require_allowed_edits, require_resumable
from turnstate.driver.effects import Effects, EventQueue
from turnstate.driver.hand_over import OwnerLeft
from turnstate.driver.loop import await_key, drive
from turnstate.driver.presence import listeners, presence_in
from turnstate.driver.runtime import Prepared, Runtime
from turnstate.errors import ConversationBlocked, RunBusy, StoreError, UnknownRun, UsageError
from turnstate.journal.call_events import Decision
from turnstate.journal.ledger import UNREAD, Ledger
from turnstate.journal.records import MessageReceived, Record, Started, Transition
from turnstate.journal.view_changes import Summarised, SummaryAsked, SummaryAttempt
from turnstate.observe.log import log_transitions
from turnstate.observe.metrics import RunMetrics, start_metrics
from turnstate.observe.tracing import RunTrace, start_trace
from turnstate.observe.viewer import Viewer
from turnstate.protocols.base import Reader
from turnstate.run import effects as fx
from turnstate.run import events as e
from turnstate.run.call import Call
from turnstate.run.folding import fold
from turnstate.run.line import SET_ASIDE, TAKEN_IN, WITHDRAWN, LineMessage, Sender, Verdict
from turnstate.run.plan import Plan
from turnstate.run.requirements import (
    TAKE_OVER,
    Identity,
    require_compatible_agent,
    require_same_agent,
    require_same_protocol,
    require_task_files,
    requirements_of,
)
from turnstate.run.resuming import events_for, still_fitting
from turnstate.run.state import Run
from turnstate.store.base import Lease, as_letter
from turnstate.store.line import Activities, ending_when_heard
from turnstate.store.refusals import require_own_run, unknown_run
from turnstate.support.advice import Advice, Sentence, advised, sentences_of
from turnstate.support.blocking import let_fail_quietly, on_shared_loop
from turnstate.support.logs import warn
from turnstate.transport.gate import Gate

if TYPE_CHECKING:
    from turnstate.transport.client import ModelClient

T = TypeVar("T")
_MOST_RACES = 10
# asyncio holds tasks weakly, and a run may have no caller left.
_live_tasks: set[asyncio.Future[Any]] = set()


def keep_alive(work: Awaitable[T]) -> asyncio.Future[T]:
    _live_tasks.add(task := asyncio.ensure_future(work))
    task.add_done_callback(_live_tasks.discard)
    return task


class CannotCarryOn(ConversationBlocked):
    """The run ahead could go on, but not with this agent."""


class Owner:
    """Serves one call of `start`, `resume` or `cancel`, on the caller's event loop."""

    def __init__(
        self,
        runtime: Runtime,
        deps: Any = None,
        viewer: Viewer | None = None,
        *,
        parent: Parent | None = None,
        is_detached: bool = False,
        on_answered: Callable[[str], Awaitable[None]] | None = None,
    ) -> None:
        self._runtime, self._deps, self._viewer = runtime, deps, viewer
        self._parent, self._is_detached, self._on_answered = parent, is_detached, on_answered
        self._store, self._presence = runtime.store, presence_in(runtime.store)
        self.loop = asyncio.get_running_loop()
        self.model: ModelClient | None = None
        self.recorded: list[Record] = []
        """The journal as far as it is stored."""
        self.progress: dict[str, tuple[str, float | None]] = {}
        """By call id, the latest that its tool has told `ctx.progress`."""
        self._events = EventQueue()
        self._stopped = self._events.stopped
        self.hand_over = self._events.hand_over
        self._accepted: str | None = None
        """The id of the run, once the store has what the caller has brought."""
        self.held: Run | None = None
        self._trace: RunTrace | None = None
        self._metrics: RunMetrics | None = None
        self._preparing_seconds = 0.0
        self._take_over = False
        self._drops_files = bool(parent and parent.drops_files)
        self._has_own_deps = deps is not None or parent is not None
        self._identity: Identity | None = None
        """That of the message which this owner sees through."""
        self._verdict: Verdict | None = None
        """The latest that the line has given on that message."""
        self._adopter: tuple[Owner, asyncio.Future[Any]] | None = None
        """Another owner, who drives a run ahead in the line on this caller's behalf."""
        self._is_adopter = False
        self._has_lost_caller = False
        self._yes: MessageReceived | None = None
        """The user's message with which this owner resumes a run, until that is recorded."""
        self._failures: list[object] = []
        if parent:
            self.hand_over.follow(parent.hand_over)
        if parent and parent.stopped.done():
            self.stop()
        elif parent:
            parent.stopped.add_done_callback(self._stop_once)

    # What a caller asks for

    async def start(self, request: RunRequest) -> Run:
        self._identity = Identity.of(request.opening)
        if yes := await confirming.yes_after(self._runtime, request, self._deps):
            return await self.confirm(str(request.after_id), yes)
        begin = self._send if request.opening.if_busy else self._start
        run = await begin(request)
        # The run that a steering message was left with is not its sender's to drive.
        own_id = self.held.id if self.held else request.run_id
        return await self._with_early_results(run) if run.id == own_id else run

    async def enqueue(self, request: RunRequest) -> str:
        """Store a run for someone else to drive."""
        if await self._accept(request, lease := self._lease(request.run_id), has_deps=None):
            await self._store.release(lease)
        return lease.run_id

    async def resume(
        self, run_id: str, decisions: Sequence[Decision], take_over: bool = False
    ) -> Run:
        # An inner run was put to the checks before its outer run recorded anything.
        self._take_over = take_over or self._parent is not None
        self._drops_files |= take_over
        may_leave_results = not self._parent and results.are_deliveries(decisions)
        if decisions and not self._parent:
            await self._find_deps(run_id)
            run_id, decisions = await results.received(
                self._runtime, run_id, decisions, self._deps, take_over=take_over
            )
        try:
            run = await self._resume(run_id, decisions)
        except RunBusy:
            if not may_leave_results:
                raise
            run = await self._leave_results(run_id, decisions)
        if run.state == TAKEN_IN:
            return await self._follow(run_id, is_own=True)
        if receiver := self._receiver_of(run):
            return await self._follow_receiver(run_id, receiver)
        return await self._with_early_results(run)

    async def cancel(self, run_id: str) -> Run:
        """Ask the run's owner, present or next, to stop it. If it has none, stop it here."""
        store = self._store
        if self._presence.is_held_up(run_id):
            raise UsageError(
                f"Run {run_id!r} is on the event loop that this call blocks. Use `await cancel`."
            )
        for starter in self._presence.starters_of(run_id):
            starter.stop_from_any_thread()
        await self._presence.until_stored(run_id)
        summary = require_own_run(await store.summary(run_id))
        # The journal has the last word: a withdrawn message may have been sent again meanwhile.
        if summary.kind == "final" and (run := fold(await store.read(run_id))).kind == "final":
            return run
        if summary.parent and not self._parent and not await self._has_ended(summary.parent):
            raise UsageError(f"Run {run_id!r} is part of {summary.parent!r}. Cancel that one.")
        run = fold(await store.read(run_id))
        require_same_protocol(plan := self._runtime.serving(run).plan, run)
        if any(hook.may_read_deps for hook in plan.hooks.at("after_call")):
            await self._find_deps(run_id)
        while True:
            # Each time, as a message may be withdrawn, and sent again under the same id.
            await store.ask_to_stop(run_id)
            with suppress(RunBusy):
                lease, run = await self._claim(run_id)
                lease.is_stop_asked = True
                run = await self._take_up(lease, run, lambda _: None)
                if run.state == TAKEN_IN:
                    require_own_run(await store.summary(run_id))
                with suppress(UsageError):  # Early results wait for an agent that can resume.
                    run = await self._with_early_results(run)
                return run
            await store.until(summary.conversation_id, partial(_needs_cancelling, run_id))

    async def supersede(self, run_id: str, state: str, by: str | None) -> Run:
        """Deny the calls that the run waits for, and end it, if it is still in that state."""
        lease, run = await self._claim(run_id)
        event = e.Supersede(by)
        run = await self._take_up(lease, run, lambda x: event if x.state == state else None)
        if self._on_answered:
            await self._on_answered(run_id)
        return run

    async def confirm(self, run_id: str, yes: MessageReceived) -> Run:
        """Resume a run with the user's yes. Raises `RunBusy` if its question is no longer open."""
        asking = fold(await self._store.read(run_id))
        await past.decode(asking.lineage())
        if taken := confirming.earlier_yes(asking, yes.id):
            if taken.answers != yes.answers:
                raise UsageError(f"The yes {yes.id!r} has answered an earlier question already.")
            return await self._follow(run_id, is_own=True)
        self._yes = yes
        run = await self.resume(run_id, confirming.confirmations(asking, yes))
        if self._on_answered:
            await self._on_answered(run_id)
        return run

    # Stopping and leaving

    async def guarded(self, work: Callable[[], Awaitable[Run]]) -> Run:
        """Do the work for a caller, whose cancellation stops the run unless a service has it."""
        if custody := self._presence.custodies.get(self._runtime.plan.agent):
            custody.admit(self._runtime, self._deps)
        keep_alive(task := self.loop.create_task(self._until_left(work)))
        if custody:
            custody.take(self.hand_over, task)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            if custody:
                self._has_lost_caller = True
                task.add_done_callback(self._log_failure)
                raise
            # A closing event loop cancels both tasks at once, and that is not the caller's wish.
            if not (task.cancelling() and self._store.location):
                self._stop_once()
            # Nobody is left to hear of an error, and the run's journal says where it stands.
            let_fail_quietly(task)
            await asyncio.wait([task])
            raise

    async def _until_left(self, work: Callable[[], Awaitable[Run]]) -> Run:
        """Return what the work returns or, after a hand-over, the run as it stands."""
        try:
            return await work()
        except OwnerLeft:
            await self._dismiss_adopter()
        if self._accepted is None or not (self.held or await self._is_kept(self._accepted)):
            raise RunBusy("This process is letting its runs go. Send the same request again.")
        receiver = (await self._store.summary(self._accepted)).receiver
        return fold(await self._store.read(receiver or self._accepted))

    async def _is_kept(self, run_id: str) -> bool:
        """Return whether what another sender has stored can no longer be turned away."""
        try:
            run = fold(await self._store.read(run_id))
        except UnknownRun:
            return False
        return run.state != WITHDRAWN and not run.is_in_line

    def lose_viewer(self, work: asyncio.Future[Run]) -> None:
        """Make no more events, since their reader has gone. So has whoever would hear of errors."""
        self._viewer = None
        if self._is_detached:
            work.add_done_callback(self._log_failure)

    def _log_failure(self, task: asyncio.Future[Run]) -> None:
        if not task.cancelled() and (error := task.exception()):
            warn("unattended_run_failed", error, run_id=self._accepted)

    def stop(self) -> None:
        self._events.stop("cancel")

    def stop_from_any_thread(self) -> None:
        with suppress(RuntimeError):  # The event loop has closed.
            self.loop.call_soon_threadsafe(self._stop_once)

    def _stop_once(self, *_: object) -> None:
        """Stop, unless that has begun. A second stop would end a write's grace."""
        if not self._stopped.done():
            self.stop()

    async def _pause(self, work: asyncio.Future[Any], seconds: float | None = None) -> None:
        """Wait until the work is done, the time is up, a stop comes, or the grace is over."""
        await self._race(work, self.hand_over.out_of_grace, seconds)

    async def _pause_until(self, conversation: str, holds: Callable[[Activities], bool]) -> None:
        """Wait for other owners. An owner that is leaving does not."""
        news = self._store.until(conversation, holds)
        try:
            await self._race(news, self.hand_over.begun, None)
        finally:
            news.cancel()

    async def _race(
        self, work: asyncio.Future[Any], leaving: asyncio.Future[None], seconds: float | None
    ) -> None:
        racers = [work, self._stopped, leaving]
        await asyncio.wait(racers, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        if leaving.done():
            raise OwnerLeft

    # 1. Claim

    def _lease(self, run_id: str | None) -> Lease:
        run_id = run_id or f"run-{uuid.uuid4().hex[:16]}"
        return Lease(run_id, self._runtime.plan.limits.lease_seconds, self.stop_from_any_thread)

    async def _start(self, request: RunRequest) -> Run:
        """Begin a run that takes no place in a line."""
        start, lease = None, self._lease(request.run_id)
        with self._presence.starting(self, lease.run_id):
            if request.after_id and not request.opening.parts:
                with suppress(UnknownRun):  # It may be an outcome from another store.
                    await self._find_deps(request.after_id)
            if not await is_repeat(self._runtime, request, self._deps, self._parent):
                prepared = await self._prepare(self._runtime, None, lease)
                start = await self._create(prepared.plan, request, lease, self._deps is not None)
        self._accepted = lease.run_id
        if start is None:
            return await self.resume(lease.run_id, ())
        async with self._holding(run := fold([start]), lease):
            if run.active_agent:
                prepared = await self._prepare(self._runtime.serving(run), None, lease)
            event = e.Stop(self._stopped.result()) if self._stopped.done() else e.Begin()
            await self._drive_on(prepared, run, lease, event)
        return run

    async def _send(self, request: RunRequest) -> Run:
        """Put a message into its conversation's line, and return the run that answers it."""
        while True:
            lease = self._lease(request.run_id)
            try:
                with self._presence.starting(self, lease.run_id):
                    start = await self._accept(request, lease, self._deps is not None)
            except ConversationBlocked as blocked:
                if await self._end_overdue_wait(blocked.run_id):
                    continue
                raise
            self._accepted = lease.run_id
            if start:
                return await self._see_through(fold([start]), lease)
            # If the first sender is turned away, the id is free again.
            with suppress(UnknownRun):
                return await self._follow(lease.run_id, is_own=True)

    async def _accept(
        self, request: RunRequest, lease: Lease, has_deps: bool | None
    ) -> Started | None:
        """Store the run before it is prepared, so that its place does not depend on that."""
        async with self._presence.lock_for(request.opening.conversation or lease.run_id):
            if self._runtime.plan.limits.cost is not None:
                await self._runtime.require_prices()
            if await is_repeat(self._runtime, request, self._deps):
                return None
            return await self._create(self._runtime.plan, request, lease, has_deps)

    async def _create(
        self, plan: Plan, request: RunRequest, lease: Lease, has_deps: bool | None
    ) -> Started | None:
        began = self.loop.time()
        start = await create(
            self._runtime,
            plan,
            request,
            lease,
            deps=self._deps,
            has_deps=has_deps,
            parent=self._parent,
            supersede=partial(Owner(self._runtime).supersede, by=request.opening.by),
        )
        if plan.hooks.at("on_prompt"):
            self._preparing_seconds += self.loop.time() - began
        return start

    async def _claim(self, run_id: str) -> tuple[Lease, Run]:
        lease = self._lease(run_id)
        is_held_briefly = partial(self._presence.is_recording_late, run_id)
        while True:
            was_held_briefly = is_held_briefly()
            try:
                return lease, fold(await self._store.claim(lease))
            except RunBusy:
                if not (was_held_briefly or is_held_briefly()):
                    raise
            await self._presence.until(run_id, lambda: not is_held_briefly())

    async def _resume(self, run_id: str, decisions: Sequence[Decision]) -> Run:
        runtime = self._runtime
        if (summary := await self._store.summary(run_id)).kind == "final":
            if decisions:
                require_own_run(summary)
            # No claim, so that any number of callers can ask for an outcome at once.
            run = fold(await self._store.read(run_id))
            self._identity = self._identity or Identity.of(run.start)
            if run.is_over:
                self._require_resumable(run, () if self._parent else decisions)
                return run
        await self._find_deps(run_id)
        lease, run = await self._claim(run_id)
        async with self._holding(run, lease):
            if self._parent:
                # All that was ever passed down comes again, and a result may have overtaken some.
                early, decisions = [], still_fitting(run, decisions)
            else:
                early = results.early_for_inner_runs(run, decisions)
                decisions = [x for x in decisions if x not in early]
            self._require_resumable(run, decisions)
            self._identity = self._identity or Identity.of(run.start)
            if lease.is_stop_asked:
                await self._drive_stop(run, lease)
            if run.is_over:
                return run
            if self._deps is None and not (run.stopping or self._stopped.done()):
                runtime.require_deps(run)
            if run.awaits_turn:
                if not (self._take_over or self._is_adopter):
                    require_task_files(runtime.plan, run, TAKE_OVER)
                await self._drive_in_turn(run, lease, "gone")
                return run
            if early:
                await results.post(runtime, run_id, early)
            await self._carry_on(run, lease, decisions)
        return run

    def _require_resumable(self, run: Run, decisions: Sequence[Decision]) -> None:
        plan, parent = self._runtime.serving(run).plan, run.start.parent
        if self._yes:
            confirming.require_open_question(run, self._yes)
        if run.kind != "final" and parent and not self._parent:
            raise UsageError(f"Run {run.id!r} is part of {parent!r}. Resume that one.")
        if not self._take_over:
            require_compatible_agent(plan, run)
        if run.kind != "final":
            require_same_protocol(plan, run)
        events_for(run, decisions)

    async def _has_ended(self, run_id: str) -> bool:
        try:
            return (await self._store.summary(run_id)).kind == "final"
        except UnknownRun:
            return True

    async def _leave_results(self, run_id: str, deliveries: Sequence[Decision]) -> Run:
        """Put results into the inbox of a run whose owner may be waiting for this very caller."""
        await results.post(self._runtime, run_id, deliveries)
        while True:
            with suppress(RunBusy):
                return await self._resume(run_id, ())
            run = fold(await self._store.read(run_id))
            if run.kind != "waiting" or self._stopped.done():
                return run
            await self._pause_until(
                run.start.conversation_id, partial(_has_left, run_id, "waiting")
            )

    # 2. Wait for the turn

    async def _see_through(self, message: Run, lease: Lease) -> Run:
        """Return the run that answers a message which this owner has just stored."""
        try:
            try:
                async with self._holding(message, lease):
                    await self._drive_in_turn(message, lease, "waits")
            except RunBusy as error:
                if self._verdict and error is self._verdict.refusal:
                    raise
                # Its lease has gone to another owner. An error would say that it was not accepted.
                return await self._follow(message.id, is_own=True)
            if receiver := self._receiver_of(message):
                return await self._follow_receiver(message.id, receiver)
        except UnknownRun:
            # Nothing but its receiver can take an owned message away. So it was heard, and then the
            # conversation was erased before the answer could be read.
            state = self._verdict.state if self._verdict else "in_line"
            was_heard = state == TAKEN_IN or (state == "in_line" and lease.age < lease.seconds)
            if not (message.start.if_busy == "steer" and message.awaits_turn and was_heard):
                raise
            return fold([*message.journal, ending_when_heard(message)])
        return message

    def _receiver_of(self, message: Run) -> str | None:
        """Return the run that has taken the message in, or that it has been left with."""
        verdict = self._verdict
        if verdict is None:
            return None
        # An ending that was decided here is void if the store had the message taken in first.
        return verdict.receiver if message.is_in_line or verdict.state == TAKEN_IN else None

    async def _drive_in_turn(self, run: Run, lease: Lease, sender: Sender) -> None:
        replaces = run.start.if_busy == "replace" and run.start.answers is None
        message = LineMessage(run.start, "replacing" if replaces else "in_line", sender)
        try:
            verdict = await self._wait_for_turn(run, lease, message)
            if run.start.is_blocked and (not verdict or verdict.state in ("blocked", "at_front")):
                await self._drive_bare(run, lease, e.Begin())
                return
            if verdict and verdict.state == "at_front":
                earlier, ledger = await self._store.earlier_and_ledger(run.start)
                serving = self._runtime.held_by(active_agent_after(self._runtime.plan, earlier))
                prepared = await self._prepare(serving, None, lease)
                await past.decode(past.needed_by(prepared.plan, earlier, ledger))
            if verdict is None or (verdict.state == "at_front" and self._stopped.done()):
                await self._drive_stop(run, lease)
                return
        except Exception:
            self._verdict = await self._look(run, lease, message, "fail")
            if self._verdict.state == TAKEN_IN:
                return
            raise
        if verdict.refusal:
            raise verdict.refusal
        if verdict.state == "at_front":
            run.ledger = ledger
            inherited, requirements = inheritance(prepared.plan, run.start, earlier)
            await self._drive_on(
                prepared, run, lease, e.Admit(inherited, requirements, self._drops_files)
            )

    async def _wait_for_turn(self, run: Run, lease: Lease, message: LineMessage) -> Verdict | None:
        """Do what `line.yaml` says until the message's wait is over. Return None for a stop."""
        if lease.arrival and lease.arrival.state == "at_front" and not self._stopped.done():
            return lease.arrival
        while not self._stopped.done():
            self._verdict = verdict = await self._look(run, lease, message, "look")
            if verdict.is_stopped:
                return None
            if verdict.state in ("at_front", *SET_ASIDE):
                return verdict
            # A blocked prompt ends as it begins. Until then, a crash cannot lose its no.
            if run.state != "queued" and not run.start.is_blocked:
                await self._drive_bare(run, lease, e.Begin())
            if verdict.then is None:
                return verdict
            message.state = verdict.state
            try:
                for ahead in () if message.obstacle else verdict.ahead:
                    self._require_not_held_up(ahead.run_id)
                await self._move_line_on(message, verdict)
                message.obstacle = None
            except ConversationBlocked as obstacle:
                message.obstacle = obstacle
        return None

    async def _look(self, run: Run, lease: Lease, message: LineMessage, trigger: str) -> Verdict:
        # A detached sender may have left after its first event.
        may_have_left = self._has_lost_caller or (self._is_detached and run.state == "queued")
        if may_have_left and message.sender == "waits":
            message.sender = "detached"
        return await self._store.look(lease, message, trigger)

    async def _move_line_on(self, message: LineMessage, verdict: Verdict) -> None:
        """Do the owner's part of the verdict, and return when the line has moved."""
        start, front = message.start, verdict.ahead[0]
        subject = verdict.ahead[1] if verdict.then == "adopt_next" else front
        try:
            match verdict.then:
                case "judge":
                    asking = fold(await self._store.read(front.run_id))
                    message.is_yes = await confirming.is_yes(self._runtime, asking, start.parts)
                    return
                case "confirm":
                    await self._confirm_for(start, front.run_id)
                    return
                case "supersede":
                    decline = partial(Owner.supersede, state=front.state, by=start.by)
                    await self._adopt(front.run_id, decline)
                case "adopt" | "adopt_next":
                    end = Owner.cancel if verdict.state == "replacing" else None
                    await self._adopt(subject.run_id, end)
        except (RunBusy, UsageError) as error:
            if isinstance(error, RunBusy | UnknownRun) and self._may_be_a_race(subject):
                return
            remedy: Sentence = Advice(
                'Or cancel it with if_busy="replace".',
                shell="Or cancel it with --if-busy replace.",
                page="Or cancel that run.",
            )
            if verdict.then == "confirm":
                remedy = "Any message but a yes declines its calls."
            blocked = CannotCarryOn(
                f"Conversation {start.conversation!r} is held up by run {subject.run_id!r}, "
                "which this agent cannot carry on.",
                subject.run_id,
            )
            raise advised(blocked, *sentences_of(error), remedy) from None
        acts_on_front = start.if_busy in ("steer", "replace")
        answers_first = verdict.ahead[1:2] if front.state == "awaiting_confirmation" else []

        def has_moved(activities: Activities) -> bool:
            own = activities.get(start.run_id)
            if own is None or own.is_stop_wanted or own.kind == "final":
                return True
            if any(activities.get(other.run_id) != other for other in answers_first):
                return True
            now = activities.line[0]
            return now is own or (now != front and (acts_on_front or not now.has_owner))

        await self._pause_until(start.conversation_id, has_moved)

    async def _confirm_for(self, message: Started, run_id: str) -> None:
        """Carry a run on with this message's yes. From then on it is this caller's own run."""
        owner = Owner(self._runtime, self._deps, self._viewer, on_answered=self._on_answered)
        await self._pause(task := self._employ(owner, owner.confirm(run_id, as_letter(message))))
        self._adopter = None
        if not task.done():
            owner.stop()
        await task

    def _may_be_a_race(self, run: object) -> bool:
        """Count a failure to take up a run. If it recurs and nothing moves, it is no race."""
        self._failures = [*(x for x in self._failures if x == run), run]
        return len(self._failures) < _MOST_RACES

    def _require_not_held_up(self, run_id: str) -> None:
        if self._presence.is_held_up(run_id):
            raise ConversationBlocked(
                f"Run {run_id!r} is on the event loop that this call blocks. Use `await run`.",
                run_id,
            )

    async def _end_overdue_wait(self, run_id: str) -> bool:
        """Resume a run whose deadline has passed, and return whether it has moved.

        Nobody drives a run that waits, so a deadline is noticed by whoever comes next.
        """
        with suppress(UsageError, RunBusy):
            waits = fold(await self._store.read(run_id)).blocking_waits
            if any(wait.is_overdue(time.time()) for wait in waits):
                run = await self._adopt(run_id)
                return run is not None and run.blocking_waits != waits
        await self._dismiss_adopter()
        return False

    async def _adopt(
        self, run_id: str, end: "Callable[[Owner, str], Awaitable[Run]] | None" = None
    ) -> Run | None:
        """Resume another sender's run, or `end` it. Return None if a stop comes first."""
        deps = None
        if not self._runtime.deps_for:
            theirs = fold((await self._store.read(run_id))[:1]).start
            if self._identity == Identity.of(theirs):
                deps = self._deps
            elif end is None:
                raise UsageError(
                    f"Run {run_id!r} was begun with another given= or other labels=, so these deps "
                    "may be another user's. Resume it yourself, or give the agent a deps_for=."
                )
        adopter = Owner(self._runtime, deps, on_answered=self._on_answered)
        adopter._is_adopter = True
        work = end(adopter, run_id) if end else adopter.resume(run_id, ())
        await self._pause(task := self._employ(adopter, work))
        if not task.done():
            return None
        self._adopter = None
        return task.result()

    def _employ(self, adopter: "Owner", work: Awaitable[Run]) -> asyncio.Future[Run]:
        adopter.hand_over.follow(self.hand_over)
        self._adopter = adopter, (task := keep_alive(work))
        return task

    async def _dismiss_adopter(self) -> None:
        """Hand an adopted run over. It is not this caller's to cancel."""
        if self._adopter:
            (adopter, task), self._adopter = self._adopter, None
            adopter.hand_over.begin()
            await asyncio.gather(task, return_exceptions=True)

    async def _follow_receiver(self, message_id: str, receiver: str) -> Run:
        """Follow the run that a message was left with, and then its own if it was not heard."""
        run = await self._follow(receiver)
        heard = (record.id for record in run.journal if isinstance(record, MessageReceived))
        if run.kind != "final" or message_id in heard:
            return run
        return await self._follow(message_id, is_own=True)

    async def _follow(self, run_id: str, *, is_own: bool = False) -> Run:
        """Return the run as it next stops, whoever drives it. If nobody does, drive it here."""
        while True:
            summary = await self._store.summary(run_id)
            if summary.kind != "working" or self._stopped.done():
                run = fold(await self._store.read(run_id))
                if is_own:
                    require_same_agent(self._runtime.plan, run)
                if run.state == WITHDRAWN:
                    raise unknown_run(run_id)
                if summary.receiver:
                    run_id, is_own = summary.receiver, False
                elif run.state != TAKEN_IN and (run.kind != "working" or self._stopped.done()):
                    return run
                continue
            if summary.has_owner:
                self._require_not_held_up(run_id)
                await self._pause_until(
                    summary.conversation_id, partial(_has_left, run_id, "working")
                )
                continue
            try:
                if not is_own:
                    await self._adopt(run_id)
                    await self._dismiss_adopter()
                elif (run := await self.resume(run_id, ())).state != WITHDRAWN:
                    return run
            except ConversationBlocked:
                if not is_own:
                    raise
                # An error would tell a sender that its message was not accepted.
                return fold(await self._store.read(run_id))
            except RunBusy:
                if not self._may_be_a_race(summary):
                    raise

    # 3. Prepare

    async def _find_deps(self, run_id: str) -> None:
        """Ask the agent's `deps_for`, once, unless the caller has brought deps."""
        if self._has_own_deps or self._runtime.deps_for is None:
            return
        self._has_own_deps = True
        asking = self.loop.create_task(self._runtime.deps_of(run_id))
        try:
            await self._pause(asking)
        finally:
            is_unfinished = asking.cancel()
        if not is_unfinished:
            self._deps = asking.result()

    async def _prepare(
        self, runtime: Runtime, run: Run | None, lease: Lease, decisions: Sequence[Decision] = ()
    ) -> Prepared:
        """Get an agent and its model ready. After a stop or the deadline, return what there is."""
        prepared = await runtime.connected()

        async def complete() -> Prepared:
            whole = await runtime.completed(prepared, self._deps, run)
            if run:
                if any(x.may_have_written and not whole.plan.delegates(x) for x in run.due):
                    await self._store.listen_for_tool(lease)
                await require_resumable(
                    runtime,
                    whole.plan,
                    run,
                    self._resume_event(run, lease, decisions),
                    take_over=self._take_over,
                    must_go_on=self._is_adopter,
                )
                if not self._parent:
                    await require_allowed_edits(runtime, whole.plan, run, decisions)
            return whole

        if (run or not runtime.is_complete(prepared)) and not self._stopped.done():
            began, task = self.loop.time(), self.loop.create_task(complete())
            try:
                await self._pause(task, self._seconds_left(None if run and run.stopping else run))
            finally:
                is_unfinished = task.cancel()
            self._preparing_seconds += self.loop.time() - began
            if not is_unfinished:
                prepared = task.result()
            elif not self._stopped.done():
                self._events.stop("deadline")
        if self.hand_over.out_of_grace.done():
            raise OwnerLeft
        if self._parent is None:
            return prepared
        order = self._parent.order
        limits = prepared.plan.limits.within(order.total_tokens, order.cost)
        plan = replace(prepared.plan, limits=limits, parent_policy=order.parent_policy)
        return replace(prepared, plan=plan)

    def _seconds_left(self, run: Run | None) -> float | None:
        limit = self._runtime.plan.limits.seconds
        return limit and limit - self._preparing_seconds - (run.spent.seconds if run else 0)

    def _resume_event(self, run: Run, lease: Lease, decisions: Sequence[Decision]) -> e.Resume:
        late_news = self._runtime.tools.late_news(run)
        return e.Resume(
            decisions, late_news, lease.finds_tool_at_work, drops_files=self._drops_files
        )

    # 4. Drive

    async def _carry_on(self, run: Run, lease: Lease, decisions: Sequence[Decision]) -> None:
        """Drive a run that has begun before, with these decisions and the results in its inbox."""
        runtime = self._runtime
        posted = await results.posted(runtime, run)
        prepared = await self._prepare(runtime.serving(run), run, lease, [*decisions, *posted])
        if self._stopped.done():
            await self._drive_stop(run, lease)
            # The stop may have ended a call that one of them was for.
            posted = await results.posted(runtime, run) if posted else []
        if not run.is_over:
            requirements = requirements_of(
                prepared.plan, run.requirements, has_deps=self._deps is not None
            )
            event = self._resume_event(run, lease, [*decisions, *posted])
            event, self._yes = replace(event, requirements=requirements, yes=self._yes), None
            await self._drive_on(prepared, run, lease, event)

    async def _with_early_results(self, run: Run) -> Run:
        """Take the results that came while the run was owned, now that it has been let go."""
        if run.kind == "final" and any(call.took("delivered") for call in run.calls.values()):
            await results.posted(self._runtime, run)
        with suppress(RunBusy):
            while run.kind == "waiting" and not self._parent:
                if not await results.posted(self._runtime, run):
                    break
                run = await self._resume(run.id, ())
        return run

    async def _take_up(self, lease: Lease, run: Run, news: Callable[[Run], e.Event | None]) -> Run:
        """Hold a run for one event that starts no tool, and so needs no preparation."""
        async with self._holding(run, lease):
            if lease.is_stop_asked:
                await self._drive_stop(run, lease)
            if run.kind != "final" and (event := news(run)):
                await self._drive_bare(run, lease, event)
        return run

    async def _drive_on(self, prepared: Prepared, run: Run, lease: Lease, event: e.Event) -> None:
        """Drive the run, and prepare anew whenever another model or agent takes over."""
        await self._drive(prepared, run, lease, event)
        while run.awaits_switch:
            prepared = await self._prepare(self._runtime.serving(run), run, lease)
            if self._stopped.done():
                await self._drive_stop(run, lease)
            else:
                await self._drive(prepared, run, lease, e.Switch())

    async def _drive_stop(self, run: Run, lease: Lease) -> None:
        if not run.is_over:
            trigger = self._stopped.result() if self._stopped.done() else "cancel"
            await self._drive_bare(
                run, lease, e.Cancel(self._runtime.tools.late_news(run), trigger)
            )

    async def _drive_bare(self, run: Run, lease: Lease, event: e.Event) -> None:
        await self._drive(await self._runtime.serving(run).for_stopping(), run, lease, event)

    async def _drive(self, prepared: Prepared, run: Run, lease: Lease, event: e.Event) -> None:
        from turnstate.transport.client import ModelClient

        plan, events = prepared.plan, self._events
        await self._read_ledger(plan, run, event)
        if outer_hooks := self._runtime.outer_hooks:
            plan = replace(plan, hooks=plan.hooks.then(outer_hooks))
        gate = endpoint.gate.get() if (endpoint := prepared.runtime.endpoint) else Gate(None)
        self.model = model = ModelClient(plan, prepared.connection, prepared.price, gate)
        conversation, waiting = run.start.conversation_id, listeners()

        def show_chunk(reader: Reader) -> None:
            if self._viewer:
                self._viewer.show_chunk(reader)
            waiting.tell(conversation, None)

        def show_progress(call: Call, message: str, share: float | None) -> None:
            self.progress[call.id] = message, share
            if self._viewer:
                self._viewer.show_progress(call, message, share)
            waiting.tell(conversation, None)

        model.on_chunk = show_chunk
        for recorder in filter(None, [self._trace, self._metrics]):
            recorder.use_server(prepared.connection.public_url)
        effects = Effects(
            plan,
            run,
            events,
            model,
            self._runtime.tools,
            self._deps,
            self._trace,
            backoff=prepared.runtime.backoff,
            confirm_lease=partial(self._store.confirm, lease),
            await_key=partial(await_key, self._store, run.start, events),
            delegate=partial(self._delegate, run, lease),
            summarise=partial(self._summarise, run),
            show_progress=show_progress,
        )
        joins_line = isinstance(event, e.Begin) and run.awaits_turn
        if isinstance(event, e.Begin | e.Admit | e.Resume | e.Switch) and not joins_line:
            effects.start_clock(self._seconds_left(run))
        try:
            await drive(
                plan,
                run,
                event,
                store=self._store,
                lease=lease,
                effects=effects,
                observe=self._observe,
            )
        finally:
            # Or only the garbage collector could free this owner, with its records.
            model.on_chunk = None

    async def _read_ledger(self, plan: Plan, run: Run, event: e.Event) -> None:
        """Read the ledger before the first step that may need it. The store checks later steps."""
        if isinstance(event, e.Begin) and (run.awaits_turn or run.start.conversation is None):
            run.ledger = UNREAD if run.awaits_turn else Ledger()
        elif not isinstance(event, e.Admit | e.Switch):  # These come with a ledger.
            run.ledger = await self._store.ledger(run.start)
            await past.decode(past.needed_by(plan, run.earlier, run.ledger))

    def _observe(self, run: Run, records: Sequence[Record]) -> None:
        self.recorded += records
        self._accepted = run.id
        moved = (run.calls[x.call_id] for x in records if isinstance(x, Transition) and x.call_id)
        self._runtime.tools.forget_recorded(moved)
        log_transitions(run, records)
        for observer in filter(None, [self._trace, self._metrics, self._viewer]):
            observer.show_records(run, records)
        listeners().tell(run.start.conversation_id, None)

    async def _delegate(self, run: Run, lease: Lease, order: fx.Delegate) -> e.Event:
        parent = Parent(
            run.start, lease, order, self._stopped, self.hand_over, run.tasks, self._drops_files
        )

        def inner_owner(inner: Runtime) -> Owner:
            own = self._viewer
            viewer = own.for_inner_run(order.call.id, inner.plan.output) if own else None
            return Owner(inner, self._deps, viewer, parent=parent)

        try:
            return await delegate(self._runtime.serving(run), parent, inner_owner)
        except OwnerLeft:
            # Writes run one at a time, so with its inner run gone there is none to wait for.
            return e.Leave(is_out_of_grace=True)

    async def _summarise(self, run: Run, asked: SummaryAsked) -> Summarised:
        """Have a summary written, by a run that is in no lasting store."""
        runtime = self._runtime.serving(run).summariser(asked.strategy)
        written = await Owner(runtime).start(RunRequest(Opening([text_to_summarise(run, asked)])))
        attempts = ((x.request.at, x.fullest) for x in written.attempts)
        return Summarised(
            written.state,
            [SummaryAttempt(at, x.at, x.reply, x.establishes) for at, x in attempts if x],
        )

    # 5. Release

    @asynccontextmanager
    async def _holding(self, run: Run, lease: Lease) -> AsyncIterator[None]:
        """Be known as the run's owner, and release it however the block ends."""
        runtime = self._runtime
        self.recorded, self.held, self._presence.live[run.id] = list(run.journal), run, self
        run.outer_tasks = self._parent.tasks if self._parent else ()
        self._trace = trace = start_trace(run, runtime.plan.agent, runtime.trace_content)
        self._metrics = metrics = start_metrics(
            run, runtime.plan.agent, is_summary=runtime.is_summariser
        )
        failure = None
        try:
            yield
            runtime.tools.forget_recorded(run.calls.values())
            if run.start.parent is None:
                await self._store.surround(run)  # The memory store may be about to forget them.
        except BaseException as error:
            failure = None if isinstance(error, OwnerLeft) else error
            # This owner may claim the run again. A stop still shows in `_stopped`.
            self._events.clear()
            raise
        finally:
            for recorder in filter(None, [trace, metrics]):
                recorder.end(run, failure)
            self._presence.let_go(run.id, self)
            overdue = runtime.tools.newly_overdue(run)
            if isinstance(failure, StoreError) and runtime.plan.agent in self._presence.custodies:
                # Any worker may resume the run, and only this one has what its writes returned.
                overdue += runtime.tools.newly_overdue(fold(self.recorded), has_lost_store=True)
            await self._store.release(lease, is_tool_at_work=bool(overdue))
            listeners().tell(run.start.conversation_id, None)
            record = partial(_record_apart, runtime, self._deps)
            for call in overdue:
                on_shared_loop(results.record_late(runtime, lease, call, record))
            await self._dismiss_adopter()


async def _record_apart(
    runtime: Runtime, deps: Any, run_id: str, news: Callable[[Run], e.Event | None]
) -> None:
    """Hold a run for a moment, from another event loop than its last owner's."""
    owner = Owner(runtime, deps)
    run = fold(await runtime.store.claim(lease := owner._lease(run_id)))
    await owner._take_up(lease, run, news)


def _has_left(run_id: str, kind: str, activities: Activities) -> bool:
    """Return whether the run has no owner, or is no longer in a state of that kind."""
    return not activities.has_owner(run_id) or activities[run_id].kind != kind


def _needs_cancelling(run_id: str, activities: Activities) -> bool:
    return not (activities.has_owner(run_id) and activities[run_id].is_stop_wanted)
