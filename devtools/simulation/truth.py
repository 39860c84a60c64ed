"""What happened outside turnstate, and what it told its callers. It is all that the judge reads."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from math import inf
from typing import Any, Literal

from turnstate import Outcome

USER = "ann"
CUSTOMERS = {"A": USER, "B": "bob", "C": USER}
MOST_CENTS_UNASKED = 100
BLOCKED_CENTS = 13
SECRET = "4111111111111111"
"""No model and no caller may see it, if the agent has hooks."""
MESSAGE_TEXT = re.compile(r"<m\d+>")
RUDE = "Go away"
QUOTING_POLICIES = ("machine", "facts")
"""Under these, `book` is declared with a `confirm` function."""
FILE_QUOTES = {
    "facts": "That is {nights} nights on ticket {ticket}.",
    "renamed": "Ticket {ticket} is for the {room}.",
}
"""By policy, what its file has the user confirm of a booking."""
ROOMS = ("single", "double", "suite")
MOST_NIGHTS_UNASKED = 3
SUPERVISOR_SECONDS = 2
"""Except under `lax`, a longer stay needs a supervisor in this time, and the suite a manager."""

Moment = float
"""A number that grows with each thing that happens."""


@dataclass(eq=False)
class Try:
    """One start of a tool that may change something. The model gives each call its own `ticket`."""

    tool: str
    ticket: int
    arguments: dict[str, Any]
    run_id: str
    conversation: str
    idempotency_key: str
    started: Moment
    follows_pause: bool
    """Its process was stopped a moment ago, and may have lost the run without knowing."""
    policy: str
    confirmed: str | None
    """What the tool was told that the user has said yes to."""
    has_landed: bool = False
    has_erred: bool = False


@dataclass
class Message:
    text: str
    conversation: str
    sent: Moment
    fate: Literal["accepted", "refused", "unknown"] = "unknown"
    tries: int = 0
    was_answered: bool = False
    is_in_line: bool = True
    """False if it was sent with `after=`, or to a run that was, or if it may have been edited."""
    run_id: str = ""
    follows: str | None = None
    """The run that it was sent `after=`."""
    is_yes: bool = False
    """Whether it only agrees, and is from the user who is asked."""
    stored_by: float = inf
    """A Unix time at which it was seen to be in the store."""


@dataclass(frozen=True)
class Approval:
    """A person's word for a call with these very arguments. The user's is a press of a button."""

    arguments: dict[str, Any]
    at: Moment
    role: str | None
    quote: str | None
    """The one on the page that they were looking at."""
    is_late: bool


@dataclass(frozen=True)
class Told:
    """An outcome that a caller was given, for a call that began at `asked`."""

    action: str
    outcome: Outcome[Any]
    asked: Moment
    at: Moment


@dataclass(frozen=True)
class Request:
    protocol: str
    body: dict[str, Any]
    history: str
    """The body's history, as JSON."""
    is_for_summary: bool


@dataclass
class Deletion:
    """One that was not refused. If its caller never heard, it has no end."""

    conversation: str
    run_id: str | None
    """None if the whole conversation was erased."""
    began: Moment
    ended: Moment = inf


@dataclass
class Truth:
    tries: list[Try] = field(default_factory=list)
    look_ups: list[tuple[str, str, Moment]] = field(default_factory=list)
    """Each with its conversation and its order."""
    not_applied: defaultdict[int, list[Moment]] = field(default_factory=lambda: defaultdict(list))
    """By ticket, each time that a reconciler or a person rightly said that nothing happened."""
    approvals: list[Approval] = field(default_factory=list)
    quotes: list[tuple[dict[str, Any], str, Moment]] = field(default_factory=list)
    """Each answer of the `confirm` function, after the arguments that it was asked about."""
    denied: dict[int, Moment] = field(default_factory=dict)
    """By ticket. A second try may need approval again, if the policy has changed."""
    whole_tickets: set[int] = field(default_factory=set)
    whole_answers: set[str] = field(default_factory=set)
    """Those of responses that the server ended normally."""
    server_writes: dict[int, bool] = field(default_factory=dict)
    """By ticket, whether the server has sent a result."""
    settled: set[int] = field(default_factory=set)
    """The tickets of the server's writes on which a person has given their word."""
    requests: list[Request] = field(default_factory=list)
    refused_histories: str = ""
    """Those of the requests that the model refused, one after another."""
    messages: list[Message] = field(default_factory=list)
    told: list[Told] = field(default_factory=list)
    deletions: list[Deletion] = field(default_factory=list)
    replaced: list[Outcome[Any]] = field(default_factory=list)
    """The runs whose place an edited message is known to have taken."""
    surprises: list[str] = field(default_factory=list)
    """Exceptions that the docs do not announce."""
    unanswered_callers: int = 0
    last_runs: dict[str, Outcome[Any]] = field(default_factory=dict)
    parents: dict[str, str] = field(default_factory=dict)
    transcripts: dict[str, list[str]] = field(default_factory=dict)
    """These four are read at the very end. A transcript is the texts of its user's messages."""

    def may_have_deleted(self, conversation: str, since: Moment, until: Moment = inf) -> bool:
        return any(
            x.conversation == conversation and x.began < until and x.ended > since
            for x in self.deletions
        )

    def may_have_gone(self, conversation: str, since: Moment, until: Moment) -> bool:
        """Whether it may have been erased in that time, or have lost its last run."""
        deletions = [x for x in self.deletions if x.conversation == conversation]
        during = [x for x in deletions if x.began < until and x.ended > since]
        if any(x.run_id is None for x in during):
            return True
        return any(not self._had_another_run(x, deletions) for x in during)

    def _had_another_run(self, deletion: Deletion, deletions: list[Deletion]) -> bool:
        # A message that only stands in line may yet be turned away, and then counts as no run.
        # Until its owner has looked at the line, it is `ready`.
        stays = (x for x in self.told if x.outcome.state not in ("ready", "queued", "withdrawn"))
        before = (x for x in stays if x.at < deletion.began)
        return any(
            told.outcome.conversation_id == deletion.conversation
            and not any(
                x.run_id in (told.outcome.run_id, None)
                and x.began < deletion.ended
                and x.ended > told.asked
                for x in deletions
            )
            for told in before
            if told.outcome.run_id != deletion.run_id
        )

    def has_landed(self, ticket: int) -> bool:
        return any(x.has_landed for x in self.tries if x.ticket == ticket)
