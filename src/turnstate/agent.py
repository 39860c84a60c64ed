"""The public face."""

import copy
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, Generic, Self, Unpack, overload

from typing_extensions import TypeVar

from turnstate.conversation.names import checked_run_id
from turnstate.conversation.opening import checked_opening
from turnstate.conversations import Conversations, conversations_of
from turnstate.driver import sending, watching
from turnstate.driver.agent_tool import AgentTool, Approval, HandoffTool
from turnstate.driver.arguments import (
    Denials,
    Edits,
    Given,
    History,
    Labels,
    Prompt,
    Results,
    ResumeOptions,
    RunOptions,
    Settlements,
    Work,
    request_for,
    resuming,
    starting,
)
from turnstate.driver.creation import After
from turnstate.driver.owner import Owner
from turnstate.errors import UsageError
from turnstate.journal.records import IfBusy
from turnstate.model import Model
from turnstate.observe.events import Progress
from turnstate.outcome.outcome import Outcome
from turnstate.protocols.media import Parts
from turnstate.run.state import Run
from turnstate.runs import Runs
from turnstate.settings import OF_THE_MODEL, DepsFor, DepsType, Settings, build_runtime, completed
from turnstate.store.locate import StoreSource, open_store
from turnstate.support.blocking import blocking, run_blocking
from turnstate.tools.base import legal_name

T = TypeVar("T", default=Any)
D = TypeVar("D", contravariant=True, default=Any)
# What `resume` needs as `deps`. With `deps_for`, None will do.
R = TypeVar("R", contravariant=True, default=Any)
# The output and the deps of an agent that is being made.
E = TypeVar("E")
U = TypeVar("U", default=str)
Events = AsyncGenerator[Progress | Outcome[T], None]


