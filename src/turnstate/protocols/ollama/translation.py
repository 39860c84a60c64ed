"""The native request that Ollama makes of a request to one of its /v1 endpoints.

Only what takes room in the prompt is kept: the messages and the tools.
"""

import json
from collections.abc import Iterator

from turnstate.protocols.base import present
from turnstate.protocols.values import JSON, Object


def as_native(protocol: str, body: Object) -> Object:
    system = body.get("instructions") or body.get("system")
    messages = [{"role": "system", "content": system}] if system else []
    messages += _MESSAGES[protocol](body)
    declared = (tool.get("function", tool) for tool in body.get("tools", ()))
    tools = [{"type": "function", "function": _function(tool)} for tool in declared]
    return {"model": body["model"], "messages": messages} | present(tools=tools)


def _function(tool: Object) -> Object:
    parameters = tool.get("parameters") or tool.get("input_schema")
    return present(
        name=tool.get("name"), description=tool.get("description"), parameters=parameters
    )


def _message(role: str, content: JSON, **more: JSON) -> Object:
    parts = [{"text": content}] if isinstance(content, str) else content or []
    text = "".join(part.get("text", "") for part in parts)
    images = [image for part in parts if (image := _image(part))]
    return {"role": role, "content": text} | present(images=images, **more)


def _image(part: Object) -> str | None:
    if part.get("type") == "image":
        return str(part["source"]["data"])
    url = part.get("image_url")
    return url and (url["url"] if isinstance(url, dict) else url).partition("base64,")[2]


def _call(call_id: JSON, name: str, arguments: JSON) -> Object:
    parsed = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    return {"id": call_id, "function": {"name": name, "arguments": parsed}}


def _from_chat(body: Object) -> Iterator[Object]:
    names: dict[str, str] = {}
    for message in body["messages"]:
        calls = [
            _call(call.get("id"), call["function"]["name"], call["function"].get("arguments"))
            for call in message.get("tool_calls") or ()
        ]
        names |= {call["id"]: call["function"]["name"] for call in calls}
        content, call_id = message.get("content"), message.get("tool_call_id")
        # Each part of a list becomes a message of its own.
        for part in [[part] for part in content] if isinstance(content, list) else [content]:
            yield _message(
                *(message["role"], part),
                thinking=message.get("reasoning"),
                tool_calls=calls,
                tool_call_id=call_id,
                tool_name=call_id and names.get(call_id),
            )


def _from_responses(body: Object) -> Iterator[Object]:
    messages: list[Object] = []
    thinking = None
    for item in body["input"]:
        kind = item.get("type", "message")
        if kind == "reasoning":
            thinking = item.get("encrypted_content")
            continue
        if kind == "function_call":
            if not (messages and messages[-1]["role"] == "assistant"):
                messages.append(_message("assistant", ""))
            call = _call(item.get("call_id"), item["name"], item.get("arguments"))
            messages[-1].setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            messages.append(_message("tool", item["output"], tool_call_id=item.get("call_id")))
        elif kind == "message":
            messages.append(_message(item["role"], item["content"]))
        if thinking and messages and messages[-1]["role"] == "assistant":
            messages[-1]["thinking"], thinking = thinking, None
    return iter(messages)


def _from_messages(body: Object) -> Iterator[Object]:
    for message in body["messages"]:
        blocks = message["content"] if isinstance(message["content"], list) else []
        for block in (block for block in blocks if block["type"] == "tool_result"):
            yield _message("tool", block.get("content"), tool_call_id=block["tool_use_id"])
        calls = [_call(x["id"], x["name"], x["input"]) for x in blocks if x["type"] == "tool_use"]
        thinking = "".join(block.get("thinking", "") for block in blocks)
        own = _message(message["role"], message["content"], tool_calls=calls, thinking=thinking)
        if own != {"role": message["role"], "content": ""}:
            yield own


_MESSAGES = {"chat": _from_chat, "responses": _from_responses, "messages": _from_messages}
