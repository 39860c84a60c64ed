"""What all runs of one agent share, and what has to be found out before each of them."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from types import NoneType
from typing import TYPE_CHECKING, Any

from turnstate.driver.backoff import Backoff, WaitStrategy
from turnstate.errors import UsageError
from turnstate.protocols import PROTOCOLS
from turnstate.protocols.model_spec import ModelSpec
from turnstate.protocols.values import clean_text
from turnstate.run.answer.acceptance import ReceiptCheck
from turnstate.run.machines import load_machine
from turnstate.run.plan import Hook, Plan, Summarise
from turnstate.run.state import Run
from turnstate.store.base import Store
from turnstate.store.memory.store import MemoryStore
from turnstate.store.summaries import RunSummary
from turnstate.support.advice import Advice, advised
from turnstate.support.logs import warn
from turnstate.support.threads import in_thread
from turnstate.task.typecheck import named_tools
from turnstate.tools import invocation
from turnstate.tools.base import SourceUnavailable, Tool
from turnstate.tools.runner import ToolRunner
from turnstate.tools.signature import admits_none
from turnstate.tools.toolbox import AllTools, Toolbox
from turnstate.transport.endpoint import Endpoint
from turnstate.transport.prices import Price, find_price

if TYPE_CHECKING:
    from turnstate.transport.connection import CannotSend, Connection


DepsFor = Callable[[RunSummary], Awaitable[Any]]


@dataclass(frozen=True)
class Prepared:
    runtime: "Runtime"
    plan: Plan
    connection: "Connection | CannotSend"
    price: Price | None = None


@dataclass(frozen=True)
class Runtime:
    plan: Plan
    """With the local tools alone, and nothing known of the server."""
    toolbox: Toolbox
    endpoint: Endpoint | None
    store: Store
    instructions: Callable[[Any], Any] | None = None
    trace_content: bool = False
    backoff: WaitStrategy | None = None
    inner: "Mapping[str, Runtime]" = field(default_factory=dict)
    """The agents among its tools, by the tool's name."""
    flaw: str | None = None
    """Why it cannot be a run's first agent. It may still be handed a conversation."""
    fallbacks: "Sequence[Runtime]" = ()
    """The same agent on each of its other models."""
    team: "Mapping[str, Runtime]" = field(default_factory=dict)
    """The agents to which it can hand a conversation, by name, under its limits and checks."""
    outer_hooks: Sequence[Hook] = ()
    """Those of the runs around this one."""
    launch_id: str | None = None
    """How the agent was started. It is stored with each run, as `Started.label`."""
    deps_for: DepsFor | None = None
    is_unattended: bool = False
    """No caller is there to get an exception, so instructions that keep failing end the run."""
    is_summariser: bool = False
    with_tools: Callable[[Plan, Mapping[str, Tool]], Plan] = lambda plan, _: plan
    tools: ToolRunner = field(default_factory=ToolRunner)
    _found: dict[str, Plan] = field(default_factory=dict)
    _prices: dict[str, Price | None] = field(default_factory=dict)
    _summarisers: "dict[int, Runtime]" = field(default_factory=dict)

    def variant(self, **changes: Any) -> "Runtime":
        """Return a copy for another plan, without what was found out for this one."""
        return replace(self, **changes, _found={}, _prices={}, _summarisers={})

    def everyone(self) -> "Iterator[Runtime]":
        """Yield each agent that may work on one of its runs, once for each model."""
        for agent in [self, *self.team.values()]:
            yield from [agent, *agent.fallbacks]
            for place, strategy in enumerate(agent.plan.compaction):
                if isinstance(strategy, Summarise) and strategy.parts:
                    yield agent.summariser(place)
            for inner in agent.inner.values():
                yield from inner.everyone()

    def at_each_depth(self, depth: int = 0) -> "Iterator[tuple[int, Runtime]]":
        """Yield each agent that may make calls, with the number of runs that are around its own."""
        for agent in [self, *self.team.values()]:
            yield depth, agent
            for inner in agent.inner.values():
                yield from inner.at_each_depth(depth + 1)

    def summariser(self, place: int) -> "Runtime":
        """Return an agent with no tools, whose runs leave nothing in a store, trace or server."""
        if place not in self._summarisers:
            strategy = self.plan.compaction[place]
            assert isinstance(strategy, Summarise)
            model, endpoint = strategy.parts or (self.plan.model, self.endpoint)
            plan = Plan(
                model.for_plain_text(),
                load_machine(model.protocol.name),
                self.plan.call_machine,
                instructions=clean_text(strategy.instructions),
                limits=self.plan.limits.for_one_answer(),
            )
            toolbox = Toolbox((), model.protocol)
            self._summarisers[place] = Runtime(
                plan, toolbox, endpoint, MemoryStore(), backoff=self.backoff, is_summariser=True
            )
        return self._summarisers[place]

    def require_sound(self) -> None:
        if self.flaw:
            raise UsageError(self.flaw)

    def serving(self, run: Run) -> "Runtime":
        """Return the agent and model whose turn it is. A deploy may have changed the models."""
        holder, rank = run.next_agent_and_rank
        agent = self.team.get(holder or "", self)
        models = [agent, *agent.fallbacks]
        chosen = models[min(rank, len(models) - 1)]
        if run.is_bound_to_protocol:
            fitting = (x for x in [chosen, *models] if x.plan.protocol.name == run.origin.protocol)
            chosen = next(fitting, chosen)
        return self._sharing_with(chosen)

    def held_by(self, holder: str | None) -> "Runtime":
        return self._sharing_with(self.team.get(holder or "", self))

    def _sharing_with(self, other: "Runtime") -> "Runtime":
        if other is self:
            return self
        return replace(other, store=self.store, tools=self.tools, is_unattended=self.is_unattended)

    def standing_in_for(self, run: Run) -> "Runtime":
        """Return an agent that can cancel a run whose own agent is not at hand."""
        protocol = PROTOCOLS[run.origin.protocol]
        model, toolbox = ModelSpec(protocol, run.origin.model), Toolbox((), protocol)
        plan = Plan(model, load_machine(protocol.name), self.plan.call_machine)
        return Runtime(plan, toolbox, None, self.store, trace_content=self.trace_content)

    async def deps_of(self, run_id: str) -> Any:
        """Return what `deps_for` makes of the run, or of the outermost one around it."""
        assert self.deps_for
        summary = await self.store.summary(run_id)
        while summary.parent:
            summary = await self.store.summary(summary.parent)
        try:
            async with asyncio.timeout(self.plan.limits.seconds):
                return await self.deps_for(summary)
        except SystemExit as error:
            # Raised as it is, it would end the event loop, with all its other runs.
            raise RuntimeError("deps_for raised SystemExit.") from error
        except Exception as error:
            error.add_note(f"deps_for raised this for run {summary.run_id!r}.")
            raise

    def needs_deps_for(self, run: Run) -> bool:
        """Return whether the run had deps, and something here can read them."""
        # A journal of format 1 does not say, so there the tools' types have to.
        needs_them = Runtime._reads_deps if run.requirements else Runtime.always_needs_deps
        return (not run.requirements or run.requirements.has_deps) and any(
            map(needs_them, self.everyone())
        )

    def require_deps(self, run: Run) -> None:
        """Refuse to go on without the run's deps, which would spend its approvals on failures."""
        if self.needs_deps_for(run):
            known = f"Run {run.id!r} needs the deps that it had before. Nothing was changed."
            remedy = Advice(
                "Pass deps= again, or have deps_for= return them.",
                shell="Pass --deps again, or give the agent a deps_for.",
                page="Start the console with --deps-for, or give the agent a deps_for.",
            )
            raise advised(UsageError(known), remedy)

    def may_read_deps(self) -> bool:
        return any(map(Runtime._reads_deps, self.everyone()))

    def _deps_types(self) -> list[Any]:
        return [kind for tool in self.toolbox.local.values() for kind in tool.deps_types]

    def _reads_deps(self) -> bool:
        return (
            self.instructions is not None
            or any(kind is not NoneType for kind in self._deps_types())
            or any(not isinstance(check, ReceiptCheck) for check in self.plan.done_when)
            or any(not isinstance(check, ReceiptCheck) for check in self.plan.team.active_checks)
            or any(hook.may_read_deps and hook.point != "on_prompt" for hook in self.plan.hooks.all)
        )

    def always_needs_deps(self) -> bool:
        return not all(map(admits_none, self._deps_types()))

    async def for_stopping(self) -> Prepared:
        """Prepare enough to record and to cancel, and start no tool server."""
        connection = await self._connect()
        return Prepared(self, self._found.get(connection.public_url, self.plan), connection)

    async def connected(self) -> Prepared:
        """Do the part of a run's preparation that is turnstate's own, and so cannot hang."""
        connection = await self._connect()
        if self.plan.limits.cost is not None:
            await self.require_prices()
        url = connection.public_url
        if url not in self._found and not self.toolbox.sources:
            self._found[url] = self.plan.on_route(connection.route)
        return Prepared(
            self, self._found.get(url, self.plan), connection, await self._price_at(url)
        )

    def is_complete(self, prepared: Prepared) -> bool:
        is_fixed = self.instructions is None and not self.toolbox.sources
        return is_fixed and prepared.plan is not self.plan

    async def with_all_tools(self, prepared: Prepared) -> Prepared:
        """Add the tools that the servers have now, or raise `SourceUnavailable`."""
        if not self.toolbox.sources:
            return prepared
        url, tools = prepared.connection.public_url, await self.toolbox.all_tools()
        if (plan := self._found.get(url)) is None or plan.tools is not tools:
            require_needed_tools(self.plan, tools)
            plan = self.with_tools(self.plan, tools)
            self._found[url] = plan = plan.on_route(prepared.connection.route)
        return replace(prepared, plan=plan)

    async def completed(self, prepared: Prepared, deps: Any, run: Run | None) -> Prepared:
        """Do the part that waits for the user's servers and code. A new run passes None."""
        from turnstate.transport.connection import CannotSend

        try:
            prepared = await self.with_all_tools(prepared)
        except SourceUnavailable as error:
            if run:
                raise
            return Prepared(
                self, self.plan, CannotSend(str(error), "Check its command or its URL.")
            )
        # A run that is being stopped sends no more requests.
        if self.instructions is None or (run and run.stopping):
            return prepared
        limits = self.plan.limits
        backoff = Backoff(limits.backoff_seconds, self.backoff)
        for retry in range(limits.retries + 1):
            if retry:
                await asyncio.sleep(backoff.seconds(retry, "the instructions failed"))
            try:
                instructions = await _evaluated(self.instructions, deps)
            except Exception as error:
                if not self.is_unattended:
                    raise
                warn("instructions_failed", error)
                cause = f"the instructions function failed with {type(error).__name__}"
            else:
                return replace(prepared, plan=replace(prepared.plan, instructions=instructions))
        return replace(prepared, connection=CannotSend(cause, "The turnstate logger says where."))

    async def require_prices(self) -> None:
        for each in self.everyone():
            if await each._price_at((await each._connect()).public_url) is None:
                raise UsageError(
                    "Limits.cost cannot be enforced: no price is known for "
                    f"{each.plan.model.name!r}. Use Limits.total_tokens, or upgrade genai-prices."
                )

    async def connections(self, protocol: str) -> "list[Connection]":
        """Return the connections of this agent, and of those that work with it, on a protocol."""
        from turnstate.transport.connection import Connection

        found = [await x._connect() for x in self.everyone() if x.plan.protocol.name == protocol]
        return [each for each in dict.fromkeys(found) if isinstance(each, Connection)]

    async def _connect(self) -> "Connection | CannotSend":
        """Return the connection, or the reason not to send, which the run's outcome tells."""
        from turnstate.transport.connection import CannotSend

        if self.endpoint is None:
            return CannotSend("the run's own agent is not at hand", "Resume it with that agent.")
        try:
            return await self.endpoint.connection()
        except CannotSend as obstacle:
            return obstacle

    async def _price_at(self, url: str) -> Price | None:
        if url not in self._prices:
            plan = self.plan
            self._prices[url] = await in_thread(
                find_price, plan.protocol.name, plan.model.name, url
            )
        return self._prices[url]


def require_needed_tools(plan: Plan, tools: AllTools) -> None:
    """Raise if a server's tool that the task depends on cannot be used."""
    checks = (check for check in plan.done_when if isinstance(check, ReceiptCheck))
    tools.require_usable((check.tool for check in checks), "done_when")
    for name, place in named_tools(plan.policy) if plan.policy else ():
        tools.require_usable([name], f"{place}: the task")


async def _evaluated(instructions: Callable[[Any], Any], deps: Any) -> str:
    ending = await invocation.call(partial(instructions, deps))
    if isinstance(error := ending.exception, Exception):
        raise error
    if error:
        # Raised as it is, SystemExit would end the event loop, with all its other runs.
        raise UsageError(f"The instructions function raised {type(error).__name__}.") from error
    if not isinstance(ending.value, str):
        raise UsageError("The instructions function must return a string.")
    return clean_text(ending.value)
