"""Choose how to mend a history that a server has rejected, and in which of its entries."""

from collections.abc import Iterator
from itertools import takewhile

from turnstate.conversation.transcript import Entry, ModelTurn, Transcript, UserMessage
from turnstate.conversation.view import Renderer
from turnstate.journal.view_changes import Mended, NotMended
from turnstate.protocols.faults import MendName, Reach
from turnstate.protocols.history.mends import MENDS
from turnstate.protocols.history.normalising import Normaliser
from turnstate.protocols.values import JSON
from turnstate.run.state import Run


def next_mend(run: Run) -> Mended | NotMended:
    """Return the first mend for the server's objection that changes the request."""
    renderer = Renderer(run, run.origin)
    if not run.attempts:
        return Mended("drop_refused", None, sorted({x.place for x in _refused(run, renderer)}))
    for name, reach in run.reply.error.remedies if run.reply.error else ():
        if reach == "always":
            mend = Mended(name, run.origin)
            if _sent(Renderer(run, run.origin, trying=mend)) != _sent(renderer):
                return mend
        elif entries := _within(reach, name, run, renderer):
            return Mended(name, run.origin, [entry.place for entry in entries])
    return NotMended()


def _entries(renderer: Renderer) -> list[Entry]:
    return [
        entry for run in renderer.runs for entry in renderer.shown(run, Transcript(run).entries())
    ]


def _sent(renderer: Renderer) -> list[JSON]:
    items = [item for entry in _entries(renderer) for item in renderer.items(entry)]
    return Normaliser(renderer.protocol, alternates=renderer.alternates).normalised(items)


def _unanswered(entries: list[Entry]) -> list[Entry]:
    return list(takewhile(lambda x: not isinstance(x, ModelTurn), reversed(entries)))[::-1]


def _within(reach: Reach, name: MendName, run: Run, renderer: Renderer) -> list[Entry]:
    """Return the entries within reach that the mend would change.

    The message at hand is never one. An answer to half of it could pass for one to all of it.
    """
    entries, at_hand = _entries(renderer), set(_runs_at_hand(run))
    match reach:
        case "latest":
            entries = entries[-1:]
        case "unanswered":
            entries = _unanswered(entries)
        case "left_over":
            entries = [x for x in _unanswered(entries) if x.place.nonce not in at_hand]
    found = []
    for entry in entries:
        if not (isinstance(entry, UserMessage) and entry.place.nonce in at_hand):
            items = renderer.items(entry)
            if MENDS[name].change(items, renderer.protocol) != items:
                found.append(entry)
    return found[: (len(found) + 1) // 2] if reach == "older_half" else found


def _runs_at_hand(run: Run) -> Iterator[str]:
    """Yield the nonces of the run's lineage, back to the latest run with a prompt."""
    for each in run.lineage():
        yield each.start.nonce
        if each.start.parts:
            return


def _refused(run: Run, renderer: Renderer) -> Iterator[Entry]:
    """Yield what the refused runs put to the model, and what was unanswered before them."""
    entries = [x for x in _entries(renderer) if not (isinstance(x, UserMessage) and x.is_ours)]
    for refused in (x for x in run.since_latest_turn() if x.state == "refused"):
        nonce, asked_at = refused.start.nonce, refused.journal.index(refused.attempt.request)
        earlier = {each.start.nonce for each in refused.lineage()} - {nonce}
        yield from _unanswered([x for x in entries if x.place.nonce in earlier])
        for entry in (x for x in entries if x.place.nonce == nonce):
            if not isinstance(entry, ModelTurn) and entry.place.record < asked_at:
                yield entry
