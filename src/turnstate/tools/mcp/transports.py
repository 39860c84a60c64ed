"""The ways to reach an MCP server, and whether it may have acted on a request that failed.

The ways are a child process, streamable HTTP and the older SSE. The `mcp` package does not say what
happened to a request over HTTP, so the clients here note it.
"""

import os
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import httpx2
import mcp
from mcp import types
from mcp.client import MCPMessage, SendNext
from mcp.client.oauth import OAuthError
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError

from turnstate.errors import UsageError
from turnstate.support.credentials import SecretsAndTokens
from turnstate.support.http import client_settings

# No connection was made, or the server wanted a token that could not be had.
_UNDELIVERED = (
    httpx2.ConnectError,
    httpx2.ConnectTimeout,
    httpx2.PoolTimeout,
    httpx2.ProxyError,
    OAuthError,
)
_SEND_IT_ELSEWHERE = (307, 308)


_NOT_SIGNED_IN = (401, 403)
_TOO_MANY_REQUESTS = 429
# A tool's own code may raise these too, and after some effect.
_TURNED_DOWN = (
    types.INVALID_PARAMS,
    types.METHOD_NOT_FOUND,
    types.MISSING_REQUIRED_CLIENT_CAPABILITY,
)


@dataclass
class Delivery:
    """Stays empty for a child process, and then proves nothing."""

    is_write: bool = False
    requests: int = 0
    """More than one if a stream was resumed, or if the server asked for another round."""
    request: httpx2.Request | None = None
    """The last one."""
    response: httpx2.Response | None = None
    """The server's answer to the last one, even if a sign-in has failed since."""
    error: Exception | None = None

    @property
    def status(self) -> int:
        return self.response.status_code if self.response else 0

    @property
    def was_turned_away(self) -> bool:
        """Whether the only request never arrived, or was answered with a challenge to sign in.

        A status alone proves nothing: servers and gateways pass on those of a tool's own requests.
        """
        if self.requests != 1:
            return False
        if self.response is None:
            return isinstance(self.error, _UNDELIVERED)
        return self.status in _NOT_SIGNED_IN and "www-authenticate" in self.response.headers

    def is_about(self, request: httpx2.Request) -> bool:
        """Return whether `request` is the tracked one, whatever credentials were added to it."""
        return self.request is not None and _target(request) == _target(self.request)


def _target(request: httpx2.Request) -> tuple[str, httpx2.URL]:
    return request.method, request.url.copy_with(query=None)


# The `mcp` package sends each message from another task, in a copy of its sender's context.
_current: ContextVar[Delivery | None] = ContextVar("turnstate_mcp_delivery", default=None)


@contextmanager
def tracking(*, is_write: bool = False) -> Iterator[Delivery]:
    """Note what a `TrackingClient` sends on behalf of the code inside."""
    token = _current.set(delivery := Delivery(is_write))
    try:
        yield delivery
    finally:
        _current.reset(token)


class _AlreadyAnswered(Exception):
    def __init__(self, response: httpx2.Response) -> None:
        self.response = response


async def _note_response(response: httpx2.Response) -> None:
    if (delivery := _current.get()) and delivery.is_about(response.request):
        delivery.response = response


async def _stop_repeat(request: httpx2.Request) -> None:
    """Keep an `Auth` from sending a write again once it has renewed its token."""
    delivery = _current.get()
    if delivery and delivery.is_write and delivery.response and delivery.is_about(request):
        raise _AlreadyAnswered(delivery.response)


