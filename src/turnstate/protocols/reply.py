"""What one HTTP exchange with a model yielded, in the same shape for every protocol."""

import json
from dataclasses import dataclass, field, replace
from typing import Literal

from turnstate.protocols.faults import Fault
from turnstate.protocols.values import JSON, Object, clean_text, parse_exactly

Transport = Literal[
    "complete",  # the terminal signal was read
    "retrieved",  # the terminal signal was read later, by the response's id
    "unfinished",  # the server says that it is still working
    "lost",  # no terminal signal
    "stream_error",
    "http_error",
    "not_sent",
    "unreadable",
    "abandoned",  # we stopped reading: cancelled or out of time
]
PromptFit = Literal["whole", "cut", "unknown"]


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts. Cached tokens are part of the input, and reasoning is part of the output."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    unknown_attempts: int = 0
    """Attempts that may have used more tokens than they reported. The counts are then a floor."""
    cache_write_1h_tokens: int = 0
    web_searches: int = 0
    cost: float | None = None
    """US dollars at list prices, for the tokens that are counted here and have a price."""

    @property
    def total_tokens(self) -> int:
        """Input and output together."""
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            self.unknown_attempts + other.unknown_attempts,
            self.cache_write_1h_tokens + other.cache_write_1h_tokens,
            self.web_searches + other.web_searches,
            other.cost if self.cost is None else self.cost + (other.cost or 0),
        )


@dataclass(frozen=True, slots=True)
class WireCall:
    """A call as the model wrote it. `arguments` is None when `text` is not one JSON object."""

    id: str
    name: str
    text: str
    arguments: JSON = None
    problem: str | None = None
    type: str = "function"
    echo: Object = field(default_factory=dict)
    """Fields that the result must repeat."""
    undone: list[str] = field(default_factory=list)
    """The encodings that were undone to read it, in words."""

    @property
    def history_text(self) -> str:
        return "{}" if self.problem else self.text


def function_call(
    call_id: str, name: str, arguments: JSON, *, type: str = "function", echo: Object | None = None
) -> WireCall:
    """Parse arguments that came as JSON text or as a value. Absent or empty ones mean `{}`."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    if arguments is None or not text.strip():
        text = "{}"
    undone = []
    try:
        value, problem = parse_exactly(text), None
        if value is None:
            text, value, undone = "{}", {}, ["the arguments were null, for none"]
        elif isinstance(value, str) and value.lstrip().startswith("{"):
            text, value = value, parse_exactly(value)
            undone = ["the arguments were JSON inside a text"]
    except ValueError as error:
        value, problem = None, f"they are not valid JSON ({error})"
    if not problem and not isinstance(value, dict):
        value, problem = None, "they are not a JSON object"
    call_id, name, text = map(clean_text, (call_id, name, text))
    return WireCall(call_id, name, text, value, problem, type, echo or {}, undone)


@dataclass(frozen=True, slots=True)
class Window:
    """A local model's context window: as loaded, and at most. None where the server won't say."""

    current: int | None = None
    maximum: int | None = None


@dataclass(slots=True)
class Reply:
    trigger: str = "stream_lost"
    transport: Transport = "lost"
    stop_reason: str | None = None
    detail: str | None = None
    """What the provider adds to the reason: an incomplete reason, or a refusal's category."""
    text: str = ""
    answer: str = ""
    """The text without commentary."""
    last_text: str = ""
    """The part of the answer that follows all tool work; structured output is read from it."""
    refusal: str | None = None
    calls: list[WireCall] = field(default_factory=list)
    server_items: list[str] = field(default_factory=list)
    unknown_items: list[str] = field(default_factory=list)
    has_cut_items: bool = False
    items: list[JSON] = field(default_factory=list)
    """The vendor's own output, as far as it arrived."""
    history: list[JSON] = field(default_factory=list)
    """What goes back to the server if this turn is kept."""
    usage: Usage | None = None
    response_id: str | None = None
    request_id: str | None = None
    container: str | None = None
    conversation: str | None = None
    is_altered: bool = False
    """Whether `history` differs from what the server would remember of this turn."""
    cursor: int | None = None
    window: Window | None = None
    prompt_fit: PromptFit | None = None
    """Whether the model saw all of the prompt, on a server that may cut it and can be asked."""
    error: Fault | None = None
    model: str | None = field(default=None, compare=False, repr=False)
    """The model that the server says has answered. It is for spans and metrics, and not stored."""

    @property
    def never_started(self) -> bool:
        """Whether the request was not sent, or the server turned it away without any work."""
        if self.transport == "http_error":
            return self.error is not None and self.error.was_turned_away
        return self.transport == "not_sent"

    @property
    def was_compacted(self) -> bool:
        """Whether the server has put a summary of its own in place of all earlier turns."""
        return "compaction" in self.server_items

    def saying(self, text: str | None) -> "Reply":
        """Return the reply with `text` as its answer, or unchanged for None."""
        return self if text is None else replace(self, text=text, answer=text, last_text=text)
