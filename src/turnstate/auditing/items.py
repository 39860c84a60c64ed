"""Read one item of a log strictly. A call that passed for none would make an audit look clean.

Roles, items and parts must be of a known kind. Other fields may hold anything but a call.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace

from turnstate.auditing.frameworks import in_protocol_shape
from turnstate.errors import UsageError
from turnstate.protocols.history.message import Message
from turnstate.protocols.history.reading import messages_in
from turnstate.protocols.messages.reader import PASSIVE_BLOCKS, SERVER_CALLS
from turnstate.protocols.responses.reader import CALL_ITEMS, PASSIVE_ITEMS, SERVER_ITEMS
from turnstate.protocols.values import JSON, Object

_ROLES = ("system", "developer", "user", "assistant", "tool")
_PARTS_WITHOUT_CALLS = {
    *PASSIVE_BLOCKS,
    *("input_text", "output_text", "refusal", "reasoning", "compaction", "search_result"),
    *("image", "image_url", "input_image", "audio", "input_audio", "video", "video_url"),
    *("document", "file", "input_file", "binary", "tool_addition", "tool_removal"),
}
# A request for approval is followed by the `mcp_call` itself.
_ITEMS_WITHOUT_CALLS = {
    *(PASSIVE_ITEMS | SERVER_ITEMS) - {"message", "mcp_call"},
    *("mcp_approval_request", "program_output", "compaction_trigger"),
}
_OUTPUT_ITEMS = {"tool_search_output", *(f"{kind}_output" for kind in CALL_ITEMS)}
_OTHER_PROGRAMS = {
    "Claude Code": ("parentUuid", "leafUuid", "isSnapshotUpdate", "parent_tool_use_id"),
    "Codex": ("session_meta", "response_item", "event_msg", "thread.started"),
}

_HOLDS_CALLS = re.compile(r"(?i)(tool|function)_?(call|use|invocation)s?")
_TOOL_KEYS = {"tool", "tool_name", "toolName", "function", "function_name"}
_ARGUMENT_KEYS = {"arguments", "args", "input", "tool_input", "toolInput"}
_WORD = re.compile(r"[\w.-]+")
_CALL_AS_TEXT = re.compile(
    r"""(?:<function=|<invoke name="|\[TOOL_CALLS\]|["']name\\?["']\s*:\s*\\?["'])([\w.-]+)"""
)


def messages_of(item: Object) -> list[Message]:
    """Raises `UsageError` for anything that is not understood."""
    return [message for each in in_protocol_shape(item) for message in _messages(each)]


def require_no_calls(fields: Object, *, read: Collection[str] = ()) -> None:
    """Refuse what looks like a call, in any format, outside the fields that are `read`."""
    for key, value in fields.items():
        if key not in read and key != "given" and _has_calls(key, value):
            raise UsageError(f"it has calls under {key!r}, where they are not read.")


def _has_calls(key: str, value: JSON) -> bool:
    for name, each in _fields_in(key, value):
        if each and isinstance(each, dict | list) and _HOLDS_CALLS.fullmatch(name):
            return True
        if isinstance(each, dict) and is_call(each):
            return True
    return False


def _fields_in(key: str, value: JSON) -> Iterator[tuple[str, JSON]]:
    """Yield a value and all inside it, each with its key. A list's elements have none."""
    unseen = [(key, value)]
    while unseen:
        key, value = unseen.pop()
        yield key, value
        if isinstance(value, list):
            unseen += (("", each) for each in value)
        elif isinstance(value, dict):
            unseen += value.items()


def is_call(fields: Object) -> bool:
    """Whether it has a name and arguments, in the words of any format."""
    has_arguments = not _ARGUMENT_KEYS.isdisjoint(fields)
    if any(isinstance(fields.get(key), str) for key in _TOOL_KEYS):
        return has_arguments or any(isinstance(value, dict) for value in fields.values())
    return has_arguments and isinstance(fields.get("name"), str)


def names_in(item: Object) -> Iterator[str]:
    """Yield each word that may name a tool: a field's whole value, or one in a call's markup."""
    for key, value in _fields_in("", item):
        if isinstance(value, str) and key not in ("type", "role"):
            yield from [value] if _WORD.fullmatch(value) else _CALL_AS_TEXT.findall(value)


