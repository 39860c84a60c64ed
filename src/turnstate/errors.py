"""The exceptions of turnstate. What a model, a network or a tool does is an outcome instead."""

from collections.abc import Iterator
from contextlib import contextmanager

# A user's function that calls `sys.exit` has failed. It must not take other runs down with it.
USER_FAILURES = (Exception, SystemExit)


class TurnstateError(Exception):
    """Base of every error that turnstate raises."""


class UsageError(TurnstateError, ValueError):
    """The caller asked for something that cannot be done."""


class MachineError(UsageError):
    """A machine file is malformed. The message gives the file, the line and a remedy."""


class UnknownRun(UsageError):
    """The store has no run with this id."""


class UnknownConversation(UnknownRun):
    """The store has no conversation with this id."""


class RunBusy(TurnstateError):
    """Someone else is driving this run right now, or an earlier one of its conversation."""


class ConversationBlocked(RunBusy):
    """A run ahead in the conversation cannot go on until a person acts. `run_id` names it."""

    def __init__(self, message: str, run_id: str) -> None:
        super().__init__(message, run_id)
        self.run_id = run_id

    def __str__(self) -> str:
        return str(self.args[0])


class RunEnded(TurnstateError):
    """The run ended before the message reached it, so the message is its sender's again."""


class StoreError(TurnstateError):
    """The store failed, or is not one that this release can use. Nothing unrecorded has started."""


class NotErased(TurnstateError):
    """A server did not delete its copy of a conversation, so the store has kept its own."""


class NotCompleted(TurnstateError):
    """`Outcome.output` was read from a run that did not end `completed`."""


class ToolError(Exception):
    """Raised by a tool to say "nothing happened, and here is why". The model sees the message."""


class Deferred(Exception):
    """Raised by a tool to say that its result will come from outside, by `resume(results=...)`.

    `seconds` is how long that may take. Without it, the run waits for ever.
    """

    def __init__(self, seconds: float | None = None) -> None:
        if seconds is not None and not (type(seconds) in (int, float) and 0 < seconds < 1e10):
            raise UsageError(f"Deferred takes a number of seconds above zero; got {seconds!r}.")
        super().__init__(seconds)
        self.seconds = seconds


class Blocked(Exception):
    """Raised by a hook to stop a prompt, a call, a result or an answer. The reason is stored."""


@contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise UsageError(
            f"{feature} needs the {extra!r} extra ({error.name or error} cannot be imported). "
            f"In a clone of turnstate, run: pip install '.[{extra}]'"
        ) from error


class ReportedError(Exception):
    """A tool says that it failed, but not that nothing happened. The model sees the message."""
