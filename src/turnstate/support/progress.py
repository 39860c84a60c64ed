"""Say how far a long piece of work has got, to whoever listens in this context."""

from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

LISTENER: ContextVar[Callable[[str, int, int], None] | None] = ContextVar("progress", default=None)
"""It takes the arguments of `report_progress`."""


def report_progress(doing: str, done: int = 0, total: int = 0) -> None:
    """Tell the listener, if there is one. A `total` of 0 is not known."""
    if listener := LISTENER.get():
        listener(doing, done, total)


def with_progress(doing: str, items: Collection[T]) -> Iterator[T]:
    """Yield the items, and report before each how many are done."""
    for done, item in enumerate(items):
        report_progress(doing, done, len(items))
        yield item
