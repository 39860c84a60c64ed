"""A transaction on PostgreSQL whose statements wait until rows are read, and then go together."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import count
from typing import Any

import psycopg

from turnstate.store.database import Execute, WrongGuess
from turnstate.store.postgres_flight import Statement, fly

_COMMIT = Statement(b"COMMIT")
_WRONG_GUESS = "turnstate takes this transaction back and repeats it, which is no fault"
# Only an error keeps the server from the COMMIT that follows, and plain SQL has no way to raise
# one but a cast. The outer join has it made also when nothing is found.
_GUESSING = f"""
    WITH found AS ({{sql}}) SELECT found.* FROM (
        SELECT FROM found
        HAVING CAST(CASE count(*) WHEN {{likely}} THEN 'true' ELSE '{_WRONG_GUESS}' END AS boolean)
    ) AS guess LEFT JOIN found ON TRUE
"""


@lru_cache(maxsize=256)
def _dialect(sql: str, likely: int | None) -> bytes:
    now, lock = "date_part('epoch', clock_timestamp())", "pg_advisory_xact_lock"
    sql, numbers = sql.format(now=now, lock=lock, for_update="FOR UPDATE"), count(1)
    sql = re.sub(r"\?", lambda _: f"${next(numbers)}", sql)
    return (sql if likely is None else _GUESSING.format(sql=sql, likely=likely)).encode()


class _Rows(Sequence[Any]):
    """A statement's rows. To read them costs a trip, unless they have come with an earlier one."""

    def __init__(self, transaction: "_Transaction", likely: int | None) -> None:
        self._transaction, self.likely = transaction, likely
        self.found: list[Any] | None = None

    def __len__(self) -> int:
        return len(self._read()) if self.likely is None else self.likely

    def __getitem__(self, index: Any) -> Any:
        return self._read()[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._read())

    def _read(self) -> list[Any]:
        if self.likely == 0:
            return []
        if self.found is None:
            self._transaction.send()
        assert self.found is not None
        return self.found


class _Transaction:
    def __init__(
        self, connection: psycopg.Connection[Any], opening: Sequence[Statement], writes: bool
    ) -> None:
        self._connection, self._opening = connection, opening
        self._unsent: list[tuple[Statement, _Rows]] = []
        self._is_open = False
        # Each query has its own snapshot anyway, so only a write or a lock needs it to stay open.
        self._must_stay_open = writes

    @property
    def has_unchecked_guess(self) -> bool:
        return any(rows.likely is not None for _, rows in self._unsent)

    def execute(self, sql: str, *values: object, likely: int | None = None) -> Sequence[Any]:
        self._must_stay_open |= "{lock}" in sql or "{for_update}" in sql
        rows = _Rows(self, likely)
        self._unsent.append((Statement(_dialect(sql, likely), values), rows))
        return rows

    def send(self) -> None:
        unsent, self._unsent = self._unsent, []
        opening = () if self._is_open else self._opening
        closing = () if self._must_stay_open else (_COMMIT,)
        try:
            found = fly(self._connection, [*opening, *(x for x, _ in unsent), *closing])
        except psycopg.errors.InvalidTextRepresentation as error:
            if _WRONG_GUESS in str(error):
                raise WrongGuess from None
            raise
        self._is_open = self._must_stay_open
        for place, (_, rows) in enumerate(unsent, len(opening)):
            rows.found = found[place]

    def commit(self) -> None:
        self._must_stay_open = False
        if self._unsent or self._is_open:
            self.send()


@contextmanager
def pipelined(
    connection: psycopg.Connection[Any], opening: Sequence[Statement], *, writes: bool
) -> Iterator[Execute]:
    """Run a transaction that begins with `opening`. After an error, the caller rolls it back."""
    transaction = _Transaction(connection, opening, writes)
    try:
        yield transaction.execute
    except Exception:
        if transaction.has_unchecked_guess:
            raise WrongGuess from None  # The refusal may rest on it.
        raise
    transaction.commit()
