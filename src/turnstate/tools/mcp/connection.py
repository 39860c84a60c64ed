"""Sessions with an MCP server, and the link that opens a new one when needed.

Both live on the shared event loop.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import mcp
from mcp import types
from mcp.client.session import MessageHandlerFnT
from mcp.shared.exceptions import ConnectionClosedError
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from turnstate.errors import ReportedError, ToolError
from turnstate.support.blocking import let_fail_quietly
from turnstate.support.credentials import Secrets
from turnstate.support.logs import warn
from turnstate.tools.base import SourceUnavailable
from turnstate.tools.mcp.remote_tools import (
    MAX_PAGES,
    EndlessList,
    Listing,
    read_listing,
    with_stand_ins,
)
from turnstate.tools.mcp.transports import RequestFailed, Transport, tracking, without_questions
from turnstate.tools.results import Unsettled

T = TypeVar("T")

# A first `npx` or `uvx` downloads the server.
START_SECONDS = 120
_PING_SECONDS = 2
_CLOSING_SECONDS = 5

logging.getLogger("mcp").addHandler(logging.NullHandler())


_LISTING_SECONDS = 2


def unavailable(name: str, cause: str) -> SourceUnavailable:
    return SourceUnavailable(f"The MCP server {name!r} did not answer ({cause}).")


class Connection:
    def __init__(
        self,
        name: str,
        transport: Transport,
        secrets: Secrets,
        on_message: MessageHandlerFnT,
        earlier: Collection["Connection"],
    ) -> None:
        self._name, self._transport, self._secrets = name, transport, secrets
        self._on_message = on_message
        self._ready: asyncio.Future[mcp.Client] = asyncio.get_running_loop().create_future()
        let_fail_quietly(self._ready)  # Everyone who waited for it may have been stopped.
        self._closing = asyncio.Event()
        self._users = 0
        self._is_retired = False
        self.task: asyncio.Task[None] = asyncio.create_task(
            self._hold([each.task for each in earlier if each._closing.is_set()])
        )

    @property
    def is_usable(self) -> bool:
        return not (self._is_retired or self._closing.is_set() or self.task.done())

    @property
    def has_opened(self) -> bool:
        return self._ready.done()

    async def _hold(self, closing: list["asyncio.Task[None]"]) -> None:
        """Keep the client open. It must be entered and left in one task."""
        transport: Transport | None = self._transport
        while transport:
            self._transport = transport
            with tracking() as delivery:
                try:
                    if closing:  # The process before may hold a port or a lock.
                        await asyncio.wait(closing, timeout=_CLOSING_SECONDS)
                    return await self._open_and_wait()
                except (Exception, asyncio.CancelledError) as error:
                    if self._ready.done():
                        if not self._closing.is_set():
                            warn("mcp_connection_lost", error, server=self._name)
                        return None
                    cause = self._secrets.hide(transport.cause_of(error, delivery))
                    is_cancelled = isinstance(error, asyncio.CancelledError)
                    transport = None if is_cancelled else transport.fallback(delivery)
        return self._ready.set_exception(unavailable(self._name, cause))

    async def _open_and_wait(self) -> None:
        client = mcp.Client(
            self._transport.open(),
            mode=self._transport.mode,
            validate_tool_results=False,
            cache=None,
            middleware=[with_stand_ins, without_questions],
            message_handler=self._on_message,
        )
        async with asyncio.timeout(START_SECONDS) as starting, client:
            starting.reschedule(None)
            if client.server_capabilities.tools is None:
                warn("mcp_server_has_no_tools", server=self._name)
            self._ready.set_result(client)
            await self._closing.wait()

    async def request(
        self, send: Callable[[mcp.Client], Awaitable[T]], *, is_write: bool = False
    ) -> T:
        """Return what `send` does. Raises `RequestFailed`, or `SourceUnavailable` before it."""
        client = await asyncio.shield(self._ready)
        with tracking(is_write=is_write) as delivery:
            try:
                return await send(client)
            except Exception as error:
                cause = self._secrets.hide(self._transport.cause_of(error, delivery))
                raise RequestFailed(error, delivery, cause) from None

    async def check(self) -> RequestFailed | None:
        """Return how a harmless request fails, if the server no longer takes any."""
        await asyncio.shield(self._ready)
        try:
            async with asyncio.timeout(_PING_SECONDS):
                await self._probe()
        except TimeoutError:
            pass  # It may be busy with another call.
        except RequestFailed as failure:
            if not failure.spares_the_session:
                self.retire(failure)
            return failure
        return None

    async def is_lost_after(self, failure: RequestFailed) -> bool:
        """Return whether the session is gone now, which says nothing of what the request did."""
        if not failure.spares_the_session:
            await self.check()
        return not self.is_usable

    async def _probe(self) -> None:
        try:
            await self.request(_ping)
        except RequestFailed as failure:
            if isinstance(failure.error, ConnectionClosedError):
                raise
            # Servers that know no ping refuse it in every way, but all of them list their tools.
            if failure.code != types.METHOD_NOT_FOUND or failure.delivery.status >= 300:
                await self.request(mcp.Client.list_tools)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if self._is_retired and not self._users:
                self.close()

    def retire(self, failure: RequestFailed) -> None:
        """Close once nobody uses it. To hang up now would leave other runs' writes in doubt."""
        if not self._is_retired:
            warn("mcp_connection_lost", server=self._name, cause=failure.cause)
        self._is_retired = True

    def close(self) -> None:
        """Begin to close. It is over when `task` is."""
        self._closing.set()
        if not self._ready.done():
            # A task that is cancelled before its first step would never tell those who wait.
            asyncio.get_running_loop().call_soon(self.task.cancel)


