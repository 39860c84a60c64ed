"""A run's transcript: who said what, read from the journal, in the same terms on every protocol."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from turnstate.conversation.phrases import repair_request, result_for_model
from turnstate.journal import records as r
from turnstate.protocols.base import ToolResult
from turnstate.protocols.media import Parts
from turnstate.protocols.reply import Reply
from turnstate.protocols.values import JSON
from turnstate.run.call import Call
from turnstate.run.state import Run


@dataclass(frozen=True, slots=True)
class Earlier:
    """What was said before the run began and is in no other journal, in the vendor's own JSON."""

    items: list[JSON]


@dataclass(frozen=True, slots=True)
class UserMessage:
    parts: Parts
    is_ours: bool = False
    """turnstate wrote it, to ask for a repair or to carry a task on."""
    as_sent: JSON = None
    at: float | None = None
    id: str = ""


@dataclass(frozen=True, slots=True)
class ModelTurn:
    """A response that was kept. Lost, cut and refused ones are only in the journal."""

    text: str
    as_sent: list[JSON]
    """The vendor's own JSON, with its reasoning and signatures."""
    at: float
    is_rejected: bool
    """Whether it is an answer that failed the checks."""
    due: list[Call] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class CallResults:
    """What the model was told about each call of its latest turn."""

    results: list[ToolResult]
    calls: list[Call]
    as_sent: list[JSON] | None = None


Entry = Earlier | UserMessage | ModelTurn | CallResults


class Transcript:
    """It follows a run as that goes on, and reads each record once."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._entries: list[Entry] = []
        self._records_read = 0
        self._replied = r.Replied(0, Reply(), "")
        self._due: list[Call] = []
        self._verdict = r.Checked([])
        self._is_rejected = False

    def entries(self) -> list[Entry]:
        journal = self._run.journal
        for record in journal[self._records_read :]:
            self._read(record)
        self._records_read = len(journal)
        return self._entries

    def _read(self, record: r.Record) -> None:
        match record:
            case r.Started():
                self._entries += _opening_of(record)
            case r.Replied():
                self._replied, self._is_rejected = record, False
            case r.TurnKept():
                at, reply, self._due = self._replied.at, self._replied.reply, []
                self._entries.append(
                    ModelTurn(reply.text, reply.history, at, self._is_rejected, self._due)
                )
            case r.CallsDue():
                self._due += (self._run.calls[call_id] for call_id in record.call_ids)
            case r.ResultsReturned():
                results = [result_for_model(call, record.limit) for call in self._due]
                self._entries.append(CallResults(results, self._due, record.as_sent))
                self._due = []
            case r.Checked():
                self._verdict = record
                self._is_rejected = bool(record.problems) and not record.lacks_only_evidence
            case r.RepairAsked():
                request = repair_request(self._verdict.problems)
                self._entries.append(UserMessage([request], is_ours=True, at=self._replied.at))
            case r.Heard():
                self._entries.append(UserMessage(record.parts, at=record.at, id=record.id))


def _opening_of(start: r.Started) -> Iterator[Entry]:
    if start.history:
        yield Earlier(start.history)
    if start.parts:
        yield UserMessage(start.parts, as_sent=start.prompt_as_sent, at=start.at, id=start.run_id)
    if start.inherited and start.inherited.nudge:
        yield UserMessage([start.inherited.nudge], is_ours=True, at=start.at)
