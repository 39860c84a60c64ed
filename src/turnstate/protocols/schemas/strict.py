"""JSON Schema in the dialects that providers enforce as the model writes."""

import re

from turnstate.protocols.schemas.walking import (
    STRUCTURE,
    admits,
    alternatives,
    in_words,
    map_children,
)
from turnstate.protocols.values import JSON, Object

_SHARED_KEYWORDS = {
    *("type", "description", "properties", "required", "additionalProperties", "items"),
    *("enum", "const", "anyOf", "default"),
}
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
_OPENAI_KEYWORDS = _SHARED_KEYWORDS | {
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minItems", "maxItems", "pattern", "$ref", "$defs"),
}
_LOOKAROUND = re.compile(r"\(\?|\\[1-9]")


class _Inexpressible(Exception):
    pass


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
        # As for `x: str = None`. Made to give every property, the model would have to invent one.
        if require_all and not any(admits(each, "null") for each in alternatives(node, {})):
            raise _Inexpressible
        del node["default"]
    if "$ref" in node and "$ref" in keywords:
        return {"$ref": node["$ref"]}
    spelled_out = {key: node.pop(key) for key in list(node) if not _fits(key, node[key], keywords)}
    if spelled_out.keys() & STRUCTURE:
        raise _Inexpressible
    return map_children(
        in_words(node, spelled_out), lambda child: _strict(child, keywords, require_all)
    )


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


def openai_schema(field: str, schema: Object, *, wants_strict: bool) -> Object:
    """A schema, with the `strict` flag where that keeps its meaning."""
    strict = strict_for_openai(schema) if wants_strict else None
    return {field: strict, "strict": True} if strict else {field: schema}
