"""An expression's syntax tree, for saying what it reads. Nothing is evaluated here.

The package hands the tree out only as a `cel.expr.ParsedExpr` in protobuf's wire format.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

INDEX, CHOICE = "_[_]", "_?_:_"
_TYPES = {1: "null", 2: "boolean", 3: "integer", 4: "integer", 5: "number", 6: "string"}


@dataclass(frozen=True, slots=True)
class Node:
    kind: Literal["constant", "name", "field", "has", "call", "list", "map", "loop"]
    name: str = ""
    """Of the variable, the field, the function, the loop's variable, or a constant's JSON type."""
    parts: "tuple[Node, ...]" = ()
    """A map has keys and values in turn. A loop has its range, start, test, step and result."""
    value: str | int | None = None
    """Of a constant that is a text or a whole number. Of a loop, the name of what it builds up."""


def walk(
    node: Node, bound: frozenset[object] = frozenset()
) -> Iterator[tuple[Node, frozenset[object]]]:
    """Each node, outer ones first, with the names that loops have bound there."""
    yield node, bound
    for place, part in enumerate(node.parts):
        is_inside = node.kind == "loop" and place > 1
        yield from walk(part, bound | {node.name, node.value} if is_inside else bound)


def path_text(node: Node, bound: frozenset[object]) -> str | None:
    """For a path such as `orders[args.id].total` that no loop's variable is part of."""
    parts = [path_text(part, bound) for part in node.parts]
    if None in parts:
        return None
    if node.kind == "name":
        return None if node.name in bound else node.name
    if node.kind == "constant":
        return None if node.value is None else json.dumps(node.value, ensure_ascii=False)
    if node.kind == "field":
        return f"{parts[0]}.{node.name}"
    return f"{parts[0]}[{parts[1]}]" if (node.kind, node.name) == ("call", INDEX) else None


def tree_of(serialized: bytes) -> Node:
    parsed = _fields(_fields(serialized)[2][0])
    return _node(parsed[2][0])


def _node(data: bytes) -> Node:
    number, (body,) = next(x for x in _fields(data).items() if x[0] > 2)
    fields = _fields(body)

    def text(number: int) -> str:
        return b"".join(fields[number]).decode()

    def nodes(*numbers: int) -> tuple[Node, ...]:
        return tuple(_node(part) for number in numbers for part in fields[number])

    match number:
        case 3:
            whole = int.from_bytes(fields[3][0], signed=True) if 3 in fields else None
            kind = _TYPES.get(min(fields), "")
            return Node("constant", kind, value=text(6) if 6 in fields else whole)
        case 4:
            return Node("name", text(1))
        case 5:
            return Node("has" if fields[3] else "field", text(2), nodes(1))
        case 6:
            return Node("call", text(2), nodes(1, 3))
        case 7:
            return Node("list", parts=nodes(1))
        case 8:
            entries = map(_fields, fields[2])
            return Node("map", parts=tuple(_node(x) for pair in entries for x in pair[3] + pair[4]))
    return Node("loop", text(1), nodes(2, 4, 5, 6, 7), text(3))


def _fields(message: bytes) -> defaultdict[int, list[bytes]]:
    """By field number. A whole number comes as eight bytes."""
    fields, stream = defaultdict[int, list[bytes]](list), iter(message)
    while key := _varint(stream):
        number, wire_type = divmod(key, 8)
        if wire_type == 0:
            fields[number].append(_varint(stream).to_bytes(8))
        else:
            size = _varint(stream) if wire_type == 2 else {1: 8, 5: 4}[wire_type]
            fields[number].append(bytes(next(stream) for _ in range(size)))
    return fields


def _varint(stream: Iterator[int]) -> int:
    value = 0
    for place, byte in enumerate(stream):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            break
    return value
