"""One connection to an MCP server, made again when it has died. It lives on the shared loop."""

import asyncio
import logging
import os
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

import mcp
from mcp import types
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared import exceptions

from turnstate.errors import ReportedError, ToolError
from turnstate.support.credentials import Secrets
from turnstate.support.http_pools import plain_client
from turnstate.support.logs import warn
from turnstate.tools.toolbox import SourceUnavailable

Transport = Callable[[], AbstractAsyncContextManager[Any]]

# A first `npx` or `uvx` downloads the server.
_START_SECONDS = 120
_PING_SECONDS = 2
_MAX_PAGES = 1000
_GONE = (exceptions.ConnectionClosedError, exceptions.SessionNotFoundError)
_TURNED_DOWN = (types.INVALID_PARAMS, types.METHOD_NOT_FOUND)

logging.getLogger("mcp").addHandler(logging.NullHandler())


def over_stdio(
    command: str, args: list[str], env: dict[str, str], cwd: str | os.PathLike[str] | None
) -> Transport:
    parameters = mcp.StdioServerParameters(
        command=command, args=args, env=env, cwd=os.fspath(cwd) if cwd else None
    )
    # `sys.stderr` may have been replaced by something that a child process cannot inherit.
    return lambda: stdio_client(parameters, sys.__stderr__ or sys.stderr)


def over_http(url: str, headers: dict[str, str]) -> Transport:
    @asynccontextmanager
    async def transport() -> AsyncIterator[Any]:
        async with plain_client(url) as client:
            client.headers.update(headers)
            # A redirect must not carry the user's headers to another host.
            client.follow_redirects = False
            async with streamable_http_client(
                url, http_client=client, keep_open_on_network_error=True
            ) as streams:
                yield streams

    return transport


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, FileNotFoundError | PermissionError):
        return f"{error.filename}: {error.strerror}"
    # Other errors can quote a URL or a header.
    return type(error).__name__


class Link:
    def __init__(self, name: str, transport: Transport, secrets: Secrets) -> None:
        self._name, self._transport, self._secrets = name, transport, secrets
        self._holder: asyncio.Task[None] | None = None
        self._ready: asyncio.Future[mcp.Client]
        self._closing: asyncio.Event

    async def _hold(self, ready: "asyncio.Future[mcp.Client]", closing: asyncio.Event) -> None:
        """The client must be entered and left in one task."""
        try:
            async with (
                asyncio.timeout(_START_SECONDS) as starting,
                mcp.Client(self._transport(), validate_tool_results=False, cache=None) as client,
            ):
                starting.reschedule(None)
                ready.set_result(client)
                await closing.wait()
        except (Exception, asyncio.CancelledError) as error:
            if not ready.done():
                ready.set_exception(self._unavailable(error))
            elif not closing.is_set():
                warn("mcp_connection_lost", error, server=self._name)

    def _unavailable(self, error: BaseException) -> SourceUnavailable:
        cause = self._secrets.hide(_cause(error))
        return SourceUnavailable(f"The MCP server {self._name!r} did not answer ({cause}).")

    async def _client(self) -> mcp.Client:
        if self._holder is None or self._holder.done():
            self._ready, self._closing = asyncio.get_running_loop().create_future(), asyncio.Event()
            self._holder = asyncio.create_task(self._hold(self._ready, self._closing))
        return await asyncio.shield(self._ready)

    async def close(self, only: mcp.Client | None = None) -> None:
        if (holder := self._holder) is None:
            return
        is_up = self._ready.done() and not self._ready.exception()
        if only and not (is_up and self._ready.result() is only):
            return
        self._holder = None
        self._closing.set()
        if not self._ready.done():
            holder.cancel()
        await asyncio.wait([holder])

    async def list_tools(self) -> dict[str, types.Tool]:
        client, tools, cursor = await self._living_client(), dict[str, types.Tool](), None
        try:
            async with asyncio.timeout(_START_SECONDS):
                for _ in range(_MAX_PAGES):
                    page = await client.list_tools(cursor=cursor)
                    tools |= {tool.name: tool for tool in page.tools}
                    if not (cursor := page.next_cursor):
                        return tools
        except Exception as error:
            await self.close(client)
            raise self._unavailable(error) from None
        raise SourceUnavailable(
            f"The MCP server {self._name!r} lists more than {_MAX_PAGES} pages."
        )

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
        try:
            return await client.call_tool(name, arguments)
        except _GONE:
            await self.close(client)
            raise
        except exceptions.MCPError as error:
            if error.code in _TURNED_DOWN:
                raise ReportedError(self._secrets.hide(error.message)) from None
            # The command line prints a tool's exception.
            error.error = types.ErrorData(
                code=error.code, message=self._secrets.hide(error.message)
            )
            error.args = (error.code, error.message)
            raise
