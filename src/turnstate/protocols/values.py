"""JSON from a server, taken with care."""

import json
import math
import pickle
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pydantic_core import to_json

JSON = Any
Object = dict[str, Any]

MAX_ARGUMENT_DEPTH = 100
MAX_ITEM_DEPTH = 120


class Malformed(Exception):
    """One frame makes no sense, so the response around it cannot be trusted."""


class Unreadable(Exception):
    """The body is not this protocol at all, or is past a limit. Asking again will not help."""


class TooLarge(Unreadable):
    """The body is past one of the user's `Limits`."""


def text_in(value: JSON) -> str:
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    raise Malformed(f"expected text, got {type(value).__name__}")


def object_in(value: JSON) -> Object:
    if isinstance(value, dict):
        return value
    if value is None:
        return {}
    raise Malformed(f"expected an object, got {type(value).__name__}")


def objects_in(value: JSON) -> list[Object]:
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return value
    if value is None:
        return []
    raise Malformed("expected a list of objects")


def count_at(usage: Object, path: str) -> int:
    """Return the count at a dotted path, or 0 if the server gave none."""
    value: JSON = usage
    for key in path.split("."):
        value = object_in(value).get(key)
    if value is None:
        return 0
    if type(value) in (int, float) and 0 <= value < 2**53:
        return int(value)
    raise Malformed("expected a count")


def is_deeper_than(value: JSON, limit: int) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(limit):
        if not level:
            return False
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
    return bool(level)


def fields_in(key: str, value: JSON) -> Iterator[tuple[str, JSON]]:
    """Yield a value and all inside it, each with its key. A list's elements have none."""
    unseen = [(key, value)]
    while unseen:
        key, value = unseen.pop()
        yield key, value
        if isinstance(value, list):
            unseen += (("", each) for each in value)
        elif isinstance(value, dict):
            unseen += value.items()


def clean_text(text: str, errors: str = "replace") -> str:
    """Join surrogate halves that arrived apart, and replace lone ones, which UTF-8 cannot hold."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", errors)


def wellformed(value: JSON) -> JSON:
    """Return JSON that can be sent and stored: the same object, unless it needed mending."""
    try:
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        return json.loads(clean_text(json_text(value)), parse_constant=str)
    return value


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def _unique_keys(pairs: list[tuple[str, JSON]]) -> Object:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a key appears twice")
    return found


_EXACT = json.JSONDecoder(
    parse_float=_finite, parse_constant=_finite, object_pairs_hook=_unique_keys
)


def parse_exactly(text: str) -> JSON:
    """Parse JSON that has one meaning: no NaN, no repeated key, no half a character."""
    try:
        value = _EXACT.decode(clean_text(text, "strict"))
        too_deep = is_deeper_than(value, MAX_ARGUMENT_DEPTH)
    except RecursionError:
        too_deep = True
    if too_deep:
        raise Unreadable(f"the JSON is nested more than {MAX_ARGUMENT_DEPTH} levels deep")
    if "\\u" in text:
        json.dumps(value, ensure_ascii=False).encode()
    return value


def json_or_text(text: str) -> JSON:
    """Parse a text that may be JSON, and return any other as it is."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def json_text(value: JSON) -> str:
    """Return JSON for a model or a person to read, in which no letter is an escape."""
    return json.dumps(value, ensure_ascii=False)


def text_or_json(value: JSON) -> str:
    """Return a text as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json_text(value)


def without(original: Object, *fields: str) -> Object:
    return {key: value for key, value in original.items() if key not in fields}


def copied(value: JSON) -> JSON:
    """Return a deep copy, many times quicker than `copy.deepcopy`."""
    return pickle.loads(pickle.dumps(value)) if isinstance(value, dict | list) else value


def elements_as_json(values: list[JSON]) -> bytes:
    """Encode a list as JSON, without its own brackets."""
    return to_json(values)[1:-1]


def overlay(body: Object, fields: Mapping[str, JSON]) -> Object:
    """Lay fields over a body, changing neither: objects merge, tools join, and None removes."""
    merged = dict(body)
    for key, value in fields.items():
        below = merged.get(key)
        if isinstance(below, dict) and isinstance(value, dict):
            value = overlay(below, value)
        elif key == "tools" and isinstance(below, list):
            value = [*below, *value]
        merged[key] = value
        if value is None:
            del merged[key]
    return merged


def at_path(path: str, value: JSON) -> Object:
    for key in reversed(path.split(".")):
        value = {key: value}
    return dict(value)


def from_path(fields: JSON, path: str) -> JSON:
    return from_keys(fields, path.split("."))


def from_keys(fields: JSON, keys: Iterable[str]) -> JSON:
    """Return what the keys lead to, each inside the last, or None where they lead nowhere."""
    for key in keys:
        fields = fields.get(key) if isinstance(fields, dict) else None
    return fields


def present(**fields: JSON) -> Object:
    """Return the fields that have a value. Servers reject an empty `tools` or a null `system`."""
    return {key: value for key, value in fields.items() if value}
