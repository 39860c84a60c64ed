"""Request bodies as bytes."""

from pydantic_core import to_json

from turnstate.protocols.values import JSON, Object


class BodyEncoder:
    """One for each run. A history only grows, so each of its items is encoded once."""

    def __init__(self, history_field: str) -> None:
        self._field = history_field
        self._items: list[JSON] = []
        self._encoded: list[bytes] = []

    def encode(self, body: Object) -> bytes:
        field = self._field
        history, known = body[field], len(self._items)
        # Lists compare their items by identity first, so this is quick.
        if history[:known] != self._items:
            known, self._encoded = 0, []
        self._encoded += map(to_json, history[known:])
        self._items = history
        rest = to_json({key: value for key, value in body.items() if key != field})
        return b'%s,"%s":[%s]}' % (rest[:-1], field.encode(), b",".join(self._encoded))
