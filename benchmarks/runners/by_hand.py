"""The usual loop on each SDK's stream helper: run the calls if there are any, or else answer."""

import json
from typing import Any

import anthropic
import openai

from benchmarks.runners import Function, Run, declaration

PACKAGE = "openai"


def make(protocol: str, url: str, tool: Function) -> Run:
    tools = [declaration(protocol, tool)]
    gpt = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="k")
    claude = anthropic.AsyncAnthropic(base_url=url, api_key="k")

    async def responses(prompt: str) -> str:
        history: list[Any] = [{"role": "user", "content": prompt}]
        while True:
            async with gpt.responses.stream(model="m", input=history, tools=tools) as stream:
                response = await stream.get_final_response()
            if not (calls := [item for item in response.output if item.type == "function_call"]):
                return response.output_text
            history += [item.model_dump(exclude_none=True) for item in response.output]
            for call in calls:
                result = {"call_id": call.call_id, "output": tool(**json.loads(call.arguments))}
                history.append({"type": "function_call_output", **result})

    async def messages(prompt: str) -> str:
        history: list[Any] = [{"role": "user", "content": prompt}]
        while True:
            request = claude.messages.stream(
                model="m", messages=history, tools=tools, max_tokens=8192
            )
            async with request as stream:
                message = await stream.get_final_message()
            if message.stop_reason != "tool_use":
                return "".join(block.text for block in message.content if block.type == "text")
            results = [
                {"type": "tool_result", "tool_use_id": block.id, "content": tool(**block.input)}
                for block in message.content
                if block.type == "tool_use"
            ]
            blocks = [block.model_dump(exclude_none=True) for block in message.content]
            history += [
                {"role": "assistant", "content": blocks},
                {"role": "user", "content": results},
            ]

    return responses if protocol == "responses" else messages
