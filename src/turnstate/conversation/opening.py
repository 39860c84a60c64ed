"""What a caller starts a run with, and the first record that is made of it."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_core import to_jsonable_python

from turnstate.conversation.inheritance import inheritance
from turnstate.errors import UsageError
from turnstate.journal.beginnings import Inheritance
from turnstate.journal.records import IfBusy, Started
from turnstate.journal.verdicts import HookVerdict
from turnstate.protocols.base import Protocol
from turnstate.protocols.history.shapes import foreign_mark
from turnstate.protocols.media import Media, Parts
from turnstate.protocols.values import JSON, Object, clean_text, wellformed
from turnstate.run.duty import duty_of
from turnstate.run.plan import Plan
from turnstate.run.state import Run

_MOST_GIVEN = 100_000


@dataclass(frozen=True)
class Opening:
    """What a caller starts a run with."""

    parts: Parts = ()
    history: list[JSON] = field(default_factory=list)
    conversation: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    given: Object | None = None
    if_busy: IfBusy | None = None
    """None for a run that does not wait in a conversation's line."""
    verdicts: list[HookVerdict] = field(default_factory=list)

    @property
    def prompt(self) -> str | None:
        return "\n\n".join(map(str, self.parts)) or None


@dataclass(frozen=True)
class Identity:
    """What a message says of whose it is. `deps` are not stored, and so cannot be compared."""

    given: str
    """As JSON, since Python takes 1 and true for equal, and rules do not."""
    labels: dict[str, str]

    @classmethod
    def of(cls, message: Opening | Started) -> "Identity":
        return cls(json.dumps(message.given or {}, sort_keys=True), message.labels)


def checked_opening(protocol: Protocol, prompt: object, history: object) -> Opening:
    parts: list[Any] = (
        [] if prompt is None else list(prompt) if isinstance(prompt, list | tuple) else [prompt]
    )
    is_usable = all(isinstance(x, Media) or (isinstance(x, str) and x.strip()) for x in parts)
    if prompt is not None and not (parts and is_usable):
        raise UsageError("The prompt must be some text, or a list of texts and Media.")
    if not protocol.reads_pdfs and any(isinstance(x, Media) and not x.is_image for x in parts):
        raise UsageError(f"The {protocol.name!r} protocol cannot carry a PDF. Send its text.")
    for image in (x for x in parts if isinstance(x, Media) and x.is_image):
        if limit := protocol.image_limit.passed_by(image.base64):
            raise UsageError(f"An image on {protocol.name!r} may have {limit}. Scale {image} down.")
    parts = [clean_text(part) if isinstance(part, str) else part for part in parts]
    return Opening(parts, [] if history is None else _checked_history(protocol, history))


def _checked_history(protocol: Protocol, history: object) -> list[JSON]:
    try:
        # A hand-written loop appends the SDK's own objects.
        items = wellformed(to_jsonable_python(history, by_alias=True, exclude_none=True))
        is_usable = isinstance(items, list) and all(
            item.keys() & {"role", "type"} for item in items
        )
        if is_usable and (mark := foreign_mark(items, protocol.name)):
            raise UsageError(f"history= is not in the {protocol.name!r} format: {mark}.")
        unanswered = protocol.unanswered_calls(items)
    except UsageError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError):
        is_usable = False
    if not is_usable:
        raise UsageError(f"history= must be a list of messages in the {protocol.name!r} format.")
    if unanswered:
        raise UsageError(
            f"history= has calls without results: {', '.join(unanswered)}. Whether they ran is "
            "not known here, so add their results first."
        )
    return list(items)


def checked_given(given: object) -> Object | None:
    if given is None:
        return None
    try:
        text = json.dumps(to_jsonable_python(given), allow_nan=False)
    except (ValueError, TypeError):
        text = ""
    if not text.startswith("{") or len(text) > _MOST_GIVEN:
        raise UsageError(
            f"given= takes a mapping of up to {_MOST_GIVEN:,} characters of JSON data."
        )
    return dict(wellformed(json.loads(text)))


def start_record(
    plan: Plan,
    opening: Opening,
    earlier: Run | None,
    *,
    run_id: str,
    nonce: str,
    at: float,
    has_deps: bool,
) -> Started:
    start = Started(
        at,
        run_id,
        nonce,
        plan.protocol.name,
        plan.model.name,
        plan.machine.spec.name,
        list(opening.parts),
        opening.history,
        labels=opening.labels,
        tasks=[task.start() for task in plan.policy.tasks] if plan.policy else [],
        given=opening.given or {},
        duty=duty_of(plan, None, has_deps=has_deps),
        conversation=opening.conversation,
        is_chat=opening.conversation is not None,
        if_busy=opening.if_busy,
        verdicts=opening.verdicts,
    )
    if earlier is None:
        return start
    if start.is_blocked:
        kept = Inheritance(earlier.id, earlier=earlier if earlier.kind == "final" else None)
        is_chat = start.is_chat or earlier.start.is_chat
        return part_of(replace(start, inherited=kept, is_chat=is_chat), earlier.start)
    inherited, duty = inheritance(plan, start, earlier)
    start = replace(start, inherited=inherited, duty=duty)
    if opening.given is None and not opening.parts:
        start = replace(start, given=earlier.start.given)
    return part_of(replace(start, is_chat=start.is_chat or earlier.start.is_chat), earlier.start)


def part_of(start: Started, other: Started) -> Started:
    """The same start, in the other run's conversation."""
    return replace(start, conversation=other.conversation_id, in_memory=other.in_memory)


def require_same_conversation(earlier: Run, opening: Opening) -> None:
    if opening.conversation not in (None, own := earlier.start.conversation_id):
        raise UsageError(
            f"Run {earlier.id!r} is part of the conversation {own!r}, and so is any run after it. "
            f"To begin {opening.conversation!r} from a copy, pass its history= instead of after=."
        )


def require_same_sender(
    start: Started, opening: Opening, after: str | None, parent: str | None
) -> None:
    """Refuse to take the opening for a repeat if anything but its words differs."""
    is_given_inherited = parent or (opening.given is None and after and not opening.parts)
    agreements = {
        "after=": (start.inherited.after if start.inherited else None) == after,
        "conversation=": opening.conversation in (None, start.conversation_id)
        and bool(start.if_busy) == bool(opening.if_busy)
        and start.parent == parent,
        "given=": is_given_inherited or Identity.of(start).given == Identity.of(opening).given,
        "labels=": start.labels == opening.labels,
    }
    for name in (name for name, agrees in agreements.items() if not agrees):
        raise UsageError(
            f"Run {start.run_id!r} exists with another {name}. A run_id names one run in the whole "
            "store, so choose a new one."
        )


def has_same_words(start: Started, opening: Opening) -> bool:
    # After a run of another store, the history is a copy of that run's.
    history = [] if start.inherited and start.inherited.after else start.history
    return (start.prompt, history) == (opening.prompt, opening.history)
