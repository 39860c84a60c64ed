"""The ways to reach an MCP server: a child process, streamable HTTP, or the older SSE."""

import os
import sys
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import httpx2
import mcp
from mcp.client.oauth import OAuthError
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

from turnstate.support.http import client_settings
from turnstate.tools.mcp.tokens import SecretsAndTokens

_NOT_SIGNED_IN = (401, 403)
# What a server that speaks only SSE answers to the first request of streamable HTTP.
_WRONG_TRANSPORT = (400, 404, 405)


class Transport:
    mode = "auto"
    """How the client and the server agree on a version of the protocol."""

    def open(self) -> AbstractAsyncContextManager[Any]:
        raise NotImplementedError

    def fallback(self) -> "Transport | None":
        """What to try next, after the handshake has failed."""
        return None

    def cause_of(self, error: BaseException) -> str:
        """In words that quote no URL and no header, as the error's own text may."""
        error = _first(error)
        if isinstance(error, FileNotFoundError | PermissionError | NotADirectoryError):
            return f"{error.filename}: {error.strerror}"
        if isinstance(error, OAuthError):
            return f"{type(error).__name__}: {error.error_code or error.reason}"
        return type(error).__name__


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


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


@dataclass(repr=False)
class _Remote(Transport):
    url: str
    headers: dict[str, str]
    auth: httpx2.Auth | None
    secrets: SecretsAndTokens
    _status: int = field(default=0, init=False)
    """That of the last response. The `mcp` package does not pass it on."""

    def _http_client(self) -> httpx2.AsyncClient:
        client = httpx2.AsyncClient(**client_settings(self.url))
        client.headers.update(self.headers)
        # A redirect must not carry the user's headers to another host.
        client.follow_redirects = False
        if self.auth:
            client.auth = self.auth
        client.event_hooks["request"].append(self._note_request)
        client.event_hooks["response"].append(self._note_response)
        return client

    async def _note_request(self, request: httpx2.Request) -> None:
        self._status = 0
        self.secrets.note(request.headers.get("authorization"))

    async def _note_response(self, response: httpx2.Response) -> None:
        self._status = response.status_code

    def cause_of(self, error: BaseException) -> str:
        if self._status < 300 or isinstance(_first(error), OAuthError):
            return super().cause_of(error)
        if self._status in _NOT_SIGNED_IN:
            return f"HTTP {self._status}: it wants a valid token, from auth= or in headers"
        return f"HTTP {self._status}"


class StreamableHTTP(_Remote):
    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        async with (
            self._http_client() as client,
            streamable_http_client(
                self.url, http_client=client, keep_open_on_network_error=True
            ) as streams,
        ):
            yield streams


class SSE(_Remote):
    # The transport is older than discovery, and a server of that time may not survive the probe.
    mode = "legacy"

    def open(self) -> AbstractAsyncContextManager[Any]:
        client, streams = self._http_client(), list[httpx2.Response]()

        async def hang_up_if_refused(response: httpx2.Response) -> None:
            """The `mcp` package only logs a refused message, and would wait for its answer."""
            if self.auth and response.status_code in _NOT_SIGNED_IN:
                return
            if response.headers.get("content-type", "").startswith("text/event-stream"):
                streams.append(response)
            elif response.is_error and "json" in response.request.headers.get("content-type", ""):
                for stream in streams:
                    await stream.aclose()

        client.event_hooks["response"].append(hang_up_if_refused)
        return sse_client(self.url, httpx_client_factory=lambda *_, **__: client)


class EitherHTTP(StreamableHTTP):
    def fallback(self) -> Transport | None:
        if self._status not in _WRONG_TRANSPORT:
            return None
        return SSE(self.url, self.headers, self.auth, self.secrets)


OVER_HTTP = {"auto": EitherHTTP, "http": StreamableHTTP, "sse": SSE}
