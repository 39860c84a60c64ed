"""A conversation in neutral terms, and how it is read from any vendor's JSON."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Literal

from turnstate.errors import UsageError
from turnstate.protocols.history.shapes import (
    RawCall,
    RawResult,
    as_result,
    calls_in,
    objects,
    parts_in,
    results_in,
)
from turnstate.protocols.media import Media, image_type
from turnstate.protocols.reply import function_call
from turnstate.protocols.values import JSON, Object, json_text


@dataclass(frozen=True, slots=True)
class MessageCall:
    """A tool call, as a transcript shows it."""

    id: str
    """As `Call.id`. In a `history=`, it is the provider's id."""
    name: str
    arguments: JSON
    """None if the model did not write one JSON object."""
    state: str | None = None
    """As `Call.state`. In a `history=` it is None, or `failed` if that marks an error."""
    result: JSON = None


@dataclass(frozen=True, slots=True)
class Message:
    """One entry of a transcript."""

    role: Literal["user", "assistant", "tool", "system"]
    """`system` is turnstate's own word to the model, or a system message in a `history=`."""
    text: str = ""
    """For a tool, what the model was told."""
    media: list[Media] = field(default_factory=list)
    calls: list[MessageCall] = field(default_factory=list)
    """Those that the assistant asks for, or the one that a tool's message answers."""
    is_internal: bool = False
    """Not for the user's eyes: a `system` message, or an answer that failed the checks."""
    run_id: str | None = None
    """None in a `history=`."""
    at: float | None = field(default=None, compare=False)
    """As a Unix time. None in a `history=`."""

    id: str = field(default="", compare=False)
    """It never changes. For a prompt it is the `run_id` that it was sent with, even to steer."""

    def to_dict(self) -> Object:
        """Return plain JSON data, under the names of the attributes."""
        return asdict(self)


def read_history(items: Sequence[Object]) -> list[Message]:
    """Return the items as messages, without reasoning, server tools' work or anything unknown."""
    messages: list[Message] = []
    asked: dict[str, MessageCall] = {}
    for message in (message for item in items for message in messages_in(item)):
        if message.role == "tool":
            calls = [replace(asked.get(x.id, x), state=x.state) for x in message.calls]
            message = replace(message, calls=calls)
        asked |= {call.id: call for call in message.calls}
        if message.role == "assistant" and messages and messages[-1].role == "assistant":
            # Responses has an item for each part of a turn.
            first = messages.pop()
            text, calls = first.text + message.text, first.calls + message.calls
            message = replace(first, text=text, calls=calls)
        messages.append(message)
    return messages


def messages_in(item: Object) -> Iterator[Message]:
    role, content = item.get("role"), item.get("content")
    if role == "assistant":
        yield Message("assistant", _text(content, ""), calls=list(map(_call, calls_in(item))))
    elif role == "tool":
        yield result_message(as_result(item), None, _images(item))
    elif role == "user":
        for result in results_in(item):
            yield result_message(result, "failed" if result.fields.get("is_error") else None)
        text, media = _text(content), [*_media(content), *_images(item)]
        if text or media:
            yield Message("user", text, media)
    elif role:
        yield Message("system", _text(content), is_internal=True)
    elif calls := calls_in(item):
        yield Message("assistant", calls=list(map(_call, calls)))
    else:
        yield from (result_message(result, None) for result in results_in(item))


def _text(content: JSON, between: str = "\n\n") -> str:
    if isinstance(content, str):
        return content
    return between.join(x["text"] for x in objects(content) if isinstance(x.get("text"), str))


def _call(call: RawCall) -> MessageCall:
    name = call.name or str(call.body.get("type")).removesuffix("_call")
    return message_call(call.id, str(name), call.arguments)


def message_call(call_id: JSON, name: str, arguments: JSON) -> MessageCall:
    """Return a call with its arguments parsed, whether they came as JSON text or as a value."""
    return MessageCall(str(call_id or ""), name, function_call("", name, arguments).arguments)


def result_message(result: RawResult, state: str | None, images: Sequence[Media] = ()) -> Message:
    """Return the tool's message for a result whose call ended in `state`."""
    text, media = _text(result.content), [*_media(result.content), *images]
    if result.content and not (text or media):
        text = json_text(result.content)
    name = str(result.fields.get("tool_name") or "")
    return Message("tool", text, media, [MessageCall(str(result.call_id or ""), name, None, state)])


def _media(content: JSON) -> Iterator[Media]:
    """Yield the media that are in the history itself. A link to one is not followed."""
    for block in objects(content):
        fields = block | dict(*objects([block.get(str(block.get("type")))]))
        url = fields.get("url") or fields.get("image_url") or fields.get("file_data")
        with suppress(UsageError):
            if isinstance(url, str) and url.startswith("data:"):
                kind, _, data = url.removeprefix("data:").partition(";base64,")
                yield Media(kind, data, str(fields.get("filename") or ""))
            if isinstance(source := block.get("source"), dict) and source.get("type") == "base64":
                yield Media(source.get("media_type", ""), source.get("data", ""))


def _images(item: Object) -> list[Media]:
    found = []
    for data in images if isinstance(images := item.get("images"), list) else ():
        with suppress(ValueError, TypeError):
            found.append(Media(image_type(data) or "image/png", data))
    return found


def reasoning_in(items: Sequence[Object]) -> str:
    """Return what can be read of the reasoning in a response's items."""
    found: list[JSON] = []
    for item in items:
        if item.get("type") == "reasoning":
            found.append(_text(item.get("summary")) or _text(item.get("content")))
        else:
            own = (item.get(name) for name in ("thinking", "reasoning_content", "reasoning"))
            found.append(next(filter(None, own), None) or _text(item.get("reasoning_details"), ""))
            found += (_text(x.get("thinking"), "") for x in parts_in(item, "thinking"))
    return "\n\n".join(text for text in found if text and isinstance(text, str))
