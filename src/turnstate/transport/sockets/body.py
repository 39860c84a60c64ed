"""Read a response's body from one of our own connections."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import cast

import aiohttp
import httpx2

from turnstate.transport.sockets.connector import BROKEN, Handler

BODY = "turnstate.body"
"""The extension under which a response holds its `Body`."""
Take = Callable[[bytes], bool]
"""Gets a chunk, and says whether it wants more."""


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
        """The socket's own callback hands each chunk over, which spares waking a task for it."""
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
        """aiohttp raises before it has handed over what had arrived, which may be the ending."""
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
