"""Check a result that does not come from the tool itself."""

from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from uuid import UUID

import pydantic

from turnstate.journal.call_events import WithResult
from turnstate.protocols.schemas.references import bundled
from turnstate.tools.base import Tool
from turnstate.tools.endings import is_larger_than

_FORMATS = {
    "date": date,
    "date-time": datetime,
    "time": time,
    "duration": timedelta,
    "decimal": Decimal,
    "uuid": UUID,
    "uri": pydantic.AnyUrl,
}


def _is_written_as(kind: type, value: object) -> bool:
    if isinstance(value, str):
        pydantic.TypeAdapter(kind).validate_strings(value, strict=True)
    return True


def flaw_in_result(tool: Tool, event: WithResult, most_bytes: int) -> str | None:
    """Say why the tool could not have returned that. None if it could, or has no return type."""
    import jsonschema  # It is slow to load, and few runs come here.

    from turnstate.tools.ecma import Validator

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
