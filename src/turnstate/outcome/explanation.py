"""A run in words: what is known, what is not, and what to do next. Always one line."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import takewhile

from turnstate.machine.spec import ANY_WIRE_WORD
from turnstate.protocols.reply import Reply
from turnstate.protocols.server_tools import may_have_effects
from turnstate.run.answer.markup import WRITTEN_CALL
from turnstate.run.call import Call
from turnstate.run.loop.guards import MAX_RETRY_AFTER
from turnstate.run.state import Run

_QUOTE_LIMIT = 300
_UNPARSED_CALLS = (
    "The likely cause is the server: its chat template or tool parser does not fit this model, and "
    "leaves calls as text. Mend that, or take them from there with text_calls=True (--text-calls)."
)
_OVERFLOW = (
    "Use a model with a larger window, or begin a new conversation. A lower Limits.result_chars "
    "keeps later results shorter."
)
_NEXT_STEPS = {
    "incomplete": "Its text is only a preview, and none of its calls was made due. "
    "Allow more tokens or send less.",
    "unknown_disconnect": "Whether the model finished is not known. Its text is only a preview, "
    "and none of its calls was made due. {Go_on} to carry on.",
    "exhausted": "{Go_on} to carry on.",
    "failed": "Once the cause is gone, {go_on} to carry on.",
    "awaiting_user": "The next message carries the task on.",
    "refused": "It is not retried.",
}


def explain_run(run: Run, *, for_model: bool = False) -> str:
    """A model is not told why a row failed, since that may quote what was given."""
    if run.state == "unknown_effect":
        sentences = _unknown_effect(run)
    elif run.state == "awaiting_approval":
        sentences = _awaiting_approval(run)
    elif run.kind == "working":
        sentences = _unfinished(run)
    else:
        sentences = _ending(run)
    failed_rows = [] if for_model else [move.why for move in run.task_path if move.dest is None]
    return " ".join(
        " ".join([*sentences, *_calls(run), *failed_rows, *_lost_attempts(run)]).split()
    )


def _quote(text: str) -> str:
    text = " ".join(text[: _QUOTE_LIMIT * 4].split())
    return text[:_QUOTE_LIMIT] + "…" if len(text) > _QUOTE_LIMIT else text


def _sentence(text: str) -> str:
    return text if text.endswith((".", "?", "!", "…")) else f"{text}."


def _names(calls: Iterable[Call]) -> str:
    counts = Counter(call.name for call in calls)
    return ", ".join(name if n == 1 else f"{name} ({n} times)" for name, n in counts.items())


def _unfinished(run: Run) -> Iterator[str]:
    if run.awaits_turn:
        yield "The message is stored, and waits for the earlier ones of its conversation."
    yield f"The run has not ended; its last recorded state is {run.state}."
    if started := _names(call for call in run.in_flight.values() if call.tries):
        yield f"Started, with no result yet: {started}."
    yield "If its process is gone, resume it."


def _unknown_effect(run: Run) -> Iterator[str]:
    if not run.waiting:
        yield f"The call that was in doubt has reported since. Resume run {run.id!r} to carry on."
    for call in run.waiting:
        yield f"{call.name} was started, and whether it had its effect is not known."
        yield _sentence(call.error or "It gave no result")
        yield (
            f"It will not be run again on a guess. Find out what happened, then resume run "
            f"{run.id!r} with settle={{{call.id!r}: Applied(result)}} or NotApplied()."
        )
        if call.effect == "write":
            yield 'If the tool only reads, declare it with @tool(effect="read").'
    if run.stopping:
        ending = "cancelled" if run.stopping == "cancel" else "exhausted"
        yield f"Once settled, the run ends {ending}."


def _awaiting_approval(run: Run) -> Iterator[str]:
    waiting = run.waiting
    yield f"Waiting for a person to allow or deny: {_names(waiting)}. None of that has started."
    yield from (f"{call.name} needs that by {_rules(call)}." for call in waiting if _rules(call))
    yield f"Resume run {run.id!r} with approve={[call.id for call in waiting]} or deny=."


def _ending(run: Run) -> Iterator[str]:
    last = run.path[-1]
    yield _sentence(last.why or f"The run ended {run.state}")
    if run.state in ("rejected", "awaiting_user") and run.verdict:
        yield from (_sentence(_quote(problem)) for problem in run.verdict.problems)
        if any(problem.startswith(WRITTEN_CALL) for problem in run.verdict.problems):
            yield _UNPARSED_CALLS
    if run.state in ("exhausted", "rejected"):
        yield from _invalid_calls(run)
    is_about_reply = last.source in ("generating", "retrieving") or last.trigger == "dispatch"
    if is_about_reply and (fullest := run.attempt.fullest):
        if fullest.reply.transport == "abandoned":
            yield "A response was under way; what became of it is not known."
        else:
            yield from _about_reply(run, fullest.reply)
    if run.state == "unrecognized" and last.pattern == ANY_WIRE_WORD:
        yield f"To give it a meaning, add a row for {_quote(last.trigger)!r} to your own machine."
    if run.state == "unknown_disconnect" and _server_may_have_acted(run):
        yield "A tool that the server runs may have had effects; check before you go on."
    if run.state == "incomplete" and last.trigger == "http_error":
        yield _OVERFLOW
    elif step := _NEXT_STEPS.get(run.state):
        go_on = "send another message" if run.start.is_chat else "run again with after="
        yield step.format(go_on=go_on, Go_on=go_on.capitalize())


def _invalid_calls(run: Run) -> Iterator[str]:
    latest = list(takewhile(lambda call: call.state == "invalid", reversed(run.calls.values())))
    if latest:
        yield f"The model's latest calls were invalid, and did not run: {_quote(_names(latest))}."
        yield _sentence(_quote(latest[0].error or ""))


def _server_may_have_acted(run: Run) -> bool:
    seen = (name for x in run.attempt.replies for name in x.reply.server_items)
    was_approved = any(call.state == "handed_over" for call in run.calls.values())
    return was_approved or any(map(may_have_effects, seen))


def _about_reply(run: Run, reply: Reply) -> Iterator[str]:
    if reason := "/".join(filter(None, [reply.stop_reason, reply.detail])):
        yield f"The provider's word: {_quote(reason)!r}."
    if reply.refusal:
        yield f"It said: {_quote(reply.refusal)!r}."
    unhandled = [call.type if call.type != "function" else call.name for call in reply.calls]
    if run.state == "unrecognized" and (items := reply.unknown_items or unhandled):
        yield f"Items: {_quote(', '.join(items))}."
    if run.state == "incomplete" and reply.usage:
        cap = run.attempts[-1].request.cap
        used = (
            f"It used {reply.usage.input_tokens:,} input and {reply.usage.output_tokens:,} output"
        )
        yield f"{used} tokens, under a cap of {cap:,}." if cap else f"{used} tokens."
    if error := reply.error:
        is_http = reply.transport == "http_error"
        yield _sentence(
            f"{f'HTTP {error.status}' if is_http else 'Cause'}: {_quote(error.message)}"
        )
        if (error.retry_after or 0) > MAX_RETRY_AFTER:
            yield f"The server asks for a wait of {error.retry_after:,.0f} seconds."
        if error.remedy:
            yield error.remedy


def _calls(run: Run) -> Iterator[str]:
    if done := _names(call for call in run.calls.values() if call.state == "succeeded"):
        yield f"Tools that succeeded: {done}."
    if errored := _names(call for call in run.calls.values() if call.state == "errored"):
        yield f"Reported an error, possibly after some effect: {errored}."
    forbidden = (call for call in run.calls.values() if call.state == "forbidden" and _rules(call))
    yield from dict.fromkeys(f"{call.name} was blocked by {_rules(call)}." for call in forbidden)
    if run.task_state:
        yield f"The task is {run.task_state!r}."


def _rules(call: Call) -> str:
    names = [broken.rule for broken in call.broken_rules if broken.rule]
    return f"the rule{'s' * (len(names) > 1)} {', '.join(names)}" if names else ""


def _lost_attempts(run: Run) -> Iterator[str]:
    lost = sum(bool(a.fullest and a.fullest.reply.transport == "lost") for a in run.attempts)
    if lost > (run.state == "unknown_disconnect"):
        yield f"Responses lost on the way: {lost}."
