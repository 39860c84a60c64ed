"""The default HTTP client: httpx2's interface, which the SDKs take, over aiohttp's connections.

The SDKs have such a client too. It reports a request that was lost as one that never connected,
drops the bytes that came just before a cut, and stops at 100 connections. `Handler` and `Connector`
reach inside aiohttp, to change it where it would mislead a run.
"""

import asyncio
import io
import ssl
from base64 import b64encode
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any, cast

import aiohttp
import httpx2
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError
from aiohttp.payload import TOO_LARGE_BYTES_BODY
from yarl import URL

from turnstate.support.http import TIMEOUT, client_settings, httpx2_transport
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


BODY = "turnstate.body"
"""The extension under which a response holds its `Body`."""
Take = Callable[[bytes], bool]
"""Gets a chunk, and says whether it wants more."""


_IDLE_SECONDS = 5  # Servers such as uvicorn close an idle connection then.
_HEADER_BYTES, _MOST_HEADERS = 2**16, 1000
_TIMEOUT = aiohttp.ClientTimeout(total=None, connect=TIMEOUT.connect)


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
        """Close at once, as a server that has stalled would never answer a polite farewell."""
        self.abort()


class Connector(aiohttp.TCPConnector):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        require_parts("aiohttp", self, "_factory", "_loop", "_close")
        require_parts("aiohttp", ResponseHandler(self._loop), *_HANDLER_PARTS)
        self._factory = partial(Handler, loop=self._loop)  # type: ignore[assignment]

    async def connect(self, *args: Any, **kwargs: Any) -> Connection:
        """Connect, and raise errors which show that no byte of the request was sent."""
        try:
            return await super().connect(*args, **kwargs)
        except aiohttp.ClientHttpProxyError as error:
            raise httpx2.ProxyError(f"the proxy answered {error.status}") from None
        except BROKEN as error:
            cause = error.__cause__ or error
            words = str(cause) if isinstance(cause, OSError) else ""
            raise httpx2.ConnectError(words or type(cause).__name__) from None

    def close_now(self) -> None:
        """Close without the task that `close` needs, which an ending loop would complain of."""
        self._close()

    def __del__(self, *_: object) -> None:
        """Do nothing. In a forked child, aiohttp would unregister the parent's sockets."""


class _Pouring:
    def __init__(self, content: aiohttp.StreamReader, take: Take) -> None:
        self._content, self._take, self._taken = content, take, 0
        self.ended: asyncio.Future[bool] = asyncio.get_running_loop().create_future()

    def hand_over(self) -> None:
        content, ended = self._content, self.ended
        # Cancelling the reader ends it at once, so that nothing is taken after that.
        if ended.done():
            return
        try:
            self._taken += len(chunk := content.read_nowait())
            if chunk and not self._take(chunk):
                ended.set_result(False)
            elif content.at_eof():
                ended.set_result(True)
            elif chunk and self._taken < content.total_bytes:
                # A compressed body can go on and on, and other runs need their turns.
                ended.get_loop().call_soon(self.hand_over)
        except Exception as error:
            ended.set_exception(error)


class Body(httpx2.AsyncByteStream):
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            while chunk := await self._response.content.readany():
                yield chunk
        except BROKEN as error:
            if rest := self._before_the_break():
                yield rest
            raise httpx2.ReadError(type(error).__name__) from None

    async def pour(self, take: Take) -> bool:
        """Hand each chunk over from the socket's own callback, which spares waking a task."""
        connection, pouring = self._response.connection, _Pouring(self._response.content, take)
        handler = cast(Handler | None, connection and connection.protocol)
        if handler is not None:
            handler.on_news = pouring.hand_over
        try:
            pouring.hand_over()
            return await pouring.ended
        except BROKEN as error:
            take(self._before_the_break())
            raise httpx2.ReadError(type(error).__name__) from None
        finally:
            # A connection goes back to the pool with its body's last byte.
            if handler is not None and handler.on_news == pouring.hand_over:
                handler.on_news = None

    async def aclose(self) -> None:
        self._response.release()

    def _before_the_break(self) -> bytes:
        """Return the bytes that aiohttp held back when it raised. They may be the ending."""
        self._response.content.set_exception(None)  # type: ignore[arg-type]
        return self._response.content.read_nowait()


async def pour(response: httpx2.Response, take: Take) -> bool:
    """Hand over a body's chunks as they come. True if it was read to its end."""
    if isinstance(body := response.extensions.get(BODY), Body):
        return await body.pour(take)
    async for chunk in response.aiter_bytes():
        if not take(chunk):
            return False
    return True


class _Transport(httpx2.AsyncBaseTransport):
    def __init__(self, verify: ssl.SSLContext, proxy: httpx2.Proxy | None) -> None:
        self._connector = Connector(
            ssl=verify,
            limit=0,
            keepalive_timeout=_IDLE_SECONDS,
            resolver=aiohttp.ThreadedResolver(),
        )
        login = b":".join(proxy.raw_auth) if proxy and proxy.raw_auth else None
        # aiohttp renames it, and puts it on the tunnel or on the request. Its own is not UTF-8.
        self._for_proxy = {"Authorization": f"Basic {b64encode(login).decode()}"} if login else None
        self._session = partial(
            aiohttp.ClientSession,
            connector=self._connector,
            connector_owner=False,
            proxy=str(proxy.url) if proxy else None,
            cookie_jar=aiohttp.DummyCookieJar(),  # httpx2 keeps the cookies.
            timeout=_TIMEOUT,
            max_line_size=_HEADER_BYTES,
            max_field_size=_HEADER_BYTES,
            max_headers=_MOST_HEADERS,
        )

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        content = await request.aread()
        body = io.BytesIO(content) if len(content) > TOO_LARGE_BYTES_BODY else content or None
        try:
            # One that outlived the request would complain at exit, if its loop had just stopped.
            async with self._session() as session:
                response = await session.request(
                    request.method,
                    # httpx2 has put the URL's login into a header.
                    URL(str(request.url), encoded=True).with_user(None),
                    headers=((key.decode(), value.decode()) for key, value in request.headers.raw),
                    data=body,
                    allow_redirects=False,
                    proxy_headers=self._for_proxy,
                )
        # Their messages can hold the URL, and with it a key.
        except aiohttp.NonHttpUrlClientError:
            raise httpx2.UnsupportedProtocol("the URL's scheme is not http or https") from None
        except ValueError:
            raise httpx2.LocalProtocolError("the URL or a header is not valid") from None
        except BROKEN as error:
            raise httpx2.ReadError(type(error).__name__) from None
        stream = Body(response)
        # aiohttp has undone the compression.
        headers = [x for x in response.raw_headers if x[0].lower() != b"content-encoding"]
        more = {"reason_phrase": (response.reason or "").encode(errors="replace"), BODY: stream}
        return httpx2.Response(response.status, headers=headers, stream=stream, extensions=more)

    async def aclose(self) -> None:
        self._connector.close_now()


def _transport(verify: ssl.SSLContext, proxy: httpx2.Proxy | None) -> httpx2.AsyncBaseTransport:
    if proxy and proxy.url.scheme.startswith("socks"):  # aiohttp does not speak it.
        return httpx2_transport(verify, proxy)
    return _Transport(verify, proxy)


class AiohttpClient(httpx2.AsyncClient):
    """Belongs to the event loop that first uses it."""

    def __init__(self) -> None:
        headers = {"Accept-Encoding": "gzip, deflate"}
        super().__init__(**client_settings(_transport), headers=headers)
