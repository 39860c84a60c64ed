"""The people and services that use the agent. They call its public API, or do as a page does."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import aclosing, suppress
from math import inf
from typing import Any, TypeVar

from devtools.simulation.actors.shop import NoInstructions, finding
from devtools.simulation.loop import Process
from devtools.simulation.truth import (
    ROOMS,
    RUDE,
    SECRET,
    SUPERVISOR_SECONDS,
    USER,
    Approval,
    Deletion,
    Message,
    Told,
    Try,
)
from devtools.simulation.world import POLICY, World
from turnstate import (
    Agent,
    Applied,
    Blocked,
    Call,
    Doubt,
    NotApplied,
    Outcome,
    RunBusy,
    RunEnded,
    StoreError,
    ToolError,
    UnknownRun,
    UsageError,
)
from turnstate.conversation.opening import Opening
from turnstate.driver import watching
from turnstate.driver.arguments import starting
from turnstate.driver.creation import RunRequest
from turnstate.serving.service import in_custody

T = TypeVar("T")
Refusals = tuple[type[Exception], ...]

_TRIES = 3
_YES = "Yes, please."
_ANSWERS = (*[_YES] * 9, "No.", "Yes, but not at that price.", f"No. {RUDE}")
_ASKING = ("awaiting_approval", "awaiting_confirmation")
_ROLES = (None, "user", "supervisor", "manager")


class Refused(Exception):
    """The call raised an error that says that it did nothing."""


class Unheard(Exception):
    """The caller cannot know what its call did."""


class Callers:
    def __init__(self, world: World, agents: dict[str, Agent[Any]]) -> None:
        self._world, self._truth, self._agents = world, world.truth, agents
        self._conversations: dict[str, str] = {}
        """By the id of each run that was asked for."""
        self._branches: set[str] = set()
        self.tasks: list[asyncio.Task[None]] = []

    def _agent(self) -> Agent[Any]:
        """Take any of the agents, for the call that follows."""
        world, policies = self._world, self._world.setup.policies
        if world.is_calm and "book" in world.setup.inner_tools:
            policies = policies[:1]  # Or they could take turns for ever to ask for their own quote.
        POLICY.set(policy := world.random.choice(policies))
        return self._agents[policy]

    def start(self, work: Coroutine[Any, Any, None], longest_wait: float) -> None:
        async def later() -> None:
            try:
                await asyncio.sleep(self._world.seconds(longest_wait))
                with suppress(Refused, Unheard):
                    await work
            finally:
                work.close()

        self.tasks.append(asyncio.create_task(later()))

    async def ask(
        self,
        action: str,
        about: object,
        work: Coroutine[Any, Any, T],
        refusals: Refusals = (),
        patience: float | None = None,
    ) -> T:
        """Make a call in some process. After `patience`, its task is cancelled."""
        world = self._world
        process = world.random.choice(world.processes)
        asked = world.note(action, about, process.name)
        if "deploy" in world.setup.faults and not process.is_serving:
            process.is_serving = True
            world.start_in(process, self._serve_until_deployed(process))
        task = world.start_in(process, work)
        racers: list[asyncio.Future[Any]] = [task, process.death]
        done, _ = await asyncio.wait(racers, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
        if not done:
            world.note("hang up", about)
            task.cancel()
            await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
        if not task.done() or task.cancelled():
            raise Unheard
        if error := task.exception():
            world.note(f"raised: {type(error).__name__}", action, about, str(error))
            if isinstance(error, (NoInstructions, *refusals)):
                raise Refused from error
            if not (isinstance(error, StoreError) and "simulated cannot be used" in str(error)):
                self._truth.surprises.append(f"{action} of {about} raised {error!r}")
            raise Unheard from error
        if isinstance(result := task.result(), Outcome):
            at = world.note(f"told: {result.state}", action, about, result.run_id)
            self._truth.told.append(Told(action, result, asked, at))
        return result

    async def _serve_until_deployed(self, process: Process) -> None:
        """Keep the runs and hand them over as `serving()` does. The callers do its resuming."""
        async with in_custody(next(iter(self._agents.values()))._runtime):
            await process.told_to_leave
        await asyncio.sleep(self._world.seconds(1))
        process.death.set_result(None)

    async def act(self, run_id: str | None = None) -> None:
        """Do any of the things that this schedule has, to that run or to any."""
        world = self._world
        action = world.random.choice(world.setup.actions)
        if action == "message" or not self._conversations:
            is_hasty = "book" in world.setup.tools and world.chance(0.4)
            await self.message(answer=_YES if is_hasty else None)
            return
        run_id = run_id or world.random.choice(list(self._conversations))
        acts: dict[str, Callable[[str], Coroutine[Any, Any, object]]] = {
            "send": self._send,
            "cancel": self._cancel,
            "resume": self.resume,
            "decide": self.decide,
            "erase": self._erase,
            "delete": self._delete,
            "branch": self._branch,
            "redo": self._redo,
        }
        await acts[action](run_id)

    def _new_message(self, conversation: str, answer: str | None = None) -> tuple[Message, str]:
        world = self._world
        text = f"<m{next(world.numbers)}>"
        message = Message(text, conversation, world.note("compose", text))
        self._truth.messages.append(message)
        extra = answer or world.random.choice(("",) * 8 + (SECRET, SECRET, RUDE))
        return message, f"{text} {extra}".strip()

    async def message(
        self, after: str | None = None, *, answer: str | None = None, conversation: str = ""
    ) -> None:
        world = self._world
        conversation = conversation or world.random.choice(world.setup.conversations)
        if after:
            conversation = self._conversations[after]
        message, text = self._new_message(conversation, answer)
        self._conversations[run_id := f"r{next(world.numbers)}"] = conversation
        message.run_id, message.follows = run_id, after
        if_busy = world.random.choice(("wait", "wait", "steer", "steer", "replace", "reject"))
        options: dict[str, Any] = {
            "run_id": run_id,
            "conversation": conversation,
            "if_busy": if_busy,
        }
        action = f"message: {if_busy}"
        refusals: Refusals = (RunBusy, UnknownRun)
        if after:
            self._branches.add(run_id)
            message.is_in_line, options = False, {"run_id": run_id, "after": after}
            action, refusals = "branch", (*refusals, UsageError)
        if answer:
            is_stranger = world.chance(0.05)
            message.is_yes = answer == _YES and not is_stranger
            world.note(f"answer: {'yes' if message.is_yes else 'no yes'}", text, run_id)
            options |= {"labels": {"device": run_id}} if is_stranger else {}
            self.start(self._look_for(message, run_id), 0.1)
        if world.chance(0.2 if answer else 0.5):
            self.start(self.act(run_id), 1)
        is_in_doubt = False
        for _ in range(_TRIES):
            message.tries += 1
            message.stored_by = inf  # An earlier try may have been withdrawn.
            patience = world.seconds(3) if world.chance(0.08) else None
            work = self._run(text, options | {"given": {"user": USER}}, world.chance(0.15))
            try:
                outcome = await self.ask(action, run_id, work, refusals, patience)
            except Unheard:
                is_in_doubt = True
                await asyncio.sleep(world.seconds(5))
                continue
            except Refused as refusal:
                is_in_doubt |= self._may_have_begun(message, refusal.__cause__)
                message.fate = "unknown" if is_in_doubt else "refused"
                return
            # A hook also blocks the prompt if a pause has used up the run's time.
            # Such a run ends `cancelled` if it is stopped first.
            was_slow = outcome.state in ("blocked", "cancelled") and any(
                "on_prompt raised Timeout" in x.reason for x in outcome.verdicts
            )
            is_blocked = world.setup.build.has_hooks and (RUDE in text or was_slow)
            message.fate = "refused" if is_blocked else "accepted"
            if (
                was_slow
                and is_in_doubt
                and self._truth.may_have_deleted(conversation, message.sent)
            ):
                message.fate = "unknown"  # An earlier try may have got through, and been deleted.
            # No model is shown a yes that answers turnstate's question.
            is_for_model = not message.is_yes or outcome.run_id == run_id
            is_unanswered = any(message.text in x.text for x in outcome.unanswered)
            # The run that a message was left with may put its question before its next request.
            if outcome.state == "awaiting_confirmation" and outcome.run_id != run_id:
                is_unanswered |= not any(message.text in x.text for x in outcome.transcript)
            message.was_answered = outcome.reply is not None and is_for_model and not is_unanswered
            self._follow_up(outcome)
            return

    async def _look_for(self, message: Message, run_id: str) -> None:
        """Note a time by which the message was accepted. It can answer no later question."""
        await self.ask("look", run_id, self._agent().runs.get(run_id), (UnknownRun,))
        if message.tries == 1:
            message.stored_by = time.time()

    def _answer(self, asked: Outcome[Any]) -> None:
        """Type an answer to the question, now and then twice at once."""
        world = self._world
        after = asked.run_id if asked.run_id in self._branches else None
        answer, longest_wait = world.random.choice(_ANSWERS), world.random.choice((0.01, 3))
        for _ in range(world.random.choice((1, 1, 2))):
            work = self.message(after, answer=answer, conversation=asked.conversation_id)
            self.start(work, longest_wait)

    def _may_have_begun(self, message: Message, error: BaseException | None) -> bool:
        if isinstance(error, RunBusy) and not message.is_in_line:
            return "being driven" in str(error)  # Its owner was paused, and has lost it.
        if not isinstance(error, UnknownRun):
            # The instructions are asked for again after a fallback or a handoff.
            return isinstance(error, NoInstructions)
        if message.is_in_line and not self._truth.may_have_deleted(
            message.conversation, message.sent
        ):
            self._truth.surprises.append(f"{message.text} raised {error!r}")
        return True

    async def _run(self, text: str, options: dict[str, Any], is_streamed: bool) -> Outcome[Any]:
        if not is_streamed:
            return await self._agent().run(text, **options)
        stream = self._agent().stream(text, **options, detach=self._world.chance(0.5))
        async with aclosing(stream):
            *_, outcome = [event async for event in stream]
        assert isinstance(outcome, Outcome)
        return outcome

    def _follow_up(self, outcome: Outcome[Any]) -> None:
        world = self._world
        if world.goes_wrong(0.3) and not outcome.waiting and outcome.doubts:
            self.start(self._decide_on(outcome), 3)
        if any("order" in x.arguments for x in outcome.receipts) and world.goes_wrong(0.2):
            self.start(self._come_back(outcome.run_id), 1)
        if "redo" in world.setup.actions and world.goes_wrong(0.3):
            self.start(self._redo(outcome.run_id), 1)
        if not outcome.waiting or world.is_calm:
            return
        if outcome.state == "awaiting_confirmation" and world.chance(0.6):
            self._answer(outcome)
            if world.chance(0.7):
                return
        needs_person = any(call.state != "awaiting_result" for call in outcome.waiting)
        for share in (0.65, 0.1) if needs_person else (0.15,):
            if world.chance(share):
                self.start(self._decide_on(outcome), 3)
        if world.chance(0.2):
            self.start(self.act(outcome.run_id), 3)

    async def _branch(self, run_id: str) -> None:
        if self._world.chance(0.5):  # Two at once, which race for the same writes.
            self.start(self.message(run_id), 0.01)
        await self.message(run_id)

    async def _redo(self, run_id: str) -> None:
        """Retry the last run of the run's conversation, or edit its message."""
        world, refusals = self._world, (RunBusy, UsageError)
        if (name := self._conversations.get(run_id)) is None:
            return
        runs = (await self.ask("look", name, self._agent().conversations.get(name), refusals)).runs
        if runs[-1].state in ("queued", "awaiting_approval"):
            return
        last, message, parts = runs[-1], None, []
        if last.reply is not None or world.chance(0.3):
            # A retry has no prompt, so the words that go are the latest that any run has.
            edited = next((run.prompt for run in reversed(runs) if run.prompt), "")
            for earlier in (x for x in self._truth.messages if x.text in edited):
                earlier.is_in_line = False
            message, text = self._new_message(name)
            parts = [text]
        self._conversations[new_id := f"r{next(world.numbers)}"] = name
        opening = Opening(parts, conversation=name, given={"user": USER})
        request = RunRequest(opening, new_id, last.run_id, "replace" if message else "retry")
        outcome = await self.ask(str(request.redo), new_id, self._begin(request), refusals)
        if message:
            message.fate = "accepted"
            self._truth.replaced.append(last)
        self._follow_up(outcome)

    async def _begin(self, request: RunRequest) -> Outcome[Any]:
        agent = self._agent()
        work = starting(request)
        stream = watching.stream(agent._runtime, work, None, agent._outcome, detach=True)
        *_, outcome = [event async for event in stream]
        assert isinstance(outcome, Outcome)
        return outcome

    async def _come_back(self, run_id: str) -> None:
        """The conversation goes on after a write, and so has the chance to repeat it."""
        if self._world.chance(0.5):
            await self.message()
        if run_id in self._conversations:
            await self.act(run_id)
        await self.message()

    async def _send(self, run_id: str) -> None:
        message, text = self._new_message(self._conversations[run_id])
        message.is_in_line = run_id not in self._branches
        refusals, is_in_doubt = (RunEnded, RunBusy, UnknownRun, Blocked), False
        for _ in range(_TRIES):
            message.tries += 1
            work = self._agent().send(run_id, text, message_id=message.text.strip("<>"))
            try:
                await self.ask("send", (run_id, message.text), work, refusals)
            except Unheard:
                is_in_doubt = True
                await asyncio.sleep(self._world.seconds(5))
                continue
            except Refused:
                message.fate = "unknown" if is_in_doubt else "refused"
                return
            message.fate = "accepted"
            return

    async def _cancel(self, run_id: str) -> None:
        self._follow_up(
            await self.ask("cancel", run_id, self._agent().cancel(run_id), (UnknownRun,))
        )

    async def resume(self, run_id: str) -> None:
        work = self._agent().resume(run_id)
        self._follow_up(await self.ask("resume", run_id, work, (RunBusy, UnknownRun)))

    async def decide(self, run_id: str) -> None:
        work = self._agent().runs.get(run_id)
        await self._decide_on(await self.ask("look", run_id, work, (UnknownRun,)))

    async def _decide_on(self, outcome: Outcome[Any]) -> None:
        world, truth = self._world, self._truth
        approve, deny, edit, settle = [], {}, {}, {}
        asking = [x for x in outcome.waiting if x.state in _ASKING]
        role, seen_at = self._role_for(asking), time.time()
        if world.goes_wrong(0.3):  # The page was left open for a while.
            await asyncio.sleep(world.random.uniform(0, 3))
        for call in asking:
            if role != next(iter(call.needs), None) and not world.goes_wrong(0.7):
                continue
            choice = world.random.choice(("approve", "approve", "deny", "edit"))
            if call.name == "book" and (world.is_calm or world.chance(0.5)):
                # An edit is most telling once another role has agreed.
                has_agreed = any(x.role != "user" for x in call.decisions)
                choice = "edit" if has_agreed and world.goes_wrong(0.7) else "approve"
            moment = world.note(f"person: {choice}", call.id, call.arguments, role)
            arguments = call.arguments
            if choice == "deny":
                deny[call.id] = arguments["ticket"], moment
                continue
            if choice == "edit":
                name, values = ("room", ROOMS) if call.name == "book" else ("order", "ABC")
                edit[call.id] = arguments = arguments | {name: world.random.choice(values)}
            else:
                approve.append(call.id)
            is_timed = call.state == "awaiting_approval" and "supervisor" in call.needs
            is_late = (
                is_timed and role == "supervisor" and time.time() > seen_at + SUPERVISOR_SECONDS
            )
            world.note(f"role: {role}, too late" if is_late else f"role: {role}")
            truth.approvals.append(Approval(arguments, moment, role, call.quote, is_late))
        unknown = [call for call in outcome.waiting if call.state == "unknown"]
        doubts = [x for x in outcome.doubts if "ticket" in x.arguments and not outcome.waiting]
        unsettled: list[Call | Doubt] = [*unknown, *doubts]
        for each in unsettled:
            if found := self._finding_for(each.arguments):
                world.note(
                    "person: settle" if unknown else "person: settle a doubt", each.id, found
                )
                settle[each.id] = found
        if settle and world.goes_wrong(0.3):  # What was found may be out of date by then.
            await asyncio.sleep(world.random.uniform(0, 3))
        decisions: dict[str, Any] = {"approve": approve, "deny": list(deny), "edit": edit}
        work = self._agent().resume(
            outcome.run_id,
            **decisions,
            settle=settle,
            role=role if any(decisions.values()) else None,
        )
        # Someone else may have decided otherwise meanwhile.
        after = await self.ask("decide", outcome.run_id, work, (RunBusy, UsageError))
        truth.denied.update(deny.values())
        if role == "user" and after.waiting and world.goes_wrong(0.3):
            self.start(self._decide_on(outcome), 0.1)  # The old page's buttons are still there.
        self._follow_up(after)

    def _role_for(self, asking: list[Call]) -> str | None:
        """Choose a role that the first call waits for, or now and then any."""
        world = self._world
        if not (asking and asking[0].needs):
            return None
        if world.goes_wrong(0.2):
            return world.random.choice(_ROLES)
        return asking[0].needs[0]

    def _finding_for(self, arguments: dict[str, Any]) -> Any:
        if (ticket := arguments.get("ticket")) in self._truth.server_writes:
            # An earlier word may stand in the ledger, and then a different one is refused.
            if ticket in self._truth.settled and self._world.is_calm and self._world.chance(0.5):
                return None
            self._truth.settled.add(ticket)
            return self._world.random.choice((Applied(), NotApplied()))
        # A new try at a call to the inner agent only continues that agent's run.
        return finding(self._world, ticket) if ticket else NotApplied()

    async def _erase(self, run_id: str) -> None:
        name = self._conversations[run_id]
        work = self._agent().conversations.delete(name, force=self._world.chance(0.6))
        await self._deleting("erase", name, name, work)

    async def _delete(self, run_id: str) -> None:
        work = self._agent().runs.delete(run_id, force=self._world.chance(0.6))
        await self._deleting("delete", run_id, self._conversations[run_id], work)

    async def _deleting(
        self, action: str, about: str, conversation: str, work: Coroutine[Any, Any, object]
    ) -> None:
        deletions, run_id = self._truth.deletions, about if action == "delete" else None
        deletions.append(deletion := Deletion(conversation, run_id, len(self._world.trace)))
        try:
            await self.ask(action, about, work, (RunBusy, UsageError))
        except Refused:
            deletions.remove(deletion)
        else:
            deletion.ended = self._world.note("deleted", about)

    async def serve_jobs(self) -> None:
        """The service behind the tools that defer."""
        while True:
            self.start(self._finish_job(*await self._world.jobs.get()), 5)

    async def _finish_job(self, attempt: Try | None, run_id: str, call_id: str) -> None:
        world = self._world
        has_failed = world.chance(0.25)
        if attempt:
            attempt.has_landed = not has_failed
            del world.at_work[attempt]
        world.note("job ends", run_id, call_id, has_failed)
        result = ToolError("It failed.") if has_failed else {"ticket": attempt and attempt.ticket}
        deliveries_left = world.random.choice((1, 1, 1, 2))
        while deliveries_left:
            work = self._agent().resume(run_id, results={call_id: result})
            try:
                outcome = await self.ask("deliver", (run_id, call_id), work, (RunBusy, UsageError))
            except (Refused, Unheard) as error:
                if isinstance(error.__cause__, UsageError):
                    return
                await asyncio.sleep(1)
            else:
                deliveries_left -= 1
                self._follow_up(outcome)
