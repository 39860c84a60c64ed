"""A run in the order in which it happened, with what went wrong marked."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import Any, Literal

from turnstate.journal import call_events as c
from turnstate.journal import records as r
from turnstate.journal import view_changes as v
from turnstate.journal.ledger import Entry
from turnstate.machine.spec import USER
from turnstate.outcome import wording
from turnstate.outcome.outcome import Outcome, is_queued, run_of
from turnstate.outcome.turns import Turn, turn_of, turns_of_summary
from turnstate.protocols import PROTOCOLS
from turnstate.protocols.history.mends import MENDS
from turnstate.protocols.history.messages import reasoning_in
from turnstate.protocols.media import Media, Parts
from turnstate.run.call import IN_FLIGHT, Call
from turnstate.run.machines import load_machine
from turnstate.run.state import Attempt, Run

Tone = Literal["good", "waiting", "working", "bad", "plain"]

_SHORTEST_FOLD = 4
_IN_DOUBT = ("unknown_effect", "unknown", "interrupted")
_WAITING = (*c.AWAITING_A_PERSON, *_IN_DOUBT, "awaiting_result", "awaiting_user")
_PLAIN = ("cancelled", "skipped", "repeated", "duplicate", "handed_over", "denied", "no effect")
_ATTEMPTS: dict[str, str] = {
    "unknown": "lost",
    "incomplete": "cut short",
    "not_started": "not started",
}


def tone_of(state: str, kind: str | None = None) -> Tone:
    """Return the tone in which a state of a run or a call is shown."""
    kind = kind or _kinds().get(state, "final")
    if state in ("completed", "succeeded"):
        return "good"
    if state in _WAITING or kind == "waiting":
        return "waiting"
    return "working" if kind == "working" else "plain" if state in _PLAIN else "bad"


@cache
def _kinds() -> dict[str, str]:
    states = (state for name in PROTOCOLS for state in load_machine(name).spec.states.values())
    return {state.name: state.kind for state in states}


def tone_of_call(call: Call) -> Tone:
    return tone_of(call.state, call.path[-1].kind if call.path else "waiting")


def tone_of_run(outcome: Outcome[Any]) -> Tone:
    return tone_of(outcome.state, outcome.path[-1].kind if outcome.path else "working")


def label_of_run(outcome: Outcome[Any], is_interrupted: bool) -> str:
    if is_interrupted:
        return "interrupted"
    return "queued" if is_queued(outcome) else outcome.state.value


def label_of_entry(entry: Entry) -> str:
    return {"started": "unknown", "void": "no effect"}.get(entry.status, entry.status)


def is_under_way(call: Call) -> bool:
    return call.state in IN_FLIGHT


def is_notable(call: Call) -> bool:
    was_doubted = any(step.dest in ("unknown", "reconciling") for step in call.path)
    was_withheld = any(verdict.verdict == "blocked" for verdict in call.verdicts)
    return call.state != "succeeded" or was_doubted or was_withheld


@dataclass(frozen=True)
class UserMessage:
    kind = "message"
    text: str
    media: Sequence[Media]
    at: float


@dataclass(frozen=True)
class UserChoice:
    """The user's yes or no that came by a button or by `resume`, and so is in no message."""

    kind = "choice"
    text: str
    by: str | None
    at: float


@dataclass(frozen=True)
class OwnWords:
    """What turnstate itself has told or asked the user."""

    kind = "own"
    text: str
    is_question: bool
    open_question: str | None
    """The question's id, for as long as it waits for an answer."""


@dataclass(frozen=True)
class Note:
    kind = "note"
    text: str
    more: str = ""


@dataclass(frozen=True)
class Pause:
    """The wait between an attempt and the next."""

    since: float
    seconds: float | None
    """None for as long as it lasts."""
    asked_for: float | None
    """The seconds that the server asked for."""


@dataclass(frozen=True)
class AttemptItem:
    kind = "attempt"
    number: int
    turn: Turn
    calls: list[Call]
    """Those of its calls that stand with it. The others stand below the user's answer."""
    label: str
    tone: Tone
    problems: Sequence[str]
    """Why its answer was not accepted."""
    broken_rules: Sequence[str]
    """The rules that kept its text from the user."""
    reasoning: str
    shown_text: str
    """Its text, if that stands in the conversation for the user to read."""
    is_notable: bool
    pause: Pause | None

    @property
    def cause(self) -> str:
        """Why it was not used, as a sentence."""
        error, reason = self.turn.error, self.turn.generation.reason
        if self.problems:
            return " ".join(self.problems)
        if error is None:
            return f"The provider's word: {reason}." if reason else "No ending was read."
        opening = f"HTTP {error.status}" if self.turn.transport == "http_error" else "Cause"
        return f"{opening}: {error.message.rstrip('.')}."


@dataclass(frozen=True)
class Setback:
    """Attempts in a row that were not used, all for the same cause."""

    kind = "setback"
    label: str
    cause: str
    times: int
    pauses: list[Pause]


