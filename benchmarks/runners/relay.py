"""Starlette, `aiohttp` and `json`. It passes each delta on, and keeps and checks nothing."""

import json
from collections.abc import AsyncIterator
from functools import cache
from typing import Any

import aiohttp
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from benchmarks.runners import Function

PACKAGE = "starlette"


def make_app(url: str, tool: Function, store: str) -> Starlette:
    client = cache(lambda: aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)))

    async def frames(history: list[Any], kind: str, id_field: str) -> AsyncIterator[str]:
        body, rest = {"model": "m", "stream": True, "messages": history}, b""
        async with client().post("/v1/chat/completions", json=body) as response:
            while chunk := await response.content.readany():
                *lines, rest = (rest + chunk).split(b"\n")
                for line in lines:
                    choices = line.startswith(b"data: {") and json.loads(line[6:])["choices"]
                    if choices and (text := choices[0]["delta"].get("content")):
                        event = {"type": kind, id_field: "a", "delta": text}
                        yield f"data: {json.dumps(event)}\n\n"

    async def vercel(request: Request) -> Response:
        messages = (await request.json())["messages"]
        history = [{"role": x["role"], "content": x["parts"][0]["text"]} for x in messages]
        return StreamingResponse(frames(history, "text-delta", "id"))

    async def ag_ui(request: Request) -> Response:
        messages = (await request.json())["messages"]
        history = [{"role": x["role"], "content": x["content"]} for x in messages]
        return StreamingResponse(frames(history, "TEXT_MESSAGE_CONTENT", "messageId"))

    routes = {"/vercel/": vercel, "/ag-ui/": ag_ui}
    return Starlette(routes=[Route(path, x, methods=["POST"]) for path, x in routes.items()])
