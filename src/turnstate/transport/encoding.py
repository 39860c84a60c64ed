"""Request bodies as bytes."""

from collections.abc import Callable, Sequence

from turnstate.protocols.values import JSON, Object, elements_as_json

Encoded = tuple[list[JSON], Sequence[bytes]]
"""Items of a history, and their JSON in pieces that commas join."""

# Instructions, where a protocol sends them as messages.
_MOST_LEADING_ITEMS = 2


class BodyEncoder:
    """One for each run. A history only grows, so each of its items is encoded once."""

    def __init__(self, history_field: str) -> None:
        self._field = history_field
        self._items: list[JSON] = []
        self._encoded: list[bytes] = []

    def encode(self, body: Object, past: Callable[[], Encoded]) -> bytes:
        """`past` gives what earlier runs have encoded already."""
        field = self._field
        history, known = body[field], len(self._items)
        # Lists compare their items by identity first, so this is quick.
        if not known or history[:known] != self._items:
            known, self._encoded = _start_of(history, *past())
        self._encoded.append(elements_as_json(history[known:]))
        self._items = history
        rest = elements_as_json([{key: value for key, value in body.items() if key != field}])
        items = b",".join(filter(None, self._encoded))
        return b'%s,"%s":[%s]}' % (rest[:-1], field.encode(), items)


def _start_of(
    history: list[JSON], past: list[JSON], pieces: Sequence[bytes]
) -> tuple[int, list[bytes]]:
    for place, item in enumerate(history[: _MOST_LEADING_ITEMS + 1] if past else ()):
        if item is past[0] and history[place : place + len(past)] == past:
            return place + len(past), [elements_as_json(history[:place]), *pieces]
    return 0, []
