"""A conversation in neutral terms, the same on every protocol."""

from dataclasses import asdict, dataclass, field
from typing import Literal

from turnstate.protocols.media import Media
from turnstate.protocols.values import JSON, Object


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
        """Plain JSON data, under the names of the attributes."""
        return asdict(self)
