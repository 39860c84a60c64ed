"""A tool's schema in the form that servers take. What they do not take goes in words."""

import re
import warnings
from functools import reduce

from turnstate.protocols.schemas.walking import alternatives, in_words, map_children, merged
from turnstate.protocols.values import JSON, Object

_NOT_AT_THE_ROOT = ("anyOf", "oneOf", "not", "enum", "const", "if", "then", "else")
_ANTHROPIC_PROPERTY = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
_KEPT_BY_OLLAMA = {"anyOf", "type", "items", "description", "enum", "properties", "required"}


def for_any_server(schema: Object) -> Object:
    return _common({"type": "object", "properties": {}} | _with_plain_root(schema))


def _with_plain_root(schema: Object) -> Object:
    """OpenAI and Anthropic take no union there. Every member's properties are offered."""
    root = {key: value for key, value in schema.items() if key != "allOf"}
    parts = (_with_plain_root(x) for x in schema.get("allOf", ()) if isinstance(x, dict))
    root = reduce(merged, parts, root)
    if not (rules := {key: root[key] for key in _NOT_AT_THE_ROOT if key in root}):
        return root
    members = (
        list(map(_with_plain_root, alternatives(root, schema)))
        if rules.keys() & {"anyOf", "oneOf"}
        else [root]
    )
    offered: dict[str, list[JSON]] = {}
    for name, part in (pair for member in members for pair in member.get("properties", {}).items()):
        offered.setdefault(name, []).extend([part] * (part not in offered.get(name, ())))
    plain = {key: value for key, value in root.items() if key not in rules}
    plain["properties"] = {x: y[0] if len(y) == 1 else {"anyOf": y} for x, y in offered.items()}
    if required := [x for x in offered if all(x in each.get("required", ()) for each in members)]:
        plain["required"] = required
    return in_words(plain, rules)


def _common(node: Object) -> Object:
    node, spelled_out = dict(node), {}
    if "oneOf" in node and "anyOf" not in node:
        node["anyOf"] = node.pop("oneOf")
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
        spelled_out["pattern"] = node.pop("pattern")
    return map_children(in_words(node, spelled_out), _common)


def _is_python_pattern(pattern: str) -> bool:
    """Servers that are written in Python turn a request down for any other."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return bool(re.compile(pattern))
    except re.error:
        return False


def for_anthropic(node: Object) -> Object:
    """A property whose name it refuses is described in words, so that no name has to change."""
    parts = node.get("properties", {})
    if odd := {x: y for x, y in parts.items() if not _ANTHROPIC_PROPERTY.fullmatch(x)}:
        usual = {name: part for name, part in parts.items() if name not in odd}
        node = node | {"properties": usual, "additionalProperties": True}
        node = in_words(node, {"further properties": odd})
    return map_children(node, for_anthropic)


def for_ollama(node: JSON) -> Object:
    """It drops every other keyword before the model sees the tool."""
    if not isinstance(node, dict):
        return {}
    kept = {key: value for key, value in node.items() if key in _KEPT_BY_OLLAMA}
    dropped = {key: value for key, value in node.items() if key not in kept}
    if dropped.get("additionalProperties") is False:
        del dropped["additionalProperties"]
    if "anyOf" in kept:
        kept["anyOf"] = [member if isinstance(member, dict) else {} for member in kept["anyOf"]]
    return in_words(map_children(kept, for_ollama), dropped)
