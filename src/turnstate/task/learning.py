"""What one entry of the ledger does to a fact."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from turnstate.journal.ledger import Entry
from turnstate.task.cel.values import Failed, as_key
from turnstate.task.definitions import Fact, Source
from turnstate.task.scope import Scope
from turnstate.task.tables import Doubt, Key, Lack, NoResult, Table, lack_behind

_NO_CALL = Entry("", ("",), "read", "void", 0, ())


class _Update(NamedTuple):
    key: Key
    value: Any = None
    failure: str | None = None
    """Why there is no value."""
    names_row: bool = True
    is_meant: bool = True
    """False where `when` does not hold."""
    lacks: Lack = "waiver"


def before_any_call(fact: Fact) -> Table:
    if fact.initial is None:
        return Table()
    try:
        return Table().with_row(None, Scope({}, _NO_CALL, "").value(fact.initial), _NO_CALL)
    except Failed as failure:
        raise fact.place.error(f"'initial' has no value: {failure}.") from None


def why_unsure(entry: Entry) -> str | None:
    """Say why a write cannot be taken for one that happened. None if it can."""
    if entry.status == "started":
        return f"{entry.name} was started, and its effect is not known"
    if entry.status == "errored":
        return f"{entry.name} reported an error, possibly after some effect"
    if entry.server_id is not None and not entry.is_settled:
        return f"the server ran a tool of its own that is named {entry.name}"
    return None


def after_write(table: Table, fact: Fact, source: Source, scope: Scope) -> Table:
    entry = scope.entry
    unsure = why_unsure(entry)
    for update in (update for update in _updates(source, scope) if update.is_meant):
        if unsure:
            doubt: Doubt | None = Doubt(entry, unsure)
        elif update.failure and update.lacks == "waiver" and fact.subject in entry.waived:
            continue
        else:
            doubt = Doubt(entry, update.failure, lacks=update.lacks) if update.failure else None
        if doubt and not update.names_row:
            table = table.wholly_in_doubt(doubt)
        else:
            table = _with_update(table, update, entry, doubt)
    return table


def after_read(
    table: Table, source: Source, scope: Scope, listed_before: Sequence[Key]
) -> tuple[Table, list[Key]]:
    """Return the table, and the rows that the look-up is for.

    `listed_before` are those that the same look-up gave last time. Where keys come from the result,
    nothing else says which rows a look-up that fails was for.
    """
    entry, updates = scope.entry, list(_updates(source, scope))
    keys = [update.key for update in updates if update.names_row and update.is_meant]
    names_no_row = any(update.is_meant and not update.names_row for update in updates)
    if entry.content.result is None or (names_no_row and not keys):
        keys, failure = [*keys, *listed_before], Doubt(entry, f"{entry.name} gave no result")
        for key in dict.fromkeys(keys):
            table = table.with_look_up(key, failure)
        return table, list(dict.fromkeys(keys))
    if table.failed:
        for key in [*listed_before, *(update.key for update in updates if update.names_row)]:
            table = table.with_look_up(key, None)
    for update in (update for update in updates if update.is_meant and update.names_row):
        doubt = Doubt(entry, update.failure) if update.failure else None
        table = _with_update(table, update, entry, doubt)
    return table, keys or list(listed_before)


def _with_update(table: Table, update: _Update, entry: Entry, doubt: Doubt | None) -> Table:
    # A value that is built on the one before stays in doubt for the same cause.
    before = table.doubts.get(update.key) if update.failure and doubt else None
    if before and before.cause.is_write:
        doubt = before
    return table.with_row(update.key, update.value, entry, doubt)


def keys_set_by(source: Source, scope: Scope) -> list[Key]:
    """Return those that are known before the call has a result."""
    updates = _updates(replace(source, value=source.key), scope) if source.key else ()
    return [update.key for update in updates if update.names_row and update.is_meant]


def _updates(source: Source, scope: Scope) -> Iterator[_Update]:
    if source.each is None:
        yield _update(source, scope)
        return
    with suppress(Failed):
        if source.when and not source.when.reads_item and not scope.holds(source.when):
            return
    try:
        if not isinstance(elements := scope.value(source.each), list):
            raise Failed("'each' is not a list")
    except Failed as failure:
        yield _Update(
            None, failure=f"{source.place}: {failure}", names_row=False, lacks=lack_behind(failure)
        )
        return
    for item in _flattened(elements):
        scope.use_item(item)
        yield _update(source, scope)


def _update(source: Source, scope: Scope) -> _Update:
    update = _Update(None)
    try:
        update = _Update(as_key(scope.value(source.key)) if source.key else None)
    except Failed as cause:
        update = _failed(update._replace(names_row=False), source, cause)
    try:
        if source.when and not scope.holds(source.when):
            return update._replace(failure=None, is_meant=False)
    except Failed as cause:
        return _failed(update, source, cause)
    try:
        return update._replace(value=scope.value(source.value))
    except Failed as cause:
        is_set = not update.failure and all(isinstance(x, NoResult) for x in cause.causes)
        update = _failed(update, source, cause)
        return update._replace(lacks="value") if is_set else update


def _failed(update: _Update, source: Source, cause: Failed) -> _Update:
    """The first failure stands."""
    if update.failure:
        return update
    return update._replace(failure=f"{source.place}: {cause}", lacks=lack_behind(cause))


def _flattened(elements: list[Any]) -> Iterator[Any]:
    for element in elements:
        yield from _flattened(element) if isinstance(element, list) else [element]
