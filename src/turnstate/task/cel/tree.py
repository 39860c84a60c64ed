"""An expression's syntax tree. The evaluator and every check read this one tree."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

INDEX, CHOICE, AND, OR = "_[_]", "_?_:_", "_&&_", "_||_"
USER_SAID = "user_said"
"""A function that reads the conversation, and so counts as a variable too."""


@dataclass(frozen=True, slots=True)
class Node:
    kind: Literal["constant", "name", "field", "has", "call", "list", "map", "loop"]
    name: str = ""
    """Of the variable, the field, the function or the loop's macro, or a constant's JSON type.

    Operators have CEL's own names, such as `_+_`, `!_` and `@in`.
    """
    parts: "tuple[Node, ...]" = ()
    """A method's receiver comes first, as does what a loop runs over. A map's keys and values
    stand in turn. `&&` and `||` may have more than two."""
    value: Any = None
    """A constant's value, or the name of a loop's variable."""


def parts_of(node: Node, bound: frozenset[str]) -> Iterator[tuple[Node, frozenset[str]]]:
    """Yield the node's parts, each with the names that loops have bound there."""
    for place, part in enumerate(node.parts):
        yield part, bound | {node.value} if node.kind == "loop" and place else bound


def walk(node: Node, bound: frozenset[str] = frozenset()) -> Iterator[tuple[Node, frozenset[str]]]:
    """Yield each node, outer ones first, with the names that loops have bound there."""
    yield node, bound
    for part, inside in parts_of(node, bound):
        yield from walk(part, inside)


def free_names(node: Node) -> frozenset[str]:
    """Return the variables that the node reads and does not bind itself."""
    return frozenset(
        x.name
        for x, bound in walk(node)
        if (x.kind == "name" and x.name not in bound) or (x.kind, x.name) == ("call", USER_SAID)
    )


def path_text(node: Node, bound: frozenset[str]) -> str | None:
    """Write out a path such as `orders[args.id].total`, if no loop's variable is part of it."""
    if node.kind == "name":
        return None if node.name in bound else node.name
    if node.kind == "constant":
        is_key = node.name in ("string", "integer")
        return json.dumps(node.value, ensure_ascii=False) if is_key else None
    if node.kind != "field" and node.name != INDEX:
        return None
    parts = [path_text(part, bound) for part in node.parts]
    if None in parts:
        return None
    return f"{parts[0]}.{node.name}" if node.kind == "field" else f"{parts[0]}[{parts[1]}]"
