"""Turn a run's records, and the response under way, into events."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from turnstate.journal.records import Checked, Record, Replied, Requested, ToldUser, Transition
from turnstate.journal.task_records import TaskMoved, TextRuled
from turnstate.observe import events as v
from turnstate.protocols.base import Aside, Reader
from turnstate.protocols.history.messages import reasoning_in
from turnstate.protocols.reply import Reply
from turnstate.protocols.values import JSON, clean_text
from turnstate.run.answer.output import OutputType
from turnstate.run.call import Call
from turnstate.run.state import Run

_TEXT_IS_OPEN = ("generating", "retrieving", "answered")
_TEXT_STANDS = (*_TEXT_IS_OPEN, "pending_tool", "paused_server_turn", "completed", "awaiting_user")


class Viewer:
    def __init__(self, emit: Callable[[v.Progress], None], output: OutputType | None) -> None:
        self.emit, self._output = emit, output
        self._ids: dict[str, Any] = {"run_id": "", "attempt": 0}
        self._reader: Reader | None = None
        self._pieces_seen = self._asides_seen = 0
        self._begin_attempt(is_held_back=False)

    def _begin_attempt(self, *, is_held_back: bool) -> None:
        self._is_held_back, self._has_passed, self._has_reasoned = is_held_back, False, False
        self._shown: list[str] = []
        self._calls: dict[object, tuple[int, str]] = {}
        self._text = ""

    def for_inner_run(self, call_id: str, output: OutputType | None) -> "Viewer":
        """Make a viewer that wraps an inner run's events, and hides what `on_answer` has to see."""
        unscreened = v.Preview | v.PreviewRetracted | v.Reasoning | v.CallPreview

        def emit(event: v.Progress) -> None:
            innermost = event
            while isinstance(innermost, v.InnerEvent):
                innermost = innermost.event
            if not (self._is_held_back and isinstance(innermost, unscreened)):
                self.emit(v.InnerEvent(call_id, event, **self._ids))

        return Viewer(emit, output)

    def show_chunk(self, reader: Reader) -> None:
        is_new = reader is not self._reader
        if is_new:
            self._reader, self._pieces_seen, self._asides_seen = reader, 0, 0
        asides, self._asides_seen = reader.asides[self._asides_seen :], len(reader.asides)
        # One chunk can hold all three, and models write reasoning, text and calls in that order.
        for aside in asides:
            if aside.call is None:
                self._show_aside(aside)
        if self._is_held_back:
            return
        if is_new and self._shown:
            # A resumed stream starts out with the text that was shown before it broke.
            self._pieces_seen = len(reader.texts)
            self._catch_up("".join(reader.texts), is_whole=False)
        for piece in reader.texts[self._pieces_seen :]:
            self._pieces_seen += 1
            self._preview(piece)
        for aside in asides:
            if aside.call is not None:
                self._show_aside(aside)

    def show_records(self, run: Run, records: Sequence[Record]) -> None:
        """Emit the events for records that are already applied to `run`."""
        attempt = len(run.attempts) - sum(isinstance(record, Requested) for record in records)
        if self._ids["run_id"] != run.id and attempt:
            self._is_held_back = run.attempts[attempt - 1].request.is_held_back
            self._text = run.reply.text
        self._ids = {"run_id": run.id, "attempt": attempt}
        for record in records:
            match record:
                case Requested():
                    self._ids["attempt"] = attempt = attempt + 1
                    self._begin_attempt(is_held_back=record.is_held_back)
                case Replied(reply=reply) if reply.transport in ("complete", "retrieved"):
                    self._show_whole(reply)
                case Checked() if not record.problems or record.lacks_only_evidence:
                    self._has_passed = True
                    if self._is_held_back and not run.ending_call:
                        self._preview(record.replacement or self._text)
                case TextRuled(broken=[]):
                    self._preview(self._text)
                case ToldUser(text=text):
                    self.emit(v.Preview(f"\n\n{text}" if self._shown else text, **self._ids))
                    self._shown.append(text)
                case TaskMoved():
                    self.emit(replace(record, **self._ids))
                case Transition(call_id=None):
                    self._show_transition(run, record)
                case Transition(call_id=str(call_id), dest="running"):
                    self.emit(v.CallStarted(_as_of(run.calls[call_id], record), **self._ids))
                case Transition(call_id=str(call_id), kind="final"):
                    self.emit(v.CallFinished(_as_of(run.calls[call_id], record), **self._ids))

    def show_progress(self, call: Call, message: str, share: float | None) -> None:
        self.emit(v.CallProgress(call.id, clean_text(message), share, **self._ids))

    def _show_transition(self, run: Run, step: Transition) -> None:
        # After a sound answer, `ready` means that another message has come.
        stands = step.dest in _TEXT_STANDS or (self._has_passed and step.dest == "ready")
        if step.source in _TEXT_IS_OPEN and not stands:
            self._retract()
        if (step.source, step.dest) == ("unknown_effect", "answered") and not self._is_held_back:
            self._catch_up(self._text, is_whole=True)  # It was taken back while it waited.
        if step.dest == "generating":
            self._ids["attempt"] += 1  # Its request is the next record.
        self.emit(replace(step, **self._ids))
        for call in run.waiting if step.kind == "waiting" else ():
            self.emit(v.CallWaiting(call, **self._ids))

    def _show_whole(self, reply: Reply) -> None:
        self._text = reply.text
        if not self._has_reasoned:
            self._show_aside(Aside(reasoning_in(reply.items)))
        if not self._is_held_back:
            self._catch_up(reply.text, is_whole=True)

    def _show_aside(self, aside: Aside) -> None:
        text = clean_text(aside.text)
        if aside.call is not None:
            index, name = self._calls.get(aside.call, (len(self._calls), ""))
            self._calls[aside.call] = index, (name := name or clean_text(aside.name))
            self.emit(v.CallPreview(index, name, text, **self._ids))
        elif text and not self._is_held_back:
            self._has_reasoned = True
            self.emit(v.Reasoning(text, **self._ids))

    def _preview(self, text: str) -> None:
        if text:
            (shown := self._shown).append(text := clean_text(text))
            parse = partial(_so_far, self._output, shown, len(shown)) if self._output else None
            self.emit(v.Preview(text, parse, **self._ids))

    def _retract(self) -> None:
        if self._shown:
            self.emit(v.PreviewRetracted("".join(self._shown), **self._ids))
            self._shown = []

    def _catch_up(self, text: str, *, is_whole: bool) -> None:
        """Make the previews add up to the text, which may have come whole or by another way."""
        shown = "".join(self._shown)
        if text.startswith(shown):
            self._preview(text[len(shown) :])
        elif is_whole:
            self._retract()
            self._preview(text)


def _so_far(output: OutputType, pieces: list[str], count: int) -> JSON:
    """Parse the output so far, on demand: to parse after every piece takes quadratic time."""
    return output.so_far("".join(pieces[:count]))


def _as_of(call: Call, step: Transition) -> Call:
    return replace(call, state=step.dest, path=list(call.path))
