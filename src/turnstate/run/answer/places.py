"""Name the place in a reply at which an output stands, so that the journal holds it only once."""

import json
import re

from turnstate.protocols.base import from_path
from turnstate.protocols.reply import Reply
from turnstate.protocols.values import JSON, parse_exactly

TEXT = "text"
"""The whole answer, as it is."""
RESULT = "result"
"""The result of the call that ended the run."""

_FENCED = re.compile(r"```(?:json)?\n(.*)```", re.DOTALL)
_IN_JSON = ("json", "json.value", "json.value.data", "json.data")


def unfenced(text: str) -> str:
    fenced = _FENCED.fullmatch(text.strip())
    return fenced[1] if fenced else text


def read_at(reply: Reply, place: str) -> JSON:
    """`place` is `text`, or a dotted path that begins with `json`, the answer as JSON data."""
    if place == TEXT:
        return reply.answer
    return from_path({"json": parse_exactly(unfenced(reply.last_text))}, place)


def place_of(data: JSON, reply: Reply) -> str | None:
    """For an answer that is JSON. As text, since Python takes 1, 1.0 and true for equal."""
    whole, wanted = {"json": read_at(reply, "json")}, json.dumps(data)
    return next((x for x in _IN_JSON if json.dumps(from_path(whole, x)) == wanted), None)
