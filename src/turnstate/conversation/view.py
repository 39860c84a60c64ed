"""The view: the transcript as a request sends it to one model, after compactions and mends."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import takewhile

from turnstate.conversation.covered import Covered, writes_among
from turnstate.conversation.phrases import compacted, refused, summary_for_model
from turnstate.conversation.transcript import (
    CallResults,
    Earlier,
    Entry,
    ModelTurn,
    Transcript,
    UserMessage,
)
from turnstate.journal.view_changes import OF_HISTORY, Mended, Place, Residue, Span
from turnstate.protocols import PROTOCOLS
from turnstate.protocols.base import ToolResult
from turnstate.protocols.faults import MendName
from turnstate.protocols.history.mends import MENDS, cut_values, without_refused
from turnstate.protocols.history.normalising import CARRY_ON, Normaliser
from turnstate.protocols.history.translation import Origin, as_plain_call, plain_turn, translated
from turnstate.protocols.reply import WireCall
from turnstate.protocols.server_state import Anchor
from turnstate.protocols.values import JSON, elements_as_json
from turnstate.run.call import Call
from turnstate.run.state import Run
from turnstate.support.cached import cached_property


class Renderer:
    """Puts a conversation's entries in one model's format, with the run's edits so far."""

    def __init__(self, run: Run, origin: Origin, *, trying: Mended | None = None) -> None:
        self.origin, self.protocol = origin, PROTOCOLS[origin.protocol]
        self.runs = list(run.since_summary())[::-1]
        """The runs, without those for which a summary stands from start to end."""
        self.shown_of: dict[str, int] = {}
        """By call id, how many characters of a result are left."""
        self.summary: str | None = None
        self._span: Span | None = None
        self._summarised_in = ""
        residue, compaction, mend = None, None, None
        for each in (x for x in self.runs if x.edits.compactions):
            compaction = each.start.nonce, len(each.edits.compactions)
            for record in each.edits.compactions:
                self.shown_of |= record.results
            if used := each.edits.summary_in_use:
                self.summary, self._span, residue = used.text, used.asked.span, used.asked.residue
                self._summarised_in = each.start.nonce
        self._covered = Covered.before(self.runs[0], residue)
        self._mends: list[tuple[MendName, set[Place] | None]] = []
        for each in (x for x in [*self._covered.runs, *self.runs] if x.edits.mends):
            if mends := each.mends_in_force:
                self._take(mends)
                mend = each.start.nonce, len(mends)
        self._take([trying] if trying else [])
        self.key: object = origin, compaction, mend
        """The same for two renderers that show the same."""

    def _take(self, mends: list[Mended]) -> None:
        for mend in (mend for mend in mends if mend.reader in (None, self.origin)):
            self._mends.append((mend.mend, None if mend.entries is None else set(mend.entries)))

    @property
    def alternates(self) -> bool:
        """Whether the server wants the user and the model to speak in turn."""
        return any(name == "alternate_roles" for name, _ in self._mends)

    def _mends_at(self, *places: Place) -> list[MendName]:
        return [name for name, at in self._mends if at is None or not at.isdisjoint(places)]

    def summarised_in(self, run: Run) -> int:
        """Count the run's entries for which the summary stands."""
        return self._span.entries if self._span and self._span.nonce == run.start.nonce else 0

    def residue_of(self, span: Span) -> Residue:
        """Return what would be left of the runs before the span's last, once it is summarised."""
        wholly = takewhile(lambda run: run.start.nonce != span.nonce, self.runs)
        return self._covered.and_then(list(wholly)).residue

    def entries_of(self, run: Run) -> list[Entry]:
        return self.shown(run, Transcript(run).entries())

    def shown(self, run: Run, entries: list[Entry]) -> list[Entry]:
        """Return the entries that the model reads, with a summary in place of the oldest.

        The words of the user whose task is at hand outlast a summary.
        """
        if not (count := self.summarised_in(run)):
            return entries[:]
        gone, is_at_hand = entries[:count], run.start.nonce == self._summarised_in
        words = [x for x in gone if isinstance(x, UserMessage) and is_at_hand and not x.is_ours]
        own = writes_among(gone)
        text = summary_for_model(
            self.summary or "", self._covered.latest_writes + own, self._covered.writes + len(own)
        )
        summary = UserMessage([text], is_ours=True)
        return [*words, summary, *entries[count:]]

    def results_of(self, entry: CallResults) -> Iterator[tuple[Call, ToolResult]]:
        was_refused = "drop_refused" in self._mends_at(entry.place)
        for call, told in zip(entry.calls, entry.results, strict=True):
            told = refused(call, told) if was_refused else told
            characters = self.shown_of.get(call.id)
            yield call, told if characters is None else compacted(told, characters)

    def items(self, entry: Entry) -> list[JSON]:
        if not self._mends:
            return self._unmended(entry)
        items = [item for _, piece in self.pieces(entry) for item in piece]
        was_refused = "drop_refused" in self._mends_at(entry.place)
        return without_refused(items) if was_refused else items

    def pieces(self, entry: Entry) -> Iterator[tuple[Place, list[JSON]]]:
        """Yield the parts of an entry that can be mended apart. A `history=` has one an item."""
        items, nonce = self._unmended(entry), entry.place.nonce
        pieces = [(entry.place, items)]
        if isinstance(entry, Earlier):
            pieces = [(Place(nonce, OF_HISTORY - n), [x]) for n, x in enumerate(items, 1)]
        for place, piece in pieces:
            for name in self._mends_at(entry.place, place):
                piece = MENDS[name].change(piece, self.protocol)
            yield place, piece

    def _unmended(self, entry: Entry) -> list[JSON]:
        protocol = self.protocol
        match entry:
            case Earlier():
                is_native = self.origin.is_like(entry.origin)
                return entry.items if is_native else list(translated(entry.items, protocol))
            case UserMessage(as_sent=as_sent) if as_sent:
                # Only format 1 kept this, and there the run names its protocol.
                is_native = self.origin.protocol == self.runs[0].start.protocol
                return [as_sent] if is_native else list(translated([as_sent], protocol))
            case UserMessage():
                return [protocol.user_message(*entry.parts)]
            case ModelTurn() if self._is_native(entry):
                return entry.reply.history
            case ModelTurn():
                text, calls = self._mended_turn(entry) or (entry.text, entry.reply.calls)
                turn = plain_turn(protocol, text, list(map(_as_asked, entry.due, calls)))
                # Only its own server takes a history that ends in the middle of a turn.
                if turn and entry.is_paused:
                    return [*turn, protocol.user_message(CARRY_ON)]
                return turn
            case CallResults():
                return self._results(entry)

    def _is_native(self, turn: ModelTurn) -> bool:
        if turn.is_replaced or (self._mends and self._mended_turn(turn)):
            return False
        return self.origin.takes_as_it_is(turn.reply, turn.origin)

    def _mended_turn(self, turn: ModelTurn) -> tuple[str, list[WireCall]] | None:
        """Return the text and the calls to show, if a mend takes the model's own words away."""
        mends, calls = self._mends_at(turn.place), turn.reply.calls
        if turn.reply.server_items or any(call.type != "function" for call in calls):
            return None  # In other words, it would not show what the server has done.
        if "drop_refused" in mends:
            return "", [replace(call, arguments={}) for call in calls]
        if "cut_texts" in mends:
            cut = [replace(call, arguments=cut_values(call.arguments)) for call in calls]
            return (turn.text, cut) if cut != calls else None
        return None

    def _results(self, entry: CallResults) -> list[JSON]:
        if not self._is_native(entry.turn):
            told = (replace(x, call=_as_asked(call, x.call)) for call, x in self.results_of(entry))
            return self.protocol.results(list(told))
        results = [told for _, told in self.results_of(entry)]
        if entry.as_sent and results == entry.results:
            return entry.as_sent
        return self.protocol.results(results)


