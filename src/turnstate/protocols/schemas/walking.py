"""The parts of a schema."""

import json
from collections.abc import Callable, Iterator

from turnstate.protocols.values import JSON, Object

_ONE_SCHEMA = (
    *("items", "additionalProperties", "propertyNames", "not", "contains", "if", "then", "else"),
    *("unevaluatedItems", "unevaluatedProperties"),
)
_SCHEMA_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SCHEMA_MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs")
STRUCTURE = {*_ONE_SCHEMA, *_SCHEMA_LISTS, *_SCHEMA_MAPS, "$ref"}
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
_MOST_REFERENCES_IN_A_ROW = 20


def map_children(schema: Object, change: Callable[[Object], Object]) -> Object:
    def visit(child: JSON) -> JSON:
        return change(child) if isinstance(child, dict) else child

    changed = dict(schema)
    for key, value in schema.items():
        if key in _ONE_SCHEMA:
            changed[key] = visit(value)
        elif key in _SCHEMA_LISTS and isinstance(value, list):
            changed[key] = [visit(child) for child in value]
        elif key in _SCHEMA_MAPS and isinstance(value, dict):
            changed[key] = {name: visit(child) for name, child in value.items()}
    return changed


def subschemas(schema: Object) -> Iterator[Object]:
    found = [schema]
    for current in found:
        map_children(current, lambda child: found.append(child) or child)  # type: ignore[func-returns-value]
    return iter(found)


def in_words(node: Object, keywords: Object) -> Object:
    """The node, with these keywords in its description, where a model still reads them."""
    if not keywords:
        return node
    words = json.dumps(keywords, ensure_ascii=False)
    return node | {"description": f"{node.get('description', '')} {words}".strip()}


def alternatives(node: JSON, root: Object, depth: int = 0) -> list[Object]:
    """The members of a union, through any references. Of any other schema, itself."""
    if not isinstance(node, dict) or depth > _MOST_REFERENCES_IN_A_ROW:
        return [{}]
    rest = {key: value for key, value in node.items() if key not in ("$ref", "anyOf", "oneOf")}
    members = node.get("anyOf") or node.get("oneOf")
    if "$ref" in node:
        members = [root.get("$defs", {}).get(str(node["$ref"]).removeprefix("#/$defs/"))]
    if not members:
        return [node]
    return [merged(rest, x) for member in members for x in alternatives(member, root, depth + 1)]


def merged(one: Object, other: Object) -> Object:
    """One schema with the properties of both, for a value that must fit both."""
    both = one | other
    if "properties" in one and "properties" in other:
        shared = {
            name: merged(part, other["properties"][name])
            for name, part in one["properties"].items()
            if isinstance(part, dict) and isinstance(other["properties"].get(name), dict)
        }
        both["properties"] = one["properties"] | other["properties"] | shared
    if "required" in one and "required" in other:
        both["required"] = list(dict.fromkeys([*one["required"], *other["required"]]))
    return both


def type_of(value: JSON) -> str:
    return "null" if value is None else _JSON_TYPES.get(type(value), "object")


def admits(node: Object, kind: str) -> bool:
    """Whether a value of this JSON type may fit a schema that is no union."""
    named = node.get("type") or list(map(type_of, choices_of(node)))
    kinds = [named] if isinstance(named, str) else named
    return not kinds or kind in kinds or (kind == "integer" and "number" in kinds)


def choices_of(node: Object) -> list[JSON]:
    return [node["const"]] if "const" in node else list(node.get("enum", ()))
