"""Print runs or conversations, as a table or as JSON."""

import json
import shlex
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from datetime import datetime
from typing import TypeVar

from turnstate.cli.streams import complain, deliver, one_line
from turnstate.errors import UsageError
from turnstate.machine.document import suggest
from turnstate.outcome.states import State
from turnstate.runs import Runs
from turnstate.store.summaries import ConversationSummary, RunSummary

Summary = TypeVar("Summary", RunSummary, ConversationSummary)

_SHORTEST_PROMPT = 20


def require_known_states(runs: Runs, states: Sequence[str]) -> None:
    """A user's machine can add states, so a word is wrong only if no run has it."""
    for state in {*states} - {*State}:
        if not runs.find_sync(state, limit=1):
            raise UsageError(f"No run is in the state {state!r}. {suggest(state, map(str, State))}")


def as_minute(at: float) -> str:
    return f"{datetime.fromtimestamp(at):%Y-%m-%d %H:%M}"


def as_pairs(labels: Mapping[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in labels.items())


def print_page(
    found: Sequence[Summary],
    columns: Mapping[str, Callable[[Summary], str | None]],
    *,
    limit: int,
    noun: str,
    as_json: bool,
) -> None:
    """`found` has one more than `limit` if there is another page. An empty column is left out."""
    page = found[: limit or None]
    if as_json:
        for summary in page:
            deliver(json.dumps(asdict(summary) | {"cursor": summary.cursor}))
    elif page:
        cells = [_column(title, cell, page) for title, cell in columns.items()]
        deliver(_table([x for x in cells if any(x[1:])], [x.prompt for x in page]))
    else:
        complain(f"No {noun}.")
    if len(found) > len(page) and not as_json:
        complain(f"For more, add: --before {shlex.quote(page[-1].cursor)}")


def _column(
    title: str, cell: Callable[[Summary], str | None], page: Sequence[Summary]
) -> list[str]:
    return [title, *(one_line(cell(summary) or "") for summary in page)]


def _table(columns: list[list[str]], prompts: list[str]) -> str:
    widths = [max(map(len, column)) + 2 for column in columns]
    room = shutil.get_terminal_size().columns - sum(widths) if sys.stdout.isatty() else 200
    return "\n".join(
        "".join(map(str.ljust, row, widths)) + one_line(prompt, max(room, _SHORTEST_PROMPT))
        for *row, prompt in zip(*columns, ["PROMPT", *prompts], strict=True)
    )
