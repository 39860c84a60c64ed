"""What a diagram shows: states, and one edge for each pair of them."""

import copy
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from typing import Any, Self

from turnstate.machine.spec import MachineSpec

TakenEdge = tuple[str, str, str]
"""Source, trigger and destination."""
StepCounts = Counter[tuple[str, str, str]]
"""By machine, source and destination."""


@dataclass
class Node:
    name: str
    kind: str
    """working, waiting, final, or success for a state that means that all is done."""
    doc: str = ""
    tools: list[str] = field(default_factory=list)
    ends_like: str | None = None
    """A state whose edges this one has too. They are drawn once."""
    is_visited: bool = False
    is_current: bool = False
    keys: list[str] = field(default_factory=list)
    """The copies of a machine with `per` that are in this state."""


@dataclass
class Edge:
    source: str | None
    """None for an edge that is folded, because many states have it."""
    dest: str
    labels: list[str] = field(default_factory=list)
    is_normal: bool = False
    steps: list[int] = field(default_factory=list)
    """At which points of its path a run took this edge, counting from 1."""
    taken_by: list[str] = field(default_factory=list)
    count: int | None = None
    """How often a store's runs took it, if that is shown."""


@dataclass
class Guarded:
    """A tool, and the rules that guard it."""

    tool: str
    rules: list[str]
    approvals: list[str] = field(default_factory=list)
    """Those of them that a person can overrule."""
    broken: list[str] = field(default_factory=list)
    """Those of them that a call of the run broke."""


@dataclass
class Graph:
    name: str
    initial: str
    states: list[Node]
    edges: list[Edge]
    is_detailed: bool = False
    """Whether an edge is drawn with all its labels, and not only the first few."""
    guarded: list[Guarded] = field(default_factory=list)
    per: str | None = None

    @classmethod
    def of(cls, machine: MachineSpec, *, detail: bool = False) -> Self:
        """Return a machine's graph. Labels name the guards with `detail`, or for a task machine."""
        normal = set(pairwise(machine.normal_path))
        edges: dict[tuple[str | None, str], Edge] = {}
        # The plainest rows lead, since a label may have to be shortened.
        for row in sorted(
            machine.rows, key=lambda row: (row.is_veto, row.is_guarded, len(row.trigger))
        ):
            if row.dest:
                is_final = machine.states[row.dest].kind == "final"
                is_shared = is_final and not {row.trigger, row.dest}.isdisjoint(machine.folded)
                pair = (None if is_shared else row.source, row.dest)
                edge = edges.setdefault(pair, Edge(*pair, is_normal=pair in normal))
                label = row.label if detail or machine.is_task else row.trigger_label
                if label not in edge.labels:
                    edge.labels.append(label)
        for source, dest in list(edges):
            like = machine.states[source].ends_like if source else None
            if like and source != dest and (like, dest) in edges:
                del edges[source, dest]
        nodes = [
            Node(
                state.name,
                "success" if state.is_accepting else state.kind,
                state.doc,
                list(state.triggers) if machine.is_task else [],
                state.ends_like,
            )
            for state in machine.states.values()
        ]
        order = {name: number for number, name in enumerate([*machine.states, None])}
        pairs = sorted(edges, key=lambda pair: (order[pair[0]], order[pair[1]]))
        guarded: dict[str, Guarded] = {}
        for rule in [*machine.business.rules, *machine.business.quotes]:
            for tool in rule.tools or ["every write" if rule.covers_writes else "all text"]:
                guarded.setdefault(tool, Guarded(tool, [])).rules.append(rule.name)
                if rule.asks_approval or rule.about == "quote":
                    guarded[tool].approvals.append(rule.name)
        return cls(
            machine.name,
            machine.initial,
            nodes,
            [edges[pair] for pair in pairs],
            is_detailed=detail,
            guarded=list(guarded.values()),
            per=machine.business.per,
        )

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        data = copy.deepcopy(data)
        nodes, edges = [Node(**x) for x in data["states"]], [Edge(**x) for x in data["edges"]]
        guarded = [Guarded(**x) for x in data.get("guarded", ())]
        return cls(data["name"], data["initial"], nodes, edges, False, guarded, data.get("per"))

    def to_dict(self) -> dict[str, Any]:
        data = asdict(self)
        for edge in (edge for edge in data["edges"] if edge["count"] is None):
            del edge["count"]
        return data

    @property
    def has_path(self) -> bool:
        return any(node.is_current for node in self.states)

    def mark_path(self, steps: Iterable[TakenEdge], current: str | None, key: str = "") -> Self:
        """Mark a run's path, and add what an older or an extended machine had on it.

        For a machine with `per`, it is called for each `key`.
        """
        nodes = {node.name: node for node in self.states}
        edges = {(edge.source, edge.dest): edge for edge in self.edges}
        visited = [current] if current else []
        for number, (source, trigger, dest) in enumerate(steps, 1):
            edge = edges.setdefault((source, dest), Edge(source, dest, [trigger]))
            label = f"{key}: #{number} {trigger}" if key else trigger
            edge.steps.append(number)
            if label not in edge.taken_by:
                edge.taken_by.append(label)
            visited += [source, dest]
        for name in visited:
            nodes.setdefault(name, Node(name, "final")).is_visited = True
        if current:
            nodes[current].is_current = True
            if key:
                nodes[current].keys.append(key)
        self.states, self.edges = list(nodes.values()), list(edges.values())
        return self

    def mark_counts(self, counts: StepCounts) -> Self:
        """Put counts on the edges. A step that is drawn as another edge counts there."""
        edges = {(edge.source, edge.dest): edge for edge in self.edges}
        nodes = {node.name: node for node in self.states}
        for edge in self.edges:
            edge.count = 0
        for (machine, source, dest), count in sorted(counts.items()):
            if machine != self.name:
                continue
            like = nodes.setdefault(source, Node(source, "working")).ends_like
            nodes.setdefault(dest, Node(dest, "final"))
            drawn = (edges.get((each, dest)) for each in (source, like or source, None))
            edge = next(filter(None, drawn), None) or Edge(source, dest)
            edge.count, edges[edge.source, dest] = (edge.count or 0) + count, edge
        self.states, self.edges = list(nodes.values()), list(edges.values())
        return self

    def only_path(self) -> "Graph":
        """Return the path, with the normal one around it for comparison."""
        edges = [edge for edge in self.edges if edge.steps or edge.is_normal]
        names = {self.initial, *(name for edge in edges for name in (edge.source, edge.dest))}
        nodes = [node for node in self.states if node.name in names or node.is_visited]
        return Graph(self.name, self.initial, nodes, edges)
