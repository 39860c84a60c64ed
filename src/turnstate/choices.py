"""What a person can do about a call that waits, or about a run that was interrupted.

The command line, the report and the console all offer the choices that are listed here. `Decisions`
turns those that were taken into the keywords of `Agent.resume`.
"""

import json
import shlex
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from turnstate.errors import ToolError, UsageError
from turnstate.journal.call_events import AWAITING_A_PERSON, CallRef
from turnstate.machine.spec import USER
from turnstate.outcome.outcome import Doubt, Outcome, is_queued, run_of
from turnstate.outcome.wording import as_json_text
from turnstate.protocols.values import JSON, Unreadable, parse_exactly
from turnstate.run.call import Call, as_call
from turnstate.run.state import Run
from turnstate.support.escaping import harmless
from turnstate.tools.declare import Applied, NotApplied

_MAY_HAPPEN_TWICE = "The call may then be made again. If it did have its effect, it happens twice."
_MAY_REPEAT = "An earlier call of this tool may have had its effect, and this one may repeat it."
_EDIT_ALONE = "The call runs with your arguments instead, if they pass the same checks."
_EDIT_AMONG_OTHERS = (
    "You agree to your arguments instead. Other approvals start over, and a new quote needs a new "
    "yes."
)


@dataclass(frozen=True)
class Choice:
    name: str
    """As `Decisions.add` takes it."""
    label: str
    effect: str
    option: str = ""
    """For `turnstate resume`."""
    usage: str = ""
    """The option with a placeholder, if `option` holds a sample value."""
    keyword: str = ""
    """For `Agent.resume`."""
    input_hint: str = ""
    """What the person may type with it."""
    input_default: str = ""
    warning: str = ""
    """What the console asks once more, if the choice can repeat a write or end a run."""
    role: str | None = None
    """The role in which the person decides."""

    def as_role(self, role: str) -> "Choice":
        """Return the same choice, to be taken in a role."""
        return replace(
            self,
            role=role,
            option=f"{self.option} --role {shlex.quote(role)}",
            keyword=f"{self.keyword}, role={role!r}",
        )


RESUME = Choice(
    name="resume",
    label="Resume",
    effect="If no process is driving the run, it goes on from its journal. A write that was under "
    "way is not started again on a guess: its reconciler is asked, or the run waits for your word.",
)
CANCEL = Choice(
    name="cancel",
    label="Cancel the run",
    effect="If you cancel, nothing more starts, and nothing is undone. A write in doubt still has "
    "to be settled.",
    warning="A run that is cancelled cannot be resumed.",
)


_ACT_ON_DEADLINE = replace(
    RESUME,
    label="Give up waiting",
    effect="A call that was not allowed in time is denied. Of those whose results are overdue, a "
    "read fails, and a write is in doubt.",
)
_FOR_QUEUED = [
    replace(RESUME, label="Resume this message", effect="It is answered after those ahead of it."),
    replace(
        CANCEL,
        label="Cancel this message",
        effect="It waits for its turn. If you cancel it, it is not answered.",
        warning="A message that is cancelled cannot be resumed.",
    ),
]


def choices_for_run(outcome: Outcome[Any]) -> list[Choice]:
    """List the choices for a run that has not ended, beside those for its calls."""
    if is_queued(outcome):
        return _FOR_QUEUED
    if any(pending.is_overdue for pending in pending_calls(outcome)):
        return [_ACT_ON_DEADLINE, CANCEL]
    return [CANCEL] if outcome.waiting else [RESUME, CANCEL]


def choices_for_call(call: Call, *, may_repeat: bool = False) -> list[Choice]:
    """List the choices for a call of `Outcome.waiting`."""
    warning = _MAY_REPEAT if may_repeat else ""
    if call.state == "awaiting_confirmation":
        return [choice.as_role(USER) for choice in _confirmation_choices(call, warning)]
    if call.state == "awaiting_approval":
        choices = _approval_choices(call, warning)
        return [x for role in call.needs for x in _in_role(choices, role, call)] or choices
    if call.state == "awaiting_result":
        return _result_choices(call)
    return _settlement_choices(call.id)


def is_asked_of(call: Call, role: str | None) -> bool:
    """Tell whether a call waits for the agreement of someone in that role, or in none."""
    if call.state == "awaiting_confirmation":
        return role == USER
    is_open_to_role = role in call.needs if call.needs else role != USER
    return call.state == "awaiting_approval" and is_open_to_role


def choices_for_doubt(doubt: Doubt) -> list[Choice]:
    """List the choices for a call of `Outcome.doubts`, for which no run waits."""
    applied, not_applied = _settlement_choices(doubt.id)
    if doubt.lacks == "effect":
        return [
            replace(applied, effect="Rules and keys count it.", input_hint="Its result (optional)"),
            replace(not_applied, effect="It counts for nothing, and so may be done again."),
        ]
    if doubt.lacks == "result":
        give_result = Choice(
            name="applied",
            label="Give its result",
            effect="Rules go on with this result.",
            option=f"--settle {doubt.id}=applied:RESULT",
            keyword=f"settle={{{doubt.id!r}: turnstate.Applied(RESULT)}}",
            input_hint="Its result",
        )
        return [give_result]
    effect = "The file or the key that cannot account for it goes on all the same."
    warning = "A rule or a key may then allow the same write again. This cannot be taken back."
    return [replace(applied, label="Let it stand", effect=effect, input_hint="", warning=warning)]


