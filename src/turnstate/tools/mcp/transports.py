"""The ways to reach an MCP server: a child process, streamable HTTP, or the older SSE."""

import os
import sys
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import Any

import httpx2
import mcp
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError

from turnstate.support.credentials import SecretsAndTokens
from turnstate.support.http import client_settings
from turnstate.tools.mcp.delivery import (
    Delivery,
    HangingUpClient,
    TrackingClient,
    cause_of,
    first_of,
)

# What a server that speaks only SSE answers to the first request of streamable HTTP.
_WRONG_TRANSPORT = (400, 404, 405)


class Transport:
    mode = "auto"
    """How the client and the server agree on a version of the protocol."""

    def open(self) -> AbstractAsyncContextManager[Any]:
        raise NotImplementedError

    def fallback(self, handshake: Delivery) -> "Transport | None":
        """Return what to try next, after the handshake has failed."""
        return None

    def cause_of(self, error: BaseException, delivery: Delivery) -> str:
        return cause_of(error, delivery)


@dataclass(repr=False)
class Stdio(Transport):
    command: str
    args: list[str]
    env: dict[str, str]
    cwd: str | os.PathLike[str] | None

    def __post_init__(self) -> None:
        self._parameters = mcp.StdioServerParameters(
            command=self.command, args=self.args, env=self.env
        )

    def open(self) -> AbstractAsyncContextManager[Any]:
        self._parameters.cwd = os.fspath(self.cwd) if self.cwd else None
        # `sys.stderr` may have been replaced by something that a child process cannot inherit.
        return stdio_client(self._parameters, sys.__stderr__ or sys.stderr)

    def cause_of(self, error: BaseException, delivery: Delivery) -> str:
        cause, first = super().cause_of(error, delivery), first_of(error)
        is_missing = isinstance(first, FileNotFoundError) and first.filename != self._parameters.cwd
        if is_missing and len(self.command.split()) > 1:
            return f"{cause}. `command` takes the program alone: put its arguments in `args`"
        if isinstance(first, ConnectionClosedError):
            return f"{cause}. Its stderr, which goes to this program's stderr, may say why"
        return cause


@dataclass(repr=False)
class _Remote(Transport):
    url: str
    headers: dict[str, str]
    auth: httpx2.Auth | None
    secrets: SecretsAndTokens

    def _http_client(self, kind: type[TrackingClient]) -> httpx2.AsyncClient:
        client = kind(**client_settings())
        client.headers.update(self.headers)
        if self.auth:
            client.auth = self.auth
        client.event_hooks["request"].append(self._note_request)
        return client

    async def _note_request(self, request: httpx2.Request) -> None:
        self.secrets.note(request.headers.get("authorization"))


class StreamableHTTP(_Remote):
    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        async with (
            self._http_client(TrackingClient) as client,
            streamable_http_client(
                self.url, http_client=client, keep_open_on_network_error=True
            ) as streams,
        ):
            yield streams


class SSE(_Remote):
    # The transport is older than discovery, and a server of that time may not survive the probe.
    mode = "legacy"

    def open(self) -> AbstractAsyncContextManager[Any]:
        client = self._http_client(HangingUpClient)
        return sse_client(self.url, httpx_client_factory=lambda *_, **__: client)


class EitherHTTP(StreamableHTTP):
    def fallback(self, handshake: Delivery) -> Transport | None:
        if handshake.status not in _WRONG_TRANSPORT:
            return None
        return SSE(self.url, self.headers, self.auth, self.secrets)


OVER_HTTP = {"auto": EitherHTTP, "http": StreamableHTTP, "sse": SSE}
