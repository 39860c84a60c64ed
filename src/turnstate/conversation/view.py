"""The view: the transcript as a request sends it to the model."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile

from turnstate.conversation.transcript import (
    CallResults,
    Earlier,
    Entry,
    ModelTurn,
    Transcript,
    UserMessage,
)
from turnstate.protocols import PROTOCOLS
from turnstate.protocols.base import Protocol
from turnstate.protocols.history.mending import Mender
from turnstate.protocols.server_state import Anchor
from turnstate.protocols.values import JSON, elements_as_json
from turnstate.run.state import Run


@dataclass
class _Rendered:
    """What a run adds to the history. A protocol may alter the latest items when it goes on."""

    settled: list[JSON]
    """The items before the run's prompt that no earlier run has settled."""
    open: list[JSON]
    """Those from the latest prompt on."""
    mender: Mender | None = None
    """One that has read all the settled items so far. Only the latest run keeps it."""

    @cached_property
    def encoded(self) -> bytes:
        return elements_as_json(self.settled)


class View:
    """A pure function of the journals. It only grows, which prompt caches rely on."""

    def __init__(self, run: Run) -> None:
        self._run, self._protocol = run, PROTOCOLS[run.start.protocol]
        self._transcript = Transcript(run)
        self._items: list[JSON] = []
        self._entries_read = 0
        self._up_to_latest_turn = 0

    def items(self) -> list[JSON]:
        run, entries = self._run, self._transcript.entries()
        if not self._entries_read:
            self._items = items_before(run.earlier, has_prompt=bool(run.start.parts))
            self._up_to_latest_turn = run.inherited.anchor.length if run.inherited.anchor else 0
        for entry in entries[self._entries_read :]:
            self._items += _items_of(entry, self._protocol)
            if isinstance(entry, ModelTurn):
                self._up_to_latest_turn = len(self._items)
        self._entries_read = len(entries)
        return self._items

    def mended_items(self) -> list[JSON]:
        """As they are sent."""
        items = self.items()
        return self._mender.mended(items)

    @cached_property
    def _mender(self) -> Mender:
        mender = Mender(self._protocol)
        if (earlier := self._run.earlier) is None:
            return mender
        for run in earlier.lineage():
            if kept := run.rendered.mender:
                mender, run.rendered.mender = kept.copy(), None
                break
        mender.mended(self._items[: sum(len(x.rendered.settled) for x in earlier.lineage())])
        earlier.rendered.mender = mender
        return mender.copy()

    def encoded_past(self) -> tuple[list[JSON], list[bytes]]:
        """The items that earlier runs have settled, and each run's as JSON."""
        self.items()
        parts = [run.rendered for run in self._run.lineage() if run is not self._run][::-1]
        return [item for part in parts for item in part.settled], [part.encoded for part in parts]

    def located(self, anchor: Anchor | None) -> Anchor | None:
        """The anchor, with the number of items that the server holds."""
        if anchor is None:
            return None
        self.items()
        return replace(anchor, length=self._up_to_latest_turn)


def items_before(earlier: Run | None, *, has_prompt: bool) -> list[JSON]:
    """The history with which a run begins that follows `earlier`."""
    if earlier is None:
        return []
    for run in reversed(list(takewhile(lambda run: run.rendered is None, earlier.lineage()))):
        run.rendered = _render(run)
    settled = reversed([run.rendered.settled for run in earlier.lineage()])
    return [item for items in settled for item in items] + _carried_over(earlier, has_prompt)


def _carried_over(earlier: Run, has_prompt: bool) -> list[JSON]:
    protocol = PROTOCOLS[earlier.start.protocol]
    return protocol.carried_over(earlier.rendered.open, has_prompt=has_prompt)


def _render(run: Run) -> _Rendered:
    protocol, has_prompt = PROTOCOLS[run.start.protocol], bool(run.start.parts)
    before = _carried_over(run.earlier, has_prompt) if run.earlier else []
    own = [item for entry in Transcript(run).entries() for item in _items_of(entry, protocol)]
    return _Rendered(before, own) if has_prompt else _Rendered([], before + own)


def _items_of(entry: Entry, protocol: Protocol) -> list[JSON]:
    match entry:
        case Earlier():
            return entry.items
        case UserMessage():
            return [entry.as_sent or protocol.user_message(*entry.parts)]
        case ModelTurn():
            return entry.as_sent
        case CallResults():
            return entry.as_sent or protocol.results(entry.results)
