"""Put right, in every request, what servers are known to reject. The journal keeps the original."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence

from turnstate.protocols.base import Protocol
from turnstate.protocols.history.shapes import IMAGES, changed, image_in, note_for
from turnstate.protocols.media import image_type
from turnstate.protocols.values import JSON, Object, from_path

CHANNEL_MARK = "<|"
CARRY_ON, HAVE_RESULTS, NOTHING = "Continue.", "I have the results.", "(Nothing.)"
CACHE_MARK = {"cache_control": {"type": "ephemeral"}}

_ILLEGAL = re.compile(r"[^a-zA-Z0-9_-]")
_LONGEST_NAME = 64


class Normaliser:
    """It reads a history as that grows, and an item that is sound stays the same object."""

    def __init__(self, protocol: Protocol, *, alternates: bool) -> None:
        self._protocol, self._alternates = protocol, alternates
        self._refuses_blanks = protocol.name == "messages"
        self._items: list[JSON] = []
        self._read = 0
        self._uses: Counter[str] = Counter()
        self._sent_as: dict[str, str] = {}
        """By the id of a call, that of the latest one as it is sent, if it differs."""

    def copy(self) -> "Normaliser":
        other = Normaliser(self._protocol, alternates=self._alternates)
        other._items, other._read = list(self._items), self._read
        other._uses, other._sent_as = self._uses.copy(), dict(self._sent_as)
        return other

    def normalised(self, history: Sequence[Object]) -> list[JSON]:
        for item in history[self._read :]:
            self._items += self._turn_before(item.get("role"))
            self._items.append(self._item(item))
        self._read = len(history)
        return self._items

    def _turn_before(self, role: JSON) -> list[JSON]:
        """Return the turn that must come between the latest item and one with `role`."""
        protocol = self._protocol
        latest = self._items[-1].get("role") if self._items else "system"
        if (latest, role) == ("tool", "user") and protocol.needs_turn_after_results:
            return protocol.model_turn(HAVE_RESULTS)
        if not self._alternates:
            return []
        if role == "user" and latest not in ("assistant", "system"):
            return protocol.model_turn(NOTHING)
        if role == "assistant" and latest in ("assistant", "system"):
            return [protocol.user_message(CARRY_ON)]
        return []

    def _item(self, item: Object) -> Object:
        """Return an item of any protocol with its ids, names and parts put right."""
        changes: Object = {}
        if (kind := item.get("type")) == "function_call":
            call_id = self._new_id(item.get("call_id"))
            changes = {"call_id": call_id, "name": _legal(item.get("name"))}
        elif kind == "function_call_output":
            changes = {"call_id": self._known_id(item.get("call_id"))}
        elif "tool_call_id" in item:
            changes = {"tool_call_id": self._known_id(item["tool_call_id"])}
        elif item.get("tool_calls"):
            changes = {"tool_calls": list(map(self._entry, item["tool_calls"]))}
        for name in ("content", "output"):
            if isinstance(parts := item.get(name), list) and (item.get("role") or changes):
                changes[name] = self._parts(parts)
        if self._refuses_blanks and not _has_content(changes.get("content", item.get("content"))):
            changes["content"] = NOTHING
        return changed(item, changes)

    def _entry(self, entry: Object) -> Object:
        changes = {"id": self._new_id(entry.get("id"))}
        if isinstance(function := entry.get("function"), dict):
            changes["function"] = changed(function, {"name": _legal(function.get("name"))})
        return changed(entry, changes)

    def _parts(self, parts: list[JSON]) -> list[JSON]:
        mended = [self._part(part) if isinstance(part, dict) else part for part in parts]
        return [part for part in mended if not (self._refuses_blanks and _is_blank(part))]

    def _part(self, part: Object) -> Object:
        if (kind := part.get("type")) == "tool_use":
            call_id = self._new_id(part.get("id"), is_picky=True)
            return changed(part, {"id": call_id, "name": _legal(part.get("name"))})
        if kind == "tool_result":
            changes = {"tool_use_id": self._known_id(part.get("tool_use_id"))}
            if isinstance(part.get("content"), list):
                changes["content"] = self._parts(part["content"])
            return changed(part, changes)
        if kind not in IMAGES or not (data := image_in(part)):
            return part
        if limit := self._protocol.image_limit.passed_by(data):
            note = f"[Left out: an image that is over the server's limit of {limit}.]"
            return note_for(part, note)
        return _with_type(part, real) if (real := image_type(data)) else part

    def _new_id(self, given: JSON, *, is_picky: bool = False) -> JSON:
        if not isinstance(given, str):
            return given
        self._uses[given] += 1
        if self._uses[given] > 1 or (is_picky and _ILLEGAL.search(given)):
            self._sent_as[given] = plain_id(f"{given} {self._uses[given]}")
        return self._known_id(given)

    def _known_id(self, given: JSON) -> JSON:
        return self._sent_as.get(given, given) if isinstance(given, str) else given


def _legal(name: JSON) -> str:
    return _ILLEGAL.sub("_", str(name or "").partition(CHANNEL_MARK)[0])[:_LONGEST_NAME] or "_"


def _is_blank(part: JSON) -> bool:
    return from_path(part, "type") == "text" and not _has_content(part.get("text"))


def _has_content(content: JSON) -> bool:
    return bool(content.strip() if isinstance(content, str) else content)


def _with_type(image: Object, real: str) -> Object:
    """Return the image under the type of its bytes, whatever its file was called."""
    if isinstance(source := image.get("source"), dict):
        return changed(image, {"source": changed(source, {"media_type": real})})
    holder = image["image_url"] if isinstance(image["image_url"], dict) else None
    url = holder["url"] if holder else image["image_url"]
    if url.startswith(f"data:{real};"):
        return image
    url = f"data:{real};base64,{image_in(image)}"
    return image | {"image_url": holder | {"url": url} if holder else url}


def plain_id(seed: str) -> str:
    """Return a call's id that every server takes: Mistral wants nine letters and digits."""
    return hashlib.sha256(seed.encode()).hexdigest()[:9]


def with_cache_mark(history: Sequence[JSON]) -> Sequence[JSON]:
    if not history or (last := history[-1]).get("role") != "user":
        return history
    content = last["content"]
    *blocks, final = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return [*history[:-1], last | {"content": [*blocks, final | CACHE_MARK]}]
