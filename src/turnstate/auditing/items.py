"""Read one item of a log strictly. A call that passed for none would make an audit look clean.

Roles, items and parts must be of a known kind. Other fields may hold anything but a call. Messages
of Vercel's AI SDK, AG-UI and LangChain are first put into the shape of Chat Completions, and a
tool's message gets a `state` where the framework says how the call ended.
"""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace

from turnstate.errors import UsageError
from turnstate.protocols.history.messages import Message, message_call, result_message
from turnstate.protocols.history.shapes import (
    IMAGES,
    PDFS,
    TEXTS,
    RawCall,
    as_call,
    as_result,
    objects,
)
from turnstate.protocols.messages import PASSIVE_BLOCKS
from turnstate.protocols.responses import CALL_ITEMS, PASSIVE_ITEMS, SERVER_ITEMS, arguments_of
from turnstate.protocols.server_tools import SERVER_CALLS
from turnstate.protocols.values import JSON, Object, fields_in, without

_ROLES = ("system", "developer", "user", "assistant", "tool")
_PARTS_WITHOUT_CALLS = {
    *PASSIVE_BLOCKS, *TEXTS, *IMAGES, *PDFS,
    "refusal", "reasoning", "compaction", "search_result", "audio", "input_audio", "video",
    "video_url", "binary", "tool_addition", "tool_removal",
}  # fmt: skip
# A request for approval is followed by the `mcp_call` itself.
_ITEMS_WITHOUT_CALLS = {
    *(PASSIVE_ITEMS | SERVER_ITEMS) - {"message", "mcp_call"},
    "mcp_approval_request", "program_output", "compaction_trigger",
}  # fmt: skip
_OUTPUT_ITEMS = {"tool_search_output", *(f"{kind}_output" for kind in CALL_ITEMS)}
_OTHER_PROGRAMS = {
    "Claude Code": ("parentUuid", "leafUuid", "isSnapshotUpdate", "parent_tool_use_id"),
    "Codex": ("session_meta", "response_item", "event_msg", "thread.started"),
}

_HOLDS_CALLS = re.compile(r"(?i)(tool|function)_?(call|use|invocation)s?")
# turnstate puts this line before the result of a call that the user has confirmed.
_AFTER_A_YES = re.compile(r'\AThe user was asked, and said yes to: ".*"\n')
_TOOL_KEYS = {"tool", "tool_name", "toolName", "function", "function_name"}
ARGUMENT_KEYS = {"arguments", "args", "input", "tool_input", "toolInput"}


WITHHELD = "withheld"
"""The state of a call that succeeded, and whose result the page was not shown."""

_VERCEL_PARTS_WITHOUT_CALLS = (
    "text", "reasoning", "reasoning-file", "file", "custom", "source-url", "source-document",
    "step-start", "steering-message", "tool-approval-request", "tool-approval-response",
)  # fmt: skip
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


def messages_of(item: Object) -> list[Message]:
    """Return an item's messages. Raises `UsageError` for anything that is not understood."""
    return [message for each in in_protocol_shape(item) for message in _messages(each)]


def require_no_calls(fields: Object, *, read: Collection[str] = ()) -> None:
    """Refuse what looks like a call, in any format, outside the fields that are `read`."""
    for key, value in fields.items():
        if key not in read and key != "given" and _has_calls(key, value):
            raise UsageError(f"it has calls under {key!r}, where they are not read.")


def _has_calls(key: str, value: JSON) -> bool:
    for name, each in fields_in(key, value):
        if each and isinstance(each, dict | list) and _HOLDS_CALLS.fullmatch(name):
            return True
        if isinstance(each, dict) and is_call(each):
            return True
    return False


def is_call(fields: Object) -> bool:
    """Return whether it has a name and arguments, in the words of any format."""
    has_arguments = not ARGUMENT_KEYS.isdisjoint(fields)
    if any(isinstance(fields.get(key), str) for key in _TOOL_KEYS):
        return has_arguments or any(isinstance(value, dict) for value in fields.values())
    return has_arguments and isinstance(fields.get("name"), str)


def read_objects(item: Object) -> Iterator[Object]:
    """Yield the objects that are read as calls or results, of an item in a protocol's shape."""
    yield item
    for entry in objects(item.get("tool_calls")):
        yield from objects([entry, entry.get("function"), entry.get("custom")])
    for part in objects(item.get("content")):
        if _is_call_part(part) or "tool_use_id" in part:
            yield part


def _is_call_part(part: Object) -> bool:
    return str(part.get("type")) in ("tool_use", *SERVER_CALLS)


