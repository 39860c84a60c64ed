"""What a person does through the console: send a message, decide on a call, or cancel."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from turnstate.agent import Agent
from turnstate.choices import Decisions
from turnstate.errors import TurnstateError, UsageError
from turnstate.journal.records import Transition
from turnstate.machine.spec import USER
from turnstate.observe import events as v
from turnstate.outcome.outcome import Outcome, run_of
from turnstate.support.advice import message_of
from turnstate.support.logs import warn
from turnstate.ui.detached import Events, Listener, start_detached

_TEXT_IS_OPEN = ("retrieving", "answered")


def agent_words(name: str | None) -> str:
    return f"the agent {name}" if name else "an agent with no name"


@dataclass
class Draft:
    """What a run at work shows that is not in its journal yet."""

    text: str = ""
    reasoning: str = ""
    doing: str = ""

    def apply(self, event: v.Progress) -> None:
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
class Actions:
    agent: Agent[Any]
    deps: Any = None
    options: Mapping[str, Any] = field(default_factory=dict)
    """For the first message of a conversation, as for `Agent.run`."""
    deps_for: Callable[[str], Awaitable[Any]] | None = None
    """A function of a conversation's id, in place of `deps`."""
    drafts: dict[str, Draft] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)
    """By run id, what was raised after the request that started it had been answered."""
    _begun_here: set[str] = field(default_factory=set)

    async def send(self, form: Mapping[str, str]) -> None:
        run_id, text = form.get("run", ""), form.get("text", "").replace("\r\n", "\n")
        conversation = form.get("conversation", "")
        sender = await self._sender_in(conversation)
        await self._require_seen(conversation, form.get("question"))
        events = self.agent.stream(
            text, run_id=run_id, conversation=conversation, detach=True, **sender
        )
        await self._start(run_id, events)

    async def act(self, form: Mapping[str, str]) -> None:
        run_id, choice = form.get("run", ""), form.get("choice", "")
        if choice == "cancel":
            await self.agent.cancel(run_id)
            return
        # A stray Enter in the box must not turn the number 42 into a text.
        value = form.get("value", "").replace("\r\n", "\n").strip()
        decisions = Decisions(by=form.get("by") or None, role=form.get("role") or None)
        if choice != "resume":
            decisions.add(choice, form.get("call", ""), value or None)
        conversation = (await self.agent.runs.get(run_id)).conversation_id
        is_left_to_agent = await self._is_left_to_agent(conversation)
        deps = None if is_left_to_agent else await self._deps_in(conversation)
        await self._start(
            run_id, self.agent.resume_stream(run_id, deps=deps, detach=True, **vars(decisions))
        )

    async def _require_seen(self, conversation: str, seen: str | None) -> None:
        """Refuse a message that would answer a question which its page had not shown."""
        for run in await self.agent.runs.find(conversation=conversation, needs=USER):
            asked = run_of(await self.agent.runs.get(run.run_id)).question
            if asked and asked.question != seen:
                raise UsageError("You wrote this before the question was shown. Read that first.")

    @property
    def agent_name(self) -> str | None:
        return self.agent._runtime.plan.agent

    async def _sender_in(self, conversation: str) -> dict[str, Any]:
        """Return a message's deps, labels and given. It never changes whose conversation it is."""
        latest = await self._latest_in(conversation)
        if latest is None:
            self._begun_here.add(conversation)
            return {"deps": await self._deps_in(conversation), **self.options}
        if latest.agent != self.agent_name:
            raise UsageError(
                f"This conversation belongs to {agent_words(latest.agent)}, and the console has "
                f"{agent_words(self.agent_name)}."
            )
        if await self._is_left_to_agent(conversation):
            deps = await self.agent._runtime.deps_of(latest.run_id)
        elif self.options.get("given") and not await self._is_own(conversation):
            raise UsageError(
                "This conversation was begun elsewhere, so --given may describe another user."
            )
        else:
            deps = await self._deps_in(conversation)
        return {"deps": deps, "labels": latest.labels, "given": latest.given}

    async def _is_left_to_agent(self, conversation: str) -> bool:
        """Tell whether the agent's own `deps_for` says whose conversation it is."""
        if self.deps_for or self.agent._runtime.deps_for is None:
            return False
        return self.deps is None or not await self._is_own(conversation)

    async def _deps_in(self, conversation: str) -> Any:
        if self.deps_for:
            return await self.deps_for(conversation)
        if self.deps is not None and not await self._is_own(conversation):
            raise UsageError(
                "This conversation was begun elsewhere, so --deps may be another user's. Give the "
                "agent a deps_for=, or start the console with --deps-for."
            )
        return self.deps

    async def _is_own(self, conversation: str) -> bool:
        """Tell whether a conversation is new, or was last spoken in with the console's options."""
        latest = await self._latest_in(conversation)
        if latest is None or conversation in self._begun_here:
            return True
        return latest.label is not None and latest.label == self.agent._runtime.launch_id

    async def _latest_in(self, conversation: str) -> Outcome[Any] | None:
        for run in await self.agent.runs.find(conversation=conversation, limit=1):
            while run.parent:
                run = await self.agent._runtime.store.summary(run.parent)
            return await self.agent.runs.get(run.run_id)
        return None

    async def _start(self, run_id: str, events: Events) -> None:
        await start_detached(events, self._drafting(run_id))
        self.problems.pop(run_id, None)

    @contextmanager
    def _drafting(self, run_id: str) -> Iterator[Listener]:
        """Keep a draft of a run while it works, and note an error that ends it."""
        self.drafts[run_id] = draft = Draft()
        try:
            yield draft.apply
        except Exception as error:
            warn("console_run_failed", error, run_id=run_id)
            if isinstance(error, TurnstateError):
                self.problems[run_id] = message_of(error, "page")
            else:
                self.problems[run_id] = f"{type(error).__name__} was raised."
        finally:
            if self.drafts.get(run_id) is draft:
                del self.drafts[run_id]
