"""A model that plays a script, over real HTTP, in any of the four protocols."""

import itertools
import json
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any, Self
from urllib.parse import parse_qs, urlsplit

from turnstate.agent import Agent
from turnstate.errors import UsageError
from turnstate.outcome.conversation import Conversation
from turnstate.outcome.outcome import Outcome
from turnstate.protocols import ALIASES
from turnstate.protocols.values import JSON, Object
from turnstate.run.limits import Limits
from turnstate.testing.objections import SERVERS
from turnstate.testing.script import Step, http_error, steps_of
from turnstate.testing.server import Answer, LoopbackServer
from turnstate.testing.wire import WIRES, Rejected, Rendered, Turn, encode

_PAGE = 20


_JSON = {"content-type": "application/json"}
_OUTPUT_TOKENS = 10
_CAP_WHEN_NONE = 4096


class Forgotten(Exception):
    """The request builds on something that the server does not have."""


class ServerMemory:
    def __init__(self) -> None:
        self.histories: dict[str, list[Object]] = {}
        self.items: dict[str, dict[str, Object]] = {}
        """By conversation and id. As on the real server, they outlive their conversation."""
        self._numbers = itertools.count(1)

    def open_conversation(self) -> str:
        self.histories[name := f"conv_{next(self._numbers)}"] = []
        return name

    def answer(self, method: str, name: str, item: str | None) -> Object:
        """Answer a request for a conversation, or for an `item` of it. An empty one lists all."""
        if name not in self.histories:
            raise Forgotten(name)
        items = self.items.setdefault(name, {})
        if method == "GET":
            return {"object": "list", "data": [{"id": x} for x in items][:_PAGE]}
        if item is None:
            del self.histories[name]
        else:
            items.pop(item, None)
        return {"id": item or name, "deleted": True}

    def recall(self, body: Object) -> list[Object]:
        thread = body.get("thread") or {}
        name = body.get("previous_response_id") or body.get("conversation")
        if not (name := name or thread.get("previous_message_id")):
            return []
        if name not in self.histories:
            raise Forgotten(name)
        # A thread's reply can be continued only once.
        return self.histories.pop(name) if thread else self.histories[name]

    def remember(self, body: Object, history: list[Object], response: Object) -> None:
        if name := body.get("conversation"):
            said = enumerate(history + response["output"])
            self.items[name] = {f"item_{number}": item for number, item in said}
            self.histories[name] = history + response["output"]
        if "output" in response and body.get("store") is not False:
            self.histories[response["id"]] = history + response["output"]
        elif body.get("thread"):
            reply = {"role": "assistant", "content": response["content"]}
            self.histories[response["id"]] = [*history, reply]


@dataclass
class ReceivedRequest:
    """One request for a response, and how it was answered."""

    headers: Mapping[str, str] = field(repr=False)
    """Its HTTP headers."""
    body: Object
    """Its JSON, as the protocol has it, with the model's name, the tools and the settings."""
    history: list[Object] = field(repr=False)
    """The protocol's own messages or items, oldest first, with any that the server had stored."""
    results: list[str] = field(repr=False)
    """The text of every tool result in the history, in order."""
    rendered: Rendered | None = field(default=None, repr=False)


Script = Iterable[Step] | Callable[[ReceivedRequest], Step]


@dataclass
class _Stored:
    rendered: Rendered
    polls_left: int


