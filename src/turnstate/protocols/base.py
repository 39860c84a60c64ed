"""What a protocol has to provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from turnstate.protocols.faults import Fault
from turnstate.protocols.reply import Reply, WireCall
from turnstate.protocols.values import JSON, Object, text_in


@dataclass(frozen=True)
class ToolSchema:
    name: str
    description: str
    parameters: Object


@dataclass(frozen=True, slots=True)
class ToolResult:
    call: WireCall
    text: str
    is_error: bool


@dataclass(frozen=True, slots=True)
class Request:
    """The parts of a request that turnstate decides. `params` are laid over them afterwards."""

    model: str
    instructions: str
    history: Sequence[JSON]
    tools: list[Object]
    window: int | None = None
    container: str | None = None


class Reader(ABC):
    """Folds the frames of one response."""

    def __init__(self, id_prefix: str) -> None:
        self._id_prefix = id_prefix
        self.texts: list[str] = []
        """The text deltas so far."""
        self.progress = 0
        """Counts the frames that were more than a keep-alive."""
        self.trigger: str | None = None
        """Set once the terminal signal has been read."""
        self.error: Fault | None = None
        self.response_id: str | None = None
        self.on_closed_call: Callable[[WireCall], None] | None = None
        self.on_response_id: Callable[[str], None] | None = None

    @abstractmethod
    def feed(self, frame: Object) -> None: ...

    @abstractmethod
    def reply(self) -> Reply:
        """The content so far. The receiver adds how the response ended."""

    def end(self) -> None:  # noqa: B027
        """The server ended the body on purpose."""

    @property
    def is_closed(self) -> bool:
        """Whether further frames can no longer matter."""
        return self.trigger is not None

    def _call_id(self, given: JSON, earlier: Sequence[WireCall]) -> str:
        """Results are paired by id, so a missing or repeated one is replaced, in history too."""
        call_id = text_in(given)
        if call_id and all(call.id != call_id for call in earlier):
            return call_id
        return f"call_{self._id_prefix}_{len(earlier)}"


class Protocol(ABC):
    name: ClassVar[str]
    path: ClassVar[str]
    owned_fields: ClassVar[tuple[str, ...]]
    """Request fields that `params` may not set."""
    cap_fields: ClassVar[tuple[str, ...]]
    """Where the token cap can go, as dotted paths: first for an imitation, last for the vendor."""
    vendor_needs_cap: ClassVar[bool] = False
    format_silences_tools: ClassVar[bool] = False
    """Whether even the vendor's own server makes no calls while it enforces an output format."""

    @abstractmethod
    def declare(self, tools: Sequence[ToolSchema]) -> list[Object]: ...

    @abstractmethod
    def output_format(self, schema: Object) -> Object:
        """The request fields that ask for this schema; empty if the protocol cannot express it."""

    @abstractmethod
    def body(self, request: Request) -> Object: ...

    @abstractmethod
    def results(self, results: Sequence[ToolResult]) -> list[JSON]: ...

    @abstractmethod
    def reader(self, id_prefix: str, earlier: Reply | None = None) -> Reader:
        """`earlier` is the part already read, when a stream is resumed."""

    def user_message(self, text: str) -> JSON:
        return {"role": "user", "content": text}

    def before_new_prompt(self, history: Sequence[JSON]) -> list[JSON]:
        """A conversation in the form that a new user message may follow."""
        return list(history)


def overlay(body: Object, fields: Mapping[str, JSON]) -> Object:
    """Lay fields over a body, changing neither: objects merge, tools join, and None removes."""
    merged = dict(body)
    for key, value in fields.items():
        below = merged.get(key)
        if isinstance(below, dict) and isinstance(value, dict):
            value = overlay(below, value)
        elif key == "tools" and isinstance(below, list):
            value = [*below, *value]
        merged[key] = value
        if value is None:
            del merged[key]
    return merged


def at_path(path: str, value: JSON) -> Object:
    for key in reversed(path.split(".")):
        value = {key: value}
    return dict(value)


def from_path(fields: JSON, path: str) -> JSON:
    for key in path.split("."):
        fields = fields.get(key) if isinstance(fields, dict) else None
    return fields


def with_system_message(request: Request) -> list[JSON]:
    system = [{"role": "system", "content": request.instructions}] if request.instructions else []
    return [*system, *request.history]


def present(**fields: JSON) -> Object:
    """The fields that have a value. Servers reject an empty `tools` list or a null `system`."""
    return {key: value for key, value in fields.items() if value}
