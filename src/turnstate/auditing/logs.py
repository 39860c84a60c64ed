"""Past conversations in a log, however its JSON is laid out."""

import json
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from itertools import groupby, islice
from pathlib import Path

from turnstate.auditing.items import WITHHELD, is_call, messages_of, require_no_calls
from turnstate.auditing.past import PastChange, PastConversation, PastRun, PastText, UnreadCall
from turnstate.auditing.signs import called_beside, called_in_item, names_in
from turnstate.conversation.phrases import AFTER_SOME_EFFECT, NOT_ACCEPTED, WAS_INVALID
from turnstate.errors import UsageError
from turnstate.journal.ledger import Content, Entry, Status
from turnstate.protocols.history.messages import Message, MessageCall
from turnstate.protocols.values import JSON, Object, Unreadable, present, wellformed
from turnstate.run.dialogue import HIDDEN_BY_SUMMARY, is_summary, server_tools_in
from turnstate.support.progress import report_progress, with_progress
from turnstate.task.cel.values import Failed
from turnstate.task.facts import Dialogue
from turnstate.task.policy import entry_for_text

# The common word, and turnstate's own for a call that did not run.
ERRORS = r"(?i:error)\b|Not run\b|Denied:"
_LISTS = ("messages", "input", "history", "output")
_REPLIES = ("choices", "response", "message", "output")
# Coding agents put the server's name in front of an MCP tool's.
_PREFIXED = re.compile(r"mcp__(.+?)__(.+)")
# Models and frameworks write `functions.pay`, `functions.pay:0` or `shop/pay`.
_QUALIFIED = re.compile(r".*(?:[.:/]|__)(?!\d+$)([\w-]+)(?::\d+)?")

Said = list[tuple[int, Message]]
"""Messages, each with the index of the item that it is from."""


_THREAD_IDS = (
    "conversation_id", "session_id", "thread_id", "chat_id",
    "conversationId", "sessionId", "threadId", "chatId",
)  # fmt: skip
_MANY = 100
"""From so many conversations in one value on, progress is by them and not by the file's bytes."""
_VALUE_START = re.compile(r"\S")


def conversations_in_file(
    path: Path, errors: re.Pattern[str], given: Object, now: float | None
) -> Iterator[PastConversation]:
    for record in records_in(path):
        try:
            items = _items_in(record.data)
            conversation = _conversation(record.data, items, record.name, errors, given, now)
            if items or conversation.unread:
                yield conversation
        except (UsageError, Unreadable) as error:
            item = record.name.removeprefix(f"line {record.line}").removeprefix(", ")
            place = f"{path}:{record.line}: {item}: " if item else f"{path}:{record.line}: "
            raise UsageError(f"{place}{error}") from None


def _items_in(fields: JSON) -> list[Object]:
    is_record = isinstance(fields, dict)
    lists = [key for key in _LISTS if is_record and isinstance(fields.get(key), list)]
    items = [item for key in lists for item in fields[key]]
    if has_prompt := is_record and isinstance(fields.get("input"), str):
        items.insert(0, {"role": "user", "content": fields["input"]})
    if not (lists or has_prompt) or not all(map(is_message, items)):
        raise UsageError("this is no list of messages, and has none under 'messages' or 'input'.")
    return items + _replies_under({key: x for key, x in fields.items() if key not in lists})


def _replies_under(fields: Object) -> list[Object]:
    """Find the model's last turn, where a record keeps it apart as the server sent it."""
    require_no_calls(fields, read=_REPLIES)
    replies: list[JSON] = []
    for key in _REPLIES:
        value = fields.get(key)
        for each in value if isinstance(value, list) else [value]:
            if is_message(each):
                replies.append(each)
            elif isinstance(each, str):
                replies.append({"role": "assistant", "content": each})
            elif isinstance(each, dict) and not is_call(each):
                replies += _replies_under(each)
            else:
                require_no_calls({key: each})
    return replies


