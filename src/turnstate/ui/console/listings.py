"""What the inbox and the lists of runs and conversations hold, a page at a time."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from turnstate.conversations import Conversations
from turnstate.errors import UsageError
from turnstate.runs import Runs
from turnstate.store.base import Store
from turnstate.store.summaries import (
    ConversationSummary,
    Position,
    Query,
    RunSummary,
    position_of,
)
from turnstate.support.advice import message_of
from turnstate.ui.console.filters import DUE, Filters, shown_state

PAGE_SIZE = 50
_RECENT_RUNS = 1000
# An interrupted run may have had a write under way.
_URGENCY = {"unknown_effect": 2, "interrupted": 1}

Row = TypeVar("Row", RunSummary, ConversationSummary)


@dataclass(frozen=True)
class Listing(Generic[Row]):
    rows: list[Row]
    next_page: str | None = None
    """What to ask for as `before`."""
    reasons: list[str] = field(default_factory=list)
    """Why there are no rows, if a filter looks like a slip."""
    is_refused: bool = False


@dataclass(frozen=True)
class Inbox:
    listing: Listing[RunSummary]
    waiting: int
    in_doubt: int
    fitting: int


class Listings:
    def __init__(self, store: Store) -> None:
        self._store, self._runs, self._conversations = store, Runs(store), Conversations(store)

    async def inbox(self, filters: Filters, before: str | None) -> Inbox:
        """List the runs that nobody drives: those with a write in doubt, and then the others."""
        stuck = await self._store.find(Query(is_stuck=True))
        stuck.sort(key=_rank, reverse=True)
        try:
            fitting = list(filter(filters.fit, stuck))
            last = _rank_at(before) if before else None
            rest = [run for run in fitting if last is None or _rank(run) < last]
            listing = _first_page(rest, lambda run: f"{_rank(run)[0]}:{run.cursor}")
        except UsageError as error:
            fitting, listing = [], Listing([], reasons=[str(error)], is_refused=True)
        if not fitting and (slips := list(filters.slips(stuck, "waiting"))):
            listing = replace(listing, reasons=slips)
        in_doubt = sum(run.state == "unknown_effect" for run in stuck)
        return Inbox(listing, len(stuck), in_doubt, len(fitting))

    async def runs(self, filters: Filters, before: str | None) -> Listing[RunSummary]:
        async def find() -> list[RunSummary]:
            return await self._runs.find(
                filters.states,
                due=filters.due,
                agent=filters.agent or None,
                labels=filters.labels,
                conversation=filters.conversation or None,
                limit=PAGE_SIZE + 1,
                before=before,
            )

        return await self._explained(find, filters)

    async def conversations(
        self, filters: Filters, before: str | None
    ) -> Listing[ConversationSummary]:
        due_runs = await self._runs.find(due=DUE, limit=None)
        due = {(run.conversation_id, run.state): run.due for run in due_runs}

        async def find() -> list[ConversationSummary]:
            # Others in the same states as the due ones are left out below.
            states = {state for (_, state), why in due.items() if why in filters.due}
            if filters.due and not states:
                return []
            found = await self._conversations.find(
                states or filters.states,
                agent=filters.agent or None,
                labels=filters.labels,
                limit=None if filters.due else PAGE_SIZE + 1,
                before=before,
            )
            shown = [replace(x, state=due.get((x.id, x.state)) or x.state) for x in found]
            return [x for x in shown if not filters.due or x.state in filters.due]

        return await self._explained(find, filters)

    async def _explained(
        self, find: Callable[[], Awaitable[list[Row]]], filters: Filters
    ) -> Listing[Row]:
        try:
            listing = _first_page(await find(), lambda row: row.cursor)
        except ValueError as error:
            listing = Listing([], reasons=[message_of(error, "page")], is_refused=True)
        if listing.rows:
            return listing
        slips = list(filters.slips(await self._runs.find(limit=_RECENT_RUNS), "recent"))
        return replace(listing, reasons=slips or listing.reasons)


def _first_page(found: Sequence[Row], cursor_of: Callable[[Row], str]) -> Listing[Row]:
    rows = list(found[:PAGE_SIZE])
    return Listing(rows, cursor_of(rows[-1]) if len(found) > PAGE_SIZE else None)


def _rank(run: RunSummary) -> tuple[int, Position]:
    return _URGENCY.get(shown_state(run), 0), (run.started_at, run.run_id)


def _rank_at(cursor: str) -> tuple[int, Position]:
    urgency, _, position = cursor.partition(":")
    try:
        return int(urgency), position_of(position)
    except ValueError:
        raise UsageError("That is no page of the inbox.") from None
