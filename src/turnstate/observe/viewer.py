"""A run as the events of `Agent.stream`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from turnstate.journal.records import Checked, Record, Replied, Requested, Transition
from turnstate.journal.rulings import TaskMoved
from turnstate.protocols.base import Reader
from turnstate.protocols.values import clean_text
from turnstate.run.call import Call
from turnstate.run.state import Run

_TEXT_IS_OPEN = ("generating", "retrieving", "answered")
_TEXT_STANDS = (*_TEXT_IS_OPEN, "pending_tool", "paused_server_turn", "completed", "awaiting_user")


@dataclass(frozen=True, slots=True)
class Preview:
    """More text of the response under way. It is not an answer until the run is `completed`."""

    text: str


@dataclass(frozen=True, slots=True)
class PreviewRetracted:
    """Take `text` back: the response that it came from was lost, cut or turned down."""

    text: str


@dataclass(frozen=True, slots=True)
class CallStarted:
    """A tool was started. It comes again for each new try."""

    call: Call


@dataclass(frozen=True, slots=True)
class CallProgress:
    """What a tool has told `ctx.progress`."""

    call_id: str
    message: str
    share: float | None


@dataclass(frozen=True, slots=True)
class CallFinished:
    """The call has reached a final state, with or without having started."""

    call: Call


Progress = (
    Preview | PreviewRetracted | Transition | TaskMoved | CallStarted | CallProgress | CallFinished
)


class Viewer:
    def __init__(self, emit: Callable[[Progress], None]) -> None:
        self.emit = emit
        self._shown: list[str] = []
        self._reader: Reader | None = None
        self._pieces_seen = 0
        self._is_held_back = self._has_passed = False
        self._text = ""

    def show_chunk(self, reader: Reader) -> None:
        if self._is_held_back:
            return
        if reader is not self._reader:
            # A resumed stream starts out with the text that was shown before it broke.
            self._reader, self._pieces_seen = reader, len(reader.texts)
            self._catch_up("".join(reader.texts[: self._pieces_seen]), is_whole=False)
        for piece in reader.texts[self._pieces_seen :]:
            self._pieces_seen += 1
            self._preview(piece)

    def show_records(self, run: Run, records: Sequence[Record]) -> None:
        for record in records:
            match record:
                case Requested():
                    self._shown, self._is_held_back = [], record.is_held_back
                    self._has_passed = False
                case Replied(reply=reply) if reply.transport in ("complete", "retrieved"):
                    self._text = reply.text
                    if not self._is_held_back:
                        self._catch_up(reply.text, is_whole=True)
                case Checked() if not record.problems or record.lacks_only_evidence:
                    self._has_passed = True
                    if self._is_held_back and not run.ending_call:
                        self._preview(record.replacement or self._text)
                case TaskMoved():
                    self.emit(record)
                case Transition(call_id=None):
                    # After a sound answer, `ready` means that another message has come.
                    stands = record.dest in _TEXT_STANDS or (
                        self._has_passed and record.dest == "ready"
                    )
                    if record.source in _TEXT_IS_OPEN and not stands:
                        self._retract()
                    self.emit(record)
                case Transition(call_id=str(call_id), dest="running"):
                    self.emit(CallStarted(_as_of(run.calls[call_id], record)))
                case Transition(call_id=str(call_id), kind="final"):
                    self.emit(CallFinished(_as_of(run.calls[call_id], record)))

    def show_progress(self, run: Run, progress: CallProgress) -> None:
        if not run.calls[progress.call_id].has_ended:
            self.emit(progress)

    def _preview(self, text: str) -> None:
        if text:
            self._shown.append(text := clean_text(text))
            self.emit(Preview(text))

    def _retract(self) -> None:
        if self._shown:
            self.emit(PreviewRetracted("".join(self._shown)))
            self._shown = []

    def _catch_up(self, text: str, *, is_whole: bool) -> None:
        """Make the previews add up to the text, which may have come whole or by another way."""
        shown = "".join(self._shown)
        if text.startswith(shown):
            self._preview(text[len(shown) :])
        elif is_whole:
            self._retract()
            self._preview(text)


def _as_of(call: Call, step: Transition) -> Call:
    return replace(call, state=step.dest, path=list(call.path))
