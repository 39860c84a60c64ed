"""The guards and actions of `line.yaml`: what a message does, given the runs ahead of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple, get_args

from turnstate.errors import ConversationBlocked, RunBusy, TurnstateError, UsageError
from turnstate.journal.records import Started
from turnstate.machine.spec import Guards, Kind, Vocabulary
from turnstate.run.requirements import Identity, may_take_in
from turnstate.run.state import Run
from turnstate.run.update import Actions
from turnstate.support.advice import Advice, advised
from turnstate.support.cached import cached_property

TAKEN_IN, WITHDRAWN = SET_ASIDE = "taken_in", "withdrawn"
"""The endings of a message that gets no turn of its own. Its run leaves the line."""

Then = Literal["wait", "adopt", "adopt_next", "supersede", "judge", "confirm"]
"""The actions that a message's owner does, once the store's transaction is over."""

Sender = Literal["waits", "detached", "gone"]
"""Whether a message's sender waits for its outcome, may have left, or is not its owner at all."""


class Activity(NamedTuple):
    """What others need to know of a run that has not ended, or that has an owner."""

    run_id: str
    place: int | None
    """In its conversation's line. None for a branch or an inner run."""
    state: str
    kind: Kind
    length: int
    """Of its journal."""
    updated_at: float
    has_owner: bool
    is_stop_wanted: bool


@dataclass
class LineMessage:
    """A message that has not had its turn, as its owner knows it."""

    start: Started
    state: str = "sent"
    """In `line.yaml`."""
    sender: Sender = "waits"
    obstacle: ConversationBlocked | None = None
    """Why its owner cannot move a run ahead of it on."""
    is_yes: bool | None = None
    """Whether it agrees to the question that it came after. None until that has been asked."""
    follows_ended: float | None = None
    """As it arrives: when the last message of the line was sent, if that one has ended."""


@dataclass
class Verdict:
    """What a row has decided. The store stops, posts and withdraws, and the owner does the rest."""

    state: str
    ahead: Sequence[Activity] = ()
    stops: list[str] = field(default_factory=list)
    receiver: str | None = None
    """The run that is to take the message in, or that has."""
    refusal: TurnstateError | None = None
    then: Then | None = None
    question: str | None = None
    """The id of the question that is open as the message arrives."""
    is_stopped: bool = False
    """Whether no row was asked, since the message's own run has been told to stop."""


@dataclass
class LineFacts:
    message: LineMessage
    verdict: Verdict
    lease_seconds: float
    read: Callable[[str], Run]

    @property
    def front(self) -> Activity:
        return self.verdict.ahead[0]

    @cached_property
    def front_run(self) -> Run:
        return self.read(self.front.run_id)


GUARDS = Guards()
guard = GUARDS.add


@guard
def prompt_was_blocked(facts: LineFacts) -> bool:
    return facts.message.start.is_blocked


@guard
def rejects(facts: LineFacts) -> bool:
    return facts.message.start.if_busy == "reject"


@guard
def replaces(facts: LineFacts) -> bool:
    return facts.message.start.if_busy == "replace"


@guard
def steers(facts: LineFacts) -> bool:
    """Return whether it is to join the front. No run hears one that was sent at a question."""
    start = facts.message.start
    return start.if_busy == "steer" and start.answers is None


@guard
def sender_waits(facts: LineFacts) -> bool:
    return facts.message.sender == "waits"


@guard
def sender_is_detached(facts: LineFacts) -> bool:
    return facts.message.sender == "detached"


@guard
def sender_is_gone(facts: LineFacts) -> bool:
    return facts.message.sender == "gone"


@guard
def line_is_clear(facts: LineFacts) -> bool:
    return not facts.verdict.ahead


@guard
def line_is_abandoned(facts: LineFacts) -> bool:
    """Return whether no run ahead has had an owner for a whole lease."""
    idle_since = facts.message.start.at - facts.lease_seconds
    return all(not run.has_owner and run.updated_at < idle_since for run in facts.verdict.ahead)


@guard
def front_waits(facts: LineFacts) -> bool:
    """Return whether the front waits for a person or a result. With an owner, it is going on."""
    return facts.front.kind == "waiting" and not facts.front.has_owner


@guard
def front_is_interrupted(facts: LineFacts) -> bool:
    return facts.front.kind == "working" and not facts.front.has_owner


@guard
def front_is_in_doubt(facts: LineFacts) -> bool:
    return facts.front.state == "unknown_effect"


@guard
def front_awaits_write(facts: LineFacts) -> bool:
    """Return whether it waits for a write's result. To cancel would leave the write in doubt."""
    waits = facts.front_run.waits
    return any(wait.state == "awaiting_result" and wait.terms.effect != "read" for wait in waits)


@guard
def front_is_anothers(facts: LineFacts) -> bool:
    theirs, ours = facts.front_run.requirements, facts.message.start.duty
    return bool(theirs and ours and theirs.agent != ours.agent)


@guard
def front_takes_it_in(facts: LineFacts) -> bool:
    return may_take_in(facts.front_run, facts.message.start)


