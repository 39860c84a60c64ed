"""What OpenAI and Anthropic require of the tools that a request declares."""

import re

from turnstate.protocols.schemas.walking import subschemas
from turnstate.protocols.values import Object
from turnstate.testing.wire.base import require, require_legal_name

_ANTHROPIC_PROPERTY = re.compile(r"[a-zA-Z0-9_.-]{1,64}")


def _check_root(name: str, schema: Object) -> None:
    require(schema.get("type") == "object", f"the schema of {name} is not of the type object")
    for keyword in schema.keys() & {"anyOf", "oneOf", "allOf"}:
        require(False, f"the schema of {name} has {keyword} at its root")
    for part in subschemas(schema):
        require(not isinstance(part.get("items"), list), f"{name} has a tuple of draft 7")


def check_for_openai(function: Object) -> None:
    require_legal_name(name := function["name"])
    if not (schema := function.get("parameters")):
        return
    _check_root(name, schema)
    for part in subschemas(schema):
        require(part.get("type") != "array" or "items" in part, f"an array of {name} has no items")
        if function.get("strict") and part.get("type") == "object":
            is_closed = part.get("additionalProperties") is False
            is_required = {*part.get("properties", ())} == {*part.get("required", ())}
            require(is_closed and is_required, f"the strict schema of {name} leaves a choice")


def check_for_anthropic(tool: Object) -> None:
    require_legal_name(name := tool["name"])
    _check_root(name, tool["input_schema"])
    for part in subschemas(tool["input_schema"]):
        for key in part.get("properties", ()):
            require(_ANTHROPIC_PROPERTY.fullmatch(key), f"{name} has a property named {key!r}")
