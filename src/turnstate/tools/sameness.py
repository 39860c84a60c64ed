"""When two calls count as the same: by their business key, or by all their values."""

import dataclasses
import hashlib
import json
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from typing import Any

import pydantic

from turnstate.errors import USER_FAILURES
from turnstate.journal.receipts import with_times_in_utc
from turnstate.run.answer.validation import to_json_data

_HIDDEN_SECRET = str(pydantic.SecretStr("x"))


def business_key(key: Any) -> str:
    """Equal keys as equal text, in every process and release, since stored keys are compared."""
    return with_times_in_utc(json.dumps(_canonical(key, is_key=True), sort_keys=True))


def fingerprint_of(arguments: dict[str, Any]) -> str | None:
    try:
        return _digest(json.dumps(_canonical(arguments, is_key=False), sort_keys=True))
    except USER_FAILURES:
        return None  # A value with no JSON form. The model's own JSON is compared all the same.


def _digest(text: object) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:32]


def _canonical(value: Any, *, is_key: bool) -> Any:
    """Equal values as equal JSON: a set has no order, and 1.50 is 1.5."""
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
        return str(Decimal(str(value)).normalize())
    return to_json_data(value)
