"""A run's transcript: who said what, read from the journal, in the same terms on every protocol."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from turnstate.conversation.phrases import NOT_ACCEPTED, repair_request, result_for_model
from turnstate.journal import records as r
from turnstate.journal.view_changes import OF_HISTORY, Place
from turnstate.protocols.base import ToolResult
from turnstate.protocols.history.messages import Message, MessageCall, read_history
from turnstate.protocols.history.translation import Origin
from turnstate.protocols.media import Media, Parts
from turnstate.protocols.reply import Reply
from turnstate.protocols.values import JSON, copied
from turnstate.run.call import Call
from turnstate.run.state import Run


@dataclass(frozen=True, slots=True)
class _Placed:
    place: Place = field(default=Place("", 0), kw_only=True)


@dataclass(frozen=True, slots=True)
class Earlier(_Placed):
    """What was said before the run began and is in no other journal, in the vendor's own JSON."""

    items: list[JSON]
    origin: Origin


@dataclass(frozen=True, slots=True)
class UserMessage(_Placed):
    parts: Parts
    is_ours: bool = False
    """turnstate wrote it, to ask for a repair or to carry a task on."""
    as_sent: JSON = None
    at: float | None = None
    id: str = ""


@dataclass(frozen=True, slots=True)
class ModelTurn(_Placed):
    """A response that was kept. Lost, cut and refused ones are only in the journal."""

    text: str
    reply: Reply
    """With the vendor's own JSON, its reasoning and its signatures."""
    origin: Origin
    at: float
    is_rejected: bool
    """Whether it is an answer that failed the checks."""
    due: list[Call] = field(default_factory=list)
    is_replaced: bool = False
    """Whether `text` is a hook's."""
    is_held_back: bool = False
    """Whether `text` is kept from the user, since no hook or rule has passed it."""
    is_paused: bool = False
    asides: list[r.ToldUser | r.MessageReceived] = field(default_factory=list)
    """What turnstate then told the user, and each yes. No request holds these as messages."""


@dataclass(frozen=True, slots=True)
class CallResults(_Placed):
    """What the model was told about each call of its latest turn."""

    results: list[ToolResult]
    calls: list[Call]
    turn: ModelTurn
    as_sent: list[JSON] | None = None


OWN_WORDS = "#turnstate-"
"""In the id of an assistant's message that turnstate wrote, and no model."""

Entry = Earlier | UserMessage | ModelTurn | CallResults
_NO_REPLY, _NO_VERDICT = r.Replied(0, Reply(), ""), r.Checked([])


