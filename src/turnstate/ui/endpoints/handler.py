"""Handle one request to a conversation, whichever protocol it came by."""

import asyncio
import json
import re
import time
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from starlette.exceptions import HTTPException

from turnstate.agent import Agent
from turnstate.conversation.opening import Opening
from turnstate.driver.creation import says_the_same
from turnstate.driver.owner import keep_alive
from turnstate.driver.presence import is_in_custody
from turnstate.errors import (
    ConversationBlocked,
    RunBusy,
    ToolError,
    UnknownConversation,
    UnknownRun,
    UsageError,
)
from turnstate.journal.call_events import AWAITING_A_PERSON
from turnstate.journal.records import Transition
from turnstate.machine.spec import USER
from turnstate.outcome.outcome import Outcome, run_of
from turnstate.run.call import Call
from turnstate.run.folding import fold
from turnstate.support.logs import logged, warn
from turnstate.ui.detached import Events, start_detached
from turnstate.ui.endpoints import items
from turnstate.ui.endpoints.page import Change, Failed, Page
from turnstate.ui.endpoints.settings import Permissions

_MESSAGE_ID = re.compile(r"[A-Za-z0-9_.:-]{1,128}")
_CALL_WAITS = "A call is waiting. Send a new message only after it has been answered."
_STILL_AT_WORK = "The previous message is still being answered."
_QUESTION_UNSEEN = "A question is waiting that this page has not shown. Load the page again."
_SEND_THE_QUESTION = "Then send the question along with the message, or answer by its button."


@dataclass(frozen=True)
class Decision:
    id: str
    is_approved: bool
    reason: str = ""
    is_dismissed: bool = False
    """Whether the page has only closed the question. That denies the call, unless a message
    answers in its place."""


@dataclass(frozen=True)
class ChatRequest:
    """What a request asks for. With nothing in it, the page only looks."""

    message: items.Text | None = None
    decisions: Sequence[Decision] = ()
    results: Mapping[str, Any] = field(default_factory=dict)
    """By call id, a value or a `ToolError`. Clients send every old result again as well."""
    about: str | None = None
    """The id of the message whose answer the page has open, where the protocol tells."""
    last_shown: str | None = None
    """The assistant's last text on the page. None if the client sends no history."""


@dataclass(frozen=True)
class RunStream:
    """The run that a request is answered with, its changes, and the runs before it."""

    earlier: list[Outcome[Any]]
    run: Outcome[Any]
    changes: AsyncGenerator[Change, None]


