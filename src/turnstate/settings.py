"""Check an agent's settings, and turn them into what its runs share."""

import json
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypedDict

from turnstate.driver.runtime import Runtime
from turnstate.errors import UsageError
from turnstate.machine.document import suggest
from turnstate.plain import checked_headers
from turnstate.protocols import ALIASES, PROTOCOLS
from turnstate.protocols.base import Protocol
from turnstate.protocols.server_state import THREADS_BETA, WAYS, ServerState
from turnstate.protocols.values import clean_text
from turnstate.run import machines
from turnstate.run.acceptance import Check, ReceiptCheck
from turnstate.run.limits import Limits
from turnstate.run.output import OutputType
from turnstate.run.plan import Plan
from turnstate.store.locate import StoreSource, open_store
from turnstate.tools.base import Tool
from turnstate.tools.toolbox import AnyTool, Toolbox
from turnstate.transport.endpoint import Endpoint

_SDK_KEYWORDS = {"extra_headers": "headers=", "extra_body": "params itself"}


class Settings(TypedDict, total=False):
    instructions: str | Callable[[Any], str | Awaitable[str]] | None
    tools: Iterable[AnyTool]
    done_when: Iterable[Check]
    task: machines.MachineSource | None
    limits: Limits | None
    store: StoreSource
    machine: machines.MachineSource | None
    guards: machines.OwnGuards
    early_reads: bool
    params: Mapping[str, Any] | None
    headers: Mapping[str, str] | None
    server_state: ServerState | None
    base_url: str | None
    api_key: str | None
    client: Any
    name: str | None
    trace_content: bool


def build_runtime(model: str, output: Any, settings: Settings) -> Runtime:
    for key in settings.keys() - Settings.__annotations__.keys():
        raise TypeError(
            f"Agent takes no {key}=. {suggest(key, [*Settings.__annotations__, 'output'])}"
        )
    protocol, model_name = _parse_model(model)
    toolbox = Toolbox(settings.get("tools") or (), protocol)
    guards = machines.guards_by_name(settings.get("guards") or ())
    instructions = settings.get("instructions") or ""
    if not (isinstance(instructions, str) or callable(instructions)):
        raise UsageError("instructions must be a string, or a function of deps.")
    params = _params(settings.get("params") or {}, toolbox, protocol)
    server_state = _server_state(settings.get("server_state"), protocol, params)
    headers = _headers(settings.get("headers") or {}, params.pop("betas", []), server_state)
    task = settings.get("task")
    if not isinstance(settings.get("limits"), Limits | None):
        raise UsageError("limits takes a Limits, as in Limits(turns=12).")
    plan = Plan(
        protocol,
        machines.machine_for(protocol.name, settings.get("machine"), guards),
        machines.load_machine("call"),
        model_name,
        instructions=clean_text(instructions) if isinstance(instructions, str) else "",
        tools=toolbox.local,
        output=None if output in (None, str) else OutputType(output),
        done_when=_checks(settings.get("done_when") or ()),
        limits=settings.get("limits") or Limits(),
        params=params,
        early_reads=settings.get("early_reads", False),
        task=None if task is None else machines.task_for(task, guards),
        server_state=server_state,
        agent=_name(settings.get("name")),
    )
    if plan.cap_is_in_params and plan.limits.output_tokens:
        raise UsageError("The token cap is set in both params and Limits. Keep one of them.")
    access = (settings.get("base_url"), settings.get("api_key"), settings.get("client"))
    return Runtime(
        partial(_with_tools, plan),
        _with_own_names(plan, toolbox.local)
        if toolbox.sources
        else _with_tools(plan, toolbox.local),
        toolbox,
        instructions if callable(instructions) else None,
        Endpoint(protocol.name, *access, headers),
        open_store(settings.get("store")),
        settings.get("trace_content", False),
    )