@dataclass(frozen=True)
class FoldedAttempts:
    """Attempts in a row at which nothing went wrong."""

    kind = "fold"
    attempts: list[AttemptItem]

    @property
    def calls(self) -> int:
        return sum(len(attempt.turn.actions) for attempt in self.attempts)


@dataclass(frozen=True)
class AnsweredCalls:
    """Calls that went on only once the user had been asked."""

    kind = "answered"
    calls: list[Call]


Item = UserMessage | UserChoice | OwnWords | Note | AttemptItem | FoldedAttempts | AnsweredCalls


def story_of(outcome: Outcome[Any]) -> Iterator[Item]:
    def is_routine(item: Item) -> bool:
        if not isinstance(item, AttemptItem) or item.is_notable:
            return False
        has_all_calls = bool(item.calls) and len(item.calls) == len(item.turn.actions)
        return has_all_calls and not any(call.decisions for call in item.calls)

    for is_folded, group in groupby(_with_answered_calls(_items(run_of(outcome))), is_routine):
        items = list(group)
        if is_folded and len(items) >= _SHORTEST_FOLD:
            yield FoldedAttempts([item for item in items if isinstance(item, AttemptItem)])
        else:
            yield from items


def _with_answered_calls(items: Iterable[Item]) -> Iterator[Item]:
    """Yield the items so that a receipt stands below the yes that led to it."""
    answered: list[Call] = []
    for item in items:
        is_question = isinstance(item, OwnWords) and item.is_question
        if answered and not (is_question or isinstance(item, UserMessage | UserChoice)):
            yield AnsweredCalls(answered)
            answered = []
        yield item
        if isinstance(item, AttemptItem):
            placed = {call.id for call in item.calls}
            answered = [call for call in item.turn.actions if call.id not in placed]
    if answered:
        yield AnsweredCalls(answered)


def _answered_calls(run: Run) -> set[str]:
    """Return the ids of the calls that have moved on since a question of their attempt."""
    found, is_asked = set(), False
    for record in run.journal:
        match record:
            case r.Requested():
                is_asked = False
            case r.ToldUser() if record.question:
                is_asked = True
            case r.Transition(call_id=str(call_id)):
                if is_asked and run.calls[call_id].state != "awaiting_confirmation":
                    found.add(call_id)
    return found


def _choices_in(run: Run, event: c.CallEvent) -> Iterator[UserChoice]:
    subject, verdicts = run.calls[event.call_id].name, [event]
    if isinstance(event, c.Forwarded):
        subject, verdicts = f"a call of {subject}", [x.verdict for x in event.decisions]
    for verdict in verdicts:
        if not isinstance(verdict, c.Confirmed | c.Approved | c.Denied):
            continue
        if (decider := verdict.decider) and decider.role == USER:
            word = "Declined" if isinstance(verdict, c.Denied) else "Confirmed"
            yield UserChoice(f"{word} {subject}.", decider.by, decider.at)


def chat_of(outcome: Outcome[Any]) -> Iterator[Item | Setback]:
    """Yield the story with one line before each stretch of attempts that went wrong alike."""

    def trouble(item: Item) -> tuple[str, str] | None:
        if isinstance(item, AttemptItem) and item.tone == "bad":
            return item.label, item.cause
        return None

    for found, group in groupby(story_of(outcome), trouble):
        items = list(group)
        if found:
            pauses = [x.pause for x in items if isinstance(x, AttemptItem) and x.pause]
            yield Setback(*found, len(items), pauses)
        yield from items


def troubles_of(outcome: Outcome[Any], within: str = "") -> Iterator[tuple[str, Tone, str, str]]:
    """Yield each thing that went wrong: its place on the page, its tone, a label and a line."""
    for attempt in (x for x in _items(run_of(outcome)) if isinstance(x, AttemptItem)):
        if attempt.tone == "bad":
            line = f"Attempt {attempt.number}: {attempt.cause}"
            yield attempt_anchor(outcome, attempt.number), "bad", attempt.label, within + line
        elif attempt.broken_rules:
            line = f"{within}Attempt {attempt.number}: {' '.join(attempt.broken_rules)}"
            yield attempt_anchor(outcome, attempt.number), "plain", "text withheld", line
        for call in attempt.turn.actions:
            if inner := outcome.inner_runs.get(call.id):
                yield from troubles_of(inner, f"{within}{call.name} > ")
            if is_notable(call) and call.has_ended:
                line = f"{within}{call.name} {wording.call_fate(call)}. {call.error or ''}"
                tone = "plain" if call.state == "succeeded" else tone_of_call(call)
                yield f"call-{call.id}", tone, label_of_call(call), line


def label_of_call(call: Call) -> str:
    is_settled = call.state == "succeeded" and call.path[-1].trigger == "applied"
    return "settled" if is_settled else call.state


def attempt_anchor(outcome: Outcome[Any], number: int) -> str:
    start = outcome.journal[0]
    assert isinstance(start, r.Started)
    return f"attempt-{start.nonce[:8]}-{number}" if start.parent else f"attempt-{number}"