class RequestHandler:
    def __init__(self, permissions: Permissions, conversation: str) -> None:
        self.permissions, self._conversation = permissions, conversation
        self._config, self._deps = permissions.config, permissions.deps
        source = permissions.config.agent
        self._agent = source if isinstance(source, Agent) else source(permissions.deps)
        self._driven: list[asyncio.Future[None]] = []

    async def wait_for_runs(self) -> None:
        """Wait for the runs that were started, unless a service will hand them over at its end."""
        runtime = self._agent._runtime
        if is_in_custody(runtime.store, runtime.plan.agent):
            return
        while driven := [task for task in self._driven if not task.done()]:
            await asyncio.wait(driven)

    async def runs(self) -> list[Outcome[Any]]:
        try:
            return (await self._agent.conversations.get(self._conversation)).runs
        except UnknownConversation:
            return []

    async def handle(self, asked: ChatRequest) -> RunStream | None:
        """Act on a request. Return None if there is no conversation. A refusal changes nothing."""
        runs, message = await self.runs(), asked.message
        front = items.front_of(runs)
        if front is not None and _decides(asked, front):
            await self._answer(front, asked)  # A message after it is one that was refused before.
            return self._stream_of(runs, front)
        if message and (receiver := _run_with(runs, message.id, items.heard_ids)) is not None:
            # The application may have sent it, and then the page has only shown it.
            with suppress(UnknownRun):
                journal = await self._agent._runtime.store.read(self._id_of(message))
                await self._require_repeat(Outcome(fold(journal)), message)
                return self._stream_of(runs, receiver)
            message = None
        if message and _is_to_be_sent(message, runs):
            return await self._send(message, front, asked.last_shown)
        if not runs:
            if asked.decisions or asked.results:
                raise HTTPException(404, "There is no such conversation.")
            return None
        if message:
            run = next(x for x in runs if items.message_id(x) == message.id)
            await self._require_repeat(run, message)
        else:
            found = _run_with(
                runs, asked.about, lambda x: [items.message_id(x), *items.heard_ids(x)]
            )
            run = next(x for x in (found, front, runs[-1]) if x is not None)
        await self._answer(run, asked)
        return self._stream_of(runs, run)

    def _stream_of(self, runs: list[Outcome[Any]], run: Outcome[Any]) -> RunStream:
        return RunStream(runs[: runs.index(run)], run, self._follow(run, is_new=False))

    def _id_of(self, message: items.Text) -> str:
        return items.run_prefix(self._conversation) + message.id

    async def _require_repeat(self, run: Outcome[Any], message: items.Text) -> None:
        if self._is_another_visitors(run):
            raise HTTPException(409, "Another user's message has this id.")
        await self._require_same_text(run, message.text)

    async def _send(
        self, message: items.Text, front: Outcome[Any] | None, last_shown: str | None
    ) -> RunStream:
        if not _MESSAGE_ID.fullmatch(message.id):
            raise HTTPException(400, "A message's id has 1 to 128 letters, digits or any of _.:-")
        if not message.text.strip():
            raise HTTPException(400, "The message is empty.")
        self._require_short("A message", message.text)
        if front is not None:
            await self._require_room_behind(front, last_shown)
        run_id = self._id_of(message)
        is_answer = front is not None and front.state == "awaiting_confirmation"
        events = self._agent.stream(
            message.text,
            deps=self._deps,
            run_id=run_id,
            conversation=self._conversation,
            labels=self.permissions.labels,
            given=self.permissions.given,
            by=self.permissions.by,
            # Queued, it could be stuck behind a question that its page is never shown.
            if_busy="reject",
            # A detached yes that cannot be carried out would stay in the line, and block it.
            detach=not is_answer,
        )
        try:
            starting = self._start(_from_its_turn(events) if is_answer else events)
            await asyncio.shield(keep_alive(starting))  # A closed tab cancels nothing.
        except ConversationBlocked:
            raise HTTPException(409, _CALL_WAITS) from None
        except RunBusy:
            raise HTTPException(409, _STILL_AT_WORK) from None
        except UnknownConversation:
            raise HTTPException(404, "There is no such conversation.") from None
        except UsageError:
            # Another request may have taken the id just now.
            with suppress(UnknownRun):
                await self._require_same_text(await self._agent.runs.get(run_id), message.text)
            raise
        run = await self._agent.runs.get(run_id)  # For a yes, it is the run that had asked.
        earlier = takewhile(lambda x: x.run_id != run.run_id, await self.runs())
        return RunStream(list(earlier), run, self._follow(run, is_new=run.run_id == run_id))

    async def _require_room_behind(self, front: Outcome[Any], last_shown: str | None) -> None:
        """Refuse a message behind a run that waits or was lost.

        The agent would store it, and a page cannot answer a question before its last message.
        """
        if question := run_of(front).question:
            # A yes from a tab that is behind would confirm a quote which it has never shown.
            if last_shown is not None and not last_shown.endswith(question.text):
                raise HTTPException(409, _QUESTION_UNSEEN)
            if last_shown is None and _was_asked_out_of_turn(front):
                raise HTTPException(409, f"{_QUESTION_UNSEEN} {_SEND_THE_QUESTION}")
        elif items.kind_of(front) == "waiting":
            if not _is_overdue(front):
                raise HTTPException(409, _CALL_WAITS)
        elif self._needs_resuming(front):
            await self._resume(front)
            raise HTTPException(409, _STILL_AT_WORK)

    async def _answer(self, run: Outcome[Any], asked: ChatRequest) -> None:
        """Resume with the answers to waiting calls. Others are repeated, stale or made up."""
        waiting = items.waiting_calls(run)
        decisions = [x for x in asked.decisions if x.id in waiting]
        refs = {ref.partition(".")[0]: ref for ref in waiting}
        results = {refs[key]: value for key, value in asked.results.items() if key in refs}
        for decision in decisions:
            if not self._may_decide(waiting[decision.id], run):
                raise HTTPException(403, f"You may not decide on the call {decision.id}.")
        for ref, call in ((ref, waiting[ref]) for ref in results):
            if call.state != "awaiting_result" or not self.permissions.may_answer(call, run):
                raise HTTPException(403, f"You may not give the result of the call {ref}.")
        approve = {x.id for x in decisions if x.is_approved}
        deny = {x.id: x.reason for x in decisions if not x.is_approved}
        if approve & deny.keys():
            raise HTTPException(400, "A call is both approved and denied.")
        for value in [*deny.values(), *results.values()]:
            self._require_short("A result or a reason", _as_text(value))
        if decisions or results:
            role = USER if run.state == "awaiting_confirmation" else self.permissions.role
            await self._resume(
                run,
                approve=sorted(approve),
                deny=deny,
                results=results,
                by=self.permissions.by,
                role=role,
            )

    def _may_decide(self, call: Call, run: Outcome[Any]) -> bool:
        # A tool's name lets users decide on their own calls. Only a function says more.
        if self._is_another_visitors(run) and not callable(self._config.user_decides):
            return False
        return call.state in AWAITING_A_PERSON and self.permissions.may_answer(call, run)

    async def _resume(self, run: Outcome[Any], **answers: Any) -> None:
        """Resume a run, unless another request was quicker, as after a double click."""
        agent, deps = await self._agent_and_deps_for(run)
        events = agent.resume_stream(run.run_id, deps=deps, detach=True, **answers)
        try:
            with suppress(RunBusy):
                await self._start(events)
        except UsageError:
            if len((await self._agent.runs.get(run.run_id)).journal) == len(run.journal):
                raise

    async def _follow(self, run: Outcome[Any], *, is_new: bool) -> AsyncGenerator[Change, None]:
        page = None
        try:
            for may_resume in (True, False):
                page = Page(run, self.permissions, is_new=is_new and may_resume)
                for change in page.begin():
                    yield change
                async with aclosing(self._agent.attach(run.run_id)) as events:
                    async for event in events:
                        if isinstance(event, Outcome):
                            run = event
                            continue
                        for change in page.apply(event):
                            yield change
                if not (may_resume and self._needs_resuming(run)):
                    break
                for change in page.close():
                    yield change
                await self._resume(run)
            assert page
            for change in page.end(run):
                yield change
        except Exception as error:
            # The status line has gone out, so the failure has to be an event.
            warn("endpoint_failed", error, run_id=run.run_id)
            for change in page.close() if page else ():
                yield change
            yield Failed("server_error", "The server could not go on.")

    async def _start(self, events: Events) -> None:
        self._driven.append(await start_detached(events, logged("endpoint_run_failed", Exception)))

    def _is_another_visitors(self, run: Outcome[Any]) -> bool:
        is_from_a_page = run.run_id.startswith(items.run_prefix(self._conversation))
        return is_from_a_page and not self.permissions.is_own(run)

    async def _agent_and_deps_for(self, run: Outcome[Any]) -> tuple[Agent[Any], Any]:
        """Return the agent and the deps for a run. A user's own serve only that user's runs."""
        source, runtime = self._config.agent, self._agent._runtime
        if runtime.deps_for:
            deps = await runtime.deps_of(run.run_id)
            return source if isinstance(source, Agent) else source(deps), deps
        if self.permissions.is_own(run):
            return self._agent, self._deps
        if isinstance(source, Agent) and not runtime.needs_deps_for(run_of(run)):
            return source, None
        warn("endpoint_lacks_deps_for", run_id=run.run_id)
        raise HTTPException(403, "Another user began this run, so you cannot carry it on.")

    def _needs_resuming(self, run: Outcome[Any]) -> bool:
        """Tell whether a run is lost or overdue, and the request may resume it."""
        if not (_is_overdue(run) or items.kind_of(run) == "working"):
            return False
        is_from_a_page = run.run_id.startswith(items.run_prefix(self._conversation))
        return bool(self._agent._runtime.deps_for) or (
            is_from_a_page and self.permissions.is_own(run)
        )

    async def _require_same_text(self, run: Outcome[Any], text: str) -> None:
        start, plan = run_of(run).start, self._agent._runtime.plan
        try:
            is_same = await says_the_same(plan, start, Opening([text], start.history), self._deps)
        except RunBusy:
            raise HTTPException(503, "The message could not be checked. Send it again.") from None
        if not is_same:
            raise HTTPException(
                409, "A message with this id has another text. It cannot be edited."
            )

    def _require_short(self, what: str, text: str) -> None:
        if len(text) > (most := self._config.max_characters):
            raise HTTPException(413, f"{what} may have {most:,} characters at most.")


