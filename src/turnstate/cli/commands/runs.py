"""`turnstate runs`."""

import json
import shutil
import sys
from dataclasses import asdict
from datetime import datetime
from typing import Annotated

from typer import Option

from turnstate.cli import options as o
from turnstate.cli.home import existing_runs
from turnstate.cli.streams import complain, deliver, one_line
from turnstate.errors import UsageError
from turnstate.machine.document import suggest
from turnstate.outcome.states import State
from turnstate.store.base import RunSummary

_SHORTEST_PROMPT = 20


States = Annotated[
    list[str] | None, Option("--state", help="Only runs in this state.", metavar="STATE")
]


def runs(
    states: States = None,
    agent: Annotated[str | None, Option(help="Only this agent's runs.", metavar="NAME")] = None,
    limit: Annotated[int, Option(min=0, help="How many; 0 for all.")] = 20,
    store: o.Store = None,
    as_json: o.AsJson = False,
) -> int:
    stored = existing_runs(store)
    found = stored.find_sync(states or (), agent=agent, limit=limit or None)
    # A user's machine can add states, so a word is wrong only if no run has it.
    for state in set(states or ()) - {*State} - {run.state for run in found}:
        if not stored.find_sync(state, limit=1):
            raise UsageError(f"No run is in the state {state!r}. {suggest(state, map(str, State))}")
    if as_json:
        for run in found:
            deliver(json.dumps(asdict(run)))
    elif found:
        deliver("\n".join(_table(found)))
    else:
        complain("No runs.")
    return 0


def _table(found: list[RunSummary]) -> list[str]:
    rows = [["RUN", "STATE", "STARTED", "MODEL"]] + [
        [
            run.run_id,
            one_line(run.state) + " (interrupted)" * run.is_interrupted,
            f"{datetime.fromtimestamp(run.started_at):%Y-%m-%d %H:%M}",
            one_line(run.model),
        ]
        for run in found
    ]
    if any(run.agent for run in found):
        for row, agent in zip(rows, ["AGENT", *(run.agent or "" for run in found)], strict=True):
            row.append(one_line(agent))
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    room = shutil.get_terminal_size().columns - sum(widths) if sys.stdout.isatty() else 200
    return [
        "".join(map(str.ljust, row, widths)) + one_line(prompt, max(room, _SHORTEST_PROMPT))
        for row, prompt in zip(rows, ["PROMPT", *(run.prompt for run in found)], strict=True)
    ]
