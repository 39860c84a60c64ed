"""What an answer must satisfy before the run may call itself `completed`."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol

from typing_extensions import TypeVar

from turnstate.journal.ledger import Receipt
from turnstate.support.cached import cached_property

T = TypeVar("T", covariant=True, default=Any)
D = TypeVar("D", covariant=True, default=Any)


class Snapshot(Protocol):
    """What the conversation's ledger says."""

    def facts(self) -> dict[str, Any]: ...

    def receipts(self) -> list[Receipt]: ...


@dataclass(frozen=True)
class Answer(Generic[T, D]):
    """What a `done_when` check is given. Its type parameters are those of `output` and `deps`."""

    output: T
    """The answer as the agent's output type."""
    text: str
    """The answer as the model wrote it."""
    receipts: list[Receipt]
    """Those of this task."""
    deps: D
    snapshot: Snapshot | None = field(default=None, repr=False, compare=False)

    @cached_property
    def conversation_receipts(self) -> list[Receipt]:
        """Those of the whole conversation, the oldest first, as in `Context.receipts`."""
        return self.snapshot.receipts() if self.snapshot else self.receipts

    @cached_property
    def facts(self) -> dict[str, Any]:
        """Those of the task files, by name, as in `Context.facts`."""
        return self.snapshot.facts() if self.snapshot else {}


Check = Callable[[Answer[T, D]], object | Awaitable[object]]
"""Passes with a true value. A string fails, and is what the model is told."""


@dataclass(frozen=True)
class ReceiptCheck:
    tool: str
    where: Callable[[Receipt], object] | None
    function: object = None
    on_server: bool = False

    def __call__(self, answer: Answer) -> bool | str:
        found = [x for x in answer.receipts if (x.name, x.on_server) == (self.tool, self.on_server)]
        if any(self.where is None or plain_truth(self.where(receipt)) for receipt in found):
            return True
        if found:
            return f"The task is not done: no call to {self.tool} so far is the one that it needs."
        return f"The task is not done: there has been no successful call to {self.tool}."


def plain_truth(verdict: object) -> bool:
    """Take a function's answer as true or false. Refuse a coroutine or generator that never ran."""
    if isinstance(verdict, Awaitable | Iterator | AsyncIterator):
        raise TypeError(f"expected true or false, got a {type(verdict).__name__} that never ran")
    return bool(verdict)


def receipt(tool: object, where: Callable[[Receipt], object] | None = None) -> ReceiptCheck:
    """Make a `done_when` check that a call to `tool` succeeded in the task, and meets `where`."""
    if isinstance(tool, str):
        return ReceiptCheck(tool, where)
    return ReceiptCheck(getattr(tool, "__name__", None) or getattr(tool, "name", ""), where, tool)


def complaint(check: Check, verdict: object) -> str | None:
    """Return what to tell the model about a check's verdict, or None if it passed."""
    if isinstance(verdict, str) and verdict:
        return verdict
    if verdict:
        return None
    name = getattr(check, "__name__", None)
    about = (check.__doc__ or name).strip() if name and name != "<lambda>" else None
    return f"The answer failed this check: {about}" if about else "The answer failed a check."