def _confirmation_choices(call: Call, warning: str) -> list[Choice]:
    effect = "It counts as the user's yes to this quote, and the run goes on."
    confirmation = replace(_approval(call, warning), label="Confirm", effect=effect)
    return [confirmation, replace(_denial(call), label="Decline")]


def _in_role(choices: list[Choice], role: str, call: Call) -> Iterator[Choice]:
    others = " and ".join(other for other in call.needs if other != role)
    for choice in choices:
        effect = choice.effect
        if others and choice.name == "approve":
            effect = f"You agree to these arguments. The call still needs: {others}."
        yield replace(choice.as_role(role), label=f"{choice.label} as {role}", effect=effect)


def _approval(call: Call, warning: str) -> Choice:
    return Choice(
        name="approve",
        label="Approve",
        effect="The call runs with these arguments, and the run goes on.",
        option=f"--approve {call.id}",
        keyword=f"approve=[{call.id!r}]",
        warning=warning,
    )


def _denial(call: Call) -> Choice:
    return Choice(
        name="deny",
        label="Deny",
        effect="The call does not run. The model is told, and the run goes on.",
        option=f"--deny {call.id}",
        keyword=f"deny=[{call.id!r}]",
        input_hint="The reason, for the model (optional)",
    )


def _approval_choices(call: Call, warning: str) -> list[Choice]:
    arguments = as_json_text(call.arguments)
    if harmless(arguments) != arguments:  # The page's own escapes are not JSON.
        arguments = json.dumps(call.arguments)
    return [
        _approval(call, warning),
        _denial(call),
        Choice(
            name="edit",
            label="Edit and approve",
            effect=_EDIT_AMONG_OTHERS if call.needs or call.quote else _EDIT_ALONE,
            option=f"--edit {shlex.quote(f'{call.id}={arguments}')}",
            keyword=f"edit={{{call.id!r}: {call.arguments!r}}}",
            input_hint="All the arguments, as JSON",
            input_default=arguments,
            warning=warning,
        ),
    ]


def _result_choices(call: Call) -> list[Choice]:
    return [
        Choice(
            name="result",
            label="Give the result",
            effect="It gets a receipt with your result, and the run goes on.",
            option=f"--result {call.id}=done",
            usage=f"--result {call.id}=RESULT",
            keyword=f"results={{{call.id!r}: 'done'}}",
            input_hint="The result",
        ),
        Choice(
            name="error",
            label="It had no effect",
            effect="The model is told your message, and the run goes on.",
            option=f"--error {call.id}=failed",
            usage=f"--error {call.id}=MESSAGE",
            keyword=f"results={{{call.id!r}: turnstate.ToolError('failed')}}",
            input_hint="What went wrong",
            warning=_MAY_HAPPEN_TWICE if call.effect != "read" else "",
        ),
    ]


def _settlement_choices(ref: str) -> list[Choice]:
    return [
        Choice(
            name="applied",
            label="It happened",
            effect="It does not run again. It gets a receipt on your word, and the run goes on.",
            option=f"--settle {ref}=applied",
            keyword=f"settle={{{ref!r}: turnstate.Applied()}}",
            input_hint="Its result, for the model (optional)",
        ),
        Choice(
            name="not-applied",
            label="It did not happen",
            effect="It is started again, unless the run was stopped. "
            "If you are wrong, it happens twice.",
            option=f"--settle {ref}=not-applied",
            keyword=f"settle={{{ref!r}: turnstate.NotApplied()}}",
            warning=_MAY_HAPPEN_TWICE,
        ),
    ]


@dataclass
class Decisions:
    """The keywords of `Agent.resume` for the choices that a person has taken."""

    approve: list[str] = field(default_factory=list)
    deny: dict[str, str] = field(default_factory=dict)
    edit: dict[str, Any] = field(default_factory=dict)
    results: dict[str, Any] = field(default_factory=dict)
    settle: dict[str, Applied | NotApplied] = field(default_factory=dict)
    by: str | None = None
    role: str | None = None

    def add(self, choice: str, ref: str, text: str | None = None) -> None:
        """Record a choice, by its name, for a call. `text` is what the person typed with it."""
        match choice:
            case "approve":
                self.approve.append(ref)
            case "deny":
                self.deny[ref] = text or ""
            case "edit":
                self.edit[ref] = _parse_arguments(text or "")
            case "result":
                if text is None:
                    raise UsageError('Type the result first. For an empty text, type "".')
                self.results[ref] = _parse_result(text)
            case "error":
                self.results[ref] = ToolError("It had no effect." if text is None else text)
            case "applied":
                self.settle[ref] = Applied(None if text is None else _parse_result(text))
            case "not-applied":
                self.settle[ref] = NotApplied()
            case _:
                raise UsageError(f"There is no choice {choice!r}.")


