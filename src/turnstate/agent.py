"""The public face."""

import copy
import json
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any, Generic, TypedDict, TypeVar, Unpack, overload

from turnstate.driver import watching
from turnstate.driver.blocking import run_blocking
from turnstate.driver.orders import After, Denials, Settlements, Work, resuming, starting
from turnstate.driver.runtime import Runtime
from turnstate.driver.session import Session
from turnstate.errors import UsageError
from turnstate.observe.viewer import Progress
from turnstate.protocols import ALIASES, PROTOCOLS
from turnstate.protocols.base import Protocol
from turnstate.protocols.values import clean_text
from turnstate.run.acceptance import Check, ReceiptCheck
from turnstate.run.conversation import checked_run_id
from turnstate.run.limits import Limits
from turnstate.run.machines import (
    MachineSource,
    OwnGuards,
    guards_by_name,
    load_machine,
    machine_for,
    task_for,
)
from turnstate.run.outcome import Outcome
from turnstate.run.output import OutputType
from turnstate.run.plan import Plan
from turnstate.run.state import Run
from turnstate.runs import Runs
from turnstate.store.locate import StoreSource, open_store
from turnstate.tools.function import FunctionTool
from turnstate.tools.runner import ToolRunner
from turnstate.transport.endpoint import Endpoint

T = TypeVar("T")


class _Settings(TypedDict, total=False):
    instructions: str
    tools: Iterable[Callable[..., Any]]
    done_when: Iterable[Check]
    limits: Limits | None
    store: StoreSource
    machine: MachineSource | None
    task: MachineSource | None
    guards: OwnGuards
    name: str | None
    trace_content: bool
    early_reads: bool
    params: Mapping[str, Any] | None
    base_url: str | None
    api_key: str | None
    client: Any


class Agent(Generic[T]):
    """A model, its tools, and what counts as done. One agent serves many runs at once."""

    @overload
    def __init__(
        self: "Agent[str]", model: str, *, output: None = None, **settings: Unpack[_Settings]
    ) -> None: ...

    @overload
    def __init__(self, model: str, *, output: type[T], **settings: Unpack[_Settings]) -> None: ...

    @overload
    def __init__(
        self: "Agent[Any]", model: str, *, output: object, **settings: Unpack[_Settings]
    ) -> None: ...

    def __init__(
        self,
        model: str,
        *,
        instructions: str = "",
        tools: Iterable[Callable[..., Any]] = (),
        output: Any = None,
        done_when: Iterable[Check] = (),
        limits: Limits | None = None,
        store: StoreSource = None,
        machine: MachineSource | None = None,
        task: MachineSource | None = None,
        guards: OwnGuards = (),
        name: str | None = None,
        trace_content: bool = False,
        early_reads: bool = False,
        params: Mapping[str, Any] | None = None,
        base_url: str | None = None,
        api_key: str | None = None,
        client: Any = None,
    ) -> None:
        protocol, model_name = _parse_model(model)
        guards = guards_by_name(guards)
        by_name = _tools_by_name(tools)
        if not isinstance(instructions or "", str):
            raise UsageError("instructions must be a string.")
        plan = Plan(
            protocol,
            machine_for(protocol.name, machine, guards),
            load_machine("call"),
            model_name,
            clean_text(instructions or ""),
            by_name,
            None if output in (None, str) else OutputType(output),
            _checks(done_when, by_name),
            limits or Limits(),
            _params(params or {}, protocol),
            early_reads,
            None if task is None else task_for(task, guards, by_name),
        )
        if plan.cap_is_in_params and plan.limits.output_tokens:
            raise UsageError("The token cap is set in both params and Limits. Keep one of them.")
        endpoint = Endpoint(protocol.name, base_url, api_key, client)
        self._runtime = Runtime(
            plan, endpoint, open_store(store), ToolRunner(by_name), name, trace_content
        )

    @property
    def runs(self) -> Runs:
        """Find, read and delete the runs in this agent's store."""
        return Runs(self._runtime.store, self._runtime.plan.output)

    def with_store(self, store: StoreSource, *, label: str | None = None) -> "Agent[T]":
        """The same agent on another store. `label` is recorded with each run that it starts."""
        other = copy.copy(self)
        other._runtime = replace(self._runtime, store=open_store(store), label=label)
        return other

    async def run(
        self,
        prompt: str | None = None,
        *,
        deps: Any = None,
        run_id: str | None = None,
        after: After = None,
    ) -> Outcome[T]:
        """Run to a final or a waiting state. Only the caller's mistakes and the store raise."""
        return await self._perform(starting(prompt, run_id, after), deps)

    def run_sync(
        self,
        prompt: str | None = None,
        *,
        deps: Any = None,
        run_id: str | None = None,
        after: After = None,
    ) -> Outcome[T]:
        return run_blocking(partial(self.run, prompt, deps=deps, run_id=run_id, after=after))

    def stream(
        self,
        prompt: str | None = None,
        *,
        deps: Any = None,
        run_id: str | None = None,
        after: After = None,
        detach: bool = False,
    ) -> AsyncGenerator[Progress | Outcome[T], None]:
        """The same run as events, the outcome last. Closing it cancels the run, unless `detach`."""
        if detach and run_id is None:
            raise UsageError("detach=True needs a run_id, by which to attach again.")
        work = starting(prompt, run_id, after)
        return self._events(watching.stream(self._runtime, work, deps, detach=detach))

    async def resume(
        self,
        run_id: str,
        *,
        approve: Iterable[str] = (),
        deny: Denials = (),
        settle: Settlements | None = None,
        deps: Any = None,
    ) -> Outcome[T]:
        """Continue a waiting or interrupted run. `deny` may map each call id to a reason."""
        return await self._perform(resuming(run_id, approve, deny, settle or {}), deps)

    def resume_sync(
        self,
        run_id: str,
        *,
        approve: Iterable[str] = (),
        deny: Denials = (),
        settle: Settlements | None = None,
        deps: Any = None,
    ) -> Outcome[T]:
        return run_blocking(
            partial(self.resume, run_id, approve=approve, deny=deny, settle=settle, deps=deps)
        )

    def resume_stream(
        self,
        run_id: str,
        *,
        approve: Iterable[str] = (),
        deny: Denials = (),
        settle: Settlements | None = None,
        deps: Any = None,
        detach: bool = False,
    ) -> AsyncGenerator[Progress | Outcome[T], None]:
        work = resuming(run_id, approve, deny, settle or {})
        return self._events(watching.stream(self._runtime, work, deps, detach=detach))

    def attach(self, run_id: str) -> AsyncGenerator[Progress | Outcome[T], None]:
        """A run's events from its start, until nobody drives it. Looking changes nothing."""
        return self._events(watching.attach(self._runtime, checked_run_id(run_id)))

    async def cancel(self, run_id: str) -> Outcome[T]:
        """Stop a run, in whichever process it is, and return once it has wound down."""
        return await self._perform(partial(Session.cancel, run_id=checked_run_id(run_id)), None)

    def cancel_sync(self, run_id: str) -> Outcome[T]:
        return run_blocking(partial(self.cancel, run_id))

    async def _perform(self, work: Work, deps: Any) -> Outcome[T]:
        session = Session(self._runtime, deps)
        return Outcome(await session.guarded(partial(work, session)), self._runtime.plan.output)

    async def _events(
        self, events: AsyncGenerator[Progress | Run, None]
    ) -> AsyncGenerator[Progress | Outcome[T], None]:
        async with aclosing(events):
            async for event in events:
                yield Outcome(event, self._runtime.plan.output) if isinstance(event, Run) else event


