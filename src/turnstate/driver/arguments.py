"""A caller's arguments, checked, as work for a owner."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypedDict, get_args

from turnstate.conversation.names import checked_conversation_id, checked_labels, checked_run_id
from turnstate.conversation.opening import checked_given, checked_opening
from turnstate.driver.creation import After, RunRequest
from turnstate.driver.owner import Owner
from turnstate.errors import USER_FAILURES, ToolError, UsageError
from turnstate.journal import call_events as c
from turnstate.journal.call_events import CallRef
from turnstate.journal.records import IfBusy
from turnstate.outcome.outcome import Outcome
from turnstate.protocols.base import Protocol
from turnstate.protocols.media import Parts
from turnstate.protocols.values import clean_text
from turnstate.run.answer.validation import to_json_data
from turnstate.run.state import Run
from turnstate.store.queries import checked_name
from turnstate.tools.declare import Applied, NotApplied
from turnstate.tools.invocation import as_raised, lazy_parts
from turnstate.tools.results import with_result

Prompt = str | Parts | None
History = Sequence[Any] | None
Labels = Mapping[str, str] | None
Given = Mapping[str, Any] | None
Denials = Iterable[str] | Mapping[str, str]
Settlements = Mapping[str, Applied | NotApplied]
Results = Mapping[str, Any] | None
Edits = Mapping[str, Mapping[str, Any]] | None
Work = Callable[[Owner], Awaitable[Run]]


class RunOptions(TypedDict, total=False):
    """The keywords of `Agent.run` besides `deps`, for its overloads."""

    run_id: str | None
    after: After
    history: History
    conversation: str | None
    labels: Labels
    if_busy: IfBusy
    given: Given
    by: str | None


class ResumeOptions(TypedDict, total=False):
    """The keywords of `Agent.resume` besides `deps`, for its overloads."""

    approve: Iterable[str]
    deny: Denials
    edit: Edits
    results: Results
    settle: Settlements | None
    by: str | None
    role: str | None
    take_over: bool


def starting(request: RunRequest) -> Work:
    return partial(Owner.start, request=request)


def resuming(
    run_id: str,
    approve: Iterable[str],
    deny: Denials,
    settle: Settlements | None,
    take_over: bool = False,
    results: Results = None,
    edit: Edits = None,
    by: str | None = None,
    role: str | None = None,
) -> Work:
    decisions = decisions_of(approve, deny, settle, results, edit, by, role)
    if not isinstance(take_over, bool):
        raise UsageError("take_over= is True or False.")
    return partial(
        Owner.resume, run_id=checked_run_id(run_id), decisions=decisions, take_over=take_over
    )


def request_for(
    protocol: Protocol,
    prompt: Prompt,
    run_id: str | None,
    after: After,
    history: History,
    conversation: str | None,
    labels: Labels,
    if_busy: IfBusy,
    given: Given,
    by: str | None = None,
) -> RunRequest:
    opening = checked_opening(protocol, prompt, history)
    if not (opening.parts or opening.history or after is not None):
        raise UsageError("A run needs a prompt, or after= to carry on an earlier task.")
    if history is not None and after is not None:
        raise UsageError("Pass either after= or history=: each is a whole conversation.")
    if not isinstance(after, Outcome | str | None):
        raise UsageError("after= takes an outcome or a run id.")
    for name in (run_id, after):
        if name is not None and not isinstance(name, Outcome):
            checked_run_id(name)
    if if_busy not in get_args(IfBusy):
        raise UsageError('if_busy= is "wait", "reject", "replace" or "steer".')
    is_in_line = conversation is not None and after is None
    if if_busy != "wait" and not is_in_line:
        raise UsageError("if_busy= goes with conversation=. Pass that, and no after=.")
    opening = replace(
        opening,
        conversation=None if conversation is None else checked_conversation_id(conversation),
        given=checked_given(given),
        labels=checked_labels(labels),
        if_busy=if_busy if is_in_line else None,
        by=checked_name("by", by),
    )
    return RunRequest(opening, run_id, after)


def decisions_of(
    approve: Iterable[str],
    deny: Denials,
    settle: Settlements | None,
    results: Results,
    edit: Edits,
    by: str | None = None,
    role: str | None = None,
) -> list[c.Decision]:
    """Whatever could be read in two ways is refused, since one of them would run a write."""
    if _is_keyed(approve):
        raise UsageError(
            "approve= takes a list of the calls to allow, and no mapping. Name the others in deny=."
        )
    approved = _call_ids("approve", approve)
    denied = _call_ids("deny", deny)
    reasons = dict(deny) if isinstance(deny, Mapping) else dict.fromkeys(denied, "")
    if (_is_keyed(deny) and not isinstance(deny, Mapping)) or not all(
        isinstance(why, str) for why in reasons.values()
    ):
        raise UsageError('deny= takes a list of call ids, or maps each to a reason: {id: "why"}.')
    settle = {} if settle is None else settle
    if not isinstance(settle, Mapping) or not all(
        isinstance(verdict, Applied | NotApplied) for verdict in settle.values()
    ):
        raise UsageError("settle= maps each call id to Applied(result) or NotApplied().")
    results, edit = ({} if given is None else given for given in (results, edit))
    if not isinstance(results, Mapping):
        raise UsageError("results= maps each call id to its result, or to a ToolError.")
    if lazy_parts(settle) or lazy_parts(results):
        raise UsageError("A result is an awaitable or an iterator. Finish it first.")
    if not (isinstance(edit, Mapping) and all(isinstance(x, Mapping) for x in edit.values())):
        raise UsageError('edit= maps each call id to all its arguments: {id: {"cents": 500}}.')
    decisions = [
        *(
            _decision(ref, partial(_delivery, results[ref]))
            for ref in _call_ids("results", results)
        ),
        *(_decision(ref, partial(_edit, edit[ref])) for ref in _call_ids("edit", edit)),
        *(_decision(ref, c.Approved) for ref in approved),
        *(_decision(ref, partial(_denial, why)) for ref, why in reasons.items()),
        *(_decision(ref, partial(_settlement, settle[ref])) for ref in _call_ids("settle", settle)),
    ]
    if len({decision.ref.path for decision in decisions}) < len(decisions):
        raise UsageError("A call was given two different decisions.")
    decider = c.Decider(checked_name("by", by), checked_name("role", role))
    return [replace(x, verdict=replace(x.verdict, decider=decider)) for x in decisions]


def _decision(text: str, verdict_for: Callable[[str], c.Verdict]) -> c.Decision:
    ref = CallRef.parse(text)
    return c.Decision(ref, verdict_for(ref.path[-1]))


def _denial(why: str, call_id: str) -> c.Verdict:
    return c.Denied(call_id, clean_text(c.BEFORE_REASON + why) if why else None)


def _settlement(found: Applied | NotApplied, call_id: str) -> c.Verdict:
    if isinstance(found, NotApplied):
        return c.FoundNotApplied(call_id)
    if found.result is None:
        return c.FoundApplied(call_id, note=c.CONFIRMED)
    if as_raised(found.result):
        raise UsageError(
            "Applied takes a result, and no error. If nothing happened, pass NotApplied()."
        )
    return with_result(c.FoundApplied, call_id, found.result)


def _delivery(result: object, call_id: str) -> c.Verdict:
    if isinstance(result, ToolError):
        return c.FailedOutside(call_id, clean_text(str(result)))
    # Taken for a value, it would earn a receipt.
    if as_raised(result) or isinstance(result, Applied | NotApplied):
        raise UsageError(
            f"results= takes a value, or ToolError(message) if nothing happened; got a "
            f"{type(result).__name__}."
        )
    return with_result(c.Delivered, call_id, result)


def _edit(arguments: Mapping[str, Any], call_id: str) -> c.Verdict:
    try:
        return c.Edited(call_id, to_json_data(dict(arguments)))
    except USER_FAILURES:
        raise UsageError("The arguments in edit= must be JSON data.") from None


def _is_keyed(given: object) -> bool:
    """Return whether `dict()` takes it for a mapping, as it does a form or a table's row."""
    return hasattr(given, "keys")


def _call_ids(keyword: str, given: object) -> list[str]:
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise UsageError(f"{keyword}= takes a list of call ids; got {type(given).__name__}.")
    call_ids = list(given)
    if not all(isinstance(call_id, str) for call_id in call_ids):
        raise UsageError("A call is named by its id: [call.id for call in outcome.waiting].")
    return list(dict.fromkeys(call_ids))
