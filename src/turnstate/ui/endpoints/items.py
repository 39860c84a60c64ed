"""What a page may show of a run, in terms that are neither protocol's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from turnstate.conversation.transcript import OWN_WORDS, messages_of
from turnstate.journal.call_events import AWAITING_A_PERSON, block_in
from turnstate.journal.records import ToldUser
from turnstate.machine.spec import USER
from turnstate.outcome.outcome import Outcome, run_of
from turnstate.protocols.history.messages import reasoning_in
from turnstate.protocols.media import Media, Parts
from turnstate.protocols.values import JSON, Object
from turnstate.run.call import Call, as_call
from turnstate.run.retries import tries_of
from turnstate.ui.endpoints import ids
from turnstate.ui.endpoints.settings import Permissions

Role = Literal["user", "assistant", "reasoning"]
Denial = Literal["not_approved", "expired"]

# A call's own error can hold internals, so a page gets one of these.
_CALL_ERRORS = {
    "denied": "The call was denied.",
    "forbidden": "The call is not allowed.",
    "blocked": "The call is not allowed.",
    "failed": "The call failed.",
    "errored": "The call failed, possibly after some effect.",
    "repeated": "This was done before, and was not done again.",
    "handed_over": "The call was left to the model's server.",
}


@dataclass(slots=True)  # One is made for each delta, which a frozen class would slow down.
class Text:
    id: str
    role: Role
    text: str
    is_yes: bool = False
    """Whether it is the user's yes to a question of the run."""
    files: Sequence[Media] = ()
    """What the user has uploaded with it."""

    @property
    def parts(self) -> Parts:
        return [self.text, *self.files] if self.text.strip() else [*self.files]

    @property
    def is_turnstates(self) -> bool:
        """Whether it is a question or a notice, which no model wrote."""
        return OWN_WORDS in self.id


@dataclass(frozen=True)
class CallItem:
    id: str
    name: str
    arguments: JSON
    state: str = "open"
    """Or the call's final state, or `approval` or `result` if the page is asked for that."""
    result: JSON = None
    question: str = ""
    """The id under which the page answers. Each new request for an approval has another."""
    quote: str | None = None
    """What the user is asked to confirm, if the approval is that."""
    denial: Denial | None = None
    """Why it is `denied`, unless that is the user's own answer to its quote."""

    @property
    def has_ended(self) -> bool:
        return self.state not in ("open", "approval", "result")

    @property
    def why_denied(self) -> Object:
        return {"reason": self.denial} if self.denial else {}

    @property
    def error(self) -> str | None:
        if not self.has_ended or self.state == "succeeded":
            return None
        return _CALL_ERRORS.get(self.state, "The call was not run.")


Item = Text | CallItem


def was_declined(outcome: Outcome[Any]) -> bool:
    """Tell whether the run ended because the answer to its question was no yes."""
    steps = ((step.source, step.trigger) for step in outcome.path)
    return outcome.state == "cancelled" and ("awaiting_confirmation", "supersede") in steps


def kind_of(outcome: Outcome[Any]) -> str:
    return path[-1].kind if (path := outcome.path) else "working"


def front_of(runs: Sequence[Outcome[Any]]) -> Outcome[Any] | None:
    """Return the first run that has not ended."""
    return next((run for run in runs if kind_of(run) != "final"), None)


def status_of(outcome: Outcome[Any]) -> Object:
    return {"state": outcome.state.value, "tasks": outcome.task_states}


def _arguments_of(call: Call) -> JSON:
    """Return the arguments with their defaults, which an approval covers too."""
    return call.spec.defaults | call.arguments


def _has_passed_hooks(call: Call) -> bool:
    """Tell whether hooks have passed the arguments. A call that ends the run awaits `on_answer`."""
    if block_in([verdict for verdict in call.verdicts if verdict.point == "before_call"]):
        return False
    was_asked_about = any(step.dest in AWAITING_A_PERSON for step in call.path)
    return was_asked_about or (call.tries > 0 and not call.spec.ends_run)


def call_item(call: Call, permissions: Permissions) -> CallItem:
    item = CallItem(call.id, call.name, _arguments_of(call) if _has_passed_hooks(call) else {})
    if not call.has_ended:
        return item
    is_shown = (
        call.state == "succeeded" and not call.spec.ends_run and permissions.may_see_result(call)
    )
    result = call.result if is_shown else None
    return replace(item, state=call.state, result=result, denial=_denial_of(call))


def _denial_of(call: Call) -> Denial | None:
    if call.state != "denied" or not call.decisions or call.decisions[-1].role == USER:
        return None
    return "expired" if call.decisions[-1].verdict == "expired" else "not_approved"


