"""One `structlog` event for each transition: names and states, never content."""

import logging
import sys
from collections.abc import Sequence
from typing import Any

from turnstate.run.records import Record, TaskMoved, Transition
from turnstate.run.state import Run

_STANDARD_LOGGER = logging.getLogger("turnstate")
_LONGEST_TRIGGER = 80


def _logger() -> Any:
    """None unless the application asked for logs: structlog by itself prints to stdout."""
    if "structlog" not in sys.modules and not _STANDARD_LOGGER.isEnabledFor(logging.INFO):
        return None
    import structlog

    if structlog.is_configured():
        return structlog.get_logger("turnstate")
    if _STANDARD_LOGGER.isEnabledFor(logging.INFO):
        renderer = structlog.processors.KeyValueRenderer(key_order=["event", "run_id"])
        return structlog.wrap_logger(_STANDARD_LOGGER, processors=[renderer])
    return None


def log_transitions(run: Run, records: Sequence[Record]) -> None:
    if (logger := _logger()) is None:
        return
    logger = logger.bind(run_id=run.id)
    for step in records:
        if isinstance(step, Transition | TaskMoved):
            about_call = {}
            if call := run.calls.get(step.call_id or ""):
                # A name that the model invented is content.
                about_call = {"call_id": call.id, "tool": call.name if call.effect else None}
            logger.info(
                "transition",
                machine=step.machine,
                source=step.source,
                trigger=step.trigger[:_LONGEST_TRIGGER],
                dest=step.dest,
                **about_call,
            )
