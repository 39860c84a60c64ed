"""`turnstate runs` and `conversations`, as a table or as JSON."""

import json
import shlex
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from datetime import datetime
from typing import Annotated, TypeVar

from typer import Option

from turnstate.cli import options as o
from turnstate.cli.display import as_pairs
from turnstate.cli.inputs import labels_in
from turnstate.cli.stores import existing_conversations, existing_runs
from turnstate.cli.streams import one_line, print_err, print_out
from turnstate.errors import UsageError
from turnstate.machine.document import suggest
from turnstate.outcome.states import State
from turnstate.runs import Runs
from turnstate.store.queries import checked_due
from turnstate.store.summaries import ConversationSummary, RunSummary

Summary = TypeVar("Summary", RunSummary, ConversationSummary)

_SHORTEST_PROMPT = 20


def runs(
    states: o.States = None,
    agent: o.OfAgent = None,
    labels: o.Labels = None,
    conversation: o.Conversation = None,
    needs: Annotated[
        str | None, Option(help="Only those that wait for this role.", metavar="ROLE")
    ] = None,
    due: Annotated[
        list[str] | None,
        Option(help="Only those that are interrupted, overdue or expired.", metavar="WHY"),
    ] = None,
    limit: o.Limit = 20,
    before: o.Before = None,
    store: o.Store = None,
    as_json: o.AsJson = False,
) -> int:
    _require_known_states(stored := existing_runs(store), states or ())
    found = stored.find_sync(
        states or (),
        agent=agent,
        labels=labels_in(labels),
        conversation=conversation,
        needs=needs,
        due=checked_due(due or ()),
        limit=limit + 1 if limit else None,
        before=before,
    )
    _print_page(
        found,
        {
            "RUN": lambda run: run.run_id,
            "STATE": _state_of,
            "NEEDS": lambda run: ", ".join(run.needs),
            "STARTED": lambda run: _as_minute(run.started_at),
            "MODEL": lambda run: run.model,
            "AGENT": lambda run: run.agent,
            "OBSTACLE": lambda run: run.obstacle,
        },
        limit=limit,
        noun="runs",
        as_json=as_json,
    )
    return 0


def conversations(
    states: o.States = None,
    agent: o.OfAgent = None,
    labels: o.Labels = None,
    limit: o.Limit = 20,
    before: o.Before = None,
    store: o.Store = None,
    as_json: o.AsJson = False,
) -> int:
    _require_known_states(existing_runs(store), states or ())
    found = existing_conversations(store).find_sync(
        states or (),
        agent=agent,
        labels=labels_in(labels),
        limit=limit + 1 if limit else None,
        before=before,
    )
    _print_page(
        found,
        {
            "CONVERSATION": lambda chat: chat.id,
            "STATE": lambda chat: chat.state,
            "UPDATED": lambda chat: _as_minute(chat.updated_at),
            "AGENT": lambda chat: chat.agent,
            "LABELS": lambda chat: as_pairs(chat.labels),
        },
        limit=limit,
        noun="conversations",
        as_json=as_json,
    )
    return 0


def _require_known_states(runs: Runs, states: Sequence[str]) -> None:
    """Refuse a state that is not shipped and that no run has. A user's machine can add states."""
    for state in {*states} - {*State}:
        if not runs.find_sync(state, limit=1):
            raise UsageError(f"No run is in the state {state!r}. {suggest(state, map(str, State))}")


def _state_of(run: RunSummary) -> str:
    return f"{run.state} ({run.due})" if run.due and run.state != "queued" else run.state


def _as_minute(at: float) -> str:
    return f"{datetime.fromtimestamp(at):%Y-%m-%d %H:%M}"


def _print_page(
    found: Sequence[Summary],
    columns: Mapping[str, Callable[[Summary], str | None]],
    *,
    limit: int,
    noun: str,
    as_json: bool,
) -> None:
    """Print a page without its empty columns. `found` has one more row if another page follows."""
    page = found[: limit or None]
    if as_json:
        for summary in page:
            derived = {x: getattr(summary, x) for x in ("cursor", "due") if hasattr(summary, x)}
            print_out(json.dumps(asdict(summary) | derived))
    elif page:
        cells = [_column(title, cell, page) for title, cell in columns.items()]
        print_out(_table([x for x in cells if any(x[1:])], [x.prompt for x in page]))
    else:
        print_err(f"No {noun}.")
    if len(found) > len(page) and not as_json:
        print_err(f"For more, add: --before {shlex.quote(page[-1].cursor)}")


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
