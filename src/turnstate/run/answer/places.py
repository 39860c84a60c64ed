"""Name the place in a reply at which an output stands, so that the journal holds it only once."""

import json
import re

from turnstate.protocols.base import from_path
from turnstate.protocols.reply import Reply
from turnstate.protocols.values import JSON, parse_exactly
from turnstate.run.answer.markup import without_reasoning

TEXT = "text"
"""The whole answer, as it is."""
RESULT = "result"
"""The result of the call that ended the run."""

# Only a response that ended normally is read, so an open fence does not mean that JSON is missing.
_FENCED = re.compile(r"```(?:json)?(.*?)(?:```)?", re.DOTALL | re.IGNORECASE)
_IN_JSON = ("json", "json.value", "json.value.data", "json.data")


def unwrapped(text: str) -> tuple[str, list[str]]:
    """What should be JSON, without what models put around it, and in words what that was."""
    rest = without_reasoning(text).rstrip()
    undone = ["reasoning came before the JSON"] * (rest != text.strip())
    fenced = _FENCED.fullmatch(rest)
    return (fenced[1], [*undone, "the JSON stood in a code block"]) if fenced else (rest, undone)


def read_at(reply: Reply, place: str) -> JSON:
    """`place` is `text`, or a dotted path that begins with `json`, the answer as JSON data."""
    if place == TEXT:
        return reply.answer
    return from_path({"json": parse_exactly(unwrapped(reply.last_text)[0])}, place)


def place_of(data: JSON, reply: Reply) -> str | None:
    """For an answer that is JSON. As text, since Python takes 1, 1.0 and true for equal."""
    whole, wanted = {"json": read_at(reply, "json")}, json.dumps(data)
    return next((x for x in _IN_JSON if json.dumps(from_path(whole, x)) == wanted), None)
