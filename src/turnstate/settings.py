"""Check an agent's settings, and turn them into what its runs share."""

import inspect
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, Generic, NewType, Protocol, TypedDict, TypeVar, get_origin

import tenacity

from turnstate.driver.agent_tool import AgentTool, HandoffTool
from turnstate.driver.backoff import WaitStrategy
from turnstate.driver.runtime import Runtime
from turnstate.errors import UsageError
from turnstate.machine.document import suggest
from turnstate.machine.firing import Machine
from turnstate.model import Model, parts_of
from turnstate.outcome.outcome import Outcome
from turnstate.protocols.model_spec import ModelSpec
from turnstate.protocols.server_state import ServerState
from turnstate.protocols.values import clean_text
from turnstate.run import machines
from turnstate.run.answer.acceptance import Check
from turnstate.run.answer.output import output_type
from turnstate.run.consent import Consent
from turnstate.run.limits import Limits
from turnstate.run.plan import DEFAULT_COMPACTION, Plan, Strategy, Summarise, hooks_of
from turnstate.store.locate import StoreSource, open_store
from turnstate.store.summaries import RunSummary
from turnstate.task.policy import Policy
from turnstate.teams import assembled, own_tasks
from turnstate.tools.base import Tool
from turnstate.tools.declare import is_async, name_of
from turnstate.tools.signature import may_fit
from turnstate.tools.toolbox import AnyTool, Toolbox
from turnstate.transport.endpoint import Endpoint

OF_THE_MODEL = tuple(name for name in inspect.signature(Model).parameters if name != "name")
"""The settings that an agent passes on to its `Model`."""

T = TypeVar("T")
D = TypeVar("D")
DepsFor = Callable[[RunSummary], Awaitable[D]]


MYPY = False  # mypy takes this name to be true.
if MYPY:
    # Only in a union does `type` take an abstract class or a protocol.
    DepsType = type[D] | NewType
else:

    class DepsType(Protocol[D]):
        """A class. pyright would widen `type[D]` to fit a wrong `deps_for`, but not a list."""

        def __subclasses__(self) -> list[type[D]]: ...


class Settings(TypedDict, Generic[T, D], total=False):
    instructions: str | Callable[[D], str | Awaitable[str]] | None
    """The system prompt, or a function that makes it from `deps`."""
    tools: Iterable[AnyTool[D]]
    """Functions, MCP servers, other agents' `as_tool()`, and the provider's own tools as dicts."""
    done_when: Iterable[Check[T, D]]
    """The checks that an answer must pass: `receipt(...)`, or functions of an `Answer`."""
    task: machines.TaskSources | None
    """The YAML file of a task machine or of rules, or several. A call must pass all."""
    limits: Limits | None
    """The bounds of each run."""
    backoff: WaitStrategy | None
    """A wait strategy of tenacity, for the time between retries."""
    store: StoreSource
    """Where runs are kept: None for memory, a SQLite file's path, or a `postgresql://` URL."""
    fallback: Sequence[str | Model]
    """The models that take over, in this order, when one is down, limited or out of credit."""
    compact: Strategy | Sequence[Strategy] | None
    """What is done when the conversation is too long. The default is `drop_results()`."""
    hooks: Iterable[object]
    """Objects with any of `on_prompt`, `before_call`, `after_call` and `on_answer`."""
    machine: machines.TaskSources | None
    """The YAML file of a machine that extends the protocol's own, or one for each protocol."""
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
    consent: Consent | tuple[str, Callable[[str, str], bool | Awaitable[bool]]] | None
    """For other languages: the closing words of a question, and the function that knows a yes."""
    now: datetime | None
    """For tests: the time that rules see as `now`, with its zone."""
    trace_content: bool
    """Put prompts, arguments and results into OpenTelemetry spans."""


# The last three decide the agent's type, so its signatures name them.
_KEYWORDS = {*Settings.__annotations__, "output", "deps_type", "deps_for"}


def completed(model: str | Model, settings: Mapping[str, Any]) -> tuple[Model, dict[str, Any]]:
    """Return the model, and settings that can be used more than once."""
    for key in settings.keys() - _KEYWORDS:
        raise TypeError(f"Agent takes no {key}=. {suggest(key, _KEYWORDS)}")
    kept = {key: list(x) if isinstance(x, Iterator) else x for key, x in settings.items()}
    given: dict[str, Any] = {key: x for key in OF_THE_MODEL if (x := kept.get(key)) is not None}
    if not isinstance(model, Model):
        return Model(model, **given), kept
    if given:
        raise UsageError(f"With a Model, pass {'=, '.join(given)}= to Model(...) and not to Agent.")
    return model, kept


