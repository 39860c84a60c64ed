"""A run as one HTML page that needs no network."""

import io
import os
import stat
from contextlib import suppress
from functools import cache, partial
from typing import Any, BinaryIO

from turnstate.choices import Commands
from turnstate.outcome.graphs import Drawable
from turnstate.outcome.outcome import Outcome, run_of
from turnstate.reporting.rendering import assets, environment
from turnstate.reporting.replay import replay_of

_OWNER_ONLY = 0o600
_templates = cache(environment)


def report(
    outcome: Outcome[Any],
    machine: Drawable = None,
    *,
    agent: str | None = None,
    deps: str | None = None,
) -> str:
    """Return the page for a run. It holds the conversation, so save it with `write_report`.

    `agent` and `deps`, each as `FILE.py:NAME`, complete the shell commands on the page.
    """
    return (
        _templates()
        .get_template("report.html")
        .render(
            run=outcome,
            replay=replay_of(outcome, machine),
            commands=Commands(run_of(outcome), agent, deps),
            **assets(_templates(), "report"),
        )
    )


def write_report(
    outcome: Outcome[Any],
    path: str | os.PathLike[str],
    machine: Drawable = None,
    *,
    agent: str | None = None,
    deps: str | None = None,
) -> None:
    """Write the page for a run to a file that only its owner can read, even if it was there."""
    page = report(outcome, machine, agent=agent, deps=deps).encode()
    with open(path, "wb", opener=partial(os.open, mode=_OWNER_ONLY)) as file:
        write_privately(file, page)


def write_privately(file: BinaryIO, page: bytes) -> None:
    with suppress(io.UnsupportedOperation):  # It is no file of the system's.
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode) and hasattr(os, "fchmod"):
            os.fchmod(file.fileno(), _OWNER_ONLY)
    file.write(page)
    file.flush()