@guard
def front_asks_user(facts: LineFacts) -> bool:
    return facts.front.state == "awaiting_confirmation"


@guard
def question_is_open(facts: LineFacts) -> bool:
    """Return whether the front waits for the user's answer, and this agent can give it that."""
    is_asking = front_asks_user(facts) and front_waits(facts)
    return is_asking and not (front_is_anothers(facts) or has_obstacle(facts))


@guard
def follows_lost_answer(facts: LineFacts) -> bool:
    """Return whether a message came after the front's question, and ended with that still open."""
    sent_at = facts.message.follows_ended
    if sent_at is None or not front_asks_user(facts):
        return False
    return (question := facts.front_run.question) is not None and sent_at > question.at


@guard
def has_messages_ahead(facts: LineFacts) -> bool:
    return len(facts.verdict.ahead) > 1


@guard
def next_is_interrupted(facts: LineFacts) -> bool:
    """Return whether the message right behind the front is another, and has no owner."""
    return any(not run.has_owner for run in facts.verdict.ahead[1:2])


@guard
def may_answer(facts: LineFacts) -> bool:
    """Return whether it came after the front's question, from the sender who was asked."""
    asking, start = facts.front_run, facts.message.start
    is_in_time = asking.question is not None and start.answers == asking.question.question
    return is_in_time and Identity.of(start) == Identity.of(asking.start)


@guard
def is_judged(facts: LineFacts) -> bool:
    return facts.message.is_yes is not None


@guard
def says_yes(facts: LineFacts) -> bool:
    return facts.message.is_yes is True


@guard
def has_obstacle(facts: LineFacts) -> bool:
    obstacle = facts.message.obstacle
    return obstacle is not None and any(x.run_id == obstacle.run_id for x in facts.verdict.ahead)


@guard
def is_held_up(facts: LineFacts) -> bool:
    return front_waits(facts) or has_obstacle(facts)


ACTIONS = Actions()
action = ACTIONS.add


def _left_to_owner(then: Then, facts: LineFacts) -> None:
    facts.verdict.then = then


ACTIONS.update({then: partial(_left_to_owner, then) for then in get_args(Then)})


@action
def confirm(facts: LineFacts) -> None:
    """Leave the yes in the front's inbox, from which it can be taken only once."""
    facts.verdict.then, facts.verdict.receiver = "confirm", facts.front.run_id


@action
def note_question(facts: LineFacts) -> None:
    question = facts.front_run.question
    facts.verdict.question = question.question if question else None


@action
def post(facts: LineFacts) -> None:
    facts.verdict.receiver = facts.front.run_id


@action
def stop(facts: LineFacts) -> None:
    at_work = (run for run in facts.verdict.ahead if run.kind == "working")
    facts.verdict.stops = [run.run_id for run in at_work if not run.is_stop_wanted]


@action
def refuse(facts: LineFacts) -> None:
    facts.verdict.refusal = facts.message.obstacle if has_obstacle(facts) else _refusal(facts)


def _refusal(facts: LineFacts) -> TurnstateError:
    """Return an error that says what holds the conversation up, and what to do about it."""
    name, front = facts.message.start.conversation, facts.front
    if not front_waits(facts) or (front_asks_user(facts) and not front_is_anothers(facts)):
        return RunBusy(f"Conversation {name!r} is busy with run {front.run_id!r}.")
    if replaces(facts) and front_is_anothers(facts) and not front_is_in_doubt(facts):
        return UsageError(f"Run {front.run_id!r} belongs to another agent. Replace it with that.")
    awaited, remedy = _awaited(facts)
    if front_takes_it_in(facts):
        other_way = Advice(
            'Or leave the message with that run, by if_busy="steer".',
            shell="Or leave the message with that run, by --if-busy steer.",
        )
    else:
        other_way = Advice(
            "That run has other checks, given= or labels=, so it takes no such message in.",
            shell="That run has other checks, --given or --label, so it takes no such message in.",
        )
    known = f"Conversation {name!r} waits in run {front.run_id!r} for {awaited}."
    return advised(ConversationBlocked(known, front.run_id), remedy, other_way)


def _awaited(facts: LineFacts) -> tuple[str, Advice]:
    """Return what the run in front waits for, and how to give it that."""
    if front_is_in_doubt(facts):
        return "a call whose effect is not known", Advice(
            "Settle it with resume(settle=...).",
            shell="Settle it with resume --settle.",
            page="First say whether it happened.",
        )
    result = Advice(
        "Pass that first, with resume(results=...).",
        shell="Pass that first, with resume --result.",
        page="Give the result first.",
    )
    if front_awaits_write(facts):
        return "the result of a call that may have changed something", result
    if front_asks_user(facts):
        return "the user's yes, which only its own agent can take", Advice("")
    if facts.front.state == "awaiting_result":
        return "a result", result
    return "a decision", Advice(
        'Approve or deny its calls, or deny them with if_busy="replace".',
        shell="Approve or deny its calls, or deny them with --if-busy replace.",
        page="Approve or deny its calls first.",
    )


LINE_VOCABULARY = Vocabulary(GUARDS, ACTIONS)
