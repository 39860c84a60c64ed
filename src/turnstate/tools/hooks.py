"""Ask the application's hooks, and its functions for a call's quote and for a yes.

What a hook replaces or blocks goes no further than this module.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, TypeVar, cast

from turnstate.conversation.opening import Opening
from turnstate.errors import USER_FAILURES, Blocked, ToolError
from turnstate.journal import call_events as c
from turnstate.journal.call_events import HookVerdict, block_in, have_changed
from turnstate.protocols.history.shapes import user_words, with_user_words
from turnstate.protocols.media import Media, Parts
from turnstate.protocols.values import JSON, clean_text, copied
from turnstate.run.answer.validation import Invalid, to_json_data
from turnstate.run.call import Call
from turnstate.run.consent import Consent
from turnstate.run.plan import Hook, Plan
from turnstate.run.policy import ResultWithheld
from turnstate.run.vetting import spec_with
from turnstate.support.logs import warn
from turnstate.tools import invocation
from turnstate.tools.base import Tool
from turnstate.tools.declare import Context
from turnstate.tools.results import Unsettled

E = TypeVar("E", bound=c.CallEvent)

_SECONDS = 60
_LEAST_SECONDS_FOR_A_RESULT = 1
_LONGEST_REASON = 2000


@dataclass
class HookResult:
    """A value on its way through the hooks."""

    value: Any
    verdicts: list[HookVerdict] = field(default_factory=list)

    @property
    def block(self) -> HookVerdict | None:
        return block_in(self.verdicts)

    @property
    def is_changed(self) -> bool:
        return have_changed(self.verdicts)


async def _through(
    hooks: Sequence[Hook],
    value: JSON,
    arguments_for: Callable[[Any], Sequence[object]],
    checked: Callable[[object], JSON],
    context: Context[Any],
    deadline: float = math.inf,
) -> HookResult:
    """Hand each hook what the one before it left.

    `checked` raises for what a hook may not return. `deadline` is on the monotonic clock.
    """
    hooked = HookResult(value)
    for hook in hooks:
        handed = copied(hooked.value)
        arguments = list(arguments_for(handed))
        if hook.takes_context:
            arguments.append(context)
        seconds = min(_SECONDS, deadline - time.monotonic())
        ending = await invocation.call(partial(hook.function, *arguments), seconds)
        verdict = partial(HookVerdict, hook.name, hook.point)
        if (error := ending.exception) is None:
            try:
                # A hook that edits what it was handed, and returns nothing, means that edit.
                new = checked(handed if ending.value is None else ending.value)
            except USER_FAILURES as flaw:
                error = flaw
            else:
                hooked.verdicts.append(verdict("passed" if new == hooked.value else "replaced"))
                hooked.value = new
                continue
        if isinstance(error, Blocked):
            reason = clean_text(str(error))[:_LONGEST_REASON] or "It is not allowed."
            broken = error.broken if isinstance(error, ResultWithheld) else []
            return HookResult(None, [*hooked.verdicts, verdict("blocked", reason, None, broken)])
        warn("hook_failed", error, hook=hook.name, point=hook.point, run_id=context.run_id)
        is_unusable = isinstance(error, _Unusable)
        what = f"returned {error}" if is_unusable else f"raised {type(error).__name__}"
        reason = f"The hook {hook.name}.{hook.point} {what}."
        return HookResult(None, [*hooked.verdicts, verdict("blocked", reason, error)])
    return hooked


class _Unusable(Exception):
    """Its message says what a hook has returned, without quoting that."""


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise _Unusable(f"a {type(value).__name__}, where it may return a text or None")
    return clean_text(value)


def deadline_in(seconds: float | None) -> float:
    return math.inf if seconds is None else time.monotonic() + seconds


async def on_prompt(plan: Plan, opening: Opening, context: Context[Any]) -> Opening:
    """Ask about the prompt and the user's messages in the history. Return what may be stored."""
    if not (hooks := plan.hooks.at("on_prompt")):
        return opening
    deadline = deadline_in(plan.limits.seconds)

    async def ask(text: str, *, may_be_empty: bool = False) -> HookResult:
        def checked(value: object) -> str:
            if not ((new := _text(value)).strip() or may_be_empty):
                raise _Unusable("an empty prompt")
            return new

        return await _through(hooks, text, lambda x: [x], checked, context, deadline)

    items, verdicts = [], list[HookVerdict]()
    for item in opening.history:
        if (words := user_words(item)).strip():
            hooked = await ask(words)
            verdicts += (x for x in hooked.verdicts if x.verdict != "passed" and x not in verdicts)
            if hooked.block:
                return replace(opening, parts=[], history=[], verdicts=verdicts)
            item = with_user_words(item, hooked.value) if hooked.is_changed else item
        items.append(item)
    if not (parts := opening.parts):
        return replace(opening, history=items, verdicts=verdicts)
    media = [part for part in parts if isinstance(part, Media)]
    text = "\n\n".join(part for part in parts if isinstance(part, str))
    hooked = await ask(text, may_be_empty=bool(media))
    verdicts += hooked.verdicts
    if hooked.block:
        return replace(opening, parts=[], history=[], verdicts=verdicts)
    if hooked.is_changed:
        parts = _with_text(parts, hooked.value)
    return replace(opening, parts=parts, history=items, verdicts=verdicts)