def as_time(value: object) -> float:
    try:
        moment = datetime.fromisoformat(value) if isinstance(value, str) else value
        if isinstance(moment, datetime) and moment.tzinfo:
            return moment.timestamp()
        if isinstance(moment, int | float) and datetime.fromtimestamp(moment):
            return float(moment)
    except (ValueError, OverflowError, OSError):
        pass
    raise UsageError(
        "'now' must be a time with its zone, as in 2030-01-31T12:00:00Z, or a Unix time."
    )


def _conversation(
    fields: Object,
    items: list[Object],
    name: str,
    errors: re.Pattern[str],
    given: Object,
    now: float | None,
) -> PastConversation:
    if not isinstance(given := fields.get("given", given), dict):
        raise UsageError("'given' must be an object.")
    now, said = as_time(fields.get("now", now or time.time())), _said_in(items)
    results, unread = _results(said)
    changes, run = list[PastChange | PastText](), PastRun(None, None, False)
    for (place, message), dialogue in zip(said, _dialogues_in_log(items, said), strict=True):
        now = as_time(items[place].get("now", now))
        if message.role == "user" and changes and changes[-1].run is run:
            run = PastRun(None, run, None)
        if dialogue.text:
            no_call = entry_for_text(now, ("",), given, None)
            changes.append(PastText(run, no_call, place, dialogue))
        for call in message.calls if message.role == "assistant" else ():
            told = results.get(id(call))
            status = _status_told_by(told, errors)
            if told and told.text.endswith(WAS_INVALID):
                continue
            if call.arguments is None:
                if status not in ("failed", "void"):
                    why = "Its arguments are not one JSON object."
                    unread.append(UnreadCall(place, _names(call.name), why))
                continue
            content = Content(arguments=call.arguments, given=given)
            entry_id, names = f"logged-{len(changes)}", _names(call.name)
            started = Entry(entry_id, names, "write", "started", now, ("",), content=content)
            is_withheld = bool(told and told.calls[0].state == WITHHELD)
            if told and status == "succeeded" and not is_withheld:
                content = replace(content, result=(_as_data(told.text),))
            ended = replace(started, status=status, content=content)
            changes.append(PastChange(run, started, place, dialogue))
            changes.append(PastChange(run, ended, place, dialogue, is_withheld))
    name = str(fields.get("id", thread_of(fields) or name))
    return PastConversation(name, changes, False, [*unread, *_possible_calls(fields, items, said)])


def _said_in(items: list[Object]) -> Said:
    said: Said = []
    for place, item in enumerate(items):
        try:
            said += [(place, message) for message in messages_of(item)]
        except UsageError as error:
            raise UsageError(f"message {place}: {error}") from None
    return said


def _names(tool: str) -> tuple[str, ...]:
    if found := _PREFIXED.fullmatch(tool):
        return tool, found[2], f"{found[1]}_{found[2]}"
    if found := _QUALIFIED.fullmatch(tool):
        return tool, found[1]
    return (tool,)


def _possible_calls(fields: Object, items: list[Object], said: Said) -> Iterator[UnreadCall]:
    """Find the tools that a record seems to call, in a form or a place that is not read."""
    found = [(place, sign) for place, item in enumerate(items) for sign in called_in_item(item)]
    # In a turn without calls, a tool's bare name is enough.
    with_calls = {place for place, message in said if message.calls}
    for is_models, turn in groupby(said, lambda each: each[1].role == "assistant"):
        messages = list(turn)
        places = {place for place, _ in messages} - with_calls
        if is_models and not any(message.calls for _, message in messages):
            found += [(place, sign) for place in places for sign in names_in(items[place])]
    why = "It is named like a call, but in no form that is read."
    for (place, tool), signs in groupby(sorted(found), lambda each: (each[0], each[1].tool)):
        yield UnreadCall(place, _names(tool), why, all(sign.is_vague for _, sign in signs))
    why = "It is named like a call in a field beside the messages."
    others = set(called_beside(items, fields)) - {sign for _, sign in found}
    for tool, same in groupby(sorted(others), lambda sign: sign.tool):
        yield UnreadCall(0, _names(tool), why, all(sign.is_vague for sign in same))


