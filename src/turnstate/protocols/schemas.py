"""JSON Schema in the dialects that providers enforce. Everything is validated locally as well."""

import json
import re
from collections.abc import Callable, Iterator

from turnstate.protocols.values import JSON, Object

_ONE_SCHEMA = ("items", "additionalProperties", "propertyNames", "not", "contains")
_SCHEMA_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs")
_MAX_INLINED_REFERENCES = 2000

_SHARED_KEYWORDS = {
    *("type", "description", "properties", "required", "additionalProperties", "items"),
    *("enum", "const", "anyOf", "default"),
}
_STRUCTURE = {*_ONE_SCHEMA, *_SCHEMA_LISTS, *_SCHEMA_MAPS, "$ref"}
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
_OPENAI_KEYWORDS = _SHARED_KEYWORDS | {
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minItems", "maxItems", "pattern", "$ref", "$defs"),
}
_LOOKAROUND = re.compile(r"\(\?|\\[1-9]")


class _Inexpressible(Exception):
    pass


def _map_children(schema: Object, change: Callable[[Object], Object]) -> Object:
    def visit(child: JSON) -> JSON:
        return change(child) if isinstance(child, dict) else child

    changed = dict(schema)
    for key, value in schema.items():
        if key in _ONE_SCHEMA:
            changed[key] = visit(value)
        elif key in _SCHEMA_LISTS:
            changed[key] = [visit(child) for child in value]
        elif key in _SCHEMA_MAPS:
            changed[key] = {name: visit(child) for name, child in value.items()}
    return changed


def subschemas(schema: Object) -> Iterator[Object]:
    found = [schema]
    for current in found:
        _map_children(current, lambda child: found.append(child) or child)  # type: ignore[func-returns-value]
    return iter(found)


def simplify(schema: Object) -> Object:
    """Inline references, which Ollama cannot follow, and drop titles, which only cost tokens.

    A reference to a schema from within itself has to stay.
    """
    definitions = schema.get("$defs", {})
    kept: list[str] = []
    budget = _MAX_INLINED_REFERENCES

    def visit(node: Object, inside: tuple[str, ...]) -> Object:
        nonlocal budget
        node = {k: v for k, v in node.items() if k not in ("title", "$defs", "discriminator")}
        name = str(node.get("$ref", "")).removeprefix("#/$defs/")
        if name in definitions:
            if name not in inside and (budget := budget - 1) >= 0:
                del node["$ref"]
                return visit(definitions[name] | node, (*inside, name))
            if name not in kept:
                kept.append(name)
        return _map_children(node, lambda child: visit(child, inside))

    simple = visit(schema, ())
    for name in kept:
        simple.setdefault("$defs", {})[name] = visit(definitions[name], (name,))
    return simple


def _strict(node: Object, keywords: set[str], require_all: bool) -> Object:
    node = dict(node)
    if "oneOf" in node and "anyOf" not in node:
        node["anyOf"] = node.pop("oneOf")
    if not node.keys() & {"type", "anyOf", "enum", "const", "$ref"}:
        raise _Inexpressible
    if node.get("type") == "array" and "items" not in node:
        raise _Inexpressible
    if node.get("type") == "object":
        if node.get("additionalProperties") or "properties" not in node:
            raise _Inexpressible
        node["additionalProperties"] = False
        if require_all:
            optional = node["properties"].keys() - node.get("required", [])
            # The model can repeat a default that it sees, but not one that a factory makes.
            if any("default" not in node["properties"][name] for name in optional):
                raise _Inexpressible
            node["required"] = list(node["properties"])
    if node.get("default", ...) is None:
        del node["default"]
    if "$ref" in node and "$ref" in keywords:
        return {"$ref": node["$ref"]}
    spelled_out = {key: node.pop(key) for key in list(node) if not _fits(key, node[key], keywords)}
    if spelled_out.keys() & _STRUCTURE:
        raise _Inexpressible
    if spelled_out:
        node["description"] = f"{node.get('description', '')} {json.dumps(spelled_out)}".strip()
    return _map_children(node, lambda child: _strict(child, keywords, require_all))


def _fits(keyword: str, value: JSON, keywords: set[str]) -> bool:
    if keyword == "format":
        return value in _FORMATS
    return keyword in keywords and not (keyword == "pattern" and _LOOKAROUND.search(value))


def strict_for_openai(schema: Object) -> Object | None:
    """The schema for OpenAI's strict mode, or None where that would change what it accepts."""
    try:
        return _strict(schema, _OPENAI_KEYWORDS, require_all=True)
    except _Inexpressible:
        return None


def strict_for_anthropic(schema: Object) -> Object | None:
    """The same for Anthropic, whose grammar has no bounds: they move into the description."""
    try:
        return _strict(schema, _SHARED_KEYWORDS, require_all=False)
    except _Inexpressible:
        return None


def openai_schema(field: str, schema: Object, is_raw: bool = False) -> Object:
    """A schema with its `strict` flag, which the two OpenAI protocols default differently."""
    strict = None if is_raw else strict_for_openai(schema)
    return {field: strict or schema, "strict": strict is not None}
