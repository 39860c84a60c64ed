"""Past conversations in JSON Lines, in any protocol's format."""

import json
import re
import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from itertools import groupby
from pathlib import Path

from turnstate.auditing.past import PastChange, PastConversation, PastRun
from turnstate.conversation.phrases import AFTER_SOME_EFFECT, WAS_INVALID
from turnstate.errors import UsageError
from turnstate.journal.ledger import Content, Entry, Status
from turnstate.protocols.base import present
from turnstate.protocols.history.message import Message, MessageCall
from turnstate.protocols.history.reading import messages_in
from turnstate.protocols.values import JSON, Object, wellformed

# The common word, and turnstate's own for a call that did not run.
ERRORS = r"(?i:error)\b|Not run\b|Denied:"
_LISTS = ("messages", "input", "history", "output")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_THREAD_IDS = ("conversation_id", "session_id", "thread_id")
_REPLIES = ("choices", "response", "message")
# Calls in these shapes would pass for none, and so make an audit look clean.
_UNREAD_CALLS = ("function_call", "toolUse", "functionCall")


def conversations_in_file(
    path: Path, errors: re.Pattern[str], given: Object, now: float | None
) -> Iterator[PastConversation]:
    for is_loose, lines in groupby(_lines(path), lambda line: _is_message(line[1])):
        for number, data in _joined(lines) if is_loose else lines:
            try:
                yield _conversation(data, f"line {number}", errors, given, now or time.time())
            except UsageError as error:
                raise UsageError(f"{path}:{number}: {error}") from None


def _joined(lines: Iterator[tuple[int, Object]]) -> Iterator[tuple[int, Object]]:
    """Lines that are single messages make one conversation, or one for each id that they give."""
    found: dict[str | None, tuple[int, Object]] = {}
    for number, item in lines:
        name = next((str(item[key]) for key in _THREAD_IDS if key in item), None)
        _, joined = found.setdefault(name, (number, {"messages": [], **present(id=name)}))
        joined["messages"].append(item)
        joined |= present(given=item.get("given"))
    return iter(found.values())


def _replies_in(logged: JSON) -> list[JSON]:
    """The model's last turn, where a line keeps it apart as the server sent it."""
    if isinstance(logged, list):
        return _replies_in(logged[0]) if logged and not _is_message(logged[0]) else logged
    if not isinstance(logged, dict):
        return []
    if "role" in logged:
        return [logged]
    return [x for key in (*_REPLIES, "output") for x in _replies_in(logged.get(key))]


def _require_readable(item: Object) -> None:
    if (role := item.get("role", "user")) not in _ROLES:
        raise UsageError(f"the role {role!r} is none of {', '.join(_ROLES)}.")
    parts = [
        x for key in ("content", "parts") if isinstance(item.get(key), list) for x in item[key]
    ]
    for name in _UNREAD_CALLS:
        if any(isinstance(part, dict) and part.get(name) for part in [item, *parts]):
            raise UsageError(
                f"it has calls under {name!r}, which is none of the four protocols' formats."
            )


def _lines(path: Path) -> Iterator[tuple[int, JSON]]:
    number = 0
    try:
        with path.open(encoding="utf-8-sig", newline="\n") as file:
            for number, line in enumerate(file, 1):
                if line.strip():
                    yield number, wellformed(json.loads(line))
    except OSError as error:
        raise UsageError(f"{path} cannot be read ({error.strerror}).") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is neither a store nor UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "it is nested too deeply").removesuffix(" at")
        raise UsageError(
            f"{path}:{number}: this is not JSON ({cause}). Each conversation must be on one line."
        ) from None


def _is_message(data: JSON) -> bool:
    is_item = isinstance(data, dict) and bool(data.keys() & {"role", "type"})
    return is_item and not any(isinstance(data.get(name), list) for name in ("messages", "history"))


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
    data: JSON, name: str, errors: re.Pattern[str], given: Object, now: float
) -> PastConversation:
    fields = data if isinstance(data, dict) else {"messages": data}
    items = [x for key in _LISTS if isinstance(fields.get(key), list) for x in fields[key]]
    if isinstance(fields.get("input"), str):
        items = [{"role": "user", "content": fields["input"]}, *items]
    elif not any(isinstance(fields.get(key), list) for key in _LISTS) or not all(
        map(_is_message, items)
    ):
        raise UsageError("this is no list of messages, and has none under 'messages' or 'input'.")
    items += (x for key in _REPLIES for x in _replies_in(fields.get(key)) if _is_message(x))
    for item in items:
        _require_readable(item)
    if not isinstance(given := fields.get("given", given), dict):
        raise UsageError("'given' must be an object.")
    name, now = str(fields.get("id", name)), as_time(fields.get("now", now))
    said = [(place, message) for place, item in enumerate(items) for message in messages_in(item)]
    results, changes = _results([message for _, message in said]), list[PastChange]()
    run = PastRun(None, None, False)
    for place, message in said:
        now = as_time(items[place].get("now", now))
        if message.role == "user" and changes and changes[-1].run is run:
            run = PastRun(None, run, None)
        for call in message.calls if message.role == "assistant" else ():
            told = results.get(id(call))
            if call.arguments is None or (told and told.text.endswith(WAS_INVALID)):
                continue
            content = Content(arguments=call.arguments, given=given)
            started = Entry(
                f"message{place}-{len(changes)}",
                (call.name,),
                "write",
                "started",
                now,
                ("",),
                content=content,
            )
            status = _status_told_by(told, errors)
            result = (_as_data(told.text),) if told and status == "succeeded" else None
            ended = replace(started, status=status, content=replace(content, result=result))
            changes += [PastChange(run, started, place), PastChange(run, ended, place)]
    return PastConversation(name, changes, says_effects=False)


def _status_told_by(told: Message | None, errors: re.Pattern[str]) -> Status:
    """Read what a result says of a write. One with no result may have happened."""
    if told is None or told.text.startswith(AFTER_SOME_EFFECT):
        return "errored"
    if told.text.startswith(("Not run", "Denied:")) and errors.match(told.text):
        return "void"
    return "failed" if told.calls[0].state or errors.match(told.text.lstrip()) else "succeeded"


def _results(messages: list[Message]) -> dict[int, Message]:
    """By the identity of the call. Ids may repeat or be missing, so order decides among equals."""
    results, pending = {}, list[MessageCall]()
    for before, message in zip([None, *messages], messages, strict=False):
        if message.role == "assistant":
            pending = (pending if before and before.role == "assistant" else []) + message.calls
        elif message.role == "tool":
            answered = message.calls[0]
            same = [x for x in pending if x.id == answered.id or not (x.id and answered.id)]
            named = [x for x in same if answered.name in ("", x.name)]
            for call in (named or same)[:1]:
                results[id(call)], pending = message, [x for x in pending if x is not call]
    return results


def _as_data(text: str) -> JSON:
    """The model was told any result but a text as JSON."""
    try:
        return wellformed(json.loads(text))
    except (ValueError, RecursionError):
        return text