def _parse_arguments(text: str) -> JSON:
    try:
        return parse_exactly(text)
    except (ValueError, Unreadable) as error:
        raise UsageError(f"The arguments are not valid JSON ({error}).") from None


def _parse_result(text: str) -> JSON:
    """Read a typed result as JSON, or as text if JSON would lose something, as with 1.10."""
    with suppress(ValueError, RecursionError):
        value = json.loads(text)
        if isinstance(value, dict | list | str) or json.dumps(value, allow_nan=False) == text:
            return value
    return text


@dataclass(frozen=True)
class PendingCall:
    """A call that needs a person's decision."""

    ref: str
    call: Call
    within: list[str]
    """The names of the calls to other agents that lead to it."""
    choices: list[Choice]
    deadline: float | None = None
    is_overdue: bool = False


@dataclass(frozen=True)
class OpenDoubt:
    """A call that no run waits for, and that a person can settle."""

    ref: str
    doubt: Doubt
    choices: list[Choice]


def pending_calls(outcome: Outcome[Any]) -> Iterator[PendingCall]:
    """Yield the calls that a run waits for, or that were under way when it was interrupted."""
    run = run_of(outcome)
    if run.kind == "working":
        for call in (x for x in run.in_flight.values() if x.tries):
            ref, may_settle = str(call.ref), call.may_have_written and not call.spec.delegates
            yield PendingCall(ref, call, [], _settlement_choices(ref) if may_settle else [])
    if run.kind != "waiting":
        return
    # A result is taken whenever it comes, also while something else holds the run up.
    beside = [x for x in run.waits if x.state == "awaiting_result" != run.state]
    for wait in [*run.blocking_waits, *beside]:
        call, within = _innermost(run, waiting := as_call(wait))
        may_repeat = any(x.name == call.name and x.lacks == "effect" for x in outcome.doubts)
        choices = choices_for_call(waiting, may_repeat=may_repeat)
        is_overdue = wait.is_overdue(time.time())
        if is_overdue and wait.state in AWAITING_A_PERSON:
            choices = []
        deadline = None if wait.state == "unknown" else wait.deadline
        yield PendingCall(waiting.id, call, within, choices, deadline, is_overdue)


def open_doubts(outcome: Outcome[Any]) -> list[OpenDoubt]:
    doubts = outcome.doubts if run_of(outcome).kind == "final" else []
    return [OpenDoubt(doubt.id, doubt, choices_for_doubt(doubt)) for doubt in doubts]


def _innermost(run: Run, waiting: Call) -> tuple[Call, list[str]]:
    """Find the call in its own run, which alone knows its idempotency key, and the way there."""
    *outer, own = CallRef.parse(waiting.id).path
    within = []
    for call_id in outer:
        within.append(run.calls[call_id].name)
        if call_id not in run.inner:
            return replace(waiting, id=own), within
        run = run.inner[call_id]
    return run.calls[own], within


@dataclass(frozen=True)
class Commands:
    """How to act on one run, in a shell and in Python."""

    run: Run
    agent: str | None
    """As for `--agent`. It is empty if the command line remembers, and None if nobody knows."""
    deps: str | None

    @property
    def has_shell(self) -> bool:
        return self.run.kept_in is not None

    @property
    def blanks(self) -> list[str]:
        """List the options that the reader has to fill in."""
        needs_deps = self.run.requirements and self.run.requirements.has_deps and self.agent != ""
        blanks = ["agent"] if self.agent is None else []
        if needs_deps and not self.deps:
            blanks.append("deps")
        return blanks

    def shell(self, choice: Choice) -> str:
        """Return the shell command for a choice, without the blanks and the run's id."""
        is_postgres = self.run.kept_in == "postgresql"
        store = '"$TURNSTATE_STORE"' if is_postgres else shlex.quote(self.run.kept_in or "")
        cancels = choice.name == CANCEL.name
        words = ["turnstate", "cancel" if cancels else "resume", "--store", store]
        for name, value in () if cancels else [("agent", self.agent), ("deps", self.deps)]:
            words += [f"--{name}", shlex.quote(value)] if value else []
        return " ".join(filter(None, [*words, choice.option]))

    @property
    def shell_end(self) -> str:
        quoted = shlex.quote(self.run.id)
        return f"-- {quoted}" if self.run.id.startswith("-") else quoted

    def python(self, choice: Choice) -> str:
        if choice.name == CANCEL.name:
            return f"agent.cancel_sync({self.run.id!r})"
        deps = "deps=deps" if self.run.requirements and self.run.requirements.has_deps else ""
        arguments = filter(None, [repr(self.run.id), choice.keyword, deps])
        imports = "import turnstate; " if "turnstate." in choice.keyword else ""
        return f"{imports}agent.resume_sync({', '.join(arguments)})"
