"""Recognise the vendors' JSON: the parts of a history's items, and its calls and results.

No two protocols use one shape differently, so a reader need not know whose an item is. A function
that changes an item returns a copy.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from turnstate.protocols.values import JSON, Object

TEXTS = ("text", "input_text", "output_text")
IMAGES = ("image", "image_url", "input_image")
PDFS = ("document", "file", "input_file")
REASONING_PARTS = ("thinking", "redacted_thinking")
REASONING_FIELDS = ("reasoning", "reasoning_content", "reasoning_details", "thinking")
_PROTOCOL_OF_PART = {
    **dict.fromkeys(["tool_use", "tool_result", "server_tool_use"], "messages"),
    **dict.fromkeys(["image", "document", "redacted_thinking"], "messages"),
    **dict.fromkeys(["input_text", "output_text", "input_image", "input_file"], "responses"),
    **dict.fromkeys(["image_url", "input_audio"], "chat"),
}


class RawCall(NamedTuple):
    """A call as a vendor writes it. No field has been checked."""

    id: JSON
    name: JSON
    body: Object
    """The object that holds the name and the arguments."""

    @property
    def arguments(self) -> JSON:
        names = ("arguments", "input", "action")
        return next((self.body[name] for name in names if name in self.body), None)


class RawResult(NamedTuple):
    """A result as a vendor writes it. No field has been checked."""

    call_id: JSON
    content: JSON
    fields: Object


def as_call(fields: Object) -> RawCall:
    """Read an entry of `tool_calls`, a block of Messages or an item of Responses as a call."""
    if isinstance(function := fields.get("function"), dict):
        return RawCall(fields.get("id") or fields.get("call_id"), function.get("name"), function)
    return RawCall(fields.get("call_id") or fields.get("id"), fields.get("name"), fields)


def as_result(fields: Object) -> RawResult:
    """Read an item of Responses, a tool's message or a block of Messages as a result."""
    if str(fields.get("type")).endswith(("_output", "mcp_call")):
        return RawResult(fields.get("call_id") or fields.get("id"), fields.get("output"), fields)
    key = "tool_call_id" if fields.get("role") == "tool" else "tool_use_id"
    return RawResult(fields.get(key), fields.get("content"), fields)


def calls_in(item: Object) -> list[RawCall]:
    """Return the calls to the client's tools in an item of any protocol."""
    if item.get("role"):
        return list(map(as_call, [*objects(item.get("tool_calls")), *parts_in(item, "tool_use")]))
    return [as_call(item)] if "call_id" in item and not results_in(item) else []


def results_in(item: Object) -> list[RawResult]:
    """Return the results of the client's tools in an item of any protocol."""
    role = item.get("role")
    is_output = not role and "call_id" in item and str(item.get("type")).endswith("_output")
    found = [item] if role == "tool" or is_output else parts_in(item, "tool_result")
    return list(map(as_result, found))


def objects(value: JSON) -> list[Object]:
    """Return the objects in a list, and none for any other value."""
    return [x for x in value if isinstance(x, dict)] if isinstance(value, list) else []


def parts_in(item: Object, kind: str) -> list[Object]:
    return [part for part in objects(item.get("content")) if part.get("type") == kind]


def image_in(part: Object) -> str | None:
    """Return the base64 of an image part, or its URL if it is only a link."""
    source = part.get("source") or part.get("image_url")
    found = source.get("data") or source.get("url") if isinstance(source, dict) else source
    return found.rpartition(";base64,")[2] if isinstance(found, str) else None


def changed(original: Object, changes: Object) -> Object:
    """Return the object with `changes`, or the very same one if it has them already."""
    changes = {key: value for key, value in changes.items() if value != original.get(key)}
    return original | changes if changes else original


def note_for(part: Object, text: str) -> Object:
    """Return a text part that can stand in the place of `part`."""
    is_responses = str(part.get("type")).startswith("input_")
    return {"type": "input_text" if is_responses else "text", "text": text}


def with_parts(item: Object, change: Callable[[Object], Object | None]) -> Object:
    """Change each part of an item, also inside its results. None removes the part."""

    def new_part(part: JSON) -> JSON:
        if not isinstance(part, dict):
            return part
        return with_parts(part, change) if part.get("type") == "tool_result" else change(part)

    changes = {
        name: [part for part in map(new_part, item[name]) if part is not None]
        for name in ("content", "output")
        if isinstance(item.get(name), list)
    }
    return changed(item, changes)


def with_texts(item: Object, change: Callable[[str], str]) -> Object:
    """Change each text of an item, also inside its results."""
    changes: Object = {}
    for name in ("content", "output", "text"):
        if isinstance(value := item.get(name), str):
            changes[name] = change(value)
        elif isinstance(value, list):
            changes[name] = [with_texts(x, change) if isinstance(x, dict) else x for x in value]
    return changed(item, changes)


def user_words(item: Object) -> str:
    """Return what a user wrote in an item, leaving out any tool's result."""
    if item.get("role") != "user":
        return ""
    if not isinstance(content := item.get("content"), list):
        return content if isinstance(content, str) else ""
    return "\n\n".join(part["text"] for part in content if _is_text(part))


def with_user_words(item: Object, words: str) -> Object:
    """Put `words` in place of all that `user_words` finds."""
    if isinstance(item["content"], str):
        return item | {"content": words}
    first = next(filter(_is_text, item["content"]))
    kept = (part for part in item["content"] if part is first or not _is_text(part))
    return item | {"content": [part | {"text": words} if part is first else part for part in kept]}


def _is_text(part: JSON) -> bool:
    is_typed = isinstance(part, dict) and part.get("type") in ("text", "input_text")
    return is_typed and isinstance(part.get("text"), str)


def foreign_mark(history: Sequence[Object], protocol: str) -> str | None:
    """Describe the first thing in a history that only other protocols have."""
    for place, item in enumerate(history):
        for what, protocols in _marks(item):
            if protocol not in protocols:
                return f"item {place} has {what}, as on {' and '.join(map(repr, protocols))}"
    return None


def _marks(item: Object) -> Iterator[tuple[str, Sequence[str]]]:
    if "role" not in item:
        yield f"the type {item.get('type')!r} and no role", ["responses"]
    if item.get("role") == "tool":
        yield "the role 'tool'", ["chat", "ollama"]
    if item.get("images"):
        yield "'images'", ["ollama"]
    for call in item.get("tool_calls") or ():
        is_object = isinstance(call.get("function", {}).get("arguments"), dict)
        form = "an object" if is_object else "text"
        yield f"'tool_calls' with arguments as {form}", ["ollama" if is_object else "chat"]
    for part in content if isinstance(content := item.get("content"), list) else ():
        if (kind := part.get("type")) in _PROTOCOL_OF_PART:
            yield f"a part of the type {kind!r}", [_PROTOCOL_OF_PART[kind]]
        elif kind == "text":
            yield "a part of the type 'text'", ["chat", "messages"]
        elif kind == "thinking" and "signature" in part:
            yield "a signed thinking block", ["messages"]
