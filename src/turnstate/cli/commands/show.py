"""`turnstate show`."""

import json
import shutil
import sys
import textwrap
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Argument

from turnstate.cli import options as o
from turnstate.cli.display import as_pairs, local_time, next_commands, output_text, transcript_lines
from turnstate.cli.launch import LaunchOptions
from turnstate.cli.stores import (
    existing_conversations,
    existing_runs,
    hinting_at_conversation,
    store_option,
)
from turnstate.cli.streams import one_line, print_out
from turnstate.errors import UsageError
from turnstate.outcome import wording
from turnstate.outcome.conversation import Conversation
from turnstate.outcome.outcome import Outcome, explanation_of, run_of
from turnstate.runs import Runs
from turnstate.support.escaping import harmless

_QUOTE = 400
_LABEL = 13
_WIDEST = 110


def show(
    run_id: Annotated[str | None, Argument(metavar="RUN", help="As `runs` lists it.")] = None,
    conversation: o.Conversation = None,
    store: o.Store = None,
    as_json: o.AsJson = False,
) -> int:
    if (run_id is None) == (conversation is None):
        raise UsageError("Name a run, or pass --conversation ID, but not both.")
    if conversation is not None:
        chat = existing_conversations(store).get_sync(conversation)
        print_out(json.dumps(chat.to_dict()) if as_json else "\n".join(_conversation(chat, store)))
        return 0
    with hinting_at_conversation(store, str(run_id)):
        outcome = (runs := existing_runs(store)).get_sync(str(run_id))
    if as_json:
        print_out(json.dumps(outcome.to_dict()))
    else:
        lines = [*_overview(outcome), *_due(runs, outcome), *_calls(outcome), *_attempts(outcome)]
        print_out(harmless("\n".join([*lines, *_next(outcome, store)])))
    return 0


def _next(outcome: Outcome[Any], store: str | None) -> list[str]:
    # A run that was started from Python does not say where its agent is.
    agent_option = "" if LaunchOptions.of_run(outcome) else " --agent FILE.py:NAME"
    commands = next_commands(outcome, store_option(store) + agent_option)
    return ["", "Next", *commands] if commands else []


def _conversation(chat: Conversation, store: str | None) -> Iterator[str]:
    current = next(run for run in reversed(chat.runs) if run.state == chat.state)
    yield one_line(f"{chat.id}: {chat.state}")
    if not current.ok:
        yield _row("known", explanation_of(current, "shell"), None)
    if chat.labels:
        yield _row("labels", as_pairs(chat.labels), None)
    branches = f"; {len(chat.branches)} more on branches" if chat.branches else ""
    yield _row("runs", f"{len(chat.runs)}, the latest {chat.runs[-1].run_id}{branches}")
    yield _row("tokens", wording.usage_text(chat.usage))
    yield ""
    yield from transcript_lines(chat.messages)
    yield from map(harmless, _next(current, store))


def _row(label: str, text: str, limit: int | None = _QUOTE) -> str:
    line = f"  {label:<{_LABEL - 2}} {one_line(text, limit)}"
    if not sys.stdout.isatty():
        return line
    width = min(shutil.get_terminal_size().columns, _WIDEST)
    return textwrap.fill(line, width, subsequent_indent=" " * (_LABEL + 1), break_on_hyphens=False)


def _overview(outcome: Outcome[Any]) -> Iterator[str]:
    yield one_line(f"{outcome.run_id}: {outcome.state}")
    yield _row("known", explanation_of(outcome, "shell"), None)
    yield from (_row("not known", unknown) for unknown in wording.unknowns(outcome))
    yield _row("prompt", outcome.prompt or "(none: it carries on an earlier task)")
    yield from (
        _row(label, text, None if label == "asked" else _QUOTE)
        for label, text in wording.later_words(outcome)
    )
    if outcome.ok:
        yield _row("answer", output_text(outcome), None)
    elif reply := output_text(outcome):
        yield _row("reply", reply, None)
    yield _row("part of", f"conversation {outcome.conversation_id}")
    for name, state in outcome.task_states.items():
        yield _row(
            "task", f"{name}: {state if isinstance(state, str) else wording.as_json_text(state)}"
        )
    if outcome.agent:
        yield _row("agent", outcome.agent)
    if outcome.handed_to:
        yield _row("handed to", outcome.handed_to)
    yield _row("model", outcome.model)
    for verdict in (x for x in outcome.verdicts if x.verdict != "passed" and not x.broken_rules):
        yield _row("hook", f"{verdict.hook}.{verdict.point} {verdict.verdict}. {verdict.reason}")
    yield _row("started", local_time(outcome.started_at))
    yield _row("tokens", wording.usage_text(outcome.usage))
    if len(by_model := outcome.usage_by_model) > 1:
        yield from (_row("", f"{name}: {wording.usage_text(x)}") for name, x in by_model.items())


def _due(runs: Runs, outcome: Outcome[Any]) -> Iterator[str]:
    due = runs.find_sync(outcome.state, conversation=outcome.conversation_id, limit=None)
    for run in (run for run in due if run.run_id == outcome.run_id and run.due):
        yield _row("due", f"{run.due}, and not yet resumed")
        if run.obstacle:
            yield _row("obstacle", run.obstacle, None)


def _calls(outcome: Outcome[Any]) -> Iterator[str]:
    yield ""
    yield "Tools" if outcome.calls or outcome.server_actions else "Tools: none ran"
    for action in outcome.server_actions:
        yield _row(
            "server", f"{action.name}({wording.as_json_text(action.arguments)}) {action.state}"
        )
    for call in outcome.calls:
        yield _row(str(call.ref), wording.call_text(call))
        detail = wording.as_json_text(call.result) if call.receipt else call.error
        yield _row("", f"{wording.call_fate(call)}{f': {detail}' if detail else ''}")
        for label, text in wording.call_facts(call, local_time):
            yield _row("", f"{label}: {text}", None)
        yield from (_row("", f"read as meant: {words}", None) for words in call.undone)


def _attempts(outcome: Outcome[Any]) -> Iterator[str]:
    attempts = run_of(outcome).attempts
    for number, (turn, attempt) in enumerate(zip(outcome.turns, attempts, strict=True), 1):
        notes = [turn.model] if turn.model != outcome.model else []
        notes += [f"request {turn.request_id}"] if turn.request_id else []
        notes += [f"{turn.seconds:.1f} s"] if turn.seconds is not None else []
        yield ""
        yield one_line(", ".join([f"Attempt {number}", *notes]))
        yield from (_row(name, fact) for name, fact in wording.four_facts(turn).items())
        if turn.content.text and not wording.is_answer(outcome, turn):
            yield _row("unconfirmed", turn.content.text)
        yield from (_row("withheld", text, None) for text in wording.broken_text_rules(attempt))
    for turn in outcome.summaries:
        yield ""
        yield one_line(f"Summary by {turn.model}, {'used' if turn.in_history else 'not used'}")
        facts = wording.four_facts(turn)
        yield from (_row(name, facts[name]) for name in ("transport", "generation"))
        yield _row("text", turn.content.text or "none")
