"""The conversations in a store, for those who only look at them or erase them."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any

from turnstate.conversation.names import checked_conversation_id
from turnstate.driver.runtime import Runtime
from turnstate.errors import NotErased, RunBusy, TurnstateError, UnknownConversation, UsageError
from turnstate.journal.records import OpenedOnServer
from turnstate.outcome.conversation import Conversation
from turnstate.run.answer.output import OutputType, output_type
from turnstate.store.locate import StoreSource, open_store
from turnstate.store.queries import checked_query
from turnstate.store.summaries import ConversationSummary
from turnstate.support.blocking import blocking
from turnstate.support.progress import report_progress, with_progress

# On SQLite they share a commit, and so one sync to disk.
_ERASED_AT_ONCE = 32


class Conversations:
    """Find, read and erase the conversations in a store, with no agent at hand.

    Every run is part of one. `output` is the type of their answers, as for `Agent`.
    `Agent.conversations` is the same for an agent's own store and type, and reaches its server.
    """

    def __init__(self, store: StoreSource, output: Any = None) -> None:
        self._store = open_store(store)
        self._output = output if isinstance(output, OutputType) else output_type(output)
        self._runtime: Runtime | None = None

    async def find(
        self,
        state: str | Iterable[str] = (),
        *,
        updated_before: datetime | None = None,
        agent: str | None = None,
        labels: Mapping[str, str] | None = None,
        limit: int | None = 100,
        before: str | None = None,
    ) -> list[ConversationSummary]:
        """Return the conversations that pass every filter, those with the newest messages first.

        A conversation has every label that any of its runs was ever given. For the next page, pass
        the `cursor` of a page's last conversation as `before`.
        """
        query = await checked_query(
            self._store, state, updated_before, agent, labels, None, limit, before
        )
        return await self._store.find_conversations(query)

    async def get(self, conversation: str) -> Conversation:
        """Return the conversation as it stands, or raise `UnknownConversation`."""
        return await self._get(conversation)

    async def _get(self, conversation: str, last: int | None = None) -> Conversation:
        stored = await self._store.read_conversation(checked_conversation_id(conversation), last)
        summary = stored.summary
        return Conversation(
            summary.id, summary.labels, stored.line, stored.branches, stored.ledger, self._output
        )

    async def delete(
        self, conversation: str, *, force: bool = False, leave_on_server: bool = False
    ) -> None:
        """Erase a conversation: its runs, branches, inner runs, labels and ledger.

        One with a run that has not ended takes `force`, and one that is being driven raises
        `RunBusy`. What a server has stored of it is deleted first, unless you pass
        `leave_on_server`. If that fails, the store keeps the conversation, and you can try again.
        """
        try:
            await self._delete(conversation, force, leave_on_server)
        except UnknownConversation:
            await self._store.scrub()  # An earlier try may have been cut off after the deletion.
            raise
        await self._store.scrub()

    async def _delete(
        self, conversation: str, force: bool, leave_on_server: bool, idle_since: float | None = None
    ) -> None:
        name, gone = checked_conversation_id(conversation), set[OpenedOnServer]()
        delete = partial(
            self._store.delete_conversation, name, force=force, gone=gone, idle_since=idle_since
        )
        while left := await delete():
            if leave_on_server:
                gone.update(left)
                continue
            from turnstate.transport.erasure import erase_on_servers

            connections = await self._runtime.connections("responses") if self._runtime else []
            try:
                await erase_on_servers(name, left, connections, gone)
            except (NotErased, UsageError):
                # The store forgets those that are gone, so that the next try begins with the rest.
                if await delete():
                    raise
                return

    find_sync = blocking(find)
    get_sync = blocking(get)
    delete_sync = blocking(delete)


def conversations_of(runtime: Runtime) -> Conversations:
    conversations = Conversations(runtime.store, runtime.plan.output)
    conversations._runtime = runtime
    return conversations


async def erase_all(
    conversations: Conversations,
    names: Sequence[str],
    *,
    force: bool = False,
    leave_on_server: bool = False,
    idle_since: float | None = None,
) -> dict[str, TurnstateError]:
    """Erase each of these, and return why any was not. The store is scrubbed once for them all.

    One in which a run has changed since `idle_since` stays, with `RunBusy`.
    """
    refusals: dict[str, TurnstateError] = {}
    store, one_by_one = conversations._store, asyncio.Lock()

    async def erase(name: str) -> None:
        try:
            if await store.delete_conversation(
                checked_conversation_id(name), force=force, gone=(), idle_since=idle_since
            ):
                async with one_by_one:  # A server holds it too, and is not to be flooded.
                    await conversations._delete(name, force, leave_on_server, idle_since)
        except (UsageError, RunBusy, NotErased) as error:
            refusals[name] = error

    for first in with_progress("Erasing", range(0, len(names), _ERASED_AT_ONCE)):
        tasks = [asyncio.create_task(erase(x)) for x in names[first : first + _ERASED_AT_ONCE]]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
    report_progress("Wiping what was erased")
    await store.scrub()
    return {name: refusals[name] for name in names if name in refusals}
