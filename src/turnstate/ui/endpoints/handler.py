"""Handle one request to a conversation, whichever protocol it came by."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from starlette.exceptions import HTTPException

from turnstate.agent import Agent
from turnstate.conversation.opening import Opening, checked_opening
from turnstate.conversation.redoing import NotRedoable, Redo
from turnstate.driver import watching
from turnstate.driver.arguments import request_for, starting
from turnstate.driver.creation import RunRequest, says_the_same
from turnstate.driver.owner import keep_alive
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
from turnstate.outcome.outcome import Outcome, run_of, shared_run_of
from turnstate.run.call import Call
from turnstate.run.folding import fold
from turnstate.run.retries import is_retry, tries_of
from turnstate.run.state import WITH_REPLY, Run
from turnstate.store.line import Activities
from turnstate.support.logs import logged, warn
from turnstate.ui.detached import Events, start_detached
from turnstate.ui.endpoints import ids, items
from turnstate.ui.endpoints.page import Change, Failed, Page
from turnstate.ui.endpoints.settings import Permissions

# A service takes up a run that has lost its owner well within this time.
TAKE_UP_SECONDS = 5.0
_CALL_WAITS = "A call is waiting. Send a new message only after it has been answered."
_STILL_AT_WORK = "The previous message is still being answered."
_QUESTION_UNSEEN = "A question is waiting that this page has not shown. Load the page again."
_NOT_YOURS = "Only the user who sent a message can stop, edit or repeat it."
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
    is_redo: bool = False
    """Whether the message, as it was or edited, is to be answered again."""


@dataclass(frozen=True)
class RunStream:
    """The run that a request is answered with, and its changes in batches."""

    earlier: list[Outcome[Any]]
    """The runs before it, or at least the latest of them."""
    run: Outcome[Any]
    changes: AsyncGenerator[list[Change], None]


class RequestHandler:
    def __init__(self, permissions: Permissions, conversation: str) -> None:
        self.permissions, self._conversation = permissions, conversation
        self._config, self._deps = permissions.config, permissions.deps
        source = permissions.config.agent
        self._agent = source if isinstance(source, Agent) else source(permissions.deps)

    async def runs(self, last: int | None = None) -> list[Outcome[Any]]:
        """Return the conversation's runs. A retry stands for the runs that it carries on.

        With `last`, only that many and those that have not ended are sure to be among them.
        """
        try:
            runs = (await self._agent.conversations._get(self._conversation, last)).runs
        except UnknownConversation:
            return []
        retries = filter(is_retry, map(shared_run_of, runs))
        retried = {run.earlier.id for run in retries if run.earlier}
        return [run for run in runs if run.run_id not in retried]

    async def _runs_for(self, asked: ChatRequest) -> list[Outcome[Any]]:
        """Return the runs that a request may be about. For a new message, those are the latest."""
        if (message := asked.message) is None or not ids.MESSAGE_ID.fullmatch(message.id):
            return await self.runs()
        # The page may have the id from a message of the application's.
        is_known = await self._agent._runtime.store.has_any(self._id_of(message), message.id)
        return await self.runs(None if is_known else 1)

    async def stop(self) -> None:
        """Cancel the run that is at work, and return once it has wound down."""
        front = items.front_of(await self.runs(last=1))
        if front is not None and items.kind_of(front) == "working":
            self._require_own_message(front)
            await self._agent.cancel(front.run_id)

    async def handle(self, asked: ChatRequest) -> RunStream | None:
        """Act on a request. Return None if there is no conversation. A refusal changes nothing."""
        runs, message = await self._runs_for(asked), asked.message
        front = items.front_of(runs)
        if front is not None and _decides(asked, front):
            await self._answer(front, asked)  # A message after it is one that was refused before.
            return self._stream_of(runs, front)
        known = _run_with(runs, message.id, ids.message_ids) if message else None
        if message and asked.is_redo and known is not None:
            return await self._redo(runs, known, message)
        if message and (receiver := _run_with(runs, message.id, ids.heard_ids)) is not None:
            # The application may have sent it, and then the page has only shown it.
            with suppress(UnknownRun):
                await self._require_repeat(await self._heard(message), message)
                return self._stream_of(runs, receiver)
            message = None
        if message and _is_to_be_sent(message, runs):
            return await self._send(message, runs, asked.last_shown)
        if not runs:
            if asked.decisions or asked.results:
                raise HTTPException(404, "There is no such conversation.")
            return None
        if message and known is not None:
            await self._require_repeat(run := known, message)
        else:
            found = _run_with(runs, asked.about, ids.message_ids)
            run = next(x for x in (found, front, runs[-1]) if x is not None)
        await self._answer(run, asked)
        return self._stream_of(runs, run)

    def _stream_of(self, runs: list[Outcome[Any]], run: Outcome[Any]) -> RunStream:
        return RunStream(runs[: runs.index(run)], run, self._follow(run, is_new=False))

    def _id_of(self, message: items.Text) -> str:
        return ids.run_prefix(self._conversation) + message.id

    async def _heard(self, message: items.Text) -> Outcome[Any]:
        """Return the run of a page's message that another run has taken in."""
        return Outcome(fold(await self._agent._runtime.store.read(self._id_of(message))))

    async def _require_repeat(self, run: Outcome[Any], message: items.Text) -> None:
        if self._is_another_visitors(run):
            raise HTTPException(409, "Another user's message has this id.")
        await self._require_same_words(run, message)

    async def _send(
        self, message: items.Text, runs: list[Outcome[Any]], last_shown: str | None
    ) -> RunStream:
        if not ids.MESSAGE_ID.fullmatch(message.id):
            raise HTTPException(400, "A message's id has 1 to 128 letters, digits or any of _.:-")
        request = self._request_for(run_id := self._id_of(message), message)
        if (front := items.front_of(runs)) is not None:
            _require_room_behind(front, last_shown)
        is_answer = front is not None and front.state == "awaiting_confirmation"
        try:
            return await self._begin(request, runs, is_answer=is_answer)
        except UsageError:
            # Another request may have taken the id just now.
            with suppress(UnknownRun):
                await self._require_same_words(await self._agent.runs.get(run_id), message)
            raise

    async def _redo(
        self, runs: list[Outcome[Any]], run: Outcome[Any], message: items.Text
    ) -> RunStream:
        """Answer a message again: carry its run on if that broke off, or else replace the run."""
        self._require_own_message(run)
        is_edited = await self._is_edited(run, message)
        kind = items.kind_of(run)
        if kind != "final" and run.state != "awaiting_confirmation":
            if is_edited:
                raise HTTPException(409, _STILL_AT_WORK if kind == "working" else _CALL_WAITS)
            if kind == "working":
                await self._resume(run)  # Its process may have died.
            return self._stream_of(runs, run)
        if run is not runs[-1]:
            raise HTTPException(409, "Only the last message can be edited or answered again.")
        has_broken_off = run.state not in WITH_REPLY and not run_of(run).start.is_blocked
        redo: Redo = "retry" if has_broken_off and not is_edited else "replace"
        request = self._request_for(
            ids.next_run_id(run), message if redo == "replace" else None, after=run.run_id
        )
        try:
            return await self._begin(replace(request, redo=redo), runs)
        except NotRedoable as error:
            raise HTTPException(409, str(error)) from None
        except UsageError as error:
            # Another request was quicker, or the agent has changed since.
            warn("endpoint_redo_refused", error, run_id=run.run_id)
            raise HTTPException(409, "This cannot be answered again. Send a new message.") from None

    async def _is_edited(self, run: Outcome[Any], message: items.Text) -> bool:
        try:
            sent = run if message.id == ids.message_id(run) else await self._heard(message)
        except UnknownRun:
            # The application has sent it, and a client repeats whichever message is the last.
            shown = (x for x in items.items_of(run, self.permissions) if isinstance(x, items.Text))
            if any((x.id, x.text) == (message.id, message.text) for x in shown):
                return False
            raise HTTPException(403, _NOT_YOURS) from None
        return not await self._has_same_words(sent, message)

    def _request_for(
        self, run_id: str, message: items.Text | None, after: str | None = None
    ) -> RunRequest:
        if message:
            self._require_acceptable(message)
        return request_for(
            self._agent._runtime.plan.protocol,
            prompt=message.parts if message else None,
            run_id=run_id,
            after=after,
            history=None,
            conversation=self._conversation,
            labels=self.permissions.labels,
            # Queued, a message could be stuck behind a question that its page is never shown.
            if_busy="wait" if after else "reject",
            given=self.permissions.given,
            by=self.permissions.by,
        )

    def _require_acceptable(self, message: items.Text) -> None:
        if not message.parts:
            raise HTTPException(400, "The message is empty.")
        self._require_short("A message", message.text)
        if len(message.files) > (most := self._config.max_files):
            limit = f"{most:,} files at most" if most else "no files"
            raise HTTPException(413, f"A message may have {limit}.")
        try:
            checked_opening(self._agent._runtime.plan.protocol, message.parts, None)
        except UsageError as error:  # The model cannot take one of the files.
            raise HTTPException(400, str(error)) from None

    async def _begin(
        self, request: RunRequest, runs: list[Outcome[Any]], *, is_answer: bool = False
    ) -> RunStream:
        """Start a run, and return it once it is stored. For a yes, it is the run that had asked."""
        agent = self._agent
        # A detached yes that cannot be carried out would stay in the line, and block it.
        events = watching.stream(
            agent._runtime, starting(request), self._deps, agent._outcome, detach=not is_answer
        )
        try:
            storing = _answering(events) if is_answer else _start(events)
            await asyncio.shield(keep_alive(storing))  # A closed tab cancels nothing.
        except ConversationBlocked:
            raise HTTPException(409, _CALL_WAITS) from None
        except RunBusy:
            raise HTTPException(409, _STILL_AT_WORK) from None
        except UnknownConversation:
            raise HTTPException(404, "There is no such conversation.") from None
        local = watching.driven_here(agent._runtime.store, run_id := str(request.run_id))
        run = await (agent._outcome(local) if local else agent.runs.get(run_id))
        if items.front_of(runs) is not None:  # The message has moved that run on.
            runs = await self.runs(last=2)
        changes = self._follow(run, local, is_new=run.run_id == request.run_id)
        return RunStream(runs_before(run, runs), run, changes)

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
                await _start(events)
        except UsageError:
            if len((await self._agent.runs.get(run.run_id)).journal) == len(run.journal):
                raise

    async def _follow(
        self, run: Outcome[Any], local: Run | None = None, *, is_new: bool
    ) -> AsyncGenerator[list[Change], None]:
        agent, page = self._agent, None
        try:
            while True:
                page = Page(run, self.permissions, is_new=is_new)
                yield list(page.begin())
                news = watching.attach_in_batches(agent._runtime, run.run_id, local)
                async with aclosing(news):
                    async for batch in news:
                        if isinstance(batch, list):
                            yield [change for event in batch for change in page.apply(event)]
                        else:
                            run = await agent._outcome(batch)
                if items.kind_of(run) != "working" or not await self._is_taken_up(run):
                    break
                yield list(page.close())
                local, is_new = None, False
            yield list(page.end(run))
        except Exception as error:
            # The status line has gone out, so the failure has to be an event.
            warn("endpoint_failed", error, run_id=run.run_id)
            closing = page.close() if page else ()
            yield [*closing, Failed("server_error", "The server could not go on.")]

    async def _is_taken_up(self, run: Outcome[Any]) -> bool:
        """Wait a little for a service to carry on a run that has no owner."""

        def has_moved(now: Activities) -> bool:
            own = now.get(run.run_id)
            return own is None or own.has_owner or own.length != len(run.journal)

        moved = self._agent._runtime.store.until(self._conversation, has_moved)
        try:
            await asyncio.wait_for(moved, TAKE_UP_SECONDS)
        except TimeoutError:
            return False
        return True

    def _is_another_visitors(self, run: Outcome[Any]) -> bool:
        return ids.is_from_a_page(run) and not self.permissions.is_own(run)

    def _require_own_message(self, run: Outcome[Any]) -> None:
        has_same_name = run_of(run).start.by in (None, self.permissions.by)
        if not (ids.is_from_a_page(run) and self.permissions.is_own(run) and has_same_name):
            raise HTTPException(403, _NOT_YOURS)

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

    async def _has_same_words(self, run: Outcome[Any], message: items.Text) -> bool:
        start, plan = tries_of(run_of(run))[0].start, self._agent._runtime.plan
        opening = Opening(message.parts, start.history)
        try:
            return await says_the_same(plan, start, opening, self._deps)
        except RunBusy:
            raise HTTPException(503, "The message could not be checked. Send it again.") from None

    async def _require_same_words(self, run: Outcome[Any], message: items.Text) -> None:
        if not await self._has_same_words(run, message):
            raise HTTPException(409, "A message with this id has another text or other files.")

    def _require_short(self, what: str, text: str) -> None:
        if len(text) > (most := self._config.max_characters):
            raise HTTPException(413, f"{what} may have {most:,} characters at most.")