def _user_message(parts: Parts, at: float) -> UserMessage:
    text = "\n\n".join(part for part in parts if isinstance(part, str))
    return UserMessage(text, [part for part in parts if isinstance(part, Media)], at)


def _pauses(run: Run) -> dict[int, Pause]:
    """Return the waits that led to another try or still last, by the attempt before each."""
    pauses, number, since = {}, 0, 0.0
    for record in run.journal:
        match record:
            case r.Requested():
                number += 1
            case r.Transition(call_id=None, dest="backing_off"):
                since = record.at
            case r.Transition(call_id=None, source="backing_off", trigger="waited"):
                pauses[number] = Pause(since, record.at - since, None)
    if run.state == "backing_off":
        error = run.reply.error
        pauses[number] = Pause(since, None, error.retry_after if error else None)
    return pauses


def _items(run: Run) -> Iterator[Item]:
    pauses, answered = _pauses(run), _answered_calls(run)
    # An inner run does not know how the user has answered. Its outer run shows that.
    awaits_choice = False
    attempts, summaries = enumerate(run.attempts, 1), iter(run.edits.summaries)
    for record in run.journal:
        match record:
            case r.Started() if record.is_blocked:
                yield Note("A hook blocked the prompt, which was not stored.")
            case r.Started() if run.state == "withdrawn":
                yield Note("The message was not accepted, and its words are not kept.")
            case r.Started(parts=[]):
                yield Note("This run has no prompt. It carries on an earlier task.")
            case r.Started() | r.MessageReceived():
                if isinstance(record, r.MessageReceived) and record.answers:
                    awaits_choice = False
                yield _user_message(record.parts, record.at)
            case c.CallEvent() if awaits_choice:
                yield from _choices_in(run, record)
            case r.ToldUser():
                awaits_choice |= bool(record.question) and not run.start.parent
                open_question = record.question if record == run.question else None
                yield OwnWords(
                    wording.plain_words(record.text), bool(record.question), open_question
                )
            case r.Requested():
                number, attempt = next(attempts)
                yield _attempt_item(run, number, attempt, pauses.get(number), answered)
            case v.ModelChanged(to=model, left_out=left_out):
                without = f" Not passed on: {', '.join(left_out)}." if left_out else ""
                yield Note(f"{model} takes over.{without}")
            case v.HandedOff(agent=agent):
                yield Note(f"The conversation goes to {agent or 'the first agent'}.")
            case v.Compacted(summarised=None):
                yield Note(f"Compacted. Results left out or cut: {len(record.results)}.")
            case v.Mended(mend=mend):
                yield Note(f"The history was mended: {MENDS[mend].says}.")
            case v.SummaryAsked():
                summary = next(summaries)
                last = turns_of_summary(summary)[-1:]
                used = "It is used" if summary.is_used else f"It is not used: {summary.why_unused}"
                text = last[0].content.text if last else ""
                yield Note(f"{record.model} was asked for a summary. {used}.", text)


def _attempt_item(
    run: Run, number: int, attempt: Attempt, pause: Pause | None, answered: set[str]
) -> AttemptItem:
    turn, checked = turn_of(attempt), attempt.checked
    is_sound = checked is not None and (not checked.problems or checked.lacks_only_evidence)
    label, tone = _verdict(run, attempt, turn, is_sound)
    broken_rules = wording.broken_text_rules(attempt)
    has_passed_rules = attempt.text_ruled is not None and not broken_rules
    is_no_answer = bool(turn.content.calls or not checked)
    is_unscreened = attempt.request.is_held_back and is_no_answer and not has_passed_rules
    has_trouble = bool(broken_rules) or any(_has_trouble(run, call) for call in attempt.calls)
    stands = (is_sound or (attempt.is_kept and not checked)) and not is_unscreened
    text = turn.content.text if attempt.replacement is None else attempt.replacement
    return AttemptItem(
        number=number,
        turn=turn,
        calls=[call for call in turn.actions if call.id not in answered],
        label=label,
        tone=tone,
        problems=checked.problems if checked else (),
        broken_rules=broken_rules,
        reasoning=reasoning_in(turn.content.items),
        shown_text=text if stands else "",
        is_notable=tone == "bad" or has_trouble,
        pause=pause,
    )


def _has_trouble(run: Run, call: Call) -> bool:
    inner = run.inner.get(call.id)
    return is_notable(call) or bool(
        inner and any(_has_trouble(inner, x) for x in inner.calls.values())
    )


def _verdict(run: Run, attempt: Attempt, turn: Turn, is_sound: bool) -> tuple[str, Tone]:
    status = turn.generation.status
    if attempt is run.attempts[-1] and run.state in ("generating", "retrieving"):
        return "under way", "working"
    if turn.transport == "abandoned":
        return "stopped", "plain"
    if status not in ("finished", "paused"):
        return _ATTEMPTS.get(status, status), "bad"
    if attempt.checked and not is_sound:
        return "not accepted", "bad"
    if attempt.checked:
        return ("question", "waiting") if attempt.checked.problems else ("answer", "good")
    return ("calls" if turn.content.calls else status), "plain"
