"""One connection to an MCP server, made again when it has died. It lives on the shared loop."""

import asyncio
import logging
from typing import Any

import mcp
from mcp import types
from mcp.client.oauth import OAuthError
from mcp.shared import exceptions

from turnstate.errors import ReportedError, ToolError
from turnstate.support.credentials import Secrets
from turnstate.support.logs import warn
from turnstate.support.tasks import let_fail_quietly
from turnstate.tools.endings import Unsettled
from turnstate.tools.mcp.listing import (
    MAX_PAGES,
    EndlessList,
    Listing,
    read_listing,
    with_stand_ins,
)
from turnstate.tools.mcp.transports import Transport
from turnstate.tools.toolbox import SourceUnavailable

# A first `npx` or `uvx` downloads the server.
_START_SECONDS = 120
_PING_SECONDS = 2
_GONE = (exceptions.ConnectionClosedError, exceptions.SessionNotFoundError)
_TURNED_DOWN = (types.INVALID_PARAMS, types.METHOD_NOT_FOUND)

logging.getLogger("mcp").addHandler(logging.NullHandler())


class Link:
    def __init__(self, name: str, transport: Transport, secrets: Secrets) -> None:
        self._name, self._transport, self._secrets = name, transport, secrets
        self._holder: asyncio.Task[None] | None = None
        self._ready: asyncio.Future[mcp.Client]
        self._closing: asyncio.Event
        self._listing: Listing | None = None
        """None if this connection has had no list yet, or has been told of a change."""
        self._asking: asyncio.Task[Listing] | None = None
        self._calls_at_work = 0
        self._is_stopped = False
        """After the user's `close`, a request that nobody waits for must not start it again."""

    async def _hold(self, ready: "asyncio.Future[mcp.Client]", closing: asyncio.Event) -> None:
        """The client must be entered and left in one task."""
        transport: Transport | None = self._transport
        while transport:
            try:
                async with (
                    asyncio.timeout(_START_SECONDS) as starting,
                    self._new_client(transport) as client,
                ):
                    starting.reschedule(None)
                    ready.set_result(client)
                    await closing.wait()
                return
            except (Exception, asyncio.CancelledError) as error:
                if ready.done():
                    if not closing.is_set():
                        warn("mcp_connection_lost", error, server=self._name)
                    return
                failure = self._unavailable(transport.cause_of(error))
                transport = transport.fallback() if isinstance(error, Exception) else None
        ready.set_exception(failure)

    def _new_client(self, transport: Transport) -> mcp.Client:
        return mcp.Client(
            transport.open(),
            mode=transport.mode,
            validate_tool_results=False,
            cache=None,
            middleware=[with_stand_ins],
            message_handler=self._hear,
        )

    async def _hear(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._listing = self._asking = None

    def _unavailable(self, cause: str) -> SourceUnavailable:
        cause = self._secrets.hide(cause)
        return SourceUnavailable(f"The MCP server {self._name!r} did not answer ({cause}).")

    async def _client(self) -> mcp.Client:
        if self._holder is None or self._holder.done():
            self._listing, self._is_stopped = None, False
            self._ready, self._closing = asyncio.get_running_loop().create_future(), asyncio.Event()
            self._holder = asyncio.create_task(self._hold(self._ready, self._closing))
        return await asyncio.shield(self._ready)

    async def close(self, only: mcp.Client | None = None) -> None:
        if only is None:
            self._is_stopped, self._asking = True, None
        if (holder := self._holder) is None:
            return
        is_up = self._ready.done() and not self._ready.exception()
        if only and not (is_up and self._ready.result() is only):
            return
        self._holder = self._listing = None
        self._closing.set()
        if not self._ready.done():
            holder.cancel()
        await asyncio.wait([holder])

    async def list_tools(self) -> Listing:
        """Asks each time, since a server behind a URL can be replaced without any sign of it."""
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._ask_for_tools())
            # Everyone who waited for it may have gone on.
            let_fail_quietly(self._asking)
        await asyncio.wait([asking := self._asking], timeout=_PING_SECONDS)
        if not asking.done() and self._listing is not None:
            return self._listing  # It may be busy with another run's call.
        return await asyncio.shield(asking)

    async def _ask_for_tools(self) -> Listing:
        is_old_connection = self._holder is not None and self._ready.done()
        client = await self._client()
        try:
            async with asyncio.timeout(_START_SECONDS):
                listing = await read_listing(client)
        except EndlessList:
            raise SourceUnavailable(
                f"The MCP server {self._name!r} lists more than {MAX_PAGES} pages."
            ) from None
        except Exception as error:
            failure = self._unavailable(self._transport.cause_of(error))
            # Hanging up on a living server would leave the writes of other runs in doubt.
            if self._calls_at_work and not isinstance(error, _GONE):
                raise failure from None
            await self.close(client)
            if self._is_stopped or not is_old_connection:
                raise failure from None
            warn("mcp_connection_lost", error, server=self._name)
            return await self._ask_for_tools()
        if self._asking is asyncio.current_task():
            self._listing = listing
        return listing

    async def _living_client(self) -> mcp.Client:
        """A server that died while idle should not leave a write in doubt that it never saw."""
        for _ in range(2):
            client = await self._client()
            try:
                async with asyncio.timeout(_PING_SECONDS):
                    await client.session.send_request(types.PingRequest(), types.EmptyResult)
            except TimeoutError:
                pass  # It may be busy with another call.
            except _GONE as error:
                warn("mcp_connection_lost", error, server=self._name)
                await self.close(client)
                continue
            except OAuthError as error:
                raise self._unavailable(self._transport.cause_of(error)) from None
            except exceptions.MCPError:
                pass  # Any answer is a sign of life.
            return client
        raise SourceUnavailable(f"The MCP server {self._name!r} keeps closing the connection.")

    async def call(
        self, name: str, arguments: dict[str, Any], may_write: bool
    ) -> types.CallToolResult:
        try:
            client = await (self._living_client() if may_write else self._client())
        except SourceUnavailable as error:
            raise ToolError(f"{error} The call was not sent.") from None
        self._calls_at_work += 1
        try:
            return await client.call_tool(name, arguments)
        except _GONE:
            await self.close(client)
            raise
        except OAuthError as error:
            cause = self._secrets.hide(self._transport.cause_of(error))
            raise Unsettled(f"Signing in to the MCP server failed ({cause}).") from None
        except exceptions.MCPError as error:
            message = self._secrets.hide(error.message)
            if error.code in _TURNED_DOWN:
                raise ReportedError(message) from None
            raise Unsettled(f"The server answered with error {error.code}: {message}") from None
        finally:
            self._calls_at_work -= 1
