"""The first record of a run, which is all that it takes over from an earlier one."""

from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_core import to_jsonable_python

from turnstate.conversation.phrases import repair_request
from turnstate.conversation.view import View
from turnstate.errors import RunBusy, UsageError
from turnstate.journal.records import Started
from turnstate.protocols.base import Protocol
from turnstate.protocols.media import Media, Parts
from turnstate.protocols.values import JSON, clean_text, wellformed
from turnstate.run.compatibility import require_same_protocol, require_same_task_machine
from turnstate.run.duty import duty_of, require_same_agent, require_same_conditions
from turnstate.run.plan import Plan
from turnstate.run.state import Run

_LONGEST_RUN_ID = 200


@dataclass(frozen=True)
class Opening:
    """What a caller starts a run with."""

    parts: Parts = ()
    history: list[JSON] = field(default_factory=list)

    @property
    def prompt(self) -> str | None:
        return "\n\n".join(map(str, self.parts)) or None


def checked_opening(protocol: Protocol, prompt: object, history: object) -> Opening:
    parts: list[Any] = (
        [] if prompt is None else list(prompt) if isinstance(prompt, list | tuple) else [prompt]
    )
    is_usable = all(isinstance(x, Media) or (isinstance(x, str) and x.strip()) for x in parts)
    if prompt is not None and not (parts and is_usable):
        raise UsageError("The prompt must be some text, or a list of texts and Media.")
    if not protocol.reads_pdfs and any(isinstance(x, Media) and not x.is_image for x in parts):
        raise UsageError(f"The {protocol.name!r} protocol cannot carry a PDF. Send its text.")
    parts = [clean_text(part) if isinstance(part, str) else part for part in parts]
    return Opening(parts, [] if history is None else _checked_history(protocol, history))


def _checked_history(protocol: Protocol, history: object) -> list[JSON]:
    try:
        # A hand-written loop appends the SDK's own objects.
        items = wellformed(to_jsonable_python(history, by_alias=True, exclude_none=True))
        is_usable = isinstance(items, list) and all(
            item.keys() & {"role", "type"} for item in items
        )
        unanswered = protocol.unanswered_calls(items)
    except (ValueError, TypeError, LookupError, AttributeError):
        is_usable = False
    if not is_usable:
        raise UsageError(f"history= must be a list of messages in the {protocol.name!r} format.")
    if unanswered:
        raise UsageError(
            f"history= has calls without results: {', '.join(unanswered)}. Whether they ran is "
            "not known here, so add their results first."
        )
    return list(items)


def start_record(
    plan: Plan,
    opening: Opening,
    earlier: Run | None,
    *,
    run_id: str,
    nonce: str,
    at: float,
    has_deps: bool,
) -> Started:
    protocol = plan.protocol
    start = Started(
        at,
        run_id,
        nonce,
        protocol.name,
        plan.model.name,
        plan.machine.spec.name,
        list(opening.parts),
        opening.history,
        task=plan.task.start() if plan.task else None,
        duty=duty_of(plan, None, has_deps=has_deps),
    )
    if earlier is None:
        return start
    view = View(earlier)
    history = protocol.carried_over(view.items(), has_prompt=bool(opening.parts))
    anchor = view.located(earlier.anchor)
    is_reusable = anchor and anchor.can_branch and history == view.items()
    start = replace(
        start,
        history=history,
        after=earlier.id,
        container=earlier.container,
        tuning=earlier.tuning if earlier.start.model == plan.model.name else start.tuning,
        done_once=[*earlier.done_once.values()],
        errored=sorted(earlier.errored),
        anchor=anchor if is_reusable else None,
    )
    if opening.parts:
        return start
    nudge = None
    # A history that ends with an answer needs a user's word before the model can go on.
    if earlier.state in ("completed", "rejected") and earlier.verdict:
        problems = earlier.verdict.problems
        nudge = repair_request(problems) if problems else "Continue."
    task = start.task and replace(start.task, state=earlier.task_state)
    receipts = earlier.receipts(seen_by_model=True)
    duty = duty_of(plan, earlier.duty, has_deps=has_deps)
    return replace(start, nudge=nudge, receipts=receipts, task=task, duty=duty)


def require_continuable(plan: Plan, earlier: Run, opening: Opening) -> None:
    """Everything that can refuse an `after=`, asked before the earlier run is touched."""
    require_same_protocol(plan, earlier)
    if not opening.parts:
        require_same_task_machine(plan, earlier)
        require_same_conditions(plan, earlier, "give a prompt, which begins a new task")
    if earlier.state != "awaiting_approval":
        require_final(earlier)
    elif earlier.start.parent:
        raise UsageError(f"Run {earlier.id!r} is part of {earlier.start.parent!r}. Use that one.")
    else:
        # To go on from a waiting run is to deny its calls, which is its own agent's business.
        require_same_agent(plan, earlier)


def checked_run_id(run_id: object) -> str:
    if isinstance(run_id, str) and run_id.isprintable() and 0 < len(run_id) <= _LONGEST_RUN_ID:
        return run_id
    raise UsageError(f"A run id must be a string of 1 to {_LONGEST_RUN_ID} printable characters.")


def require_same_task(run: Run, opening: Opening, after: str | None) -> None:
    start, given = run.start, opening.history
    if (start.prompt, start.after, start.history[: len(given)]) != (opening.prompt, after, given):
        raise UsageError(
            f"Run {run.id!r} exists with another prompt or another after=. Choose a new "
            "run_id, and pass after= to continue its conversation."
        )


def require_final(run: Run) -> None:
    if run.state == "unknown_effect":
        raise UsageError(
            f"Run {run.id!r} has a call whose effect is not known, so its conversation cannot go "
            "on. Settle the call first, with resume(settle=...)."
        )
    if run.kind != "final":
        raise RunBusy(f"Run {run.id!r} has not ended. Wait for it, or resume it if it crashed.")
