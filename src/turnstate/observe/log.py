"""One `structlog` event for each transition: names and states, never content."""

import logging
from collections.abc import Sequence
from typing import TypeGuard

from turnstate.journal.records import Record, Transition
from turnstate.journal.task_records import Ruled, TaskMoved
from turnstate.run.state import Run
from turnstate.support.logs import logger_for, warn

_LONGEST_TRIGGER = 80


def log_transitions(run: Run, records: Sequence[Record]) -> None:
    for failure in filter(_is_guard_failure, records):
        # Why an expression failed can quote a result.
        warn("guard_failed", run_id=run.id, why=failure.why.partition(" evaluated: ")[0])
    if (logger := logger_for(logging.INFO)) is None:
        return
    logger = logger.bind(run_id=run.id)
    for ruled in (record for record in records if isinstance(record, Ruled)):
        for broken in (broken for broken in ruled.broken if broken.rule):
            logger.info("rule_broken", call_id=ruled.call_id, task=broken.task, rule=broken.rule)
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


def _is_guard_failure(record: Record) -> TypeGuard[Transition | TaskMoved]:
    if isinstance(record, TaskMoved):
        return bool(record.why)
    return isinstance(record, Transition) and record.trigger == "guard_failed"
