"""Turn a run's events into changes of a page."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from turnstate.journal.records import Transition
from turnstate.journal.task_records import TaskMoved
from turnstate.observe import events as v
from turnstate.outcome.outcome import Outcome
from turnstate.protocols.values import Object, copied
from turnstate.run.call import Call
from turnstate.run.state import WITH_REPLY
from turnstate.ui.endpoints import ids
from turnstate.ui.endpoints import items as i
from turnstate.ui.endpoints.settings import Permissions

# An outcome's explanation can hold internals, so a page gets one of these.
_RUN_ERRORS = {
    "awaiting_approval": "This is waiting for an approval.",
    "awaiting_result": "This is waiting for a result.",
    "unknown_effect": "It is not known whether an action took effect. Someone has to check.",
    "rejected": "No answer passed the checks.",
    "blocked": "The message or its answer was blocked.",
    "refused": "The model declined to answer.",
    "incomplete": "The answer was cut off.",
    "unknown_disconnect": "The connection to the model was lost.",
    "exhausted": "A limit was reached before there was an answer.",
    "cancelled": "This was cancelled.",
}


@dataclass(frozen=True)
class Redraw:
    """The items replace all that the page shows of the run."""

    items: list[i.Item]


@dataclass(frozen=True)
class Opened:
    """A text begins. Each `Text` that follows is more of it, until it is `Closed`."""

    text: i.Text


@dataclass(frozen=True)
class Closed:
    text: i.Text


@dataclass(frozen=True)
class Status:
    value: Object


@dataclass(frozen=True)
class Progress:
    """What a tool has told `ctx.progress`, in the same form on both protocols."""

    value: Object


@dataclass(frozen=True)
class Finished:
    """The run has stopped with an answer, or else with `questions` for the page."""

    questions: list[i.CallItem]
    items: list[i.Item]
    """All that the page now shows of the run."""


@dataclass(frozen=True)
class Failed:
    state: str
    sentence: str


Change = Redraw | Opened | i.Text | Closed | i.CallItem | Status | Progress | Finished | Failed


class Page:
    """What a page shows of one run. It begins at a snapshot, and skips the events before it."""

    def __init__(self, start: Outcome[Any], permissions: Permissions, *, is_new: bool) -> None:
        self._permissions, self._run = permissions, ids.short_run_id(start)
        self._status = copied(i.status_of(start))
        items = list(i.items_of(start, permissions))
        self._past: set[Transition | TaskMoved] = {*start.path, *start.task_path}
        is_reading = start.state in ("generating", "retrieving", "answered")
        self._settled = len(start.turns) - is_reading
        if is_new:
            # However quick the model was, the answer comes as events.
            prompt = [x for x in items if x.id == ids.message_id(start)]
            items, self._settled = [*prompt, *i.earlier_items(start, permissions)], 0
        self._items = {item.id: item for item in items}
        self._open: i.Text | None = None
        self._pieces: list[str] = []
        self._early: dict[str, Call] = {}
        self._has_calls = self._has_replied = False

    def begin(self) -> Iterator[Change]:
        yield self._redraw()
        yield Status(copied(self._status))

    def apply(self, event: v.Progress) -> Iterator[Change]:
        match event:
            case v.Preview() if self._has_replied:
                pass  # These are turnstate's own words, which `end` shows under their own id.
            case v.Preview() | v.Reasoning() if event.attempt > self._settled:
                role: i.Role = "assistant" if isinstance(event, v.Preview) else "reasoning"
                text_id = ids.text_id(self._run, role, event.attempt)
                yield from self._write(i.Text(text_id, role, event.text))
            case v.PreviewRetracted() if event.attempt > self._settled:
                yield from self.close()
                self._items.pop(ids.text_id(self._run, "assistant", event.attempt), None)
                self._items.pop(ids.text_id(self._run, "reasoning", event.attempt), None)
                yield self._redraw()
            case v.CallStarted() | v.CallFinished() if (
                event.call.internal.is_due or self._has_calls
            ):
                yield from self._show(i.call_item(event.call, self._permissions))
            case v.CallStarted() | v.CallFinished():
                # A read can start before its response has ended, which may yet be lost.
                self._early[event.call_id] = event.call
            case v.CallProgress() | v.InnerEvent():
                yield from _progress_in(event)
            case Transition():
                early, self._early = self._early, {}
                self._has_calls = event.dest == "pending_tool"
                self._has_replied = event.dest in WITH_REPLY
                for call in early.values() if self._has_calls else ():
                    yield from self._show(i.call_item(call, self._permissions))
                if event not in self._past:
                    self._status["state"] = event.dest
                    yield Status(copied(self._status))
            case TaskMoved() if event not in self._past:
                tasks = self._status["tasks"]
                if event.key or isinstance(tasks.get(event.machine), dict):
                    tasks.setdefault(event.machine, {})[event.key] = event.dest
                else:
                    tasks[event.machine] = event.dest
                yield Status(copied(self._status))

    def end(self, outcome: Outcome[Any]) -> Iterator[Change]:
        """Leave the page with what the journal holds, whatever the events were."""
        yield from self.close()
        stored, questions = i.final_items(outcome, self._permissions)
        for item in [x for x in stored.values() if x.id not in self._items]:
            if isinstance(item, i.CallItem):
                yield from self._show(item)
            elif item.is_turnstates:
                yield from self._write(item)
                yield from self.close()
        if _without_reasoning(stored) != _without_reasoning(self._items):
            self._items = stored
            yield self._redraw()
        yield from questions
        yield Status(i.status_of(outcome))
        if questions or outcome.state in WITH_REPLY or i.was_declined(outcome):
            shown = stored | {question.id: question for question in questions}
            yield Finished(questions, list(shown.values()))
        elif i.kind_of(outcome) == "working":
            yield Failed("interrupted", "The answer was interrupted.")
        else:
            sentence = _RUN_ERRORS.get(outcome.state, "The assistant could not finish.")
            yield Failed(outcome.state.value, sentence)

    def close(self) -> Iterator[Change]:
        if text := self._open:
            self._items[text.id] = replace(text, text="".join(self._pieces))
            self._open = None
            yield Closed(text)

    def _write(self, more: i.Text) -> Iterator[Change]:
        if not (self._open and self._open.id == more.id):
            yield from self.close()
            earlier = self._items.get(more.id)
            self._open, self._pieces = more, [earlier.text] if isinstance(earlier, i.Text) else []
            yield Opened(more)
        self._pieces.append(more.text)
        yield more

    def _show(self, call: i.CallItem) -> Iterator[Change]:
        known = self._items.get(call.id)
        if call != known and not (isinstance(known, i.CallItem) and known.has_ended):
            yield from self.close()
            self._items[call.id] = call
            yield call

    def _redraw(self) -> Redraw:
        return Redraw(list(self._items.values()))


def _progress_in(event: v.CallProgress | v.InnerEvent) -> Iterator[Progress]:
    """Yield the progress of a call, or of an inner agent's call as that of the call around it."""
    innermost: v.Progress = event
    while isinstance(innermost, v.InnerEvent):
        innermost = innermost.event
    if isinstance(innermost, v.CallProgress):
        share = innermost.share
        is_share = isinstance(share, int | float) and 0 <= share <= 1
        value = {"toolCallId": event.call_id, "message": innermost.message}
        yield Progress({**value, "share": share if is_share else None})


def _without_reasoning(items: dict[str, i.Item]) -> list[i.Item | str]:
    """Keep only the id of reasoning, whose stored words can differ from the streamed ones."""
    return [x.id if isinstance(x, i.Text) and x.role == "reasoning" else x for x in items.values()]