class Transcript:
    """Follows a run as it goes on, and reads each record once."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._entries: list[Entry] = []
        self._records_read = 0
        self._replied = _NO_REPLY
        self._due: list[Call] = []
        self._verdict = _NO_VERDICT
        self._attempts_read = 0
        self._checked: r.Checked | None = None

    def entries(self) -> list[Entry]:
        journal = self._run.journal
        for record in journal[self._records_read :]:
            self._read(record)
            self._records_read += 1
        return self._entries

    @property
    def _place(self) -> Place:
        return Place(self._run.start.nonce, self._records_read)

    def _read(self, record: r.Record) -> None:
        match record:
            case r.Started():
                self._entries += _opening_of(record, self._run.first_origin)
            case r.Requested():
                self._attempts_read += 1
            case r.Replied():
                self._replied, self._checked = record, None
            case r.TurnKept():
                self._due = []
                self._turn = self._kept_turn()
                self._entries.append(self._turn)
            case r.CallsDue():
                self._due += (self._run.calls[call_id] for call_id in record.call_ids)
            case r.ResultsReturned():
                results = [result_for_model(call, record.limit) for call in self._due]
                self._entries.append(
                    CallResults(results, self._due, self._turn, record.as_sent, place=self._place)
                )
                self._due = []
            case r.Checked():
                self._verdict = self._checked = record
            case r.RepairAsked():
                self._add_own_words(repair_request(self._verdict.problems), self._replied.at)
            case r.ServerWritesReported():
                self._add_own_words(record.text, self._run.start.at)
            case r.ToldUser() | r.MessageReceived(answers=str()):
                self._turn.asides.append(record)
            case r.MessageReceived():
                message = UserMessage(record.parts, at=record.at, id=record.id, place=self._place)
                self._entries.append(message)

    def _add_own_words(self, text: str, at: float) -> None:
        self._entries.append(UserMessage([text], is_ours=True, at=at, place=self._place))

    def _kept_turn(self) -> ModelTurn:
        attempt, replied = self._run.attempts[self._attempts_read - 1], self._replied
        checked = self._checked
        replacement = checked.replacement if checked else None
        return ModelTurn(
            replied.reply.saying(replacement).text,
            replied.reply,
            attempt.origin,
            replied.at,
            is_rejected=bool(checked and checked.problems and not checked.lacks_only_evidence),
            due=self._due,
            is_replaced=replacement is not None,
            is_held_back=checked is None
            and attempt.request.is_held_back
            and not attempt.text_beside_calls,
            is_paused=replied.establishes == "paused_server_turn",
            place=self._place,
        )


def _opening_of(start: r.Started, origin: Origin) -> Iterator[Entry]:
    place = Place(start.nonce, 0)
    if start.history:
        yield Earlier(start.history, origin, place=Place(start.nonce, OF_HISTORY))
    if start.parts:
        yield UserMessage(
            start.parts, as_sent=start.prompt_as_sent, at=start.at, id=start.run_id, place=place
        )
    if start.inherited and start.inherited.nudge:
        yield UserMessage([start.inherited.nudge], is_ours=True, at=start.at, place=place)


def messages_up_to(run: Run) -> list[Message]:
    """Return the messages from the conversation's first to the run's last."""
    return [message for each in reversed(list(run.lineage())) for message in messages_of(each)]


def messages_of(run: Run) -> Iterator[Message]:
    for number, message in enumerate(_said_in(run)):
        yield message if message.id else replace(message, id=f"{run.id}#{number}")


def _said_in(run: Run) -> Iterator[Message]:
    message = partial(Message, run_id=run.id)
    for entry in Transcript(run).entries():
        match entry:
            case Earlier():
                yield from _with_repairs_marked(read_history(entry.items))
            case UserMessage(parts=parts, is_ours=is_ours):
                text = "\n\n".join(part for part in parts if isinstance(part, str))
                media = [part for part in parts if isinstance(part, Media)]
                if entry.as_sent:
                    text, media = next((x.text, x.media) for x in read_history([entry.as_sent]))
                role: Literal["system", "user"] = "system" if is_ours else "user"
                yield message(role, text, media, is_internal=is_ours, at=entry.at, id=entry.id)
            case ModelTurn():
                calls = list(map(_shown, entry.due))
                text = "" if entry.is_held_back else entry.text
                yield message("assistant", text, [], calls, entry.is_rejected, at=entry.at)
                yield from (_aside(run, entry, number) for number in range(len(entry.asides)))
            case CallResults():
                for call, told in zip(entry.calls, entry.results, strict=True):
                    at = call.path[-1].at
                    yield message("tool", told.text, [*told.media], [_shown(call)], at=at)


def _aside(run: Run, turn: ModelTurn, number: int) -> Message:
    if isinstance(said := turn.asides[number], r.ToldUser):
        name = f"{run.id}{OWN_WORDS}{turn.place.record}-{number}"
        return Message("assistant", said.text, run_id=run.id, at=said.at, id=name)
    return Message("user", "\n\n".join(map(str, said.parts)), run_id=run.id, at=said.at, id=said.id)


def _shown(call: Call) -> MessageCall:
    result = receipt.result if (receipt := call.receipt) else None
    return MessageCall(call.id, call.name, copied(call.wire.arguments), call.state, result)


def _with_repairs_marked(messages: list[Message]) -> list[Message]:
    """Mark turnstate's own requests, which a vendor's JSON shows only by their words."""
    for place, message in enumerate(messages):
        if message.role == "user" and message.text.startswith(NOT_ACCEPTED):
            messages[place] = replace(message, role="system", is_internal=True)
            if place and messages[place - 1].role == "assistant":
                messages[place - 1] = replace(messages[place - 1], is_internal=True)
    return messages
