"""Change the parts of a history's items, in any protocol's JSON. The originals stay as they are."""

from collections.abc import Callable

from turnstate.protocols.values import JSON, Object

IMAGES = ("image", "image_url", "input_image")
PDFS = ("document", "file", "input_file")
_TEXTS = ("text", "input_text")


def changed(original: Object, changes: Object) -> Object:
    """Return the object with these fields, or the very same one if it has them already."""
    changes = {key: value for key, value in changes.items() if value != original.get(key)}
    return original | changes if changes else original


def without(original: Object, *fields: str) -> Object:
    return {key: value for key, value in original.items() if key not in fields}


def note_for(part: Object, text: str) -> Object:
    """Return a text part that can stand where this part does."""
    is_responses = str(part.get("type")).startswith("input_")
    return {"type": "input_text" if is_responses else "text", "text": text}


def with_parts(item: Object, change: Callable[[Object], Object | None]) -> Object:
    """Change each part of an item, also inside its results. None removes the part."""

    def new_part(part: JSON) -> JSON:
        if not isinstance(part, dict):
            return part
        return with_parts(part, change) if part.get("type") == "tool_result" else change(part)

    changes = {
        name: [part for part in map(new_part, item[name]) if part is not None]
        for name in ("content", "output")
        if isinstance(item.get(name), list)
    }
    return changed(item, changes)


def with_texts(item: Object, change: Callable[[str], str]) -> Object:
    """Change each text of an item, also inside its results."""
    changes: Object = {}
    for name in ("content", "output", "text"):
        if isinstance(value := item.get(name), str):
            changes[name] = change(value)
        elif isinstance(value, list):
            changes[name] = [with_texts(x, change) if isinstance(x, dict) else x for x in value]
    return changed(item, changes)


def user_words(item: Object) -> str:
    """Return what a user wrote in this item. A tool's result is no part of that."""
    if item.get("role") != "user":
        return ""
    if not isinstance(content := item.get("content"), list):
        return content if isinstance(content, str) else ""
    return "\n\n".join(part["text"] for part in content if _is_text(part))


def with_user_words(item: Object, words: str) -> Object:
    """Put these words in place of all that `user_words` finds."""
    if isinstance(item["content"], str):
        return item | {"content": words}
    first = next(filter(_is_text, item["content"]))
    kept = (part for part in item["content"] if part is first or not _is_text(part))
    return item | {"content": [part | {"text": words} if part is first else part for part in kept]}


def _is_text(part: JSON) -> bool:
    is_typed = isinstance(part, dict) and part.get("type") in _TEXTS
    return is_typed and isinstance(part.get("text"), str)