class TrackingClient(httpx2.AsyncClient):
    """Needs both `send`, which sees errors, and event hooks, which see what an `Auth` sends."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.event_hooks["request"].append(_stop_repeat)
        self.event_hooks["response"].append(_note_response)

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        delivery = _current.get()
        # The goodbye after a failed handshake must not hide why that failed.
        if delivery is None or request.method == "DELETE":
            return await super().send(request, **options)
        if delivery.status not in _SEND_IT_ELSEWHERE:
            delivery.requests += 1
        delivery.request, delivery.response, delivery.error = request, None, None
        try:
            delivery.response = await super().send(request, **options)
        except _AlreadyAnswered as stopped:
            return stopped.response
        except Exception as error:
            delivery.error = error
            raise
        return delivery.response


class HangingUpClient(TrackingClient):
    """For SSE, where the `mcp` package only logs a refused message, and waits for its answer."""

    _events: httpx2.Response | None = None

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        try:
            response = await super().send(request, **options)
        except httpx2.RequestError:
            await self._hang_up()
            raise
        if request.method == "GET":
            self._events = response
        elif not response.is_success and response.status_code not in _SEND_IT_ELSEWHERE:
            await self._hang_up()
        return response

    async def _hang_up(self) -> None:
        if self._events:
            await self._events.aclose()


class InputNeeded(Exception):
    """The server answered a call with a question for the user."""

    def __init__(self, questions: list[Any], has_begun: bool) -> None:
        self.questions, self.has_begun = questions, has_begun


async def without_questions(message: MCPMessage[Any], send: SendNext) -> dict[str, Any]:
    """Raise `InputNeeded` for a question, which the `mcp` package would call a bad request."""
    result = await send(message)
    asked = result.get("inputRequests")
    if result.get("resultType") != "input_required" or not (asked and isinstance(asked, dict)):
        return result
    # Without a state, the server expects the same call again from its beginning.
    has_begun = any(x.get("requestState") is not None for x in (result, message.params))
    raise InputNeeded([x.get("params") for x in asked.values() if isinstance(x, dict)], has_begun)


@dataclass(eq=False)
class RequestFailed(Exception):
    error: Exception
    delivery: Delivery
    cause: str
    """In words, without secrets."""

    @property
    def code(self) -> int | None:
        return self.error.code if isinstance(self.error, MCPError) else None

    @property
    def was_not_taken(self) -> bool:
        """Whether what became of the request itself shows that it reached no tool."""
        if isinstance(self.error, InputNeeded):
            return not self.error.has_begun
        if self.code == types.URL_ELICITATION_REQUIRED:
            return self.delivery.requests <= 1
        return self.delivery.was_turned_away

    @property
    def spares_the_session(self) -> bool:
        """Whether it is about the user or the rate of requests, which no new session would mend."""
        return (
            isinstance(self.error, OAuthError | InputNeeded)
            or self.code == types.URL_ELICITATION_REQUIRED
            or self.delivery.status == _TOO_MANY_REQUESTS
        )

    @property
    def was_turned_down(self) -> bool:
        """Whether the server says that the call failed, though not that nothing happened."""
        return isinstance(self.error, InputNeeded) or self.code in _TURNED_DOWN


def _first_of(error: BaseException) -> BaseException:
    return _first_of(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _links_of(error: BaseException) -> str:
    if not (isinstance(error, MCPError) and error.code == types.URL_ELICITATION_REQUIRED):
        return ""
    asked = error.data.get("elicitations") if isinstance(error.data, dict) else None
    return _links_in(asked) if isinstance(asked, list) else ""


def _links_in(questions: list[Any]) -> str:
    """Name the pages that the server wants the user to visit, most often to sign in."""
    return "; ".join(
        f"the user must first open {x['url']} - {x.get('message') or 'no reason is given'}"
        for x in questions
        if isinstance(x, dict) and x.get("url")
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
        """Put a failure in words. A library's own text is left out, as it may quote a secret."""
        error = _first_of(delivery.error or error)
        if isinstance(error, FileNotFoundError | PermissionError | NotADirectoryError):
            return f"{error.filename}: {error.strerror}"
        if isinstance(error, OAuthError):
            why = error.error_code or error.reason
            return f"signing in failed with {type(error).__name__}: {why}"
        if isinstance(error, UsageError | httpx2.ProxyError):
            return f"{type(error).__name__}: {error}"
        if isinstance(error, InputNeeded):
            links = _links_in(error.questions)
            return links or "it has a question, and elicitation is not supported"
        if delivery.status in _NOT_SIGNED_IN and not _links_of(error):
            return f"HTTP {delivery.status}: it wants a valid token, from auth= or in headers"
        status = f"HTTP {delivery.status}" if delivery.status >= 300 else ""
        # For a redirect, the `mcp` package makes up a message that quotes where it leads.
        if not isinstance(error, MCPError) or 300 <= delivery.status < 400:
            return status or type(error).__name__
        if isinstance(error, ConnectionClosedError):
            return status or "the connection was closed"
        said = _links_of(error) or f"error {error.code}: {error.message}"
        return f"{status}, {said}" if status else said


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
        cause, first = super().cause_of(error, delivery), _first_of(error)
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
