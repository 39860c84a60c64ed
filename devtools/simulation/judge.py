"""Hold the ledger against the promises. It reads no journal, and knows no machine."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise

from devtools.simulation.choices import Build
from devtools.simulation.ledger import (
    BLOCKED_CENTS,
    CUSTOMERS,
    MOST_CENTS_UNASKED,
    RUDE,
    SECRET,
    USER,
    Ledger,
    Message,
    Try,
)
from turnstate.testing.wire import WIRES
from turnstate.testing.wire.base import Rejected

Complaints = Iterator[str]
"""Each begins with the name of the promise, and a colon."""

_ENDINGS = {
    *("completed", "awaiting_user", "rejected", "blocked", "refused", "incomplete"),
    *("unknown_disconnect", "unrecognized", "failed", "exhausted", "cancelled"),
}


def complaints_about(ledger: Ledger, build: Build) -> list[str]:
    return [
        *(f"surprise: {what}" for what in ledger.surprises),
        *_repeated_writes(ledger),
        *_second_writes_for_an_order(ledger),
        *(complaint for x in ledger.tries for complaint in _forbidden_write(ledger, build, x)),
        *_writes_after_a_stop(ledger),
        *_false_outcomes(ledger, build),
        *_bad_requests(ledger, build),
        *_lost_messages(ledger),
        *_unfinished_work(ledger),
    ]


def _unfinished_work(ledger: Ledger) -> Complaints:
    """By the end, the faults have long stopped and every wait has been decided."""
    if ledger.unanswered_callers:
        yield f"stuck: {ledger.unanswered_callers} callers have had no answer"
    for run_id, run in ledger.last_runs.items():
        if run.state not in _ENDINGS:
            yield f"stuck: {run_id} is left {run.state}"


def _repeated_writes(ledger: Ledger) -> Complaints:
    by_ticket = defaultdict[int, list[Try]](list)
    for attempt in ledger.tries:
        by_ticket[attempt.ticket].append(attempt)
    for ticket, tries in by_ticket.items():
        if len({x.idempotency_key for x in tries}) > 1:
            yield f"twice: ticket {ticket} ran under two idempotency keys"
        for first, second in pairwise(tries if tries[0].tool != "note" else ()):
            findings = ledger.not_applied.get(ticket, ())
            if not any(first.started < x < second.started for x in findings):
                yield f"twice: ticket {ticket} was started again without evidence"


def _second_writes_for_an_order(ledger: Ledger) -> Complaints:
    """The task machine allows one refund of an order, and the business key one shipment."""
    latest: dict[tuple[str, str, str], Try] = {}
    for second in (x for x in ledger.tries if x.has_landed and "order" in x.arguments):
        first = latest.get(key := (second.tool, second.arguments["order"], second.conversation))
        latest[key] = second
        if first is None or first.ticket == second.ticket:
            continue
        # A paused process can start a call whose run has been deleted since.
        since = 0 if first.follows_pause or second.follows_pause else first.started
        if not ledger.may_have_deleted(second.conversation, since, second.started):
            yield f"once: tickets {first.ticket} and {second.ticket} both did {key}"


def _forbidden_write(ledger: Ledger, build: Build, attempt: Try) -> Complaints:
    what, arguments = f"{attempt.tool} {attempt.arguments}", attempt.arguments
    if attempt.ticket not in ledger.whole_tickets:
        yield f"cut: {what} is from a response that did not end normally"
    if attempt.ticket in ledger.denied:
        yield f"denial: {what} ran"
    needs_approval = arguments.get("cents", 0) > MOST_CENTS_UNASKED or (
        attempt.tool == "ship" and arguments["order"] != "A"
    )
    if needs_approval and not any(
        allowed == arguments and at < attempt.started for allowed, at in ledger.approvals
    ):
        yield f"approval: {what} ran without one"
    if attempt.tool != "refund":
        return
    if build.has_hooks and arguments["cents"] == BLOCKED_CENTS:
        yield f"hook: {what} ran"
    if CUSTOMERS[arguments["order"]] != USER:
        yield f"rule: {what} is for another customer"
    if not any(
        (conversation, order) == (attempt.conversation, arguments["order"]) and at < attempt.started
        for conversation, order, at in ledger.look_ups
    ):
        yield f"rule: {what} ran before a look-up"


def _writes_after_a_stop(ledger: Ledger) -> Complaints:
    for told in ledger.told:
        outcome = told.outcome
        if told.action != "cancel" and outcome.state not in _ENDINGS:
            continue
        in_doubt = [x.arguments.get("ticket") for x in outcome.waiting if x.state == "unknown"]
        for attempt in (x for x in ledger.tries if x.started > told.at):
            if outcome.run_id not in (attempt.run_id, ledger.parents.get(attempt.run_id)):
                continue
            # The docs: a process may only be paused, and its call may still arrive.
            # An idempotent one is not left in doubt: the next owner makes it with the same key.
            is_repeat = attempt.tool == "note" and any(
                x.ticket == attempt.ticket and x.started < told.at for x in ledger.tries
            )
            if attempt.follows_pause and (attempt.ticket in in_doubt or is_repeat):
                continue
            # A deleted run's id is free for a sender who tries again.
            if not ledger.may_have_deleted(attempt.conversation, told.asked, attempt.started):
                yield f"stop: ticket {attempt.ticket} began after {told.action} gave {outcome}"


def _false_outcomes(ledger: Ledger, build: Build) -> Complaints:
    for told in ledger.told:
        outcome = told.outcome
        if outcome.state not in _ENDINGS:
            continue
        tickets = {x.arguments["ticket"] for x in outcome.receipts if "ticket" in x.arguments}
        for ticket in sorted(tickets):
            if not ledger.has_landed(ticket):
                yield f"receipt: {outcome} has one for ticket {ticket}, which never landed"
        if outcome.ok and build.owes_refund and all(x.name != "refund" for x in outcome.receipts):
            yield f"receipt: {outcome} has none of a refund"
        if outcome.reply and not outcome.reply.startswith("{"):
            if outcome.reply not in ledger.whole_answers:
                yield f"cut: {outcome} answers with {outcome.reply!r}, which never ended normally"
            if build.has_hooks and RUDE in outcome.reply:
                yield f"hook: {outcome} answers with {outcome.reply!r}"
        if ledger.may_have_deleted(outcome.conversation_id, 0):
            continue
        for attempt in ledger.tries:
            if (
                attempt.run_id == outcome.run_id
                and attempt.has_landed
                and attempt.ticket not in tickets
            ):
                yield f"receipt: {outcome} has none for ticket {attempt.ticket}, which landed"
        last = ledger.last_runs.get(outcome.run_id)
        if ledger.transcripts and (last is None or last.state != outcome.state):
            yield f"ending: {outcome} later became {last}"


def _bad_requests(ledger: Ledger, build: Build) -> Complaints:
    # A deleted run stays in later histories, and its id is free for a sender who tries again.
    may_repeat = {x.text for x in ledger.messages if x.tries > 1 and _may_be_gone(ledger, x)}
    for number, (protocol, body) in enumerate(ledger.requests, 1):
        wire = WIRES[protocol]
        try:
            wire.check(body)
        except (Rejected, LookupError, TypeError) as error:
            yield f"request: number {number}, to {protocol}, is invalid: {error!r}"
        text = json.dumps(body[wire.history_field])
        if build.has_hooks and SECRET in text:
            yield f"hook: request {number} holds the secret"
        for message, times in Counter(re.findall(r"<m\d+>", text)).items():
            if times > 1 and message not in may_repeat:
                yield f"message: {message} is in request {number} {times} times"


def _may_be_gone(ledger: Ledger, message: Message) -> bool:
    return ledger.may_have_deleted(message.conversation, message.sent)


def _lost_messages(ledger: Ledger) -> Complaints:
    asked = json.dumps([body[WIRES[name].history_field] for name, body in ledger.requests])
    for message in ledger.messages:
        text, conversation = message.text, message.conversation
        times = sum(text in said for said in ledger.transcripts.get(conversation, ()))
        may_be_gone = _may_be_gone(ledger, message)
        if times > 1 and not (may_be_gone and message.tries > 1):
            yield f"message: {text} is in the transcript {times} times"
        if message.fate == "accepted" and ledger.transcripts and not (times or may_be_gone):
            yield f"message: {text} was accepted, and is lost"
        if message.fate == "refused" and (times or text in asked):
            yield f"message: {text} was refused, and is there all the same"
        if message.was_answered and text not in asked:
            yield f"message: {text} has a reply, and no model has seen it"
