"""Records as JSON text: journal format 2. An older record is upgraded as it is read."""

import json
from collections.abc import Sequence

from turnstate.errors import StoreError
from turnstate.journal import format_1
from turnstate.journal.records import CallOpened, Record, Replied
from turnstate.journal.sharing import shared, unshared
from turnstate.journal.tags import from_data, to_data
from turnstate.protocols.reply import WireCall
from turnstate.protocols.values import JSON, Object

FORMAT = 2

_SHARED = "shared"
_to_text = json.JSONEncoder(separators=(",", ":"), default=to_data, check_circular=False).encode


def encode(records: Sequence[Record]) -> str:
    return _to_text(list(map(_without_repeats, records)))


def _without_repeats(record: Record) -> object:
    match record:
        case Replied(reply=reply):
            return {_SHARED: shared(record, reply.text)}
        case CallOpened(asked=WireCall()):
            return {_SHARED: shared(record)}
    return record


def decode(text: str, run_id: str) -> list[Record]:
    try:
        return [from_data(_in_current_format(row)) for row in json.loads(text)]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise StoreError(
            f"Run {run_id!r} holds a record that this release cannot read. If a newer turnstate "
            "wrote it, upgrade; otherwise the journal is damaged. Nothing was changed."
        ) from None


def _in_current_format(row: JSON) -> Object:
    if isinstance(row, list):
        return format_1.upgraded(*row)
    return unshared(row[_SHARED]) if _SHARED in row else dict(row)
