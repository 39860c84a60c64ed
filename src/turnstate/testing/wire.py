"""The server's side of each protocol: render a reply, and check a request.

It shares no code with the readers that it tests.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, pairwise, zip_longest
from typing import TypeVar

from turnstate.protocols.media import ImageLimit
from turnstate.protocols.schemas import subschemas
from turnstate.protocols.values import JSON, Object, from_path, json_or_text
from turnstate.testing.script import Part, Step, say

T = TypeVar("T")
REFUSAL = "I cannot help with that."


_ANTHROPIC_PROPERTY = re.compile(r"[a-zA-Z0-9_.-]{1,64}")


class Rejected(Exception):
    """The real API would answer this request with 400."""


@dataclass(frozen=True)
class Turn:
    """What a step needs to know of the request that it answers."""

    number: int
    input_tokens: int
    output_tokens: int


@dataclass(frozen=True)
class Rendered:
    content: list[bytes]
    ending: list[bytes]
    whole: Object
    """The same response as one JSON body."""
    signal_frames: int = 1
    """How many of the ending's frames it takes to deliver the terminal signal."""

    @property
    def frames(self) -> list[bytes]:
        return self.content + self.ending

    @property
    def signal_offset(self) -> int:
        """The length below which a body lacks the terminal signal."""
        return len(b"".join(self.content + self.ending[: self.signal_frames]).rstrip())


class Wire(ABC):
    base_path = ""
    path: str
    content_type = "text/event-stream"
    keep_alive = b": keep-alive\n\n"
    history_field = "messages"

    @abstractmethod
    def render(self, step: Step, turn: Turn) -> Rendered: ...

    @abstractmethod
    def check(self, body: Object) -> None:
        """Raise `Rejected` for a request that the real API would not accept."""

    def results(self, history: list[Object]) -> list[str]:
        return [message["content"] for message in history if message.get("role") == "tool"]

    def cap(self, body: Object) -> int | None:
        return body.get("max_tokens") or body.get("max_completion_tokens")

    def error_body(self, error: Object) -> JSON:
        return {"error": error}

    def error_frame(self, error: Object) -> bytes:
        return sse(self.error_body(error))


def encode(value: JSON) -> bytes:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")


def sse(data: Object) -> bytes:
    name = f"event: {data['type']}\n".encode() if "type" in data else b""
    return name + b"data: " + encode(data) + b"\n\n"


def halves(text: str) -> list[str]:
    middle = len(text) // 2
    return [piece for piece in (text[:middle], text[middle:]) if piece]


def interleaved(streams: Sequence[Sequence[T]]) -> Iterator[T]:
    """Take a piece of each stream at a time, as parallel calls arrive."""
    return (piece for row in zip_longest(*streams) for piece in row if piece is not None)


def _as_object(arguments: str) -> JSON:
    return json_or_text(arguments or "{}")


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise Rejected(complaint)


def require_legal_name(name: str) -> None:
    require(re.fullmatch(r"[a-zA-Z0-9_-]{1,128}", name), f"{name!r} is no legal name for a tool")


def check_tool_messages(messages: list[Object]) -> None:
    """Require, as Chat and Ollama do, that results directly follow their assistant message."""
    due: list[str] = []
    for message in messages:
        if message["role"] == "tool":
            require(message["tool_call_id"] in due, "a tool message answers no open call")
            parts = content if isinstance(content := message["content"], list) else []
            is_text = isinstance(content, str) or (parts and all("text" in x for x in parts))
            require(is_text, "a tool message's content is not text")
            due.remove(message["tool_call_id"])
            continue
        require(not due, f"these calls have no result: {due}")
        require(message.get("content") or message.get("tool_calls"), "a message is empty")
        due = [call["id"] for call in message.get("tool_calls", ())]
        require(len(set(due)) == len(due), "two calls have one id")
    require(not due, f"these calls have no result: {due}")
    require(messages[-1]["role"] != "assistant", "the history ends with the assistant")


