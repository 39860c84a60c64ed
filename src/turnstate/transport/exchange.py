"""One HTTP exchange, which always ends in a reply."""

import asyncio
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import httpx2

from turnstate.protocols.base import Reader
from turnstate.protocols.reply import Reply
from turnstate.protocols.values import Object
from turnstate.protocols.wire.receiver import Receiver
from turnstate.run.limits import Limits
from turnstate.run.plan import Plan
from turnstate.support.credentials import in_fields, in_request
from turnstate.transport.connection import Connection
from turnstate.transport.failures import failure_before_response, http_failure
from turnstate.transport.sockets.body import pour

# After the ending, the rest of the body is read only so that the socket can be used again.
_LINGER_SECONDS = 1.0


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
                reply = failure_before_response(error, self._connection)
            else:
                cause = f"the connection broke ({type(error).__name__})"
        finally:
            if self._watchdog:
                self._watchdog.cancel()
            if self._response is not None:
                with suppress(httpx2.HTTPError, OSError):
                    await self._response.aclose()
        if self._response is not None and not self._response.is_success:
            reply = http_failure(
                self._response, _error_body(self._response), self._connection, self._model
            )
        self._reply = reply = self._finished(reply or self._receiver.reply(cause))
        reply.window = await self._connection.window(self._model, reply)
        return reply

    @property
    def is_open(self) -> bool:
        return self._reply is None

    def snapshot(self) -> Reply:
        """What is known at the moment when the caller stops the run."""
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
        """One timer that looks again when it fires costs less than a new one for each chunk."""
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
        """Some servers quote the credential that they reject."""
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


def _error_body(response: httpx2.Response) -> object:
    try:
        text = response.text
    except httpx2.ResponseNotRead:
        return None
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
