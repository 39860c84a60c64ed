"""Chat pages on uvicorn, through both endpoints: what they cost, and how many one core serves."""

import asyncio
import itertools
import os
import random
import re
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import aiohttp

from benchmarks.contenders import ENVIRONMENT, print_table, python_for
from benchmarks.server import instant_model
from benchmarks.workloads import PACE_MS, Job

RUNNERS = {"ours": "turnstate", "pydantic_ai": "pydantic-ai", "relay": "A bare relay"}
ENDPOINTS = "vercel", "ag-ui"
_PACED, _SHORT = Job(deltas=250, pace_ms=PACE_MS), Job(deltas=75)
_PACED_SECONDS = _PACED.deltas * PACE_MS / 1000
_PAGES, _ROUNDS, _MESSAGES, _SAMPLE = 100, 3, 300, 5
_LADDER = (25, 50, 75, 100, 150, 200, 250, 300, 400, 500, 600, 800)
_MOST_DELAY_SECONDS = 0.5
_DELTA = re.compile(rb'"delta": ?"([word]+)"')
_MESSAGE_ID = re.compile(rb'"messageId": ?"([^"]+)"')
_numbers = itertools.count()


class Page:
    """One chat. Like the protocols' own clients, it sends the whole history with each message."""

    def __init__(self, client: aiohttp.ClientSession, endpoint: str) -> None:
        self._client, self._endpoint = client, endpoint
        self._id, self._history = f"chat-{next(_numbers)}", list[Any]()

    async def send(self, job: Job) -> None:
        self._add("user", f"{job.prompt} ".ljust(100, "m"))
        body: dict[str, Any] = {"id": self._id, "trigger": "submit-message"}
        if self._endpoint == "ag-ui":
            body = {"threadId": self._id, "runId": "r", "state": {}, "forwardedProps": {}}
            body |= {"tools": [], "context": []}
        body["messages"] = self._history
        async with self._client.post(f"/{self._endpoint}/", json=body) as response:
            stream = await response.read()
        answer, named = b"".join(_DELTA.findall(stream)).decode(), _MESSAGE_ID.search(stream)
        assert answer == job.answer, "a wrong answer"
        self._add("assistant", answer, named[1].decode() if named else "")

    def _add(self, role: str, text: str, given_id: str = "") -> None:
        parts = {"parts": [{"type": "text", "text": text}]}
        content = parts if self._endpoint == "vercel" else {"content": text}
        self._history.append({"id": given_id or f"m{len(self._history)}", "role": role, **content})


@contextmanager
def chat_app(name: str, model_url: str) -> Iterator[str]:
    """Start a server on the first core, which it has to itself, and yield its address."""
    with (
        socket.create_server(("127.0.0.1", 0), backlog=4096) as listener,
        tempfile.TemporaryDirectory() as folder,
    ):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        given = [name, model_url, str(Path(folder, "runs.db")), str(listener.fileno())]
        command = [python_for(name), "-W", "ignore", "-m", "benchmarks.chat_apps", *given]
        process = subprocess.Popen(command, pass_fds=[listener.fileno()], env=ENVIRONMENT)
        os.sched_setaffinity(process.pid, {0})
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()
            process.wait()


def _client(url: str) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0))


async def _cpu(client: aiohttp.ClientSession) -> float:
    async with client.get("/cpu") as response:
        return float(await response.json())


async def _paced(client: aiohttp.ClientSession, endpoint: str, pages: int) -> list[float]:
    """Have pages begin within one answer's time. Return by how many seconds each ends late."""

    async def delay() -> float:
        await asyncio.sleep(random.random() * _PACED_SECONDS)
        page, delays = Page(client, endpoint), []
        for _ in range(2):  # So that all pages stream at once for a while.
            began = time.monotonic()
            await page.send(_PACED)
            delays.append(time.monotonic() - began - _PACED_SECONDS)
        return max(delays)

    return await asyncio.gather(*(delay() for _ in range(pages)))


async def microseconds_per_delta(url: str, endpoint: str) -> float:
    async with _client(url) as client:
        await Page(client, endpoint).send(_SHORT)
        began = await _cpu(client)
        await asyncio.gather(*(Page(client, endpoint).send(_PACED) for _ in range(_PAGES)))
        return 1e6 * (await _cpu(client) - began) / (_PAGES * _PACED.deltas)


async def milliseconds_per_message(url: str, endpoint: str) -> tuple[float, float]:
    """Return the median around message 5, and around message 300."""
    async with _client(url) as client:
        await Page(client, endpoint).send(_SHORT)
        page, times = Page(client, endpoint), []
        for _ in range(_MESSAGES + _SAMPLE // 2):
            began = await _cpu(client)
            await page.send(_SHORT)
            times.append(1000 * (await _cpu(client) - began))
    return median(times[2 : 2 + _SAMPLE]), median(times[-_SAMPLE:])


async def _pages_served(url: str) -> int:
    async with _client(url) as client:
        for served, pages in itertools.pairwise((0, *_LADDER)):
            delays = sorted(await _paced(client, "vercel", pages))
            if delays[pages * 95 // 100] > _MOST_DELAY_SECONDS:
                return served
    return _LADDER[-1]


def _row(urls: dict[str, str], name: str, deltas: dict[tuple[str, str], list[float]]) -> list[str]:
    early, late = zip(
        *(asyncio.run(milliseconds_per_message(urls[name], x)) for x in ENDPOINTS), strict=True
    )
    per_delta = [median(deltas[name, endpoint]) for endpoint in ENDPOINTS]
    cells = [" / ".join(f"{x:.3g}" for x in pair) for pair in (per_delta, early, late)]
    return [RUNNERS[name], str(asyncio.run(_pages_served(urls[name]))), *cells]


def main() -> None:
    cores = os.sched_getaffinity(0)
    with ExitStack() as stack:
        os.sched_setaffinity(0, cores - {0} or cores)
        stack.callback(os.sched_setaffinity, 0, cores)
        model_url = stack.enter_context(instant_model())
        urls = {name: stack.enter_context(chat_app(name, model_url)) for name in RUNNERS}
        deltas = {pair: list[float]() for pair in itertools.product(RUNNERS, ENDPOINTS)}
        for _, (name, endpoint) in itertools.product(range(_ROUNDS), deltas):
            deltas[name, endpoint].append(asyncio.run(microseconds_per_delta(urls[name], endpoint)))
        rows = [_row(urls, name, deltas) for name in RUNNERS]
    heads = ["Pages on one core", "µs per paced delta", "ms for message 5", "ms for message 300"]
    print_table("Pages", ["Server", *heads], rows)
