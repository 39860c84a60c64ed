"""How a run begins: what the caller gives, and what it takes over from the run before it."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_core import to_jsonable_python

from turnstate.conversation.phrases import repair_request
from turnstate.conversation.view import View, items_before
from turnstate.errors import RunBusy, UsageError
from turnstate.journal.call_events import AWAITING_A_PERSON, HookVerdict
from turnstate.journal.records import IfBusy, Inheritance, Requirements, Started
from turnstate.protocols.base import Protocol
from turnstate.protocols.history.normalising import CARRY_ON
from turnstate.protocols.history.shapes import foreign_mark
from turnstate.protocols.history.translation import Origin
from turnstate.protocols.media import Media, Parts
from turnstate.protocols.server_state import Anchor
from turnstate.protocols.values import JSON, Object, clean_text, wellformed
from turnstate.run.folding import latest_at_work
from turnstate.run.plan import Plan
from turnstate.run.requirements import (
    Identity,
    require_same_agent,
    require_same_conditions,
    require_task_files,
    requirements_of,
)
from turnstate.run.state import Run

_ANSWERED = ("completed", "rejected", "awaiting_user")
_MOST_GIVEN = 100_000


@dataclass(frozen=True)
class Opening:
    """What a caller starts a run with."""

    parts: Parts = ()
    history: list[JSON] = field(default_factory=list)
    conversation: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    given: Object | None = None
    if_busy: IfBusy | None = None
    """None for a run that does not wait in a conversation's line."""
    verdicts: list[HookVerdict] = field(default_factory=list)
    by: str | None = None

    @property
    def prompt(self) -> str | None:
        return "\n\n".join(map(str, self.parts)) or None


def checked_opening(protocol: Protocol, prompt: object, history: object) -> Opening:
    parts: list[Any] = []
    if prompt is not None:
        parts = list(prompt) if isinstance(prompt, list | tuple) else [prompt]
    is_usable = all(isinstance(x, Media) or (isinstance(x, str) and x.strip()) for x in parts)
    if prompt is not None and not (parts and is_usable):
        raise UsageError("The prompt must be some text, or a list of texts and Media.")
    if not protocol.reads_pdfs and any(isinstance(x, Media) and not x.is_image for x in parts):
        raise UsageError(f"The {protocol.name!r} protocol cannot carry a PDF. Send its text.")
    for image in (x for x in parts if isinstance(x, Media) and x.is_image):
        if limit := protocol.image_limit.passed_by(image.base64):
            raise UsageError(f"An image on {protocol.name!r} may have {limit}. Scale {image} down.")
    parts = [clean_text(part) if isinstance(part, str) else part for part in parts]
    return Opening(parts, [] if history is None else _checked_history(protocol, history))


def _checked_history(protocol: Protocol, history: object) -> list[JSON]:
    try:
        # A hand-written loop appends the SDK's own objects.
        items = wellformed(to_jsonable_python(history, by_alias=True, exclude_none=True))
        is_usable = isinstance(items, list) and all(x.keys() & {"role", "type"} for x in items)
        if is_usable and (mark := foreign_mark(items, protocol.name)):
            raise UsageError(f"history= is not in the {protocol.name!r} format: {mark}.")
        unanswered = protocol.unanswered_calls(items)
    except UsageError:
        raise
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


def checked_given(given: object) -> Object | None:
    if given is None:
        return None
    try:
        text = json.dumps(to_jsonable_python(given), allow_nan=False)
    except (ValueError, TypeError):
        text = ""
    if not text.startswith("{") or len(text) > _MOST_GIVEN:
        raise UsageError(
            f"given= takes a mapping of up to {_MOST_GIVEN:,} characters of JSON data."
        )
    return dict(wellformed(json.loads(text)))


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
    start = Started(
        at,
        run_id,
        nonce,
        plan.protocol.name,
        plan.model.name,
        plan.machine.spec.name,
        list(opening.parts),
        opening.history,
        labels=opening.labels,
        tasks=[task.start() for task in plan.policy.tasks] if plan.policy else [],
        given=opening.given or {},
        duty=requirements_of(plan, None, has_deps=has_deps),
        conversation=opening.conversation,
        is_chat=opening.conversation is not None,
        if_busy=opening.if_busy,
        verdicts=opening.verdicts,
        by=opening.by,
    )
    if earlier is None:
        return start
    if start.is_blocked:
        kept = Inheritance(earlier.id, earlier=earlier if earlier.kind == "final" else None)
        is_chat = start.is_chat or earlier.start.is_chat
        return part_of(replace(start, inherited=kept, is_chat=is_chat), earlier.start)
    inherited, requirements = inheritance(plan, start, earlier)
    start = replace(start, inherited=inherited, duty=requirements)
    if not (opening.parts or opening.labels):
        start = replace(start, labels=earlier.start.labels)
    if opening.given is None and not opening.parts:
        start = replace(start, given=earlier.start.given)
    return part_of(replace(start, is_chat=start.is_chat or earlier.start.is_chat), earlier.start)


