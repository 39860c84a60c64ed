"""Records as JSON text: journal format 1.

Class and field names are the format, and a field at its default is left out. So a later release
may add records and fields, but renaming one or changing a default takes a migration.
"""

import dataclasses
import json
from collections.abc import Sequence
from functools import cache
from typing import Any, get_args

import pydantic

from turnstate.errors import StoreError
from turnstate.run.records import Record

FORMAT = 1

_KINDS = {kind.__name__: kind for kind in get_args(Record)}
# Unknown fields are refused: a run must not go on without what a newer release recorded.
_CONFIG = pydantic.ConfigDict(extra="forbid", arbitrary_types_allowed=True)


@cache
def _defaults(kind: type) -> list[tuple[str, object]]:
    """Fields that take no part in comparison belong to one process, and are never stored."""
    return [
        (field.name, field.default_factory() if callable(field.default_factory) else field.default)
        for field in dataclasses.fields(kind)
        if field.compare
    ]


def _fields(instance: Any) -> dict[str, Any]:
    return {
        name: value
        for name, default in _defaults(type(instance))  # type: ignore[arg-type]
        if (value := getattr(instance, name)) != default
    }


_to_text = json.JSONEncoder(separators=(",", ":"), default=_fields, check_circular=False).encode


def encode(records: Sequence[Record]) -> str:
    return _to_text([[type(record).__name__, _fields(record)] for record in records])


@cache
def _adapter(name: str) -> pydantic.TypeAdapter[list[Record]]:
    # In a list, since pydantic takes no config for a bare dataclass.
    return pydantic.TypeAdapter(list[_KINDS[name]], config=_CONFIG)  # type: ignore[valid-type]


def decode(text: str, run_id: str) -> list[Record]:
    try:
        return [_adapter(name).validate_python([fields])[0] for name, fields in json.loads(text)]
    except (ValueError, LookupError, TypeError):
        raise StoreError(
            f"Run {run_id!r} holds a record that this release cannot read. If a newer turnstate "
            "wrote it, upgrade; otherwise the journal is damaged. Nothing was changed."
        ) from None