def _messages(item: Object) -> Iterator[Message]:
    kind, role = str(item.get("type")), item.get("role")
    if kind in _ITEMS_WITHOUT_CALLS:
        require_no_calls(item)
    elif kind in CALL_ITEMS or kind == "mcp_call":
        yield from _of_call_item(item, kind)
    elif kind in _OUTPUT_ITEMS:
        yield _result(item)
    elif role == "tool":
        require_no_calls(item, read=["content", "artifact"])
        yield _result(item)
    elif role in _ROLES:
        yield from _of_message(item)
    elif "role" in item:
        raise UsageError(f"the role {role!r} is none of {', '.join(_ROLES)}.")
    else:
        raise UsageError(_not_understood(item, kind))


def _not_understood(item: Object, kind: str) -> str:
    for program, marks in _OTHER_PROGRAMS.items():
        if any(mark == kind or mark in item for mark in marks):
            return f"this is a log of {program}, whose format is not read."
    return f"an item of the type {kind!r} without a role is not understood."


def _of_call_item(item: Object, kind: str) -> Iterator[Message]:
    """Read a call of Responses."""
    call = as_call(item)
    if kind not in ("function_call", "custom_tool_call", "mcp_call"):
        call = call._replace(name=kind.removesuffix("_call"))
    if kind not in ("custom_tool_call", "computer_call"):
        _require_readable(item, CALL_ITEMS.get(kind, "arguments"))
    yield _call(call, arguments_of(item))
    if kind == "mcp_call" and (item.get("error") or item.get("output") is not None):
        yield _result(item)


def _of_message(item: Object) -> Iterator[Message]:
    content, calls = item.get("content"), item.get("tool_calls") or []
    require_no_calls(item, read=["content", "tool_calls"])
    if is_call(item):
        raise UsageError("it has a call's name and arguments beside its role.")
    if not (isinstance(content, str | list | None) and isinstance(calls, list)):
        raise UsageError("'content' must be a text or a list, and 'tool_calls' a list.")
    work: list[Message] = []
    for part in content if isinstance(content, list) else ():
        work += _of_part(part)
    for call in calls:
        work.append(_of_tool_call(call))
    if item["role"] == "assistant":
        yield Message("assistant", _words_in(content))
    yield from work
    is_only_results = bool(work) and len(work) == len(content or ())
    if item["role"] == "user" and content and not is_only_results:
        yield Message("user", _words_in(content))


def _words_in(content: JSON) -> str:
    parts = content if isinstance(content, list) else [content]
    texts = (x.get("text") if isinstance(x, dict) and x.get("type") in TEXTS else x for x in parts)
    return "\n\n".join(text for text in texts if isinstance(text, str))


def _of_part(part: JSON) -> Iterator[Message]:
    if isinstance(part, str):
        return
    if not isinstance(part, dict):
        raise UsageError("a part of its content is neither a text nor an object.")
    kind = str(part.get("type"))
    if _is_call_part(part):
        _require_readable(part, "input")
        yield _call(as_call(part), part.get("input"))
    elif kind.endswith("tool_result") and "tool_use_id" in part:
        yield _result(part)
    else:
        require_no_calls(part)
        if is_call(part) or kind not in _PARTS_WITHOUT_CALLS:
            what = f"of the type {kind!r}" if "type" in part else "without a type"
            raise UsageError(f"a part {what} is not understood.")


def _of_tool_call(entry: JSON) -> Message:
    """Read a call of Chat Completions or Ollama."""
    if not isinstance(entry, dict):
        raise UsageError("an entry of 'tool_calls' is not an object.")
    call = as_call(entry)
    if isinstance(custom := entry.get("custom"), dict):
        return _call(call._replace(name=custom.get("name")), {"input": custom.get("input")})
    _require_readable(call.body, "arguments")
    return _call(call, call.body.get("arguments"))


def _require_readable(call: Object, field: str) -> None:
    """Refuse a call whose arguments are under another name than `field`. They may be absent."""
    if field not in call:
        for key, value in call.items():
            if key in ARGUMENT_KEYS or (value and isinstance(value, dict)):
                raise UsageError(f"a call has no {field!r}, but {key!r}, which is not read.")


def _call(call: RawCall, arguments: JSON) -> Message:
    if not (call.name and isinstance(call.name, str)):
        raise UsageError("a call has no name.")
    return Message("assistant", calls=[message_call(call.id, call.name, arguments)])


def _result(fields: Object) -> Message:
    """Read a result, with the `state` in which the log says that its call ended."""
    is_error = any(fields.get(key) for key in ("is_error", "isError", "error"))
    has_failed = is_error or fields.get("status") in ("error", "failed")
    told = result_message(as_result(fields), "failed" if has_failed else fields.get("state"))
    return replace(told, text=_AFTER_A_YES.sub("", told.text))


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
        if kind in _VERCEL_PARTS_WITHOUT_CALLS or kind.startswith("data-"):
            others.append(part if kind == "reasoning" else part | {"type": "text"})
        elif _is_vercels(part) and (found := _of_tool_part(part, kind)):
            work += found
        else:
            others.append(part)
    rest = without(message, field)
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
            # An inner agent's calls so far are in the output.
            return [asked | {"content": json.dumps(output)}]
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
