"""Chat Completions, as OpenAI and many other servers speak it: requests, and reading replies."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from turnstate.protocols.base import (
    Aside,
    Protocol,
    Reader,
    Request,
    ToolResult,
    ToolSchema,
    system_messages,
)
from turnstate.protocols.faults import read_fault
from turnstate.protocols.media import OPENAI_IMAGES, Media, Parts
from turnstate.protocols.reply import Reply, Usage, WireCall, function_call
from turnstate.protocols.schema_dialects import openai_function, openai_schema
from turnstate.protocols.snapshots import Snapshot, joined_arguments, superseded
from turnstate.protocols.values import (
    JSON,
    Object,
    count_at,
    object_in,
    objects_in,
    present,
    text_in,
)

_NORMAL_ENDINGS = (
    "stop", "tool_calls", "tool_call", "tool_use",
    "eos", "eos_token", "end_turn", "stop_sequence", "STOP",
)  # fmt: skip
_JOINED_FIELDS = ("refusal", "reasoning", "reasoning_content")
_SIGNED_FIELDS = ("reasoning_details", "extra_content", "thought_signature")
# Servers reject fields that they emit themselves, so only those known to matter go back.
_HISTORY_FIELDS = ("role", "content", *_JOINED_FIELDS, *_SIGNED_FIELDS)


_JOINED_DETAILS = ("text", "summary")
# Chat has no "this call is closed" event. Parsing after every piece would be quadratic.
_MAX_CLOSE_CHECKS = 32


class Chat(Protocol):
    name = "chat"
    path = "/chat/completions"
    owned_fields = ("model", "messages", "stream")
    cap_fields = ("max_tokens", "max_completion_tokens")
    format_field = "response_format"
    image_limit = OPENAI_IMAGES
    needs_turn_after_results = True

    def declare(self, tools: Sequence[ToolSchema], wants_strict: bool) -> list[Object]:
        return [{"type": "function", "function": openai_function(x, wants_strict)} for x in tools]

    def output_format(self, schema: Object) -> Object:
        wanted = {"name": "answer"} | openai_schema("schema", schema, wants_strict=True)
        return {"response_format": {"type": "json_schema", "json_schema": wanted}}

    def body(self, request: Request) -> Object:
        return {
            "model": request.model,
            **present(tools=request.tools),
            "messages": system_messages(request),
            "stream": True,
            **present(stream_options=request.wants_usage and {"include_usage": True}),
        }

    def results(self, results: Sequence[ToolResult]) -> list[JSON]:
        messages = [
            {"role": "tool", "tool_call_id": result.call.id, "content": result.text}
            for result in results
        ]
        # A tool's message can hold only text, so its media follow in a user's.
        media: Parts = [x for result in results for item in result.media for x in (str(item), item)]
        return [*messages, self.user_message(*media)] if media else list(messages)

    def turn_with_calls(self, turn: Sequence[Object], calls: Sequence[WireCall]) -> list[JSON]:
        entries = [
            {"id": x.id, "type": "function", "function": {"name": x.name, "arguments": x.text}}
            for x in calls
        ]
        return [turn[0] | {"tool_calls": entries}]

    def user_content(self, parts: Parts) -> Object:
        return {"content": list(map(_part, parts))}

    def reader(self, id_prefix: str) -> Reader:
        return ChatReader(id_prefix)


def _part(part: str | Media) -> Object:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if part.is_image:
        return {"type": "image_url", "image_url": {"url": part.url}}
    return {"type": "file", "file": {"filename": part.filename, "file_data": part.url}}


class ChatReader(Reader):
    def __init__(self, id_prefix: str) -> None:
        super().__init__(id_prefix)
        self._content: list[str | Object] = []
        self._joined: dict[str, list[str]] = {}
        self._details: list[Object] = []
        self._other_fields: Object = {}
        self._calls = CallDeltas()
        self._reason: str | None = None
        self._usage: Usage | None = None

    @property
    def is_closed(self) -> bool:
        # An error chunk can follow the finish reason.
        return False

    def feed(self, frame: Object) -> None:
        for choice in frame.get("choices") or ():
            if not choice.get("index"):
                self._take_choice(choice)
        if usage := frame.get("usage"):
            self._usage = _usage(object_in(usage)) or self._usage
            # Without the usage that we asked for, a cut call could pass for a whole one.
            if self._reason:
                self.end()
        if not self.response_id:
            self.response_id = text_in(frame.get("id")) or None

    def end(self) -> None:
        if self._reason:
            # Gemini puts more words around this one.
            is_malformed = "malformed_function_call" in (word := self._reason).lower()
            self.trigger = "wire.malformed_function_call" if is_malformed else f"wire.{word}"

    def _take_choice(self, choice: Object) -> None:
        is_whole = not choice.get("delta")
        for key, value in object_in(choice.get("delta") or choice.get("message")).items():
            if value is None or value == "" or key == "role":
                continue
            if key == "content":
                self._take_content(value)
            elif key == "tool_calls":
                for delta in objects_in(value):
                    piece = self._calls.add(delta, is_whole=is_whole, on_closed=self.on_closed_call)
                    self.asides.append(piece)
            elif key in _JOINED_FIELDS:
                self._joined.setdefault(key, []).append(text_in(value))
                # Some servers send the same reasoning under both names.
                if key == next((x for x in self._joined if x != "refusal"), None):
                    self.asides.append(Aside(text_in(value)))
            elif key == "reasoning_details":
                self._details += objects_in(value)
            elif value != self._other_fields.get(key):
                self._other_fields[key] = value
            else:
                continue
            self.progress += 1
        if choice.get("error"):
            self.error = self.error or read_fault(choice)
        if reason := text_in(choice.get("finish_reason")):
            # A later, milder reason must not paper over `length` or a filter.
            if not self._reason or (self._reason in _NORMAL_ENDINGS and reason != "stop"):
                self._reason = reason
            if self.trigger:
                self.end()
            self.progress += 1
        elif is_whole and "message" in choice:
            self._reason = self._reason or choice.get("finish_reason")
            self.progress += 1

    def _take_content(self, content: JSON) -> None:
        for part in [content] if isinstance(content, str) else objects_in(content):
            if isinstance(part, dict) and part.get("type") == "text":
                part = text_in(part.get("text"))
            self._content.append(part)
            if isinstance(part, str):
                self.texts.append(part)

    def reply(self) -> Reply:
        text = "".join(self.texts)
        message: Object = {"role": "assistant", "content": content_for_history(self._content)}
        message |= self._other_fields
        message |= {key: "".join(pieces) for key, pieces in self._joined.items()}
        message |= present(reasoning_details=merge_details(self._details))
        reply = Reply(stop_reason=self._reason, refusal=message.get("refusal"), usage=self._usage)
        reply.text = reply.answer = reply.last_text = text
        if object_in(message.get("function_call")).get("name"):
            reply.unknown_items.append("function_call")
        if message.get("executed_tools"):
            reply.server_items.append("executed_tools")
        as_written = [x.entry(x.id, "".join(x.pieces) or "{}") for x in self._calls.calls]
        for_history = []
        for parts in self._calls.distinct():
            reply.calls.append(call := parts.call(self._call_id(parts.id, reply.calls)))
            for_history.append(parts.entry(call.id, call.history_text))
        reply.items = [message | present(tool_calls=as_written)]
        if text.strip() or reply.calls:
            kept = {key: message[key] for key in _HISTORY_FIELDS if key in message}
            reply.history = [kept | present(tool_calls=for_history)]
        return reply


def _usage(usage: Object) -> Usage | None:
    cached = count_at(usage, "prompt_tokens_details.cached_tokens")
    counted = Usage(
        prompt := count_at(usage, "prompt_tokens"),
        # Some servers leave reasoning out of the completion's count, but not out of the total.
        max(count_at(usage, "completion_tokens"), count_at(usage, "total_tokens") - prompt),
        cached or count_at(usage, "prompt_cache_hit_tokens"),
        count_at(usage, "prompt_tokens_details.cache_write_tokens"),
        count_at(usage, "completion_tokens_details.reasoning_tokens"),
    )
    return counted if counted.total_tokens else None


@dataclass(slots=True)
class CallParts:
    id: str = ""
    name: str = ""
    type: str = "function"
    slot: JSON = None
    pieces: list[str] = field(default_factory=list)
    other_fields: Object = field(default_factory=dict)
    close_checks_left: int = _MAX_CLOSE_CHECKS

    def call(self, call_id: str) -> WireCall:
        is_text = self.type == "custom"
        arguments = {"input": "".join(self.pieces)} if is_text else joined_arguments(self.pieces)
        return function_call(call_id, self.name, arguments, type=self.type)

    def entry(self, call_id: str, arguments: str) -> Object:
        body = {"name": self.name, "arguments": arguments}
        return {"id": call_id, "type": self.type, self.type: body, **self.other_fields}

    def is_whole_before(self, piece: str) -> bool:
        """Return whether the piece opens a second object, where it cannot go on with the first."""
        has_closed = bool(self.pieces) and self.pieces[-1].rstrip().endswith("}")
        return has_closed and piece.lstrip().startswith("{") and not self.call("").problem


class CallDeltas:
    def __init__(self) -> None:
        self.calls: list[CallParts] = []
        self._by_index: dict[JSON, CallParts] = {}

    def add(
        self, delta: Object, *, is_whole: bool, on_closed: Callable[[WireCall], None] | None
    ) -> Aside:
        kind = text_in(delta.get("type")) or "function"
        body = object_in(delta.get(kind))
        call_id, name = text_in(delta.get("id")), text_in(body.get("name"))
        piece = body.get("input" if kind == "custom" else "arguments")
        if not isinstance(piece, str):
            piece = "" if piece is None else json.dumps(piece)
        slot = None if is_whole else delta.get("index") or 0
        parts = None if is_whole else self._continued(delta.get("index"), call_id, name)
        if parts is None or (name and parts.is_whole_before(piece)):
            self.calls.append(parts := CallParts(type=kind, slot=slot))
        self._by_index[delta.get("index")] = parts
        parts.id, parts.name = parts.id or call_id, parts.name or name
        for key, value in delta.items():
            if key not in ("index", "id", "type", kind) and value is not None:
                parts.other_fields[key] = value
        if piece:
            parts.pieces.append(piece)
        if on_closed and parts.close_checks_left and piece.rstrip().endswith("}"):
            parts.close_checks_left -= 1
            if not (call := parts.call(parts.id)).problem:
                parts.close_checks_left = 0
                on_closed(call)
        return Aside(piece, id(parts), parts.name)

    def distinct(self) -> list[CallParts]:
        """Return the calls, leaving out each that is only another snapshot of one of them."""
        if len(self.calls) < 2:
            return self.calls
        needless = superseded([Snapshot(x.call(x.id), x.slot) for x in self.calls])
        for position, fuller in needless.items():
            parts, kept = self.calls[position], self.calls[fuller]
            kept.id, kept.other_fields = kept.id or parts.id, parts.other_fields | kept.other_fields
        return [parts for position, parts in enumerate(self.calls) if position not in needless]

    def _continued(self, index: JSON, call_id: str, name: str) -> CallParts | None:
        """Return the call that a delta goes on with, if any."""
        if index is not None:
            parts = self._by_index.get(index)
        else:
            parts = self.calls[-1] if self.calls else None
        if parts and call_id and parts.id and call_id != parts.id:
            # Some servers put every call at one index; others change the id with every piece.
            known = next((call for call in reversed(self.calls) if call.id == call_id), None)
            return known or (None if name else parts)
        if parts and name and parts.name and name != parts.name and not call_id:
            return None
        return parts


def content_for_history(content: list[str | Object]) -> JSON:
    """Return plain text, unless the server sent other parts, such as thinking, to get back."""
    if all(isinstance(part, str) for part in content):
        return "".join(map(str, content)) or None
    merged: list[Object] = []
    for kind, run in groupby(content, lambda p: "text" if isinstance(p, str) else p.get("type")):
        parts: list[JSON] = list(run)
        if kind == "text":
            merged.append({"type": "text", "text": "".join(parts)})
        elif kind == "thinking" and all(isinstance(part.get(kind), list) for part in parts):
            inner = [piece for part in parts for piece in objects_in(part[kind])]
            merged.append(parts[-1] | {kind: merge_details(inner)})
        else:
            merged += parts
    return merged


def merge_details(details: list[Object]) -> list[Object]:
    """Join streamed reasoning: neighbouring pieces of one type and index are one entry."""
    merged = []
    for _, run in groupby(details, lambda detail: (detail.get("type"), detail.get("index"))):
        pieces = list(run)
        if any("data" in piece for piece in pieces):
            merged += pieces
            continue
        entry: Object = {}
        for piece in pieces:
            entry |= {key: value for key, value in piece.items() if value or key not in entry}
        for key in _JOINED_DETAILS:
            if key in entry:
                entry[key] = "".join(text_in(piece.get(key)) for piece in pieces)
        merged.append(entry)
    return merged
