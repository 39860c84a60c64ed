"""A run's transcript: who said what, read from the journal, in the same terms on every protocol."""

from collections.abc import Iterator
from dataclasses import dataclass

from turnstate.conversation.phrases import repair_request, result_for_model
from turnstate.journal import records as r
from turnstate.protocols.base import ToolResult
from turnstate.protocols.media import Parts
from turnstate.protocols.reply import Reply, WireCall
from turnstate.protocols.values import JSON
from turnstate.run.state import Run


@dataclass(frozen=True, slots=True)
class Earlier:
    """What was said before the run began, in the vendor's own JSON."""

    items: list[JSON]


@dataclass(frozen=True, slots=True)
class UserMessage:
    parts: Parts
    is_ours: bool = False
    """turnstate wrote it, to ask for a repair or to carry a task on."""
    as_sent: JSON = None


@dataclass(frozen=True, slots=True)
class ModelTurn:
    """A response that was kept. Lost, cut and refused ones are only in the journal."""

    text: str
    calls: list[WireCall]
    as_sent: list[JSON]
    """The vendor's own JSON, with its reasoning and signatures."""


@dataclass(frozen=True, slots=True)
class CallResults:
    """What the model was told about each call of its latest turn."""

    results: list[ToolResult]
    as_sent: list[JSON] | None = None


Entry = Earlier | UserMessage | ModelTurn | CallResults


class Transcript:
    """It follows a run as that goes on, and reads each record once."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._entries: list[Entry] = []
        self._records_read = 0
        self._reply = Reply()
        self._due: list[str] = []
        self._problems: list[str] = []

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
                self._reply = record.reply
            case r.TurnKept():
                reply = self._reply
                self._entries.append(ModelTurn(reply.text, reply.calls, reply.history))
            case r.CallsDue():
                self._due = record.call_ids
            case r.ResultsReturned():
                results = [result_for_model(self._run.calls[x], record.limit) for x in self._due]
                self._entries.append(CallResults(results, record.as_sent))
                self._due = []
            case r.Checked():
                self._problems = record.problems
            case r.RepairAsked():
                self._entries.append(UserMessage([repair_request(self._problems)], is_ours=True))


def _opening_of(start: r.Started) -> Iterator[Entry]:
    if start.history:
        yield Earlier(start.history)
    if start.parts:
        yield UserMessage(start.parts, as_sent=start.prompt_as_sent)
    if start.nudge:
        yield UserMessage([start.nudge], is_ours=True)
