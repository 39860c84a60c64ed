"""Count the changes of state in the journals, a few hundred runs at a time."""

from typing import NamedTuple

from turnstate.journal.encoding import count_steps_in
from turnstate.machine.graph import StepCounts
from turnstate.store.database import Execute
from turnstate.store.statements.listing import HAS_TURN

_RUNS_AT_ONCE = 500
_COUNTED = f"FROM turnstate_runs WHERE NOT is_deleted AND {HAS_TURN} AND started_at > ?"


class Period(NamedTuple):
    """The runs that started after the period before, and no later than `until`."""

    until: float
    runs: int
    version: int
    """It changes when one of them is added to, or comes or goes."""
    counts: StepCounts


def count_runs(execute: Execute) -> int:
    return int(execute("SELECT count(*) FROM turnstate_runs")[0][0])


def count_period(execute: Execute, after: float, known: Period | None) -> Period | None:
    """Count the next period, if there is one. A known one is read again only if it has changed."""
    until = known.until if known else _end_of_period(execute, after)
    if until is None:
        return None
    within = f"{_COUNTED} AND started_at <= ?"
    runs = execute(f"SELECT id, length, updated_at {within}", after, until)
    version = hash(frozenset(runs))
    if known and known.version == version:
        return known
    sql = f"SELECT records FROM turnstate_records WHERE run_id IN (SELECT id {within})"
    counts = count_steps_in(text for (text,) in execute(sql, after, until))
    return Period(until, len(runs), version, counts)


def worth_keeping(periods: list[Period]) -> list[Period]:
    """Leave out the empty periods, and the last, which new runs are yet to fill."""
    return [period for period in periods[:-1] if period.runs]


def _end_of_period(execute: Execute, after: float) -> float | None:
    starts = f"SELECT started_at {_COUNTED} ORDER BY started_at LIMIT {_RUNS_AT_ONCE}"
    until: float | None = execute(f"SELECT max(started_at) FROM ({starts}) AS starts", after)[0][0]
    return until
