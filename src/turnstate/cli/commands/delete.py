"""`turnstate delete`."""

import time
from datetime import datetime
from typing import Annotated

from typer import Argument, Option

from turnstate.cli import exit_status
from turnstate.cli import options as o
from turnstate.cli.home import existing_runs
from turnstate.cli.streams import complain
from turnstate.errors import RunBusy, UsageError

_DAY = 86_400


def delete(
    run_ids: Annotated[list[str] | None, Argument(metavar="[RUN]...")] = None,
    older_than: Annotated[
        float | None, Option(min=0, help="Ended runs that are this old.", metavar="DAYS")
    ] = None,
    force: Annotated[bool, Option("--force", help="Also runs that have not ended.")] = False,
    store: o.Store = None,
) -> int:
    if bool(run_ids) == (older_than is not None):
        raise UsageError("Name the runs to delete, or pass --older-than DAYS, but not both.")
    runs, status, count = existing_runs(store), 0, 0
    if older_than is not None:
        before = datetime.fromtimestamp(max(_DAY, time.time() - older_than * _DAY))
        old = runs.find_sync(updated_before=before, limit=None)
        run_ids = [run.run_id for run in old if force or run.kind == "final"]
    for run_id in dict.fromkeys(run_ids or ()):
        try:
            if runs.delete_sync(run_id, force=force):
                count += 1
            elif older_than is None:
                outer = next(x.parent for x in runs.find_sync(limit=None) if x.run_id == run_id)
                complain(f"error: Run {run_id!r} is an inner run. Delete its outer run, {outer!r}.")
                status = exit_status.OTHER
        except (UsageError, RunBusy) as error:
            complain(f"error: {error}")
            status = exit_status.OTHER
    complain(f"Deleted {count} run{'s' * (count != 1)}.")
    return status
