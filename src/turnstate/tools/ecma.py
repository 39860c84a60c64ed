"""Validate with the regular expressions that JSON Schema means, which are JavaScript's."""

import re
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from typing import Any

import jsonschema
import regress

from turnstate.protocols.values import JSON, Object

_Errors = Iterator[jsonschema.ValidationError]


@lru_cache(maxsize=1024)
def searcher(pattern: str) -> Callable[[str], object]:
    """Python's own syntax is taken too, since Python's tools write it. Raises `re.error`."""
    try:
        return regress.Regex(pattern, flags="u").find
    except regress.RegressError:
        return re.compile(pattern).search


def _pattern(validator: Any, pattern: str, value: JSON, schema: Object) -> _Errors:
    if isinstance(value, str) and not searcher(pattern)(value):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: Object, value: JSON, schema: Object) -> _Errors:
    for pattern, part in patterns.items() if isinstance(value, dict) else ():
        for name in filter(searcher(pattern), value):
            yield from validator.descend(value[name], part, path=name)


def _other_properties(validator: Any, allowed: JSON, value: JSON, schema: Object) -> _Errors:
    if isinstance(value, dict):
        searches = list(map(searcher, schema.get("patternProperties", ())))
        others = {x: y for x, y in value.items() if not any(search(x) for search in searches)}
        plain = jsonschema.Draft202012Validator.VALIDATORS["additionalProperties"]
        yield from plain(validator, allowed, others, {"properties": schema.get("properties", {})})


@cache
def with_ecma_patterns(kind: Any) -> Any:
    keywords = {
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _other_properties,
    }
    return jsonschema.validators.extend(kind, keywords)  # type: ignore[no-untyped-call]
