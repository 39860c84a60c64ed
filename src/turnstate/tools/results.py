"""Turn a tool's ending into an event of its call, and check a result that others supply."""

import dataclasses
import datetime
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from typing import Any, TypeVar
from uuid import UUID

import pydantic
from pydantic_core import to_json, to_jsonable_python

from turnstate.errors import USER_FAILURES, Deferred, ReportedError, ToolError
from turnstate.journal import call_events as c
from turnstate.journal.call_events import WithResult
from turnstate.protocols.media import Media
from turnstate.protocols.schemas import bundled
from turnstate.protocols.values import JSON, clean_text, wellformed
from turnstate.run.answer.validation import to_json_data
from turnstate.support.logs import warn
from turnstate.tools.base import Tool
from turnstate.tools.invocation import Ending

R = TypeVar("R", bound=c.WithResult)


_FORMATS = {
    "date": datetime.date,
    "date-time": datetime.datetime,
    "time": datetime.time,
    "duration": datetime.timedelta,
    "decimal": Decimal,
    "uuid": UUID,
    "uri": pydantic.AnyUrl,
}


@dataclass(frozen=True)
class Noted:
    """A tool's result, and what the model is told in its place."""

    result: Any
    note: str


class Unsettled(Exception):
    """Leaves a call in doubt like any other exception, but its message is safe to show."""


def _as_data(result: Any) -> JSON:
    """Return a result as JSON, with stand-ins for odd values in it. Raises if it is one itself."""
    try:
        return to_json_data(result)
    except USER_FAILURES:
        if isinstance(result, pydantic.BaseModel) or dataclasses.is_dataclass(result):
            return wellformed(to_jsonable_python(result, fallback=_stand_in))
        if isinstance(result, Mapping):
            return {str(_part_as_data(key)): _part_as_data(part) for key, part in result.items()}
        if isinstance(result, list | tuple | set | frozenset):
            return list(map(_part_as_data, result))
        if _has_own_text(result):
            return _stand_in(result)
        raise


def _part_as_data(part: Any) -> JSON:
    try:
        return _as_data(part)
    except RecursionError:
        raise
    except USER_FAILURES:
        return f"<{type(part).__name__}>"


def _has_own_text(value: Any) -> bool:
    """Return whether `str` is safe to show. An exception or a plain `repr` may hold secrets."""
    has_str = any("__str__" in vars(kind) for kind in type(value).__mro__[:-1])
    return has_str and not isinstance(value, BaseException | bytes | bytearray)


def _stand_in(value: Any) -> str:
    return clean_text(str(value)) if _has_own_text(value) else f"<{type(value).__name__}>"


def is_larger_than(value: Any, most_bytes: int) -> bool:
    """Return whether structured data is past the limit. A text costs no more than its length."""
    if isinstance(value, str | Media):
        return False
    try:
        return len(to_json(value, fallback=lambda _: None, bytes_mode="base64")) > most_bytes
    except USER_FAILURES:
        return False  # What it has no JSON form for is left out later.


def with_result(kind: type[R], call_id: str, value: Any, most_bytes: int | None = None) -> R:
    parts = value if isinstance(value, list | tuple) else [value]
    if media := [part for part in parts if isinstance(part, Media)]:
        shown = [str(part) if isinstance(part, Media) else part for part in parts]
        value = shown if parts is value else shown[0]
    if most_bytes and is_larger_than(value, most_bytes):
        warn("result_too_large", call_id=call_id)
        note = (
            "The call succeeded, but its result is left out: "
            f"it has more than {most_bytes:,} bytes (Limits.result_bytes)."
        )
        return kind(call_id, note=note)
    try:
        return kind(call_id, _as_data(value), media)
    except USER_FAILURES as error:
        warn("result_not_serialisable", error, call_id=call_id)
        # The effect is known to have happened; only its description is lost.
        note = (
            f"The call succeeded, but its result ({type(value).__name__}) cannot be shown as JSON."
        )
        return kind(call_id, note=note, exception=error)


def event_of(
    call_id: str, ending: Ending, most_bytes: int, why_stopped: str | None = None
) -> c.CallEvent:
    error = ending.exception
    if isinstance(noted := ending.value, Noted):
        returned = with_result(c.Returned, call_id, noted.result, most_bytes)
        return replace(returned, note=returned.note or clean_text(noted.note))
    if error is None:
        return with_result(c.Returned, call_id, ending.value, most_bytes)
    if isinstance(error, ToolError):
        return c.Declined(call_id, clean_text(str(error)), exception=error)
    if isinstance(error, Deferred):
        return c.WasDeferred(call_id, error.seconds and time.time() + error.seconds)
    if isinstance(error, ReportedError):
        return c.Errored(call_id, clean_text(str(error)))
    if isinstance(error, Unsettled):
        return c.Interrupted(call_id, clean_text(str(error)), exception=error)
    # An exception's text may hold secrets, so only its type is told.
    message = why_stopped or f"The tool raised {type(error).__name__}."
    return c.Interrupted(call_id, message, exception=error)


def _is_written_as(kind: type, value: object) -> bool:
    if isinstance(value, str):
        pydantic.TypeAdapter(kind).validate_strings(value, strict=True)
    return True


def flaw_in_result(tool: Tool, event: WithResult, most_bytes: int) -> str | None:
    """Say why the tool could not have returned a result. None if it could, or names no type."""
    import jsonschema  # It is slow to load, and few runs come here.

    from turnstate.tools.schema import Validator

    if is_larger_than(event.result, most_bytes):
        return f"it has more than {most_bytes:,} bytes (Limits.result_bytes)."
    if event.media or (schema := tool.result_schema()) is None:
        return None
    formats = jsonschema.FormatChecker([])
    for name, kind in _FORMATS.items():
        formats.checks(name, raises=pydantic.ValidationError)(partial(_is_written_as, kind))
    errors = Validator(bundled(schema), format_checker=formats).iter_errors(event.result)
    if (error := jsonschema.exceptions.best_match(errors)) is None:
        return None
    return f"it does not fit the tool's return type ({error.json_path}: {error.message[:300]})."
