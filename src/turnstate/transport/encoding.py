"""Request bodies as bytes."""

from pydantic_core import to_json

from turnstate.protocols.values import JSON, Object

_HISTORY_FIELDS = ("input", "messages")


class BodyEncoder:
    """One for each run. A history only grows, so each of its items is encoded once."""

    def __init__(self) -> None:
        self._items: list[JSON] = []
        self._encoded: list[bytes] = []

    def encode(self, body: Object) -> bytes:
        field = next(name for name in _HISTORY_FIELDS if name in body)
        history, known = body[field], len(self._items)
        # Lists compare their items by identity first, so this is quick.
        if history[:known] != self._items:
            known, self._encoded = 0, []
        self._encoded += map(to_json, history[known:])
        self._items = history
        rest = to_json({key: value for key, value in body.items() if key != field})
        return b'%s,"%s":[%s]}' % (rest[:-1], field.encode(), b",".join(self._encoded))