class Agent(Generic[T, D, R]):
    """A model, its tools, and what counts as done. One agent serves many runs at once.

    `model` is a `Model`, or its name as `PROTOCOL:NAME`. `output` is the type that the answer must
    have; without one, the answer is text. `deps_type` is the class of its runs' `deps`, for type
    checkers. `deps_for` is an async function of a run's summary, which makes the `deps` whenever
    anyone but the run's sender carries it on. The other keywords are the settings below.

    In an annotation, write `Agent[Reply]` or `Agent[Reply, Shop]`, for the output and the deps.
    """

    @overload
    def __init__(
        self: "Agent[U, Any, Any]",
        model: str | Model,
        *,
        output: type[U] = str,  # type: ignore[assignment]
        deps_type: None = None,
        deps_for: DepsFor[Any] | None = None,
        **settings: Unpack[Settings[U, Any]],
    ) -> None: ...

    @overload
    def __init__(
        self: "Agent[U, E, E]",
        model: str | Model,
        *,
        output: type[U] = str,  # type: ignore[assignment]
        deps_type: DepsType[E],
        deps_for: None = None,
        **settings: Unpack[Settings[U, E]],
    ) -> None: ...

    @overload
    def __init__(
        self: "Agent[U, E, E | None]",
        model: str | Model,
        *,
        output: type[U] = str,  # type: ignore[assignment]
        deps_type: DepsType[E],
        deps_for: DepsFor[E],
        **settings: Unpack[Settings[U, E]],
    ) -> None: ...

    @overload
    def __init__(
        self: "Agent[Any, Any, Any]",
        model: str | Model,
        *,
        output: object,
        deps_type: None = None,
        deps_for: DepsFor[Any] | None = None,
        **settings: Unpack[Settings[Any, Any]],
    ) -> None: ...

    @overload
    def __init__(
        self: "Agent[Any, E, E]",
        model: str | Model,
        *,
        output: object,
        deps_type: DepsType[E],
        deps_for: None = None,
        **settings: Unpack[Settings[Any, E]],
    ) -> None: ...

    @overload
    def __init__(
        self: "Agent[Any, E, E | None]",
        model: str | Model,
        *,
        output: object,
        deps_type: DepsType[E],
        deps_for: DepsFor[E],
        **settings: Unpack[Settings[Any, E]],
    ) -> None: ...

    def __init__(
        self,
        model: str | Model,
        *,
        output: Any = None,
        deps_type: Any = None,
        deps_for: DepsFor[Any] | None = None,
        **settings: Any,
    ) -> None:
        self._given_model = model
        typed = {"output": output, "deps_type": deps_type, "deps_for": deps_for}
        self._model, self._settings = completed(model, settings | typed)
        self._runtime = build_runtime(self._model, self._settings)

    @overload
    def with_(
        self, *, model: str | Model | None = None, **settings: Unpack[Settings[T, D]]
    ) -> "Agent[T, D, R]": ...

    @overload
    def with_(
        self,
        *,
        model: str | Model | None = None,
        deps_for: DepsFor[D] | None,
        **settings: Unpack[Settings[T, D]],
    ) -> "Agent[T, D]": ...

    @overload
    def with_(
        self,
        *,
        model: str | Model | None = None,
        deps_type: DepsType[E],
        deps_for: DepsFor[E] | None = None,
        **settings: Unpack[Settings[T, E]],
    ) -> "Agent[T, E]": ...

    @overload
    def with_(
        self,
        *,
        model: str | Model | None = None,
        output: type[U],
        deps_for: DepsFor[D] | None = None,
        **settings: Unpack[Settings[U, D]],
    ) -> "Agent[U, D]": ...

    @overload
    def with_(
        self,
        *,
        model: str | Model | None = None,
        output: object,
        deps_for: DepsFor[D] | None = None,
        **settings: Unpack[Settings[Any, D]],
    ) -> "Agent[Any, D]": ...

    def with_(self, *, model: str | Model | None = None, **settings: Any) -> "Agent[Any]":
        """Return the same agent with other settings, each of which replaces the one that it had.

        It shares the store and the connections. Another `model` gets none of this one's address,
        key and `params`. Another `base_url` or `client` gets neither its key nor its `headers`.
        """
        other, kept = copy.copy(self), self._settings
        if model is not None:
            other._given_model = model
            kept = {key: value for key, value in kept.items() if key not in OF_THE_MODEL}
        if any(settings.get(key, kept.get(key)) != kept.get(key) for key in ("base_url", "client")):
            kept = {key: value for key, value in kept.items() if key not in ("api_key", "headers")}
        if model is not None or not settings.keys().isdisjoint(OF_THE_MODEL):
            other._model, other._settings = completed(other._given_model, kept | settings)
        else:
            other._settings = kept | completed(self._model, settings)[1]
        other._runtime = build_runtime(other._model, other._settings, self._runtime, settings)
        return other

    def as_tool(
        self,
        name: str | None = None,
        description: str = "",
        *,
        approval: Approval = False,
        arguments: type | None = None,
    ) -> AgentTool:
        """Return this agent as a tool for another one. It needs a `name`, unless it has one.

        The tool takes a prompt, and its result is this agent's output once its run is `completed`.
        With `arguments`, a class, it takes that class's fields, and the prompt is their JSON. Its
        effect is `idempotent`, because a new try continues the same inner run.
        """
        if not (name := name or self._runtime.plan.agent):
            raise UsageError("as_tool needs a name, unless the agent has one.")
        self._runtime.require_sound()
        return AgentTool(self._runtime, name, description, approval, arguments)

    def as_handoff(
        self, name: str | None = None, description: str = "", *, approval: Approval = False
    ) -> HandoffTool:
        """Return a tool that gives the conversation to this agent, which needs a `name`.

        The tool is called `transfer_to_NAME`, unless you name it.
        """
        if not (agent := self._runtime.plan.agent):
            raise UsageError("as_handoff needs an agent with a name, by which a run remembers it.")
        description = description or f"Hand the conversation over to the agent {agent!r}."
        name = name or legal_name(f"transfer_to_{agent}")
        return HandoffTool(self._runtime, name, description, approval)

    @property
    def runs(self) -> Runs[T]:
        """Find, read and delete the runs in this agent's store."""
        return Runs(self._runtime.store, self._runtime.plan.output)

    @property
    def conversations(self) -> Conversations:
        """Find, read and erase the conversations in this agent's store."""
        return conversations_of(self._runtime)

    def with_store(self, store: StoreSource, *, label: str | None = None) -> Self:
        """Return the same agent on another store. Its runs get `label` as their `outcome.label`.

        The command line keeps the id of its options there. It is unrelated to `labels=`.
        """
        other = copy.copy(self)
        other._runtime = replace(self._runtime, store=open_store(store), launch_id=label)
        return other

    @overload
    async def run(
        self, prompt: Prompt = None, *, deps: D, **options: Unpack[RunOptions]
    ) -> Outcome[T]: ...

    @overload
    async def run(
        self: "Agent[T, None]", prompt: Prompt = None, **options: Unpack[RunOptions]
    ) -> Outcome[T]: ...

    async def run(
        self,
        prompt: Prompt = None,
        *,
        deps: Any = None,
        run_id: str | None = None,
        after: After = None,
        history: History = None,
        conversation: str | None = None,
        labels: Labels = None,
        if_busy: IfBusy = "wait",
        given: Given = None,
        by: str | None = None,
    ) -> Outcome[T]:
        """Run until a final or a waiting state, and return the outcome.

        `deps` is any object of yours, which tools get as `ctx.deps`. `run_id` names the run, so
        that repeating the call starts no second one. `after` continues an earlier run's
        conversation, and `history` starts from messages in the protocol's own format.

        `conversation` names the conversation that the prompt is the next message of. `if_busy` says
        what to do while an earlier one is being dealt with. `labels` are yours, to find it by.
        `given` is plain data for the rules of task files, such as who is logged in. It is stored.
        `by` says who writes. If the prompt answers turnstate's question, `call.decisions` keeps it.

        What the model, the network or a tool does never raises. Your own mistakes and a failing
        store do.
        """
        work = self._starting(
            prompt, run_id, after, history, conversation, labels, if_busy, given, by
        )
        return await self._perform(work, deps)

    @overload
    def run_sync(
        self, prompt: Prompt = None, *, deps: D, **options: Unpack[RunOptions]
    ) -> Outcome[T]: ...

    @overload
    def run_sync(
        self: "Agent[T, None]", prompt: Prompt = None, **options: Unpack[RunOptions]
    ) -> Outcome[T]: ...

    def run_sync(
        self,
        prompt: Prompt = None,
        *,
        deps: Any = None,
        run_id: str | None = None,
        after: After = None,
        history: History = None,
        conversation: str | None = None,
        labels: Labels = None,
        if_busy: IfBusy = "wait",
        given: Given = None,
        by: str | None = None,
    ) -> Outcome[T]:
        """`run`, for code that is not async."""
        work = self._starting(
            prompt, run_id, after, history, conversation, labels, if_busy, given, by
        )
        return run_blocking(partial(self._perform, work, deps))

    @overload
    def stream(
        self, prompt: Prompt = None, *, deps: D, detach: bool = False, **options: Unpack[RunOptions]
    ) -> Events[T]: ...

    @overload
    def stream(
        self: "Agent[T, None]",
        prompt: Prompt = None,
        *,
        detach: bool = False,
        **options: Unpack[RunOptions],
    ) -> Events[T]: ...

    def stream(
        self,
        prompt: Prompt = None,
        *,
        deps: Any = None,
        run_id: str | None = None,
        after: After = None,
        history: History = None,
        conversation: str | None = None,
        labels: Labels = None,
        if_busy: IfBusy = "wait",
        given: Given = None,
        by: str | None = None,
        detach: bool = False,
    ) -> Events[T]:
        """`run` as a stream of events, of which the outcome is the last.

        Closing the stream cancels the run. With `detach=True`, the run goes on.
        """
        if detach and run_id is None:
            raise UsageError("detach=True needs a run_id, by which to attach again.")
        work = self._starting(
            prompt, run_id, after, history, conversation, labels, if_busy, given, by
        )
        return watching.stream(self._runtime, work, deps, self._outcome, detach=detach)

    @overload
    async def resume(
        self, run_id: str, *, deps: D, **options: Unpack[ResumeOptions]
    ) -> Outcome[T]: ...

    @overload
    async def resume(
        self: "Agent[T, D, None]",
        run_id: str,
        *,
        deps: D | None = None,
        **options: Unpack[ResumeOptions],
    ) -> Outcome[T]: ...

    async def resume(
        self,
        run_id: str,
        *,
        approve: Iterable[str] = (),
        deny: Denials = (),
        edit: Edits = None,
        results: Results = None,
        settle: Settlements | None = None,
        by: str | None = None,
        role: str | None = None,
        deps: Any = None,
        take_over: bool = False,
    ) -> Outcome[T]:
        """Continue a run that waits, or whose process was lost.

        `approve` and `deny` list ids from `outcome.waiting`; `deny` may also map each to a reason.
        `edit` approves a call with other arguments. `results` maps the id of a deferred call to its
        result, or to a `ToolError`. `settle` maps the id of a call in doubt to `Applied(result)` or
        `NotApplied()`. To continue the run of an agent with another `name`, pass `take_over=True`.

        `by` says who decides, and `role` as what. Both are kept in `call.decisions`. An approval
        covers that one role, and all that names none. `role="user"` is the user's yes.
        """
        work = resuming(run_id, approve, deny, settle, take_over, results, edit, by, role)
        return await self._perform(work, deps)

    @overload
    def resume_sync(
        self, run_id: str, *, deps: D, **options: Unpack[ResumeOptions]
    ) -> Outcome[T]: ...

    @overload
    def resume_sync(
        self: "Agent[T, D, None]",
        run_id: str,
        *,
        deps: D | None = None,
        **options: Unpack[ResumeOptions],
    ) -> Outcome[T]: ...

    def resume_sync(
        self,
        run_id: str,
        *,
        approve: Iterable[str] = (),
        deny: Denials = (),
        edit: Edits = None,
        results: Results = None,
        settle: Settlements | None = None,
        by: str | None = None,
        role: str | None = None,
        deps: Any = None,
        take_over: bool = False,
    ) -> Outcome[T]:
        """`resume`, for code that is not async."""
        work = resuming(run_id, approve, deny, settle, take_over, results, edit, by, role)
        return run_blocking(partial(self._perform, work, deps))

    @overload
    def resume_stream(
        self, run_id: str, *, deps: D, detach: bool = False, **options: Unpack[ResumeOptions]
    ) -> Events[T]: ...

    @overload
    def resume_stream(
        self: "Agent[T, D, None]",
        run_id: str,
        *,
        deps: D | None = None,
        detach: bool = False,
        **options: Unpack[ResumeOptions],
    ) -> Events[T]: ...

    def resume_stream(
        self,
        run_id: str,
        *,
        approve: Iterable[str] = (),
        deny: Denials = (),
        edit: Edits = None,
        results: Results = None,
        settle: Settlements | None = None,
        by: str | None = None,
        role: str | None = None,
        deps: Any = None,
        take_over: bool = False,
        detach: bool = False,
    ) -> Events[T]:
        """`resume` as a stream of events. See `stream`."""
        work = resuming(run_id, approve, deny, settle, take_over, results, edit, by, role)
        return watching.stream(self._runtime, work, deps, self._outcome, detach=detach)

    def attach(self, run_id: str) -> Events[T]:
        """Yield a run's events from its start, until nobody drives it. Looking changes nothing."""
        return watching.attach(self._runtime, checked_run_id(run_id), self._outcome)

    @overload
    async def send(
        self, run_id: str, text: str | Parts, *, deps: D, message_id: str | None = None
    ) -> str: ...

    @overload
    async def send(
        self: "Agent[T, None]", run_id: str, text: str | Parts, *, message_id: str | None = None
    ) -> str: ...

    async def send(
        self, run_id: str, text: str | Parts, *, message_id: str | None = None, deps: Any = None
    ) -> str:
        """Leave a message with a run that has not ended. Its model gets it with the next request.

        Returns the message's id once it is stored, and raises `RunEnded` if it comes too late. With
        a `message_id` it is safe to repeat. `deps` is for `on_prompt`.
        """
        opening = checked_opening(self._runtime.plan.protocol, "" if text is None else text, None)
        message_id = None if message_id is None else checked_run_id(message_id)
        return await sending.send(self._runtime, checked_run_id(run_id), opening, message_id, deps)

    @overload
    def send_sync(
        self, run_id: str, text: str | Parts, *, deps: D, message_id: str | None = None
    ) -> str: ...

    @overload
    def send_sync(
        self: "Agent[T, None]", run_id: str, text: str | Parts, *, message_id: str | None = None
    ) -> str: ...

    def send_sync(
        self, run_id: str, text: str | Parts, *, message_id: str | None = None, deps: Any = None
    ) -> str:
        """`send`, for code that is not async."""
        return run_blocking(partial(self.send, run_id, text, message_id=message_id, deps=deps))

    async def cancel(self, run_id: str) -> Outcome[T]:
        """Stop a run, in whichever process it is, and return once it has wound down."""
        return await self._perform(partial(Owner.cancel, run_id=checked_run_id(run_id)), None)

    cancel_sync = blocking(cancel)

    def serving(
        self,
        *,
        on_change: Callable[[Outcome[T]], Awaitable[object]] | None = None,
        erase_after: timedelta | None = None,
        max_runs: int = 100,
    ) -> AbstractAsyncContextManager[None]:
        """Serve this agent's runs while the block lasts. Enter it in every worker's lifespan.

        It resumes the runs that are interrupted or past a deadline, `max_runs` at a time. A caller
        who is cancelled only stops waiting. Leaving the block hands the runs to other workers.

        `on_change` is called at least once each time that a run waits or ends. `erase_after` erases
        the conversations that have been idle that long, unless a write is in doubt.
        """
        from turnstate.serving.service import serving

        return serving(self._runtime, on_change, erase_after, max_runs)

    def _starting(self, *arguments: Any) -> Work:
        return starting(request_for(self._runtime.plan.protocol, *arguments))

    async def _perform(self, work: Work, deps: Any) -> Outcome[T]:
        owner = Owner(self._runtime, deps)
        return await self._outcome(await owner.guarded(partial(work, owner)))

    async def _outcome(self, run: Run) -> Outcome[T]:
        return Outcome(await self._runtime.store.surround(run), self._runtime.plan.output)
