"""What the four scripted protocols share: rendering a reply, and checking a request."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import TypeVar

from turnstate.protocols.schemas import subschemas
from turnstate.protocols.values import JSON, Object
from turnstate.testing.script import Step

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


def as_object(arguments: str) -> JSON:
    try:
        return json.loads(arguments or "{}")
    except (ValueError, RecursionError):
        return arguments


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
