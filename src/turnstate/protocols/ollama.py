"""Ollama's own /api/chat: the only one of its endpoints that can report a full window."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace

from turnstate.protocols.base import (
    Aside,
    Protocol,
    Reader,
    Request,
    ToolResult,
    ToolSchema,
    system_messages,
)
from turnstate.protocols.faults import Fault
from turnstate.protocols.history.shapes import (
    IMAGES,
    RawCall,
    as_call,
    calls_in,
    image_in,
    parts_in,
    results_in,
)
from turnstate.protocols.media import Media, Parts
from turnstate.protocols.reply import Reply, Usage, WireCall, function_call
from turnstate.protocols.schema_dialects import for_ollama
from turnstate.protocols.snapshots import Snapshot, superseded
from turnstate.protocols.values import (
    JSON,
    Object,
    count_at,
    object_in,
    objects_in,
    present,
    text_in,
)


class Ollama(Protocol):
    name = "ollama"
    path = "/api/chat"
    owned_fields = ("model", "messages", "stream", "truncate", "shift")
    cap_fields = ("options.num_predict",)
    vendor_needs_cap = True
    format_silences_tools = True
    format_field = "format"
    reads_pdfs = False

    def declare(self, tools: Sequence[ToolSchema], wants_strict: bool) -> list[Object]:
        return [{"type": "function", "function": _function(tool)} for tool in tools]

    def output_format(self, schema: Object) -> Object:
        return {"format": schema}

    def body(self, request: Request) -> Object:
        return {
            "model": request.model,
            **present(tools=request.tools, options=present(num_ctx=request.window)),
            "messages": system_messages(request),
            "stream": True,
            # By default Ollama makes room by dropping the oldest messages, the task included.
            "truncate": False,
            "shift": False,
        }

    def results(self, results: Sequence[ToolResult]) -> list[JSON]:
        return [
            {"role": "tool", "tool_name": x.call.name, "tool_call_id": x.call.id}
            | self.user_content(x.parts)
            for x in results
        ]

    def turn_with_calls(self, turn: Sequence[Object], calls: Sequence[WireCall]) -> list[JSON]:
        entries = [
            {"id": x.id, "function": {"name": x.name, "arguments": x.arguments}} for x in calls
        ]
        return [turn[0] | {"tool_calls": entries}]

    def user_content(self, parts: Parts) -> Object:
        images = [part.base64 for part in parts if isinstance(part, Media) and part.is_image]
        texts = [
            part if isinstance(part, str) else "[Left out: a PDF, which Ollama cannot read.]"
            for part in parts
            if isinstance(part, str) or not part.is_image
        ]
        return {"content": "\n\n".join(texts)} | present(images=images)

    def reader(self, id_prefix: str) -> Reader:
        return OllamaReader(id_prefix)


def _function(tool: ToolSchema) -> Object:
    """Declare a tool. The schema's description joins the tool's, as Ollama would drop it."""
    parameters = for_ollama(tool.parameters)
    description = f"{tool.description} {parameters.pop('description', '')}".strip()
    return {"name": tool.name, "description": description, "parameters": parameters}


class OllamaReader(Reader):
    def __init__(self, id_prefix: str) -> None:
        super().__init__(id_prefix)
        self._thinking: list[str] = []
        self._entries: list[Object] = []
        self._snapshots: list[Snapshot] = []
        self._last_line: Object = {}

    def feed(self, frame: Object) -> None:
        if self.error and not self.error.status:
            # These errors have no type. They come from a runner that died or a call that Ollama
            # could not parse, and a new generation can get past both.
            self.error = Fault(self.error.message, should_retry=True)
        message = object_in(frame.get("message"))
        if content := text_in(message.get("content")):
            self.texts.append(content)
        if thinking := text_in(message.get("thinking")):
            self._thinking.append(thinking)
            self.asides.append(Aside(thinking))
        for entry in objects_in(message.get("tool_calls")):
            self._take_call(entry)
        if "done" in frame:
            self.progress += 1
        if frame.get("done") is True and (reason := text_in(frame.get("done_reason"))):
            self._last_line = frame
            self.trigger = f"wire.{reason}"

    def _take_call(self, entry: Object) -> None:
        function = object_in(entry["function"])
        call_id = text_in(entry.get("id"))
        call = function_call(call_id, text_in(function.get("name")), function.get("arguments"))
        self.asides.append(Aside(call.text, len(self._entries), call.name))
        self._entries.append(entry)
        self._snapshots.append(Snapshot(call, function.get("index") if call_id else None))
        if self.on_closed_call:
            self.on_closed_call(call)

    def reply(self) -> Reply:
        text = "".join(self.texts)
        message = {"role": "assistant", "content": text} | present(thinking="".join(self._thinking))
        calls: list[WireCall] = []
        for_history, needless = [], superseded(self._snapshots)
        for position, (entry, seen) in enumerate(zip(self._entries, self._snapshots, strict=True)):
            if position not in needless:
                calls.append(call := replace(seen.call, id=self._call_id(seen.call.id, calls)))
                function = entry["function"] | {"arguments": call.arguments or {}}
                for_history.append(entry | {"id": call.id, "function": function})
        last = self._last_line
        usage = Usage(count_at(last, "prompt_eval_count"), count_at(last, "eval_count"))
        return Reply(
            stop_reason=last.get("done_reason"),
            calls=calls,
            items=[message | present(tool_calls=self._entries)],
            history=[message | present(tool_calls=for_history)] if text.strip() or calls else [],
            usage=usage if usage.total_tokens else None,
        ).saying(text)


def as_native(protocol: str, body: Object) -> Object:
    """Return a request of another protocol as Ollama itself would put it to /api/chat."""
    system = body.get("instructions") or body.get("system")
    messages = [{"role": "system", "content": system}] if system else []
    messages += _MESSAGES[protocol](body)
    declared = (tool.get("function", tool) for tool in body.get("tools", ()))
    tools = [{"type": "function", "function": _native_function(tool)} for tool in declared]
    return {"model": body["model"], "messages": messages} | present(tools=tools)


def _native_function(tool: Object) -> Object:
    parameters = tool.get("parameters") or tool.get("input_schema")
    return present(
        name=tool.get("name"), description=tool.get("description"), parameters=parameters
    )


def _message(role: str, content: JSON, **more: JSON) -> Object:
    parts = [{"text": content}] if isinstance(content, str) else content or []
    text = "".join(part.get("text", "") for part in parts)
    images = [image for part in parts if part.get("type") in IMAGES and (image := image_in(part))]
    return {"role": role, "content": text} | present(images=images, **more)


def _call(call: RawCall) -> Object:
    given = call.arguments
    parsed = json.loads(given or "{}") if isinstance(given, str) else given
    return {"id": call.id, "function": {"name": call.name, "arguments": parsed}}


def _results(item: Object) -> list[Object]:
    return [_message("tool", x.content, tool_call_id=x.call_id) for x in results_in(item)]


def _from_chat(body: Object) -> Iterator[Object]:
    names: dict[str, str] = {}
    for message in body["messages"]:
        calls = list(map(_call, calls_in(message)))
        names |= {call["id"]: call["function"]["name"] for call in calls}
        content, call_id = message.get("content"), message.get("tool_call_id")
        # Each part of a list becomes a message of its own.
        for part in [[part] for part in content] if isinstance(content, list) else [content]:
            yield _message(
                message["role"],
                part,
                thinking=message.get("reasoning"),
                tool_calls=calls,
                tool_call_id=call_id,
                tool_name=call_id and names.get(call_id),
            )


def _from_responses(body: Object) -> Iterator[Object]:
    messages: list[Object] = []
    thinking = None
    for item in body["input"]:
        kind = item.get("type", "message")
        if kind == "reasoning":
            thinking = item.get("encrypted_content")
            continue
        if kind == "function_call":
            if not (messages and messages[-1]["role"] == "assistant"):
                messages.append(_message("assistant", ""))
            messages[-1].setdefault("tool_calls", []).append(_call(as_call(item)))
        elif kind == "function_call_output":
            messages += _results(item)
        elif kind == "message":
            messages.append(_message(item["role"], item["content"]))
        if thinking and messages and messages[-1]["role"] == "assistant":
            messages[-1]["thinking"], thinking = thinking, None
    return iter(messages)


def _from_messages(body: Object) -> Iterator[Object]:
    for message in body["messages"]:
        yield from _results(message)
        calls = list(map(_call, calls_in(message)))
        thinking = "".join(part.get("thinking", "") for part in parts_in(message, "thinking"))
        own = _message(message["role"], message["content"], tool_calls=calls, thinking=thinking)
        if own != {"role": message["role"], "content": ""}:
            yield own


_MESSAGES = {"chat": _from_chat, "responses": _from_responses, "messages": _from_messages}
