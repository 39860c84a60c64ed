"""What `diagram` and `report` share: the machine to draw, and the file to write."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from turnstate.cli.inputs import guards_in
from turnstate.cli.streams import complain
from turnstate.errors import UsageError
from turnstate.outcome.graphs import Drawable
from turnstate.run.machines import load_to_draw


def machine_to_draw(name: str | Path | None, guards: Path | None) -> Drawable:
    return load_to_draw(name, guards_in(guards)) if name and guards else name


@contextmanager
def writing_to(output: Path) -> Iterator[None]:
    if output.suffix.lower() in (".yaml", ".yml", ".db", ".py"):
        raise UsageError(f"{output} looks like an input. Choose another file to write to.")
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot write {output}: {error.strerror}.") from None
    complain(f"Wrote {output}.")
