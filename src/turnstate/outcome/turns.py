"""What is known of each request to the model."""

from dataclasses import dataclass
from typing import Literal

from turnstate.journal.records import Replied, Requested
from turnstate.protocols.faults import Fault
from turnstate.protocols.history.translation import Origin
from turnstate.protocols.reply import Reply, Transport, Usage, WireCall
from turnstate.protocols.values import JSON
from turnstate.run.call import Call
from turnstate.run.state import Attempt, Summary

GenerationStatus = Literal[
    "finished",
    "paused",
    "incomplete",
    "refused",
    "failed",
    "not_started",
    "unrecognized",
    "unknown",
]


_STATUS_BY_STATE: dict[str, GenerationStatus] = {
    "answered": "finished",
    "pending_tool": "finished",
    "paused_server_turn": "paused",
    "incomplete": "incomplete",
    "refused": "refused",
    "unrecognized": "unrecognized",
    "unknown_disconnect": "unknown",
}


@dataclass(frozen=True)
class Generation:
    status: GenerationStatus
    reason: str | None
    """The provider's own word."""
    detail: str | None


@dataclass(frozen=True)
class Content:
    text: str
    calls: list[WireCall]
    """What the model asked for. Only `Turn.actions` says what ran."""
    refusal: str | None
    server_items: list[str]
    items: list[JSON]


@dataclass(frozen=True)
class Turn:
    """One attempt, which is one request to the model, and what is known of it.

    Only an attempt that is `in_history` counts against `Limits.turns`.
    """

    transport: Transport
    """Whether the response's ending was read. [Outcomes](outcomes.md) lists the values."""
    generation: Generation
    """How it ended, with the provider's own `reason` and `detail`. Its `status` is `finished`,
    `paused`, `incomplete`, `refused`, `failed`, `not_started`, `unrecognized` or `unknown`.
    """
    content: Content
    """What it held: `text`, `calls`, `refusal`, `server_items` and the raw `items`."""
    actions: list[Call]
    """The calls that turnstate took up from it."""
    in_history: bool
    """Whether the response became part of the conversation."""
    usage: Usage | None
    """None if the server did not say."""
    response_id: str | None
    request_id: str | None
    """By which the provider can find the request in its logs."""
    error: Fault | None
    """What went wrong, with a `message`, and the server's `status`, `type` and `code`."""
    started_at: float
    seconds: float | None
    model: str
    """As `PROTOCOL:NAME`."""


def _status(replied: Replied) -> GenerationStatus:
    reply = replied.reply
    if reply.never_started:
        return "not_started"
    if reply.transport in ("http_error", "unreadable"):
        return "unknown"
    return _STATUS_BY_STATE.get(replied.establishes, "failed")


def turn_of(attempt: Attempt) -> Turn:
    replied = attempt.fullest or Replied(0, Reply(), "unknown_disconnect")
    reply = replied.reply
    return Turn(
        reply.transport,
        Generation(_status(replied), reply.stop_reason, reply.detail),
        Content(reply.text, reply.calls, reply.refusal, reply.server_items, reply.items),
        attempt.calls,
        attempt.is_kept,
        reply.usage,
        reply.response_id,
        attempt.replies[0].reply.request_id if attempt.replies else None,
        reply.error,
        attempt.request.at,
        attempt.replies[-1].at - attempt.request.at if attempt.replies else None,
        str(attempt.origin),
    )


def turns_of_summary(summary: Summary) -> list[Turn]:
    """Return a summary's attempts. One that was under way when the run stopped counts as lost."""
    asked = summary.asked
    protocol, _, name = asked.model.partition(":")
    origin = Origin(protocol, name)
    if summary.ended is None:
        return [turn_of(Attempt(Requested(asked.at, None, None, False), origin=origin))]
    return [
        turn_of(
            Attempt(
                Requested(x.started_at, None, None, False),
                [Replied(x.at, x.reply, x.establishes)],
                is_kept=summary.is_used and x is summary.ended.attempts[-1],
                origin=origin,
            )
        )
        for x in summary.ended.attempts
    ]
