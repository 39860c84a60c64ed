"""The `turnstate` logger. It gets names, states and the types of errors, and never content."""

import logging
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_STANDARD_LOGGER = logging.getLogger("turnstate")
_STANDARD_LOGGER.addHandler(_SILENCER := logging.NullHandler())


def show_warnings() -> None:
    """Let warnings reach stderr if the application has set up no logging."""
    _STANDARD_LOGGER.removeHandler(_SILENCER)


def logger_for(level: int) -> Any:
    """Return a logger only if the application asked for logs. structlog would use stdout."""
    if "structlog" not in sys.modules and not _STANDARD_LOGGER.isEnabledFor(level):
        return None
    import structlog

    if structlog.is_configured():
        return structlog.get_logger("turnstate")
    if _STANDARD_LOGGER.isEnabledFor(level):
        renderer = structlog.processors.KeyValueRenderer(key_order=["event"])
        return structlog.wrap_logger(_STANDARD_LOGGER, processors=[renderer])
    return None


def warn(event: str, error: BaseException | None = None, **names: object) -> None:
    """Log a failure that is not raised. An exception's text may hold secrets, and is left out."""
    if (logger := logger_for(logging.WARNING)) is None:
        return
    if error is not None:
        names["error"] = type(error).__name__
        for frame, line in traceback.walk_tb(error.__traceback__):
            names["raised_at"] = f"{frame.f_code.co_filename}:{line}"
    logger.warning(event, **names)


def without_text(error: BaseException) -> str:
    """Say what was raised and by which function, since an exception's text may hold secrets."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    where = f" in {frames[-1].f_code.co_name}" if frames else ""
    return f"{type(error).__name__} was raised{where}."


@contextmanager
def logged(event: str, *kinds: type[BaseException], **names: object) -> Iterator[None]:
    """Suppress the given kinds of exception, and log a warning for each."""
    try:
        yield
    except kinds as error:
        warn(event, error, **names)
