"""A conversation's transcript as people and front ends read it."""

from collections.abc import Iterator
from dataclasses import replace

from turnstate.conversation.phrases import NOT_ACCEPTED
from turnstate.conversation.transcript import (
    CallResults,
    Earlier,
    ModelTurn,
    Transcript,
    UserMessage,
)
from turnstate.protocols.history.messages import Message, MessageCall, read_history
from turnstate.protocols.media import Media
from turnstate.protocols.values import copied
from turnstate.run.call import Call
from turnstate.run.state import Run


def messages_up_to(run: Run) -> list[Message]:
    """From the conversation's first message to this run's last."""
    return [message for each in reversed(list(run.lineage())) for message in messages_of(each)]


def messages_of(run: Run) -> Iterator[Message]:
    for number, message in enumerate(_said_in(run)):
        yield message if message.id else replace(message, id=f"{run.id}#{number}")


def _said_in(run: Run) -> Iterator[Message]:
    for entry in Transcript(run).entries():
        match entry:
            case Earlier():
                yield from _with_repairs_marked(read_history(entry.items))
            case UserMessage(parts=parts, is_ours=is_ours):
                text = "\n\n".join(part for part in parts if isinstance(part, str))
                media = [part for part in parts if isinstance(part, Media)]
                if entry.as_sent:
                    text, media = next((x.text, x.media) for x in read_history([entry.as_sent]))
                yield Message(
                    "system" if is_ours else "user",
                    text,
                    media,
                    [],
                    is_ours,
                    run.id,
                    entry.at,
                    entry.id,
                )
            case ModelTurn():
                calls = list(map(_shown, entry.due))
                text = "" if entry.is_held_back else entry.text
                yield Message("assistant", text, [], calls, entry.is_rejected, run.id, entry.at)
            case CallResults():
                for call, told in zip(entry.calls, entry.results, strict=True):
                    at = call.path[-1].at
                    yield Message(
                        "tool", told.text, [*told.media], [_shown(call)], False, run.id, at
                    )


def _shown(call: Call) -> MessageCall:
    result = receipt.result if (receipt := call.receipt) else None
    return MessageCall(call.id, call.name, copied(call.wire.arguments), call.state, result)


def _with_repairs_marked(messages: list[Message]) -> list[Message]:
    """In a vendor's JSON, turnstate's own requests are known only by their words."""
    for place, message in enumerate(messages):
        if message.role == "user" and message.text.startswith(NOT_ACCEPTED):
            messages[place] = replace(message, role="system", is_internal=True)
            if place and messages[place - 1].role == "assistant":
                messages[place - 1] = replace(messages[place - 1], is_internal=True)
    return messages
