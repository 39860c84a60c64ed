"""Fold the events of a Responses stream."""

from dataclasses import replace

from turnstate.protocols.base import Aside, Reader, present
from turnstate.protocols.faults import read_fault
from turnstate.protocols.reply import Reply, Usage, WireCall, function_call
from turnstate.protocols.values import (
    JSON,
    Object,
    clean_text,
    count_in,
    object_in,
    objects_in,
    text_in,
)
from turnstate.protocols.wire.snapshots import Sighting, superseded

TERMINAL_EVENTS = {"response.completed", "response.incomplete", "response.failed"}
_NO_NEWS = {"keepalive", "ping", "response.in_progress", "response.queued"}

PASSIVE_ITEMS = {
    *("message", "reasoning", "reasoning_deadline", "current_time_reminder"),
    *("configuration_update", "additional_tools", "mcp_approval_response"),
}
_REASONING_DELTAS = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")
SERVER_ITEMS = {
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
    *("mcp_call", "mcp_list_tools", "clock_call", "x_search_call", "program", "compaction"),
}
# For each item that can await the client, the field that holds its arguments.
CALL_ITEMS = {
    "function_call": "arguments",
    "custom_tool_call": "input",
    "computer_call": "action",
    "shell_call": "action",
    "local_shell_call": "action",
    "apply_patch_call": "operation",
    "tool_search_call": "arguments",
    "video_read_call": "arguments",
    "video_metadata_call": "arguments",
    "mcp_approval_request": "arguments",
}


