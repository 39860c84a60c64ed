"""OpenAI Responses: requests, the item that answers each kind of call, and reading replies."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from urllib.parse import quote

from turnstate.protocols.base import Aside, Protocol, Reader, Request, ToolResult, ToolSchema
from turnstate.protocols.faults import read_fault
from turnstate.protocols.media import OPENAI_IMAGES, Media, Parts
from turnstate.protocols.reply import Reply, Usage, WireCall, function_call
from turnstate.protocols.schema_dialects import openai_function, openai_schema
from turnstate.protocols.snapshots import Snapshot, superseded
from turnstate.protocols.values import (
    JSON,
    Object,
    clean_text,
    count_at,
    object_in,
    objects_in,
    present,
    text_in,
    without,
)

# Here, unlike on Chat, a schema is strict unless the request says otherwise.
_NOT_STRICT = {"strict": False}
_CLIENT_BUILT_INS = ("shell", "local_shell", "apply_patch", "computer", "tool_search")


# A computer call can be answered with nothing but a screenshot, even when there is none.
_BLANK = Media(
    "image/png",
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg==",
)


TERMINAL_EVENTS = {"response.completed", "response.incomplete", "response.failed"}
_NO_NEWS = {"keepalive", "ping", "response.in_progress", "response.queued"}

PASSIVE_ITEMS = {
    "message", "reasoning", "reasoning_deadline", "current_time_reminder",
    "configuration_update", "additional_tools", "mcp_approval_response",
}  # fmt: skip
_REASONING_DELTAS = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")
SERVER_ITEMS = {
    "web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call",
    "mcp_call", "mcp_list_tools", "clock_call", "x_search_call", "program", "compaction",
}  # fmt: skip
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


class Responses(Protocol):
    name = "responses"
    path = "/responses"
    history_field = "input"
    owned_fields = (
        "model",
        "input",
        "instructions",
        "stream",
        "previous_response_id",
        "conversation",
    )
    cap_fields = ("max_output_tokens",)
    format_field = "text.format"
    image_limit = OPENAI_IMAGES
    stores_responses = True

    def declare(self, tools: Sequence[ToolSchema], wants_strict: bool) -> list[Object]:
        functions = (openai_function(tool, wants_strict, **_NOT_STRICT) for tool in tools)
        return [{"type": "function"} | function for function in functions]

    def output_format(self, schema: Object) -> Object:
        wanted = _NOT_STRICT | openai_schema("schema", schema, wants_strict=True)
        return {"text": {"format": {"type": "json_schema", "name": "answer"} | wanted}}

    def body(self, request: Request) -> Object:
        optional = present(instructions=request.instructions, tools=request.tools)
        if not request.may_be_stored:
            optional["store"] = False
        return {"model": request.model, **optional, "input": [], "stream": True}

    def results(self, results: Sequence[ToolResult]) -> list[JSON]:
        items, notes = [], []
        for result in results:
            kind, fields = _ANSWERS[result.call.type]
            items.append({"type": kind} | fields(result) | result.call.echo)
            if result.call.type == "computer_call" and not _screenshot(result):
                note = f"The screenshot for {result.call.id} is a blank stand-in. {result.text}"
                notes.append({"role": "user", "content": note})
        return [*items, *notes]

    def model_turn(self, text: str) -> list[Object]:
        return super().model_turn(text) if text else []

    def turn_with_calls(self, turn: Sequence[Object], calls: Sequence[WireCall]) -> list[JSON]:
        return [*turn] + [
            {"type": "function_call", "call_id": x.id, "name": x.name, "arguments": x.text}
            for x in calls
        ]

    def user_content(self, parts: Parts) -> Object:
        return {"content": content(parts)}

    def unanswered_calls(self, history: Sequence[Object]) -> list[str]:
        calls = [x for x in history if x.get("type") in ("function_call", "custom_tool_call")]
        answered = {x.get("call_id") for x in history if str(x.get("type")).endswith("_output")}
        return [str(call.get("call_id")) for call in calls if call.get("call_id") not in answered]

    def carried_over(self, history: Sequence[JSON], *, has_prompt: bool) -> list[JSON]:
        """Withdraw each approval whose call was never seen, since it may have been acted on."""
        used = {x.get("approval_request_id") for x in history if x.get("type") == "mcp_call"}
        withdrawn = {"approve": False, "reason": "Withdrawn. Whether it already ran is not known."}
        return [
            item | withdrawn
            if item.get("approve") and item.get("approval_request_id") not in used
            else item
            for item in history
        ]

    def built_in(self, declaration: Mapping[str, JSON]) -> tuple[str, str] | None:
        if declaration["type"] == "custom":
            return str(declaration.get("name")), "custom_tool_call"
        name = str(declaration["type"]).removesuffix("_use_preview")
        return (name, f"{name}_call") if name in _CLIENT_BUILT_INS else None

    def runs_on_server(self, call: WireCall) -> bool:
        return call.type == "mcp_approval_request"

    def needs_confirmation(self, call: WireCall) -> bool:
        return call.type == "computer_call" and "pending_safety_checks" in (call.arguments or ())

    def reader(self, id_prefix: str) -> Reader:
        return ResponsesReader(id_prefix)


def stored_at(response_id: str, after_event: int | None = None) -> str:
    """Return the path to read a response again: whole, or as a stream from some event."""
    # The id is the server's text: it must not climb to another path.
    path = f"{Responses.path}/{quote(response_id, safe='').replace('.', '%2E')}"
    return path if after_event is None else f"{path}?stream=true&starting_after={after_event}"


def cancelled_at(response_id: str) -> str:
    """Return the path at which a background job is cancelled."""
    return f"{stored_at(response_id)}/cancel"


def content(parts: Parts) -> JSON:
    if len(parts) == 1 and isinstance(parts[0], str):
        return parts[0]
    return list(map(_part, parts))


def _part(part: str | Media) -> Object:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    if part.is_image:
        return {"type": "input_image", "image_url": part.url, "detail": "auto"}
    return {"type": "input_file", "filename": part.filename, "file_data": part.url}


def _plain(result: ToolResult) -> Object:
    return {"call_id": result.call.id, "output": content(result.parts)}


def _shell(result: ToolResult) -> Object:
    entries = result.data
    if not (isinstance(entries, list) and entries and all(map(_is_shell_entry, entries))):
        stream = "stderr" if result.is_error else "stdout"
        entries = [{stream: result.text, "exit_code": int(result.is_error)}]
    output = [
        {
            "stdout": entry.get("stdout", ""),
            "stderr": entry.get("stderr", ""),
            "outcome": entry.get("outcome") or {"type": "exit", "exit_code": entry["exit_code"]},
        }
        for entry in entries
    ]
    limit = (result.call.arguments or {}).get("max_output_length")
    return {"call_id": result.call.id, "output": output} | present(max_output_length=limit)


def _is_shell_entry(entry: JSON) -> bool:
    return isinstance(entry, dict) and bool(entry.get("outcome") or "exit_code" in entry)


def _patch(result: ToolResult) -> Object:
    status = "failed" if result.is_error else "completed"
    return {"call_id": result.call.id, "status": status, "output": result.text}


def _screenshot(result: ToolResult) -> Media | None:
    return next((part for part in reversed(result.media) if part.is_image), None)


def _computer(result: ToolResult) -> Object:
    output = {"type": "computer_screenshot", "image_url": (_screenshot(result) or _BLANK).url}
    checks = (result.call.arguments or {}).get("pending_safety_checks")
    acknowledged = {"acknowledged_safety_checks": checks} if checks and result.was_approved else {}
    return {"call_id": result.call.id, "output": output} | acknowledged


def _tool_search(result: ToolResult) -> Object:
    tools = result.data if isinstance(result.data, list) else []
    return {"call_id": result.call.id, "execution": "client", "tools": tools}


def _approval(result: ToolResult) -> Object:
    reason = {"reason": result.text} if result.is_error else {}
    return {"approval_request_id": result.call.id, "approve": not result.is_error} | reason


_ANSWERS: dict[str, tuple[str, Callable[[ToolResult], Object]]] = {
    "function": ("function_call_output", _plain),
    "custom_tool_call": ("custom_tool_call_output", _plain),
    "shell_call": ("shell_call_output", _shell),
    "local_shell_call": ("local_shell_call_output", lambda r: {"id": r.call.id, "output": r.text}),
    "apply_patch_call": ("apply_patch_call_output", _patch),
    "computer_call": ("computer_call_output", _computer),
    "tool_search_call": ("tool_search_output", _tool_search),
    "mcp_approval_request": ("mcp_approval_response", _approval),
}


class ResponsesReader(Reader):
    def __init__(self, id_prefix: str, earlier: Reply | None = None) -> None:
        """For a stream that is resumed, `earlier` is the part that has been read."""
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
            error = self._final.get("error")
            reply.error = read_fault(error) if error else self.error
        answered = {
            item.get("call_id") or item.get("approval_request_id")
            for item in items
            if text_in(item.get("type")).endswith(("_output", "_response", "mcp_call"))
        } - {None}
        needless = superseded(list(map(self._snapshot, items))) if items[1:] else {}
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

    def _snapshot(self, item: Object) -> Snapshot | None:
        if item.get("type") not in CALL_ITEMS:
            return None
        call = self._call(item, [])
        return Snapshot(replace(call, id=text_in(item.get("call_id"))), item.get("id") or None)

    def _read_item(self, item: Object, reply: Reply, answered: set[JSON]) -> Object:
        """Note what the item means, and return it in the form that goes back."""
        kind = text_in(item.get("type"))
        kept = without(item, "created_by")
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
        arguments = arguments_of(item)
        by_program = object_in(item.get("caller")).get("type") == "program"
        echo = {"caller": item["caller"]} if by_program else None
        name = text_in(item.get("name"))
        if kind == "computer_call":
            arguments |= present(pending_safety_checks=item.get("pending_safety_checks"))
        if kind == "function_call":
            # A function of the same name in some namespace is not the one that we declared.
            is_ours = item.get("namespace") in (None, "", "functions", name)
            kind = "function" if is_ours else "namespace"
        else:
            name = name or kind.removesuffix("_call")
        return function_call(call_id, name, arguments, type=kind, echo=echo)


def arguments_of(item: Object) -> JSON:
    """Return the arguments of a call item, in the form that a tool is given."""
    given = item.get(CALL_ITEMS.get(item["type"], "arguments"))
    if item["type"] == "custom_tool_call":
        return {"input": given}
    if item["type"] == "computer_call":
        return {"actions": item.get("actions") or [given]}
    return given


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
        without(item, "id") if item.get("type") in ("message", "function_call") else item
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
    counted = Usage(
        count_at(usage, "input_tokens"),
        count_at(usage, "output_tokens"),
        count_at(usage, "input_tokens_details.cached_tokens"),
        count_at(usage, "input_tokens_details.cache_write_tokens"),
        count_at(usage, "output_tokens_details.reasoning_tokens"),
    )
    return counted if counted.total_tokens else None
