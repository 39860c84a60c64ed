"""The view: the transcript as a request sends it to the model."""

from dataclasses import dataclass, replace
from functools import cached_property

from turnstate.conversation.lens import Lens
from turnstate.conversation.transcript import ModelTurn, Transcript
from turnstate.protocols.history.normalising import Normaliser
from turnstate.protocols.history.translation import Origin
from turnstate.protocols.server_state import Anchor
from turnstate.protocols.values import JSON, elements_as_json
from turnstate.run.state import Run


@dataclass
class _Rendered:
    """What a run adds to the history. A protocol may alter the latest items when it goes on."""

    key: object
    """That of the lens."""
    settled: list[JSON]
    """The items before the run's prompt that no earlier run has settled."""
    open: list[JSON]
    """Those from the latest prompt on."""
    normaliser: Normaliser | None = None
    """One that has read all the settled items so far. Only the latest run keeps it."""

    @cached_property
    def encoded(self) -> bytes:
        return elements_as_json(self.settled)


class View:
    """A pure function of the journals.

    It only grows, which prompt caches rely on, until a record edits it or changes its reader.
    """

    def __init__(self, run: Run) -> None:
        self._run, self._lens = run, (lens := Lens(run, run.origin))
        self._made_for = _edits_of(run)
        self._transcript = Transcript(run)
        self._past = _rendered(lens, lens.runs[:-1])
        self._items = _joined(lens, self._past, has_prompt=run.interrupts)
        self._entries_read: int | None = None
        self._up_to_latest_turn = run.inherited.anchor.length if run.inherited.anchor else 0

    @property
    def is_stale(self) -> bool:
        return self._made_for != _edits_of(self._run)

    def items(self) -> list[JSON]:
        entries, lens, read = self._transcript.entries(), self._lens, self._entries_read
        for entry in lens.shown(self._run, entries) if read is None else entries[read:]:
            self._items += lens.items(entry)
            if isinstance(entry, ModelTurn):
                self._up_to_latest_turn = len(self._items)
        self._entries_read = len(entries)
        return self._items

    def items_to_send(self) -> list[JSON]:
        """Return the items, with what any server would reject put right."""
        items = self.items()
        return self._normaliser.normalised(items)

    @cached_property
    def _normaliser(self) -> Normaliser:
        normaliser = Normaliser(self._lens.protocol, alternates=self._lens.alternates)
        if not self._past:
            return normaliser
        for rendered in reversed(self._past):
            if kept := rendered.normaliser:
                normaliser, rendered.normaliser = kept.copy(), None
                break
        normaliser.normalised(self._items[: sum(len(x.settled) for x in self._past)])
        self._past[-1].normaliser = normaliser
        return normaliser.copy()

    def encoded_past(self) -> tuple[list[JSON], list[bytes]]:
        """The items that earlier runs have settled, and each run's as JSON."""
        parts = self._past
        return [item for part in parts for item in part.settled], [part.encoded for part in parts]

    def located(self, anchor: Anchor | None) -> Anchor | None:
        """The anchor, with the number of items that the server holds."""
        if anchor is None:
            return None
        self.items()
        return replace(anchor, length=self._up_to_latest_turn)


def _edits_of(run: Run) -> object:
    return run.origin, len(run.compactions), len(run.mends)


def items_before(earlier: Run, origin: Origin, *, has_prompt: bool) -> list[JSON]:
    """The history with which a run begins that follows `earlier`."""
    lens = Lens(earlier, origin)
    return _joined(lens, _rendered(lens, lens.runs), has_prompt=has_prompt)


def _joined(lens: Lens, past: list[_Rendered], *, has_prompt: bool) -> list[JSON]:
    latest = lens.protocol.carried_over(past[-1].open, has_prompt=has_prompt) if past else []
    return [item for part in past for item in part.settled] + latest


def _rendered(lens: Lens, runs: list[Run]) -> list[_Rendered]:
    past: list[_Rendered] = []
    for run in runs:
        if (rendered := run.rendered) is None or rendered.key != lens.key:
            run.rendered = rendered = _render(lens, run, past[-1].open if past else [])
        past.append(rendered)
    return past


def _render(lens: Lens, run: Run, open_items: list[JSON]) -> _Rendered:
    has_prompt = run.interrupts
    before = lens.protocol.carried_over(open_items, has_prompt=has_prompt)
    own = [item for x in lens.shown(run, Transcript(run).entries()) for item in lens.items(x)]
    return _Rendered(lens.key, before, own) if has_prompt else _Rendered(lens.key, [], before + own)
