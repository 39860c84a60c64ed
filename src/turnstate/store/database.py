"""What a SQL database has to provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, TypeVar

import tenacity

from turnstate.errors import StoreError
from turnstate.support.logs import warn

T = TypeVar("T")
Execute = Callable[..., Sequence[Any]]
"""Takes SQL and a value for each `?`, and returns the rows.

`{now}` is the database's clock. `{lock}(?)` locks a number until the transaction ends, and
`{for_update}` locks the rows that a query finds.

Statements run in order, but may wait until someone reads rows, or until the commit. So those that
are made before any is read share one round trip, and an error may be raised late.

`likely=` says how many rows a statement nearly always returns. A database may then give that as
their number without asking. If it was wrong, nothing is kept, and the work is done again without
guesses.
"""

# Long enough for a database to restart.
PATIENCE_SECONDS = 15.0
_VALUES_AT_ONCE = 500


class WrongGuess(Exception):
    """A transaction was taken back, since a statement may not have had its `likely` rows."""


def without_guesses(execute: Execute) -> Execute:
    return lambda sql, *values, likely=None: execute(sql, *values)


def in_batches(execute: Execute, sql: str, values: Sequence[object], *first: object) -> list[Any]:
    """Return the rows for any number of values, which stand for `{list}` and after `first`."""
    rows: list[Any] = []
    for start in range(0, len(values), _VALUES_AT_ONCE):
        batch = values[start : start + _VALUES_AT_ONCE]
        rows += execute(sql.replace("{list}", ", ".join("?" * len(batch))), *first, *batch)
    return rows


class Database(ABC):
    """Blocking, safe in any thread, and connected on first use."""

    name: str
    """For messages. It holds no password."""
    location = "postgresql"
    was_reached = False
    threads: ClassVar[int]
    errors: ClassVar[tuple[type[Exception], ...]]

    @abstractmethod
    def transaction(self, *, writes: bool) -> AbstractContextManager[Execute]: ...

    @abstractmethod
    def may_pass(self, error: BaseException) -> bool: ...

    def note_deletion(self, execute: Execute) -> None:  # noqa: B027
        """Mark a transaction whose deleted rows the next `scrub` must leave no trace of."""

    async def empty_log(self) -> None:  # noqa: B027
        """Do the part of `scrub` that costs the same in a store of any size."""

    async def scrub(self) -> None:  # noqa: B027
        """Wipe what is left of deleted rows, where that is ours to do. Raises `StoreError`."""

    def glance(self, sql: str, *values: object) -> Sequence[Any]:
        """Return the rows of one query, with no second try."""
        rows: Sequence[Any] = self.run(lambda run: run(sql, *values), writes=False, patience=0)
        return rows

    def describe(self, error: Exception) -> str:
        return " ".join(str(error).split())

    def retried(self, attempt: Callable[[], T], patience: float) -> T:
        """Try again for that many seconds, while the error is one that may pass."""
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception(self.may_pass),
            stop=tenacity.stop_after_delay(patience),
            wait=tenacity.wait_random_exponential(0.01, max=0.5),
            reraise=True,
        )(attempt)

    def run(
        self,
        work: Callable[..., T],
        *arguments: Any,
        writes: bool = True,
        patience: float = PATIENCE_SECONDS,
    ) -> T:
        def attempt() -> T:
            try:
                with self.transaction(writes=writes) as execute:
                    self.was_reached = True
                    return work(execute, *arguments)
            except WrongGuess:
                pass
            with self.transaction(writes=writes) as execute:
                return work(without_guesses(execute), *arguments)

        try:
            try:
                return attempt()
            except self.errors as error:
                if not (patience and self.may_pass(error)):
                    raise
                warn("store_retried", error)
            return self.retried(attempt, patience)
        except self.errors as error:
            # The driver's own exception can quote a password.
            raise self._failure(error) from None

    def _failure(self, error: Exception) -> StoreError:
        return StoreError(
            f"The store {self.name} cannot be used: {self.describe(error).rstrip('.')}."
        )
