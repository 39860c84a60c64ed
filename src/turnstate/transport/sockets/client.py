"""The default HTTP client: httpx2's interface, which the SDKs take, over aiohttp's connections.

The SDKs have such a client too. It reports a request that was lost as one that never connected,
drops the bytes that came just before a cut, and stops at 100 connections.
"""

import io
import ssl
from base64 import b64encode
from functools import partial

import aiohttp
import httpx2
from aiohttp.payload import TOO_LARGE_BYTES_BODY
from yarl import URL

from turnstate.support.http import TIMEOUT, client_settings, httpx2_transport
from turnstate.transport.sockets.body import BODY, Body
from turnstate.transport.sockets.connector import BROKEN, Connector

_IDLE_SECONDS = 5  # Servers such as uvicorn close an idle connection then.
_HEADER_BYTES, _MOST_HEADERS = 2**16, 1000
_TIMEOUT = aiohttp.ClientTimeout(total=None, connect=TIMEOUT.connect)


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
        return httpx2.Response(
            response.status,
            # aiohttp has undone the compression.
            headers=[x for x in response.raw_headers if x[0].lower() != b"content-encoding"],
            stream=stream,
            extensions={
                "reason_phrase": (response.reason or "").encode(errors="replace"),
                BODY: stream,
            },
        )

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
