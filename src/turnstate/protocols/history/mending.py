"""Mend a history on its way out, where a server would reject it. The journal keeps the original."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence

from turnstate.protocols.base import Protocol
from turnstate.protocols.values import JSON, Object

CHANNEL_MARK = "<|"
CACHE_MARK = {"cache_control": {"type": "ephemeral"}}

_ILLEGAL = re.compile(r"[^a-zA-Z0-9_-]")
_LONGEST_NAME = 64
_REASONING = ("thinking", "redacted_thinking")
_NOTHING = "(Nothing.)"
_TURN_AFTER_RESULTS = {"role": "assistant", "content": "I have the results."}


class Mender:
    """It reads a history as that grows, and an item that is sound stays the same object."""

    def __init__(self, protocol: Protocol) -> None:
        self._protocol = protocol
        self._items: list[JSON] = []
        self._read = 0
        self._uses: Counter[str] = Counter()
        self._sent_as: dict[str, str] = {}
        """By the id of a call, that of the latest one as it is sent, if it differs."""

    def copy(self) -> "Mender":
        other = Mender(self._protocol)
        other._items, other._read = list(self._items), self._read
        other._uses, other._sent_as = self._uses.copy(), dict(self._sent_as)
        return other

    def mended(self, history: Sequence[Object]) -> list[JSON]:
        items, needs_turn = self._items, self._protocol.needs_turn_after_results
        for item in history[self._read :]:
            if (
                needs_turn
                and item.get("role") == "user"
                and items
                and items[-1].get("role") == "tool"
            ):
                items.append(_TURN_AFTER_RESULTS)
            items.append(self._item(item))
        self._read = len(history)
        return items

    def _item(self, item: Object) -> Object:
        """No two protocols use one shape differently."""
        changes: Object = {}
        if (kind := item.get("type")) == "function_call":
            changes = {
                "call_id": self._new_id(item.get("call_id")),
                "name": _legal(item.get("name")),
            }
        elif kind == "function_call_output":
            changes = {"call_id": self._known_id(item.get("call_id"))}
        elif "tool_call_id" in item:
            changes = {"tool_call_id": self._known_id(item["tool_call_id"])}
        elif item.get("tool_calls"):
            changes = {"tool_calls": list(map(self._entry, item["tool_calls"]))}
        for name in ("content", "output"):
            if isinstance(parts := item.get(name), list) and (item.get("role") or changes):
                changes[name] = self._parts(parts)
        if self._protocol.name == "messages" and not _has_content(
            changes.get("content", item.get("content"))
        ):
            changes["content"] = _NOTHING
        return _changed(item, changes)

    def _entry(self, entry: Object) -> Object:
        changes = {"id": self._new_id(entry.get("id"))}
        if isinstance(function := entry.get("function"), dict):
            changes["function"] = _changed(function, {"name": _legal(function.get("name"))})
        return _changed(entry, changes)

    def _parts(self, parts: list[JSON]) -> list[JSON]:
        mended = [self._part(part) if isinstance(part, dict) else part for part in parts]
        is_picky = self._protocol.name == "messages"
        return [part for part in mended if not _is_blank(part)] if is_picky else mended

    def _part(self, part: Object) -> Object:
        if (kind := part.get("type")) == "tool_use":
            call_id = self._new_id(part.get("id"), is_picky=True)
            return _changed(part, {"id": call_id, "name": _legal(part.get("name"))})
        if kind == "tool_result":
            changes = {"tool_use_id": self._known_id(part.get("tool_use_id"))}
            if isinstance(part.get("content"), list):
                changes["content"] = self._parts(part["content"])
            return _changed(part, changes)
        data = _image_in(part) if kind in ("image", "image_url", "input_image") else None
        if data and (limit := self._protocol.image_limit.passed_by(data)):
            note = f"[Left out: an image that is over the server's limit of {limit}.]"
            return {"type": "input_text" if kind == "input_image" else "text", "text": note}
        return part

    def _new_id(self, given: JSON, *, is_picky: bool = False) -> JSON:
        if not isinstance(given, str):
            return given
        self._uses[given] += 1
        if self._uses[given] > 1 or (is_picky and _ILLEGAL.search(given)):
            # Mistral takes only nine letters and digits.
            self._sent_as[given] = _digest(f"{given} {self._uses[given]}")[:9]
        return self._known_id(given)

    def _known_id(self, given: JSON) -> JSON:
        return self._sent_as.get(given, given) if isinstance(given, str) else given


def _changed(original: Object, changes: Object) -> Object:
    changes = {key: value for key, value in changes.items() if value != original.get(key)}
    return original | changes if changes else original


def _legal(name: JSON) -> str:
    return _ILLEGAL.sub("_", str(name or "").partition(CHANNEL_MARK)[0])[:_LONGEST_NAME] or "_"


def _is_blank(part: JSON) -> bool:
    return (
        isinstance(part, dict) and part.get("type") == "text" and not _has_content(part.get("text"))
    )


def _has_content(content: JSON) -> bool:
    return bool(content.strip() if isinstance(content, str) else content)


def _image_in(part: Object) -> str | None:
    source = part.get("source") or part.get("image_url")
    found = source.get("data") or source.get("url") if isinstance(source, dict) else source
    return found.rpartition(";base64,")[2] if isinstance(found, str) else None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _is_reasoning(part: JSON) -> bool:
    return isinstance(part, dict) and part.get("type") in _REASONING


def reasoning_digest(item: Object) -> str | None:
    """Of the thinking blocks in one of Anthropic's messages, if it has any."""
    blocks = filter(_is_reasoning, item["content"] if isinstance(item.get("content"), list) else ())
    signatures = "".join(str(block.get("signature") or block.get("data")) for block in blocks)
    return _digest(signatures) if signatures else None


def without_reasoning(history: Sequence[JSON], *, through: str) -> list[JSON]:
    """Thinking that came later is bound to the history without these blocks, and so stays."""
    digests = list(map(reasoning_digest, history))
    end = max((place + 1 for place, digest in enumerate(digests) if digest == through), default=0)
    return [
        item | {"content": [x for x in item["content"] if not _is_reasoning(x)] or _NOTHING}
        if digest and place < end
        else item
        for place, (item, digest) in enumerate(zip(history, digests, strict=True))
    ]


def with_cache_mark(history: Sequence[JSON]) -> Sequence[JSON]:
    if not history or (last := history[-1]).get("role") != "user":
        return history
    content = last["content"]
    *blocks, final = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return [*history[:-1], last | {"content": [*blocks, final | CACHE_MARK]}]
