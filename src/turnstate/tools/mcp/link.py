"""The way to one MCP server, which connects again when needed. It lives on the shared loop."""

import asyncio
from collections.abc import Callable
from typing import Any

import mcp
from mcp import types

from turnstate.errors import ReportedError, ToolError
from turnstate.support.credentials import Secrets
from turnstate.support.tasks import let_fail_quietly
from turnstate.tools.endings import Unsettled
from turnstate.tools.mcp.connection import START_SECONDS, Connection, unavailable
from turnstate.tools.mcp.failures import RequestFailed
from turnstate.tools.mcp.listing import MAX_PAGES, EndlessList, Listing, read_listing
from turnstate.tools.mcp.transports import Transport
from turnstate.tools.toolbox import SourceUnavailable

_LISTING_SECONDS = 2


class _ConnectionLost(ToolError):
    """The server did not take the call, and may take it over a new connection."""


class Link:
    def __init__(self, name: str, transport: Transport, secrets: Secrets) -> None:
        self._name, self._transport, self._secrets = name, transport, secrets
        self._connections: list[Connection] = []
        """The last is the current one. Those before it are finishing their calls."""
        self._listing: Listing | None = None
        """None if this connection has had no list yet, or has been told of a change."""
        self._asking: asyncio.Task[Listing] | None = None

    async def _hear(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._listing = self._asking = None

    def _connection(self) -> Connection:
        if not (self._connections and self._connections[-1].is_usable):
            earlier = [each for each in self._connections if not each.holder.done()]
            new = Connection(self._name, self._transport, self._secrets, self._hear, earlier)
            self._connections, self._listing = [*earlier, new], None
        return self._connections[-1]

    async def close(self) -> None:
        closing, self._connections = self._connections, []
        self._listing = self._asking = None
        for connection in closing:
            connection.close()
        if closing:
            await asyncio.wait([connection.holder for connection in closing])

    async def list_tools(self) -> Listing:
        """Asks each time, since a server behind a URL can be replaced without any sign of it."""
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._ask_for_tools())
            # Everyone who waited for it may have gone on.
            let_fail_quietly(self._asking)
        await asyncio.wait([asking := self._asking], timeout=_LISTING_SECONDS)
        if not asking.done() and self._listing is not None:
            return self._listing  # It may be busy with another run's call.
        return await asyncio.shield(asking)

    async def _ask_for_tools(self) -> Listing:
        connection = self._connection()
        is_new = not connection.has_opened
        with connection.in_use():
            try:
                listing = await connection.request(_read_listing_in_time)
            except RequestFailed as failure:
                if isinstance(failure.error, EndlessList):
                    raise unavailable(self._name, f"it lists more than {MAX_PAGES} pages") from None
                if not failure.spares_the_session:
                    connection.retire(failure)
                # After the user's `close`, a request that nobody waits for must not start it again.
                is_stopped = not self._connections
                if is_new or is_stopped or failure.spares_the_session:
                    raise unavailable(self._name, failure.cause) from None
            else:
                if self._asking is asyncio.current_task():
                    self._listing = listing
                return listing
        return await self._ask_for_tools()

    async def call(
        self, name: str, arguments: dict[str, Any], may_write: bool, on_send: Callable[[], None]
    ) -> types.CallToolResult:
        """Send a call, and send it again only if the server is known not to have taken it."""

        async def send(client: mcp.Client) -> types.CallToolResult:
            on_send()
            return await client.call_tool(name, arguments)

        async def attempt() -> types.CallToolResult:
            connection = self._connection()
            with connection.in_use():
                # A server that died while idle should not leave in doubt a write that it never saw.
                if may_write and (failure := await connection.check()):
                    raise self._not_taken(connection, failure)
                try:
                    return await connection.request(send)
                except RequestFailed as failure:
                    raise await self._explained(connection, failure) from None

        try:
            try:
                return await attempt()
            except _ConnectionLost:
                if not self._connections:  # The user has closed the server meanwhile.
                    raise
            return await attempt()
        except SourceUnavailable as error:
            raise ToolError(f"{error} The call was not run.") from None

    async def _explained(self, connection: Connection, failure: RequestFailed) -> Exception:
        """Return what to raise for a call. Servers tell of a lost session in many ways, so ask."""
        probe = None if failure.spares_the_session else await connection.check()
        if failure.was_not_taken or (probe and failure.was_refused_like(probe)):
            return self._not_taken(connection, failure)
        if failure.was_turned_down:
            return ReportedError(f"The MCP server turned the call down ({failure.cause}).")
        return Unsettled(f"The MCP server gave no result ({failure.cause}).")

    def _not_taken(self, connection: Connection, failure: RequestFailed) -> ToolError:
        kind = ToolError if connection.is_usable else _ConnectionLost
        return kind(f"The MCP server {self._name!r} did not take the call ({failure.cause}).")


async def _read_listing_in_time(client: mcp.Client) -> Listing:
    async with asyncio.timeout(START_SECONDS):
        return await read_listing(client)
