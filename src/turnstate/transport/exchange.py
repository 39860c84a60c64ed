"""One HTTP exchange. It always ends in a reply, which names a failure's cause and a remedy."""

import asyncio
import math
import re
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from email.utils import parsedate_to_datetime

import aiohttp
import httpx2

from turnstate.errors import UsageError
from turnstate.protocols.base import Reader
from turnstate.protocols.faults import Fault, read_fault
from turnstate.protocols.receiver import Receiver
from turnstate.protocols.reply import Reply
from turnstate.protocols.values import Object, json_or_text
from turnstate.run.limits import Limits
from turnstate.run.plan import Plan
from turnstate.support.credentials import in_fields, in_request
from turnstate.transport.aiohttp_client import pour
from turnstate.transport.connection import Connection

# After the ending, the rest of the body is read only so that the socket can be used again.
_LINGER_SECONDS = 1.0


_NEVER_CONNECTED = (
    httpx2.ConnectError,
    httpx2.ConnectTimeout,
    httpx2.PoolTimeout,
    httpx2.ProxyError,
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
)
_NEVER_BUILT = (httpx2.LocalProtocolError, httpx2.UnsupportedProtocol)
_NO_TOOL_SUPPORT = re.compile(
    r"(does not|doesn't|not) support(ed)? (tool|function)|tools? .{0,30}(not supported|requires?)"
    r"|support tool use",
    re.IGNORECASE,
)
_OLLAMA_PORT = 11434
# As HTTP and SOCKS proxies refuse a login.
_PROXY_WANTS_LOGIN = re.compile(r"(^|answered )407|username/password|NO ACCEPTABLE METHODS", re.I)
_PROXY_LOGIN = "The proxy wants a valid login. Put it into the proxy's URL, as user:password@host."


class Exchange:
    def __init__(
        self,
        connection: Connection,
        reader: Reader,
        plan: Plan,
        limits: Limits,
        on_chunk: Callable[[Reader], None] | None = None,
    ) -> None:
        self._connection = connection
        self.reader = reader
        self._model, self._params = plan.model.name, plan.model.params
        self._on_chunk = on_chunk
        self._patience = limits.stall_seconds
        self._receiver = Receiver(
            reader, event_bytes=limits.event_bytes, response_bytes=limits.response_bytes
        )
        self._loop = asyncio.get_running_loop()
        self._progress, self._last_progress = 0, self._loop.time()
        self._timeout = asyncio.timeout(None)
        self._watchdog: asyncio.TimerHandle | None = None
        self._response: httpx2.Response | None = None
        self._reply: Reply | None = None

    async def run(self, method: str, path: str, body: Object | bytes | None = None) -> Reply:
        reply = None
        cause = "the server closed the stream"
        try:
            async with self._timeout:
                self._watch()
                with self._connection.secrets.hidden_in_logs():
                    self._response = await self._connection.open(method, path, body)
                if not self._response.is_success:
                    await self._response.aread()
                elif await pour(self._response, self._take):
                    self._receiver.close()
        except Exception as error:
            if self._timeout.expired():
                cause = f"nothing new arrived for {self._patience:g} seconds (Limits.stall_seconds)"
            elif self._response is None:
                reply = _failure_before_response(error, self._connection)
            else:
                cause = f"the connection broke ({type(error).__name__})"
        finally:
            if self._watchdog:
                self._watchdog.cancel()
            if self._response is not None:
                with suppress(httpx2.HTTPError, OSError):
                    await self._response.aclose()
        if self._response is not None and not self._response.is_success:
            reply = _http_failure(self._response, self._connection, self._model)
        self._reply = reply = self._finished(reply or self._receiver.reply(cause))
        reply.window = await self._connection.window(self._model, reply)
        return reply

    @property
    def is_open(self) -> bool:
        return self._reply is None

    def snapshot(self) -> Reply:
        """Return what is known at the moment when the caller stops the run."""
        if self._reply:
            return self._reply
        reply = self._finished(self._receiver.reply())
        if reply.transport == "lost":
            reply.transport, reply.error = "abandoned", None
        return reply

    def _take(self, chunk: bytes) -> bool:
        receiver, reader = self._receiver, self.reader
        receiver.feed(chunk)
        if reader.progress != self._progress:
            self._progress, self._last_progress = reader.progress, self._loop.time()
            if self._on_chunk:
                self._on_chunk(reader)
        if receiver.has_ending and self._timeout.when() is None:
            self._timeout.reschedule(self._loop.time() + _LINGER_SECONDS)
        return not receiver.has_given_up

    def _watch(self) -> None:
        """Time out a stalled response. One timer that looks again is cheaper than one a chunk."""
        due = self._last_progress + self._patience
        if self._loop.time() < due:
            self._watchdog = self._loop.call_at(due, self._watch)
        elif not self._timeout.expired():
            self._timeout.reschedule(due)

    def _finished(self, reply: Reply) -> Reply:
        if self._response is not None:
            headers = self._response.headers
            reply.request_id = headers.get("x-request-id") or headers.get("request-id")
        if reply.transport == "unreadable" and reply.error and not self._receiver.is_past_limit:
            remedy = f"Check that {self._connection.public_url} is the API's base URL."
            reply.error = replace(reply.error, remedy=remedy if not reply.text else None)
        if reply.error or reply.detail or " " in (reply.stop_reason or ""):
            self._hide_secrets(reply)
        return reply

    def _hide_secrets(self, reply: Reply) -> None:
        """Take credentials out of a reply. Some servers quote the one that they reject."""
        secrets = self._connection.secrets | in_fields(self._params)
        if self._response is not None:
            for response in [*self._response.history, self._response]:
                with suppress(RuntimeError):  # A response that was put together has no request.
                    secrets |= in_request(response.request.url, response.request.headers.items())
        for name in ("trigger", "stop_reason", "detail", "request_id"):
            setattr(reply, name, (text := getattr(reply, name)) and secrets.hide(text))
        if error := reply.error:
            words = {name: getattr(error, name) for name in ("message", "type", "code", "remedy")}
            hidden: Object = {name: text and secrets.hide(text) for name, text in words.items()}
            reply.error = replace(error, **hidden)


