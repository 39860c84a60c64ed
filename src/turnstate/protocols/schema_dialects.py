"""JSON Schema as each server takes it. Values are validated locally, against the real schema.

A keyword that a server does not take goes into the description. In a strict dialect, the provider
enforces the schema as the model writes.
"""

import re
import warnings
from contextlib import suppress
from functools import reduce

from turnstate.protocols.base import ToolSchema
from turnstate.protocols.schemas import (
    STRUCTURE,
    admits,
    alternatives,
    in_words,
    map_children,
    merged,
)
from turnstate.protocols.values import JSON, Object, without

_NOT_AT_THE_ROOT = ("anyOf", "oneOf", "not", "enum", "const", "if", "then", "else")
_ANTHROPIC_PROPERTY = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
_KEPT_BY_OLLAMA = {"anyOf", "type", "items", "description", "enum", "properties", "required"}


_SHARED_KEYWORDS = {
    "type", "description", "properties", "required", "additionalProperties", "items",
    "enum", "const", "anyOf", "default",
}  # fmt: skip
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
_OPENAI_KEYWORDS = _SHARED_KEYWORDS | {
    "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf",
    "minItems", "maxItems", "pattern", "$ref", "$defs",
}  # fmt: skip
_LOOKAROUND = re.compile(r"\(\?|\\[1-9]")


def for_any_server(schema: Object) -> Object:
    return _common({"type": "object", "properties": {}} | _with_plain_root(schema))


def _with_plain_root(schema: Object) -> Object:
    """Replace a union at the root, which vendors refuse, by all its members' properties."""
    root = without(schema, "allOf")
    parts = (_with_plain_root(x) for x in schema.get("allOf", ()) if isinstance(x, dict))
    root = reduce(merged, parts, root)
    if not (rules := {key: root[key] for key in _NOT_AT_THE_ROOT if key in root}):
        return root
    members = [root]
    if rules.keys() & {"anyOf", "oneOf"}:
        members = list(map(_with_plain_root, alternatives(root, schema)))
    offered: dict[str, list[JSON]] = {}
    for name, part in (pair for member in members for pair in member.get("properties", {}).items()):
        if part not in offered.setdefault(name, []):
            offered[name].append(part)
    plain = {key: value for key, value in root.items() if key not in rules}
    plain["properties"] = {x: y[0] if len(y) == 1 else {"anyOf": y} for x, y in offered.items()}
    if required := [x for x in offered if all(x in each.get("required", ()) for each in members)]:
        plain["required"] = required
    return in_words(plain, rules)


def _with_any_of(node: Object) -> Object:
    """Return a copy that says `anyOf` for `oneOf`, which vendors do not take."""
    if "oneOf" in node and "anyOf" not in node:
        return without(node, "oneOf") | {"anyOf": node["oneOf"]}
    return dict(node)


def _common(node: Object) -> Object:
    node = _with_any_of(node)
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if "properties" in node:
        parts = node["properties"].items()
        node["properties"] = {x: {} if y is True else y for x, y in parts if y is not False}
    if node.get("items") is False:
        node["maxItems"] = len(node.get("prefixItems", ()))
    if "array" in node.get("type", ()) and not isinstance(node.get("items"), dict):
        node["items"] = {}
    if "pattern" in node and not _is_python_pattern(node["pattern"]):
        node = in_words(without(node, "pattern"), {"pattern": node["pattern"]})
    return map_children(node, _common)


def _is_python_pattern(pattern: str) -> bool:
    """Return whether Python compiles a pattern. Servers written in Python refuse any other."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return bool(re.compile(pattern))
    except re.error:
        return False


def for_anthropic(node: Object) -> Object:
    """Describe in words each property whose name Anthropic refuses, so that no name changes."""
    parts = node.get("properties", {})
    if odd := {x: y for x, y in parts.items() if not _ANTHROPIC_PROPERTY.fullmatch(x)}:
        usual = {name: part for name, part in parts.items() if name not in odd}
        node = node | {"properties": usual, "additionalProperties": True}
        node = in_words(node, {"further properties": odd})
    return map_children(node, for_anthropic)


def for_ollama(node: JSON) -> Object:
    """Put into words the keywords that Ollama would drop before the model sees the tool."""
    if not isinstance(node, dict):
        return {}
    kept = {key: value for key, value in node.items() if key in _KEPT_BY_OLLAMA}
    dropped = {key: value for key, value in node.items() if key not in kept}
    if dropped.get("additionalProperties") is False:
        del dropped["additionalProperties"]
    if "anyOf" in kept:
        kept["anyOf"] = [member if isinstance(member, dict) else {} for member in kept["anyOf"]]
    return in_words(map_children(kept, for_ollama), dropped)


class _Inexpressible(Exception):
    pass


def _strict(node: Object, keywords: set[str], require_all: bool) -> Object:
    node = _with_any_of(node)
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
    node = in_words(node, spelled_out)
    return map_children(node, lambda child: _strict(child, keywords, require_all))


def _fits(keyword: str, value: JSON, keywords: set[str]) -> bool:
    if keyword == "format":
        return value in _FORMATS
    return keyword in keywords and not (keyword == "pattern" and _LOOKAROUND.search(value))


def strict_for_anthropic(schema: Object) -> Object | None:
    """Return the schema for Anthropic's strict mode, with its bounds in words, or else None."""
    with suppress(_Inexpressible):
        return _strict(schema, _SHARED_KEYWORDS, require_all=False)
    return None


def openai_function(tool: ToolSchema, wants_strict: bool, **defaults: JSON) -> Object:
    """Declare a function, as both of OpenAI's protocols do."""
    is_strict = wants_strict and not tool.is_raw
    parameters = openai_schema("parameters", tool.parameters, wants_strict=is_strict)
    return {"name": tool.name, "description": tool.description} | defaults | parameters


def openai_schema(field: str, schema: Object, *, wants_strict: bool) -> Object:
    """Return a schema, with OpenAI's `strict` flag where that keeps its meaning."""
    if wants_strict:
        with suppress(_Inexpressible):
            return {field: _strict(schema, _OPENAI_KEYWORDS, require_all=True), "strict": True}
    return {field: schema}
