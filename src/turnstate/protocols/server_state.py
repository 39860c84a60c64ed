"""Ways to leave out the part of a history that the server already holds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from turnstate.protocols.values import Object

ServerState = Literal["previous_response_id", "conversation", "thread"]
THREADS_BETA = "message-threads-2026-08-12"


@dataclass(frozen=True)
class Way:
    protocol: str
    start: Callable[[Object], Object]
    shorten: Callable[[Object, str, int], Object]
    """From a whole body, the id under which its first items are held, and their number."""


def _continue_thread(body: Object, message_id: str, held: int) -> Object:
    # A thread keeps the system prompt and the tools that it was created with.
    rest = {key: value for key, value in body.items() if key not in ("system", "tools")}
    thread = {"type": "continue", "previous_message_id": message_id}
    return rest | {"messages": body["messages"][held:], "thread": thread}


def _by_field(name: str) -> Way:
    return Way(
        "responses", dict, lambda body, id, held: body | {"input": body["input"][held:], name: id}
    )


WAYS: dict[str, Way] = {
    "previous_response_id": _by_field("previous_response_id"),
    "conversation": _by_field("conversation"),
    "thread": Way("messages", lambda body: body | {"thread": {"type": "create"}}, _continue_thread),
}
