"""What a diagram shows: states, and one edge for each pair of them."""

import copy
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from typing import Any, Self

from turnstate.errors import UsageError
from turnstate.machine.document import suggest
from turnstate.machine.load import shipped_machines
from turnstate.machine.spec import (
    MAIN_GROUP,
    Caption,
    MachineSpec,
    Row,
    RuleSpec,
    StateGroup,
    is_wire,
)

TakenEdge = tuple[str, str, str]
"""Source, trigger and destination."""
StepCounts = Counter[tuple[str, str, str]]
"""By machine, source and destination."""
EVERY_WRITE, ALL_TEXT = "every write", "all text"
_LEFT_OUT_IF_EMPTY = ("rules", "facts", "normal_path", "groups", "captions", "focus", "is_task")


def counted_name(task: str) -> str:
    """Return the name under which a task file's steps are counted, apart from a shipped one's."""
    return f"task:{task}" if task in shipped_machines() else task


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
    is_optional: bool = False
    """Whether the overview shows it only if it has a caption."""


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
class RuleText:
    """A rule in its own words."""

    says: str
    otherwise: str
    """What comes of breaking it."""
    require: str = ""
    """Its expression, if `says` is not that."""

    @classmethod
    def of(cls, rule: RuleSpec) -> Self:
        if rule.about == "quote":
            return cls("The user is told what the call would do.", "needs the user's yes")
        otherwise = {"result": "else withheld", "text": "else held back"}.get(rule.about, "")
        if rule.asks_approval:
            otherwise = f"else {rule.role or 'a person'} must approve"
            if rule.within:
                otherwise += f" within {_time_text(rule.within)}"
        # `says` is the refusal, and would read as the requirement if it stood alone.
        if rule.has_own_words:
            return cls(f'if broken: "{rule.says}"', otherwise, rule.require.text)
        return cls(rule.require.text, otherwise)


def _time_text(seconds: float) -> str:
    """Write a time in the largest unit of which it has several whole ones, such as 24h."""
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds > size and seconds % size == 0:
            return f"{seconds / size:g}{unit}"
    return f"{seconds:g}s"