class ScriptedModel:
    """Each request gets the next step, and the last step repeats. A function may pick instead.

    It turns down what its protocol's vendor does. With `objects_like`, such as `"vllm"`, it also
    turns down what that server does.
    """

    def __init__(
        self, protocol: str, script: Script = (), *, objects_like: str | None = None
    ) -> None:
        self.protocol = ALIASES.get(protocol, protocol)
        if self.protocol not in WIRES:
            raise UsageError(f"Unknown protocol {protocol!r}. Choose from: {', '.join(WIRES)}.")
        self.wire = WIRES[self.protocol]
        servers = SERVERS[self.protocol]
        if objects_like not in (None, *servers):
            known = f"Known: {', '.join(servers)}."
            raise UsageError(
                f"objects_like={objects_like!r} is no server of this protocol. {known}"
            )
        self._objects_like = servers.get(objects_like or "")
        self._lock = threading.Lock()
        self.routes: dict[str, JSON] = {}
        """JSON to serve at other paths, such as Ollama's /api/show."""
        self.requests: list[ReceivedRequest]
        """Each request for a response since `play`, in order."""
        self.play(script)
        self._server = LoopbackServer(self._respond)
        self.name = f"{self.protocol}:scripted"
        """The model's name, for `Agent` or `Model`."""
        self.base_url = self._server.url + self.wire.base_path
        """Where its server listens."""

    @classmethod
    def from_run(cls, outcome: Outcome[Any] | Conversation, protocol: str | None = None) -> Self:
        """Make a model that says again what it said in a run, or in each of a conversation's.

        Text, calls and endings are replayed. Reasoning and the server's own tools are not.
        """
        runs = outcome.runs if isinstance(outcome, Conversation) else [outcome]
        steps = [step for run in runs for step in steps_of(run)]
        over = http_error(400, "The recorded run asked for no more responses.")
        return cls(protocol or runs[0].model.partition(":")[0], [*steps, over])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop its server. The end of `with` does that too."""
        self._server.stop()

    def play(self, script: Script) -> None:
        """Start over with a new script."""
        self._choose = script if callable(script) else _in_order(self.playable(script))
        self._stored: dict[str, _Stored] = {}
        self._memory = ServerMemory()
        self.requests = []
        self.other_requests: list[str] = []
        """Every other request, as `METHOD path`."""
        self.rejections: list[str] = []
        """Why a request got the 400 that the real API would have given."""
        self.objections: list[str] = []
        """Why a request was turned down for `objects_like`."""

    def forget(self) -> None:
        """Lose the responses, conversations and threads that later requests could build on."""
        self._memory.histories.clear()

    @property
    def held_items(self) -> list[Object]:
        """What it holds in conversation objects, or has left over from deleted ones."""
        return [item for items in self._memory.items.values() for item in items.values()]

    def playable(self, steps: Iterable[Step]) -> list[Step]:
        return [step for step in steps if step.ending != "pause" or self.protocol == "messages"]

    def agent(self, **settings: Any) -> Agent[Any]:
        """Make an agent that talks to the model and, unless you pass `limits`, retries at once."""
        settings.setdefault("limits", Limits(backoff_seconds=0))
        return Agent(self.name, base_url=self.base_url, **settings)

    def _respond(self, method: str, path: str, headers: Mapping[str, str], data: bytes) -> Answer:
        route = urlsplit(path).path
        if (method, route) != ("POST", self.wire.path):
            # Every agent asks an unknown server this once, to find out whether it is Ollama.
            if route != "/api/ps" or route in self.routes:
                self.other_requests.append(f"{method} {path}")
            if route in self.routes:
                return _ok(self.routes[route])
            if route == "/v1/conversations":
                return _ok({"id": self._memory.open_conversation()})
            if found := re.fullmatch("/v1/conversations/([^/]+)(?:/items/?(.*))?", route):
                with suppress(Forgotten):
                    return _ok(self._memory.answer(method, *found.groups()))
            return self._stored_response(method, path)
        try:
            body = json.loads(data)
            history = self._memory.recall(body) + body[self.wire.history_field]
            self.wire.check(body | {self.wire.history_field: history})
        except Forgotten as name:
            return self._error(404, {"type": "not_found_error", "message": f"{name} not found."})
        except (Rejected, ValueError, LookupError, TypeError, NameError) as error:
            self.rejections.append(why := f"invalid request: {error!r}")
            return self._error(400, {"type": "invalid_request_error", "message": why})
        for status, why in self._objects_like(body) if self._objects_like else ():
            self.objections.append(why)
            return self._error(status, {"type": "invalid_request_error", "message": why})
        request = ReceivedRequest(headers, body, history, self.wire.results(history))
        with self._lock:
            self.requests.append(request)
            number = len(self.requests)
        return self._answer(self._choose(request), request, number)

    def _error(self, status: int, error: Object, headers: Mapping[str, str] = _JSON) -> Answer:
        return Answer(status, {**_JSON, **headers}, [encode(self.wire.error_body(error))])

    def _answer(self, step: Step, request: ReceivedRequest, number: int) -> Answer:
        wire = self.wire
        if canned := step.canned:
            if canned.body is None:
                return self._error(canned.status, canned.error, canned.headers)
            chunks = _rechunked([canned.body], step.chunk_sizes)
            return Answer(canned.status, canned.headers, chunks)
        cap = wire.cap(request.body) or _CAP_WHEN_NONE
        output_tokens = cap if step.uses_whole_cap else min(_OUTPUT_TOKENS, cap - 1)
        tokens = step.tokens or (10 * len(request.history), output_tokens)
        request.rendered = rendered = wire.render(step, Turn(number, *tokens))
        self._memory.remember(request.body, request.history, rendered.whole)
        headers = {"content-type": wire.content_type, "x-request-id": f"req_{number}"}
        if self.protocol == "responses" and (step.is_stored or request.body.get("background")):
            self._stored[rendered.whole["id"]] = _Stored(rendered, step.polls or 0)
            if step.polls is not None and not step.break_:
                return _unfinished(rendered, "queued")
        if step.is_json:
            headers |= _JSON
        frames = [encode(rendered.whole)] if step.is_json else rendered.frames
        if not (broken := step.break_):
            return Answer(200, headers, _rechunked(frames, step.chunk_sizes))
        if broken.at is not None:
            frames = [b"".join(frames)[: broken.at]]
        else:
            frames = [frames[0][:-1]] if step.is_json else list(rendered.content)
        if broken.kind == "error":
            frames.append(wire.error_frame(broken.error))
        chunks = _rechunked(frames, step.chunk_sizes)
        if broken.kind in ("stall", "keep_alive"):
            pulse = wire.keep_alive if broken.kind == "keep_alive" else b""
            return Answer(200, headers, chunks, "stall", pulse)
        return Answer(200, headers, chunks, "cut" if broken.kind == "cut" else "close")

    def _stored_response(self, method: str, path: str) -> Answer:
        url = urlsplit(path)
        response_id, _, action = url.path.removeprefix(f"{self.wire.path}/").partition("/")
        if method == "DELETE" and self._memory.histories.pop(response_id, None) is not None:
            self._stored.pop(response_id, None)
            return _ok({"id": response_id, "deleted": True})
        if (stored := self._stored.get(response_id)) is None:
            return self._error(404, {"type": "not_found_error", "message": "Not found."})
        if action == "cancel":
            return _unfinished(stored.rendered, "cancelled")
        if stored.polls_left:
            stored.polls_left -= 1
            return _unfinished(stored.rendered, "in_progress")
        if after := parse_qs(url.query).get("starting_after"):
            headers = {"content-type": self.wire.content_type}
            return Answer(200, headers, stored.rendered.frames[int(after[0]) + 1 :])
        return _ok(stored.rendered.whole)


def _in_order(steps: list[Step]) -> Callable[[ReceivedRequest], Step]:
    upcoming = iter(steps)
    return lambda _: next(upcoming, steps[-1] if steps else Step())


def _ok(body: JSON) -> Answer:
    return Answer(200, _JSON, [encode(body)])


def _unfinished(rendered: Rendered, status: str) -> Answer:
    return _ok(rendered.whole | {"status": status, "output": [], "usage": None})


def _rechunked(frames: list[bytes], sizes: tuple[int, ...]) -> list[bytes]:
    if not sizes:
        return frames
    body, start, chunks = b"".join(frames), 0, []
    for size in cycle(sizes):
        if start >= len(body):
            break
        chunks.append(body[start : (start := start + size)])
    return chunks
