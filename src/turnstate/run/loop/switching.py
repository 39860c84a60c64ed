"""The guards and actions by which another model or another agent takes over."""

from collections.abc import Iterator

from turnstate.journal import call_events as c
from turnstate.journal import records as r
from turnstate.journal.view_changes import HandedOff, ModelChanged
from turnstate.protocols.history.translation import not_carried
from turnstate.protocols.media import Media
from turnstate.run.duty import duty_of
from turnstate.run.facts import Facts
from turnstate.run.loop.compaction import keep_compaction
from turnstate.run.loop.guards import guard, has_fallback, has_refusal, spends
from turnstate.run.step import Step


@spends("models")
def may_fall_back(facts: Facts) -> bool:
    return has_fallback(facts)


@guard
def model_is_unavailable(facts: Facts) -> bool:
    return (facts.fault.is_transient or facts.fault.is_out_of_credit) and not has_refusal(facts)


@guard
def has_handoff(facts: Facts) -> bool:
    return facts.run.handoff is not None


@guard
def handoffs_left(facts: Facts) -> bool:
    return facts.run.handoffs < facts.plan.limits.handoffs


def switch(step: Step) -> None:
    """Record it if the plan's agent or model is not the one that last had the conversation."""
    run, plan = step.run, step.plan
    is_handed_on = run.handoff is not None or plan.holder != run.holder
    if is_handed_on:
        step.record(HandedOff(plan.holder))
    if run.duty and (plan.holder or run.duty.holders):
        duty = duty_of(plan, run.duty, has_deps=False)
        if duty != run.duty:
            step.record(r.DutyChanged(duty))
    if plan.origin != run.origin:
        step.record(ModelChanged(plan.origin, sorted({*_left_out(step)})))
    if is_handed_on:
        keep_compaction(step)


def _left_out(step: Step) -> Iterator[str]:
    reader = step.plan.origin
    for run in step.run.lineage():
        if not reader.is_like(run.first_origin):
            yield from not_carried(run.start.history)
        for attempt in (attempt for attempt in run.attempts if attempt.is_kept):
            if not reader.takes_as_it_is(reply := attempt.replies[-1].reply, attempt.origin):
                yield from not_carried(reply.history)
        for record in () if step.plan.protocol.reads_pdfs else run.journal:
            parts = record.parts if isinstance(record, r.Started | r.Heard) else ()
            media = record.media if isinstance(record, c.WithResult) else parts
            yield from ("pdf" for part in media if isinstance(part, Media) and not part.is_image)
