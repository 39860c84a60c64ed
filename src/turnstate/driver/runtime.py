"""What all runs of one agent share, and what has to be found out before each of them."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from turnstate.errors import UsageError
from turnstate.protocols.values import clean_text
from turnstate.run.plan import Plan
from turnstate.store.base import Store
from turnstate.tools import invocation
from turnstate.tools.base import Tool
from turnstate.tools.runner import ToolRunner
from turnstate.tools.toolbox import SourceUnavailable, Toolbox
from turnstate.transport.endpoint import Endpoint
from turnstate.transport.prices import Price, find_price

if TYPE_CHECKING:
    from turnstate.driver.session import Session
    from turnstate.transport.connection import CannotSend, Connection


@dataclass(frozen=True)
class Prepared:
    plan: Plan
    connection: "Connection | CannotSend"
    price: Price | None = None


@dataclass(frozen=True)
class Runtime:
    make_plan: Callable[[Mapping[str, Tool]], Plan]
    plan: Plan
    """With the local tools alone, and nothing known of the server."""
    toolbox: Toolbox
    instructions: Callable[[Any], Any] | None
    endpoint: Endpoint
    store: Store
    name: str | None
    trace_content: bool
    label: str | None = None
    tools: ToolRunner = field(default_factory=ToolRunner)
    live: dict[str, "Session"] = field(default_factory=dict)
    """The runs that are being driven right now."""
    recording_late: set[str] = field(default_factory=set)
    """Runs that are held for a moment, only to take down a late result."""
    _found: dict[str, tuple[Plan, Price | None]] = field(default_factory=dict)

    async def for_stopping(self) -> Prepared:
        """Enough to record and to cancel. No tool server is started for that."""
        connection = await self._connect()
        plan, _ = self._found.get(connection.public_url, (self.plan, None))
        return Prepared(plan, connection)

    async def for_working(self, deps: Any, *, is_new: bool) -> Prepared:
        from turnstate.transport.connection import CannotSend

        connection = await self._connect()
        try:
            plan, price = await self._find(connection)
        except SourceUnavailable as error:
            if not is_new:
                raise
            return Prepared(self.plan, CannotSend(str(error), "Check its command or its URL."))
        if plan.limits.cost is not None:
            await self.require_prices()
        if self.instructions:
            plan = replace(plan, instructions=await _evaluated(self.instructions, deps))
        return Prepared(plan, connection, price)

    async def require_prices(self) -> None:
        plan, price = await self._find(await self._connect())
        if price is None:
            raise UsageError(
                f"Limits.cost cannot be enforced: no price is known for {plan.model!r}. "
                "Use Limits.total_tokens, or upgrade genai-prices."
            )
        for tool in self.toolbox.local.values():
            if isinstance(inner := getattr(tool, "runtime", None), Runtime):
                await inner.require_prices()

    async def _connect(self) -> "Connection | CannotSend":
        """A missing key is told by the run's outcome, like any other reason not to send."""
        from turnstate.transport.connection import CannotSend

        try:
            return await self.endpoint.connection()
        except CannotSend as obstacle:
            return obstacle

    async def _find(self, connection: "Connection | CannotSend") -> tuple[Plan, Price | None]:
        if (url := connection.public_url) not in self._found:
            plan = (
                self.make_plan(await self.toolbox.all_tools())
                if self.toolbox.sources
                else self.plan
            )
            price = await asyncio.to_thread(find_price, plan.protocol.name, plan.model, url)
            self._found.setdefault(url, (replace(plan, route=connection.route), price))
        return self._found[url]


async def _evaluated(instructions: Callable[[Any], Any], deps: Any) -> str:
    ending = await invocation.call(partial(instructions, deps))
    if ending.exception:
        raise ending.exception
    if not isinstance(ending.value, str):
        raise UsageError("The instructions function must return a string.")
    return clean_text(ending.value)
