"""Split a response body into JSON frames: server-sent events, JSON lines, or one JSON document.

The SDKs' own splitters have no size limit, drop frames silently and cannot read a saved file.
"""

import codecs
import json
import re
from collections.abc import Callable

from turnstate.protocols.values import JSON, Malformed, Object, TooLarge, Unreadable

_FIELDS = (b"data:", b"event:", b"id:", b"retry:", b"error:", b":")
_KEEP_ALIVES = (b"ping", b"keepalive", b"keep-alive", b"heartbeat")
_KEEP_ALIVE_DATA = re.compile(rb'(?i)\s*(:.*|"?\[?(ping|keep.?alive|heartbeat)\]?"?)\s*')
_decode = json.JSONDecoder().raw_decode


def _parse(data: bytes) -> JSON:
    try:
        value, end = _decode(text := data.strip().decode())
        if end < len(text):
            raise ValueError("more text follows it")
        return value
    except RecursionError:
        raise Unreadable("an event is nested too deeply") from None
    except ValueError as error:
        raise Malformed(f"a frame is not JSON ({error})") from None


class Framer:
    """Calls `on_frame` with each whole frame, and with None for `[DONE]`."""

    def __init__(self, on_frame: Callable[[Object | None], None], event_bytes: int) -> None:
        self._on_frame = on_frame
        self._event_bytes = event_bytes
        # Unbound, so that no cycle keeps a response in memory.
        self._take_line = Framer._first_line
        self._partial_line: list[bytes] = []
        self._after_carriage_return = False
        self._event = b""
        self._data: list[bytes] = []
        self._held = 0

    def feed(self, chunk: bytes) -> None:
        if self._after_carriage_return and chunk:
            self._after_carriage_return = False
            chunk = chunk.removeprefix(b"\n")
        if not chunk:
            return
        lines = chunk.splitlines()
        self._after_carriage_return = chunk.endswith(b"\r")
        rest = b"" if self._after_carriage_return or chunk.endswith(b"\n") else lines.pop()
        if lines and self._partial_line:
            start = b"".join(self._partial_line)
            self._held -= len(start)
            self._partial_line.clear()
            lines[0] = start + lines[0]
        for line in lines:
            self._take_line(self, line)
        if rest:
            self._hold(rest, self._partial_line)

    def close(self) -> None:
        """The body ended cleanly. A last frame counts if its JSON is whole."""
        self._held -= len(rest := b"".join(self._partial_line))
        try:
            if rest:
                self._take_line(self, rest)
            if self._take_line is Framer._document_line:
                self._emit(_parse(self._release()))
            elif self._take_line is Framer._event_line and (self._data or rest[:1] not in b":"):
                self._close_event()
        except Malformed:
            raise Malformed("the body ended inside a frame") from None

    def _close_event(self) -> None:
        data = self._release()
        if data != b"[DONE]":
            _parse(data)
        self._dispatch(self._event, data)

    @property
    def is_json(self) -> bool:
        return self._take_line in (Framer._json_line, Framer._document_line)

    def _hold(self, data: bytes, among: list[bytes]) -> None:
        among.append(data)
        self._held += len(data)
        if self._held > self._event_bytes:
            raise TooLarge(f"an event is larger than Limits.event_bytes ({self._event_bytes:,})")

    def _release(self) -> bytes:
        data = b"\n".join(self._data)
        self._data.clear()
        self._held = 0
        return data

    def _first_line(self, line: bytes) -> None:
        line = line.removeprefix(codecs.BOM_UTF8).lstrip()
        if not line or codecs.BOM_UTF8.startswith(line):
            return
        if line.startswith(b"{"):
            self._hold(line, self._data)
            try:
                frame = _parse(line)
            except Malformed:
                self._take_line = Framer._document_line
                return
            self._release()
            self._take_line = Framer._json_line
            self._emit(frame)
        elif line.startswith(_FIELDS) or any(field.startswith(line) for field in _FIELDS):
            self._take_line = Framer._event_line
            self._event_line(line)
        else:
            start = line[:60].decode(errors="replace")
            what = "HTML" if line.startswith(b"<") else "neither JSON nor an event stream"
            raise Unreadable(f"the body is {what} (it starts with {start!r})")

    def _json_line(self, line: bytes) -> None:
        if line.strip() and not _KEEP_ALIVE_DATA.fullmatch(line):
            self._hold(line, self._data)
            self._emit(_parse(self._release()))

    def _document_line(self, line: bytes) -> None:
        self._hold(line, self._data)

    def _event_line(self, line: bytes) -> None:
        if line.startswith(b"data:"):
            if self._data or not _KEEP_ALIVE_DATA.fullmatch(line, 5):
                self._hold(line[5:].strip(), self._data)
        elif line.startswith(b"event:"):
            self._event = line[6:].strip()
        elif line.startswith(b"error:"):
            self._event = b"error"
            self._hold(line[6:].strip(), self._data)
        elif not line.strip():
            event, self._event = self._event, b""
            self._dispatch(event, self._release())

    def _dispatch(self, event: bytes, data: bytes) -> None:
        if data == b"[DONE]":
            self._on_frame(None)
        elif event == b"error":
            try:
                body = _parse(data)
            except Malformed:
                body = data.decode(errors="replace")
            is_wrapped = isinstance(body, dict) and body.get("error")
            self._on_frame(body if is_wrapped else {"error": body or "no details given"})
        elif data and event not in _KEEP_ALIVES:
            if not data.startswith(b"{") and _KEEP_ALIVE_DATA.fullmatch(data):
                return
            frame = _parse(data)
            if event and isinstance(frame, dict) and "type" not in frame:
                frame["type"] = event.decode(errors="replace")
            self._emit(frame)

    def _emit(self, frame: JSON) -> None:
        if not isinstance(frame, dict):
            raise Malformed("a frame is not a JSON object")
        self._on_frame(frame)
