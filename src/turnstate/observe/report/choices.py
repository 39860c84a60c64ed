"""What a person can do about a run that waits or was interrupted, and what each choice does."""

import json
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from turnstate.journal.call_refs import CallRef
from turnstate.outcome.doubts import Doubt
from turnstate.outcome.outcome import Outcome, run_of
from turnstate.outcome.wording import as_json_text
from turnstate.run.call import Call
from turnstate.run.state import Run
from turnstate.support.escaping import harmless

_MAY_HAPPEN_TWICE = "The call may then be made again. If it did have its effect, it happens twice."


@dataclass(frozen=True)
class Choice:
    name: str
    label: str
    effect: str
    options: str
    """For `turnstate resume`."""
    keywords: str
    """For `Agent.resume`."""
    asks: str = ""
    """What the person may type with it."""
    example: str = ""
    warning: str = ""
    """What the console asks once more, if the choice can repeat a write or end a run."""


@dataclass(frozen=True)
class Matter:
    """A call that needs a person's word."""

    ref: str
    call: Call
    within: list[str]
    """The names of the calls to other agents that lead to it."""
    choices: list[Choice]


def matters_of(outcome: Outcome[Any]) -> Iterator[Matter]:
    run = run_of(outcome)
    if run.kind == "working":
        for call in (x for x in run.in_flight.values() if x.tries):
            may_settle = call.may_have_written and not call.terms.delegates
            yield Matter(str(call.ref), call, [], _for_doubt(str(call.ref)) if may_settle else [])
    for waiting in run.waiting if run.kind == "waiting" else ():
        call, within = _innermost(run, waiting)
        choices = _CHOICES[waiting.state](waiting)
        if any(x.name == call.name and x.lacks == "effect" for x in outcome.doubts):
            choices = [_warning_of_repeat(choice) for choice in choices]
        yield Matter(waiting.id, call, within, choices)


def _warning_of_repeat(choice: Choice) -> Choice:
    if choice.name not in ("approve", "edit"):
        return choice
    warning = "An earlier call of this tool may have had its effect, and this one may repeat it."
    return replace(choice, warning=warning)


@dataclass(frozen=True)
class OpenDoubt:
    """A call that no run waits for, and that a person can settle."""

    ref: str
    doubt: Doubt
    choices: list[Choice]


def doubts_of(outcome: Outcome[Any]) -> list[OpenDoubt]:
    doubts = outcome.doubts if run_of(outcome).kind == "final" else []
    return [OpenDoubt(doubt.id, doubt, _settlements(doubt)) for doubt in doubts]


def _settlements(doubt: Doubt) -> list[Choice]:
    ref = doubt.id
    applied, not_applied = _for_doubt(ref)
    if doubt.lacks == "effect":
        return [
            replace(applied, effect="Rules and keys count it.", asks="Its result (optional)"),
            replace(not_applied, effect="It counts for nothing, and so may be done again."),
        ]
    if doubt.lacks is None:
        effect = "The file or the key that cannot account for it goes on all the same."
        warning = "A rule or a key may then allow the same write again. This cannot be taken back."
        return [replace(applied, label="Let it stand", effect=effect, asks="", warning=warning)]
    return [
        Choice(
            *("applied", "Give its result", "Rules go on with this result."),
            f"--settle {ref}=applied:RESULT",
            *(f"settle={{{ref!r}: turnstate.Applied(RESULT)}}", "Its result"),
        )
    ]


def _innermost(run: Run, waiting: Call) -> tuple[Call, list[str]]:
    """The call as its own run has it, which alone knows its idempotency key."""
    *outer, own = CallRef.parse(waiting.id).path
    within = []
    for call_id in outer:
        within.append(run.calls[call_id].name)
        if call_id not in run.inner:
            return replace(waiting, id=own), within
        run = run.inner[call_id]
    return run.calls[own], within


