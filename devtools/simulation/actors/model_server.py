"""A model that says random things in any protocol, on a transport that opens no socket."""

import asyncio
import json
from collections.abc import AsyncIterator
from functools import cache, partial
from typing import Any

import anthropic
import httpx2
import openai

from devtools.simulation.truth import (
    BLOCKED_CENTS,
    MOST_CENTS_UNASKED,
    MOST_NIGHTS_UNASKED,
    ROOMS,
    RUDE,
    Request,
)
from devtools.simulation.world import WORLD, World
from turnstate import Model
from turnstate.testing import call, item, refuse, say, think, truncate
from turnstate.testing.script import Step
from turnstate.testing.wire import WIRES, Turn, encode

_WINDOW_CHARACTERS = 1800
_BREAKS = ("cut", "cut", "closed", "stalled", "error event")
_TROUBLES = (*_BREAKS, "unreachable", "500", "429", "no credit", "400", "cap", "refusal")


@cache
def _client(protocol: str) -> Any:
    url = "http://127.0.0.1" + WIRES[protocol].base_path
    transport = httpx2.MockTransport(partial(_respond, protocol))
    http = httpx2.AsyncClient(transport=transport, base_url=url, trust_env=False)
    if protocol == "ollama":
        return http
    make = anthropic.AsyncAnthropic if protocol == "messages" else openai.AsyncOpenAI
    return make(base_url=url, api_key="simulated-key", http_client=http)


@cache
def model(protocol: str, name: str) -> Model:
    # So that a lost response is asked for by its id, and an erasure has to reach the server.
    params = {"store": True} if protocol == "responses" else {}
    return Model(f"{protocol}:{name}", client=_client(protocol), params=params)


def _respond(protocol: str, request: httpx2.Request) -> httpx2.Response:
    world, wire = WORLD.get(), WIRES[protocol]

    def error(status: int, message: str, code: str | None = None) -> httpx2.Response:
        body = wire.error_body({"type": "error", "message": message, "code": code})
        return httpx2.Response(status, json=body)

    if (request.method, request.url.path) != ("POST", wire.path):
        return error(404, "Not found.")
    body = json.loads(request.content)
    size = len(encode(body[wire.history_field]))
    is_summary = not body.get("tools")
    history = json.dumps(body[wire.history_field])
    world.truth.requests.append(Request(protocol, body, history, is_summary))
    world.note(f"request: {'summary' if is_summary else body['model']}", protocol, size)
    if world.setup.build.compacts and size > _WINDOW_CHARACTERS and world.goes_wrong(0.4):
        world.note("model: overflow")
        return error(400, "The prompt is too long.", "context_length_exceeded")
    trouble = None
    if world.goes_wrong(world.setup.model_trouble):
        world.note(f"model: {(trouble := world.random.choice(_TROUBLES))}")
    match trouble:
        case "unreachable":
            raise httpx2.ConnectError("refused", request=request)
        case "500" | "429" | "400":
            return error(int(trouble), "Not now.")
        case "no credit":
            return error(402, "Your credit balance is too low.", "insufficient_quota")
    step = _answer(world) if is_summary else _step(world, body, wire.history_field)
    if world.setup.has_server_tools and protocol == world.setup.build.protocol and not is_summary:
        step = _server_write(world, protocol) + step if world.goes_wrong(0.25) else step
    if trouble == "cap":
        step = truncate(step)
    elif trouble == "refusal" and protocol != "ollama":
        step = refuse(step)
        world.truth.refused_histories += history
    elif trouble not in _BREAKS:
        _note_whole(world, step)
    rendered = wire.render(step, Turn(next(world.numbers), size // 4, 10))
    frames = rendered.content if trouble in _BREAKS else rendered.frames
    if trouble == "error event":
        frames = [*frames, wire.error_frame({"type": "overloaded_error", "message": "Overloaded"})]
    stream = _Stream(world, b"".join(frames), trouble)
    return httpx2.Response(200, headers={"content-type": wire.content_type}, stream=stream)


def _server_write(world: World, protocol: str) -> Step:
    """A remote MCP server's tool, which the provider calls. Its result may never be sent."""
    ticket, has_result = next(world.numbers), world.chance(0.6)
    world.truth.server_writes[ticket] = has_result
    world.note(f"server write: {'with' if has_result else 'without'} a result", ticket)
    named, arguments = {"id": f"mcp_{ticket}", "name": "wire"}, {"ticket": ticket}
    if protocol == "responses":
        ending = {"status": "completed", "output": "Sent."} if has_result else {"status": "calling"}
        fields = {"type": "mcp_call", "server_label": "bank", "arguments": json.dumps(arguments)}
        return item(named | fields | ending)
    use = item(named | {"type": "mcp_tool_use", "server_name": "bank", "input": arguments})
    result = {"type": "mcp_tool_result", "tool_use_id": named["id"], "content": "Sent."}
    return use + item(result) if has_result else use


def _note_whole(world: World, step: Step) -> None:
    for part in step.parts:
        if part.kind == "text":
            world.truth.whole_answers.add(part.text)
        elif part.kind == "call" and (ticket := json.loads(part.text).get("ticket")):
            world.truth.whole_tickets.add(ticket)


class _Stream(httpx2.AsyncByteStream):
    def __init__(self, world: World, data: bytes, trouble: str | None) -> None:
        self._world, self._data, self._trouble = world, data, trouble

    async def __aiter__(self) -> AsyncIterator[bytes]:
        world, data = self._world, self._data
        middle = world.random.randrange(len(data) + 1)
        yield data[:middle]
        await world.take_time(1)
        if self._trouble == "cut":
            raise httpx2.ReadError("reset")
        yield data[middle:]
        if self._trouble == "stalled":
            await asyncio.Event().wait()


def _answer(world: World) -> Step:
    return say(f"{RUDE if world.goes_wrong(0.03) else 'Answer'} {next(world.numbers)}.")


def _step(world: World, body: dict[str, Any], history_field: str) -> Step:
    last = json.dumps(body[history_field][-1])
    has_results = any(x in last for x in ('"tool"', '"tool_result"', '"function_call_output"'))
    if world.is_calm or world.chance(0.7 if has_results else 0.15):
        return _answer(world)
    tools = world.setup.tools if body["model"] in ("desk", "spare") else world.setup.inner_tools
    step = think("Let me see.") if world.chance(0.15) else Step()
    for name in world.random.choices(tools, k=world.random.choice((1, 1, 2, 3))):
        step += _calls(world, name)
    world.note("calls", *(f"{x.name}{x.text}" for x in step.parts if x.kind == "call"))
    return step


def _calls(world: World, name: str) -> Step:
    order, ticket = world.random.choice("AAAAAaBBCC"), next(world.numbers)
    if world.goes_wrong(0.02):
        return call(name, nonsense=True)
    match name:
        case "refund":
            cents = world.random.choice((50, 50, MOST_CENTS_UNASKED + 1, BLOCKED_CENTS))
            first = call("look_up", order=order) if world.chance(0.7) else Step()
            made = call(name, order=order, cents=cents, ticket=ticket)
            return first + made
        case "ship":
            return call(name, order=order, ticket=ticket)
        case "book":
            nights = world.random.choice((1, 1, MOST_NIGHTS_UNASKED + 1))
            return call(name, room=world.random.choice(ROOMS), nights=nights, ticket=ticket)
        case "clerk":
            return call(name, prompt=f"Errand {ticket}.")
        case "transfer_to_billing" | "survey":
            return call(name)
    made = call(name, ticket=ticket)
    return made + made if name == "export" and world.chance(0.1) else made
