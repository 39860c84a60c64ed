"""Put the messages of Vercel's AI SDK, AG-UI and LangChain into the shape of Chat Completions.

What is not known here is passed on as it is, for `items` to refuse. A tool's message gets a `state`
where the framework says how the call ended.
"""

import json
from collections.abc import Iterator
from contextlib import suppress

from turnstate.protocols.values import JSON, Object

WITHHELD = "withheld"
"""The state of a call that succeeded, and whose result the page was not shown."""

_PARTS_WITHOUT_CALLS = (
    *("text", "reasoning", "reasoning-file", "file", "custom", "source-url", "source-document"),
    *("step-start", "steering-message", "tool-approval-request", "tool-approval-response"),
)
_UI_STATES = {
    **dict.fromkeys(("input-available", "approval-requested", "approval-responded"), None),
    "output-available": "succeeded",
    "output-error": "failed",
    "output-denied": "denied",
}
_OUTPUT_TYPES = {
    **dict.fromkeys(("text", "json", "content"), "succeeded"),
    **dict.fromkeys(("error-text", "error-json"), "failed"),
    "execution-denied": "denied",
}
_LANGCHAIN_ROLES = {"human": "user", "ai": "assistant", "system": "system", "tool": "tool"}


def in_protocol_shape(item: Object) -> list[Object]:
    """Return the messages that an item stands for. One of the four protocols stands for itself."""
    if fields := _langchain_fields(item):
        return [_of_langchain(fields)]
    if item.get("role") in ("reasoning", "activity"):  # AG-UI's, for the page alone.
        return [item | {"role": "system", "content": "", "shown": item.get("content")}]
    if isinstance(item.get("parts"), list):
        return list(_of_vercel(item, "parts"))
    if item.keys() & {"toolCalls", "toolCallId"}:
        return [_of_ag_ui(item)]
    if isinstance(content := item.get("content"), list) and any(map(_is_vercels, content)):
        return list(_of_vercel(item, "content"))
    return [item]


def _asking(call_id: JSON, name: JSON, arguments: JSON) -> Object:
    function = {"name": name, "arguments": arguments}
    return {"role": "assistant", "tool_calls": [{"id": call_id, "function": function}]}


def _answer(call_id: JSON, state: str, value: JSON) -> Object:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return {"role": "tool", "tool_call_id": call_id, "content": text, "state": state}


def _is_vercels(part: JSON) -> bool:
    return isinstance(part, dict) and bool(part.keys() & {"toolCallId", "approvalId"})


def _of_vercel(message: Object, field: str) -> Iterator[Object]:
    """Read a `UIMessage`'s `parts`, or a `ModelMessage`'s `content`."""
    others, work = [], []
    for part in message[field]:
        kind = str(part.get("type")) if isinstance(part, dict) else ""
        if kind in _PARTS_WITHOUT_CALLS or kind.startswith("data-"):
            others.append(part | {"type": "text"})
        elif _is_vercels(part) and (found := _of_tool_part(part, kind)):
            work += found
        else:
            others.append(part)
    rest = {key: value for key, value in message.items() if key != field}
    if field == "parts" and rest.get("content"):
        yield rest
        rest = {"role": message.get("role")}
    # Vercel's tool message is only a wrapper around its results.
    yield rest | {"content": others} | ({"role": "system"} if rest.get("role") == "tool" else {})
    yield from work


def _of_tool_part(part: Object, kind: str) -> list[Object]:
    """Return the call and the result that a part holds, or nothing if it is not understood."""
    call_id, name, output = part.get("toolCallId"), part.get("toolName"), part.get("output")
    if (ui_state := str(part.get("state"))) in _UI_STATES:
        if kind.startswith("tool-"):
            name = kind.removeprefix("tool-")
        asked = _asking(call_id, name, part.get("input", part.get("rawInput")))
        state = _UI_STATES[ui_state]
        if state is None or part.get("preliminary"):
            return [asked]
        if state == "succeeded":
            return [asked, _answer(call_id, WITHHELD if output is None else state, output)]
        return [asked, _answer(call_id, state, part.get("errorText") or "")]
    if ui_state == "input-streaming":  # The model never finished asking.
        return [{"role": "assistant"}]
    if kind == "tool-call" and "input" in part:
        return [_asking(call_id, name, part["input"])]
    is_result = kind == "tool-result" and isinstance(output, dict)
    if is_result and (state := _OUTPUT_TYPES.get(str(part["output"].get("type")))):
        return [_answer(call_id, state, part["output"].get("value", ""))]
    return []


def _of_ag_ui(message: Object) -> Object:
    names = {"toolCalls": "tool_calls", "toolCallId": "tool_call_id"}
    renamed = {
        key if names.get(key) in message else names.get(key, key): value
        for key, value in message.items()
    }
    if message.get("role") != "tool":
        return renamed
    # That is how turnstate's endpoint tells of a result that is not for the page, and of an error.
    with suppress(ValueError, TypeError, RecursionError):
        told = json.loads(message.get("content", ""))
        if told is None:
            return renamed | {"state": WITHHELD}
        if isinstance(told, dict) and told.keys() == {"state", "error"} and told["error"]:
            return renamed | {"state": "failed"}
    return renamed


def _langchain_fields(item: Object) -> Object | None:
    """Unwrap a message of `dumpd`, `messages_to_dict` or `model_dump`."""
    kind, fields = item.get("type"), item
    if kind == "constructor" and isinstance(item.get("id"), list) and item["id"]:
        kind = str(item["id"][-1]).removesuffix("Message").lower()
        fields = item.get("kwargs", {})
    elif "content" not in item:
        fields = item.get("data", {})
    if "role" in item or str(kind) not in _LANGCHAIN_ROLES or not isinstance(fields, dict):
        return None
    outer = {key: value for key, value in item.items() if value is not fields}
    return outer | fields | {"type": kind} if "content" in fields else None


def _of_langchain(fields: Object) -> Object:
    message = fields | {"role": _LANGCHAIN_ROLES[fields["type"]]}
    del message["type"]
    if isinstance(calls := fields.get("tool_calls"), list):
        message["tool_calls"] = [
            {"id": x.get("id"), "function": {"name": x.get("name"), "arguments": x["args"]}}
            if isinstance(x, dict) and "args" in x
            else x
            for x in calls
        ]
        # The provider's own form of each call is kept beside LangChain's.
        ids = [x.get("id") for x in calls if isinstance(x, dict) and x.get("id")]
        for key in ("content", "additional_kwargs"):
            message[key] = _without_calls(fields.get(key), ids)
    message.pop("invalid_tool_calls", None)  # No tool is run for these.
    return message


def _without_calls(data: JSON, ids: list[JSON]) -> JSON:
    if isinstance(data, dict):
        return {key: _without_calls(value, ids) for key, value in data.items()}
    if isinstance(data, list):
        return [
            x for x in data if not (isinstance(x, dict) and x.get("call_id", x.get("id")) in ids)
        ]
    return data
