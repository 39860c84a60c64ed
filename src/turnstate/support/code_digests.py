"""Notice that a piece of the user's code has changed."""

import hashlib
import inspect
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType


def code_digest(definition: object) -> str:
    """Return a short digest of plain data, of the functions in it, and of those that they call."""
    return hashlib.sha256(repr(list(_parts(definition, set()))).encode()).hexdigest()[:8]


def _parts(value: object, seen: set[int]) -> Iterator[object]:
    if isinstance(value, str | bytes | int | float | None):
        yield value
    elif isinstance(value, Mapping):
        # Pydantic's references hold memory addresses, and its metadata serves only JSON Schema.
        for key in (key for key in value if key not in ("ref", "schema_ref", "metadata")):
            yield from _parts([key, value[key]], seen)
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _parts(part, seen)
    elif isinstance(value, CodeType):
        yield from _parts([value.co_code, value.co_names, value.co_consts], seen)
    elif isinstance(function := getattr(value, "__func__", value), FunctionType):
        if id(function) not in seen:
            seen.add(id(function))
            yield from _parts([function.__code__, _called_by(function)], seen)
    elif inspect.isroutine(value):
        yield value.__qualname__


def _called_by(function: FunctionType) -> list[FunctionType]:
    named = [function.__globals__.get(name) for name in function.__code__.co_names]
    return [x for x in named if isinstance(x, FunctionType)]