def part_of(start: Started, other: Started) -> Started:
    """Return the same start, in the other run's conversation."""
    return replace(start, conversation=other.conversation_id, in_memory=other.in_memory)


def require_same_conversation(earlier: Run, opening: Opening) -> None:
    if opening.conversation not in (None, own := earlier.start.conversation_id):
        raise UsageError(
            f"Run {earlier.id!r} is part of the conversation {own!r}, and so is any run after it. "
            f"To begin {opening.conversation!r} from a copy, pass its history= instead of after=."
        )


def require_same_sender(
    start: Started, opening: Opening, after: str | None, parent: str | None
) -> None:
    """Refuse to take the opening for a repeat if anything but its words differs."""
    carries_on = after is not None and not opening.parts
    is_given_inherited = parent or (carries_on and opening.given is None)
    agreements = {
        "after=": (start.inherited.after if start.inherited else None) == after,
        "conversation=": opening.conversation in (None, start.conversation_id)
        and bool(start.if_busy) == bool(opening.if_busy)
        and start.parent == parent,
        "given=": is_given_inherited or Identity.of(start).given == Identity.of(opening).given,
        "labels=": start.labels == opening.labels or (carries_on and not opening.labels),
    }
    for name in (name for name, agrees in agreements.items() if not agrees):
        raise UsageError(
            f"Run {start.run_id!r} exists with another {name}. A run_id names one run in the whole "
            "store, so choose a new one."
        )


def has_same_words(start: Started, opening: Opening) -> bool:
    # After a run of another store, the history is a copy of that run's.
    history = [] if start.inherited and start.inherited.after else start.history
    return (start.prompt, history) == (opening.prompt, opening.history)


def inheritance(
    plan: Plan, start: Started, earlier: Run | None
) -> tuple[Inheritance | None, Requirements]:
    """Return what a new run takes over from `earlier`, and the requirements that it then has."""
    if earlier is None:
        return None, requirements_of(plan, start.duty, has_deps=False)
    latest, has_prompt = latest_at_work(earlier), bool(start.parts)
    # The prompt of a run that ended in the line is as new as this run's own.
    is_asked_anew = has_prompt or earlier.awaits_turn
    is_same_task = not is_asked_anew or (_can_go_on(plan, latest) and _is_open(plan, latest))
    anchor = _reusable_anchor(latest, is_asked_anew)
    inherited = Inheritance(
        earlier.id,
        None if has_prompt else _nudge(earlier),
        is_same_task,
        container=latest.server.container,
        tuning=latest.server.tuning,
        anchor=anchor,
        is_ahead_of_anchor=bool(anchor) and earlier.server.is_ahead_of_anchor,
        origin=None if latest.origin == Origin(start.protocol, start.model) else latest.origin,
        holder=active_agent_after(plan, earlier),
        earlier=earlier,
    )
    has_deps = bool(start.duty and start.duty.has_deps)
    requirements = requirements_of(
        plan, latest.requirements if is_same_task else start.duty, has_deps=has_deps
    )
    return inherited, replace(requirements, has_deps=has_deps) if is_asked_anew else requirements


def active_agent_after(plan: Plan, earlier: Run | None) -> str | None:
    """Name the agent that was handed the conversation, if the same first agent is asked again."""
    if earlier is None or (latest := latest_at_work(earlier)).active_agent not in plan.team.names:
        return None
    is_same_agent = latest.requirements and latest.requirements.agent == plan.agent
    return latest.active_agent if is_same_agent else None


def with_own_copy(start: Started) -> Started:
    """Copy the earlier run's history and receipts into the start, for another store."""
    assert start.inherited
    earlier: Run = start.inherited.earlier
    latest, is_same_task = latest_at_work(earlier), start.inherited.is_same_task
    inherited = replace(
        start.inherited,
        receipts=latest.receipts(seen_by_model=True) if is_same_task else [],
        task=latest.task.id if is_same_task else None,
        ledger=earlier.ledger,
        earlier=None,
    )
    origin = latest.origin
    history = items_before(earlier, origin, has_prompt=bool(start.parts))
    return replace(start, history=history, inherited=inherited)


