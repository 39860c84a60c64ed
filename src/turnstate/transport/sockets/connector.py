"""aiohttp's connections, changed where they would mislead a run. This reaches inside aiohttp."""

from collections.abc import Callable
from functools import partial
from typing import Any

import aiohttp
import httpx2
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError

from turnstate.transport.private_parts import require_parts

BROKEN = (aiohttp.ClientError, HttpProcessingError, OSError)
_END_OF_HEAD = b"\r\n\r\n"
_PAUSE_SECONDS = 0.01
# What `Handler` reads, and the methods that it overrides beyond asyncio's own.
_HANDLER_PARTS = (
    "_payload",
    "_reading_paused",
    "_loop",
    "resume_reading",
    "set_exception",
    "close",
)


class Handler(ResponseHandler):
    on_news: Callable[[], None] | None = None
    """Called when more of a body has come, or its connection has ended."""

    def data_received(self, data: bytes) -> None:
        # A parser that meets a wrong byte drops all that it was given with it, even a whole answer.
        if self._payload is None or self._payload.is_eof():
            head, end, body = data.partition(_END_OF_HEAD)
            if body:
                super().data_received(head + end)
                data = body
        super().data_received(data)
        # Without data, a read has made room for what the parser had held back, and reads on.
        if data and self.on_news:
            self.on_news()

    def connection_lost(self, exc: BaseException | None) -> None:
        # TLS reports the end although reading is paused, and the parser would drop what it holds.
        if self._reading_paused and self._payload is not None:
            self.force_close()
            self._loop.call_later(_PAUSE_SECONDS, self.connection_lost, exc)
            return
        super().connection_lost(exc)
        if self.on_news:
            self.on_news()

    def resume_reading(self, resume_parser: bool = True) -> None:
        # aiohttp asks after each read, and would run its parser on nothing.
        if self._reading_paused:
            super().resume_reading(resume_parser)

    def set_exception(self, exc: BaseException, *cause: Any) -> None:
        # After a wrong byte, whoever reads the body would be left waiting.
        if isinstance(exc, HttpProcessingError) and self._payload and not self._payload.is_eof():
            self._payload.set_exception(aiohttp.ClientPayloadError())
        super().set_exception(exc, *cause)

    def close(self) -> None:
        """At once, as a server that has stalled would never answer a polite farewell."""
        self.abort()


class Connector(aiohttp.TCPConnector):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        require_parts("aiohttp", self, "_factory", "_loop", "_close")
        require_parts("aiohttp", ResponseHandler(self._loop), *_HANDLER_PARTS)
        self._factory = partial(Handler, loop=self._loop)  # type: ignore[assignment]

    async def connect(self, *args: Any, **kwargs: Any) -> Connection:
        """What fails here has sent no byte of the request. What fails later may have."""
        try:
            return await super().connect(*args, **kwargs)
        except aiohttp.ClientHttpProxyError as error:
            raise httpx2.ProxyError(f"the proxy answered {error.status}") from None
        except BROKEN as error:
            cause = error.__cause__ or error
            words = str(cause) if isinstance(cause, OSError) else ""
            raise httpx2.ConnectError(words or type(cause).__name__) from None

    def close_now(self) -> None:
        """`close` waits in a task, which an event loop that is ending would complain of."""
        self._close()

    def __del__(self, *_: object) -> None:
        """aiohttp's would, in a forked child, take the sockets out of the parent's event loop."""