def _for_approval(call: Call) -> list[Choice]:
    ref, arguments = call.id, as_json_text(call.arguments)
    if harmless(arguments) != arguments:  # The page's own escapes are not JSON.
        arguments = json.dumps(call.arguments)
    return [
        Choice(
            *("approve", "Approve", "The call runs with these arguments, and the run goes on."),
            *(f"--approve {ref}", f"approve=[{ref!r}]"),
        ),
        Choice(
            *("deny", "Deny", "The call does not run. The model is told, and the run goes on."),
            *(f"--deny {ref}", f"deny=[{ref!r}]", "The reason, for the model (optional)"),
        ),
        Choice(
            *("edit", "Edit and approve"),
            "The call runs with your arguments instead, if they pass the same checks.",
            *(
                f"--edit {shlex.quote(f'{ref}={arguments}')}",
                f"edit={{{ref!r}: {call.arguments!r}}}",
            ),
            *("All the arguments, as JSON", arguments),
        ),
    ]


def _for_doubt(ref: str) -> list[Choice]:
    return [
        Choice(
            *("applied", "It happened"),
            "It does not run again. It gets a receipt on your word, and the run goes on.",
            *(f"--settle {ref}=applied", f"settle={{{ref!r}: turnstate.Applied()}}"),
            "Its result, for the model (optional)",
        ),
        Choice(
            *("not-applied", "It did not happen"),
            "It is started again, unless the run was stopped. If you are wrong, it happens twice.",
            *(f"--settle {ref}=not-applied", f"settle={{{ref!r}: turnstate.NotApplied()}}"),
            warning=_MAY_HAPPEN_TWICE,
        ),
    ]


def _for_result(call: Call) -> list[Choice]:
    ref = call.id
    return [
        Choice(
            *(
                "result",
                "Give the result",
                "It gets a receipt with your result, and the run goes on.",
            ),
            *(f"--result {ref}=done", f"results={{{ref!r}: 'done'}}", "The result"),
        ),
        Choice(
            *("error", "It had no effect", "The model is told your message, and the run goes on."),
            *(f"--error {ref}=failed", f"results={{{ref!r}: turnstate.ToolError('failed')}}"),
            "What went wrong",
            warning=_MAY_HAPPEN_TWICE if call.effect != "read" else "",
        ),
    ]


_CHOICES: dict[str, Callable[[Call], list[Choice]]] = {
    "awaiting_approval": _for_approval,
    "awaiting_result": _for_result,
    "unknown": lambda call: _for_doubt(call.id),
}
RESUME = Choice(
    *("resume", "Resume"),
    "If no process is driving the run, it goes on from its journal. A write that was under way is "
    "not started again on a guess: its reconciler is asked, or the run waits for your word.",
    *("", ""),
)
CANCEL = Choice(
    *("cancel", "Cancel the run"),
    "Nothing more starts, and nothing is undone. A write in doubt still has to be settled.",
    *("", ""),
    warning="A run that is cancelled cannot be resumed.",
)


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
        """The options that the reader has to fill in."""
        needs_deps = self.run.duty and self.run.duty.has_deps and self.agent != ""
        return ["agent"] * (self.agent is None) + ["deps"] * bool(needs_deps and not self.deps)

    def shell(self, choice: Choice) -> str:
        """Without the blanks."""
        is_postgres = self.run.kept_in == "postgresql"
        store = '"$TURNSTATE_STORE"' if is_postgres else shlex.quote(self.run.kept_in or "")
        words = ["turnstate", "cancel" if choice is CANCEL else "resume", "--store", store]
        for name, value in () if choice is CANCEL else [("agent", self.agent), ("deps", self.deps)]:
            words += [f"--{name}", shlex.quote(value)] if value else []
        return " ".join(filter(None, [*words, choice.options]))

    @property
    def shell_end(self) -> str:
        return "-- " * self.run.id.startswith("-") + shlex.quote(self.run.id)

    def python(self, choice: Choice) -> str:
        if choice is CANCEL:
            return f"agent.cancel_sync({self.run.id!r})"
        deps = "deps=deps" if self.run.duty and self.run.duty.has_deps else ""
        arguments = filter(None, [repr(self.run.id), choice.keywords, deps])
        imports = "import turnstate; " * ("turnstate." in choice.keywords)
        return f"{imports}agent.resume_sync({', '.join(arguments)})"