class ResponsesReader(Reader):
    def __init__(self, id_prefix: str, earlier: Reply | None) -> None:
        super().__init__(id_prefix)
        self._closed_items: list[Object] = []
        self._final: Object = {}
        self._status: str | None = None
        self._detail: str | None = None
        self._cursor: JSON = None
        if earlier:
            self.texts.append(earlier.text)
            self._closed_items += earlier.items
            self.response_id, self._cursor = earlier.response_id, earlier.cursor

    def feed(self, frame: Object) -> None:
        kind = frame.get("type")
        if kind not in _NO_NEWS and (kind or "status" in frame):
            self.progress += 1
            self._cursor = frame.get("sequence_number", self._cursor)
        if kind == "response.output_text.delta":
            self.texts.append(text_in(frame.get("delta")))
        elif kind in _REASONING_DELTAS:
            self.asides.append(Aside(text_in(frame.get("delta"))))
        elif kind == "response.reasoning_summary_part.added" and frame.get("summary_index"):
            self.asides.append(Aside("\n\n"))
        elif kind == "response.function_call_arguments.delta":
            self.asides.append(Aside(text_in(frame.get("delta")), str(frame.get("output_index"))))
        elif kind == "response.output_item.added":
            if (item := object_in(frame.get("item"))).get("type") == "function_call":
                place, name = str(frame.get("output_index")), text_in(item.get("name"))
                self.asides.append(Aside("", place, name))
        elif kind == "response.output_item.done":
            self._close_item(object_in(frame.get("item")))
        elif kind in TERMINAL_EVENTS:
            response = object_in(frame["response"])
            announced = kind.removeprefix("response.")
            # Where the event and the status disagree, the bad news is believed.
            status = text_in(response.get("status")) if announced == "completed" else announced
            self._finish(response, status or announced)
        elif "response" in frame and not self.response_id:
            self._note_id(object_in(frame["response"]))
        elif kind is None and "status" in frame and frame.keys() & {"output", "object", "id"}:
            self._finish(frame, text_in(frame["status"]))

    def _note_id(self, response: Object) -> None:
        if (response_id := text_in(response.get("id"))) and response_id != self.response_id:
            self.response_id = response_id
            if self.on_response_id:
                self.on_response_id(clean_text(response_id))

    def _close_item(self, item: Object) -> None:
        self._closed_items.append(item)
        is_whole = item.get("type") == "function_call" and item.get("status") != "incomplete"
        if self.on_closed_call and is_whole:
            self.on_closed_call(self._call(item, []))

    def _finish(self, response: Object, status: str) -> None:
        self._final, self._status = response, status
        self._note_id(response)
        if response.get("error"):
            self._detail = read_fault(response).code or "error"
        else:
            self._detail = text_in(object_in(response.get("incomplete_details")).get("reason"))
        if status:
            self.trigger = f"wire.{status}.{self._detail}" if self._detail else f"wire.{status}"

    def reply(self) -> Reply:
        # A few servers leave the output out of the terminal event, having streamed it.
        items = objects_in(self._final.get("output")) or self._closed_items
        reply = Reply(
            stop_reason=self._status,
            detail=self._detail or None,
            items=items,
            usage=_usage(object_in(self._final.get("usage"))),
            cursor=self._cursor if type(self._cursor) is int else None,
        )
        if self._status in ("queued", "in_progress"):
            reply.transport = "unfinished"
        elif self._status == "failed":
            reply.error = (
                read_fault(self._final["error"]) if self._final.get("error") else self.error
            )
        answered = {
            item.get("call_id") or item.get("approval_request_id")
            for item in items
            if text_in(item.get("type")).endswith(("_output", "_response", "mcp_call"))
        } - {None}
        needless = superseded(list(map(self._sighting, items))) if items[1:] else {}
        for position, item in enumerate(items):
            if position not in needless:
                reply.history.append(self._read_item(item, reply, answered))
        if not (reply.text.strip() or reply.calls or reply.server_items):
            reply.history = []
        if self._final.get("store") is False:
            reply.history = _self_contained(reply.history)
        # The API rejects reasoning that nothing follows.
        while reply.history and reply.history[-1].get("type") == "reasoning":
            reply.history.pop()
        reply.is_altered = reply.is_altered or len(reply.history) != len(items)
        if reply.usage and (searches := reply.server_items.count("web_search_call")):
            reply.usage = replace(reply.usage, web_searches=searches)
        if not self._status or not items:
            reply.text = "".join(self.texts)
        return reply

    def _sighting(self, item: Object) -> Sighting | None:
        if item.get("type") not in CALL_ITEMS:
            return None
        call = self._call(item, [])
        return Sighting(replace(call, id=text_in(item.get("call_id"))), item.get("id") or None)

    def _read_item(self, item: Object, reply: Reply, answered: set[JSON]) -> Object:
        """Note what the item means, and return it in the form that goes back."""
        kind = text_in(item.get("type"))
        kept = {key: value for key, value in item.items() if key != "created_by"}
        if kind == "message":
            _read_message(item, reply)
        elif kind in CALL_ITEMS and self._awaits_client(item, answered):
            reply.calls.append(call := self._call(item, reply.calls))
            if kind == "function_call":
                kept |= {"call_id": call.id, "arguments": call.history_text}
                reply.is_altered |= bool(call.problem) or call.id != item.get("call_id")
                if kept.get("id") is None:
                    kept.pop("id", None)
        elif kind in SERVER_ITEMS or kind in CALL_ITEMS:
            reply.server_items.append(kind)
            reply.last_text = ""
            return kept
        elif kind not in PASSIVE_ITEMS and not kind.endswith("_output"):
            reply.unknown_items.append(kind)
        if kind != "reasoning" and item.get("status") == "incomplete":
            reply.has_cut_items = True
        return kept

    def _awaits_client(self, item: Object, answered: set[JSON]) -> bool:
        if (item.get("call_id") or item.get("id")) in answered or item.get("execution") == "server":
            return False
        if item["type"] == "shell_call":
            return object_in(item.get("environment")).get("type") != "container_reference"
        if item["type"] == "custom_tool_call" and self._final.get("tools"):
            # Some servers report their own searches as custom calls that nobody declared.
            tools = objects_in(self._final["tools"])
            tools = [*tools, *(inner for tool in tools for inner in objects_in(tool.get("tools")))]
            return any(t.get("type") == "custom" and t.get("name") == item["name"] for t in tools)
        return True

    def _call(self, item: Object, earlier: list[WireCall]) -> WireCall:
        kind = item["type"]
        given_id = item.get("id" if kind == "mcp_approval_request" else "call_id")
        call_id = self._call_id(given_id, earlier)
        arguments = item.get(CALL_ITEMS[kind])
        by_program = object_in(item.get("caller")).get("type") == "program"
        echo = {"caller": item["caller"]} if by_program else None
        if kind == "function_call":
            name = text_in(item.get("name"))
            # A function of the same name in some namespace is not the one that we declared.
            is_ours = item.get("namespace") in (None, "", "functions", name)
            return function_call(
                call_id, name, arguments, type="function" if is_ours else "namespace", echo=echo
            )
        if kind == "custom_tool_call":
            arguments = {"input": arguments}
        elif kind == "computer_call":
            arguments = {"actions": item.get("actions") or [arguments]}
            arguments |= present(pending_safety_checks=item.get("pending_safety_checks"))
        name = text_in(item.get("name")) or kind.removesuffix("_call")
        return function_call(call_id, name, arguments, type=kind, echo=echo)


def _self_contained(items: list[Object]) -> list[Object]:
    """Leave out reasoning that is only an id, which a server that stored nothing cannot look up."""
    kept = [
        item
        for item in items
        if item.get("type") != "reasoning" or item.get("encrypted_content") or item.get("content")
    ]
    if len(kept) == len(items):
        return items
    # By its id, the server knows which reasoning an item came after, and would ask for that.
    return [
        {key: value for key, value in item.items() if key != "id"}
        if item.get("type") in ("message", "function_call")
        else item
        for item in kept
    ]


def _read_message(item: Object, reply: Reply) -> None:
    text = ""
    for part in objects_in(item.get("content")):
        if part.get("type") == "refusal":
            reply.refusal = (reply.refusal or "") + text_in(part.get("refusal"))
        elif part.get("type") in ("output_text", "text"):
            text += text_in(part.get("text"))
    reply.text += text
    if item.get("phase") != "commentary":
        reply.answer += text
        reply.last_text = text or reply.last_text


def _usage(usage: Object) -> Usage | None:
    inputs = object_in(usage.get("input_tokens_details"))
    counted = Usage(
        count_in(usage.get("input_tokens")),
        count_in(usage.get("output_tokens")),
        count_in(inputs.get("cached_tokens")),
        count_in(inputs.get("cache_write_tokens")),
        count_in(object_in(usage.get("output_tokens_details")).get("reasoning_tokens")),
    )
    return counted if counted.total_tokens else None