def _check_root(name: str, schema: Object) -> None:
    require(schema.get("type") == "object", f"the schema of {name} is not of the type object")
    for keyword in schema.keys() & {"anyOf", "oneOf", "allOf"}:
        require(False, f"the schema of {name} has {keyword} at its root")
    for part in subschemas(schema):
        require(not isinstance(part.get("items"), list), f"{name} has a tuple of draft 7")


def check_for_openai(function: Object) -> None:
    require_legal_name(name := function["name"])
    if not (schema := function.get("parameters")):
        return
    _check_root(name, schema)
    for part in subschemas(schema):
        require(part.get("type") != "array" or "items" in part, f"an array of {name} has no items")
        if function.get("strict") and part.get("type") == "object":
            is_closed = part.get("additionalProperties") is False
            is_required = {*part.get("properties", ())} == {*part.get("required", ())}
            require(is_closed and is_required, f"the strict schema of {name} leaves a choice")


def check_for_anthropic(tool: Object) -> None:
    require_legal_name(name := tool["name"])
    _check_root(name, tool["input_schema"])
    for part in subschemas(tool["input_schema"]):
        for key in part.get("properties", ()):
            require(_ANTHROPIC_PROPERTY.fullmatch(key), f"{name} has a property named {key!r}")


_RESPONSES_DELTAS = {
    "text": "response.output_text.delta",
    "call": "response.function_call_arguments.delta",
    "thinking": "response.reasoning_summary_text.delta",
}


def _message(content: Object) -> Object:
    return {"type": "message", "role": "assistant", "content": [content]}


def _item(part: Part, suffix: str) -> Object:
    match part.kind:
        case "text":
            return _message({"type": "output_text", "text": part.text})
        case "thinking":
            summary = [{"type": "summary_text", "text": part.text}]
            sealed = f"sealed:{part.text}"
            return {"type": "reasoning", "summary": summary, "encrypted_content": sealed}
        case "call":
            call = {"call_id": f"call_{suffix}", "name": part.name, "arguments": part.text}
            return {"type": "function_call", **call}
        case "server_call":
            return {"type": f"{part.name}_call", "status": "completed"}
    return dict(json.loads(part.text))


class ResponsesWire(Wire):
    base_path = "/v1"
    path = "/v1/responses"
    keep_alive = sse({"type": "keepalive"})
    history_field = "input"

    def render(self, step: Step, turn: Turn) -> Rendered:
        parts = list(step.parts)
        if step.ending == "refusal":
            refusal = _message({"type": "refusal", "refusal": REFUSAL})
            parts.append(Part("item", json.dumps(refusal)))
        response: Object = {"id": f"resp_{turn.number}", "object": "response"}
        opening = response | {"status": "in_progress", "output": []}
        events: list[Object] = [{"type": "response.created", "response": opening}]
        items: list[Object] = []
        for is_call, run in groupby(parts, lambda part: part.kind == "call"):
            streams = []
            for part in run:
                at = {"output_index": len(items)}
                suffix = f"{turn.number}_{len(items)}"
                items.append(item := {"id": f"item_{suffix}"} | _item(part, suffix))
                pieces = halves(part.text) if part.kind in _RESPONSES_DELTAS else []
                added = {"type": "response.output_item.added", **at, "item": _opened(item)}
                deltas = [{"type": _RESPONSES_DELTAS[part.kind], **at, "delta": x} for x in pieces]
                done = {"type": "response.output_item.done", **at, "item": item}
                streams.append([added, *deltas, done])
            events += interleaved(streams) if is_call else chain(*streams)
        word = step.reason or ("incomplete.max_output_tokens" if step.ending == "cap" else None)
        status, _, detail = (word or "completed").partition(".")
        usage = {"input_tokens": turn.input_tokens, "output_tokens": turn.output_tokens}
        response |= {"status": status, "output": items, "usage": usage}
        if detail and status == "failed":
            response["error"] = {"code": detail, "message": "The response failed."}
        elif detail:
            response["incomplete_details"] = {"reason": detail}
        name = status if status in ("incomplete", "failed") else "completed"
        events.append({"type": f"response.{name}", "response": response})
        frames = [sse(event | {"sequence_number": number}) for number, event in enumerate(events)]
        return Rendered(frames[:-1], frames[-1:], response)

    def check(self, body: Object) -> None:
        for tool in body.get("tools", ()):
            if tool["type"] == "function":
                check_for_openai(tool)
        due: list[str] = []
        seen: set[str] = set()
        for item, following in pairwise([*body["input"], {"role": "user"}]):
            kind = item.get("type")
            if kind == "function_call":
                require(item["call_id"] not in seen, "two calls have one id")
                require_legal_name(item["name"])
                seen.add(item["call_id"])
                require(isinstance(_as_object(item["arguments"]), dict), "arguments are no object")
                due.append(item["call_id"])
            elif kind == "function_call_output":
                require(item["call_id"] in due, "an output answers no open call")
                due.remove(item["call_id"])
            elif kind == "reasoning":
                require(following.get("role") != "user", "reasoning lacks its following item")
            elif item.get("role") == "user":
                require(not due, f"these calls have no output: {due}")
            require("created_by" not in item, "created_by is not an input field")
        require(not due, f"these calls have no output: {due}")

    def results(self, history: list[Object]) -> list[str]:
        return [item["output"] for item in history if item.get("type") == "function_call_output"]

    def cap(self, body: Object) -> int | None:
        return body.get("max_output_tokens")

    def error_frame(self, error: Object) -> bytes:
        return sse({"type": "error", "code": error["type"], "message": error["message"]})


