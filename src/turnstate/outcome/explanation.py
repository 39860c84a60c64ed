"""A run in one line: what is known, what is not, and each interface's advice on what to do."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice, takewhile

from turnstate.journal.call_events import block_in
from turnstate.journal.view_changes import ModelChanged
from turnstate.machine.spec import ANY_WIRE_WORD
from turnstate.protocols.history.mends import MENDS
from turnstate.protocols.reply import Reply
from turnstate.run.answer.markup import WRITTEN_CALL
from turnstate.run.call import RAN_ON_SERVER, Call
from turnstate.run.loop_guards import MAX_RETRY_AFTER
from turnstate.run.state import Run
from turnstate.support.advice import Advice, Interface, Sentence, worded

_QUOTE_LIMIT = 300
_MOST_DOUBTS = 5
_SETTLED = ("unknown", "applied")
_NO_WAY_LEFT = ("not_compacted", "summary_due", "not_mended")
_UNPARSED_CALLS = (
    "The likely cause is the server: its chat template or tool parser does not fit this model, and "
    "leaves calls as text."
)
_TEXT_CALLS = Advice(
    "Mend that, or take them from there with text_calls=True.",
    shell="Mend that, or take them from there with --text-calls.",
    page="Mend that, or let the agent take calls from the text.",
)
_LARGER_WINDOW = "The conversation can go on with a model that has a larger window"
_OVERFLOW = Advice(
    f"{_LARGER_WINDOW}, or with a summary: see summarise(...) for compact=.",
    shell=f"{_LARGER_WINDOW}, or with an agent that summarises it.",
    page=f"{_LARGER_WINDOW}, or with an agent that summarises it.",
)
_CUT_BY_OLLAMA = (
    "The context window overflowed, and Ollama dropped part of the conversation. Raise "
    "OLLAMA_CONTEXT_LENGTH, or use the ollama: protocol, which widens the window."
)
_DECLARE_READ = (
    'If the tool only reads, declare it with @tool(effect="read"), or for an MCP server with '
    'effects={NAME: "read"}.'
)
_ONLY_A_PREVIEW = "Its text is only a preview, and none of its calls was made due."
_CONSEQUENCES = {
    "incomplete": f"{_ONLY_A_PREVIEW} Allow more tokens or send less.",
    "unknown_disconnect": f"Whether the model finished is not known. {_ONLY_A_PREVIEW}",
    "awaiting_user": "The next message carries the task on.",
    "refused": "It is not retried.",
}
_WAYS_ON = {
    "unknown_disconnect": "{Go_on} to carry on.",
    "exhausted": "{Go_on} to carry on.",
    "failed": "Once the cause is gone, {go_on} to carry on.",
}


def explain_run(run: Run, interface: Interface | None, *, for_model: bool = False) -> str:
    """Explain a run in one line, with the advice for an interface, or with None only what is known.

    A model is not told why a row failed, since the reason may quote what was given.
    """
    opening = _WAITS.get(run.state, _unfinished if run.kind == "working" else _ending)(run)
    doubts = {} if for_model else run.task.doubts
    failed_rows = [
        f"A state is in doubt until call {call_id} is settled: {_quote(why)}."
        for call_id, why in islice(doubts.items(), _MOST_DOUBTS)
    ]
    sentences = [*opening, *_calls(run), *failed_rows, *_lost_attempts(run), *_detours(run)]
    return " ".join(worded(sentences, interface).split())


def _quote(text: str) -> str:
    text = " ".join(text[: _QUOTE_LIMIT * 4].split())
    return text[:_QUOTE_LIMIT] + "…" if len(text) > _QUOTE_LIMIT else text


def _sentence(text: str) -> str:
    return text if text.endswith((".", "?", "!", "…")) else f"{text}."


def _names(calls: Iterable[Call]) -> str:
    counts = Counter(call.name for call in calls)
    return ", ".join(name if n == 1 else f"{name} ({n} times)" for name, n in counts.items())


def _unfinished(run: Run) -> Iterator[Sentence]:
    if run.awaits_turn:
        yield "The message is stored, and waits for the earlier ones of its conversation."
    yield f"The run has not ended; its last recorded state is {run.state}."
    if started := _names(call for call in run.in_flight.values() if call.tries):
        yield f"Started, with no result yet: {started}."
    yield Advice("If its process is gone, resume it.", shell="If its process is gone, resume it.")


def _unknown_effect(run: Run) -> Iterator[Sentence]:
    if not run.waiting:
        yield "The call that was in doubt has reported since."
        yield Advice(f"Resume run {run.id!r} to carry on.", shell="Resume the run to carry on.")
    for call in run.waiting:
        yield f"{call.name} was started, and whether it had its effect is not known."
        yield _sentence(call.error or "It gave no result")
        yield "It will not be run again on a guess."
        yield Advice(
            f"Find out what happened, then resume run {run.id!r} with "
            f"settle={{{call.id!r}: Applied(result)}} or NotApplied().",
            shell="Find out what happened, then resume the run with --settle.",
            page="Find out what happened, and then say so below.",
        )
        if call.effect == "write" and call.error != RAN_ON_SERVER:
            yield Advice(_DECLARE_READ, shell=_DECLARE_READ)
    if run.stopping:
        ending = "cancelled" if run.stopping == "cancel" else "exhausted"
        yield f"Once settled, the run ends {ending}."


def _awaiting_approval(run: Run) -> Iterator[Sentence]:
    waiting = run.waiting
    yield f"Waiting for a person to allow or deny: {_names(waiting)}. None of that has started."
    yield from (f"{call.name} needs that by {_rules(call)}." for call in waiting if _rules(call))
    roles = dict.fromkeys(role for call in waiting for role in call.needs)
    yield Advice(f"Resume run {run.id!r} with approve={[call.id for call in waiting]} or deny=.")
    if roles:
        as_keywords = " and one with ".join(f"role={role!r}" for role in roles)
        in_words = f"It needs an approval as {' and one as '.join(roles)}."
        yield Advice(f"It needs an approval with {as_keywords}.", shell=in_words, page=in_words)


def _awaiting_confirmation(run: Run) -> Iterator[Sentence]:
    yield f"Waiting for the user's yes to: {_names(run.waiting)}. None of that has started."
    yield Advice("Show them the reply.")
    yield "Their next message confirms if it only says yes, and else declines."
    ids = [call.id for call in run.waiting]
    yield Advice(f"For a button, resume run {run.id!r} with approve={ids} and role='user'.")


def _awaiting_result(run: Run) -> Iterator[Sentence]:
    yield f"Waiting for a result from outside: {_names(run.waiting)}."
    results = ", ".join(f"{call.id!r}: ..." for call in run.waiting)
    yield Advice(f"Resume run {run.id!r} with results={{{results}}}.")


_WAITS = {
    "unknown_effect": _unknown_effect,
    "awaiting_approval": _awaiting_approval,
    "awaiting_confirmation": _awaiting_confirmation,
    "awaiting_result": _awaiting_result,
}


def _detours(run: Run) -> Iterator[str]:
    changes = [x for x in run.journal if isinstance(x, ModelChanged)]
    for change in (change for change in changes if change.to.rank):
        yield f"The fallback {change.to} took over."
    if left_out := sorted({kind for change in changes for kind in change.left_out}):
        yield f"What another model left was not passed on: {_quote(', '.join(left_out))}."
    if run.active_agent:
        yield f"The agent {run.active_agent!r} has the conversation."
    if count := len(run.edits.compactions):
        yield f"The conversation was compacted {'once' if count == 1 else f'{count} times'}."
    helped = (x for x in run.mends_in_force if x.entries != [])
    if mends := dict.fromkeys(MENDS[x.mend].says for x in helped):
        yield f"The history was mended for the server: {'; '.join(mends)}."
    for summary in [x for x in run.edits.summaries if x.ended and not x.is_used][-1:]:
        yield f"A summary was not used: {summary.why_unused}."
    if run.kind == "final" and run.turn.unanswered:
        yield f"Messages that were not answered: {len(run.turn.unanswered)}."


def _ending(run: Run) -> Iterator[Sentence]:
    last = run.path[-1]
    yield _sentence(last.why or f"The run ended {run.state}")
    if run.state in ("rejected", "awaiting_user") and run.verdict:
        yield from (_sentence(_quote(problem)) for problem in run.verdict.problems)
        if any(problem.startswith(WRITTEN_CALL) for problem in run.verdict.problems):
            yield _UNPARSED_CALLS
            yield _TEXT_CALLS
    verdicts = run.verdict.verdicts if run.verdict else run.start.verdicts
    if run.state == "blocked" and (block := block_in(verdicts)):
        yield _sentence(_quote(block.reason))
    if run.state in ("exhausted", "rejected"):
        yield from _invalid_calls(run)
    is_about_reply = last.source in ("generating", "retrieving") or last.trigger == "dispatch"
    is_about_reply |= last.trigger in _NO_WAY_LEFT
    if is_about_reply and (fullest := run.attempt.fullest):
        if fullest.reply.transport == "abandoned":
            yield "A response was under way; what became of it is not known."
        else:
            yield from _about_reply(run, fullest.reply)
    if run.state == "unrecognized" and last.pattern == ANY_WIRE_WORD:
        yield f"To give it a meaning, add a row for {_quote(last.trigger)!r} to your own machine."
    server_may_have_acted = run.has_approved_server_call or run.attempt.shows_server_write
    if run.state == "unknown_disconnect" and server_may_have_acted:
        yield "A tool that the server runs may have had effects; check before you go on."
    if run.state == "incomplete" and last.trigger in ("http_error", *_NO_WAY_LEFT):
        yield "Nothing more could be left out."
        yield _OVERFLOW
        if run.active_agent:
            yield "The model is that of the agent which has the conversation, so change it there."
    else:
        yield _CONSEQUENCES.get(run.state, "")
        yield _way_on(run)


def _way_on(run: Run) -> Advice:
    def by(way: str) -> str:
        way = "send another message" if run.start.is_chat else way
        return _WAYS_ON.get(run.state, "").format(go_on=way, Go_on=way.capitalize())

    return Advice(
        by("run again with after="),
        shell=by("run again with --after"),
        page=by("start a run after this one"),
    )


def _invalid_calls(run: Run) -> Iterator[str]:
    latest = list(takewhile(lambda call: call.state == "invalid", reversed(run.calls.values())))
    if latest:
        yield f"The model's latest calls were invalid, and did not run: {_quote(_names(latest))}."
        yield _sentence(_quote(latest[0].error or ""))


def _about_reply(run: Run, reply: Reply) -> Iterator[str]:
    is_plain_refusal = reply.refusal and reply.stop_reason in ("stop", "completed")
    reason = "/".join(filter(None, [reply.stop_reason, reply.detail]))
    if reason and not is_plain_refusal:
        yield f"The provider's word: {_quote(reason)!r}."
    if reply.prompt_fit == "cut" and run.path[-1].source == "compacting":
        yield _CUT_BY_OLLAMA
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
    succeeded = [call for call in run.calls.values() if call.state == "succeeded"]
    settled = [x for x in succeeded if (x.path[-1].source, x.path[-1].trigger) == _SETTLED]
    if done := _names(call for call in succeeded if call not in settled):
        yield f"Tools that succeeded: {done}."
    if settled:
        yield f"Had their effect, on a person's word: {_names(settled)}."
    if errored := _names(call for call in run.calls.values() if call.state == "errored"):
        yield f"Reported an error, possibly after some effect: {errored}."
    if run.kind == "final" and (unknown := run.unknown_server_writes()):
        names = _quote(", ".join(action.name for action in unknown.values()))
        yield f"Started on the server, with no result: {names}. See doubts, and settle that."
    forbidden = (call for call in run.calls.values() if call.state == "forbidden" and _rules(call))
    yield from dict.fromkeys(f"{call.name} was blocked by {_rules(call)}." for call in forbidden)
    withheld = (x for x in succeeded if any(verdict.broken_rules for verdict in x.verdicts))
    yield from dict.fromkeys(f"A result of {x.name} was withheld by {_rules(x)}." for x in withheld)
    if run.task.state:
        yield f"The task is {run.task.state!r}."


def _rules(call: Call) -> str:
    names = [broken.rule for broken in call.broken_rules if broken.rule]
    noun = "rules" if len(names) > 1 else "rule"
    return f"the {noun} {', '.join(names)}" if names else ""


def _lost_attempts(run: Run) -> Iterator[str]:
    lost = sum(bool(a.fullest and a.fullest.reply.transport == "lost") for a in run.attempts)
    if lost > (run.state == "unknown_disconnect"):
        yield f"Responses lost on the way: {lost}."
