"""A stored run as a script."""

from collections.abc import Iterator
from typing import Any

from turnstate.outcome.outcome import Outcome
from turnstate.outcome.turns import Turn
from turnstate.testing import script as s


def steps_of(outcome: Outcome[Any]) -> Iterator[s.Step]:
    """One for each attempt that reached the server, with its text, its calls and its ending."""
    for turn in outcome.turns:
        if turn.transport == "http_error" and turn.error:
            yield s.http_error(turn.error.status or 500, turn.error.message, code=turn.error.code)
        elif turn.transport != "not_sent":
            yield _ended_like(turn, _content(turn))


def _content(turn: Turn) -> s.Step:
    step = s.say(turn.content.text)
    for call in turn.content.calls:
        step += s.call(call.name, call.text)
    return step


def _ended_like(turn: Turn, step: s.Step) -> s.Step:
    if turn.transport == "stream_error" and turn.error:
        return s.stream_error(step, type=turn.error.type or "error", message=turn.error.message)
    if turn.transport not in ("complete", "retrieved"):
        return s.cut(step)
    match turn.generation.status:
        case "finished":
            return step
        case "refused":
            return s.refuse(step)
        case "incomplete":
            return s.truncate(step)
        case "paused":
            return s.pause(step if step.parts else None)
    reason = ".".join(filter(None, [turn.generation.reason, turn.generation.detail]))
    return s.end_with(reason, step)
