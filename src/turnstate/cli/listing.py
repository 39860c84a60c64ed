"""`turnstate runs` and `turnstate delete`."""

import json
import shutil
import sys
import time
from dataclasses import asdict
from datetime import datetime

from turnstate.cli import exit_status
from turnstate.cli.home import existing_runs
from turnstate.cli.text import complain, deliver, one_line
from turnstate.errors import RunBusy, UsageError
from turnstate.machine.document import suggest
from turnstate.run.outcome import State
from turnstate.store.base import RunSummary

_SHORTEST_PROMPT = 20
_DAY = 86_400


def list_runs(
    store: str | None, states: list[str], agent: str | None, limit: int | None, *, as_json: bool
) -> int:
    runs = existing_runs(store)
    found = runs.find_sync(states, agent=agent, limit=limit)
    # A user's machine can add states, so a word is wrong only if no run has it.
    for state in set(states) - {*State} - {run.state for run in found}:
        if not runs.find_sync(state, limit=1):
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


def delete_runs(store: str | None, run_ids: list[str], days: float | None, *, force: bool) -> int:
    if bool(run_ids) == (days is not None):
        raise UsageError("Name the runs to delete, or pass --older-than DAYS, but not both.")
    runs, status, count = existing_runs(store), 0, 0
    if days is not None:
        before = datetime.fromtimestamp(max(_DAY, time.time() - days * _DAY))
        old = runs.find_sync(updated_before=before, limit=None)
        run_ids = [run.run_id for run in old if force or run.kind == "final"]
    for run_id in dict.fromkeys(run_ids):
        try:
            if runs.delete_sync(run_id, force=force):
                count += 1
            elif days is None:
                outer = next(x.parent for x in runs.find_sync(limit=None) if x.run_id == run_id)
                complain(f"error: Run {run_id!r} is an inner run. Delete its outer run, {outer!r}.")
                status = exit_status.OTHER
        except (UsageError, RunBusy) as error:
            complain(f"error: {error}")
            status = exit_status.OTHER
    complain(f"Deleted {count} run{'s' * (count != 1)}.")
    return status
