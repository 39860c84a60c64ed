"""Ways to leave out the part of a history that the server already holds."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from turnstate.protocols.reply import Reply
from turnstate.protocols.values import JSON, Object, without

ServerState = Literal["previous_response_id", "conversation", "thread"]


@dataclass(frozen=True)
class Way:
    protocol: str
    field: str
    """The request field that names what the server holds."""
    start: Callable[[Object], Object]
    shorten: Callable[[Object, str, int], Object]
    """From a whole body, the id under which its first items are held, and their number."""
    opened_at: str | None = None
    """The path at which an object for the conversation is made first, if this way needs one."""
    beta: str | None = None


def _continue_thread(body: Object, message_id: str, held: int) -> Object:
    # A thread keeps the system prompt and the tools that it was created with.
    rest = without(body, "system", "tools")
    thread = {"type": "continue", "previous_message_id": message_id}
    return rest | {"messages": body["messages"][held:], "thread": thread}


def _by_field(name: str, opened_at: str | None = None) -> Way:
    def shorten(body: Object, held_as: str, held: int) -> Object:
        return body | {"input": body["input"][held:], name: held_as}

    return Way("responses", name, dict, shorten, opened_at)


def _create_thread(body: Object) -> Object:
    return body | {"thread": {"type": "create"}}


WAYS: dict[str, Way] = {
    "previous_response_id": _by_field("previous_response_id"),
    "conversation": _by_field("conversation", opened_at="/conversations"),
    "thread": Way(
        "messages", "thread", _create_thread, _continue_thread, beta="message-threads-2026-08-12"
    ),
}


@dataclass(frozen=True, slots=True)
class Anchor:
    """The server holds the conversation under `id`, up to and with the model's latest turn."""

    id: str
    basis: str
    """The way, and a digest of what the server holds besides: the instructions and the tools."""
    length: int = 0
    """In a run's first record, how many items of its history that is."""

    @property
    def can_branch(self) -> bool:
        """Whether two runs can follow it. An object that grows with each would mix them up."""
        return _way_of(self.basis).opened_at is None


def basis_for(way: ServerState, held: JSON) -> str:
    return f"{way}:{hashlib.sha256(json.dumps(held).encode()).hexdigest()[:12]}"


def _way_of(basis: str) -> Way:
    return WAYS[basis.partition(":")[0]]


def anchor_after(basis: str, first: Reply, last: Reply) -> Anchor | None:
    """Return the anchor that the first and the last reply of the kept attempt give, if any."""
    held_as = first.conversation if _way_of(basis).opened_at else last.response_id
    return Anchor(held_as, basis) if held_as and last.history and not last.is_altered else None
