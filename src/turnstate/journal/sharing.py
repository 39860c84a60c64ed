"""Store once what a record holds several times.

A reply has its text in the vendor's items, in what goes back to the server, and in turnstate's own
fields. The strings of a record that have eight characters or more are numbered as they come, and a
later value refers to an earlier one:

    "@@3"         the same as string 3
    "@@3:10:80"   its characters from 10 up to 80
    "@@3{"        the object of which string 3 is the JSON text
    "@@["         the same as the reply's items
    "@@!..."      a string that itself begins with the mark
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from turnstate.journal.tags import to_data
from turnstate.protocols.values import JSON, Object, copied

_MARK = "@@"
_ITEMS = f"{_MARK}["
_SHORTEST = 8
# Each search reads the whole text, so their number must not grow with the reply.
_MOST_FAILED_SEARCHES = 64


class _Sharer:
    def __init__(self, whole_text: str, items: list[JSON] | None) -> None:
        self._items, self._has_passed_items = items, False
        self._count = 0
        self._references: dict[str, str] = {}
        self._objects: dict[tuple[str, ...], dict[str, str]] = {}
        """References to JSON texts: by the keys of the object, and then by its usual text."""
        self._whole_text, self._position, self._failed_searches = whole_text, 0, 0

    def shared(self, value: Any) -> JSON:
        if isinstance(value, str):
            return self._string(value)
        if isinstance(value, dict):
            alike = self._objects.get(tuple(value)) if self._objects else None
            if alike and (reference := alike.get(json.dumps(value, default=to_data))):
                return reference
            return {key: self.shared(part) for key, part in value.items()}
        if isinstance(value, list | tuple):
            if self._has_passed_items and self._is_like_items(value):
                return _ITEMS
            parts = list(map(self.shared, value))
            self._has_passed_items |= bool(value) and value is self._items
            return parts
        if value is None or isinstance(value, int | float):
            return value
        return self.shared(to_data(value))

    def _is_like_items(self, value: Sequence[Any]) -> bool:
        # Equality alone would take 1 for true, and overlook the order of keys.
        return value == self._items and json.dumps(value) == json.dumps(self._items)

    def _string(self, text: str) -> str:
        if text.startswith(_MARK):
            return f"{_MARK}!{text}"
        if len(text) < _SHORTEST:
            return text
        reference = self._references.get(text) or self._part_of_whole(text)
        if reference and len(reference) < len(text):
            self._references[text] = reference
            return reference
        self._references[text] = reference = f"{_MARK}{self._count}"
        self._count += 1
        if text[0] == "{":
            with suppress(ValueError, RecursionError):
                parsed = json.loads(text)
                self._objects.setdefault(tuple(parsed), {})[json.dumps(parsed)] = reference + "{"
        return text

    def _part_of_whole(self, text: str) -> str | None:
        """The blocks of a text come in order, so the search goes on from the last one."""
        whole, start = self._whole_text, self._position
        if whole not in self._references:
            return None
        if not whole.startswith(text, start):
            if self._failed_searches == _MOST_FAILED_SEARCHES:
                return None
            if (start := whole.find(text)) < 0:
                self._failed_searches += 1
                return None
        self._position = start + len(text)
        return f"{self._references[whole]}:{start}:{self._position}"


def shared(record: object, whole_text: str = "", items: list[JSON] | None = None) -> Object:
    """`whole_text` is a string of the record, of which later ones may be parts.

    `items` are those of the record's reply.
    """
    return dict(_Sharer(whole_text, items).shared(record))


def unshared(data: Object) -> Object:
    strings: list[str] = []
    stored_items, items = data.get("reply", {}).get("items"), list[JSON]()

    def restored(value: JSON) -> JSON:
        if isinstance(value, dict):
            return {key: restored(part) for key, part in value.items()}
        if isinstance(value, list):
            parts = list(map(restored, value))
            if value is stored_items:
                items.extend(parts)
            return parts
        if value == _ITEMS:
            return copied(items)
        if not isinstance(value, str):
            return value
        if value.startswith(_MARK):
            return _referred_to(value.removeprefix(_MARK), strings)
        if len(value) >= _SHORTEST:
            strings.append(value)
        return value

    return dict(restored(data))


def _referred_to(reference: str, strings: list[str]) -> JSON:
    if reference.startswith("!"):
        return reference[1:]
    if reference.endswith("{"):
        return json.loads(strings[int(reference[:-1])])
    number, *span = map(int, reference.split(":"))
    return strings[number][slice(*span)] if span else strings[number]