def _status_told_by(told: Message | None, errors: re.Pattern[str]) -> Status:
    """Read what a result says of a write. One with no result may have happened."""
    if told is None or told.text.startswith(AFTER_SOME_EFFECT):
        return "errored"
    state = told.calls[0].state
    if state == "failed" and "possibly after some effect" in told.text:  # As a page is told.
        return "errored"
    if state == "denied" or (
        told.text.startswith(("Not run", "Denied:")) and errors.match(told.text)
    ):
        return "void"
    return "failed" if state == "failed" or errors.match(told.text.lstrip()) else "succeeded"


def _results(said: Said) -> tuple[dict[int, Message], list[UnreadCall]]:
    """Return the results by the identity of their calls, and any whose calls are not there.

    Ids may repeat or be missing. Among equals, the latest turn's first open call is the one.
    """
    results, unread = dict[int, Message](), list[UnreadCall]()
    earlier, latest, ids = list[MessageCall](), list[MessageCall](), set[str]()
    for is_models, turn in groupby(said, lambda each: each[1].role == "assistant"):
        if is_models:
            if calls := [call for _, message in turn for call in message.calls]:
                earlier, latest = [x for x in latest + earlier if x.id], calls
                ids.update(call.id for call in calls if call.id)
            continue
        for place, message in turn:
            for answered in message.calls:
                same = [x for x in latest if x.id == answered.id or not (x.id and answered.id)]
                same += [x for x in earlier if x.id == answered.id]
                named = [x for x in same if answered.name in ("", x.name)]
                if call := next(iter(named or same), None):
                    results[id(call)] = message
                    latest = [x for x in latest if x is not call]
                    earlier = [x for x in earlier if x is not call]
                elif answered.id not in ids:
                    why = "Here is a result, but the log does not have its call."
                    unread.append(UnreadCall(place, (), why))
    return results, unread


def _as_data(text: str) -> JSON:
    """Return a result as data. The model was told any result but a text as JSON."""
    try:
        return wellformed(json.loads(text))
    except (ValueError, RecursionError):
        return text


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
    joined = threads.values()
    yield from with_progress("Auditing", joined) if len(joined) >= _MANY else joined


def _elements(array: Record) -> Iterator[Record]:
    is_long = len(array.data) >= _MANY and not is_message(array.data[0])
    for number, data in enumerate(
        with_progress("Auditing", array.data) if is_long else array.data, 1
    ):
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
            done, size = 0, path.stat().st_size
            for number, line in enumerate(file, 1):
                report_progress("Auditing", done, size)
                done += len(line.encode())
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
        report_progress("Auditing", start, len(text))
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


def _dialogues_in_log(items: list[Object], said: Said) -> Iterator[Dialogue]:
    """Yield one for each message. Only the first message of a response has the response's text."""
    user_texts, shown, items_read = list[str](), frozenset[str](), 0
    has_summary = False
    for is_models, group in groupby(said, lambda each: each[1].role == "assistant"):
        places, messages = zip(*group, strict=True)
        if not is_models:
            user_texts += (x.text for x in messages if _is_by_user(x))
            has_summary = has_summary or any(map(is_summary, messages))
            yield from (Dialogue() for _ in messages)
            continue
        shown = shown.union(server_tools_in(items[items_read : places[-1] + 1]))
        items_read = places[-1] + 1
        calls = [call for message in messages for call in message.calls]
        dialogue = Dialogue(
            partial(islice, user_texts, len(user_texts)),
            _hidden if has_summary else shown.copy,
            [{"tool": call.name, "args": call.arguments} for call in calls].copy,
        )
        yield replace(dialogue, text="\n\n".join(x.text for x in messages if x.text))
        yield from (dialogue for _ in messages[1:])
        shown = shown.union(*(_names(call.name) for call in calls))


def _hidden() -> list[str]:
    raise Failed(HIDDEN_BY_SUMMARY)


def _is_by_user(message: Message) -> bool:
    is_ours = is_summary(message) or message.text.startswith(NOT_ACCEPTED)
    return message.role == "user" and not is_ours
