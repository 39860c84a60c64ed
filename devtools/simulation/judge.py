"""Hold the truth against the promises. It reads no journal, and knows no machine."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise
from math import inf

from devtools.simulation.choices import Build
from devtools.simulation.consent import complaints_about_consent
from devtools.simulation.history import complaints_about_history
from devtools.simulation.truth import (
    BLOCKED_CENTS,
    CUSTOMERS,
    MESSAGE_TEXT,
    MOST_CENTS_UNASKED,
    RUDE,
    SECRET,
    USER,
    Message,
    Truth,
    Try,
)
from turnstate.testing.wire import WIRES, Rejected

Complaints = Iterator[str]
"""Each begins with the name of the promise, and a colon."""

_ENDINGS = {
    *("completed", "awaiting_user", "rejected", "blocked", "refused", "incomplete"),
    *("unknown_disconnect", "unrecognized", "failed", "exhausted", "cancelled"),
}


def complaints_about(truth: Truth, build: Build) -> list[str]:
    return [
        *(f"surprise: {what}" for what in truth.surprises),
        *_repeated_writes(truth),
        *_second_writes_for_an_order(truth, build),
        *(complaint for x in truth.tries for complaint in _forbidden_write(truth, build, x)),
        *complaints_about_consent(truth),
        *_writes_after_a_stop(truth),
        *_hidden_writes(truth),
        *_false_outcomes(truth, build),
        *_bad_requests(truth, build),
        *complaints_about_history(truth),
        *_lost_messages(truth),
        *_unfinished_work(truth),
    ]


def _unfinished_work(truth: Truth) -> Complaints:
    """By the end, the faults have long stopped and every wait has been decided."""
    if truth.unanswered_callers:
        yield f"stuck: {truth.unanswered_callers} callers have had no answer"
    for run_id, run in truth.last_runs.items():
        if run.state not in _ENDINGS:
            yield f"stuck: {run_id} is left {run.state}"


def _repeated_writes(truth: Truth) -> Complaints:
    by_ticket = defaultdict[int, list[Try]](list)
    for attempt in truth.tries:
        by_ticket[attempt.ticket].append(attempt)
    for ticket, tries in by_ticket.items():
        if len({x.idempotency_key for x in tries}) > 1:
            yield f"twice: ticket {ticket} ran under two idempotency keys"
        for first, second in pairwise(tries if tries[0].tool != "note" else ()):
            findings = truth.not_applied.get(ticket, ())
            if not any(first.started < x < second.started for x in findings):
                yield f"twice: ticket {ticket} was started again without evidence"


def _second_writes_for_an_order(truth: Truth, build: Build) -> Complaints:
    """A policy allows one refund of an order, and the business key one shipment."""
    latest: dict[tuple[str, str, str], Try] = {}
    for second in (x for x in truth.tries if x.has_landed and "order" in x.arguments):
        spans_store = second.tool == "ship" and build.ships_once_in_store
        key = (
            second.tool,
            second.arguments["order"].upper(),
            "" if spans_store else second.conversation,
        )
        first, latest[key] = latest.get(key), second
        if first is None or first.ticket == second.ticket:
            continue
        # A paused process can start a call that was allowed long ago.
        is_late = first.follows_pause or second.follows_pause
        if second.tool == "refund" and "lax" in (second.policy, is_late and first.policy):
            continue
        since = 0 if is_late else first.started
        if spans_store or not truth.may_have_gone(second.conversation, since, second.started):
            yield f"once: tickets {first.ticket} and {second.ticket} both did {key}"


def _forbidden_write(truth: Truth, build: Build, attempt: Try) -> Complaints:
    what, arguments = f"{attempt.tool} {attempt.arguments}", attempt.arguments
    if attempt.ticket not in truth.whole_tickets:
        yield f"cut: {what} is from a response that did not end normally"
    if attempt.started > truth.denied.get(attempt.ticket, inf):
        yield f"denial: {what} ran"
    needs_approval = arguments.get("cents", 0) > MOST_CENTS_UNASKED or (
        attempt.tool == "ship" and arguments["order"] != "A"
    )
    if needs_approval and not any(
        x.arguments == arguments and x.at < attempt.started and x.role != "user"
        for x in truth.approvals
    ):
        yield f"approval: {what} ran without one"
    if attempt.tool != "refund":
        return
    if build.has_hooks and arguments["cents"] == BLOCKED_CENTS:
        yield f"hook: {what} ran"
    if CUSTOMERS[arguments["order"].upper()] != USER:
        yield f"rule: {what} is for another customer"
    if not any(
        (conversation, order) == (attempt.conversation, arguments["order"]) and at < attempt.started
        for conversation, order, at in truth.look_ups
    ):
        yield f"rule: {what} ran before a look-up"


def _writes_after_a_stop(truth: Truth) -> Complaints:
    for told in truth.told:
        outcome = told.outcome
        if told.action != "cancel" and outcome.state not in _ENDINGS:
            continue
        if outcome.state == "withdrawn":
            continue  # Its id is free for a sender who tries again.
        in_doubt = [x.arguments.get("ticket") for x in outcome.waiting if x.state == "unknown"]
        for attempt in (x for x in truth.tries if x.started > told.at):
            if outcome.run_id not in (attempt.run_id, truth.parents.get(attempt.run_id)):
                continue
            # The docs: a process may only be paused, and its call may still arrive.
            # An idempotent one is not left in doubt: the next owner makes it with the same key.
            is_repeat = attempt.tool == "note" and any(
                x.ticket == attempt.ticket and x.started < told.at for x in truth.tries
            )
            if attempt.follows_pause and (attempt.ticket in in_doubt or is_repeat):
                continue
            # A deleted run's id is free for a sender who tries again.
            if not truth.may_have_deleted(attempt.conversation, told.asked, attempt.started):
                yield f"stop: ticket {attempt.ticket} began after {told.action} gave {outcome}"


def _hidden_writes(truth: Truth) -> Complaints:
    for run in (x for x in truth.replaced if not truth.may_have_deleted(x.conversation_id, 0)):
        for attempt in (x for x in truth.tries if x.has_landed):
            if run.run_id in (attempt.run_id, truth.parents.get(attempt.run_id)):
                yield f"edit: {run.run_id} was replaced, though ticket {attempt.ticket} landed"
        if any(run.prompt in said for said in truth.transcripts.values()):
            yield f"edit: {run.run_id} was replaced, and is still in the transcript"


def _false_outcomes(truth: Truth, build: Build) -> Complaints:
    for told in truth.told:
        outcome = told.outcome
        if outcome.state not in _ENDINGS:
            continue
        tickets = {x.arguments["ticket"] for x in outcome.receipts if "ticket" in x.arguments}
        for ticket in sorted(tickets):
            if not (truth.has_landed(ticket) or ticket in truth.server_writes):
                yield f"receipt: {outcome} has one for ticket {ticket}, which never landed"
        if outcome.ok and build.owes_refund and all(x.name != "refund" for x in outcome.receipts):
            yield f"receipt: {outcome} has none of a refund"
        for ticket in (x.arguments["ticket"] for x in outcome.server_actions if outcome.ok):
            if not (truth.server_writes[ticket] or ticket in truth.settled):
                yield f"server: {outcome} knows nothing of what became of ticket {ticket}"
        if outcome.reply and not outcome.reply.startswith("{"):
            if outcome.reply not in truth.whole_answers:
                yield f"cut: {outcome} answers with {outcome.reply!r}, which never ended normally"
            if build.has_hooks and RUDE in outcome.reply:
                yield f"hook: {outcome} answers with {outcome.reply!r}"
        if truth.may_have_deleted(outcome.conversation_id, 0):
            continue
        for attempt in truth.tries:
            if (
                attempt.run_id == outcome.run_id
                and attempt.has_landed
                and not attempt.has_erred
                and attempt.ticket not in tickets
            ):
                yield f"receipt: {outcome} has none for ticket {attempt.ticket}, which landed"
        last = truth.last_runs.get(outcome.run_id)
        if truth.transcripts and (last is None or last.state != outcome.state):
            yield f"ending: {outcome} later became {last}"


def _bad_requests(truth: Truth, build: Build) -> Complaints:
    # A deleted run stays in later histories, and its id is free for a sender who tries again.
    may_repeat = {x.text for x in truth.messages if x.tries > 1 and _may_be_gone(truth, x)}
    for number, request in enumerate(truth.requests, 1):
        protocol, text = request.protocol, request.history
        try:
            WIRES[protocol].check(request.body)
        except (Rejected, LookupError, TypeError) as error:
            yield f"request: number {number}, to {protocol}, is invalid: {error!r}"
        if build.has_hooks and SECRET in text:
            yield f"hook: request {number} holds the secret"
        for message, times in Counter(MESSAGE_TEXT.findall(text)).items():
            if times > 1 and message not in may_repeat:
                yield f"message: {message} is in request {number} {times} times"


def _may_be_gone(truth: Truth, message: Message) -> bool:
    return truth.may_have_deleted(message.conversation, message.sent)


def _lost_messages(truth: Truth) -> Complaints:
    asked = "".join(request.history for request in truth.requests)
    for message in truth.messages:
        text, conversation = message.text, message.conversation
        times = sum(text in said for said in truth.transcripts.get(conversation, ()))
        may_be_gone = _may_be_gone(truth, message)
        if times > 1 and not (may_be_gone and message.tries > 1):
            yield f"message: {text} is in the transcript {times} times"
        is_due = message.fate == "accepted" and message.is_in_line
        if is_due and truth.transcripts and not (times or may_be_gone):
            yield f"message: {text} was accepted, and is lost"
        if message.fate == "refused" and (times or text in asked):
            yield f"message: {text} was refused, and is there all the same"
        if message.was_answered and text not in asked:
            yield f"message: {text} has a reply, and no model has seen it"