def _messages(item: Object) -> Iterator[Message]:
    kind, role = str(item.get("type")), item.get("role")
    if kind in _ITEMS_WITHOUT_CALLS:
        require_no_calls(item)
    elif kind in CALL_ITEMS or kind == "mcp_call":
        yield from _of_call_item(item, kind)
    elif kind in _OUTPUT_ITEMS:
        call_id = item.get("call_id") or item.get("id")
        yield from _result(item, call_id, item.get("output"))
    elif role == "tool":
        require_no_calls(item, read=["content", "artifact"])
        yield from _result(item, item.get("tool_call_id"), item.get("content"))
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
    call_id = item.get("call_id") or item.get("id")
    field = CALL_ITEMS.get(kind, "arguments")
    is_named = kind in ("function_call", "custom_tool_call", "mcp_call")
    name = item.get("name") if is_named else kind.removesuffix("_call")
    if kind == "custom_tool_call":
        yield from _call(call_id, name, {"input": item.get(field)})
    elif kind == "computer_call":
        yield from _call(call_id, name, {"actions": item.get("actions") or [item.get(field)]})
    else:
        yield from _call(call_id, name, _arguments_in(item, field))
    if kind == "mcp_call" and (item.get("error") or item.get("output") is not None):
        yield from _result(item, call_id, item.get("output"))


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
        work += _of_tool_call(call)
    if item["role"] == "assistant":
        yield Message("assistant")
    yield from work
    is_only_results = bool(work) and len(work) == len(content or ())
    if item["role"] == "user" and content and not is_only_results:
        yield Message("user")


def _of_part(part: JSON) -> Iterator[Message]:
    if isinstance(part, str):
        return
    if not isinstance(part, dict):
        raise UsageError("a part of its content is neither a text nor an object.")
    kind = str(part.get("type"))
    if kind == "tool_use" or kind in SERVER_CALLS:
        yield from _call(part.get("id"), part.get("name"), _arguments_in(part, "input"))
    elif kind.endswith("tool_result") and "tool_use_id" in part:
        yield from _result(part, part["tool_use_id"], part.get("content"))
    else:
        require_no_calls(part)
        if is_call(part) or kind not in _PARTS_WITHOUT_CALLS:
            what = f"of the type {kind!r}" if "type" in part else "without a type"
            raise UsageError(f"a part {what} is not understood.")


def _of_tool_call(call: JSON) -> Iterator[Message]:
    """Read a call of Chat Completions or Ollama."""
    if not isinstance(call, dict):
        raise UsageError("an entry of 'tool_calls' is not an object.")
    if isinstance(custom := call.get("custom"), dict):
        return _call(call.get("id"), custom.get("name"), {"input": custom.get("input")})
    function = call["function"] if isinstance(call.get("function"), dict) else call
    return _call(call.get("id"), function.get("name"), _arguments_in(function, "arguments"))


def _arguments_in(call: Object, field: str) -> JSON:
    """Return a call's arguments. They may be absent, but not under a name that is not read."""
    if field not in call:
        for key, value in call.items():
            if key in _ARGUMENT_KEYS or (value and isinstance(value, dict)):
                raise UsageError(f"a call has no {field!r}, but {key!r}, which is not read.")
    return call.get(field)


def _call(call_id: JSON, name: JSON, arguments: JSON) -> Iterator[Message]:
    if not (name and isinstance(name, str)):
        raise UsageError("a call has no name.")
    return messages_in({"call_id": call_id, "name": name, "arguments": arguments})


def _result(fields: Object, call_id: JSON, content: JSON) -> Iterator[Message]:
    """Read a result, with the `state` in which the log says that its call ended."""
    is_error = any(fields.get(key) for key in ("is_error", "isError", "error"))
    has_failed = is_error or fields.get("status") in ("error", "failed")
    state = "failed" if has_failed else fields.get("state")
    told = {"role": "tool", "tool_call_id": call_id, "tool_name": fields.get("tool_name")}
    for message in messages_in(told | {"content": content}):
        yield replace(message, calls=[replace(message.calls[0], state=state)])
