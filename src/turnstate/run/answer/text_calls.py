"""Take calls from a response that holds nothing else, where the server has left them as text."""

import re
from collections.abc import Collection
from dataclasses import replace

from turnstate.protocols.base import Protocol
from turnstate.protocols.reply import Reply, WireCall, function_call
from turnstate.protocols.values import JSON, Unreadable, parse_exactly
from turnstate.run.answer.places import unwrapped

_TAGGED = re.compile(r"<tool_call>(.*?)</tool_call>\s*", re.DOTALL)
_OPENER = re.compile(r"\A(?:\[TOOL_CALLS\]|<\|python_tag\|>)")
_FUNCTION = re.compile(r"<function=([\w-]+)>\s*(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^<>\n]+)>\n?(.*?)\n?</parameter>\s*", re.DOTALL)
# Markup inside a value means that a tag is missing, and null may be meant as a word or as none.
_UNCLEAR_VALUE = re.compile(r"</?(parameter|function)\b|\A(null|None)\Z")
_SHAPES = ({"name"}, {"name", "arguments"}, {"name", "parameters"})


def with_text_calls(
    reply: Reply, protocol: Protocol, names: Collection[str], id_prefix: str
) -> Reply:
    """The reply as it is, unless all of its text is whole calls to these tools."""
    if reply.calls or reply.server_items or reply.refusal is not None:
        return reply
    text = _OPENER.sub("", unwrapped(reply.text)[0]).strip()
    try:
        bodies = (
            [x[1] for x in _all_of(_TAGGED, text)] if text.startswith("<tool_call>") else [text]
        )
        written = [each for body in bodies for each in _calls_in(body.strip())]
    except (ValueError, Unreadable):
        return reply
    calls: list[WireCall] = []
    for name, arguments in written:
        call = function_call(f"call_{id_prefix}_{len(calls)}", name, arguments)
        calls.append(replace(call, undone=["the call was written as text", *call.undone]))
    if not calls or any(call.problem or call.name not in names for call in calls):
        return reply
    # The text stays. A template that parses no calls seldom shows any, and a model that does not
    # see its own call makes it again.
    history = protocol.turn_with_calls(reply.history, calls)
    return replace(
        reply, text="", answer="", last_text="", calls=calls, history=history, is_altered=True
    )


def _all_of(pattern: re.Pattern[str], text: str) -> list[re.Match[str]]:
    found, position = [], 0
    while position < len(text):
        if not (match := pattern.match(text, position)):
            raise ValueError("other text stands between them")
        found.append(match)
        position = match.end()
    return found


def _calls_in(body: str) -> list[tuple[str, JSON]]:
    if function := _FUNCTION.fullmatch(body):
        pairs = [(found[1], found[2]) for found in _all_of(_PARAMETER, function[2])]
        if len(arguments := dict(pairs)) < len(pairs):
            raise ValueError("a parameter is given twice")
        if any(map(_UNCLEAR_VALUE.search, arguments.values())):
            raise ValueError("a value has two readings")
        return [(function[1], arguments)]
    entries = value if isinstance(value := parse_exactly(body), list) else [value]
    if not all(isinstance(x, dict) and {*x} - {"type"} in _SHAPES for x in entries):
        raise ValueError("it is no call")
    return [(str(x["name"]), x.get("arguments", x.get("parameters"))) for x in entries]