async def _start(events: Events) -> None:
    """Wait until a detached stream has stored its input. A refusal comes before its first event."""
    async with aclosing(events):
        await anext(events)


async def _answering(events: Events) -> None:
    await start_detached(_from_its_turn(events), logged("unattended_run_failed", Exception))


def runs_before(run: Outcome[Any], runs: list[Outcome[Any]]) -> list[Outcome[Any]]:
    message_id = ids.message_id(run)
    return list(takewhile(lambda other: ids.message_id(other) != message_id, runs))


def _require_room_behind(front: Outcome[Any], last_shown: str | None) -> None:
    """Refuse a message behind a run that waits or is at work.

    The agent could store it, and a page cannot answer a question before its last message.
    """
    if question := run_of(front).question:
        # A yes from a tab that is behind would confirm a quote which it has never shown.
        if last_shown is not None and not last_shown.endswith(question.text):
            raise HTTPException(409, _QUESTION_UNSEEN)
        if last_shown is None and _was_asked_out_of_turn(front):
            raise HTTPException(409, f"{_QUESTION_UNSEEN} {_SEND_THE_QUESTION}")
    elif items.kind_of(front) == "working":
        raise HTTPException(409, _STILL_AT_WORK)
    elif not _is_overdue(front):
        raise HTTPException(409, _CALL_WAITS)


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
    stored = _run_with(runs, message.id, lambda run: [ids.message_id(run)])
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
