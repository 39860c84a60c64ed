"""When two calls count as the same, by their business key or by all their values.

A digest of the user's code tells whether a key is still made in the same way.
"""

import dataclasses
import hashlib
import inspect
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import pydantic
from pydantic_core import to_jsonable_python

from turnstate.errors import USER_FAILURES
from turnstate.journal.ledger import ExactNumber, with_times_in_utc
from turnstate.protocols.values import JSON, Object
from turnstate.run.answer.validation import to_json_data

_sorted_json = partial(json.dumps, sort_keys=True)
_PLAIN = (str, int, float, bool, type(None))
_ANY: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(Any)
# The application's own context may round, or write its exponents otherwise.
_EXACTLY = Context(prec=MAX_PREC, Emin=MIN_EMIN, Emax=MAX_EMAX, capitals=1, clamp=0, traps=[])
_HIDDEN_SECRET = str(pydantic.SecretStr("x"))


def business_key(key: Any) -> str:
    """Return a key as text. Stored keys are compared, so it is the same in every release."""
    return with_times_in_utc(_sorted_json(_canonical(key, is_key=True)))


def fingerprint_of(arguments: dict[str, Any]) -> str | None:
    try:
        return _digest(_sorted_json(_canonical(arguments, is_key=False)))
    except USER_FAILURES:
        return None  # A value with no JSON form. The model's own JSON is compared all the same.


def changed_by_validation(
    written: Object, validated: dict[str, Any]
) -> tuple[Object | None, list[ExactNumber]]:
    """Return, as JSON data, the arguments that the tool is given in another form than was written.

    With them come the decimals among them that a float cannot hold.
    """
    changed, exact = {}, list[ExactNumber]()
    for name, value in validated.items():
        before = written.get(name, ...)
        if type(value) in _PLAIN and type(before) is type(value) and before == value:
            continue
        with suppress(*USER_FAILURES):  # A value with no JSON form is judged as it was written.
            as_json = to_jsonable_python(value, by_alias=True, inf_nan_mode="strings")
            as_python = _ANY.dump_python(value, by_alias=True)
            data = _as_given(written.get(name), as_json, as_python, [name], exact)
            # As text, since Python takes 1 and 1.0 for equal.
            if before is ... or _sorted_json(data) != _sorted_json(before):
                changed[name] = data
    return changed or None, exact


def _as_given(
    written: JSON, data: JSON, value: Any, path: list[str | int], exact: list[ExactNumber]
) -> JSON:
    """Return `data`, the JSON of `value`, with its secrets as written and Decimals as numbers."""
    if isinstance(data, dict) and isinstance(value, dict):
        before = written if isinstance(written, dict) else {}
        parts = zip(data.items(), value.values(), strict=True)
        return {
            x: _as_given(before.get(x), part, own, [*path, x], exact) for (x, part), own in parts
        }
    if isinstance(data, list) and isinstance(value, list | tuple):
        is_same = isinstance(written, list) and len(data) == len(written)
        elements = enumerate(zip(written if is_same else data, data, value, strict=True))
        return [_as_given(was, part, own, [*path, x], exact) for x, (was, part, own) in elements]
    if isinstance(value, Decimal) and math.isfinite(value):
        if Decimal(repr(float(value))) != value:
            exact.append(ExactNumber(path, _EXACTLY.to_sci_string(value)))
        return float(value)
    return written if data == _HIDDEN_SECRET else data


def _digest(text: object) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:32]


def _canonical(value: Any, *, is_key: bool) -> Any:
    """Return equal values as equal JSON: a set has no order, and 1.50 is 1.5."""
    canonical = partial(_canonical, is_key=is_key)
    if isinstance(value, pydantic.BaseModel):
        value = dict(value)
    # Stored keys hold a dataclass as its plain JSON, in which only secrets are not told apart.
    if dataclasses.is_dataclass(value) and (
        not is_key or _HIDDEN_SECRET in str(to_json_data(value))
    ):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, pydantic.Secret | pydantic.SecretStr | pydantic.SecretBytes):
        return _digest(value.get_secret_value())
    if isinstance(value, datetime) and value.tzinfo:
        value = value.astimezone(UTC)
    if isinstance(value, set | frozenset):
        return sorted(map(canonical, value), key=repr)
    if isinstance(value, list | tuple):
        return list(map(canonical, value))
    if isinstance(value, dict):
        return {str(name): canonical(part) for name, part in value.items()}
    if type(value) is float and value.is_integer():
        return int(value)
    if type(value) in (float, Decimal):
        return _EXACTLY.to_sci_string(_EXACTLY.normalize(Decimal(str(value))))
    return to_json_data(value)


def code_digest(definition: object) -> str:
    """Return a short digest of plain data, of the functions in it, and of what they call."""
    return hashlib.sha256(repr(list(_code_parts(definition, set()))).encode()).hexdigest()[:8]


def _code_parts(value: object, seen: set[int]) -> Iterator[object]:
    if isinstance(value, str | bytes | int | float | None):
        yield value
    elif isinstance(value, Mapping):
        # Pydantic's references hold memory addresses, and its metadata serves only JSON Schema.
        for key in (key for key in value if key not in ("ref", "schema_ref", "metadata")):
            yield from _code_parts([key, value[key]], seen)
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _code_parts(part, seen)
    elif isinstance(value, CodeType):
        yield from _code_parts([value.co_code, value.co_names, value.co_consts], seen)
    elif isinstance(function := getattr(value, "__func__", value), FunctionType):
        if id(function) not in seen:
            seen.add(id(function))
            yield from _code_parts([function.__code__, _called_by(function)], seen)
    elif inspect.isroutine(value):
        yield value.__qualname__


def _called_by(function: FunctionType) -> list[FunctionType]:
    named = [function.__globals__.get(name) for name in function.__code__.co_names]
    return [x for x in named if isinstance(x, FunctionType)]
