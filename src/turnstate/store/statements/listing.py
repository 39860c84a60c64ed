"""Find runs and conversations."""

import time
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from turnstate.journal.call_events import AWAITING_A_PERSON
from turnstate.journal.records import Started
from turnstate.run.line import SET_ASIDE, TAKEN_IN, Activity
from turnstate.store.database import Execute, in_batches
from turnstate.store.line import Activities
from turnstate.store.refusals import unknown_run
from turnstate.store.statements.lines import LAST_IN_LINE
from turnstate.store.summaries import ConversationSummary, Query, RunSummary, cursor_at

_SUMMARY = (
    "id, state, kind, model, prompt, started_at, updated_at, owned_until > {now}, agent, "
    "parent, at_work_until > {now}, conversation, labels, receiver, needs, due_at, obstacle"
)
_RUNS = f"SELECT {_SUMMARY} FROM turnstate_runs AS runs WHERE NOT is_deleted"
_LINE = "FROM turnstate_runs AS other WHERE other.conversation = runs.conversation AND other.place"
_STATE = f"coalesce((SELECT state {_LINE} > 0 AND kind != 'final' ORDER BY place LIMIT 1), state)"
# A conversation's row is that of the latest run in its line.
_CONVERSATIONS = (
    f"SELECT conversation, {_STATE}, agent, (SELECT prompt {_LINE} > 0 ORDER BY place LIMIT 1), "
    f"(SELECT started_at {_LINE} > 0 ORDER BY place LIMIT 1), updated_at, started_at, id "
    f"FROM turnstate_runs AS runs WHERE place > 0 AND NOT EXISTS (SELECT 1 {_LINE} > runs.place)"
)
IS_ACTIVE = "(kind != 'final' OR epoch IS NOT NULL)"
_ACTIVITIES = (
    "SELECT conversation, id, place, state, kind, length, updated_at, owned_until > {now}, "
    f"is_stop_wanted FROM turnstate_runs WHERE {IS_ACTIVE} AND conversation IN "
)
HAS_TURN = f"state NOT IN {SET_ASIDE}"
"""The condition that leaves out the messages which were taken in or withdrawn."""
IS_DUE = "due_at <= ? AND owned_until <= {now} AND parent IS NULL"
"""The condition for a run that needs an owner. It takes the time by a worker's clock."""
_DUE_AS = {
    "interrupted": "kind = 'working'",
    "overdue": f"kind = 'waiting' AND state NOT IN {AWAITING_A_PERSON}",
    "expired": f"state IN {AWAITING_A_PERSON}",
}
_LABEL = "conversation = ? AND name = ? AND value = ?"
_HAS_LABEL = "replace(labels, ?, '') != labels"
_Filters = list[tuple[Any, ...]]


def as_text(labels: Mapping[str, str]) -> str | None:
    """Return labels as lines. None holds a tab or a line break, so each is found only as itself."""
    return "".join(f"\n{name}\t{value}\n" for name, value in labels.items()) or None


def as_lines(roles: Collection[str]) -> str:
    return "".join(f"\n{role}\n" for role in roles)


def roles_in(lines: str) -> list[str]:
    return [role for role in lines.split("\n") if role]


def note_labels(execute: Execute, start: Started) -> None:
    """Keep a run's labels for as long as its conversation, which can then be found and erased."""
    for name, value in start.labels.items():
        execute(
            "INSERT INTO turnstate_labels VALUES (?, ?, ?, ?, FALSE) "
            "ON CONFLICT (conversation, name, value) DO UPDATE SET given_at = excluded.given_at",
            start.conversation_id,
            name,
            value,
            start.at,
        )


def keep_labels(execute: Execute, run: RunSummary) -> None:
    """Mark the labels of a run that is being deleted, so that they are never taken back."""
    for name, value in run.labels.items():
        sql = f"UPDATE turnstate_labels SET outlasts_runs = TRUE WHERE {_LABEL}"
        execute(sql, run.conversation_id, name, value)


def take_labels_back(execute: Execute, start: Started) -> None:
    """Leave the conversation's labels as the other runs have given them."""
    for name, value in start.labels.items():
        label = start.conversation_id, name, value
        sql = f"SELECT max(started_at) FROM turnstate_runs WHERE conversation = ? AND {_HAS_LABEL}"
        ((given_at,),) = execute(sql, start.conversation_id, as_text({name: value}))
        execute(f"UPDATE turnstate_labels SET given_at = ? WHERE {_LABEL}", given_at or 0, *label)
        if given_at is None:
            execute(f"DELETE FROM turnstate_labels WHERE {_LABEL} AND NOT outlasts_runs", *label)


