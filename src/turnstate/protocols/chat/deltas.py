"""Put a Chat message's pieces together, in the many ways that servers split them."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby

from turnstate.protocols.base import Aside
from turnstate.protocols.reply import WireCall, function_call
from turnstate.protocols.values import JSON, Object, object_in, objects_in, text_in
from turnstate.protocols.wire.snapshots import Sighting, joined_arguments, superseded

_JOINED_DETAILS = ("text", "summary")
# Chat has no "this call is closed" event. Parsing after every piece would be quadratic.
_MAX_CLOSE_CHECKS = 32


@dataclass(slots=True)
class CallParts:
    id: str = ""
    name: str = ""
    type: str = "function"
    slot: JSON = None
    pieces: list[str] = field(default_factory=list)
    other_fields: Object = field(default_factory=dict)
    close_checks_left: int = _MAX_CLOSE_CHECKS

    def call(self, call_id: str) -> WireCall:
        is_text = self.type == "custom"
        arguments = {"input": "".join(self.pieces)} if is_text else joined_arguments(self.pieces)
        return function_call(call_id, self.name, arguments, type=self.type)

    def entry(self, call_id: str, arguments: str) -> Object:
        body = {"name": self.name, "arguments": arguments}
        return {"id": call_id, "type": self.type, self.type: body, **self.other_fields}

    def is_whole_before(self, piece: str) -> bool:
        """Whether the piece opens a second object, where it cannot go on with the first."""
        return (
            bool(self.pieces)
            and self.pieces[-1].rstrip().endswith("}")
            and piece.lstrip().startswith("{")
            and (not self.call("").problem)
        )


class CallDeltas:
    def __init__(self) -> None:
        self.calls: list[CallParts] = []
        self._by_index: dict[JSON, CallParts] = {}

    def add(
        self, delta: Object, *, is_whole: bool, on_closed: Callable[[WireCall], None] | None
    ) -> Aside:
        kind = text_in(delta.get("type")) or "function"
        body = object_in(delta.get(kind))
        call_id, name = text_in(delta.get("id")), text_in(body.get("name"))
        piece = body.get("input" if kind == "custom" else "arguments")
        if not isinstance(piece, str):
            piece = "" if piece is None else json.dumps(piece)
        slot = None if is_whole else delta.get("index") or 0
        parts = None if is_whole else self._continued(delta.get("index"), call_id, name)
        if parts and name and parts.is_whole_before(piece):
            parts = None
        if parts is None:
            self.calls.append(parts := CallParts(type=kind, slot=slot))
        self._by_index[delta.get("index")] = parts
        parts.id, parts.name = parts.id or call_id, parts.name or name
        for key, value in delta.items():
            if key not in ("index", "id", "type", kind) and value is not None:
                parts.other_fields[key] = value
        if piece:
            parts.pieces.append(piece)
        if on_closed and parts.close_checks_left and piece.rstrip().endswith("}"):
            parts.close_checks_left -= 1
            if not (call := parts.call(parts.id)).problem:
                parts.close_checks_left = 0
                on_closed(call)
        return Aside(piece, id(parts), parts.name)

    def distinct(self) -> list[CallParts]:
        """The calls without those that were only another sighting of one of them."""
        if len(self.calls) < 2:
            return self.calls
        needless = superseded([Sighting(x.call(x.id), x.slot) for x in self.calls])
        for position, fuller in needless.items():
            parts, kept = self.calls[position], self.calls[fuller]
            kept.id, kept.other_fields = kept.id or parts.id, parts.other_fields | kept.other_fields
        return [parts for position, parts in enumerate(self.calls) if position not in needless]

    def _continued(self, index: JSON, call_id: str, name: str) -> CallParts | None:
        """The call that a delta goes on with, if any."""
        if index is not None:
            parts = self._by_index.get(index)
        else:
            parts = self.calls[-1] if self.calls else None
        if parts and call_id and parts.id and call_id != parts.id:
            # Some servers put every call at one index; others change the id with every piece.
            known = next((call for call in reversed(self.calls) if call.id == call_id), None)
            return known or (None if name else parts)
        if parts and name and parts.name and name != parts.name and not call_id:
            return None
        return parts


def content_for_history(content: list[str | Object]) -> JSON:
    """Plain text, unless the server sent other parts, such as thinking, that it wants back."""
    if all(isinstance(part, str) for part in content):
        return "".join(map(str, content)) or None
    merged: list[Object] = []
    for kind, run in groupby(content, lambda p: "text" if isinstance(p, str) else p.get("type")):
        parts: list[JSON] = list(run)
        if kind == "text":
            merged.append({"type": "text", "text": "".join(parts)})
        elif kind == "thinking" and all(isinstance(part.get(kind), list) for part in parts):
            inner = [piece for part in parts for piece in objects_in(part[kind])]
            merged.append(parts[-1] | {kind: merge_details(inner)})
        else:
            merged += parts
    return merged


def merge_details(details: list[Object]) -> list[Object]:
    """Join streamed reasoning: neighbouring pieces of one type and index are one entry."""
    merged = []
    for _, run in groupby(details, lambda detail: (detail.get("type"), detail.get("index"))):
        pieces = list(run)
        if any("data" in piece for piece in pieces):
            merged += pieces
            continue
        entry: Object = {}
        for piece in pieces:
            entry |= {key: value for key, value in piece.items() if value or key not in entry}
        for key in _JOINED_DETAILS:
            if key in entry:
                entry[key] = "".join(text_in(piece.get(key)) for piece in pieces)
        merged.append(entry)
    return merged
