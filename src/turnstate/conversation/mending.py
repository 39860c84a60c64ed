"""Choose how to mend a history that a server has rejected, and in which of its entries."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from turnstate.conversation.transcript import CallResults, Earlier, Entry, ModelTurn, UserMessage
from turnstate.conversation.view import Renderer
from turnstate.journal.view_changes import OF_HISTORY, Mended, NotMended, Place
from turnstate.protocols.faults import Reach
from turnstate.protocols.history.messages import messages_in
from turnstate.protocols.history.normalising import Normaliser
from turnstate.protocols.values import JSON
from turnstate.run.state import Run


class _Piece(NamedTuple):
    """A part of the view that can be mended by itself."""

    place: Place
    items: list[JSON]
    role: str
    """As in a transcript. turnstate's own messages count as the system's."""


def next_mend(run: Run) -> Mended | NotMended:
    """Return the first mend for the server's objection that changes the request."""
    renderer = Renderer(run, run.origin)
    pieces = _pieces(renderer)
    if not run.attempts:
        return Mended("drop_refused", None, sorted({*_refused(run, renderer, pieces)}))
    for name, reach in run.reply.error.remedies if run.reply.error else ():
        if reach == "always":
            mend = Mended(name, run.origin)
            if _sent(Renderer(run, run.origin, trying=mend)) != _sent(renderer):
                return mend
            continue
        mend = Mended(name, run.origin, _within(reach, run, pieces))
        tried = {x.place: x.items for x in _pieces(Renderer(run, run.origin, trying=mend))}
        if changed := [x.place for x in pieces if tried[x.place] != x.items]:
            count = (len(changed) + 1) // 2 if reach == "older_half" else len(changed)
            return replace(mend, entries=changed[:count])
    return NotMended()


def _entries(renderer: Renderer) -> list[Entry]:
    return [entry for run in renderer.runs for entry in renderer.entries_of(run)]


def _pieces(renderer: Renderer) -> list[_Piece]:
    return [
        _Piece(place, items, _role_of(entry, items))
        for entry in _entries(renderer)
        for place, items in renderer.pieces(entry)
    ]


def _role_of(entry: Entry, items: list[JSON]) -> str:
    match entry:
        case UserMessage():
            return "system" if entry.is_ours else "user"
        case CallResults():
            return "tool"
        case Earlier():
            return next((x.role for item in items for x in messages_in(item)), "assistant")
    return "assistant"


def _sent(renderer: Renderer) -> list[JSON]:
    items = [item for entry in _entries(renderer) for item in renderer.items(entry)]
    return Normaliser(renderer.protocol, alternates=renderer.alternates).normalised(items)


def _unanswered(pieces: list[_Piece]) -> list[_Piece]:
    return list(takewhile(lambda x: x.role != "assistant", reversed(pieces)))[::-1]


def _sent_by(run: Run, pieces: list[_Piece]) -> list[_Piece]:
    """Return the pieces that the run's last request held."""
    earlier = {each.start.nonce for each in run.lineage()} - {run.start.nonce}
    last = Place(run.start.nonce, run.journal.index(run.attempt.request))
    before = [x for x in pieces if x.place.nonce in earlier]
    return before + [x for x in pieces if x.place.nonce == last.nonce and x.place < last]


def _within(reach: Reach, run: Run, pieces: list[_Piece]) -> list[Place]:
    """Return the places within reach.

    Instructions in a `history=` are never one. Nor is the message at hand, since an answer to half
    of it could pass for one to all of it.
    """
    at_hand = list(run.back_to(lambda each: each.start.parts))
    nonces = {each.start.nonce for each in at_hand}
    spared = {x.place for x in pieces if x.role == "system"}
    asked = [x for x in pieces if x.place.nonce in nonces and x.role == "user"]
    spared |= {x.place for x in asked if x.place.record > OF_HISTORY}
    if not at_hand[-1].start.parts:
        history = [x for x in pieces if x.place.nonce in nonces and x.place.record < OF_HISTORY]
        spared |= {x.place for x in _unanswered(history) if x.role == "user"}
    match reach:
        case "latest":
            pieces = pieces[-1:]
        case "unanswered":
            pieces = _unanswered(pieces)
        case "left_over":
            earlier = (each for each in run.lineage() if each.start.nonce not in nonces)
            pieces = [x for each in earlier for x in _left_over(each, pieces)]
    return [x.place for x in pieces if x.place not in spared]


def _left_over(run: Run, pieces: list[_Piece]) -> list[_Piece]:
    """Return what was new in a request that did not fit, with the run's own turn before that."""
    if not run.ended_in_overflow:
        return []
    sent = _sent_by(run, pieces)
    new = len(_unanswered(sent))
    return sent[max(0, len(sent) - new - bool(run.spent.turns)) :]


def _refused(run: Run, renderer: Renderer, pieces: list[_Piece]) -> Iterator[Place]:
    """Yield what the refused runs said, and what was unanswered before them.

    A write's arguments tell the model what was done, so they go only after a second refusal.
    """
    refused = [each for each in run.since_latest_turn() if each.state == "refused"]
    turns = (x for x in _entries(renderer) if isinstance(x, ModelTurn))
    writes = {x.place for x in turns if any(call.effect != "read" for call in x.due)}
    for each in refused:
        sent = _sent_by(each, pieces)
        own = [x for x in sent if x.place.nonce == each.start.nonce and x.place.record > OF_HISTORY]
        for piece in [*_unanswered(sent[: len(sent) - len(own)]), *own]:
            if piece.role != "system" and (piece.place not in writes or len(refused) > 1):
                # Another model numbers the items of a `history=` in another way.
                yield Place(piece.place.nonce, max(piece.place.record, OF_HISTORY))
