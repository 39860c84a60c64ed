"""The facts of a run in plain words, for `show` and the report."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from turnstate.conversation.transcript import OWN_WORDS
from turnstate.journal.call_events import CallDecision
from turnstate.journal.records import MessageReceived, ToldUser
from turnstate.journal.task_records import BrokenRule
from turnstate.machine.spec import USER
from turnstate.outcome.outcome import Outcome
from turnstate.outcome.turns import Turn
from turnstate.protocols.history.messages import Message
from turnstate.protocols.reply import Usage
from turnstate.run.call import Call, as_call
from turnstate.run.state import Attempt

TimeFormat = Callable[[float], str]

_ESCAPED = re.compile(r"\\([!-/:-@\[-`{-~])")
_TRANSPORT = {
    "complete": "the terminal signal was read",
    "retrieved": "the ending was read later, by the response's id",
    "unfinished": "the server was still working",
    "lost": "no terminal signal",
    "stream_error": "an error came in place of the ending",
    "http_error": "an HTTP error",
    "not_sent": "the request never left",
    "unreadable": "the reply could not be read",
    "abandoned": "the run stopped reading",
}
_CALL = {
    "succeeded": "ran and succeeded",
    "failed": "ran and failed, with no effect",
    "unknown": "was started; its effect is not known",
    "running": "was started; no result yet",
    "backing_off": "was started; it will be tried again",
    "reconciling": "was started; its reconciler is being asked",
    "errored": "ran and reported an error, possibly after some effect",
    "held": "was started; its agent is waiting",
    "handed_over": "was approved, for the server to run",
    "repeated": "did not run: it was done before",
    "duplicate": "did not run: the same response held it twice",
    "contested": "did not run: another call has its business key",
    "denied": "did not run: a person denied it",
    "invalid": "did not run: the call was invalid",
    "forbidden": "did not run: a task file does not allow it",
    "skipped": "had no effect: the run was stopped first",
    "blocked": "did not run: a hook blocked it",
    "awaiting_result": "was started; it waits for its result from outside",
    "awaiting_approval": "has not started: it waits for approval",
    "awaiting_confirmation": "has not started: it waits for the user's yes",
}
_FROM_OUTSIDE = "was started, and its result came from outside"
_FAILED_OUTSIDE = "was started, and word came from outside that it had no effect"
_NOT_CONFIRMED = "did not run: the user did not say yes"
_FOUND = {
    ("awaiting_confirmation", "deny"): "did not run: it was declined",
    ("awaiting_confirmation", "supersede"): _NOT_CONFIRMED,
    ("awaiting_confirmation", "expired"): f"{_NOT_CONFIRMED} in time",
    ("awaiting_approval", "expired"): "did not run: it was not approved in time",
    ("unknown", "applied"): "gave no result; a person said that it had its effect",
    ("reconciling", "applied"): "gave no result; its reconciler found that it had its effect",
    ("awaiting_result", "delivered"): _FROM_OUTSIDE,
    ("unknown", "delivered"): _FROM_OUTSIDE,
    ("awaiting_result", "failed_outside"): _FAILED_OUTSIDE,
    ("unknown", "failed_outside"): _FAILED_OUTSIDE,
}


def as_json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def call_text(call: Call) -> str:
    """Write a call with the defaults that the tool will use, which are part of what runs."""
    if call.arguments is None:
        return f"{call.name}({call.wire.text})"
    arguments = call.arguments | call.spec.defaults
    return f"{call.name}({as_json_text(arguments) if arguments else ''})"


def arguments_as_asked(call: Call) -> str:
    """Write the arguments that a call had before a person or a hook changed them."""
    _, arguments = json.loads(call.internal.first_signature or call.signature)
    return as_json_text(arguments)


def call_fate(call: Call) -> str:
    # An agent behind a call is started again after each wait, which repeats nothing.
    tries = f" ({call.tries} tries)" if call.tries > 1 and not call.spec.delegates else ""
    last = (call.path[-1].source, call.path[-1].trigger) if call.path else ("", "")
    fate = _FOUND.get(last) or _CALL.get(call.state, "has not started")
    if who := " and then a ".join(call.changed_by):
        return f"{fate}{tries}, with arguments that a {who} changed"
    return fate + tries


def broken_rule_text(broken: BrokenRule) -> str:
    """Say which rule was broken, and what it saw."""
    who = f"{broken.task}: " + (f"rule {broken.rule}" if broken.rule else "the state")
    what = "could not be checked" if broken.error else "forbids it"
    if broken.asks_approval:
        wanted = f"approval by {broken.role}" if broken.role else "approval"
        what = "wants the user's yes" if broken.role == USER else f"wants {wanted}"
    cause = f" ({broken.error})" if broken.error else ""
    saw = ", ".join(f"{path} = {as_json_text(value)}" for path, value in broken.saw.items())
    return f"{who} {what}{cause}; it saw {saw}" if saw else f"{who} {what}{cause}"


def call_facts(call: Call, when: TimeFormat) -> Iterator[tuple[str, str]]:
    """Yield, each with a label, what rules and people have said of a call, and who has yet to."""
    if call.quote is not None:
        yield "quote", call.quote
    withholding = [broken for verdict in call.verdicts for broken in verdict.broken_rules]
    for broken in call.broken_rules:
        yield "withheld" if broken in withholding else "rule", broken_rule_text(broken)
    for decision in call.decisions:
        yield "decision", _decision_text(decision, call, when)
    if call.needs:
        yield "needs", ", ".join(call.needs)
    if call.deadline and not call.has_ended:
        yield "deadline", when(call.deadline)


def _decision_text(decision: CallDecision, call: Call, when: TimeFormat) -> str:
    text = decision.verdict.replace("_", " ")
    if decision.by:
        text += f" by {decision.by}"
    if decision.role:
        text += f" as {decision.role}"
    text += f", {when(decision.at)}"
    if decision.reason:
        text += f"; the reason: {decision.reason}"
    if decision.quote not in (None, call.quote):
        text += f"; the quote was: {decision.quote}"
    if decision.arguments_after is not None:
        before, after = map(as_json_text, (decision.arguments_before, decision.arguments_after))
        text += f"; from {before} to {after}"
    return text


def broken_text_rules(attempt: Attempt) -> list[str]:
    """Say which rules kept an attempt's text from the user."""
    beside_calls = attempt.text_ruled.broken if attempt.text_ruled else []
    in_answer = attempt.checked.broken_rules if attempt.checked else []
    return [broken_rule_text(broken) for broken in [*beside_calls, *in_answer]]


