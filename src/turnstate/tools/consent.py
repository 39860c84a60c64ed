"""Ask the application's functions for a call's quote, and whether a message is a yes."""

from functools import partial
from typing import Any

from turnstate.errors import ToolError
from turnstate.journal import call_events as c
from turnstate.protocols.media import Parts
from turnstate.protocols.values import clean_text
from turnstate.run.answer.validation import Invalid
from turnstate.run.call import Call
from turnstate.run.consent import Consent
from turnstate.support.logs import warn
from turnstate.tools import invocation
from turnstate.tools.base import Tool
from turnstate.tools.declare import Context

_SECONDS = 60


async def quote(tool: Tool, call: Call, context: Context[Any]) -> c.CallEvent:
    assert callable(tool.confirm), "call.yaml asks only a tool that has such a function"
    try:
        ask = tool.helper(tool.confirm, tool.validated(call.wire.text), context)
    except Invalid as flaw:
        return c.Declined(call.id, f"Invalid arguments: {flaw}")
    ending = await invocation.call(ask, _SECONDS)
    if isinstance(ending.value, str) and ending.value.strip():
        return c.Quoted(call.id, clean_text(ending.value))
    error = ending.exception or TypeError("A confirm function must return some text.")
    if isinstance(error, ToolError):
        return c.Declined(call.id, clean_text(str(error)), exception=error)
    warn("quote_failed", error, run_id=context.run_id, call_id=call.id, tool=call.name)
    message = f"It was not run, since its quote for the user failed with {type(error).__name__}."
    return c.Declined(call.id, message, exception=error)


async def is_yes(consent: Consent, question: str, message: Parts) -> bool:
    """Return whether a message agrees. One with a file says more, and a failure is no yes."""
    if not (message and all(isinstance(part, str) for part in message)):
        return False
    ask = partial(consent.is_yes, question, "\n\n".join(map(str, message)))
    ending = await invocation.call(ask, _SECONDS)
    if not isinstance(ending.value, bool):
        warn("consent_failed", ending.exception or TypeError("It must return True or False."))
    return ending.value is True
