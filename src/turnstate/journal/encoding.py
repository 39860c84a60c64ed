"""Records as JSON text. Format 3 only adds to format 2, and format 1 is upgraded as it is read.

A record is a row: its tag, the values of the fields that every such record has, and then an object
with any others. A time that repeats the one before it is null. In a chat, the names and the times
would take more room than the words.

What a record holds several times is stored once. A reply has its text in the vendor's items, in
what goes back to the server, and in turnstate's own fields. So the strings of a record that have
eight characters or more are numbered as they come, and a later value refers to an earlier one:

    "@@3"         the same as string 3
    "@@3:10:80"   its characters from 10 up to 80
    "@@3{"        the object of which string 3 is the JSON text
    "@@["         the same as the reply's items
    "@@!..."      a string that itself begins with the mark
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from operator import itemgetter
from typing import Any, cast

from turnstate.errors import StoreError
from turnstate.journal import format_1
from turnstate.journal.ledger import Entry
from turnstate.journal.records import CallOpened, Letter, Record, Replied
from turnstate.journal.tags import from_data, read_as, required_fields, to_data
from turnstate.journal.view_changes import Summarised
from turnstate.machine.graph import StepCounts, counted_name
from turnstate.protocols.reply import WireCall
from turnstate.protocols.values import JSON, Object, copied

FORMAT = 3
_IN_EVERY_ENTRY = ("id", "names", "effect", "status", "at")

_SHARED = "shared"
_STEP_TAGS = ("transition", "task_moved", "Transition", "TaskMoved")
_to_text = json.JSONEncoder(separators=(",", ":"), default=to_data, check_circular=False).encode

_MARK = "@@"
_ITEMS = f"{_MARK}["
_SHORTEST = 8
# Each search reads the whole text, so their number must not grow with the reply.
_MOST_FAILED_SEARCHES = 64


def encode(records: Sequence[Record]) -> str:
    rows: list[object] = []
    latest = None
    for record in records:
        sharing = _without_repeats(record)
        data = sharing or to_data(record)
        if "at" in data:
            data["at"], latest = None if data["at"] == latest else data["at"], data["at"]
        row = [tag := data.pop("tag"), *map(data.pop, required_fields(tag))]
        row += [data] if data else ()
        rows.append(row if sharing is None else {_SHARED: row})
    return _to_text(rows)


def _without_repeats(record: Record) -> Object | None:
    match record:
        case Replied(reply=reply):
            return dict(_Sharer(reply.text, reply.items).shared(record))
        case CallOpened(asked=WireCall()) | Summarised():
            return dict(_Sharer().shared(record))
    return None


def decode(text: str, run_id: str) -> list[Record]:
    records, latest = [], None
    try:
        for data in map(_in_current_format, json.loads(text)):
            if "at" in data:
                data["at"] = latest = latest if data["at"] is None else data["at"]
            records.append(from_data(data))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise StoreError(
            f"Run {run_id!r} holds a record that this release cannot read. If a newer turnstate "
            "wrote it, upgrade; otherwise the journal is damaged. Nothing was changed."
        ) from None
    return records


def may_replace_runs(first_text: str) -> bool:
    """Whether a journal that begins so may leave the runs before it out of its history."""
    return '"replaces":' in first_text


def count_steps_in(texts: Iterable[str]) -> StepCounts:
    """Count the changes of state by machine, source and destination, quicker than `decode`."""
    counts = StepCounts()
    # Most steps are transitions of today's format, whose fields need no names.
    names = ["tag", *required_fields("transition")]
    edge_of = itemgetter(*map(names.index, ("machine", "source", "dest")))
    for row in chain.from_iterable(map(json.loads, texts)):
        tag = row[0] if isinstance(row, list) else _SHARED
        if tag == "transition":
            counts[edge_of(row)] += 1
        elif tag in _STEP_TAGS:
            step = _in_current_format(row)
            is_task = step["tag"] == "task_moved"
            if step["dest"] and not (is_task and step.get("why")):
                machine = counted_name(step["machine"]) if is_task else step["machine"]
                counts[machine, step["source"], step["dest"]] += 1
    return counts


def _in_current_format(row: JSON) -> Object:
    if isinstance(row, dict):
        return unshared(_named(*row[_SHARED]))
    return _named(*row) if row[0].islower() else format_1.upgraded(*row)


def _named(tag: str, *values: JSON) -> Object:
    names = required_fields(tag)
    (others,) = values[len(names) :] or [{}]
    return {"tag": tag, **dict(zip(names, values[: len(names)], strict=True)), **others}


def encode_letter(letter: Letter) -> str:
    return _to_text(letter)


def decode_letter(text: str) -> Letter:
    return cast(Letter, from_data(json.loads(text)))


def encode_entry(entry: Entry) -> str:
    """Encode a ledger entry. Each call has two, so the fields that all have go without names."""
    others = json.loads(_to_text(entry))
    if entry.tasks == _own_task(entry.id):
        del others["tasks"]
    values = [others.pop(name) for name in _IN_EVERY_ENTRY]
    return json.dumps([*values, others], ensure_ascii=False, separators=(",", ":"))


def _own_task(entry_id: str) -> tuple[str]:
    return (entry_id.partition("-")[0],)


def decode_entry(text: str) -> Entry:
    with _reading_entries():
        *values, others = json.loads(text)
        fields = dict(zip(_IN_EVERY_ENTRY, values, strict=True))
        return cast(Entry, read_as(Entry, {"tasks": _own_task(fields["id"])} | fields | others))


def outlines_of(texts: Sequence[str]) -> list[Object]:
    """Return the fields by which folds pick their entries, far quicker than `decode_entry`."""
    with _reading_entries():
        return [
            {
                "id": entry_id,
                "names": tuple(names),
                "effect": effect,
                "status": status,
                "server_id": others.get("server_id"),
                "is_settled": others.get("is_settled", False),
            }
            for entry_id, names, effect, status, _, others in json.loads(f"[{','.join(texts)}]")
        ]


@contextmanager
def _reading_entries() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, AttributeError):
        raise StoreError(
            "A conversation's ledger holds an entry that this release cannot read. If a newer "
            "turnstate wrote it, upgrade; otherwise the store is damaged. Nothing was changed."
        ) from None


class _Sharer:
    """Gives one record's data, with references in place of repeats.

    `whole_text` is a string of the record, of which later ones may be parts. `items` are the items
    of the record's reply.
    """

    def __init__(self, whole_text: str = "", items: list[JSON] | None = None) -> None:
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
        """Refer to a block of the whole text.

        Blocks come in order, so a search goes on from the last.
        """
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
