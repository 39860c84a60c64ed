"""A model in a process of its own. The prompt says what it is to do."""

import asyncio
import random
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

from benchmarks.wire import FULL_WIRES, in_small_deltas
from benchmarks.workloads import WORD, Job
from turnstate.testing import call, say
from turnstate.testing.wire import Turn

_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_RESULT = {
    "responses": b'"function_call_output"',
    "messages": b'"tool_result"',
    "chat": b'"tool_call_id"',
}


@cache
def _chunks(protocol: str, job: Job, results: int, earlier_turns: int, tokens: int) -> list[bytes]:
    """One HTTP chunk for each event, as providers send them."""
    step = say(job.answer)
    if results < job.turns - 1:
        step = call("lookup", number=results, size=job.result_size, note="x" * job.argument_size)
        step += say(job.answer * bool(job.pause_ms))
    rendered = FULL_WIRES[protocol].render(
        step, Turn(earlier_turns + results + 1, 10 + results + tokens, 10)
    )
    is_long = job.argument_size or results >= job.turns - 1
    frames = in_small_deltas(rendered.frames, len(WORD)) if is_long else rendered.frames
    return [b"%x\r\n%s\r\n" % (len(frame), frame) for frame in [*frames, b""]]


async def _pace(writer: asyncio.StreamWriter, chunks: list[bytes], seconds: float) -> None:
    # Real streams are not in step, and a client handles deltas that come together more cheaply.
    due = time.monotonic() + random.random() * seconds
    for chunk in chunks:
        await asyncio.sleep((due := due + seconds) - time.monotonic())
        writer.write(chunk)


async def _serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(asyncio.IncompleteReadError, OSError):
        while True:
            head = await reader.readuntil(b"\r\n\r\n")
            length = re.search(rb"(?i)content-length: (\d+)", head)
            body = await reader.readexactly(int(length[1]) if length else 0)
            if head.startswith(b"GET"):  # turnstate asks once whether this is Ollama.
                writer.write(b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n")
                continue
            protocol = next(name for name in _RESULT if f"/v1/{name}".encode() in head)
            job = Job.in_request(body)
            earlier, _, latest = body.rpartition(job.prompt.encode())
            earlier_turns = earlier.count(job.prompt.encode()) * job.turns
            tokens = round(len(earlier) // 4, -4)  # Of the earlier messages, roughly.
            chunks = _chunks(protocol, job, latest.count(_RESULT[protocol]), earlier_turns, tokens)
            if job.pace_ms:
                await _pace(writer, [_HEAD, *chunks], job.pace_ms / 1000)
                continue
            if job.pause_ms:
                writer.write(_HEAD + b"".join(chunks[:-3]))
                await asyncio.sleep(job.pause_ms / 1000)
            writer.write(b"".join(chunks[-3:] if job.pause_ms else [_HEAD, *chunks]))


async def _main(descriptor: int) -> None:
    server = await asyncio.start_server(_serve, sock=socket.socket(fileno=descriptor), backlog=4096)
    await server.serve_forever()


@contextmanager
def instant_model() -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        command = [sys.executable, "-m", "benchmarks.server", str(listener.fileno())]
        process = subprocess.Popen(command, pass_fds=[listener.fileno()])
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()
            process.wait()


if __name__ == "__main__":
    asyncio.run(_main(int(sys.argv[1])))