def _opened(item: Object) -> Object:
    empty = {"content": [], "arguments": ""}
    return {key: empty.get(key, value) for key, value in item.items()}


_ANTHROPIC_IMAGES = ImageLimit(base64_bytes=10_485_760, pixels=8000)
_MESSAGES_REASONS = {"refusal": "refusal", "cap": "max_tokens", "pause": "pause_turn"}


def _blocks(part: Part, suffix: str, has_run: bool) -> list[tuple[Object, Object, list[Object]]]:
    """Return each block three ways: whole, as it starts, and as its deltas."""
    if part.kind == "item":
        return [(json.loads(part.text), json.loads(part.text), [])]
    if part.kind in ("text", "thinking"):
        block = {"type": part.kind, part.kind: part.text}
        deltas = [{"type": f"{part.kind}_delta", part.kind: piece} for piece in halves(part.text)]
        start = block | {part.kind: ""}
        if part.kind == "thinking":
            block["signature"] = f"signed:{part.text}"
            deltas.append({"type": "signature_delta", "signature": block["signature"]})
        return [(block, start, deltas)]
    kind, prefix = ("tool_use", "toolu") if part.kind == "call" else ("server_tool_use", "srvtoolu")
    head: Object = {"type": kind, "id": f"{prefix}_{suffix}", "name": part.name, "input": {}}
    deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in halves(part.text)]
    blocks = [(head | {"input": _as_object(part.text)}, head, deltas)]
    if part.kind == "server_call" and has_run:
        result = {"type": f"{part.name}_tool_result", "tool_use_id": head["id"], "content": []}
        blocks.append((result, result, []))
    return blocks


def _check_block(block: Object) -> None:
    kind = block["type"]
    require(kind != "text" or block["text"].strip(), "a text block is blank")
    require(kind != "thinking" or block.get("signature"), "no signature")
    require(isinstance(block.get("input", {}), dict), "a call's input is no object")
    if kind == "tool_use":
        require_legal_name(block["name"])
        require(re.fullmatch(r"[a-zA-Z0-9_-]+", block["id"]), f"{block['id']!r} is no legal id")
    if kind == "image" and (data := block["source"].get("data")):
        limit = _ANTHROPIC_IMAGES.passed_by(data)
        require(not limit, f"an image is over {limit}")
    if kind == "tool_result" and isinstance(block.get("content"), list):
        for inner in block["content"]:
            _check_block(inner)


