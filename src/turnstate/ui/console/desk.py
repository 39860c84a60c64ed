"""What a person does through the console, and the runs that this sets going."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from turnstate.agent import Agent
from turnstate.driver.arguments import typed_result
from turnstate.driver.owner import keep_alive
from turnstate.errors import ToolError, TurnstateError, UsageError
from turnstate.journal.records import Transition
from turnstate.observe import events as v
from turnstate.outcome.outcome import Outcome
from turnstate.protocols.values import Unreadable, parse_exactly
from turnstate.support.logs import warn
from turnstate.tools.declare import Applied, NotApplied

Events = AsyncGenerator[v.Progress | Outcome[Any], None]

_TEXT_IS_OPEN = ("retrieving", "answered")


@dataclass
class Draft:
    """What a run at work shows that is not in its journal yet."""

    text: str = ""
    reasoning: str = ""
    doing: str = ""

    def take(self, event: v.Progress) -> None:
        match event:
            case v.Preview():
                self.text += event.text
            case v.PreviewRetracted():
                self.text = self.text.removesuffix(event.text)
            case v.Reasoning():
                self.reasoning += event.text
            case v.CallPreview():
                self.doing = (self.doing or f"{event.name} ") + event.text
            case v.InnerEvent(event=v.CallProgress(message=message)):
                self.doing = message
            case v.CallProgress():
                self.doing = event.message
            case Transition() if event.dest not in _TEXT_IS_OPEN:
                self.text = self.reasoning = self.doing = ""


@dataclass
class Desk:
    agent: Agent[Any]
    deps: Any = None
    options: Mapping[str, Any] = field(default_factory=dict)
    """For each new message, as for `Agent.run`."""
    deps_for: Callable[[str], Awaitable[Any]] | None = None
    """A function of a conversation's id, in place of `deps`."""
    drafts: dict[str, Draft] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)
    """By run id, what was raised after the request that set it going had been answered."""
    _begun_here: set[str] = field(default_factory=set)

    async def send(self, form: Mapping[str, str]) -> None:
        run_id, text = form.get("run", ""), form.get("text", "").replace("\r\n", "\n")
        conversation = form.get("conversation", "")
        if self.options.get("given") and not await self._is_own(conversation):
            raise UsageError(
                "This conversation was begun elsewhere, so --given may describe another user."
            )
        events = self.agent.stream(
            text,
            deps=await self._deps_in(conversation),
            run_id=run_id,
            conversation=conversation,
            detach=True,
            **self.options,
        )
        await self._set_going(run_id, events)

    async def act(self, form: Mapping[str, str]) -> None:
        run_id, choice = form.get("run", ""), form.get("choice", "")
        if choice == "cancel":
            await self.agent.cancel(run_id)
            return
        # A stray Enter in the box must not turn the number 42 into a text.
        value = form.get("value", "").replace("\r\n", "\n").strip()
        decisions = _decisions(choice, form.get("call", ""), value)
        deps = await self._deps_in((await self.agent.runs.get(run_id)).conversation_id)
        await self._set_going(
            run_id, self.agent.resume_stream(run_id, deps=deps, detach=True, **decisions)
        )

    async def _deps_in(self, conversation: str) -> Any:
        if self.deps_for:
            return await self.deps_for(conversation)
        if self.deps is not None and not await self._is_own(conversation):
            raise UsageError(
                "This conversation was begun elsewhere, so --deps may be another user's. Start the "
                "console with --deps-for, an async function of a conversation's id."
            )
        return self.deps

    async def _is_own(self, conversation: str) -> bool:
        """Whether it is new, or was last spoken in with the options that this console has."""
        latest = await self.agent.runs.find(conversation=conversation, limit=1)
        if not latest:
            self._begun_here.add(conversation)
        if conversation in self._begun_here:
            return True
        run = await self.agent.runs.get(latest[0].parent or latest[0].run_id)
        return run.label is not None and run.label == self.agent._runtime.label

    async def _set_going(self, run_id: str, events: Events) -> None:
        """What refuses it comes before the first event, and so reaches the person who asked."""
        first = await anext(events)
        self.problems.pop(run_id, None)
        keep_alive(self._follow(run_id, first, events))

    async def _follow(self, run_id: str, first: v.Progress | Outcome[Any], events: Events) -> None:
        self.drafts[run_id] = draft = Draft()
        try:
            async with aclosing(events):
                event: v.Progress | Outcome[Any] = first
                while not isinstance(event, Outcome):
                    draft.take(event)
                    event = await anext(events)
        except Exception as error:
            warn("console_run_failed", error, run_id=run_id)
            is_ours = isinstance(error, TurnstateError)
            self.problems[run_id] = str(error) if is_ours else f"{type(error).__name__} was raised."
        finally:
            if self.drafts.get(run_id) is draft:
                del self.drafts[run_id]


def _decisions(choice: str, call: str, value: str) -> dict[str, Any]:
    match choice:
        case "resume":
            return {}
        case "approve":
            return {"approve": [call]}
        case "deny":
            return {"deny": {call: value}}
        case "edit":
            return {"edit": {call: _arguments(value)}}
        case "applied":
            return {"settle": {call: Applied(typed_result(value) if value else None)}}
        case "not-applied":
            return {"settle": {call: NotApplied()}}
        case "result" if not value:
            raise UsageError('Type the result first. For an empty text, type "".')
        case "result":
            return {"results": {call: typed_result(value)}}
        case "error":
            return {"results": {call: ToolError(value or "It had no effect.")}}
    raise UsageError(f"There is no choice {choice!r}.")


def _arguments(text: str) -> Any:
    try:
        return parse_exactly(text)
    except (ValueError, Unreadable) as error:
        raise UsageError(f"The arguments are not valid JSON ({error}).") from None
