"""The steps of a script, written out or taken from a stored run.

Each step is one reply, in no protocol's words.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from turnstate.outcome.outcome import Outcome
from turnstate.outcome.turns import Turn
from turnstate.protocols.values import Object


@dataclass(frozen=True)
class Part:
    kind: Literal["text", "thinking", "call", "server_call", "item"]
    text: str = ""
    """The words, or a call's arguments."""
    name: str = ""


@dataclass(frozen=True)
class Break:
    kind: Literal["cut", "close", "stall", "keep_alive", "error"]
    at: int | None = None
    error: Object = field(default_factory=dict)


@dataclass(frozen=True)
class Canned:
    status: int
    headers: Mapping[str, str]
    body: bytes | None = None
    error: Object = field(default_factory=dict)


@dataclass(frozen=True)
class Step:
    """One reply. Add steps with `+` to put their content in one response."""

    parts: tuple[Part, ...] = ()
    ending: Literal["normal", "refusal", "cap", "pause"] = "normal"
    reason: str | None = None
    uses_whole_cap: bool = False
    tokens: tuple[int, int] | None = None
    break_: Break | None = None
    canned: Canned | None = None
    chunk_sizes: tuple[int, ...] = ()
    is_json: bool = False
    is_stored: bool = False
    polls: int | None = None

    def __add__(self, other: "Step") -> "Step":
        if replace(self, parts=()) != Step():
            raise ValueError("Add the content first, then wrap it: cut(say(...) + call(...)).")
        return replace(other, parts=self.parts + other.parts)

    def with_usage(self, input_tokens: int, output_tokens: int) -> "Step":
        """Report the given token counts."""
        return replace(self, tokens=(input_tokens, output_tokens))

    def in_chunks(self, *sizes: int) -> "Step":
        """Send the body in network chunks of the given sizes, over and over."""
        if not sizes or min(sizes) < 1:
            raise ValueError("Chunk sizes must be 1 or more.")
        return replace(self, chunk_sizes=sizes)

    def as_json(self) -> "Step":
        """Answer with one JSON body, although a stream was asked for."""
        return replace(self, is_json=True)


_NOTHING = Step()


def say(text: str) -> Step:
    """Reply with text."""
    return Step((Part("text", text),) if text else ())


def think(text: str) -> Step:
    """Reply with reasoning, and the signature or ciphertext that must come back untouched."""
    return Step((Part("thinking", text),))


def call(tool: Any, arguments: Mapping[str, Any] | str | None = None, /, **named: Any) -> Step:
    """Call a tool, or a name. A string goes out as the arguments' text, valid or not."""
    text = arguments if isinstance(arguments, str) else json.dumps({**(arguments or {}), **named})
    return Step((Part("call", text, getattr(tool, "__name__", tool)),))


def server_call(name: str = "web_search") -> Step:
    """Use a tool that the server runs itself. Chat and Ollama have none, and send nothing."""
    return Step((Part("server_call", '{"query": "news"}', name),))


def item(fields: Object) -> Step:
    """Send a Responses output item or a Messages block, exactly as given."""
    return Step((Part("item", json.dumps(fields)),))


def refuse(step: Step = _NOTHING) -> Step:
    """Decline, after any content. Ollama has no signal for it, so there it is only words."""
    return replace(step, ending="refusal")


def truncate(step: Step = _NOTHING, *, admit: bool = True) -> Step:
    """Hit the token cap. With `admit=False`, report a normal ending all the same, as some servers
    do.
    """
    return replace(step, ending="cap" if admit else "normal", uses_whole_cap=True)


def pause(step: Step | None = None) -> Step:
    """End with Messages' `pause_turn`. Other servers carry on by themselves, and skip the step."""
    return replace(step or server_call(), ending="pause")


def end_with(reason: str, step: Step = _NOTHING) -> Step:
    """End with any stop reason. For Responses, write the status and its detail: `failed.code`."""
    return replace(step, reason=reason)


def cut(
    step: Step = _NOTHING, *, at: int | None = None, cleanly: bool = False, stored: bool = False
) -> Step:
    """Break the connection after `at` bytes, or else just before the ending.

    `cleanly` ends the HTTP body properly. With `stored`, Responses can still read it by id.
    """
    return replace(step, break_=Break("close" if cleanly else "cut", at), is_stored=stored)


def stall(step: Step = _NOTHING, *, at: int | None = None, keep_alive: bool = False) -> Step:
    """Go quiet after `at` bytes, or else just before the ending, until the client hangs up."""
    return replace(step, break_=Break("keep_alive" if keep_alive else "stall", at))


def stream_error(
    step: Step = _NOTHING, *, type: str = "overloaded_error", message: str = "Try again later."
) -> Step:
    """Send an error event in place of the ending, under HTTP 200."""
    return replace(step, break_=Break("error", error={"type": type, "message": message}))


def queued(step: Step, *, polls: int = 1) -> Step:
    """Reply as a Responses background job that is in progress for the first `polls` reads."""
    return replace(step, polls=polls, is_stored=True)


def http_error(
    status: int,
    message: str = "The scripted model says no.",
    *,
    code: str | None = None,
    headers: Mapping[str, str] | None = None,
) -> Step:
    """Turn the request down with `status`."""
    error = {"type": "error", "message": message, "code": code}
    return Step(canned=Canned(status, headers or {}, error=error))


def raw(body: str | bytes, *, content_type: str = "text/event-stream", status: int = 200) -> Step:
    """Answer with exactly the bytes of `body`."""
    data = body.encode() if isinstance(body, str) else body
    return Step(canned=Canned(status, {"content-type": content_type}, data))


def steps_of(outcome: Outcome[Any]) -> Iterator[Step]:
    """Yield a step for each attempt that reached the server, with its text, calls and ending."""
    for turn in outcome.turns:
        if turn.transport == "http_error" and turn.error:
            yield http_error(turn.error.status or 500, turn.error.message, code=turn.error.code)
        elif turn.transport != "not_sent":
            yield _ended_like(turn, _content(turn))


def _content(turn: Turn) -> Step:
    step = say(turn.content.text)
    for asked in turn.content.calls:
        step += call(asked.name, asked.text)
    return step


def _ended_like(turn: Turn, step: Step) -> Step:
    if turn.transport == "stream_error" and turn.error:
        return stream_error(step, type=turn.error.type or "error", message=turn.error.message)
    if turn.transport not in ("complete", "retrieved"):
        return cut(step)
    match turn.generation.status:
        case "finished":
            return step
        case "refused":
            return refuse(step)
        case "incomplete":
            return truncate(step)
        case "paused":
            return pause(step if step.parts else None)
    reason = ".".join(filter(None, [turn.generation.reason, turn.generation.detail]))
    return end_with(reason, step)
