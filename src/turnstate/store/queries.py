"""A caller's filters, checked, as a query."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from difflib import get_close_matches
from typing import get_args

from turnstate.conversation.names import checked_conversation_id, checked_labels
from turnstate.errors import UsageError
from turnstate.outcome.states import State
from turnstate.store.base import Store
from turnstate.store.summaries import Due, Query, position_of


async def checked_query(
    store: Store,
    state: str | Iterable[str],
    updated_before: datetime | None,
    agent: str | None,
    labels: Mapping[str, str] | None,
    conversation: str | None,
    limit: int | None,
    before: str | None,
) -> Query:
    if limit is not None and not (type(limit) is int and 0 < limit < 2**63):
        raise UsageError("limit must be a whole number above zero, or None for all.")
    try:
        position = None if before is None else position_of(before)
    except (ValueError, AttributeError, TypeError):
        raise UsageError("before= takes the cursor of a summary, as in page[-1].cursor.") from None
    states = [str(state)] if isinstance(state, str) else list(map(str, state))
    # A user's machine can add states, so only what is nearly one of ours counts as a slip.
    for word in {*states} - {*State}:
        meant = get_close_matches(word.lower(), list(map(str, State)), cutoff=0.9)
        if meant and not await store.find(Query([word], limit=1)):
            raise UsageError(f"No run is in the state {word!r}. Did you mean {meant[0]!r}?")
    return Query(
        states,
        updated_before.timestamp() if updated_before else None,
        limit,
        agent,
        checked_labels(labels),
        None if conversation is None else checked_conversation_id(conversation),
        position,
    )


def checked_name(keyword: str, name: object) -> str | None:
    """Check the name of a person or a role."""
    if name is None or (isinstance(name, str) and 0 < len(name) <= 200 and name.isprintable()):
        return name
    raise UsageError(f"{keyword}= takes a name of 1 to 200 printable characters.")


def checked_due(due: object) -> tuple[Due, ...]:
    known = get_args(Due)
    words = [due] if isinstance(due, str) or not isinstance(due, Iterable) else list(due)
    for word in words:
        if word not in known:
            raise UsageError(f"due= takes any of {', '.join(known)}; got {word!r}.")
    return tuple(word for word in known if word in words)
