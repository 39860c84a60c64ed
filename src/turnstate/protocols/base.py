"""What a protocol has to provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from turnstate.protocols.faults import Fault, read_fault
from turnstate.protocols.media import ImageLimit, Media, Parts
from turnstate.protocols.reply import Reply, WireCall
from turnstate.protocols.values import JSON, Object, at_path, overlay, text_in, without


@dataclass(frozen=True)
class ToolSchema:
    name: str
    description: str
    parameters: Object
    vendor: Mapping[str, JSON] = field(default_factory=dict)
    """With a `type`, the whole declaration of a built-in. Without, more fields for ours."""
    is_raw: bool = False
    """Someone else wrote the schema, so it goes out as it is and not in a strict dialect."""


@dataclass(frozen=True, slots=True)
class ToolResult:
    call: WireCall
    text: str
    is_error: bool
    data: JSON = None
    """The result itself, if it is small enough to be shown whole."""
    media: Sequence[Media] = ()
    was_approved: bool = False

    @property
    def parts(self) -> Parts:
        return [self.text, *self.media]


@dataclass(frozen=True, slots=True)
class Request:
    """The parts of a request that turnstate decides, apart from the history."""

    model: str
    instructions: str
    tools: list[Object]
    window: int | None = None
    container: str | None = None
    wants_usage: bool = True
    may_be_stored: bool = False


class Aside(NamedTuple):
    """A piece of a response under way that is not its text."""

    text: str
    call: object = None
    """What tells one call of the response from the others. None for reasoning."""
    name: str = ""


class Reader(ABC):
    """Folds the frames of one response."""

    def __init__(self, id_prefix: str) -> None:
        self._id_prefix = id_prefix
        self.texts: list[str] = []
        """The text deltas so far."""
        self.asides: list[Aside] = []
        self.progress = 0
        """Counts the frames that were more than a keep-alive."""
        self.trigger: str | None = None
        """Set once the terminal signal has been read."""
        self.saw_done = False
        self.error: Fault | None = None
        self.response_id: str | None = None
        self.model: str | None = None
        self.on_closed_call: Callable[[WireCall], None] | None = None
        self.on_response_id: Callable[[str], None] | None = None

    def take(self, frame: Object | None) -> None:
        """Take the next frame, or None for `[DONE]`. Errors look alike on every protocol."""
        if self.saw_done or self.is_closed:
            return
        if frame is None:
            self.saw_done = True
            self.end()
            return
        if (frame.get("error") and "status" not in frame) or frame.get("type") == "error":
            self.error = self.error or read_fault(frame)
        self.model = self.model or _model_in(frame)
        self.feed(frame)

    @abstractmethod
    def feed(self, frame: Object) -> None: ...

    @abstractmethod
    def reply(self) -> Reply:
        """Return the content so far. The receiver adds how the response ended."""

    def end(self) -> None:  # noqa: B027
        """Note that the server ended the body on purpose."""

    @property
    def is_closed(self) -> bool:
        """Whether further frames can no longer matter."""
        return self.trigger is not None

    def _call_id(self, given: JSON, earlier: Sequence[WireCall]) -> str:
        """Return the id to pair the result by. A missing or repeated one is replaced."""
        call_id = text_in(given)
        if call_id and all(call.id != call_id for call in earlier):
            return call_id
        return f"call_{self._id_prefix}_{len(earlier)}"


class Protocol(ABC):
    name: ClassVar[str]
    path: ClassVar[str]
    history_field: ClassVar[str] = "messages"
    owned_fields: ClassVar[tuple[str, ...]]
    """Request fields that `params` may not set."""
    cap_fields: ClassVar[tuple[str, ...]]
    """Where the token cap can go, as dotted paths: first for an imitation, last for the vendor."""
    vendor_needs_cap: ClassVar[bool] = False
    format_silences_tools: ClassVar[bool] = False
    """Whether even the vendor's own server makes no calls while it enforces an output format."""
    format_field: ClassVar[str]
    """Where an output format goes, as a dotted path."""
    reads_pdfs: ClassVar[bool] = True
    stores_responses: ClassVar[bool] = False
    """Whether its servers keep each response, unless the request says otherwise."""
    leaves_server_calls_open: ClassVar[bool] = False
    """Whether a response may end on a call to a server's tool, which runs in the next one."""
    image_limit: ClassVar[ImageLimit] = ImageLimit()
    signs_history: ClassVar[bool] = False
    """Whether reasoning is valid only after the very history that it was written after."""
    needs_turn_after_results: ClassVar[bool] = False
    """Whether some of its servers take no user's message straight after a tool's."""

    @abstractmethod
    def declare(self, tools: Sequence[ToolSchema], wants_strict: bool) -> list[Object]: ...

    @abstractmethod
    def turn_with_calls(self, turn: Sequence[Object], calls: Sequence[WireCall]) -> list[JSON]:
        """Return the model's turn with `calls` after its text."""

    @abstractmethod
    def output_format(self, schema: Object) -> Object:
        """Return the request fields that ask for `schema`, or none if the protocol cannot."""

    @abstractmethod
    def body(self, request: Request) -> Object:
        """Return a request's body. The history is later appended to its `history_field`."""

    @abstractmethod
    def results(self, results: Sequence[ToolResult]) -> list[JSON]: ...

    @abstractmethod
    def reader(self, id_prefix: str) -> Reader:
        """Return a reader for one response."""

    @abstractmethod
    def user_content(self, parts: Parts) -> Object:
        """Return the fields of a user's message that holds media."""

    def unanswered_calls(self, history: Sequence[Object]) -> list[str]:
        """Return the ids of calls without a result. Results may lack ids, so they go by order."""
        waiting: list[str] = []
        for message in history:
            if message.get("role") == "tool":
                waiting = waiting[1:]
            elif waiting:
                break
            else:
                waiting = [str(call.get("id")) for call in message.get("tool_calls") or ()]
        return waiting

    def user_message(self, *parts: str | Media) -> JSON:
        if all(isinstance(part, str) for part in parts):
            return {"role": "user", "content": "\n\n".join(map(str, parts))}
        return {"role": "user", **self.user_content(parts)}

    def model_turn(self, text: str) -> list[Object]:
        """Return a turn without reasoning. The text may be empty, if calls are to follow."""
        return [{"role": "assistant", "content": text}]

    def carried_over(self, history: Sequence[JSON], *, has_prompt: bool) -> list[JSON]:
        """Return an ended run's conversation, in the form that a new run may send."""
        return list(history)

    def built_in(self, declaration: Mapping[str, JSON]) -> tuple[str, str] | None:
        """Return the name and call type of a provider's tool, if it is the client's to run."""
        return None

    def runs_on_server(self, call: WireCall) -> bool:
        """Return whether the call only asks for leave to run one of the server's own tools."""
        return False

    def needs_confirmation(self, call: WireCall) -> bool:
        """Return whether the provider wants a person to allow the call."""
        return False

    def declarations(self, tools: Sequence[ToolSchema], wants_strict: bool) -> list[Object]:
        ours = iter(
            self.declare([tool for tool in tools if "type" not in tool.vendor], wants_strict)
        )
        return [
            dict(tool.vendor) if "type" in tool.vendor else overlay(next(ours), tool.vendor)
            for tool in tools
        ]


def unforced(choice: JSON) -> JSON:
    """Return a `tool_choice` that leaves the model free to answer, and is otherwise the same."""
    if not isinstance(choice, dict):
        return "auto" if choice == "required" else choice
    if choice.get("type") in ("any", "tool"):
        return without(choice, "name") | {"type": "auto"}
    if choice.get("type") == "allowed_tools":
        path = "allowed_tools.mode" if "allowed_tools" in choice else "mode"
        return overlay(choice, at_path(path, "auto"))
    return choice if choice.get("type") in ("auto", "none") else "auto"


def system_messages(request: Request) -> list[JSON]:
    return [{"role": "system", "content": request.instructions}] if request.instructions else []


def _model_in(frame: Object) -> str | None:
    """Return the model that a frame names, in itself or in the response that it opens."""
    for holder in (frame, frame.get("response"), frame.get("message")):
        if isinstance(holder, dict) and isinstance(model := holder.get("model"), str):
            return model
    return None