def plain_words(text: str) -> str:
    """Return turnstate's own words without their escapes, for a place that renders no Markdown."""
    return _ESCAPED.sub(r"\1", text)


def is_own_words(message: Message) -> bool:
    return message.role == "assistant" and OWN_WORDS in (message.id or "")


def message_text(message: Message) -> str:
    return plain_words(message.text) if is_own_words(message) else message.text


def reply_parts(outcome: Outcome[Any]) -> tuple[str, str]:
    """Split the reply into the model's words and turnstate's own. Either may be empty."""
    reply = outcome.reply or ""
    told = next((x for x in reversed(outcome.journal) if isinstance(x, ToldUser)), None)
    is_answered = told and told.question and outcome.state != "awaiting_confirmation"
    if told is None or is_answered or not reply.endswith(told.text):
        return reply, ""
    return reply.removesuffix(told.text).rstrip(), plain_words(told.text)


def later_words(outcome: Outcome[Any]) -> Iterator[tuple[str, str]]:
    """Yield, each with a label, the user's later messages and what turnstate has told them."""
    for record in outcome.journal:
        if isinstance(record, ToldUser):
            yield "asked" if record.question else "told", plain_words(record.text)
        elif isinstance(record, MessageReceived):
            yield "said yes" if record.answers else "and then", "\n\n".join(map(str, record.parts))


def usage_text(usage: Usage | None) -> str:
    if usage is None:
        return "unknown"
    text = f"{usage.input_tokens:,} in, {usage.output_tokens:,} out"
    extras = {"cached": usage.cached_tokens, "reasoning": usage.reasoning_tokens}
    if details := ", ".join(f"{count:,} {name}" for name, count in extras.items() if count):
        text += f" ({details})"
    if usage.cost is not None:
        text += f", ${usage.cost:.4f}"
    if lost := usage.unknown_attempts:
        noun = "attempts" if lost > 1 else "attempt"
        text += f", plus {lost} {noun} of unknown size and cost"
    return text


def four_facts(turn: Turn) -> dict[str, str]:
    generation, content = turn.generation, turn.content
    transport = f"{turn.transport}: {_TRANSPORT[turn.transport]}"
    if error := turn.error:
        transport += f" ({f'{error.status}, ' if error.status else ''}{error.message})"
    reason = "/".join(filter(None, [generation.reason, generation.detail]))
    parts = [f"{len(content.text):,} characters of text"] if content.text else []
    parts += (f"a call to {call.name}" for call in content.calls)
    parts += (f"the server's {item}" for item in content.server_items)
    if content.refusal is not None:
        parts.append("a refusal")
    no_actions = "none (its calls were not run)" if content.calls else "none"
    actions = [f"{call.name} {call_fate(call)}" for call in turn.actions]
    return {
        "transport": transport,
        "generation": generation.status + (f" (the provider said {reason!r})" if reason else ""),
        "content": ", ".join(parts) or "nothing",
        "actions": "; ".join(actions) or no_actions,
    }


def is_answer(outcome: Outcome[Any], turn: Turn) -> bool:
    return outcome.reply is not None and turn is outcome.turns[-1] and not turn.content.calls


def unknowns(outcome: Outcome[Any]) -> Iterator[str]:
    for action in outcome.server_actions:
        if action.state == "unknown" and (outcome.waiting or not action.may_write):
            yield f"What came of the server's {action.name}."
    for call in outcome.calls:
        if call.state == "errored" and call.spec.delegates:
            yield f"Whether {call_text(call)} had some effect before its error."
    inner = [as_call(wait) for call in outcome.calls for wait in call.waits if wait.ref.is_inner]
    for call in [*outcome.calls, *inner]:
        is_open = call.may_have_written or call.state == "awaiting_result"
        if is_open and call.effect != "read":
            yield f"Whether {call_text(call)} had its effect."
    for name, state in outcome.task_states.items():
        copies = state if isinstance(state, dict) else {"": state}
        for key in (key for key in copies if copies[key] is None):
            yield f"The state of {name}{f' for {key}' if key else ''}."
    waiting = {call.id.rpartition("/")[2] for call in outcome.waiting}
    for doubt in (doubt for doubt in outcome.doubts if doubt.id not in waiting):
        call_as_text = f"{doubt.name}({as_json_text(doubt.arguments) if doubt.arguments else ''})"
        yield f"What follows from call {doubt.id}, {call_as_text}: {doubt.why}."
    if not (outcome.path and outcome.path[-1].kind != "working"):
        yield "How the run will end."
    lost = [str(n) for n, t in enumerate(outcome.turns, 1) if t.generation.status == "unknown"]
    if lost:
        attempts = ("attempts " if len(lost) > 1 else "attempt ") + ", ".join(lost)
        yield f"Whether the model finished in {attempts}, and how many tokens that took."