def waiting_calls(outcome: Outcome[Any]) -> dict[str, Call]:
    """Return the waiting calls by id. A result may come while an approval is awaited."""
    if kind_of(outcome) != "waiting":
        return {}
    deferred = (as_call(x) for x in run_of(outcome).waits if x.state == "awaiting_result")
    return {call.id: call for call in [*deferred, *outcome.waiting]}


def _questions_of(outcome: Outcome[Any], permissions: Permissions) -> Iterator[CallItem]:
    """Yield the calls that wait for the page's answer."""
    for ref, call in waiting_calls(outcome).items():
        if permissions.may_answer(call, outcome):
            state = "approval" if call.state in AWAITING_A_PERSON else "result"
            quote = call.quote if call.state == "awaiting_confirmation" else None
            call_id, arguments = ref.partition(".")[0], _arguments_of(call)
            yield CallItem(call_id, call.name, arguments, state, question=ref, quote=quote)


def final_items(
    outcome: Outcome[Any], permissions: Permissions
) -> tuple[dict[str, Item], list[CallItem]]:
    """Return the items of a run that has stopped, by id, and its questions for the page."""
    shown = {item.id: item for item in items_of(outcome, permissions)}
    questions = list(_questions_of(outcome, permissions))
    if any(question.state == "approval" for question in questions):
        # Vercel's client sends no decision while another call is open, such as an inner agent's.
        unended = {x.id for x in shown.values() if isinstance(x, CallItem) and not x.has_ended}
        for call_id in unended - {question.id for question in questions}:
            del shown[call_id]
    return shown, questions


def items_of(outcome: Outcome[Any], permissions: Permissions) -> Iterator[Item]:
    """Yield what stands of a run and of its earlier tries, without the questions for the page."""
    yield from earlier_items(outcome, permissions)
    yield from _own_items(outcome, ids.message_id(outcome), permissions)


def earlier_items(outcome: Outcome[Any], permissions: Permissions) -> Iterator[Item]:
    """Yield what stands of the runs that broke off, if this run is their retry."""
    for run in tries_of(run_of(outcome))[:-1]:
        yield from _own_items(Outcome(run), ids.message_id(outcome), permissions)


def _own_items(outcome: Outcome[Any], prompt_id: str, permissions: Permissions) -> Iterator[Item]:
    """Yield one run's items.

    A call that was open when turnstate asked the user comes after that question and its yes.
    """
    run, own_id = run_of(outcome), ids.short_run_id(outcome)
    prefix = ids.run_prefix(outcome.conversation_id)
    kept = ((number, x) for number, x in enumerate(outcome.turns, 1) if x.in_history)
    told = (x for x in run.journal if isinstance(x, ToldUser))
    yeses = run.yeses
    is_screened = any(attempt.request.is_held_back for attempt in run.attempts)
    calls: list[Call] = []
    # What came in `history=` has no run id, and may be the application's own priming.
    for message in (x for x in messages_of(run) if x.run_id):
        page_id = prompt_id if message.id == run.id else message.id.removeprefix(prefix)
        if message.id in yeses:
            yield Text(page_id, "user", message.text, is_yes=True)
            continue
        if message.role == "assistant" and OWN_WORDS in message.id:
            words = next(told)
            ended = [x for x in calls if x.has_ended and x.path[-1].at <= words.at]
            yield from _call_items(ended, permissions)
            calls = [x for x in calls if x not in ended]
            # Otherwise it is the end of the reply below.
            if words.question or not run.ending_call:
                yield Text(page_id, "assistant", message.text)
            continue
        yield from _call_items(calls, permissions)
        calls = []
        if message.role == "user":
            # A file that the application has sent may not be for the user's eyes.
            files = tuple(message.media) if message.id.startswith(prefix) else ()
            yield Text(page_id, "user", message.text, files=files)
        if message.role != "assistant":
            continue
        number, turn = next(kept)
        if message.is_internal:
            continue
        if not is_screened and (reasoning := reasoning_in(turn.content.items)):
            yield Text(ids.text_id(own_id, "reasoning", number), "reasoning", reasoning)
        if message.text:
            yield Text(ids.text_id(own_id, "assistant", number), "assistant", message.text)
        calls = [run.calls[x.id] for x in message.calls]
    yield from _call_items(calls, permissions)
    if run.ending_call and outcome.reply:
        yield Text(ids.text_id(own_id, "assistant", 0), "assistant", outcome.reply)


def _call_items(calls: Sequence[Call], permissions: Permissions) -> Iterator[CallItem]:
    for call in calls:
        if call.tries or call.has_ended or call.decisions or call.waits:
            yield call_item(call, permissions)