def build_runtime(
    model: Model,
    settings: Mapping[str, Any],
    like: Runtime | None = None,
    changed: Collection[str] = (),
) -> Runtime:
    """Build an agent's runtime. What is slow to make comes from `like`, unless it has changed."""

    def unless_changed(*names: str) -> Runtime | None:
        return None if any(name in changed for name in names) else like

    spec, endpoint = parts_of(model)
    protocol = spec.protocol
    alike = like if like and like.plan.protocol is protocol else None
    if alike and "tools" not in changed:
        toolbox = alike.toolbox
    else:
        toolbox = Toolbox(settings.get("tools") or (), protocol, alike.toolbox if alike else None)
    guards = machines.guards_by_name(settings.get("guards") or ())
    instructions = settings.get("instructions") or ""
    if not (isinstance(instructions, str) or callable(instructions)):
        raise UsageError("instructions must be a string, or a function of deps.")
    if not (settings.get("deps_for") is None or is_async(settings["deps_for"])):
        raise UsageError("deps_for takes an async function of a run's summary.")
    if not isinstance(settings.get("limits"), Limits | None):
        raise UsageError("limits takes a Limits, as in Limits(turns=12).")

    def machine_for(other: ModelSpec) -> Machine:
        same = unless_changed("machine", "guards")
        made = (x.plan for x in ([same, *same.fallbacks] if same else ()))
        found = next((x.machine for x in made if x.protocol is other.protocol), None)
        name = other.protocol.name
        return found or machines.machine_for(name, settings.get("machine"), guards, Outcome)

    if same := unless_changed("task", "guards"):
        tasks, policy = own_tasks(same), same.plan.policy
        policy = policy if not same.plan.team.others_tasks else Policy(tasks) if tasks else None
    else:
        policy = (
            None if (task := settings.get("task")) is None else machines.policy_for(task, guards)
        )
    same = unless_changed("output")
    plan = Plan(
        spec.with_server_tools(toolbox.declarations),
        machine_for(spec),
        machines.load_machine("call"),
        instructions=clean_text(instructions) if isinstance(instructions, str) else "",
        output=same.plan.output if same else output_type(settings.get("output")),
        done_when=_checks(settings.get("done_when") or ()),
        limits=settings.get("limits") or Limits(),
        early_reads=settings.get("early_reads", False),
        policy=policy,
        agent=_name(settings.get("name")),
        hooks=hooks_of(settings.get("hooks") or ()),
        compaction=_strategies(settings["compact"], model)
        if "compact" in settings
        else DEFAULT_COMPACTION,
        consent=_consent(settings.get("consent")),
        now=_fixed_time(settings.get("now")),
    )
    agent = Runtime(
        plan,
        toolbox,
        endpoint,
        same.store if (same := unless_changed("store")) else open_store(settings.get("store")),
        instructions if callable(instructions) else None,
        settings.get("trace_content", False),
        _backoff(settings.get("backoff")),
        {name: x.runtime for name, x in toolbox.local.items() if isinstance(x, AgentTool)},
        deps_for=settings.get("deps_for"),
    )
    if (deps_type := settings.get("deps_type")) is not None:
        _require_fitting_tools(agent, deps_type)
    if like:
        agent = replace(agent, tools=like.tools, launch_id=like.launch_id)
    fallbacks = [
        agent.variant(plan=replace(plan, model=x, machine=machine_for(x)), endpoint=its_endpoint)
        for x, its_endpoint in _fallbacks(settings.get("fallback") or (), toolbox, spec)
    ]
    return assembled(replace(agent, fallbacks=fallbacks), like)


def _require_fitting_tools(agent: Runtime, deps_type: Any) -> None:
    """Refuse a tool, here or in the team, whose `Context` asks for other deps.

    Type checkers see only the first parameter of a function that `tool` has declared.
    """
    if not isinstance(get_origin(deps_type) or deps_type, type | NewType):
        raise UsageError("deps_type takes a class. Pass the object itself as deps=, to each run.")
    for tool in _tools_within(agent):
        for wanted in tool.deps_types:
            if not may_fit(deps_type, wanted):
                raise UsageError(
                    f"The tool {tool.name!r} wants a Context[{_type_name(wanted)}], and deps_type "
                    f"is {_type_name(deps_type)}."
                )


