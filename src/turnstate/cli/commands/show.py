"""`turnstate show`."""

import json
import shutil
import sys
import textwrap
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from turnstate.cli import options as o
from turnstate.cli.ending import next_commands, output_text
from turnstate.cli.home import existing_runs, store_option
from turnstate.cli.launch import Launch
from turnstate.cli.streams import deliver, one_line
from turnstate.outcome import wording
from turnstate.outcome.outcome import Outcome
from turnstate.support.escaping import harmless

_QUOTE = 400
_LABEL = 13
_WIDEST = 110


def show(run_id: o.RunId, store: o.Store = None, as_json: o.AsJson = False) -> int:
    outcome = existing_runs(store).get_sync(run_id)
    if as_json:
        deliver(json.dumps(outcome.to_dict()))
    else:
        # A run that was started from Python does not say where its agent is.
        agent_option = "" if Launch.recall(outcome.label) else " --agent FILE.py:NAME"
        commands = next_commands(outcome, store_option(store) + agent_option)
        lines = [*_overview(outcome), *_calls(outcome), *_attempts(outcome)]
        deliver(harmless("\n".join([*lines, *(["", "Next"] if commands else []), *commands])))
    return 0


def _row(label: str, text: str, limit: int | None = _QUOTE) -> str:
    line = f"  {label:<{_LABEL - 2}} {one_line(text, limit)}"
    if not sys.stdout.isatty():
        return line
    width = min(shutil.get_terminal_size().columns, _WIDEST)
    return textwrap.fill(line, width, subsequent_indent=" " * (_LABEL + 1), break_on_hyphens=False)


def _overview(outcome: Outcome[Any]) -> Iterator[str]:
    yield one_line(f"{outcome.run_id}: {outcome.state}")
    yield _row("known", outcome.explanation, None)
    yield from (_row("not known", unknown) for unknown in wording.unknowns(outcome))
    yield _row("prompt", outcome.prompt or "(none: it carries on an earlier task)")
    if outcome.ok:
        yield _row("answer", output_text(outcome), None)
    if outcome.agent:
        yield _row("agent", outcome.agent)
    yield _row("model", outcome.model)
    yield _row("started", f"{datetime.fromtimestamp(outcome.started_at):%Y-%m-%d %H:%M:%S}")
    yield _row("tokens", wording.usage_text(outcome.usage))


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


def _attempts(outcome: Outcome[Any]) -> Iterator[str]:
    for number, turn in enumerate(outcome.turns, 1):
        notes = [f"request {turn.request_id}"] if turn.request_id else []
        notes += [f"{turn.seconds:.1f} s"] if turn.seconds is not None else []
        yield ""
        yield one_line(", ".join([f"Attempt {number}", *notes]))
        yield from (_row(name, fact) for name, fact in wording.four_facts(turn).items())
        if turn.content.text and not wording.is_answer(outcome, turn):
            yield _row("unconfirmed", turn.content.text)
