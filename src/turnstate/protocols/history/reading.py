"""Read a history in a vendor's own JSON as messages. No two protocols use one shape differently."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from turnstate.errors import UsageError
from turnstate.protocols.history.message import Message, MessageCall
from turnstate.protocols.media import Media, image_type
from turnstate.protocols.reply import function_call
from turnstate.protocols.values import JSON, Object


def read_history(items: Sequence[Object]) -> list[Message]:
    """Reasoning, the work of server tools and anything unknown are left out."""
    messages: list[Message] = []
    asked: dict[str, MessageCall] = {}
    for message in (message for item in items for message in messages_in(item)):
        if message.role == "tool":
            message = replace(
                message, calls=[replace(asked.get(x.id, x), state=x.state) for x in message.calls]
            )
        asked |= {call.id: call for call in message.calls}
        if message.role == "assistant" and messages and messages[-1].role == "assistant":
            # Responses has an item for each part of a turn.
            first = messages.pop()
            message = replace(
                first, text=first.text + message.text, calls=first.calls + message.calls
            )
        messages.append(message)
    return messages


def messages_in(item: Object) -> Iterator[Message]:
    role, kind, content = item.get("role"), str(item.get("type")), item.get("content")
    if role == "assistant":
        asked = [*_objects(item.get("tool_calls")), *_blocks(content, "tool_use")]
        yield Message("assistant", _text(content, ""), calls=list(map(_call, asked)))
    elif role == "tool":
        yield _result(item.get("tool_call_id"), content, _images(item), item.get("tool_name"))
    elif role == "user":
        results = _blocks(content, "tool_result")
        for block in results:
            told = _result(block.get("tool_use_id"), block.get("content"))
            state = "failed" if block.get("is_error") else None
            yield replace(told, calls=[replace(told.calls[0], state=state)])
        text, media = _text(content), [*_media(content), *_images(item)]
        if text or media:
            yield Message("user", text, media)
    elif role:
        yield Message("system", _text(content), is_internal=True)
    elif "call_id" in item and kind.endswith("_output"):
        yield _result(item["call_id"], item.get("output"))
    elif "call_id" in item:
        yield Message("assistant", calls=[_call(item)])


def _objects(value: JSON) -> list[Object]:
    return [x for x in value if isinstance(x, dict)] if isinstance(value, list) else []


def _blocks(content: JSON, kind: str) -> list[Object]:
    return [block for block in _objects(content) if block.get("type") == kind]


def _text(content: JSON, between: str = "\n\n") -> str:
    if isinstance(content, str):
        return content
    return between.join(x["text"] for x in _objects(content) if isinstance(x.get("text"), str))


def _call(item: Object) -> MessageCall:
    (function, *_) = [*_objects([item.get("function")]), item]
    call_id = str(item.get("call_id") or item.get("id") or "")
    name = str(function.get("name") or str(item.get("type")).removesuffix("_call"))
    given = next((function[x] for x in ("arguments", "input", "action") if x in function), None)
    return MessageCall(call_id, name, function_call(call_id, name, given).arguments)


def _result(
    call_id: JSON, content: JSON, images: Sequence[Media] = (), name: JSON = None
) -> Message:
    text, media = _text(content), [*_media(content), *images]
    if content and not (text or media):
        text = json.dumps(content, ensure_ascii=False)
    return Message("tool", text, media, [MessageCall(str(call_id or ""), str(name or ""), None)])


def _media(content: JSON) -> Iterator[Media]:
    """Those that are in the history itself. A link to one is not followed."""
    for block in _objects(content):
        fields = block | dict(*_objects([block.get(str(block.get("type")))]))
        url = fields.get("url") or fields.get("image_url") or fields.get("file_data")
        with suppress(UsageError):
            if isinstance(url, str) and url.startswith("data:"):
                kind, _, data = url.removeprefix("data:").partition(";base64,")
                yield Media(kind, data, str(fields.get("filename") or ""))
            for source in _blocks([block.get("source")], "base64"):
                yield Media(source.get("media_type", ""), source.get("data", ""))


def _images(item: Object) -> list[Media]:
    found = []
    for data in images if isinstance(images := item.get("images"), list) else ():
        with suppress(ValueError, TypeError):
            found.append(Media(image_type(data) or "image/png", data))
    return found


def reasoning_in(items: Sequence[Object]) -> str:
    """What can be read of the reasoning in a response's items."""
    found: list[JSON] = []
    for item in items:
        if item.get("type") == "reasoning":
            found.append(_text(item.get("summary")) or _text(item.get("content")))
        else:
            own = (item.get(name) for name in ("thinking", "reasoning_content", "reasoning"))
            found.append(next(filter(None, own), None) or _text(item.get("reasoning_details"), ""))
            found += (
                _text(x.get("thinking"), "") for x in _blocks(item.get("content"), "thinking")
            )
    return "\n\n".join(text for text in found if text and isinstance(text, str))