def _tools_within(agent: Runtime) -> Iterator[Tool]:
    for tool in agent.toolbox.local.values():
        yield tool
        if isinstance(tool, AgentTool | HandoffTool):
            yield from _tools_within(tool.runtime)


def _type_name(kind: Any) -> str:
    return kind.__name__ if isinstance(kind, type) else str(kind)


def _fallbacks(
    given: object, toolbox: Toolbox, first: ModelSpec
) -> Iterator[tuple[ModelSpec, Endpoint]]:
    if not isinstance(given, list | tuple) or not all(isinstance(x, str | Model) for x in given):
        raise UsageError("fallback must be a list of models: each a Model, or its name.")
    own = [name for name, tool in toolbox.local.items() if tool.schema.vendor]
    own += (str(declared.get("type")) for declared in toolbox.declarations)
    for spec, endpoint in (parts_of(x if isinstance(x, Model) else Model(x)) for x in given):
        if own and spec.protocol is not first.protocol:
            raise UsageError(
                f"The tool {own[0]!r} is declared in the words of {first.protocol.name!r}, and a "
                f"fallback speaks {spec.protocol.name!r}. Take it away, or give a server's own "
                "tool to that one Model, in params={'tools': [...]}."
            )
        yield spec.with_server_tools(toolbox.declarations), endpoint


def _strategies(given: Any, own: Model) -> list[Strategy]:
    strategies = [*given] if isinstance(given, list | tuple) else [] if given is None else [given]
    if not all(isinstance(strategy, Strategy) for strategy in strategies):
        raise UsageError("compact takes drop_results(), summarise(model), a list of them, or None.")
    return [_resolved(x, own) if isinstance(x, Summarise) else x for x in strategies]


def _resolved(strategy: Summarise, own: Model) -> Summarise:
    """Find a summary's model. The agent's own name means its own server too, and no other."""
    given = strategy.model
    model = own if given is None else given if isinstance(given, Model) else Model(given)
    is_named_alike = (model.protocol, model.name) == (own.protocol, own.name)
    if model is own or (is_named_alike and model is not given):
        return replace(strategy, model=None)
    return replace(strategy, model=f"{model.protocol}:{model.name}", parts=parts_of(model))


def _backoff(strategy: WaitStrategy | None) -> WaitStrategy | None:
    # These can be called too, and a `Retrying` would try for ever.
    others = (type, tenacity.BaseRetrying, tenacity.stop.stop_base, tenacity.retry_base)
    if strategy is not None and (isinstance(strategy, others) or not callable(strategy)):
        raise UsageError("backoff takes a wait strategy of tenacity, as in wait_fixed(2).")
    return strategy


def _consent(given: Any) -> Consent:
    if given is None:
        return Consent()
    closing, is_yes = given if isinstance(given, tuple) and len(given) == 2 else (None, None)
    if not (isinstance(closing, str) and closing.strip() and callable(is_yes)):
        raise UsageError(
            "consent takes Consent(closing, is_yes): the question's last words, and a function of "
            "the question and the message."
        )
    return Consent(clean_text(closing), is_yes)


def _fixed_time(now: object) -> float | None:
    if now is None:
        return None
    if not (isinstance(now, datetime) and now.tzinfo):
        raise UsageError("now takes a datetime with its zone, as in datetime(..., tzinfo=UTC).")
    return now.timestamp()


def _name(name: str | None) -> str | None:
    if name is not None and not (isinstance(name, str) and name.isprintable()):
        raise UsageError("name must be a string of printable characters.")
    return name or None


def _checks(done_when: Iterable[Check]) -> Sequence[Check]:
    checks = [] if callable(done_when) else list(done_when)
    if callable(done_when) or not all(map(callable, checks)):
        raise UsageError("done_when must be a list of receipt(...) checks and functions.")
    for check in checks:
        if hasattr(check, "tool_options"):
            name = name_of(check)
            raise UsageError(f"done_when holds the tool {name!r}. Write receipt({name!r}).")
    return checks
