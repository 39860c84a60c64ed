"""One tool call, as the journal knows it."""

import json
import re
from dataclasses import dataclass, field

from turnstate.protocols.media import Media
from turnstate.protocols.reply import Usage, WireCall
from turnstate.protocols.values import JSON
from turnstate.run import records as r

STARTED = ("running", "backing_off", "reconciling")
IN_FLIGHT = (*STARTED, "claiming")
UNFINISHED = (*IN_FLIGHT, "queued", "awaiting_approval", "unknown", "held")


def without_try(waiting_id: str) -> str:
    """The id of the call itself, which is the same for each of its tries."""
    return re.sub(r"\.[0-9]+(?=/|\Z)", "", waiting_id)


@dataclass(slots=True)
class Call:
    """One tool call and what became of it. `id` is turnstate's own; providers reuse theirs."""

    id: str
    name: str
    arguments: JSON
    effect: r.Effect | None
    state: str = "requested"
    result: JSON = None
    error: str | None = None
    """Why there is no result, in words that are safe to show to the model."""
    exception: BaseException | None = field(default=None, repr=False, compare=False)
    tries: int = 0
    path: list[r.Transition] = field(default_factory=list, repr=False)
    idempotency_key: str = field(default="", repr=False)
    wire: WireCall = field(repr=False, kw_only=True)
    opened: r.CallOpened = field(repr=False, kw_only=True)
    repeats: r.Receipt | None = field(default=None, repr=False)
    """The earlier call with the same business key, which this one stood down for."""
    media: list[Media] = field(default_factory=list, repr=False)
    usage: Usage | None = field(default=None, repr=False)
    """What the agent behind an `as_tool` call has used."""
    held: list[r.Held] | None = field(default=None, repr=False)
    forwarded: list[r.CallNoted] = field(default_factory=list, repr=False)
    is_still_running: bool = field(default=False, repr=False)
    is_due: bool = field(default=False, repr=False)
    """False for an early read until its turn is kept."""

    @property
    def provider_id(self) -> str:
        return self.wire.id

    @property
    def receipt(self) -> r.Receipt | None:
        if self.state != "succeeded" or self.effect is None:
            return self.repeats
        return r.Receipt(
            self.id, self.name, self.arguments, self.result, self.effect, self.opened.key
        )

    @property
    def waiting_id(self) -> str:
        """It changes each time that a person has the call tried again."""
        retried = sum((s.source, s.trigger) == ("unknown", "not_applied") for s in self.path)
        return f"{self.id}.{retried + 1}" if retried else self.id

    @property
    def may_have_written(self) -> bool:
        """It was started, and nothing is known of its effect yet."""
        return self.effect != "read" and self.state in (*STARTED, "unknown")

    @property
    def inner_run_id(self) -> str:
        return f"inner-{self.idempotency_key}"

    @property
    def signature(self) -> str:
        return json.dumps([self.name, self.arguments | self.opened.defaults], sort_keys=True)

    @property
    def blockers(self) -> "list[Call]":
        """What a person would decide on: this call, or those at which its inner run waits."""
        if self.state != "held":
            return [self] if self.state in ("unknown", "awaiting_approval") else []
        return [
            Call(
                f"{self.id}/{inner.id}",
                inner.opened.wire.name,
                inner.opened.wire.arguments,
                inner.opened.effect,
                inner.state,
                error=inner.error,
                tries=inner.tries,
                wire=inner.opened.wire,
                opened=inner.opened,
            )
            for inner in self.held or ()
        ]

    def took(self, trigger: str) -> bool:
        return any(step.trigger == trigger for step in self.path)
