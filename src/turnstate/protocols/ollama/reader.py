"""Fold the lines of a response of Ollama's /api/chat into a reply."""

from dataclasses import replace

from turnstate.protocols.base import Aside, Reader, present
from turnstate.protocols.faults import Fault
from turnstate.protocols.reply import Reply, Usage, WireCall, function_call
from turnstate.protocols.values import Object, count_in, object_in, objects_in, text_in
from turnstate.protocols.wire.snapshots import Sighting, superseded


class OllamaReader(Reader):
    def __init__(self, id_prefix: str) -> None:
        super().__init__(id_prefix)
        self._thinking: list[str] = []
        self._entries: list[Object] = []
        self._sightings: list[Sighting] = []
        self._last_line: Object = {}

    def feed(self, frame: Object) -> None:
        if self.error and not self.error.status:
            # These errors have no type. They come from a runner that died or a call that Ollama
            # could not parse, and a new generation can get past both.
            self.error = Fault(self.error.message, should_retry=True)
        message = object_in(frame.get("message"))
        if content := text_in(message.get("content")):
            self.texts.append(content)
        if thinking := text_in(message.get("thinking")):
            self._thinking.append(thinking)
            self.asides.append(Aside(thinking))
        for entry in objects_in(message.get("tool_calls")):
            self._take_call(entry)
        if "done" in frame:
            self.progress += 1
        if frame.get("done") is True and (reason := text_in(frame.get("done_reason"))):
            self._last_line = frame
            self.trigger = f"wire.{reason}"

    def _take_call(self, entry: Object) -> None:
        function = object_in(entry["function"])
        call_id = text_in(entry.get("id"))
        call = function_call(call_id, text_in(function.get("name")), function.get("arguments"))
        self.asides.append(Aside(call.text, len(self._entries), call.name))
        self._entries.append(entry)
        self._sightings.append(Sighting(call, function.get("index") if call_id else None))
        if self.on_closed_call:
            self.on_closed_call(call)

    def reply(self) -> Reply:
        text = "".join(self.texts)
        message = {"role": "assistant", "content": text} | present(thinking="".join(self._thinking))
        calls: list[WireCall] = []
        for_history, needless = [], superseded(self._sightings)
        for position, (entry, seen) in enumerate(zip(self._entries, self._sightings, strict=True)):
            if position not in needless:
                calls.append(call := replace(seen.call, id=self._call_id(seen.call.id, calls)))
                function = entry["function"] | {"arguments": call.arguments or {}}
                for_history.append(entry | {"id": call.id, "function": function})
        usage = Usage(
            count_in(self._last_line.get("prompt_eval_count")),
            count_in(self._last_line.get("eval_count")),
        )
        has_content = text.strip() or calls
        return Reply(
            stop_reason=self._last_line.get("done_reason"),
            text=text,
            answer=text,
            last_text=text,
            calls=calls,
            items=[message | present(tool_calls=self._entries)],
            history=[message | present(tool_calls=for_history)] if has_content else [],
            usage=usage if usage.total_tokens else None,
        )
