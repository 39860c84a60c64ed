"""From a response's bytes to a reply. Live runs and `turnstate explain` both read through here.

A body is first split into JSON frames: server-sent events, JSON lines, or one JSON document. The
SDKs' own splitters have no size limit, drop frames silently and cannot read a saved file.
"""

import codecs
import json
import re
from collections.abc import Callable
from dataclasses import replace

from turnstate.protocols.base import Reader
from turnstate.protocols.faults import Fault
from turnstate.protocols.reply import Reply, Transport
from turnstate.protocols.values import (
    JSON,
    MAX_ITEM_DEPTH,
    Malformed,
    Object,
    TooLarge,
    Unreadable,
    is_deeper_than,
    wellformed,
)

_FIELDS = (b"data:", b"event:", b"id:", b"retry:", b"error:", b":")
_KEEP_ALIVES = (b"ping", b"keepalive", b"keep-alive", b"heartbeat")
_KEEP_ALIVE_DATA = re.compile(rb'(?i)\s*(:.*|"?\[?(ping|keep.?alive|heartbeat)\]?"?)\s*')
_decode = json.JSONDecoder().raw_decode


# What a field of the wrong type can raise inside a reader.
_WRONG_SHAPE = (Malformed, TypeError, AttributeError, LookupError)
_FREE_FORM = (
    "items", "history", "text", "answer", "last_text", "refusal", "trigger", "stop_reason",
    "detail", "response_id", "model", "container", "server_items", "unknown_items",
)  # fmt: skip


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
        """Finish a body that ended cleanly. A last frame counts if its JSON is whole."""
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


class Receiver:
    def __init__(self, reader: Reader, *, event_bytes: int, response_bytes: int) -> None:
        self.reader = reader
        self._framer = Framer(reader.take, event_bytes)
        self._response_bytes = response_bytes
        self._received = 0
        self._trouble: Exception | None = None

    @property
    def has_ending(self) -> bool:
        """Whether the response is settled, so that the rest of the body is not worth a wait."""
        reader = self.reader
        return reader.saw_done or reader.trigger is not None or reader.error is not None

    @property
    def has_given_up(self) -> bool:
        return self._trouble is not None

    def feed(self, chunk: bytes) -> None:
        if self._trouble:
            return
        room = self._response_bytes - self._received
        self._received += len(chunk)
        try:
            self._framer.feed(chunk[:room])
            if len(chunk) > room:
                raise TooLarge(
                    f"the response is larger than Limits.response_bytes ({self._response_bytes:,})"
                )
        except (Unreadable, *_WRONG_SHAPE) as trouble:
            self._trouble = trouble

    @property
    def is_past_limit(self) -> bool:
        return isinstance(self._trouble, TooLarge)

    def close(self) -> None:
        """Finish a body that ended cleanly."""
        if self._trouble:
            return
        try:
            self._framer.close()
            self.reader.end()
            if self._framer.is_json and not (self.reader.progress or self.has_ending):
                raise Unreadable("the body is JSON, but not a response of this protocol")
        except (Unreadable, *_WRONG_SHAPE) as trouble:
            self._trouble = None if self.reader.trigger else trouble

    def reply(self, cause: str = "the server closed the stream") -> Reply:
        """Return what is known now. `cause` says why reading stopped, if there is no ending."""
        reader = self.reader
        # Noise after the last frame that matters changes nothing.
        trouble = None if reader.saw_done or reader.is_closed else self._trouble
        try:
            reply = reader.reply()
            if is_deeper_than(reply.items, MAX_ITEM_DEPTH):
                raise Unreadable(f"an item is nested more than {MAX_ITEM_DEPTH} levels deep")
        except (Unreadable, *_WRONG_SHAPE) as error:
            reply, trouble = Reply(text="".join(reader.texts)), error
        except RecursionError:
            reply, trouble = Reply(), Unreadable("an item is nested too deeply")
        reply.response_id, reply.model = reader.response_id, reader.model
        if reply.usage and not reader.trigger:
            reply.usage = replace(reply.usage, unknown_attempts=1)
        if isinstance(trouble, Unreadable):
            _end(reply, "unreadable", "unreadable", Fault(str(trouble)))
        elif reader.error and not reply.error:
            _end(reply, "stream_error", "stream_error", reader.error)
        elif reader.trigger and not trouble:
            reply.trigger = reader.trigger
            reply.transport = "unfinished" if reply.transport == "unfinished" else "complete"
        else:
            if trouble:
                cause = str(trouble) if isinstance(trouble, Malformed) else "a frame is malformed"
            _end(reply, "stream_lost", "lost", Fault(cause, should_retry=True))
        values = [getattr(reply, name) for name in _FREE_FORM]
        if (mended := wellformed(values)) is not values:
            for name, value in zip(_FREE_FORM, mended, strict=True):
                setattr(reply, name, value)
        return reply


def _end(reply: Reply, trigger: str, transport: Transport, error: Fault) -> None:
    reply.trigger, reply.transport, reply.error = trigger, transport, error
    reply.history = []
