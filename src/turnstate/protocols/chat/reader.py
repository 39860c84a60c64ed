"""Fold the chunks of a Chat Completions response into a reply."""

from turnstate.protocols.base import Aside, Reader, present
from turnstate.protocols.chat.deltas import CallDeltas, content_for_history, merge_details
from turnstate.protocols.faults import read_fault
from turnstate.protocols.reply import Reply, Usage
from turnstate.protocols.values import JSON, Object, count_in, object_in, objects_in, text_in

_NORMAL_ENDINGS = (
    *("stop", "tool_calls", "tool_call", "tool_use"),
    *("eos", "eos_token", "end_turn", "stop_sequence", "STOP"),
)
_JOINED_FIELDS = ("refusal", "reasoning", "reasoning_content")
# Servers reject fields that they emit themselves, so only those known to matter go back.
_HISTORY_FIELDS = (*_JOINED_FIELDS, "reasoning_details", "extra_content", "thought_signature")


class ChatReader(Reader):
    def __init__(self, id_prefix: str) -> None:
        super().__init__(id_prefix)
        self._content: list[str | Object] = []
        self._joined: dict[str, list[str]] = {}
        self._details: list[Object] = []
        self._other_fields: Object = {}
        self._calls = CallDeltas()
        self._reason: str | None = None
        self._usage: Usage | None = None

    @property
    def is_closed(self) -> bool:
        # An error chunk can follow the finish reason.
        return False

    def feed(self, frame: Object) -> None:
        for choice in frame.get("choices") or ():
            if not choice.get("index"):
                self._take_choice(choice)
        if usage := frame.get("usage"):
            self._usage = _usage(object_in(usage)) or self._usage
            # Without the usage that we asked for, a cut call could pass for a whole one.
            if self._reason:
                self.end()
        if not self.response_id:
            self.response_id = text_in(frame.get("id")) or None

    def end(self) -> None:
        if self._reason:
            # Gemini puts more words around this one.
            is_malformed = "malformed_function_call" in (word := self._reason).lower()
            self.trigger = "wire.malformed_function_call" if is_malformed else f"wire.{word}"

    def _take_choice(self, choice: Object) -> None:
        is_whole = not choice.get("delta")
        for key, value in object_in(choice.get("delta") or choice.get("message")).items():
            if value is None or value == "" or key == "role":
                continue
            if key == "content":
                self._take_content(value)
            elif key == "tool_calls":
                for delta in objects_in(value):
                    piece = self._calls.add(delta, is_whole=is_whole, on_closed=self.on_closed_call)
                    self.asides.append(piece)
            elif key in _JOINED_FIELDS:
                self._joined.setdefault(key, []).append(text_in(value))
                # Some servers send the same reasoning under both names.
                if key == next((x for x in self._joined if x != "refusal"), None):
                    self.asides.append(Aside(text_in(value)))
            elif key == "reasoning_details":
                self._details += objects_in(value)
            elif value != self._other_fields.get(key):
                self._other_fields[key] = value
            else:
                continue
            self.progress += 1
        if choice.get("error"):
            self.error = self.error or read_fault(choice)
        if reason := text_in(choice.get("finish_reason")):
            # A later, milder reason must not paper over `length` or a filter.
            if not self._reason or (self._reason in _NORMAL_ENDINGS and reason != "stop"):
                self._reason = reason
            if self.trigger:
                self.end()
            self.progress += 1
        elif is_whole and "message" in choice:
            self._reason = self._reason or choice.get("finish_reason")
            self.progress += 1

    def _take_content(self, content: JSON) -> None:
        for part in [content] if isinstance(content, str) else objects_in(content):
            if isinstance(part, dict) and part.get("type") == "text":
                part = text_in(part.get("text"))
            self._content.append(part)
            if isinstance(part, str):
                self.texts.append(part)

    def reply(self) -> Reply:
        text = "".join(self.texts)
        message: Object = {"role": "assistant", "content": content_for_history(self._content)}
        message |= self._other_fields
        message |= {key: "".join(pieces) for key, pieces in self._joined.items()}
        message |= present(reasoning_details=merge_details(self._details))
        reply = Reply(
            stop_reason=self._reason,
            text=text,
            answer=text,
            last_text=text,
            refusal=message.get("refusal"),
            usage=self._usage,
        )
        if object_in(message.get("function_call")).get("name"):
            reply.unknown_items.append("function_call")
        if message.get("executed_tools"):
            reply.server_items.append("executed_tools")
        as_written = [x.entry(x.id, "".join(x.pieces) or "{}") for x in self._calls.calls]
        for_history = []
        for parts in self._calls.distinct():
            reply.calls.append(call := parts.call(self._call_id(parts.id, reply.calls)))
            for_history.append(parts.entry(call.id, call.history_text))
        reply.items = [message | present(tool_calls=as_written)]
        if text.strip() or reply.calls:
            kept = {
                key: message[key] for key in ("role", "content", *_HISTORY_FIELDS) if key in message
            }
            reply.history = [kept | present(tool_calls=for_history)]
        return reply


def _usage(usage: Object) -> Usage | None:
    inputs = object_in(usage.get("prompt_tokens_details"))
    counted = Usage(
        prompt := count_in(usage.get("prompt_tokens")),
        # Some servers leave reasoning out of the completion's count, but not out of the total.
        max(count_in(usage.get("completion_tokens")), count_in(usage.get("total_tokens")) - prompt),
        count_in(inputs.get("cached_tokens") or usage.get("prompt_cache_hit_tokens")),
        count_in(inputs.get("cache_write_tokens")),
        count_in(object_in(usage.get("completion_tokens_details")).get("reasoning_tokens")),
    )
    return counted if counted.total_tokens else None