def _decides(asked: ChatRequest, front: Outcome[Any]) -> bool:
    """Tell whether a request decides on a call that waits."""
    is_typed_answer = asked.message is not None and front.state == "awaiting_confirmation"
    decisions = (x for x in asked.decisions if not (x.is_dismissed and is_typed_answer))
    return any(x.id in items.waiting_calls(front) for x in decisions)


def _run_with(
    runs: list[Outcome[Any]], message_id: str | None, ids_in: Callable[[Outcome[Any]], list[str]]
) -> Outcome[Any] | None:
    return next((run for run in runs if message_id in ids_in(run)), None)


def _is_to_be_sent(message: items.Text, runs: list[Outcome[Any]]) -> bool:
    """Tell whether a message is new, or is an answer that has yet to be judged."""
    stored = _run_with(runs, message.id, lambda run: [items.message_id(run)])
    if stored is None:
        return True
    return stored.state == "queued" and any(x.state == "awaiting_confirmation" for x in runs)


async def _from_its_turn(events: Events) -> Events:
    """Yield an answer's events once it has confirmed or declined the calls that it is about."""
    async with aclosing(events):
        async for event in events:
            if not (isinstance(event, Transition) and event.dest == "queued"):
                yield event


def _was_asked_out_of_turn(run: Outcome[Any]) -> bool:
    """Tell whether its question followed someone else's decision, and so answered no request."""
    waits = [step.source for step in run.path if step.trigger == "resume"]
    return bool(waits) and waits[-1] != "awaiting_confirmation"


def _is_overdue(run: Outcome[Any]) -> bool:
    return any(wait.is_overdue(time.time()) for wait in run_of(run).blocking_waits)


def _as_text(value: object) -> str:
    if isinstance(value, str | ToolError):
        return str(value)
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except ValueError:
        raise HTTPException(400, "A result holds a number that JSON does not have.") from None
