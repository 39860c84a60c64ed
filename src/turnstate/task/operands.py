"""Find comparisons and sums that the tools' types show to be mistakes.

CEL takes values of different types for unequal, so `!=` would let every call through.
"""

from collections.abc import Sequence

from turnstate.machine.document import suggest
from turnstate.protocols.values import Object
from turnstate.task.cel.tree import Node

Schemas = Sequence[Object]
"""What a value may be. Empty if that is not known."""

_EQUALITY = ("_==_", "_!=_")
_ORDER = ("_<_", "_<=_", "_>_", "_>=_")
_ARITHMETIC = ("_-_", "_*_", "_/_", "_%_")
_WORDS = {"string": "a text", "integer": "a number", "number": "a number", "time": "a time"}
_WORDS |= {"boolean": "true or false", "array": "a list", "object": "a map"}
_AS_TEXT = {
    "decimal": "a Decimal in a result is text. Write double(...) around it.",
    "date-time": "a time in JSON is text. Write timestamp(...) around it.",
    "date": "a date is text without a time. Write timestamp(... + 'T00:00:00Z').",
}


def kinds_of(schemas: Schemas) -> set[str]:
    """In words, and without null. Empty if they are not known."""
    named = [schema.get("type", "object") for schema in schemas]
    kinds = {kind for each in named for kind in ([each] if isinstance(each, str) else each)}
    return {_WORDS[kind] for kind in kinds & _WORDS.keys()}


def mistake_in(node: Node, operands: Sequence[Schemas]) -> str | None:
    formats = {schema.get("format") for schemas in operands for schema in schemas}
    if node.name == "timestamp":
        return _AS_TEXT["date"] if "date" in formats else None
    if node.name not in (*_EQUALITY, *_ORDER, *_ARITHMETIC, "_+_") or len(operands) != 2:
        return None
    if any(part.name == "null" for part in node.parts if part.kind == "constant"):
        return None
    left, right = map(kinds_of, operands)
    are_apart = bool(left and right and not left & right)
    if "decimal" in formats:
        return _AS_TEXT["decimal"]
    for name in formats & {"date", "date-time"}:
        if are_apart or node.name in (*_ARITHMETIC, *_ORDER * (name == "date-time")):
            return _AS_TEXT[str(name)]
    if are_apart:
        sides = " with ".join(" or ".join(sorted(kinds)) for kinds in (left, right))
        return f"{node.name.strip('_')!r} joins {sides}."
    for constant, other in zip(node.parts, reversed(operands), strict=True):
        if node.name in _EQUALITY and (mistake := unknown_choice(constant, other)):
            return mistake
    return None


def unknown_choice(constant: Node, schemas: Schemas) -> str | None:
    real = [schema for schema in schemas if schema.get("type") != "null"]
    if constant.kind != "constant" or not isinstance(constant.value, str) or not real:
        return None
    if not all(schema.keys() & {"enum", "const"} for schema in real):
        return None
    choices = [str(x) for schema in real for x in schema.get("enum", [schema.get("const")])]
    if constant.value in choices:
        return None
    return f"the value can never be {constant.value!r}. {suggest(constant.value, choices)}"