def _is_open(plan: Plan, run: Run) -> bool:
    """Whether the next message carries the run's task on.

    One that broke off stays open only while that cannot make a different request pass for done.
    """
    if _has_caused_doubt(run):
        return False
    if run.state in _ANSWERED or not run.start.is_chat:
        return run.state == "awaiting_user"
    if run.unknown_server_writes() or any(x.effect != "read" for x in run.own_receipts()):
        return False
    owed = {owed.tool for owed in run.requirements.owed} if run.requirements else set()
    lacks_receipt = not owed <= {receipt.name for receipt in run.receipts()}
    machines = plan.policy.tasks if plan.policy else ()
    return lacks_receipt or any(
        not machine.is_done_in(run.task.states.get(machine.name, {}).values())
        for machine in machines
        if machine.spec.states and machine.name not in plan.team.unowed_tasks
    )


def _has_caused_doubt(run: Run) -> bool:
    """Whether a call of the run's task has left a state in doubt, so that it can never be done."""
    if not run.task.doubts:
        return False
    moves = (move for each in run.at_this_task() for move in each.task.path)
    calls = (call_id for each in run.at_this_task() for call_id in each.calls)
    return any(move.dest is None for move in moves) or not run.task.doubts.keys().isdisjoint(calls)


def _can_go_on(plan: Plan, run: Run) -> bool:
    """Whether the agent fits the run's task.

    A changed agent begins a new task, so that no deployment can block a conversation.
    """
    try:
        require_same_agent(plan, run)
        _require_same_task(plan, run)
    except UsageError:
        return False
    return True


def _require_same_task(plan: Plan, run: Run) -> None:
    require_task_files(plan, run, "Add it, or give a prompt, which begins a new task.")
    require_same_conditions(plan, run, "Add it, or give a prompt, which begins a new task.")


def _reusable_anchor(run: Run, has_prompt: bool) -> Anchor | None:
    if not (run.server.anchor and run.server.anchor.can_branch):
        return None
    view = View(run)
    is_unaltered = items_before(run, run.origin, has_prompt=has_prompt) == view.items()
    return view.located(run.server.anchor) if is_unaltered else None


def _nudge(earlier: Run) -> str | None:
    """Return words to stand for a prompt, since a model cannot go on from its own answer."""
    if earlier.state not in _ANSWERED or not earlier.verdict:
        return None
    return repair_request(problems) if (problems := earlier.verdict.problems) else CARRY_ON


def require_continuable(plan: Plan, earlier: Run, *, has_prompt: bool) -> None:
    """Refuse an `after=` that cannot be taken, before the earlier run is touched."""
    if earlier.start.is_blocked and not has_prompt:
        raise UsageError(f"The prompt of run {earlier.id!r} was blocked. Give another one.")
    if not (has_prompt or earlier.awaits_turn):
        _require_same_task(plan, earlier)
        _require_server_writes_settled(earlier)
    awaits_result = any(wait.state == "awaiting_result" for wait in earlier.waits)
    if awaits_result or earlier.state not in AWAITING_A_PERSON:
        require_final(earlier)
    elif earlier.start.parent:
        raise UsageError(f"Run {earlier.id!r} is part of {earlier.start.parent!r}. Use that one.")
    else:
        # To go on from a waiting run is to deny its calls, which is its own agent's business.
        require_same_agent(plan, earlier)


def _require_server_writes_settled(earlier: Run) -> None:
    """Refuse to carry on a task that could repeat a server's write, or complete without it."""
    for entry in earlier.ledger.started.values():
        if entry.server_id and entry.tasks == earlier.tasks:
            raise UsageError(
                f"The server ran {entry.name} in the task of run {earlier.id!r}, and its effect is "
                f"not known. Settle it first, with resume(settle={{{entry.call_id!r}: ...}})."
            )


def require_final(run: Run) -> None:
    if run.state == "unknown_effect":
        raise UsageError(
            f"Run {run.id!r} has a call whose effect is not known, so its conversation cannot go "
            "on. Settle the call first, with resume(settle=...)."
        )
    if any(wait.state == "awaiting_result" for wait in run.waits):
        raise RunBusy(f"Run {run.id!r} waits for a result. Pass it with resume(results=...).")
    if run.kind != "final":
        raise RunBusy(f"Run {run.id!r} has not ended. Wait for it, or resume it if it crashed.")