def _with_text(parts: Parts, text: str) -> Parts:
    """Put a hook's text back among the media, paragraph for paragraph if it has as many."""
    sizes = [part.count("\n\n") + 1 for part in parts if isinstance(part, str)]
    paragraphs = iter(text.split("\n\n"))
    if sum(sizes) == text.count("\n\n") + 1:
        texts = ("\n\n".join(islice(paragraphs, size)) for size in sizes)
        parts = [next(texts) if isinstance(part, str) else part for part in parts]
    else:
        parts = [text, *(part for part in parts if isinstance(part, Media))]
    return [part for part in parts if isinstance(part, Media) or part.strip()]


async def on_answer(plan: Plan, text: str, context: Context[Any]) -> HookResult:
    return await _through(plan.hooks.at("on_answer"), text, lambda x: [x], _text, context)


async def before_call(plan: Plan, call: Call, context: Context[Any], is_early: bool) -> c.CallEvent:
    def checked(value: object) -> JSON:
        if not isinstance(value, dict):
            raise _Unusable(f"a {type(value).__name__}, where it may return arguments or None")
        arguments = to_json_data(value)
        if arguments != call.wire.arguments and spec_with(plan, call.wire, arguments).problem:
            raise _Unusable("arguments that the tool does not take")
        return arguments

    def arguments_for(arguments: JSON) -> list[Call]:
        return [replace(call, arguments=arguments)]

    hooks = plan.hooks.at("before_call")
    unscreened = call.internal.unscreened
    arguments = call.wire.arguments if unscreened is None else unscreened
    hooked = await _through(hooks, arguments, arguments_for, checked, context)
    if block := hooked.block:
        return c.CallBlocked(
            call.id, block.reason, verdicts=hooked.verdicts, exception=block.exception
        )
    is_changed = hooked.value != call.wire.arguments
    terms = spec_with(plan, call.wire, hooked.value) if is_changed else None
    return c.Screened(call.id, hooked.verdicts, terms, is_early)


def brings_content(event: object) -> bool:
    """Return whether it holds a tool's own words, and the hooks have yet to see them."""
    kinds = c.WithResult | c.Declined | c.Errored | c.FailedOutside
    if isinstance(event, c.Interrupted):
        return isinstance(event.exception, Unsettled) and not event.verdicts
    return isinstance(event, kinds) and not event.verdicts


