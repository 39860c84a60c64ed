"""`turnstate diagram` and `turnstate report`."""

import os
import sys
from functools import partial
from pathlib import Path

from turnstate.cli.home import existing_runs
from turnstate.cli.loading import guards_in
from turnstate.cli.text import complain
from turnstate.errors import UsageError
from turnstate.run.diagrams import Drawable, diagram
from turnstate.run.machines import load_machine

_BY_SUFFIX = {".dot": "dot", ".gv": "dot", ".svg": "svg", ".png": "png", ".json": "json"}


def _machine(name: str | Path | None, guards: Path | None) -> Drawable:
    return load_machine(name, guards_in(guards)) if name and guards else name


def draw(
    name: str | None,
    format: str | None,
    run_id: str | None,
    output: Path | None,
    guards: Path | None,
    store: str | None,
) -> int:
    format = format or _BY_SUFFIX.get(output.suffix.lower() if output else "", "mermaid")
    if format == "png" and not output and sys.stdout.isatty():
        raise UsageError("A PNG is no text. Write it to a file with -o.")
    run = None if run_id is None else existing_runs(store).get_sync(run_id)
    _write(diagram(_machine(name, guards), format, run=run), output, 0o666)
    return 0


def write_report(
    run_id: str, output: Path | None, machine: Path | None, guards: Path | None, store: str | None
) -> int:
    from turnstate.observe.report import report

    if not output and sys.stdout.isatty():
        raise UsageError("Name the page's file, as in -o run.html.")
    # The page holds the conversation, so it is as private as the journal.
    _write(report(existing_runs(store).get_sync(run_id), _machine(machine, guards)), output, 0o600)
    return 0


def _write(content: str | bytes, output: Path | None, mode: int) -> None:
    data = content.encode() if isinstance(content, str) else content
    if output is None:
        sys.stdout.buffer.write(data)
        return
    if output.suffix.lower() in (".yaml", ".yml", ".db", ".py"):
        raise UsageError(f"{output} looks like an input. Choose another file to write to.")
    try:
        with open(output, "wb", opener=partial(os.open, mode=mode)) as file:
            file.write(data)
    except OSError as error:
        raise UsageError(f"Cannot write {output}: {error.strerror}.") from None
    complain(f"Wrote {output}.")