def _parse_model(model: str) -> tuple[Protocol, str]:
    prefix, _, name = str(model).partition(":")
    protocol = PROTOCOLS.get(ALIASES.get(prefix, prefix))
    if protocol is None or not name.strip():
        raise UsageError(
            f"The model {model!r} is not PROTOCOL:NAME, as in 'ollama:qwen3:8b'. "
            f"The protocols are {', '.join([*PROTOCOLS, *ALIASES])}."
        )
    return protocol, name.strip()


def _name(name: str | None) -> str | None:
    if name is not None and not (isinstance(name, str) and name.isprintable()):
        raise UsageError("name must be a string of printable characters.")
    return name or None


def _checks(done_when: Iterable[Check]) -> Sequence[Check]:
    checks = [] if callable(done_when) else list(done_when)
    if callable(done_when) or not all(map(callable, checks)):
        raise UsageError("done_when must be a list of receipt(...) checks and functions.")
    return checks


def _with_own_names(plan: Plan, tools: Mapping[str, Tool]) -> Plan:
    """A check that was given a function means the tool that was made of it, under its name."""

    def renamed(check: Check) -> Check:
        if not (isinstance(check, ReceiptCheck) and check.function):
            return check
        names = [name for name, tool in tools.items() if tool.is_for(check.function)]
        return replace(check, tool=names[0]) if names and check.tool not in names else check

    return replace(plan, done_when=list(map(renamed, plan.done_when)))


def _with_tools(plan: Plan, tools: Mapping[str, Tool]) -> Plan:
    """Once all tools are known, the names that checks and the task use can be checked."""

    def resolved(check: Check) -> Check:
        if not isinstance(check, ReceiptCheck):
            return check
        if check.tool in tools:
            return check
        if check.function or not plan.server_tool_types:
            raise UsageError(f"done_when wants a receipt of {check.tool!r}, which is not in tools.")
        return replace(check, on_server=True)

    for state in plan.task.spec.states.values() if plan.task else ():
        for name in sorted({*state.triggers} - tools.keys()):
            raise state.place.error(f"the agent has no tool {name!r}. {suggest(name, tools)}")
    checks = _with_own_names(plan, tools).done_when
    return replace(plan, tools=tools, done_when=list(map(resolved, checks)))


def _params(params: Mapping[str, Any], toolbox: Toolbox, protocol: Protocol) -> dict[str, Any]:
    for name in params:
        if name in protocol.owned_fields:
            hint = " See server_state=." if name in WAYS else ""
            raise UsageError(f"params cannot set {name!r}: turnstate manages that field.{hint}")
        if name in _SDK_KEYWORDS:
            raise UsageError(f"{name} is a keyword of the SDKs. Use {_SDK_KEYWORDS[name]}.")
    tools = params.get("tools", [])
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise UsageError("params['tools'] must be a list of the provider's own tool objects.")
    declared = {"tools": [*toolbox.declarations, *tools]} if toolbox.declarations else {}
    try:
        plain: dict[str, Any] = json.loads(json.dumps({**params, **declared}, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"params and a provider's tools must be plain JSON data: {error}."
        ) from None
    return plain


def _server_state(
    way: ServerState | None, protocol: Protocol, params: Mapping[str, Any]
) -> ServerState | None:
    choices = [name for name in WAYS if WAYS[name].protocol == protocol.name]
    if way is not None and way not in choices:
        raise UsageError(
            f"{protocol.name!r} has no server_state={way!r}. {suggest(str(way), choices)}"
        )
    if way and params.get("store") is False:
        raise UsageError("server_state needs the server to store responses. Remove store: false.")
    return way


def _headers(given: Mapping[str, str], betas: Sequence[str], way: str | None) -> dict[str, str]:
    if isinstance(betas, str):
        raise UsageError("params['betas'] must be a list.")
    headers = {str(name).lower(): value for name, value in given.items()}
    betas = [
        *filter(None, [headers.get("anthropic-beta")]),
        *betas,
        *[THREADS_BETA] * (way == "thread"),
    ]
    headers |= {"anthropic-beta": ",".join(betas)} if betas else {}
    return checked_headers(headers)