def _parse_model(model: str) -> tuple[Protocol, str]:
    prefix, _, name = str(model).partition(":")
    protocol = PROTOCOLS.get(ALIASES.get(prefix, prefix))
    if protocol is None or not name.strip():
        raise UsageError(
            f"The model {model!r} is not PROTOCOL:NAME, as in 'ollama:qwen3:8b'. "
            f"The protocols are {', '.join([*PROTOCOLS, *ALIASES])}."
        )
    return protocol, name.strip()


def _tools_by_name(functions: Iterable[Callable[..., Any]]) -> dict[str, FunctionTool]:
    if callable(functions):
        raise UsageError("tools must be a list of functions.")
    by_name: dict[str, FunctionTool] = {}
    for tool in map(FunctionTool, functions):
        if by_name.setdefault(tool.name, tool) is not tool:
            raise UsageError(f"Two tools are named {tool.name!r}. Rename one with tool(name=...).")
    return by_name


def _checks(done_when: Iterable[Check], tools: Mapping[str, FunctionTool]) -> Sequence[Check]:
    checks = [] if callable(done_when) else list(done_when)
    if callable(done_when) or not all(map(callable, checks)):
        raise UsageError("done_when must be a list of receipt(...) checks and functions.")
    for check in checks:
        if isinstance(check, ReceiptCheck) and check.tool not in tools:
            raise UsageError(f"done_when wants a receipt of {check.tool!r}, which is not in tools.")
    return checks


def _params(params: Mapping[str, Any], protocol: Protocol) -> dict[str, Any]:
    if taken := [name for name in protocol.owned_fields if name in params]:
        raise UsageError(f"params cannot set {taken[0]!r}: turnstate manages that field.")
    try:
        plain: dict[str, Any] = json.loads(json.dumps(dict(params), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise UsageError(f"params must be plain JSON data: {error}.") from None
    tools = plain.get("tools", [])
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise UsageError("params['tools'] must be a list of the provider's own tool objects.")
    return plain
