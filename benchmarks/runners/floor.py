"""`httpx2` and `json.loads`, with no check of any kind."""

import json
from typing import Any

import httpx2

from benchmarks.runners import Function, Run, declaration

PACKAGE = "httpx2"


def make(protocol: str, url: str, tool: Function) -> Run:
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=100)
    client = httpx2.AsyncClient(base_url=url, limits=limits, timeout=None, trust_env=False)
    fixed = {"model": "m", "stream": True, "tools": [declaration(protocol, tool)]}

    async def events(**body: Any) -> list[Any]:
        async with client.stream("POST", f"/v1/{protocol}", json=fixed | body) as response:
            return [
                json.loads(x[6:]) async for x in response.aiter_lines() if x.startswith("data:")
            ]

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

    return responses if protocol == "responses" else messages
