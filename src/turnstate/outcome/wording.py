"""The facts of a run in plain words, for `show` and the report."""

import json
from collections.abc import Iterator
from typing import Any

from turnstate.journal.records import MessageReceived
from turnstate.journal.task_records import BrokenRule
from turnstate.outcome.outcome import Outcome
from turnstate.outcome.turns import Turn
from turnstate.protocols.reply import Usage
from turnstate.run.call import Call, as_call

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
}
_FROM_OUTSIDE = "was started, and its result came from outside"
_FAILED_OUTSIDE = "was started, and word came from outside that it had no effect"
_FOUND = {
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
    what = "wants approval" if broken.asks_approval else what
    cause = f" ({broken.error})" if broken.error else ""
    saw = ", ".join(f"{path} = {as_json_text(value)}" for path, value in broken.saw.items())
    return f"{who} {what}{cause}; it saw {saw}" if saw else f"{who} {what}{cause}"


def steering_messages(outcome: Outcome[Any]) -> list[str]:
    """Return the messages that steered the run."""
    return [
        "\n\n".join(map(str, x.parts)) for x in outcome.journal if isinstance(x, MessageReceived)
    ]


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