def not_sent(message: str, remedy: str | None, *, may_pass: bool = False) -> Reply:
    return Reply("not_sent", "not_sent", error=Fault(message, should_retry=may_pass, remedy=remedy))


def _failure_before_response(error: Exception, connection: Connection) -> Reply:
    # The SDKs wrap the error that says whether any byte left this machine.
    cause = error if isinstance(error, httpx2.HTTPError) else error.__cause__ or error
    # The SDKs' clients on aiohttp call every broken connection a failure to connect.
    if isinstance(cause.__cause__, aiohttp.ClientConnectionError):
        cause = cause.__cause__
    name = type(cause).__name__
    if isinstance(cause, UsageError):
        return not_sent(str(cause), None)
    if isinstance(cause, _NEVER_CONNECTED):
        message = f"cannot connect to {connection.public_url} ({str(cause) or name})"
        if _is_caused_by(cause, ssl.SSLError):
            return not_sent(message, "Check the URL's scheme and the server's certificate.")
        if isinstance(cause, httpx2.ProxyError):
            if _PROXY_WANTS_LOGIN.search(str(cause)):
                return not_sent(message, _PROXY_LOGIN)
            remedy = "Check the proxy in HTTPS_PROXY, HTTP_PROXY or ALL_PROXY, and the base URL."
            return not_sent(message, remedy, may_pass=True)
        start = "Start the server"
        if connection.url.port == _OLLAMA_PORT or connection.is_ollama:
            start = "Start Ollama with `ollama serve`"
        return not_sent(message, f"{start}, or check the base URL.", may_pass=True)
    if isinstance(cause, _NEVER_BUILT):
        remedy = "Check the base URL and the key."
        return not_sent(f"the request is not valid HTTP ({name})", remedy)
    if isinstance(cause, httpx2.HTTPError | aiohttp.ClientError | OSError):
        return Reply(error=Fault(f"the connection broke ({name})", should_retry=True))
    return not_sent(f"the client raised {name}", "Check the client's credentials and settings.")


def _is_caused_by(error: BaseException | None, kind: type[BaseException]) -> bool:
    while error and not isinstance(error, kind):
        error = error.__cause__ or error.__context__
    return error is not None


def _http_failure(response: httpx2.Response, connection: Connection, model: str) -> Reply:
    headers, body = response.headers, None
    with suppress(httpx2.ResponseNotRead):
        body = json_or_text(response.text)
    if not body or (isinstance(body, str) and body.lstrip().startswith("<")):
        body = response.reason_phrase
    fault = read_fault(body, response.status_code)
    fault = replace(
        fault,
        retry_after=fault.retry_after if (wait := _retry_after(headers)) is None else wait,
        should_retry={"true": True, "false": False}.get(headers.get("x-should-retry", "")),
        remedy=_remedy_on_the_way(response) or _remedy(fault, connection, model),
    )
    return Reply("http_error", "http_error", error=fault)


def _remedy_on_the_way(response: httpx2.Response) -> str | None:
    """Return the remedy for a request that a proxy or a redirect kept from the model."""
    if response.status_code == httpx2.codes.PROXY_AUTHENTICATION_REQUIRED:
        return _PROXY_LOGIN
    if onward := response.next_request:
        return (
            f"The redirect to {onward.url.scheme}://{onward.url.netloc.decode()} was not followed: "
            "it leads to another server, or has no end. If you trust that server with the key, "
            "put it into the base URL."
        )
    return None


def _retry_after(headers: httpx2.Headers) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if math.isfinite(seconds := float(headers[name]) * unit):
                return max(seconds, 0)
    with suppress(KeyError, ValueError, OverflowError):
        return max(parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(), 0)
    return None


def _remedy(fault: Fault, connection: Connection, model: str) -> str | None:
    if "use /v1/responses" in fault.message:
        return f"Name the model openai:{model}, which uses that protocol."
    if _NO_TOOL_SUPPORT.search(fault.message):
        return (
            "Choose a model that supports tools, such as qwen3:8b on Ollama, or run without tools."
        )
    says_no_model = fault.status == 404 and "model" in fault.message.lower()
    if says_no_model or fault.code == "model_not_found":
        if connection.is_ollama or f"model '{model}' not found" in fault.message:
            return f"Fetch it with `ollama pull {model}`, or check its name."
        return "Check the model's name."
    if fault.status in (404, 405):
        return (
            f"Check the base URL, {connection.public_url}: it usually ends in /v1 for the chat and "
            "responses protocols, and not for messages and ollama."
        )
    if fault.status in (401, 403):
        return connection.key_hint
    if fault.is_out_of_credit:
        return "Add credit or raise the spending limit; waiting will not help."
    return None
