"""Records as JSON text. Format 3 only adds to format 2, and format 1 is upgraded as it is read.

A record is a row: its tag, the values of the fields that every such record has, and then an object
with any others. A time that repeats the one before it is null. In a chat, the names and the times
would take more room than the words.
"""

import json
from collections.abc import Iterator, Sequence
from typing import cast

from turnstate.errors import StoreError
from turnstate.journal import format_1
from turnstate.journal.ledger import Entry
from turnstate.journal.records import CallOpened, Letter, Record, Replied
from turnstate.journal.sharing import shared, unshared
from turnstate.journal.tags import from_data, read_as, required_fields, to_data
from turnstate.journal.view_changes import Summarised
from turnstate.protocols.reply import WireCall
from turnstate.protocols.values import JSON, Object

FORMAT = 3
_IN_EVERY_ENTRY = ("id", "names", "effect", "status", "at")

_SHARED = "shared"
_STEP_TAGS = ("transition", "task_moved", "Transition", "TaskMoved")
_to_text = json.JSONEncoder(separators=(",", ":"), default=to_data, check_circular=False).encode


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
            return shared(record, reply.text, reply.items)
        case CallOpened(asked=WireCall()) | Summarised():
            return shared(record)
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


def steps_in(text: str) -> Iterator[tuple[str, str, str]]:
    """The machine, source and destination of each change of state. It is quicker than `decode`."""
    for row in json.loads(text):
        if isinstance(row, list) and row[0] in _STEP_TAGS:
            step = _in_current_format(row)
            if step["dest"] and not (step["tag"] == "task_moved" and step.get("why")):
                yield step["machine"], step["source"], step["dest"]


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
    """There are two for each call, so the fields that all have go without their names."""
    others = json.loads(_to_text(entry))
    if entry.tasks == _own_task(entry.id):
        del others["tasks"]
    values = [others.pop(name) for name in _IN_EVERY_ENTRY]
    return json.dumps([*values, others], ensure_ascii=False, separators=(",", ":"))


def _own_task(entry_id: str) -> tuple[str]:
    return (entry_id.partition("-")[0],)


def decode_entry(text: str) -> Entry:
    try:
        *values, others = json.loads(text)
        fields = dict(zip(_IN_EVERY_ENTRY, values, strict=True))
        return cast(Entry, read_as(Entry, {"tasks": _own_task(fields["id"])} | fields | others))
    except (ValueError, TypeError, AttributeError):
        raise StoreError(
            "A conversation's ledger holds an entry that this release cannot read. If a newer "
            "turnstate wrote it, upgrade; otherwise the store is damaged. Nothing was changed."
        ) from None