@dataclass
class Graph:
    name: str
    initial: str
    states: list[Node]
    edges: list[Edge]
    is_detailed: bool = False
    """Whether every state is drawn, and each edge with all its labels."""
    guarded: list[Guarded] = field(default_factory=list)
    per: str | None = None
    rules: dict[str, RuleText] = field(default_factory=dict)
    facts: dict[str, list[str]] = field(default_factory=dict)
    """For each fact, the tools that supply it."""
    normal_path: list[str] = field(default_factory=list)
    groups: list[StateGroup] = field(default_factory=list)
    captions: list[Caption] = field(default_factory=list)
    focus: StateGroup | None = None
    """The group that is drawn in full, in place of the overview."""
    is_task: bool = False

    @classmethod
    def of(cls, machine: MachineSpec, *, detail: bool = False, group: str | None = None) -> Self:
        """Return a machine's graph. Labels name the guards with `detail`, or for a task machine."""
        # Groups keep the other pictures small, so only the one with every state needs folding.
        is_folded = group is None and (detail or not machine.outline.groups)
        nodes = [
            Node(
                state.name,
                "success" if state.is_accepting else state.kind,
                state.doc,
                list(state.triggers) if machine.is_task else [],
                state.ends_like if is_folded else None,
            )
            for state in machine.states.values()
        ]
        rules = [*machine.business.rules, *machine.business.quotes]
        graph = cls(
            machine.name,
            machine.initial,
            nodes,
            _edges(machine, with_guards=detail or machine.is_task, is_folded=is_folded),
            is_detailed=detail,
            guarded=_guarded(rules),
            per=machine.business.per,
            rules={rule.name: RuleText.of(rule) for rule in rules},
            facts={
                fact.name: list(dict.fromkeys(x for source in fact.sources for x in source.tools))
                for fact in machine.business.facts
            },
            normal_path=list(machine.normal_path),
            groups=list(machine.outline.groups),
            captions=list(machine.outline.captions),
            is_task=machine.is_task,
        )
        return graph.focus_on(group)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        data = copy.deepcopy(data)
        return cls(
            data["name"],
            data["initial"],
            [Node(**x) for x in data["states"]],
            [Edge(**x) for x in data["edges"]],
            guarded=[Guarded(**x) for x in data.get("guarded", ())],
            per=data.get("per"),
            rules={name: RuleText(**x) for name, x in data.get("rules", {}).items()},
            facts=data.get("facts", {}),
            normal_path=data.get("normal_path", []),
            groups=[StateGroup(**x) for x in data.get("groups", ())],
            captions=[Caption(**x) for x in data.get("captions", ())],
            is_task=data.get("is_task", False),
        )

    def to_dict(self) -> dict[str, Any]:
        """Return JSON data. Journals keep a task file's graph, so what is empty is left out."""
        data = {key: x for key, x in asdict(self).items() if x or key not in _LEFT_OUT_IF_EMPTY}
        for edge in data["edges"]:
            if edge["count"] is None:
                del edge["count"]
            if not edge["is_optional"]:
                del edge["is_optional"]
        return data

    @property
    def all_groups(self) -> list[StateGroup]:
        """The declared groups, after one for the states that are in none."""
        grouped = {name for group in self.groups for name in group.states}
        others = [node.name for node in self.states if node.name not in grouped]
        main = StateGroup(MAIN_GROUP, "The states that are in no group.", others)
        return [main, *self.groups] if others else self.groups

    def focus_on(self, name: str | None) -> Self:
        if name is not None:
            groups = {group.name: group for group in self.all_groups}
            if name not in groups:
                raise UsageError(f"{self.name!r} has no group {name!r}. {suggest(name, groups)}")
            self.focus = groups[name]
        return self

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
        name = counted_name(self.name) if self.is_task else self.name
        declared = {node.name for node in self.states}
        edges = {(edge.source, edge.dest): edge for edge in self.edges}
        nodes = {node.name: node for node in self.states}
        for edge in self.edges:
            edge.count = 0
        for (machine, source, dest), count in sorted(counts.items()):
            # A step between two states that it does not have was taken in a namesake.
            if machine != name or declared.isdisjoint([source, dest]):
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
        return replace(self, states=nodes, edges=edges, groups=[])


def _edges(machine: MachineSpec, *, with_guards: bool, is_folded: bool) -> list[Edge]:
    """Merge the rows. With `is_folded`, edges that many states have are there only once."""
    normal = set(pairwise(machine.normal_path))
    edges: dict[tuple[str | None, str], Edge] = {}
    # The plainest rows lead, since a label may have to be shortened.
    for row in sorted(machine.rows, key=_plainness):
        if row.dest:
            is_final = machine.states[row.dest].kind == "final"
            is_shared = is_final and not {row.trigger, row.dest}.isdisjoint(machine.folded)
            pair = (None if is_shared and is_folded else row.source, row.dest)
            edge = edges.setdefault(pair, Edge(*pair, is_normal=pair in normal))
            edge.is_optional |= row.place.file in machine.outline.selective_files
            label = row.label if with_guards else row.trigger_label
            if label not in edge.labels:
                edge.labels.append(label)
    for source, dest in list(edges) if is_folded else ():
        like = machine.states[source].ends_like if source else None
        if like and source != dest and (like, dest) in edges:
            del edges[source, dest]
    order = {name: number for number, name in enumerate([*machine.states, None])}
    return sorted(edges.values(), key=lambda edge: (order[edge.source], order[edge.dest]))


def _plainness(row: Row) -> tuple[bool, bool, bool, int]:
    return row.is_veto, row.is_guarded, is_wire(row.trigger), row.place.line


def _guarded(rules: Iterable[RuleSpec]) -> list[Guarded]:
    guarded: dict[str, Guarded] = {}
    for rule in rules:
        for tool in rule.tools or [EVERY_WRITE if rule.covers_writes else ALL_TEXT]:
            guarded.setdefault(tool, Guarded(tool, [])).rules.append(rule.name)
            if rule.asks_approval or rule.about == "quote":
                guarded[tool].approvals.append(rule.name)
    return list(guarded.values())
