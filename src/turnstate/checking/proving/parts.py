"""The part of a policy that a question depends on, so that the rest costs it nothing."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from turnstate.checking.proving.conversation import Business
from turnstate.checking.tools import KnownTool
from turnstate.machine.spec import About
from turnstate.task.definitions import BoundExpression
from turnstate.task.policy import Policy

_ABOUT_A_CALL: tuple[About, ...] = "call", "quote", "result"


@dataclass(frozen=True)
class Part:
    """Some facts and machines, with every tool that can change one of them.

    A proof rests on that alone. If it lacks a table that matters, the proof is only not found.
    """

    tables: frozenset[object]
    tools: tuple[KnownTool, ...]


class Parts:
    def __init__(self, business: Business) -> None:
        self._business = business
        self._changed = {tool: {*self._changed_by(tool)} for tool in business.informing}
        self._needed = {name: {*self._needed_by(name)} for name in business.signatures.values()}

    def around(self, tables: Iterable[object], tools: Iterable[KnownTool] = ()) -> Part:
        """Return the least part that has these tables, and those that the tools change."""
        found = [*tables, *(name for tool in tools for name in self._changed.get(tool, ()))]
        kept: set[object] = set()
        for name in (name for name in found if name not in kept):
            kept.add(name)
            found += self._needed[name]
        # To have been called is then a change too.
        is_any_read = "shown" in self._business.variables
        changing = (tool for tool, names in self._changed.items() if is_any_read or names & kept)
        return Part(frozenset(kept), tuple(changing))

    def deciding_reach(self, tool: KnownTool | None) -> Iterator[object]:
        """Yield the tables that say whether the inner agents which have the tool may be called."""
        for agent in tool.inside if tool else ():
            yield from self._ruling_on(self._business.tools[agent.name])

    def _changed_by(self, tool: KnownTool) -> Iterator[object]:
        business = self._business
        for governor in business.governors:
            sources = governor.policy.sources_for(tool.names)
            yield from (business.signatures[fact] for _, fact, _ in sources)
        yield from (name for name, (_, _, x) in business.machines.items() if tool in x.branches)

    def _needed_by(self, name: object) -> Iterator[object]:
        """Yield the tables that have a say in how this one changes."""
        business = self._business
        if name in business.facts:
            governor, fact = business.facts[name]
            yield from self._read_by(fact.bounds, governor.policy)
        elif name in business.machines:
            governor, file, _ = business.machines[name]
            yield from self._read_by(file.conditions.values(), governor.policy)
        for tool in (tool for tool, names in self._changed.items() if name in names):
            yield from self._ruling_on(tool)

    def _ruling_on(self, tool: KnownTool) -> Iterator[object]:
        yield from self.deciding_reach(tool)
        for policy in (governor.policy for governor in self._business.governors):
            for about in _ABOUT_A_CALL:
                rules = policy.rules_for(about, tool.names, is_write=tool.is_write)
                yield from self._read_by((rule.require for _, _, rule in rules), policy)
            for task in policy.tasks:
                if task.governs(task.name_for(tool.names), is_inner=False):
                    yield self._business.signatures[task]

    def _read_by(self, bounds: Iterable[BoundExpression], policy: Policy) -> Iterator[object]:
        for bound in bounds:
            machines = policy.tasks if "states" in bound.variables else ()
            yield from (self._business.signatures[each] for each in [*bound.facts, *machines])
