"""Servers on loopback that answer with the very bytes that they are given."""

import asyncio
from contextlib import asynccontextmanager, suppress

from turnstate.testing import say
from turnstate.testing.wire import MessagesWire, Turn

ANSWER = b"".join(MessagesWire().render(say("Hello there."), Turn(1, 1, 1)).frames)
HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n"
CHUNKED = HEAD + b"transfer-encoding: chunked\r\n\r\n%x\r\n" % len(ANSWER)
WHOLE = CHUNKED + ANSWER + b"\r\n0\r\n\r\n"
# Only the proxy is ever asked for it, and that answers from loopback.
FAR_HOST = "model.invalid"


async def read_request(reader):
    head = await reader.readuntil(b"\r\n\r\n")
    length = head.lower().partition(b"content-length: ")[2].partition(b"\r")[0]
    return head + await reader.readexactly(int(length or 0))


@asynccontextmanager
async def serving(handle, tls=None):
    async def guarded(reader, writer):
        with suppress(OSError, asyncio.IncompleteReadError):
            await handle(reader, writer)
        writer.close()

    async with await asyncio.start_server(guarded, "127.0.0.1", 0, ssl=tls, backlog=500) as server:
        yield server.sockets[0].getsockname()[1]


def answering(response, seen=None):
    async def handle(reader, writer):
        request = await read_request(reader)
        if seen is not None:
            seen.append(request)
        writer.write(response)

    return handle
