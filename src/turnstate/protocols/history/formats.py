"""Tell which protocol a history was written for."""

from collections.abc import Iterator, Sequence

from turnstate.protocols.values import Object

_BY_PART = {
    **dict.fromkeys(("tool_use", "tool_result", "image", "document"), "messages"),
    **dict.fromkeys(("server_tool_use", "redacted_thinking"), "messages"),
    **dict.fromkeys(("input_text", "output_text", "input_image", "input_file"), "responses"),
    **dict.fromkeys(("image_url", "input_audio"), "chat"),
}


def foreign_mark(history: Sequence[Object], protocol: str) -> str | None:
    """In words, the first thing in it that only other protocols have."""
    for place, item in enumerate(history):
        for what, protocols in _marks(item):
            if protocol not in protocols:
                return f"item {place} has {what}, as on {' and '.join(map(repr, protocols))}"
    return None


def _marks(item: Object) -> Iterator[tuple[str, Sequence[str]]]:
    if "role" not in item:
        yield f"the type {item.get('type')!r} and no role", ["responses"]
    if item.get("role") == "tool":
        yield "the role 'tool'", ["chat", "ollama"]
    if item.get("images"):
        yield "'images'", ["ollama"]
    for call in item.get("tool_calls") or ():
        is_object = isinstance(call.get("function", {}).get("arguments"), dict)
        form = "an object" if is_object else "text"
        yield f"'tool_calls' with arguments as {form}", ["ollama" if is_object else "chat"]
    for part in content if isinstance(content := item.get("content"), list) else ():
        if (kind := part.get("type")) in _BY_PART:
            yield f"a part of the type {kind!r}", [_BY_PART[kind]]
        elif kind == "text":
            yield "a part of the type 'text'", ["chat", "messages"]
        elif kind == "thinking" and "signature" in part:
            yield "a signed thinking block", ["messages"]
