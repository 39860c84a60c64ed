"""The test kit's streams, filled out with the fields that typed SDK helpers insist on."""

import json
from collections.abc import Iterator
from dataclasses import replace

from turnstate.protocols.values import Object
from turnstate.testing.script import Step
from turnstate.testing.wire import ChatWire, MessagesWire, Rendered, ResponsesWire, Turn, sse

_DONE = b"data: [DONE]\n\n"
_TEXT_KEYS = ("text", "partial_json", "delta", "content", "arguments")
_RESPONSE = {"created_at": 1, "model": "m", "parallel_tool_calls": True, "tool_choice": "auto"}
_DETAILS = {
    "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
    "output_tokens_details": {"reasoning_tokens": 0},
}


def _event(frame: bytes) -> Object:
    return dict(json.loads(frame.partition(b"data: ")[2]))


def _item(item: Object, status: str) -> Object:
    content = [part | {"annotations": []} for part in item.get("content", [])]
    return item | {"status": status} | ({"content": content} if "content" in item else {})


def _filled(frames: list[bytes]) -> Iterator[Object]:
    ids: dict[int, str] = {}
    for event in map(_event, frames):
        kind, index = event["type"], event.get("output_index", 0)
        if response := event.get("response"):
            response |= _RESPONSE | {"tools": []}
            response["output"] = [_item(item, "completed") for item in response["output"]]
            if usage := response.get("usage"):
                usage |= _DETAILS | {"total_tokens": sum(usage.values())}
        elif item := event.get("item"):
            ids[index] = item["id"]
            event["item"] = _item(item, "completed" if kind.endswith("done") else "in_progress")
        else:
            event |= {"item_id": ids[index], "content_index": 0, "logprobs": []}
        at = {"item_id": ids.get(index), "output_index": index, "content_index": 0}
        if kind.endswith("item.done") and item and item["type"] == "function_call":
            done = {"name": item["name"], "arguments": item["arguments"]}
            yield {"type": "response.function_call_arguments.done", **at, **done}
        yield event
        if kind.endswith("item.added") and item and item["type"] == "message":
            part = {"type": "output_text", "text": "", "annotations": []}
            yield {"type": "response.content_part.added", **at, "part": part}


class FullResponses(ResponsesWire):
    def render(self, step: Step, turn: Turn) -> Rendered:
        rendered = super().render(step, turn)
        events = enumerate(_filled(rendered.frames))
        frames = [sse(event | {"sequence_number": number}) for number, event in events]
        return Rendered(frames[:-1], frames[-1:], _event(frames[-1])["response"])


class FullMessages(MessagesWire):
    def render(self, step: Step, turn: Turn) -> Rendered:
        rendered = super().render(step, turn)
        start = _event(rendered.content[0])
        start["message"] |= {"model": "m", "stop_sequence": None}
        content = [sse(start), *rendered.content[1:]]
        return replace(rendered, content=content, whole=rendered.whole | {"model": "m"})


class FullChat(ChatWire):
    def render(self, step: Step, turn: Turn) -> Rendered:
        def filled(frame: bytes) -> bytes:
            if frame == _DONE:
                return frame
            event = _event(frame) | {"object": "chat.completion.chunk", "created": 1, "model": "m"}
            if usage := event.get("usage"):
                usage["total_tokens"] = sum(usage.values())
            return sse(event)

        rendered = super().render(step, turn)
        content, ending = (list(map(filled, x)) for x in (rendered.content, rendered.ending))
        return Rendered(content, ending, rendered.whole)


FULL_WIRES = {"responses": FullResponses(), "messages": FullMessages(), "chat": FullChat()}


def _holder_of_text(event: Object) -> Object:
    if choices := event.get("choices"):
        delta: Object = choices[0]["delta"]
        call = delta.get("tool_calls", [{}])[0]
        return delta if "id" in call else call.get("function", delta)
    if event.get("type") == "content_block_delta":
        return event["delta"]  # type: ignore[no-any-return]
    return event if event.get("type", "").endswith(".delta") else {}


def in_small_deltas(frames: list[bytes], size: int) -> list[bytes]:
    """The same stream, with its text and arguments in pieces of `size` characters."""
    small = []
    for frame in frames:
        event = {} if frame == _DONE else _event(frame)
        holder = _holder_of_text(event)
        key = next((key for key in _TEXT_KEYS if isinstance(holder.get(key), str)), None)
        if key is None:
            small.append(frame)
            continue
        text = holder[key]
        for start in range(0, len(text), size):
            holder[key] = text[start : start + size]
            small.append(sse(event))
    return small