class MessagesWire(Wire):
    path = "/v1/messages"
    keep_alive = sse({"type": "ping"})

    def render(self, step: Step, turn: Turn) -> Rendered:
        blocks = [
            block
            for index, part in enumerate(step.parts)
            for block in _blocks(part, f"{turn.number}_{index}", step.ending != "pause")
        ]
        usage = {"input_tokens": turn.input_tokens, "output_tokens": 1}
        message = {"id": f"msg_{turn.number}", "type": "message", "role": "assistant"}
        opening: Object = {**message, "content": [], "stop_reason": None, "usage": usage}
        events: list[Object] = [{"type": "message_start", "message": opening}]
        for is_call, run in groupby(enumerate(blocks), lambda x: x[1][0]["type"] == "tool_use"):
            streams = [
                [
                    {"type": "content_block_start", "index": index, "content_block": start},
                    *({"type": "content_block_delta", "index": index, "delta": d} for d in deltas),
                    {"type": "content_block_stop", "index": index},
                ]
                for index, (_, start, deltas) in run
            ]
            events += interleaved(streams) if is_call else chain(*streams)
        normal = "tool_use" if any(part.kind == "call" for part in step.parts) else "end_turn"
        stop = {"stop_reason": step.reason or _MESSAGES_REASONS.get(step.ending, normal)}
        output = {"output_tokens": turn.output_tokens}
        return Rendered(
            [sse(event) for event in events],
            [
                sse({"type": "message_delta", "delta": stop, "usage": output}),
                sse({"type": "message_stop"}),
            ],
            {**message, **stop, "content": [block[0] for block in blocks], "usage": usage | output},
            signal_frames=2,
        )

    def check(self, body: Object) -> None:
        require(body.get("max_tokens"), "max_tokens is required")
        for tool in body.get("tools", ()):
            if "input_schema" in tool:
                check_for_anthropic(tool)
        due: list[str] = []
        seen: list[str] = []
        server_due: set[str] = set()
        for message in body["messages"]:
            content = message["content"]
            require(content, "a message is empty")
            blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
            answers = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
            require(sorted(answers) == sorted(due), f"calls {due} were answered by {answers}")
            leading = blocks[: len(answers)]
            require(all(b["type"] == "tool_result" for b in leading), "results must come first")
            if message["role"] == "user":
                require(not server_due or blocks == leading, "text follows an open server call")
            else:
                server_due = {block["id"] for block in blocks if block["type"] == "server_tool_use"}
                server_due -= {block.get("tool_use_id") for block in blocks}
            for block in blocks:
                _check_block(block)
            due = [block["id"] for block in blocks if block["type"] == "tool_use"]
            seen += due
        require(len(set(seen)) == len(seen), "two calls have one id")
        require(not due, f"these calls have no result: {due}")
        is_prefill = message["role"] == "assistant" and all(b["type"] == "text" for b in blocks)
        require(not is_prefill, "the history ends with the assistant's text")

    def results(self, history: list[Object]) -> list[str]:
        blocks = (b for m in history if isinstance(m["content"], list) for b in m["content"])
        return [block["content"] for block in blocks if block["type"] == "tool_result"]

    def error_body(self, error: Object) -> JSON:
        details = {"details": {"error_code": error["code"]}} if error.get("code") else {}
        inner = {"type": error["type"], "message": error["message"], **details}
        return {"type": "error", "error": inner}


_CHAT_FIELDS = {"text": "content", "thinking": "reasoning_content"}


