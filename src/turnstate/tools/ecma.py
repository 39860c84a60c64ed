"""Validate with the regular expressions that schemas have: JavaScript's, and Python's."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import jsonschema
import regex

from turnstate.protocols.values import JSON, Object

_Errors = Iterator[jsonschema.ValidationError]

# A pattern that backtracks could otherwise hold up the whole process.
_SECONDS = 0.25
_TOKEN = regex.compile(r"\\u\{(\w{1,6})\}|\\.|\[\^\]|\[(?:\\.|[^\]\\])*\]|\$", regex.DOTALL)
_AS_IN_PYTHON = {"$": r"\Z", "[^]": r"[\s\S]"}


@lru_cache(maxsize=1024)
def searcher(pattern: str) -> Callable[[str], object]:
    """Raises `regex.error`. What it returns may raise `TimeoutError`."""

    def translated(token: regex.Match[str]) -> str:
        return f"\\U{token[1]:0>8}" if token[1] else _AS_IN_PYTHON.get(token[0], token[0])

    return partial(regex.compile(_TOKEN.sub(translated, pattern)).search, timeout=_SECONDS)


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


Validator: Any = jsonschema.validators.extend(  # type: ignore[no-untyped-call]
    jsonschema.Draft202012Validator,
    {
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _other_properties,
    },
)
