"""Turn the way in which a tool ended into an event of its call."""

from dataclasses import dataclass, replace
from typing import Any, TypeVar

from turnstate.errors import USER_FAILURES, ReportedError, ToolError
from turnstate.journal import call_events as c
from turnstate.protocols.media import Media
from turnstate.protocols.values import clean_text
from turnstate.run.answer.validation import to_json_data
from turnstate.support.logs import warn
from turnstate.tools.invocation import Ending

R = TypeVar("R", bound=c.WithResult)


@dataclass(frozen=True)
class Noted:
    """A tool's result, and what the model is told in its place."""

    result: Any
    note: str


class Unsettled(Exception):
    """Leaves a call in doubt like any other exception, but its message is safe to show."""


def with_result(kind: type[R], call_id: str, value: Any) -> R:
    parts = value if isinstance(value, list | tuple) else [value]
    if media := [part for part in parts if isinstance(part, Media)]:
        shown = [str(part) if isinstance(part, Media) else part for part in parts]
        value = shown if parts is value else shown[0]
    try:
        return kind(call_id, to_json_data(value), media)
    except USER_FAILURES as error:
        warn("result_not_serialisable", error, call_id=call_id)
        # The effect is known to have happened; only its description is lost.
        note = (
            f"The call succeeded, but its result ({type(value).__name__}) cannot be shown as JSON."
        )
        return kind(call_id, note=note, exception=error)


def event_of(call_id: str, ending: Ending, why_stopped: str | None = None) -> c.CallEvent:
    error = ending.exception
    if isinstance(noted := ending.value, Noted):
        return replace(with_result(c.Returned, call_id, noted.result), note=clean_text(noted.note))
    if error is None:
        return with_result(c.Returned, call_id, ending.value)
    if isinstance(error, ToolError):
        return c.Declined(call_id, clean_text(str(error)), exception=error)
    if isinstance(error, ReportedError):
        return c.Errored(call_id, clean_text(str(error)))
    if isinstance(error, Unsettled):
        return c.Interrupted(call_id, clean_text(str(error)), exception=error)
    # An exception's text may hold secrets, so only its type is told.
    message = why_stopped or f"The tool raised {type(error).__name__}."
    return c.Interrupted(call_id, message, exception=error)
