"""Signs of calls in whatever part of a log is not read as one, in any format and inside texts."""

import json
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from turnstate.auditing.items import ARGUMENT_KEYS, in_protocol_shape, read_objects
from turnstate.protocols.values import JSON, Object, fields_in

_WORD = re.compile(r"[\w.:/-]+")
_NAMING_KEY = re.compile(r"(?i)(name|tool|function|action|recipient|method)$")
_CALL_KEY = re.compile(r"(?i)(tool_?)?call_?(id|name)|param(eter)?s")
_OBJECT_START = re.compile(r'\{\s*"')
_MARKUP = re.compile(
    r"""(?: <function= | <invoke\ name=" | <tool_call>\s* | \[TOOL_CALLS\] | \bto=(?=functions\.)
          | \[(?=[\w.]+\(\w+=)                       # [pay(cents=1)]
          | \bAction[ \d]*:\s*(?=\S+\s+Action\ Input)  # ReAct
        )([\w.:/-]*\w)""",
    re.VERBOSE,
)
_MENTION = re.compile(r"""(?:["']name\\*["']\s*:\s*\\*["']|\bAction[ \d*]*:[\s*`]*)([\w.:/-]*\w)""")
_CLUE = re.compile(r"[{<\[]|to=|Action|name")
"""A text without one has no object, no markup and no mention. Most texts are such."""
# Instructions show calls as examples, and reasoning drafts those that follow.
_INSTRUCTIONS = ("system", "developer", "instructions")
_REASONING = ("thinking", "reasoning", "reasoning_content", "reasoning_details")
_DECODER = json.JSONDecoder(strict=False)


class Sign(NamedTuple):
    tool: str
    is_vague: bool
    """Whether it could as well be any other name, such as a customer's."""


def names_in(item: Object) -> Iterator[Sign]:
    """Yield each word that may name a tool: a field's whole value, or one in a call's markup."""
    for key, value in fields_in("", item):
        if isinstance(value, str) and key not in ("type", "role"):
            yield from [Sign(value, is_vague=True)] if _WORD.fullmatch(value) else _in_text(value)


def _in_text(text: str) -> Iterator[Sign]:
    yield from (Sign(name, is_vague=False) for name in _MARKUP.findall(text))
    yield from (Sign(name, is_vague=True) for name in _MENTION.findall(text))


def called_in_item(item: Object) -> Iterator[Sign]:
    """Yield the tools that an item seems to call, besides the calls that are read from it."""
    for each in in_protocol_shape(item):
        if item.get("role") == "activity" or each.get("role") not in _INSTRUCTIONS:
            yield from _called_in(each, read={id(x) for x in read_objects(each)})


def called_beside(items: list[Object], record: Object) -> Iterator[Sign]:
    """Yield the tools that a record seems to call outside its items."""
    fields = {key: x for key, x in record.items() if key not in ("given", *_INSTRUCTIONS)}
    return _called_in(fields, skipped={id(item) for item in items})


def _called_in(
    data: JSON, *, read: Collection[int] = (), skipped: Collection[int] = ()
) -> Iterator[Sign]:
    """Search data. Of the objects that are `read`, only what they hold is searched."""
    unseen = [data]
    while unseen:
        value = unseen.pop()
        if isinstance(value, str) and _CLUE.search(value):
            objects, texts = _split(value)
            unseen += objects
            yield from (sign for text in texts for sign in _in_text(text))
        elif isinstance(value, list):
            unseen += value
        elif isinstance(value, dict) and id(value) not in skipped:
            if id(value) not in read and _has_arguments(value):
                is_vague = not any(x in ARGUMENT_KEYS or _CALL_KEY.fullmatch(x) for x in value)
                yield from (Sign(name, is_vague) for name in _tools_named_by(value))
            if value.get("type") not in _REASONING:
                unseen += (each for key, each in value.items() if key not in _REASONING)


def _split(text: str) -> tuple[list[JSON], list[str]]:
    """Return the JSON objects in a text, and the text around them."""
    objects, texts, end = [], [], 0
    for found in _OBJECT_START.finditer(text):
        if found.start() >= end:
            try:
                value, after = _DECODER.raw_decode(text, found.start())
            except (ValueError, RecursionError):
                continue
            objects.append(value)
            texts.append(text[end : found.start()])
            end = after
    return objects, [*texts, text[end:]]


def _has_arguments(fields: Object) -> bool:
    """Tell a call from a tool's declaration, and from a mere mention of its name."""
    if any(key in ARGUMENT_KEYS and not _is_schema(value) for key, value in fields.items()):
        return True
    is_described = "description" in fields and not fields.get("parameters")
    if is_described or any(map(_is_schema, fields.values())):
        return False
    return any(isinstance(x, dict) or _CALL_KEY.fullmatch(key) for key, x in fields.items())


def _is_schema(value: JSON) -> bool:
    return isinstance(value, dict) and (value.get("type") == "object" or "properties" in value)


def _tools_named_by(fields: Object) -> Iterator[str]:
    for key, value in fields.items():
        if isinstance(value, str) and _NAMING_KEY.search(key):
            yield value
    if (kind := str(fields.get("type"))).startswith("tool-"):  # Vercel's part.
        yield kind.removeprefix("tool-")
