"""The item that answers each kind of call on Responses."""

from collections.abc import Callable

from turnstate.protocols.base import ToolResult
from turnstate.protocols.media import Media, Parts
from turnstate.protocols.values import JSON, Object

# A computer call can be answered with nothing but a screenshot, even when there is none.
_BLANK = Media(
    "image/png",
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg==",
)


def content(parts: Parts) -> JSON:
    if len(parts) == 1 and isinstance(parts[0], str):
        return parts[0]
    return list(map(_part, parts))


def _part(part: str | Media) -> Object:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    if part.is_image:
        return {"type": "input_image", "image_url": part.url, "detail": "auto"}
    return {"type": "input_file", "filename": part.filename, "file_data": part.url}


def _plain(result: ToolResult) -> Object:
    return {"call_id": result.call.id, "output": content(result.parts)}


def _shell(result: ToolResult) -> Object:
    entries = result.data
    if not (isinstance(entries, list) and entries and all(map(_is_shell_entry, entries))):
        stream = "stderr" if result.is_error else "stdout"
        entries = [{stream: result.text, "exit_code": int(result.is_error)}]
    output = [
        {
            "stdout": entry.get("stdout", ""),
            "stderr": entry.get("stderr", ""),
            "outcome": entry.get("outcome") or {"type": "exit", "exit_code": entry["exit_code"]},
        }
        for entry in entries
    ]
    limit = (result.call.arguments or {}).get("max_output_length")
    return {"call_id": result.call.id, "output": output} | (
        {"max_output_length": limit} if limit else {}
    )


def _is_shell_entry(entry: JSON) -> bool:
    return isinstance(entry, dict) and bool(entry.get("outcome") or "exit_code" in entry)


def _patch(result: ToolResult) -> Object:
    status = "failed" if result.is_error else "completed"
    return {"call_id": result.call.id, "status": status, "output": result.text}


def _screenshot(result: ToolResult) -> Media | None:
    return next((part for part in reversed(result.media) if part.is_image), None)


def _computer(result: ToolResult) -> Object:
    output = {"type": "computer_screenshot", "image_url": (_screenshot(result) or _BLANK).url}
    checks = (result.call.arguments or {}).get("pending_safety_checks")
    acknowledged = {"acknowledged_safety_checks": checks} if checks and result.was_approved else {}
    return {"call_id": result.call.id, "output": output} | acknowledged


def _tool_search(result: ToolResult) -> Object:
    tools = result.data if isinstance(result.data, list) else []
    return {"call_id": result.call.id, "execution": "client", "tools": tools}


def _approval(result: ToolResult) -> Object:
    reason = {"reason": result.text} if result.is_error else {}
    return {"approval_request_id": result.call.id, "approve": not result.is_error} | reason


_ANSWERS: dict[str, tuple[str, Callable[[ToolResult], Object]]] = {
    "function": ("function_call_output", _plain),
    "custom_tool_call": ("custom_tool_call_output", _plain),
    "shell_call": ("shell_call_output", _shell),
    "local_shell_call": ("local_shell_call_output", lambda r: {"id": r.call.id, "output": r.text}),
    "apply_patch_call": ("apply_patch_call_output", _patch),
    "computer_call": ("computer_call_output", _computer),
    "tool_search_call": ("tool_search_output", _tool_search),
    "mcp_approval_request": ("mcp_approval_response", _approval),
}


def result_items(results: list[ToolResult]) -> list[JSON]:
    items, notes = [], []
    for result in results:
        kind, fields = _ANSWERS[result.call.type]
        items.append({"type": kind} | fields(result) | result.call.echo)
        if result.call.type == "computer_call" and not _screenshot(result):
            note = f"The screenshot for {result.call.id} is a blank stand-in. {result.text}"
            notes.append({"role": "user", "content": note})
    return [*items, *notes]
