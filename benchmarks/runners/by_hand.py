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

    async def chat(prompt: str) -> str:
        history: list[Any] = [{"role": "user", "content": prompt}]
        while True:
            # This SDK's helper for Chat takes only strict tools, so people add the deltas up.
            stream = await gpt.chat.completions.create(
                model="m", messages=history, tools=tools, stream=True
            )
            text, calls = [], dict[int, Any]()
            async for chunk in stream:
                for delta in (choice.delta for choice in chunk.choices):
                    text.append(delta.content or "")
                    for piece in delta.tool_calls or ():
                        assert piece.function
                        function = {"name": piece.function.name, "arguments": ""}
                        new = {"id": piece.id, "type": "function", "function": function}
                        call = calls.setdefault(piece.index, new)
                        call["function"]["arguments"] += piece.function.arguments
            if not calls:
                return "".join(text)
            history.append({"role": "assistant", "tool_calls": list(calls.values())})
            for call in calls.values():
                result = tool(**json.loads(call["function"]["arguments"]))
                history.append({"role": "tool", "tool_call_id": call["id"], "content": result})

    return {"responses": responses, "messages": messages, "chat": chat}[protocol]
