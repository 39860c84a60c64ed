"""The runs in a store, for those who only look at them or tidy them up."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any, Generic, overload

from typing_extensions import TypeVar

from turnstate.conversation.names import checked_run_id
from turnstate.machine.graph import StepCounts
from turnstate.outcome.outcome import Outcome
from turnstate.run.answer.output import OutputType, output_type
from turnstate.run.folding import fold
from turnstate.run.line import TAKEN_IN
from turnstate.store.base import Store
from turnstate.store.locate import StoreSource, open_store
from turnstate.store.memory.store import MemoryStore
from turnstate.store.queries import checked_due, checked_name, checked_query
from turnstate.store.summaries import Due, RunSummary
from turnstate.support.blocking import blocking

T = TypeVar("T", covariant=True, default=Any)


class Runs(Generic[T]):
    """Find, read and delete the runs in a store, with no agent at hand.

    `output` is the type of their answers, as for `Agent`. `Agent.runs` is the same for an agent's
    own store and type.
    """

    @overload
    def __init__(self, store: StoreSource, output: type[T]) -> None: ...

    @overload
    def __init__(self: "Runs[Any]", store: StoreSource, output: object = None) -> None: ...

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
        labels: Mapping[str, str] | None = None,
        conversation: str | None = None,
        needs: str | None = None,
        due: Due | Iterable[Due] = (),
        limit: int | None = 100,
        before: str | None = None,
    ) -> list[RunSummary]:
        """Return the runs that pass every filter, the newest first.

        `agent` is an agent's name. A run must have been given all of `labels` itself. With `needs`,
        it is the queue of a role: the runs that wait for its decision now. `due` finds those that
        need to be resumed, as in `RunSummary.due`. For the next page, pass the `cursor` of a page's
        last run as `before`.
        """
        query = await checked_query(
            self._store, state, updated_before, agent, labels, conversation, limit, before
        )
        query = replace(query, needs=checked_name("needs", needs), due=checked_due(due))
        return await self._store.find(query)

    async def get(self, run_id: str) -> Outcome[T]:
        """Return the run as it stands, in whatever state. Nothing is started.

        For a message that steered a run, it is that run.
        """
        run = fold(await self._store.read(checked_run_id(run_id)))
        if run.state == TAKEN_IN:
            return await self.get(str((await self._store.summary(run_id)).receiver))
        return Outcome(await self._store.surround(run), self._output)

    async def delete(self, run_id: str, *, force: bool = False) -> bool:
        """Delete a run and its inner runs.

        Given an inner run's id, this deletes nothing and returns False: delete its outer run. A run
        that has not ended takes `force`, and one that is being driven raises `RunBusy`.

        What it said stays in the history of later runs. To erase that, delete the conversation.
        """
        return await self._store.delete(checked_run_id(run_id), force=force)

    async def count_steps(self) -> StepCounts:
        """How often the runs went from one state to another, for `diagram(counts=)`.

        It is a `Counter` by the machine's name and the two states. A task file that has a shipped
        machine's name is counted as `task:NAME`. It reads every journal. A message that was
        withdrawn, or that another run took in, such as a typed yes, is no run and is left out.
        """
        return await self._store.count_steps()

    count_steps_sync = blocking(count_steps)
    find_sync = blocking(find)
    get_sync = blocking(get)
    delete_sync = blocking(delete)
