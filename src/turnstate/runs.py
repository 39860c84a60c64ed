"""The runs in a store, for those who only look at them or tidy them up."""

from collections.abc import Iterable
from datetime import datetime
from difflib import get_close_matches
from functools import partial
from typing import Any

from turnstate.conversation.opening import checked_run_id
from turnstate.errors import UsageError
from turnstate.outcome.outcome import Outcome
from turnstate.outcome.states import State
from turnstate.run.answer.output import OutputType, output_type
from turnstate.run.state import fold
from turnstate.store.base import Query, RunSummary, Store
from turnstate.store.locate import StoreSource, open_store
from turnstate.store.memory import MemoryStore
from turnstate.support.blocking import run_blocking


class Runs:
    """Find, read and delete the runs in a store, with no agent at hand.

    `output` is the type of their answers, as for `Agent`. `Agent.runs` is the same for an agent's
    own store and type.
    """

    def __init__(self, store: StoreSource, output: Any = None) -> None:
        self._store = open_store(store)
        self._output = output if isinstance(output, OutputType) else output_type(output)

    @property
    def durable_store(self) -> Store | None:
        """For another `Runs` or `Agent` to share. None for the memory store."""
        return None if isinstance(self._store, MemoryStore) else self._store

    async def find(
        self,
        state: str | Iterable[str] = (),
        *,
        updated_before: datetime | None = None,
        agent: str | None = None,
        limit: int | None = 100,
    ) -> list[RunSummary]:
        """The newest runs first. `agent` keeps those of the agent with that name."""
        if limit is not None and not (type(limit) is int and 0 < limit < 2**63):
            raise UsageError("limit must be a whole number above zero, or None for all runs.")
        states = [str(state)] if isinstance(state, str) else list(map(str, state))
        before = updated_before.timestamp() if updated_before else None
        # A user's machine can add states, so only what is nearly one of ours counts as a slip.
        for word in {*states} - {*State}:
            meant = get_close_matches(word.lower(), list(map(str, State)), cutoff=0.9)
            if meant and not await self._store.find(Query([word], None, 1, None)):
                raise UsageError(f"No run is in the state {word!r}. Did you mean {meant[0]!r}?")
        return await self._store.find(Query(states, before, limit, agent))

    async def get(self, run_id: str) -> Outcome[Any]:
        """The run as it stands, in whatever state. Nothing is started."""
        return Outcome(fold(await self._store.read(checked_run_id(run_id))), self._output)

    async def delete(self, run_id: str, *, force: bool = False) -> bool:
        """Delete a run and its inner runs.

        Given an inner run's id, this deletes nothing and returns False: delete its outer run. A run
        that has not ended takes `force`, and one that is being driven raises `RunBusy`.
        """
        return await self._store.delete(checked_run_id(run_id), force=force)

    def find_sync(
        self,
        state: str | Iterable[str] = (),
        *,
        updated_before: datetime | None = None,
        agent: str | None = None,
        limit: int | None = 100,
    ) -> list[RunSummary]:
        """`find`, for code that is not async."""
        return run_blocking(
            partial(self.find, state, updated_before=updated_before, agent=agent, limit=limit)
        )

    def get_sync(self, run_id: str) -> Outcome[Any]:
        """`get`, for code that is not async."""
        return run_blocking(partial(self.get, run_id))

    def delete_sync(self, run_id: str, *, force: bool = False) -> bool:
        """`delete`, for code that is not async."""
        return run_blocking(partial(self.delete, run_id, force=force))