class ChatWire(Wire):
    base_path = "/v1"
    path = "/v1/chat/completions"

    def render(self, step: Step, turn: Turn) -> Rendered:
        message: Object = {"role": "assistant", "content": None}
        deltas = [dict(message)]
        words = [
            (_CHAT_FIELDS[part.kind], part.text) for part in step.parts if part.kind in _CHAT_FIELDS
        ]
        if step.ending == "refusal":
            words.append(("refusal", REFUSAL))
        for key, text in words:
            message[key] = (message.get(key) or "") + text
            deltas += [{key: piece} for piece in halves(text)]
        streams = []
        for index, part in enumerate(part for part in step.parts if part.kind == "call"):
            head = {"id": f"call_{turn.number}_{index}", "type": "function"}
            function = {"name": part.name, "arguments": part.text}
            message.setdefault("tool_calls", []).append({**head, "function": function})
            pieces: list[Object] = [{**head, "function": function | {"arguments": ""}}]
            pieces += [{"function": {"arguments": piece}} for piece in halves(part.text)]
            streams.append([{"tool_calls": [{"index": index, **piece}]} for piece in pieces])
        deltas += interleaved(streams)
        normal = "tool_calls" if streams and step.ending != "refusal" else "stop"
        finish = {"finish_reason": step.reason or ("length" if step.ending == "cap" else normal)}
        usage = {"prompt_tokens": turn.input_tokens, "completion_tokens": turn.output_tokens}
        head = {"id": f"chatcmpl-{turn.number}"}
        return Rendered(
            [sse({**head, "choices": [{"index": 0, "delta": delta}]}) for delta in deltas],
            [
                sse({**head, "choices": [{"index": 0, "delta": {}, **finish}]}),
                sse({**head, "choices": [], "usage": usage}),
                b"data: [DONE]\n\n",
            ],
            {**head, "choices": [{"index": 0, "message": message, **finish}], "usage": usage},
        )

    def check(self, body: Object) -> None:
        check_tool_messages(body["messages"])
        for tool in body.get("tools", ()):
            if tool["type"] == "function":
                check_for_openai(tool["function"])
        for message in body["messages"]:
            require(message.get("tool_calls") != [], "tool_calls is empty")
            for call in message.get("tool_calls", ()):
                require_legal_name(call["function"]["name"])
                arguments = _as_object(call["function"]["arguments"])
                require(isinstance(arguments, dict), "a call's arguments are not a JSON object")


_OLLAMA_FIELDS = {"text": "content", "thinking": "thinking"}


def _line(message: Object, **fields: JSON) -> Object:
    return {"message": {"role": "assistant", "content": "", **message}, "done": False, **fields}


class OllamaWire(Wire):
    path = "/api/chat"
    content_type = "application/x-ndjson"
    keep_alive = b"\n"

    def render(self, step: Step, turn: Turn) -> Rendered:
        lines: list[Object] = []
        message: Object = {}
        for index, part in enumerate((say(REFUSAL) if step.ending == "refusal" else step).parts):
            if key := _OLLAMA_FIELDS.get(part.kind):
                message[key] = message.get(key, "") + part.text
                lines += [_line({key: piece}) for piece in halves(part.text)]
            elif part.kind == "call":
                function = {"name": part.name, "arguments": _as_object(part.text)}
                call = {"id": f"call_{turn.number}_{index}", "function": function}
                message.setdefault("tool_calls", []).append(call)
                lines.append(_line({"tool_calls": [call]}))
        done = {
            "done": True,
            "done_reason": step.reason or ("length" if step.ending == "cap" else "stop"),
            "prompt_eval_count": turn.input_tokens,
            "eval_count": turn.output_tokens,
        }
        return Rendered(
            [encode(line) + b"\n" for line in lines],
            [encode(_line({}, **done)) + b"\n"],
            _line(message, **done),
        )

    def check(self, body: Object) -> None:
        check_tool_messages(body["messages"])
        for tool in body.get("tools", ()):
            properties = (from_path(tool, "function.parameters.properties") or {}).values()
            for schema in properties:
                require(isinstance(schema, dict), "a property's schema is no object")
        for message in body["messages"]:
            for call in message.get("tool_calls", ()):
                require(isinstance(call["function"]["arguments"], dict), "arguments are no object")

    def cap(self, body: Object) -> int | None:
        return int(body.get("options", {}).get("num_predict", 0)) or None

    def error_body(self, error: Object) -> JSON:
        return {"error": error["message"]}

    def error_frame(self, error: Object) -> bytes:
        return encode(self.error_body(error)) + b"\n"


WIRES: dict[str, Wire] = {
    "responses": ResponsesWire(),
    "messages": MessagesWire(),
    "chat": ChatWire(),
    "ollama": OllamaWire(),
}
