"""One session with an MCP server, from the handshake until it is closed."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager
from typing import TypeVar

import mcp
from mcp import types
from mcp.client.session import MessageHandlerFnT
from mcp.shared.exceptions import ConnectionClosedError
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from turnstate.support.credentials import Secrets
from turnstate.support.logs import warn
from turnstate.support.tasks import let_fail_quietly
from turnstate.tools.mcp.delivery import tracking
from turnstate.tools.mcp.failures import RequestFailed, without_questions
from turnstate.tools.mcp.listing import with_stand_ins
from turnstate.tools.mcp.transports import Transport
from turnstate.tools.toolbox import SourceUnavailable

T = TypeVar("T")

# A first `npx` or `uvx` downloads the server.
START_SECONDS = 120
_PING_SECONDS = 2
_CLOSING_SECONDS = 5

logging.getLogger("mcp").addHandler(logging.NullHandler())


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
        self.holder: asyncio.Task[None] = asyncio.create_task(
            self._hold([each.holder for each in earlier if each._closing.is_set()])
        )

    @property
    def is_usable(self) -> bool:
        return not (self._is_retired or self._closing.is_set() or self.holder.done())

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

    async def request(self, send: Callable[[mcp.Client], Awaitable[T]]) -> T:
        """Return what `send` does. Raises `RequestFailed`, or `SourceUnavailable` before it."""
        client = await asyncio.shield(self._ready)
        with tracking() as delivery:
            try:
                return await send(client)
            except Exception as error:
                cause = self._secrets.hide(self._transport.cause_of(error, delivery))
                was_turned_away = delivery.was_turned_away(self._transport.refusals)
                raise RequestFailed(error, delivery, cause, was_turned_away) from None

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
        """Begin to close. It is over when `holder` is."""
        self._closing.set()
        if not self._ready.done():
            # A task that is cancelled before its first step would never tell those who wait.
            asyncio.get_running_loop().call_soon(self.holder.cancel)


async def _ping(client: mcp.Client) -> None:
    if client.protocol_version in MODERN_PROTOCOL_VERSIONS:  # These have no ping.
        await client.session.send_discover(client.protocol_version)
    else:
        await client.session.send_request(types.PingRequest(), types.EmptyResult)
