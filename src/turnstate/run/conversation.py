"""The first record of a run, which is all that it takes over from an earlier one."""

from dataclasses import replace

from turnstate.errors import UsageError
from turnstate.protocols.values import clean_text
from turnstate.run.plan import Plan
from turnstate.run.records import Started
from turnstate.run.results import repair_request
from turnstate.run.state import Run


def start_record(
    plan: Plan, prompt: str | None, earlier: Run | None, *, run_id: str, nonce: str, at: float
) -> Started:
    protocol = plan.protocol
    opening = [] if prompt is None else [protocol.user_message(clean_text(prompt))]
    start = Started(
        at,
        run_id,
        nonce,
        protocol.name,
        plan.model,
        plan.machine.spec.name,
        prompt and clean_text(prompt),
        opening,
    )
    if earlier is None:
        return start
    start = replace(start, after=earlier.id, container=earlier.container)
    if earlier.start.model == plan.model:
        start = replace(start, tuning=earlier.tuning)
    if prompt is not None:
        return replace(start, history=protocol.before_new_prompt(earlier.history) + opening)
    # A history that ends with an answer needs a user's word before the model can go on.
    if earlier.state in ("completed", "rejected") and earlier.verdict:
        problems = earlier.verdict.problems
        opening = [protocol.user_message(repair_request(problems) if problems else "Continue.")]
    receipts = earlier.receipts(seen_by_model=True)
    return replace(start, history=earlier.history + opening, receipts=receipts)


def require_same_protocol(plan: Plan, run: Run) -> None:
    if run.start.protocol != plan.protocol.name:
        raise UsageError(
            f"Run {run.id!r} spoke the {run.start.protocol!r} protocol, and this agent speaks "
            f"{plan.protocol.name!r}. A history is the vendor's own JSON and is never translated."
        )
