"""Choose what a compaction leaves out. Each step is large, since it empties the prompt cache."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from turnstate.conversation.phrases import compacted, shortened
from turnstate.conversation.transcript import (
    CallResults,
    Earlier,
    Entry,
    ModelTurn,
    Transcript,
    UserMessage,
)
from turnstate.conversation.view import Renderer
from turnstate.journal.view_changes import Compacted, NotCompacted, Span, SummaryAsked
from turnstate.protocols.base import ToolResult
from turnstate.protocols.history.messages import read_history
from turnstate.protocols.media import Media, Parts
from turnstate.run.plan import DropResults, Strategy, Summarise
from turnstate.run.state import Run

# In characters, as are all sizes here. An image costs about a thousand tokens.
_MEDIA_SIZE = 4000
_WORTH_DROPPING, _SHORTEST_CUT, _WORTH_A_SUMMARY = 150, 400, 400
_SHORTEST_LINE = 100
_SHARE_WORTH_A_CACHE = 0.2


@dataclass(frozen=True)
class _Shown:
    """An entry that the model still reads."""

    entry: Entry
    end: Span
    size: int
    is_own: bool
    """Whether it is of the run that compacts."""


def next_step(
    run: Run, strategies: Sequence[Strategy], at: float
) -> Compacted | SummaryAsked | NotCompacted:
    """Return the next step of the first strategy that can still do something."""
    view = _Sized(run)
    for place, strategy in enumerate(strategies):
        if isinstance(strategy, DropResults):
            if step := view.dropping(strategy.keep):
                return step
        elif asked := view.summarising(place, strategy, at):
            return asked
    if run.edits.has_overflowed and DropResults(None) in strategies and (step := view.cutting()):
        return step
    return NotCompacted()


def text_to_summarise(run: Run, asked: SummaryAsked) -> str:
    renderer, lines = Renderer(run, run.origin), list[str]()
    for shown in _entries(renderer):
        lines += _lines(renderer, shown.entry)
        if shown.end == asked.span:
            break
    if renderer.summary:
        lines.insert(0, f"Summary of what came before: {renderer.summary}")
    longest = _longest_that_fits([len(line) for line in lines], asked.most_read - 2 * len(lines))
    return "\n\n".join(shortened(line, longest) for line in lines)


def _longest_that_fits(sizes: list[int], room: int) -> int:
    """Return the length to cut texts to, so that a long one crowds out no short one."""
    for done, size in enumerate(sorted(sizes)):
        if size > (share := room // (len(sizes) - done)):
            return max(share, _SHORTEST_LINE)
        room -= size
    return max(sizes)


class _Sized:
    def __init__(self, run: Run) -> None:
        self._run, self._renderer = run, (renderer := Renderer(run, run.origin))
        entries = list(_entries(renderer))
        # The model reads nothing from before a summary that its server has made.
        turns = ((place, x.entry) for place, x in enumerate(entries))
        start = max(
            (n for n, x in turns if isinstance(x, ModelTurn) and x.reply.was_compacted), default=0
        )
        self._entries = entries[start:]
        self._size = max(1, sum(x.size for x in self._entries) + len(renderer.summary or ""))
        self._seen = max(
            (n for n, x in enumerate(self._entries) if isinstance(x.entry, ModelTurn)), default=0
        )
        """The place of the model's latest turn. It has seen nothing after that."""
        self._past = self._seen if run.spent.turns or not run.start.parts else len(self._entries)
        """Where the work at hand begins, which no summary may stand for."""
        self._least = 1 if run.edits.has_overflowed else self._size * _SHARE_WORTH_A_CACHE

    def _reads(self, entries: Sequence[_Shown]) -> list[tuple[str, ToolResult]]:
        results = (x.entry for x in entries if isinstance(x.entry, CallResults))
        told = (pair for entry in results for pair in self._renderer.results_of(entry))
        return [(call.id, result) for call, result in told if call.effect == "read"]

    def dropping(self, keep: int | None) -> Compacted | None:
        seen = self._reads(self._entries[: self._seen])
        unseen = self._reads(self._entries[self._seen :])
        if keep is not None:
            seen = seen[: max(0, len(seen) + len(unseen) - keep)]
        dropped, freed = {}, 0
        for call_id, told in seen:
            if keep is None and freed >= self._size / 2:
                break
            if (size := _size(told.parts)) >= _WORTH_DROPPING:
                dropped[call_id], freed = 0, freed + size - _size(compacted(told, 0).parts)
        return self._step(dropped, freed)

    def cutting(self) -> Compacted | None:
        cut, freed = {}, 0
        for call_id, told in self._reads(self._entries[self._seen :]):
            half = self._renderer.shown_of.get(call_id, len(told.text)) // 2
            if half >= _SHORTEST_CUT or told.media:
                cut[call_id] = max(half, _SHORTEST_CUT)
                freed += _size(told.parts) - min(cut[call_id], len(told.text))
        return self._step(cut, freed)

    def _step(self, results: dict[str, int], freed: int) -> Compacted | None:
        share_left = round(1 - freed / self._size, 3)
        return Compacted(share_left, results) if freed >= self._least else None

    def summarising(self, place: int, strategy: Summarise, at: float) -> SummaryAsked | None:
        model = strategy.model or str(self._run.origin)
        if (most := self._most_for(place, model)) < _WORTH_A_SUMMARY:
            return None
        earlier = size = len(self._renderer.summary or "")
        span = None
        for shown in self._entries[: self._past]:
            is_task_at_hand = shown.is_own and isinstance(shown.entry, UserMessage)
            if is_task_at_hand and span is None:
                continue
            size += 0 if is_task_at_hand else shown.size
            if is_task_at_hand or (isinstance(shown.entry, ModelTurn) and shown.entry.due):
                continue
            span, summarised = shown.end, size
            if size >= most:
                break
        if span is None or summarised - earlier < max(self._least, _WORTH_A_SUMMARY):
            return None
        # Half the view ends in the middle of some entry.
        most_read = int(most * 1.5)
        residue = self._renderer.residue_of(span)
        return SummaryAsked(at, place, model, span, summarised, most_read, self._size, residue)

    def _most_for(self, place: int, model: str) -> int:
        """Return how much one summary may stand for: nothing, once its model has failed."""
        run, most = self._run, self._size // 2
        for summary in run.edits.summaries:
            is_alike = summary.asked.strategy == place and summary.asked.model == model
            if summary.ended is None or not is_alike:
                continue
            last = summary.ended.attempts[-1].reply if summary.ended.attempts else None
            if last and last.error and last.error.is_context_overflow:
                most = min(most, summary.asked.most_read // 3)
            elif not summary.is_used and (
                summary.turn == run.spent.turns or not run.edits.has_overflowed
            ):
                return 0
        return most


def _entries(renderer: Renderer) -> Iterator[_Shown]:
    for run in renderer.runs:
        entries = Transcript(run).entries()
        for place in range(renderer.summarised_in(run), len(entries)):
            entry, end = entries[place], Span(run.start.nonce, place + 1)
            yield _Shown(entry, end, _size_of(renderer, entry), run is renderer.runs[-1])


def _size(parts: Parts) -> int:
    return sum(_MEDIA_SIZE if isinstance(part, Media) else len(part) for part in parts)


def _size_of(renderer: Renderer, entry: Entry) -> int:
    match entry:
        case UserMessage():
            return sum(_size([x.text, *x.media]) for x in read_history(renderer.items(entry)))
        case CallResults():
            return sum(_size(told.parts) for _, told in renderer.results_of(entry))
    return _size(list(_lines(renderer, entry)))


def _lines(renderer: Renderer, entry: Entry) -> Iterator[str]:
    match entry:
        case Earlier():
            for message in read_history(renderer.items(entry)):
                calls = message.calls if message.role == "assistant" else ()
                yield f"{message.role.capitalize()}: {message.text}"
                yield from (f"Assistant calls {x.name}({json.dumps(x.arguments)})" for x in calls)
        case UserMessage():
            for message in read_history(renderer.items(entry)):
                said = " ".join([message.text, *map(str, message.media)]).strip()
                yield f"{'System' if entry.is_ours else 'User'}: {said}"
        case ModelTurn():
            if entry.text:
                yield f"Assistant: {entry.text}"
            yield from (f"Assistant calls {x.name}({x.text})" for x in entry.reply.calls)
        case CallResults():
            for call, told in renderer.results_of(entry):
                yield f"Result of {call.name}: {told.text}"