def _as_asked(call: Call, wire: WireCall) -> WireCall:
    return as_plain_call(call.id, wire.name, wire.arguments)


@dataclass
class _Rendered:
    """What a run adds to the history. A protocol may alter the latest items when it goes on."""

    key: object
    """The `key` of the renderer that made it."""
    settled: list[JSON]
    """The items before the run's prompt that no earlier run has settled."""
    open: list[JSON]
    """The items from the latest prompt on."""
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
        self._run, self._renderer = run, (renderer := Renderer(run, run.origin))
        self._made_for = _edits_of(run)
        self._transcript = Transcript(run)
        self._past = _rendered(renderer, renderer.runs[:-1])
        self._items = _joined(renderer, self._past, has_prompt=run.has_new_input)
        self._entries_read: int | None = None
        self._up_to_latest_turn = run.inherited.anchor.length if run.inherited.anchor else 0

    @property
    def is_stale(self) -> bool:
        return self._made_for != _edits_of(self._run)

    def items(self) -> list[JSON]:
        entries, renderer, read = self._transcript.entries(), self._renderer, self._entries_read
        for entry in renderer.shown(self._run, entries) if read is None else entries[read:]:
            self._items += renderer.items(entry)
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
        normaliser = Normaliser(self._renderer.protocol, alternates=self._renderer.alternates)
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
        """Return the items that earlier runs have settled, and each run's as JSON."""
        parts = self._past
        return [item for part in parts for item in part.settled], [part.encoded for part in parts]

    def located(self, anchor: Anchor | None) -> Anchor | None:
        """Return the anchor, with the number of items that the server holds."""
        if anchor is None:
            return None
        self.items()
        return replace(anchor, length=self._up_to_latest_turn)


def _edits_of(run: Run) -> object:
    return run.origin, len(run.edits.compactions), len(run.edits.mends)


def items_before(earlier: Run, origin: Origin, *, has_prompt: bool) -> list[JSON]:
    """Return the history with which a run begins that follows `earlier`."""
    renderer = Renderer(earlier, origin)
    return _joined(renderer, _rendered(renderer, renderer.runs), has_prompt=has_prompt)


def _joined(renderer: Renderer, past: list[_Rendered], *, has_prompt: bool) -> list[JSON]:
    latest = renderer.protocol.carried_over(past[-1].open, has_prompt=has_prompt) if past else []
    return [item for part in past for item in part.settled] + latest


def _rendered(renderer: Renderer, runs: list[Run]) -> list[_Rendered]:
    past: list[_Rendered] = []
    for run in runs:
        if (rendered := run.rendered) is None or rendered.key != renderer.key:
            run.rendered = rendered = _render(renderer, run, past[-1].open if past else [])
        past.append(rendered)
    return past


def _render(renderer: Renderer, run: Run, open_items: list[JSON]) -> _Rendered:
    has_prompt = run.has_new_input
    before = renderer.protocol.carried_over(open_items, has_prompt=has_prompt)
    own = [item for entry in renderer.entries_of(run) for item in renderer.items(entry)]
    if has_prompt:
        return _Rendered(renderer.key, before, own)
    return _Rendered(renderer.key, [], before + own)
