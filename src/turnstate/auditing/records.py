"""Split a log into the records of its conversations, however its JSON is laid out."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from turnstate.errors import UsageError
from turnstate.protocols.base import present
from turnstate.protocols.values import JSON, Object, wellformed

_THREAD_IDS = (
    *("conversation_id", "session_id", "thread_id", "chat_id"),
    *("conversationId", "sessionId", "threadId", "chatId"),
)
_VALUE_START = re.compile(r"\S")


@dataclass(frozen=True)
class Record:
    line: int
    name: str
    """What to call it if it has no id."""
    data: JSON


def records_in(path: Path) -> Iterator[Record]:
    """Yield an object for each conversation, or what stands where one should."""
    return _conversations(Record(line, f"line {line}", data) for line, data in _values(path))


def is_message(data: JSON) -> bool:
    is_item = isinstance(data, dict) and bool(data.keys() & {"role", "type"})
    return is_item and not any(isinstance(data.get(name), list) for name in ("messages", "history"))


def thread_of(fields: Object) -> str | None:
    return next((str(fields[key]) for key in _THREAD_IDS if fields.get(key) is not None), None)


def _conversations(records: Iterable[Record]) -> Iterator[Record]:
    threads: dict[str | None, Record] = {}
    for record in records:
        if is_message(record.data):
            _join(record, threads)
            continue
        if None in threads:
            yield threads.pop(None)
        if isinstance(record.data, list):
            yield from _conversations(_elements(record))
        else:
            yield record
    yield from threads.values()


def _elements(array: Record) -> Iterator[Record]:
    for number, data in enumerate(array.data, 1):
        name = array.name if is_message(data) else f"{array.name}, item {number}"
        yield Record(array.line, name, data)


def _join(message: Record, threads: dict[str | None, Record]) -> None:
    """Add a single message to its conversation. Neighbours that name none make one together."""
    name = thread_of(message.data)
    empty = Record(message.line, message.name, {"messages": [], **present(id=name)})
    fields = threads.setdefault(name, empty).data
    fields["messages"].append(message.data)
    fields |= present(given=message.data.get("given"))


def _values(path: Path) -> Iterator[tuple[int, JSON]]:
    """Yield each JSON value with its first line. JSON Lines are read one at a time."""
    try:
        with path.open(encoding="utf-8-sig", newline="\n") as file:
            for number, line in enumerate(file, 1):
                try:
                    values = [_DECODER.decode(line)] if line.strip() else []
                except (ValueError, RecursionError):
                    yield from _values_in(line + file.read(), number, path)
                    return
                yield from ((number, wellformed(value)) for value in values)
    except OSError as error:
        raise UsageError(f"{path} cannot be read ({error.strerror}).") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is neither a store nor UTF-8 text. Save it as UTF-8.") from None


def _values_in(text: str, first_line: int, path: Path) -> Iterator[tuple[int, JSON]]:
    line, start, end = first_line, 0, 0
    while found := _VALUE_START.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} in line {first_line + error.lineno - 1}"
            raise UsageError(f"{path}:{line}: this is not JSON ({cause}).") from None
        except RecursionError:
            raise UsageError(f"{path}:{line}: this is nested too deeply.") from None
        except ValueError as error:
            raise UsageError(f"{path}:{line}: {error}.") from None
        yield line, wellformed(value)


def _with_unique_keys(pairs: list[tuple[str, JSON]]) -> Object:
    """Refuse a repeated key, whose second value would hide the first."""
    fields: Object = {}
    for key, value in pairs:
        if fields.setdefault(key, value) is not value and fields[key] != value:
            raise ValueError(f"the key {key!r} appears twice in one object")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_with_unique_keys)
