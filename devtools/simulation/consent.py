"""The judge's part on bookings: each had the user's yes to its quote, and each role's approval."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from devtools.simulation.truth import (
    FILE_QUOTES,
    MOST_NIGHTS_UNASKED,
    QUOTING_POLICIES,
    Message,
    Moment,
    Truth,
    Try,
)


class Exchange(NamedTuple):
    """A question of turnstate's, and the message that a transcript shows as the yes to it."""

    quotes: list[str]
    at: float
    answer: Message


def complaints_about_consent(truth: Truth) -> Iterator[str]:
    bookings = [x for x in truth.tries if x.tool == "book"]
    if not bookings:
        return
    exchanges = _exchanges(truth)
    yield from _yeses_used_twice(truth, bookings, exchanges)
    for attempt in (x for x in bookings if x.policy != "lax"):
        what = f"book {attempt.arguments}"
        agreed = {role: _approved_at(truth, attempt, role) for role in _roles_for(attempt)}
        for role in (role for role, at in agreed.items() if at is None):
            yield f"role: {what} ran without the {role}'s approval in time"
        if (said_yes := _confirmed_at(truth, attempt, exchanges)) is None:
            yield f"yes: {what} ran without one to {attempt.confirmed!r}"
            continue
        since = max(said_yes, _last_write_before(truth, attempt), *filter(None, agreed.values()))
        if attempt.confirmed not in _quotes_that_held(truth, attempt, since):
            yield f"quote: {what} ran on a yes to {attempt.confirmed!r}, which may not have held"


def _exchanges(truth: Truth) -> list[Exchange]:
    messages, found = {x.text: x for x in truth.messages}, {}
    for outcome in [*(x.outcome for x in truth.told), *truth.last_runs.values()]:
        for asked, said in pairwise(outcome.transcript):
            is_question = asked.role == "assistant" and asked.text.endswith("yes to confirm.")
            if is_question and (said.role, said.run_id) == ("user", asked.run_id):
                quotes = [line.removeprefix("- ") for line in asked.text.splitlines()]
                answer = messages[said.text.split()[0]]
                found[asked.id, asked.at] = Exchange(quotes, asked.at or 0, answer)
    return list(found.values())


def _yeses_used_twice(
    truth: Truth, bookings: list[Try], exchanges: list[Exchange]
) -> Iterator[str]:
    for ticket, times in Counter(x.ticket for x in bookings if x.has_landed).items():
        if times > 1:
            yield f"one yes: ticket {ticket} was booked {times} times"
    answered = defaultdict[str, list[Exchange]](list)
    for exchange in exchanges:
        answered[exchange.answer.text].append(exchange)
    for text, (first, *others) in answered.items():
        yes = first.answer
        # A deleted message's id is free for a sender who tries again.
        if others and not (yes.tries > 1 and truth.may_have_deleted(yes.conversation, yes.sent)):
            yield f"one yes: {text} has answered {len(others) + 1} questions"


def _roles_for(attempt: Try) -> Iterator[str]:
    if attempt.arguments["nights"] > MOST_NIGHTS_UNASKED:
        yield "supervisor"
    if attempt.arguments["room"] == "suite":
        yield "manager"


def _approved_at(truth: Truth, attempt: Try, role: str) -> Moment | None:
    fitting = (x for x in truth.approvals if (x.arguments, x.role) == (attempt.arguments, role))
    return min((x.at for x in fitting if x.at < attempt.started and not x.is_late), default=None)


def _confirmed_at(truth: Truth, attempt: Try, exchanges: list[Exchange]) -> Moment | None:
    """Return when the user first said yes to the quote that the tool was given."""
    if (quote := attempt.confirmed) is None:
        return None
    pressed = [x.at for x in truth.approvals if (x.role, x.quote) == ("user", quote)]
    typed = [x.answer for x in exchanges if quote in x.quotes and x.at <= x.answer.stored_by]
    if truth.may_have_deleted(attempt.conversation, 0):
        typed = truth.messages  # The question may have gone with its run.
    sent = [x.sent for x in typed if x.is_yes and x.conversation == attempt.conversation]
    return min((at for at in [*pressed, *sent] if at < attempt.started), default=None)


def _last_write_before(truth: Truth, attempt: Try) -> Moment:
    """Return when the run last started a write. A paused process may start one out of turn."""
    if attempt.follows_pause:
        return 0
    own = (x for x in truth.tries if x.run_id == attempt.run_id and not x.follows_pause)
    return max((x.started for x in own if x.started < attempt.started), default=0)


def _quotes_that_held(truth: Truth, attempt: Try, since: Moment) -> list[str]:
    """Return what the booking was quoted at between that moment and its start."""
    of_file = FILE_QUOTES.get(attempt.policy, "").format(**attempt.arguments)
    if attempt.policy not in QUOTING_POLICIES:
        return [of_file]
    return [
        f"{text} {of_file}".strip()
        for arguments, text, at in truth.quotes
        if arguments == attempt.arguments and since < at < attempt.started
    ]