async def after_call(
    hooks: Sequence[Hook], call: Call, event: E, context: Context[Any], deadline: float
) -> E:
    """Ask about a result. A block withholds it, but cannot undo the call, which keeps its state."""
    shown = replace(call, arguments=copied(call.arguments))
    # A result that comes as the time runs out must not be lost for want of a moment.
    deadline = max(deadline, deadline_in(_LEAST_SECONDS_FOR_A_RESULT))
    if isinstance(event, c.WithResult):
        return cast(E, await _with_result(hooks, shown, event, context, deadline))
    assert isinstance(event, c.WithoutResult)
    return cast(E, await _with_error(_without_rules(hooks), shown, event, context, deadline))


def _without_rules(hooks: Sequence[Hook]) -> list[Hook]:
    return [hook for hook in hooks if not hook.is_rules]


async def _with_result(
    hooks: Sequence[Hook], call: Call, event: c.WithResult, context: Context[Any], deadline: float
) -> c.WithResult:
    def arguments_for(result: JSON) -> list[object]:
        return [replace(call, state="succeeded", result=result, error=None), result]

    # A person has vouched for the call, and there is no result to judge.
    hooks = _without_rules(hooks) if event.note == c.CONFIRMED else hooks
    hooked = await _through(hooks, event.result, arguments_for, to_json_data, context, deadline)
    event = replace(event, verdicts=hooked.verdicts)
    # An MCP tool's text beside its data is what the model reads.
    if event.note and event.result is not None and not hooked.is_changed:
        hooks = _without_rules(hooks)
        said = await _through(hooks, event.note, arguments_for, _text, context, deadline)
        return replace(event, note=said.value, verdicts=[*hooked.verdicts, *said.verdicts])
    if block := hooked.block:
        note = f"The call succeeded, but its result is withheld: {block.reason}"
        return replace(event, result=None, media=[], note=note, exception=block.exception)
    return replace(event, result=hooked.value, media=[], note=None) if hooked.is_changed else event


async def _with_error(
    hooks: Sequence[Hook],
    call: Call,
    event: c.WithoutResult,
    context: Context[Any],
    deadline: float,
) -> c.WithoutResult:
    def arguments_for(text: str) -> list[object]:
        return [replace(call, state="failed", error=text), text]

    hooked = await _through(hooks, event.message or "", arguments_for, _text, context, deadline)
    message = f"The message is withheld: {hooked.block.reason}" if hooked.block else hooked.value
    exception = None if hooked.is_changed else event.exception
    return replace(event, message=message, verdicts=hooked.verdicts, exception=exception)


async def ask_for_quote(tool: Tool, call: Call, context: Context[Any]) -> c.CallEvent:
    assert callable(tool.confirm), "call.yaml asks only a tool that has such a function"
    try:
        ask = tool.helper(tool.confirm, tool.validated(call.wire.text), context)
    except Invalid as flaw:
        return c.Declined(call.id, f"Invalid arguments: {flaw}")
    ending = await invocation.call(ask, _SECONDS)
    if isinstance(ending.value, str) and ending.value.strip():
        return c.Quoted(call.id, clean_text(ending.value))
    error = ending.exception or TypeError("A confirm function must return some text.")
    if isinstance(error, ToolError):
        return c.Declined(call.id, clean_text(str(error)), exception=error)
    warn("quote_failed", error, run_id=context.run_id, call_id=call.id, tool=call.name)
    message = f"It was not run, since its quote for the user failed with {type(error).__name__}."
    return c.Declined(call.id, message, exception=error)


async def is_yes(consent: Consent, question: str, message: Parts) -> bool:
    """Return whether a message agrees. One with a file says more, and a failure is no yes."""
    if not (message and all(isinstance(part, str) for part in message)):
        return False
    ask = partial(consent.is_yes, question, "\n\n".join(map(str, message)))
    ending = await invocation.call(ask, _SECONDS)
    if not isinstance(ending.value, bool):
        warn("consent_failed", ending.exception or TypeError("It must return True or False."))
    return ending.value is True
