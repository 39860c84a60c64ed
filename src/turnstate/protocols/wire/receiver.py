"""From a response's bytes to a reply. Live runs and `turnstate explain` both read through here."""

from dataclasses import replace

from turnstate.protocols.base import Reader
from turnstate.protocols.faults import Fault, read_fault
from turnstate.protocols.reply import Reply, Transport
from turnstate.protocols.values import (
    MAX_ITEM_DEPTH,
    Malformed,
    Object,
    TooLarge,
    Unreadable,
    is_deeper_than,
    wellformed,
)
from turnstate.protocols.wire.framing import Framer

# What a field of the wrong type can raise inside a reader.
_WRONG_SHAPE = (Malformed, TypeError, AttributeError, LookupError)
_FREE_FORM = (
    *("items", "history", "text", "answer", "last_text", "refusal", "trigger", "stop_reason"),
    *("detail", "response_id", "container", "server_items", "unknown_items"),
)


class _Frames:
    """Hands frames to a reader. It is apart from the receiver so that no cycle keeps a response."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.saw_done = False

    def take(self, frame: Object | None) -> None:
        if self.saw_done or self._reader.is_closed:
            return
        if frame is None:
            self.saw_done = True
            self._reader.end()
            return
        if (frame.get("error") and "status" not in frame) or frame.get("type") == "error":
            self._reader.error = self._reader.error or read_fault(frame)
        self._reader.feed(frame)


class Receiver:
    def __init__(self, reader: Reader, *, event_bytes: int, response_bytes: int) -> None:
        self.reader = reader
        self._frames = _Frames(reader)
        self._framer = Framer(self._frames.take, event_bytes)
        self._response_bytes = response_bytes
        self._received = 0
        self._trouble: Exception | None = None

    @property
    def has_ending(self) -> bool:
        """Whether the response is settled, so that the rest of the body is not worth a wait."""
        return (
            self._frames.saw_done
            or self.reader.trigger is not None
            or self.reader.error is not None
        )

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
        """The body ended cleanly."""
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
        """What is known now. `cause` says why reading stopped, in case there is no ending."""
        reader = self.reader
        # Noise after the last frame that matters changes nothing.
        trouble = None if self._frames.saw_done or reader.is_closed else self._trouble
        try:
            reply = reader.reply()
            if is_deeper_than(reply.items, MAX_ITEM_DEPTH):
                raise Unreadable(f"an item is nested more than {MAX_ITEM_DEPTH} levels deep")
        except (Unreadable, *_WRONG_SHAPE) as error:
            reply, trouble = Reply(text="".join(reader.texts)), error
        except RecursionError:
            reply, trouble = Reply(), Unreadable("an item is nested too deeply")
        reply.response_id = reader.response_id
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
