"""The picture of one group in full: each state, between all its ways in and all its ways out.

A neighbour is drawn again beside each state that it touches, so that no two arrows cross.
"""

from collections.abc import Sequence

from turnstate.machine.drawing.labels import (
    is_used,
    meaning_of_taken,
    meanings_of_kinds,
    node_ids,
    state_lines,
    usage_lines,
)
from turnstate.machine.drawing.picture import Arrow, Box, Picture, Style, wrapped
from turnstate.machine.graph import Edge, Graph
from turnstate.machine.spec import StateGroup

_DOC_WIDTH, _NAMES_WIDTH, _TRIGGERS_WIDTH = 26, 25, 26
_ALL = "each of these states"
_HOW_TO_READ = "A state's ways in are on its left, and its ways out on its right."


def group_in_full(graph: Graph, group: StateGroup) -> Picture:
    notes = [*filter(None, [group.doc]), _HOW_TO_READ]
    picture = Picture([], [], title=f"{graph.name}: {group.name}", is_sideways=True, notes=notes)
    picture.meanings = meanings_of_kinds(graph)
    ids, nodes = node_ids(graph), {node.name: node for node in graph.states}
    common = _common_exits(graph, group)
    for node in (nodes[name] for name in group.states):
        box = Box(ids[node.name], node.name, node.kind, state_lines(node, _DOC_WIDTH))
        box.is_current = node.is_current
        picture.boxes.append(box)
        picture.panels.append([box.id])
        if node.name == graph.initial:
            _link(picture, Box("first", "the start", "working", is_faint=True), is_source=True)
        ways_in = [edge for edge in graph.edges if edge.dest == node.name]
        ways_out = [x for x in graph.edges if x.source == node.name and x not in common]
        _add_neighbours(picture, graph, ways_in, are_sources=True)
        _add_neighbours(picture, graph, ways_out, are_sources=False)
    if common:
        picture.boxes.append(Box("all", _ALL, nodes[group.states[0]].kind))
        picture.panels.append(["all"])
        _add_neighbours(picture, graph, common, are_sources=False)
    if any(arrow.style == "taken" for arrow in picture.arrows):
        picture.strokes["taken"] = meaning_of_taken(graph)
    return picture


def _common_exits(graph: Graph, group: StateGroup) -> list[Edge]:
    """Return the edges that every state of the group has alike, and that no run has taken."""
    alike: dict[tuple[str, frozenset[str]], list[Edge]] = {}
    for edge in graph.edges:
        if edge.source in group.states and not is_used([edge]):
            alike.setdefault((edge.dest, frozenset(edge.labels)), []).append(edge)
    return [x for edges in alike.values() if len(edges) == len(group.states) > 2 for x in edges]


def _add_neighbours(
    picture: Picture, graph: Graph, edges: Sequence[Edge], *, are_sources: bool
) -> None:
    """Add a box for each neighbour. Sources of one kind that have the same triggers share one."""
    kinds: dict[str | None, str] = {node.name: node.kind for node in graph.states}
    bundles: dict[object, list[Edge]] = {}
    for edge in edges:
        alike = kinds.get(edge.source), frozenset(edge.labels), is_used([edge])
        bundles.setdefault(alike if are_sources else edge.dest, []).append(edge)
    for bundle in bundles.values():
        names = list(dict.fromkeys(x.source if are_sources else x.dest for x in bundle))
        title = "\n".join(wrapped(", ".join(x or "many states" for x in names), _NAMES_WIDTH))
        lines = [*_trigger_lines(graph, bundle[0].labels), *usage_lines(graph, bundle)]
        kind = kinds.get(names[0], "note")
        neighbour = Box(f"n{len(picture.boxes)}", title, kind, lines, is_faint=True)
        _link(picture, neighbour, "taken" if is_used(bundle) else "plain", is_source=are_sources)


def _trigger_lines(graph: Graph, labels: Sequence[str]) -> list[str]:
    has_guards = graph.is_detailed or graph.is_task
    lines = []
    for part in filter(None, labels if has_guards else [", ".join(labels)]):
        first, *others = wrapped(part, _TRIGGERS_WIDTH)
        lines += [f"on {first}", *others]
    return lines


def _link(picture: Picture, neighbour: Box, style: Style = "plain", *, is_source: bool) -> None:
    """Put a neighbour beside the state of the latest panel."""
    panel = picture.panels[-1]
    ends = (neighbour.id, panel[0]) if is_source else (panel[0], neighbour.id)
    picture.boxes.append(neighbour)
    picture.arrows.append(Arrow(*ends, style=style))
    panel.append(neighbour.id)
