"""`turnstate diagram` and `turnstate report`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from turnstate.cli.home import existing_runs
from turnstate.cli.loading import guards_in
from turnstate.cli.text import complain, writing_to_stdout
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
    drawn = diagram(_machine(name, guards), format, run=run)
    data = drawn.encode() if isinstance(drawn, str) else drawn
    if output is None:
        with writing_to_stdout() as stdout:
            stdout.write(data)
    else:
        with _writing_to(output):
            output.write_bytes(data)
    return 0


def write_report(
    run_id: str, output: Path | None, machine: Path | None, guards: Path | None, store: str | None
) -> int:
    from turnstate.observe import report as reports

    if not output and sys.stdout.isatty():
        raise UsageError("Name the page's file, as in -o run.html.")
    run, drawn = existing_runs(store).get_sync(run_id), _machine(machine, guards)
    if output is None:
        page = reports.report(run, drawn).encode()
        with writing_to_stdout() as stdout:
            reports.write_privately(stdout, page)
    else:
        with _writing_to(output):
            reports.write_report(run, output, drawn)
    return 0


@contextmanager
def _writing_to(output: Path) -> Iterator[None]:
    if output.suffix.lower() in (".yaml", ".yml", ".db", ".py"):
        raise UsageError(f"{output} looks like an input. Choose another file to write to.")
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot write {output}: {error.strerror}.") from None
    complain(f"Wrote {output}.")
