"""The facts of a run in plain words, for `show` and the report."""

import json
from collections.abc import Iterator
from typing import Any

from turnstate.journal.records import Heard
from turnstate.journal.rulings import BrokenRule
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
    "contested": "did not run: another call has its business key, with no result yet",
    "denied": "did not run: a person denied it",
    "invalid": "did not run: the call was invalid",
    "forbidden": "did not run: a task file does not allow it",
    "skipped": "had no effect: the run was stopped first",
    "blocked": "did not run: a hook blocked it",
    "awaiting_result": "was started; it waits for its result from outside",
    "awaiting_approval": "has not started: it waits for approval",
}


def as_json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def call_text(call: Call) -> str:
    """With the defaults that the tool will use, since those are part of what runs."""
    if call.arguments is None:
        return f"{call.name}({call.wire.text})"
    arguments = call.arguments | call.terms.defaults
    return f"{call.name}({as_json_text(arguments) if arguments else ''})"


def call_fate(call: Call) -> str:
    tries = f" ({call.tries} tries)" if call.tries > 1 else ""
    changed = f", with arguments that a {call.changed_by} changed" if call.changed_by else ""
    return _CALL.get(call.state, "has not started") + tries + changed


def broken_rule_text(broken: BrokenRule) -> str:
    """Which rule it was, and what it saw."""
    who = f"{broken.task}: " + (f"rule {broken.rule}" if broken.rule else "the state")
    what = "could not be checked" if broken.error else "forbids it"
    what = "wants approval" if broken.asks_approval else what
    cause = f" ({broken.error})" if broken.error else ""
    saw = ", ".join(f"{path} = {as_json_text(value)}" for path, value in broken.saw.items())
    return f"{who} {what}{cause}" + f"; it saw {saw}" * bool(saw)


def heard(outcome: Outcome[Any]) -> list[str]:
    """The messages that steered the run."""
    return ["\n\n".join(map(str, x.parts)) for x in outcome.journal if isinstance(x, Heard)]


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
        text += f", plus {lost} attempt{'s' * (lost > 1)} of unknown size and cost"
    return text


def four_facts(turn: Turn) -> dict[str, str]:
    generation, content = turn.generation, turn.content
    transport = f"{turn.transport}: {_TRANSPORT[turn.transport]}"
    if error := turn.error:
        transport += f" ({f'{error.status}, ' if error.status else ''}{error.message})"
    reason = "/".join(filter(None, [generation.reason, generation.detail]))
    parts = [
        *([f"{len(content.text):,} characters of text"] if content.text else []),
        *(f"a call to {call.name}" for call in content.calls),
        *(f"the server's {item}" for item in content.server_items),
        *(["a refusal"] if content.refusal is not None else []),
    ]
    actions = [f"{call.name} {call_fate(call)}" for call in turn.actions]
    return {
        "transport": transport,
        "generation": generation.status + (f" (the provider said {reason!r})" if reason else ""),
        "content": ", ".join(parts) or "nothing",
        "actions": "; ".join(actions) or "none" + " (its calls were not run)" * bool(content.calls),
    }


def is_answer(outcome: Outcome[Any], turn: Turn) -> bool:
    return outcome.reply is not None and turn is outcome.turns[-1] and not turn.content.calls


def unknowns(outcome: Outcome[Any]) -> Iterator[str]:
    for action in outcome.server_actions:
        if action.state == "unknown":
            yield f"What came of the server's {action.name}."
    for call in outcome.calls:
        if call.state == "errored":
            yield f"Whether {call_text(call)} had some effect before its error."
    inner = [as_call(wait) for call in outcome.calls for wait in call.waits if wait.ref.is_inner]
    for call in [*outcome.calls, *inner]:
        if call.may_have_written or (call.state == "awaiting_result" and call.effect != "read"):
            yield f"Whether {call_text(call)} had its effect."
    for move in (move for move in outcome.task_path if move.dest is None):
        yield f"The state of {move.machine}{f' for {move.key}' if move.key else ''}. {move.why}"
    lost = [str(n) for n, t in enumerate(outcome.turns, 1) if t.generation.status == "unknown"]
    if lost:
        attempts = f"attempt{'s' * (len(lost) > 1)} {', '.join(lost)}"
        yield f"Whether the model finished in {attempts}, and how many tokens that took."
