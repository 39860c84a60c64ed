"""Show a run on stderr while it goes: live on a terminal, plain lines anywhere else."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console, Group
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from turnstate.cli.display import CALL_WIDTH, describe_call
from turnstate.cli.streams import one_line, print_err
from turnstate.journal.records import Transition
from turnstate.journal.task_records import TaskMoved
from turnstate.observe.events import (
    CallFinished,
    CallProgress,
    CallStarted,
    InnerEvent,
    Preview,
    PreviewRetracted,
    Progress,
    Reasoning,
)
from turnstate.run.call import Call
from turnstate.support.escaping import harmless

_PREVIEW_LINES = 12
_PREVIEW_CHARACTERS = 4000
_NOTES = {"generating": " (the text is a preview)", "queued": " (behind an earlier message)"}


def _finished_line(call: Call) -> str:
    why = f": {one_line(call.error, CALL_WIDTH)}" if call.error and call.result is None else ""
    return f"{describe_call(call)} {call.state}{why}"


class _LiveView:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._spinner = Spinner("dots", Text("starting", "cyan"))
        self._preview = ""

    def __rich__(self) -> Group:
        text = Text(harmless(self._preview[-_PREVIEW_CHARACTERS:]), "dim")
        lines = text.wrap(self._console, self._console.width)[-_PREVIEW_LINES:] if text else []
        return Group(*lines, self._spinner)

    def show(self, event: Progress) -> None:
        match event:
            case Preview(text=text):
                self._preview = self._preview + text
            case PreviewRetracted() | Transition(dest="ready"):
                self._preview = ""
            case Transition(dest="pending_tool" as state):
                # What the model says beside its calls stands, so it stays on the screen.
                if self._preview.strip():
                    self._console.print(Text(harmless(self._preview.strip()), "dim"))
                self._preview = ""
                self._spinner.update(text=Text(state, "cyan"))
            case Transition(dest=state):
                note = _NOTES.get(state, "")
                self._spinner.update(text=Text.assemble((harmless(state), "cyan"), (note, "dim")))
            case Reasoning():
                self._spinner.update(text=Text("reasoning", "cyan"))
            case CallStarted(call=call) | InnerEvent(event=CallStarted(call=call)):
                self._spinner.update(text=Text(describe_call(call), "cyan"))
            case CallProgress(message=message, share=share):
                done = "" if share is None else f" ({share:.0%})"
                self._spinner.update(text=Text(one_line(message, CALL_WIDTH) + done, "cyan"))
            case TaskMoved(machine=name, key=key, dest=dest):
                line = f"{f'{name} {key}'.strip()}: {dest or 'not known'}"
                self._console.print(Text(one_line(line), "magenta"))
            case CallFinished(call=call):
                colour = "green" if call.state == "succeeded" else "yellow"
                self._console.print(Text(_finished_line(call), colour))


def _show_plainly(event: Progress) -> None:
    if isinstance(event, CallFinished):
        print_err(_finished_line(event.call))


@contextmanager
def progress_display() -> Iterator[Callable[[Progress], None]]:
    if not sys.stderr.isatty():
        yield _show_plainly
        return
    view = _LiveView(console := Console(stderr=True))
    with Live(view, console=console, transient=True, refresh_per_second=12):
        yield view.show
