"""What the Machines page shows: one machine, whole or one group of it, with a store's counts."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

from turnstate.agent import Agent
from turnstate.errors import UnknownRun
from turnstate.machine.firing import Machine
from turnstate.machine.graph import Edge, Graph, StepCounts, counted_name
from turnstate.protocols import PROTOCOLS
from turnstate.reporting.replay import picture_of
from turnstate.run.machines import load_machine
from turnstate.store.base import Store

_UNCOUNTED = "line"
"""A store fires this machine, and no journal records its steps."""


@dataclass(frozen=True)
class MachineView:
    name: str
    machine: Machine
    graph: Graph
    picture: str
    edges: list[Edge]
    """Those of the group, or else all, with their guards. The most used come first."""
    is_counted: bool


class Machines:
    def __init__(self, store: Store, agent: Agent[Any] | None) -> None:
        plans = [each.plan for each in agent._runtime.everyone()] if agent else []
        tasks = [task.machine for plan in plans if plan.policy for task in plan.policy.tasks]
        shipped = map(load_machine, [*PROTOCOLS, "call", "line"])
        self.by_name: dict[str, Machine] = {}
        for machine in [*(plan.machine for plan in plans), *tasks, *shipped]:
            spec = machine.spec
            self.by_name.setdefault(counted_name(spec.name) if spec.is_task else spec.name, machine)
        self._store = store
        self._counted: tuple[float, StepCounts] | None = None
        self._counting = asyncio.Lock()

    async def view(self, name: str | None, group: str | None) -> MachineView:
        """Draw the named machine, or else the first that the store's runs have used."""
        counts = await self._counts()
        used = {machine for machine, _, _ in counts}
        name = name or min(self.by_name, key=lambda each: each not in used)
        if (machine := self.by_name.get(name)) is None:
            raise UnknownRun(f"There is no machine {name!r} here.")
        graph = Graph.of(machine.spec, group=group)
        detailed = Graph.of(machine.spec, group=group, detail=True)
        if is_counted := name != _UNCOUNTED:
            graph.mark_counts(counts)
            detailed.mark_counts(counts)
        edges = sorted(detailed.edges, key=lambda edge: -(edge.count or 0))
        if graph.focus:
            edges = [x for x in edges if not {x.source, x.dest}.isdisjoint(graph.focus.states)]
        return MachineView(name, machine, graph, picture_of("machine", graph), edges, is_counted)

    async def _counts(self) -> StepCounts:
        """Return the edges' counts, which are kept for ten times as long as counting took."""
        async with self._counting:
            if self._counted is None or (now := time.monotonic()) > self._counted[0]:
                began, counts = time.monotonic(), await self._store.count_steps()
                self._counted = (now := time.monotonic()) + 10 * (now - began), counts
            return self._counted[1]