async def _ping(client: mcp.Client) -> None:
    if client.protocol_version in MODERN_PROTOCOL_VERSIONS:  # These have no ping.
        await client.session.send_discover(client.protocol_version)
    else:
        await client.session.send_request(types.PingRequest(), types.EmptyResult)


class _ConnectionLost(ToolError):
    """The call is a read or was never sent, and may succeed over a new connection."""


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
            earlier = [each for each in self._connections if not each.task.done()]
            new = Connection(self._name, self._transport, self._secrets, self._hear, earlier)
            self._connections, self._listing = [*earlier, new], None
        return self._connections[-1]

    async def close(self) -> None:
        closing, self._connections = self._connections, []
        self._listing = self._asking = None
        for connection in closing:
            connection.close()
        if closing:
            await asyncio.wait([connection.task for connection in closing])

    async def list_tools(self) -> Listing:
        """Ask for the tools anew, since a server behind a URL can be replaced without a sign."""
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
        """Send a call, over a new connection if the last is lost. A write goes out once at most."""

        async def send(client: mcp.Client) -> types.CallToolResult:
            on_send()
            return await client.call_tool(name, arguments)

        async def attempt() -> types.CallToolResult:
            connection = self._connection()
            with connection.in_use():
                # A server that died while idle should not leave in doubt a write that it never saw.
                if may_write and (failure := await connection.check()):
                    kind = ToolError if connection.is_usable else _ConnectionLost
                    raise kind(self._not_taken(failure))
                try:
                    return await connection.request(send, is_write=may_write)
                except RequestFailed as failure:
                    error = self._explained(failure)
                    if not may_write and await connection.is_lost_after(failure):
                        error = _ConnectionLost(str(error))
                    raise error from None

        try:
            try:
                return await attempt()
            except _ConnectionLost:
                if not self._connections:  # The user has closed the server meanwhile.
                    raise
            return await attempt()
        except SourceUnavailable as error:
            raise ToolError(f"{error} The call was not run.") from None

    def _explained(self, failure: RequestFailed) -> Exception:
        """Return what to raise for a call that was handed to the transport."""
        if failure.was_not_taken:
            return ToolError(self._not_taken(failure))
        if failure.was_turned_down:
            return ReportedError(f"The MCP server turned the call down ({failure.cause}).")
        return Unsettled(f"The MCP server gave no result ({failure.cause}).")

    def _not_taken(self, failure: RequestFailed) -> str:
        return f"The MCP server {self._name!r} did not take the call ({failure.cause})."


async def _read_listing_in_time(client: mcp.Client) -> Listing:
    async with asyncio.timeout(START_SECONDS):
        return await read_listing(client)
