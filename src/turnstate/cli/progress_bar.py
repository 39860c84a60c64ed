"""Show on a terminal's stderr how far a long command has got. Anywhere else, show nothing."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from turnstate.support.progress import LISTENER

_SECONDS_BETWEEN_DRAWINGS = 0.1


class _Bar:
    """It is drawn by the thread that works: Z3's objects must not be freed by any other."""

    def __init__(self) -> None:
        from rich.console import Console
        from rich.progress import Progress

        self.display = Progress(
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
        )
        self._stage: tuple[str, int] | None = None
        self._drawn_at = 0.0

    def show(self, doing: str, done: int, total: int) -> None:
        display, now = self.display, time.monotonic()
        if (doing, total) != self._stage:
            for task in display.task_ids:
                display.remove_task(task)
            display.add_task(doing, total=total or None, completed=done)
        elif now - self._drawn_at >= _SECONDS_BETWEEN_DRAWINGS:
            display.update(display.task_ids[0], completed=done, refresh=True)
        else:
            return
        self._stage, self._drawn_at = (doing, total), now


@contextmanager
def progress_bar() -> Iterator[None]:
    """Show what the work inside reports, on one line that is gone afterwards."""
    if not sys.stderr.isatty():
        yield
        return
    bar = _Bar()
    # On a terminal that cannot redraw a line, rich would leave an empty one.
    if not bar.display.console.is_interactive:
        yield
        return
    token = LISTENER.set(bar.show)
    try:
        with bar.display:
            yield
    finally:
        LISTENER.reset(token)
