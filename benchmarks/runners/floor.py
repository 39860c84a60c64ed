"""`aiohttp` and `json.loads`, with no check of any kind."""

import json
from functools import cache
from typing import Any

import aiohttp

from benchmarks.runners import Function, Run, declaration

PACKAGE = "aiohttp"


@cache
def _client(url: str) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0))


def make(protocol: str, url: str, tool: Function) -> Run:
    path = "/v1/" + protocol + "/completions" * (protocol == "chat")
    fixed = {"model": "m", "stream": True, "tools": [declaration(protocol, tool)]}

    async def events(**body: Any) -> list[Any]:
        parsed, rest = [], b""
        async with _client(url).post(path, json=fixed | body) as response:
            while chunk := await response.content.readany():
                *lines, rest = (rest + chunk).split(b"\n")
                parsed += [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
        return parsed

    async def responses(prompt: str) -> str:
        history: list[Any] = [{"role": "user", "content": prompt}]
        while True:
            item = (await events(input=history))[-1]["response"]["output"][0]
            if item["type"] == "message":
                return str(item["content"][0]["text"])
            result = {"call_id": item["call_id"], "output": tool(**json.loads(item["arguments"]))}
            history += [item, {"type": "function_call_output", **result}]

    async def messages(prompt: str) -> str:
        history: list[Any] = [{"role": "user", "content": prompt}]
        while True:
            _, start, *deltas, _, _, _ = await events(messages=history, max_tokens=8192)
            if (block := start["content_block"])["type"] == "text":
                return "".join(x["delta"]["text"] for x in deltas)
            block["input"] = json.loads("".join(x["delta"]["partial_json"] for x in deltas))
            result = {"tool_use_id": block["id"], "content": tool(**block["input"])}
            history.append({"role": "assistant", "content": [block]})
            history.append({"role": "user", "content": [{"type": "tool_result", **result}]})

    async def chat(prompt: str) -> str:
        history: list[Any] = [{"role": "user", "content": prompt}]
        while True:
            _, *chunks, _, _ = await events(messages=history)
            deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
            if "content" in deltas[0]:
                return "".join(delta["content"] for delta in deltas)
            call, *pieces = (delta["tool_calls"][0] for delta in deltas)
            arguments = "".join(piece["function"]["arguments"] for piece in pieces)
            call["function"]["arguments"] = arguments
            result = {"tool_call_id": call["id"], "content": tool(**json.loads(arguments))}
            history += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", **result}]

    return {"responses": responses, "messages": messages, "chat": chat}[protocol]
