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
        content, connection = self._response.content, self._response.connection
        loop, taken = asyncio.get_running_loop(), 0
        ended: asyncio.Future[bool] = loop.create_future()

        def hand_over() -> None:
            nonlocal taken
            # Cancelling the reader ends it at once, so that nothing is taken after that.
            if ended.done():
                return
            try:
                taken += len(chunk := content.read_nowait())
                if chunk and not take(chunk):
                    ended.set_result(False)
                elif content.at_eof():
                    ended.set_result(True)
                elif chunk and taken < content.total_bytes:
                    # A compressed body can go on and on, and other runs need their turns.
                    loop.call_soon(hand_over)
            except Exception as error:
                ended.set_exception(error)

        handler = cast(Handler | None, connection and connection.protocol)
        if handler is not None:
            handler.on_news = hand_over
        try:
            hand_over()
            return await ended
        except BROKEN as error:
            take(self._before_the_break())
            raise httpx2.ReadError(type(error).__name__) from None
        finally:
            # A connection goes back to the pool with its body's last byte.
            if handler is not None and handler.on_news is hand_over:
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
