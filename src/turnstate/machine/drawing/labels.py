"""The words for a state and for an edge, which all pictures share."""

from collections.abc import Sequence

from turnstate.machine.drawing.picture import times, wrapped
from turnstate.machine.graph import Edge, Graph, Node

_MOST_NUMBERS, _MOST_KEYS = 6, 8


def node_ids(graph: Graph) -> dict[str | None, str]:
    names = [*(node.name for node in graph.states), None]
    return {name: f"s{number}" for number, name in enumerate(names)}


def first_few(words: Sequence[str], most: int) -> list[str]:
    # "and 1 more" would take as much room as the word itself.
    if len(words) <= most + 1:
        return list(words)
    return [*words[:most], f"and {len(words) - most} more"]


def state_lines(node: Node, width: int) -> list[str]:
    """Return what a state's box says below its name."""
    parts = [node.doc]
    if node.ends_like:
        parts.append(f"(ends like {node.ends_like})")
    if node.tools:
        parts.append(f"tools: {', '.join(node.tools)}")
    if node.keys:
        parts.append(f"now here: {', '.join(first_few(node.keys, _MOST_KEYS))}")
    return [line for part in parts for line in wrapped(part, width)]


def usage_lines(graph: Graph, edges: Sequence[Edge]) -> list[str]:
    """Return how often a store's runs took the edges, or at which steps one run did."""
    if count := sum(edge.count or 0 for edge in edges):
        return [times(count)]
    # With a copy for each key, the labels have the numbers.
    if graph.per or not (steps := sorted(step for edge in edges for step in edge.steps)):
        return []
    numbers = ", ".join(map(str, steps[:_MOST_NUMBERS]))
    return [f"#{numbers}, …" if len(steps) > _MOST_NUMBERS else f"#{numbers}"]


def is_used(edges: Sequence[Edge]) -> bool:
    return any(edge.steps or edge.count for edge in edges)


def meanings_of_kinds(graph: Graph) -> dict[str, str]:
    if graph.is_task:
        unfinished = {"working": "task not done", "waiting": "waits"}
        return unfinished | {"success": "the task may end here", "final": "no way on"}
    return {"working": "at work", "waiting": "waits", "success": "done", "final": "other ending"}


def meaning_of_taken(graph: Graph) -> str:
    return "taken, at step #" if graph.has_path else "taken by runs"
