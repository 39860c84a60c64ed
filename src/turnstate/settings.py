"""Check an agent's settings, and turn them into what its runs share."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypedDict

import tenacity

from turnstate.driver.backoff import WaitStrategy
from turnstate.driver.calls.agent_tool import AgentTool
from turnstate.driver.runtime import Runtime
from turnstate.errors import UsageError
from turnstate.governance import require_fit, require_no_way_round
from turnstate.machine.document import suggest
from turnstate.model import Model, parts_of
from turnstate.outcome.outcome import Outcome
from turnstate.protocols.server_state import ServerState
from turnstate.protocols.values import clean_text
from turnstate.run import machines
from turnstate.run.answer.acceptance import Check, ReceiptCheck
from turnstate.run.answer.output import output_type
from turnstate.run.limits import Limits
from turnstate.run.plan import Plan
from turnstate.store.locate import StoreSource, open_store
from turnstate.tools.base import Tool
from turnstate.tools.toolbox import AnyTool, Toolbox

_OF_THE_MODEL = (
    "base_url",
    "api_key",
    "client",
    "params",
    "headers",
    "server_state",
    "text_calls",
    "max_concurrent",
)


class Settings(TypedDict, total=False):
    instructions: str | Callable[[Any], str | Awaitable[str]] | None
    """The system prompt, or a function that makes it from `deps`."""
    tools: Iterable[AnyTool]
    """Functions, MCP servers, other agents' `as_tool()`, and the provider's own tools as dicts."""
    done_when: Iterable[Check]
    """The checks that an answer must pass: `receipt(...)`, or functions of an `Answer`."""
    task: machines.TaskSources | None
    """The YAML file of a task machine or of rules, or several. A call must pass all."""
    limits: Limits | None
    """The bounds of each run."""
    backoff: WaitStrategy | None
    """A wait strategy of tenacity, for the time between retries."""
    store: StoreSource
    """Where runs are kept: None for memory, a SQLite file's path, or a `postgresql://` URL."""
    machine: machines.MachineSource | None
    """The YAML file of a machine that extends the protocol's own."""
    guards: machines.OwnGuards
    """The functions that your machine files name as guards. In a task machine, each gets a
    `Receipt`. In a protocol's machine, it gets the `Outcome` so far.
    """
    early_reads: bool
    """Start a read as soon as its call is whole, before the response has ended."""
    params: Mapping[str, Any] | None
    """As for `Model`, when `model` is a name."""
    headers: Mapping[str, str] | None
    """As for `Model`, when `model` is a name."""
    server_state: ServerState | None
    """As for `Model`, when `model` is a name."""
    text_calls: bool
    """As for `Model`, when `model` is a name."""
    max_concurrent: int | None
    """As for `Model`, when `model` is a name."""
    base_url: str | None
    """As for `Model`, when `model` is a name."""
    api_key: str | None
    """As for `Model`, when `model` is a name."""
    client: Any
    """As for `Model`, when `model` is a name."""
    name: str | None
    """Recorded with each run. An agent with another name does not resume that run."""
    trace_content: bool
    """Put prompts, arguments and results into OpenTelemetry spans."""


def build_runtime(model: str | Model, output: Any, settings: Settings) -> Runtime:
    for key in settings.keys() - Settings.__annotations__.keys():
        raise TypeError(
            f"Agent takes no {key}=. {suggest(key, [*Settings.__annotations__, 'output'])}"
        )
    spec, endpoint = parts_of(_model(model, settings))
    protocol = spec.protocol
    toolbox = Toolbox(settings.get("tools") or (), protocol)
    guards = machines.guards_by_name(settings.get("guards") or ())
    instructions = settings.get("instructions") or ""
    if not (isinstance(instructions, str) or callable(instructions)):
        raise UsageError("instructions must be a string, or a function of deps.")
    task = settings.get("task")
    if not isinstance(settings.get("limits"), Limits | None):
        raise UsageError("limits takes a Limits, as in Limits(turns=12).")
    plan = Plan(
        spec.with_server_tools(toolbox.declarations),
        machines.machine_for(protocol.name, settings.get("machine"), guards, Outcome),
        machines.load_machine("call"),
        instructions=clean_text(instructions) if isinstance(instructions, str) else "",
        tools=toolbox.local,
        output=output_type(output),
        done_when=_checks(settings.get("done_when") or ()),
        limits=settings.get("limits") or Limits(),
        early_reads=settings.get("early_reads", False),
        policy=None if task is None else machines.policy_for(task, guards),
        agent=_name(settings.get("name")),
    )
    require_no_way_round(plan, toolbox.local)
    if spec.cap_is_in_params and plan.limits.output_tokens:
        raise UsageError("The token cap is set in both params and Limits. Keep one of them.")
    return Runtime(
        partial(_with_tools, plan),
        _with_own_names(plan, toolbox.local)
        if toolbox.sources
        else _with_tools(plan, toolbox.local),
        toolbox,
        instructions if callable(instructions) else None,
        endpoint,
        open_store(settings.get("store")),
        settings.get("trace_content", False),
        _backoff(settings.get("backoff")),
        {name: x.runtime for name, x in toolbox.local.items() if isinstance(x, AgentTool)},
    )


def _model(model: str | Model, settings: Mapping[str, Any]) -> Model:
    given = {key: settings[key] for key in _OF_THE_MODEL if settings.get(key) is not None}
    if not isinstance(model, Model):
        return Model(model, **given)
    if given:
        raise UsageError(f"With a Model, pass {'=, '.join(given)}= to Model(...) and not to Agent.")
    return model


def _backoff(strategy: WaitStrategy | None) -> WaitStrategy | None:
    # These can be called too, and a `Retrying` would try for ever.
    others = (type, tenacity.BaseRetrying, tenacity.stop.stop_base, tenacity.retry_base)
    if strategy is not None and (isinstance(strategy, others) or not callable(strategy)):
        raise UsageError("backoff takes a wait strategy of tenacity, as in wait_fixed(2).")
    return strategy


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
        if check.function or not plan.model.server_tool_types:
            raise UsageError(f"done_when wants a receipt of {check.tool!r}, which is not in tools.")
        return replace(check, on_server=True)

    require_fit(plan, tools)
    checks = _with_own_names(plan, tools).done_when
    return replace(plan, tools=tools, done_when=list(map(resolved, checks)))