def _summary(row: Any) -> RunSummary:
    first, (has_owner, agent, parent, is_at_work, conversation) = row[:7], row[7:12]
    labels, receiver, needs, due_at, obstacle = row[12:]
    _, state, kind = first[:3]
    return RunSummary(  # type: ignore[misc]
        *first,
        has_owner=bool(has_owner),
        agent=agent,
        parent=parent,
        is_tool_at_work=bool(is_at_work),
        conversation_id=conversation,
        labels=dict(line.split("\t") for line in (labels or "").split("\n") if line),
        receiver=receiver if state == TAKEN_IN else None,
        needs=roles_in(needs),
        deadline=due_at if kind == "waiting" else None,
        obstacle=None if has_owner else obstacle,
    )


def runs_where(execute: Execute, condition: str, *values: object) -> list[RunSummary]:
    return list(map(_summary, execute(f"{_RUNS} AND {condition}", *values)))


def summary(execute: Execute, run_id: str) -> RunSummary:
    for run in runs_where(execute, "id = ?", run_id):
        return run
    raise unknown_run(run_id)


def activity_rows(execute: Execute, conversations: Collection[str]) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {conversation: [] for conversation in conversations}
    for row in in_batches(execute, _ACTIVITIES + "({list})", [*conversations]):
        found[row[0]].append(row)
    return found


def activities_in(rows: Iterable[Any]) -> Activities:
    return Activities(Activity(*row[1:]) for row in rows)


def activities(execute: Execute, conversation: str) -> Activities:
    return activities_in(activity_rows(execute, [conversation])[conversation])


def line_of(execute: Execute, conversation: str) -> tuple[RunSummary | None, int, Activities]:
    """Return the line's last run, its place, and the conversation's activities, in one trip."""
    last = execute(f"SELECT place, {_SUMMARY} {LAST_IN_LINE}", conversation)
    active = activities_in(execute(_ACTIVITIES + "(?)", conversation))
    return (_summary(last[0][1:]), last[0][0], active) if last else (None, 0, active)


def find(execute: Execute, query: Query) -> list[RunSummary]:
    filters: _Filters = [(_HAS_LABEL, as_text({name: x})) for name, x in query.labels.items()]
    sql = _RUNS if query.states else f"{_RUNS} AND {HAS_TURN}"
    if query.is_stuck:
        sql += " AND kind != 'final' AND owned_until <= {now} AND parent IS NULL"
    if query.due:
        # As a subquery, or the order would make SQLite read every run by its start.
        kinds = " OR ".join(_DUE_AS[due] for due in sorted(query.due))
        due = f"id IN (SELECT id FROM turnstate_runs WHERE {IS_DUE} AND ({kinds}))"
        filters.append((due, time.time()))
    if query.needs is not None:
        sql += " AND needs != '' AND parent IS NULL"
        filters.append(("replace(needs, ?, '') != needs", as_lines([query.needs])))
    return list(map(_summary, _page(execute, sql, query, "state", filters)))


def find_conversations(execute: Execute, query: Query) -> list[ConversationSummary]:
    return [
        ConversationSummary(*row, _labels_of(execute, row[0]), cursor_at((at, run_id)))  # type: ignore[call-arg]
        for *row, at, run_id in _page(execute, _CONVERSATIONS, query, _STATE, [])
    ]


def _labels_of(execute: Execute, conversation: str) -> dict[str, str]:
    sql = "SELECT name, value FROM turnstate_labels WHERE conversation = ? ORDER BY given_at"
    return dict(execute(sql, conversation))


def _page(execute: Execute, sql: str, query: Query, state: str, filters: _Filters) -> list[Any]:
    labelled = (
        "conversation IN (SELECT conversation FROM turnstate_labels WHERE name = ? AND value = ?)"
    )
    filters = [*filters, *((labelled, *label) for label in query.labels.items())]
    if query.states:
        filters.append((f"{state} IN ({', '.join('?' * len(query.states))})", *query.states))
    if query.before:
        at, run_id = query.before
        filters.append(("started_at <= ? AND (started_at < ? OR id < ?)", at, at, run_id))
    plain = {
        "updated_at < ?": query.updated_before,
        "agent = ?": query.agent,
        "conversation = ?": query.conversation,
    }
    filters += [pair for pair in plain.items() if pair[1] is not None]
    sql = " AND ".join([sql, *(condition for condition, *_ in filters)])
    sql += " ORDER BY runs.started_at DESC, runs.id DESC"
    if query.limit is not None:
        sql += f" LIMIT {query.limit:d}"
    return list(execute(sql, *(value for _, *values in filters for value in values)))
