"""Put a turn into the words of a model that did not write it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from turnstate.protocols.base import Protocol, ToolResult
from turnstate.protocols.history.messages import read_history
from turnstate.protocols.history.normalising import plain_id
from turnstate.protocols.history.shapes import (
    IMAGES,
    PDFS,
    REASONING_FIELDS,
    REASONING_PARTS,
    TEXTS,
    objects,
)
from turnstate.protocols.reply import Reply, WireCall, function_call
from turnstate.protocols.values import JSON, Object

_CARRIED = {
    *TEXTS, *IMAGES, *PDFS, None, "message",
    "tool_use", "tool_result", "function_call", "function_call_output",
}  # fmt: skip
_REASONING = {*REASONING_FIELDS, *REASONING_PARTS}


@dataclass(frozen=True, slots=True)
class Origin:
    """The model that wrote a turn, or that is to read it."""

    protocol: str
    model: str
    rank: int = 0
    """0 for an agent's own model, 1 for its first fallback, and so on."""

    def __str__(self) -> str:
        return f"{self.protocol}:{self.model}"

    def is_like(self, other: "Origin") -> bool:
        """Return whether the two are taken to be on one server."""
        return (self.protocol, self.rank) == (other.protocol, other.rank)

    def takes_as_it_is(self, reply: Reply, writer: "Origin") -> bool:
        """Return whether a reply needs no translation.

        Another model's reasoning can get a request rejected, but its server's work is of use.
        """
        has_own_parts = reply.server_items or any(x.type != "function" for x in reply.calls)
        return self == writer or (self.is_like(writer) and bool(has_own_parts))


def as_plain_call(call_id: str, name: str, arguments: JSON) -> WireCall:
    """Return a call with an id and arguments that every server takes."""
    return function_call(plain_id(call_id), name, arguments if isinstance(arguments, dict) else {})


def plain_turn(protocol: Protocol, text: str, calls: Sequence[WireCall]) -> list[JSON]:
    turn = protocol.model_turn(text := text if text.strip() else "")
    if calls:
        return protocol.turn_with_calls(turn, calls)
    return list(turn) if text else []


def translated(history: Sequence[Object], protocol: Protocol) -> Iterator[JSON]:
    """Yield a history, from any protocol's JSON, as the items of `protocol`."""
    unanswered: list[tuple[str, WireCall]] = []
    for place, (role, run) in enumerate(groupby(read_history(history), lambda x: x.role)):
        messages = list(run)
        if role == "assistant":
            (turn,) = messages
            unanswered = [
                (x.id, as_plain_call(f"{place} {number}", x.name, x.arguments))
                for number, x in enumerate(turn.calls)
            ]
            yield from plain_turn(protocol, turn.text, [call for _, call in unanswered])
        elif role == "tool":
            results = []
            for told in messages[: len(unanswered)]:
                # Ollama's results may lack ids, and then follow the order of their calls.
                pair = next((x for x in unanswered if x[0] == told.calls[0].id), unanswered[0])
                unanswered.remove(pair)
                has_failed = told.calls[0].state == "failed"
                results.append(ToolResult(pair[1], told.text, has_failed, media=told.media))
            yield from protocol.results(results) if results else ()
        else:
            for said in messages:
                words = [said.text] if said.text else []
                yield protocol.user_message(*words, *said.media)


def not_carried(history: Sequence[Object]) -> set[str]:
    """Return the kinds of thing in a history that a translation leaves out."""
    kinds = set()
    for item in history:
        kinds |= {part.get("type") for part in [item, *objects(item.get("content"))]}
        kinds |= {name for name in _REASONING if item.get(name)}
    return {"reasoning" if kind in _REASONING else str(kind) for kind in kinds - _CARRIED}
