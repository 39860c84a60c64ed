"""The view: the transcript as a request sends it to the model."""

from dataclasses import replace

from turnstate.conversation.transcript import (
    CallResults,
    Earlier,
    Entry,
    ModelTurn,
    Transcript,
    UserMessage,
)
from turnstate.protocols import PROTOCOLS
from turnstate.protocols.server_state import Anchor
from turnstate.protocols.values import JSON
from turnstate.run.state import Run


class View:
    """A pure function of the journal. It only grows, which prompt caches rely on."""

    def __init__(self, run: Run) -> None:
        self._protocol = PROTOCOLS[run.start.protocol]
        self._transcript = Transcript(run)
        self._items: list[JSON] = []
        self._entries_read = 0
        self._up_to_latest_turn = run.start.anchor.length if run.start.anchor else 0

    def items(self) -> list[JSON]:
        entries = self._transcript.entries()
        for entry in entries[self._entries_read :]:
            self._items += self._rendered(entry)
            if isinstance(entry, ModelTurn):
                self._up_to_latest_turn = len(self._items)
        self._entries_read = len(entries)
        return self._items

    def located(self, anchor: Anchor | None) -> Anchor | None:
        """The anchor, with the number of items that the server holds."""
        self.items()
        return anchor and replace(anchor, length=self._up_to_latest_turn)

    def _rendered(self, entry: Entry) -> list[JSON]:
        match entry:
            case Earlier():
                return entry.items
            case UserMessage():
                return [entry.as_sent or self._protocol.user_message(*entry.parts)]
            case ModelTurn():
                return entry.as_sent
            case CallResults():
                return entry.as_sent or self._protocol.results(entry.results)
