"""The public face."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Generic, TypedDict, TypeVar, Unpack, overload

from turnstate.driver.blocking import run_blocking
from turnstate.driver.session import Runtime, Session
from turnstate.errors import UsageError
from turnstate.observe.viewer import Progress, Viewer
from turnstate.protocols import ALIASES, PROTOCOLS
from turnstate.protocols.base import Protocol
from turnstate.protocols.values import clean_text
from turnstate.run.acceptance import Check, ReceiptCheck
from turnstate.run.limits import Limits
from turnstate.run.machines import MachineSource, load_machine, machine_for
from turnstate.run.outcome import Outcome
from turnstate.run.output import OutputType
from turnstate.run.plan import Plan
from turnstate.run.records import CallNoted
from turnstate.store.memory import MemoryStore
from turnstate.tools.declare import Applied, NotApplied
from turnstate.tools.function import FunctionTool
from turnstate.tools.runner import ToolRunner, verdict_news
from turnstate.transport.endpoint import Endpoint

T = TypeVar("T")
After = Outcome[Any] | str | None
Denials = Iterable[str] | Mapping[str, str]
Settlements = Mapping[str, Applied | NotApplied]

_LONGEST_RUN_ID = 200


class _Settings(TypedDict, total=False):
    instructions: str
    tools: Iterable[Callable[..., Any]]
    done_when: Iterable[Check]
    limits: Limits | None
    machine: MachineSource | None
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
        machine: MachineSource | None = None,
        early_reads: bool = False,
        params: Mapping[str, Any] | None = None,
        base_url: str | None = None,
        api_key: str | None = None,
        client: Any = None,
    ) -> None:
        protocol, name = _parse_model(model)
        by_name = _tools_by_name(tools)
        if not isinstance(instructions or "", str):
            raise UsageError("instructions must be a string.")
        plan = Plan(
            protocol,
            machine_for(protocol.name, machine),
            load_machine("call"),
            name,
            clean_text(instructions or ""),
            by_name,
            None if output in (None, str) else OutputType(output),
            _checks(done_when, by_name),
            limits or Limits(),
            _params(params or {}, protocol),
            early_reads,
        )
        if plan.cap_is_in_params and plan.limits.output_tokens:
            raise UsageError("The token cap is set in both params and Limits. Keep one of them.")
        endpoint = Endpoint(protocol.name, base_url, api_key, client)
        self._runtime = Runtime(plan, endpoint, MemoryStore(), ToolRunner(by_name))

    async def run(
        self,
        prompt: str | None = None,
        *,
        deps: Any = None,
        run_id: str | None = None,
        after: After = None,
    ) -> Outcome[T]:
        """Run to a final or a waiting state. Only the caller's own mistakes raise."""
        return await self._start(Session(self._runtime, deps), prompt, run_id, after)

    def run_sync(
        self,
        prompt: str | None = None,
        *,
        deps: Any = None,
        run_id: str | None = None,
        after: After = None,
    ) -> Outcome[T]:
        return run_blocking(partial(self.run, prompt, deps=deps, run_id=run_id, after=after))

    async def stream(
        self,
        prompt: str | None = None,
        *,
        deps: Any = None,
        run_id: str | None = None,
        after: After = None,
    ) -> AsyncGenerator[Progress | Outcome[T], None]:
        """The same run as events, the outcome last. Closing the generator cancels the run."""
        events: asyncio.Queue[Progress | None] = asyncio.Queue()
        session = Session(self._runtime, deps, Viewer(events.put_nowait))
        task = asyncio.create_task(self._start(session, prompt, run_id, after))
        task.add_done_callback(lambda _: events.put_nowait(None))
        try:
            while event := await events.get():
                yield event
        finally:
            if task.cancel():
                await asyncio.wait([task])
        yield task.result()

    async def resume(
        self,
        run_id: str,
        *,
        approve: Iterable[str] = (),
        deny: Denials = (),
        settle: Settlements | None = None,
        deps: Any = None,
    ) -> Outcome[T]:
        """Continue a waiting run. `deny` may map each call id to a reason for the model."""
        session = Session(self._runtime, deps)
        resume = partial(session.resume, run_id, _decisions(approve, deny, settle or {}))
        return Outcome(await session.guarded(resume), self._runtime.plan.output)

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

    async def _start(
        self, session: Session, prompt: str | None, run_id: str | None, after: After
    ) -> Outcome[T]:
        _check_run_arguments(prompt, run_id, after)
        run = await session.guarded(partial(session.start, prompt, run_id, after))
        return Outcome(run, self._runtime.plan.output)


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
        copy: dict[str, Any] = json.loads(json.dumps(dict(params), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise UsageError(f"params must be plain JSON data: {error}.") from None
    tools = copy.get("tools", [])
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise UsageError("params['tools'] must be a list of the provider's own tool objects.")
    return copy


def _check_run_arguments(prompt: str | None, run_id: str | None, after: After) -> None:
    if prompt is None and after is None:
        raise UsageError("A run needs a prompt, or after= to carry on an earlier task.")
    if prompt is not None and not (isinstance(prompt, str) and prompt.strip()):
        raise UsageError("The prompt must be a string with some text in it.")
    if not isinstance(after, Outcome | str | None):
        raise UsageError("after= takes an outcome or a run id.")
    if run_id is not None and not (
        isinstance(run_id, str) and run_id.isprintable() and 0 < len(run_id) <= _LONGEST_RUN_ID
    ):
        raise UsageError(f"run_id must be a string of 1 to {_LONGEST_RUN_ID} printable characters.")


def _decisions(approve: Iterable[str], deny: Denials, settle: Settlements) -> dict[str, CallNoted]:
    if isinstance(approve, str) or isinstance(deny, str):
        raise UsageError("approve= and deny= take lists of call ids.")
    if not all(isinstance(verdict, Applied | NotApplied) for verdict in settle.values()):
        raise UsageError("settle= maps each call id to Applied(result) or NotApplied().")
    reasons = deny if isinstance(deny, Mapping) else dict.fromkeys(deny, "")
    news = [
        *(CallNoted(call_id, "approve") for call_id in dict.fromkeys(approve)),
        *(
            CallNoted(call_id, "deny", message=clean_text(f"The reason: {why}") if why else None)
            for call_id, why in reasons.items()
        ),
        *(verdict_news(call_id, verdict) for call_id, verdict in settle.items()),
    ]
    decisions = {decision.call_id: decision for decision in news}
    if len(decisions) < len(news):
        raise UsageError("A call was given two different decisions.")
    return decisions
