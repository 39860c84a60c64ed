"""Approvals, denials and settlements: from options, or from the person at the terminal."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

from turnstate.cli.progress import describe_call
from turnstate.cli.streams import complain
from turnstate.driver.arguments import typed_result
from turnstate.errors import ToolError, UsageError
from turnstate.outcome.outcome import Outcome
from turnstate.outcome.wording import broken_rule_text
from turnstate.tools.declare import Applied, NotApplied


@dataclass
class Decisions:
    approve: list[str] = field(default_factory=list)
    deny: dict[str, str] = field(default_factory=dict)
    settle: dict[str, Applied | NotApplied] = field(default_factory=dict)
    results: dict[str, Any] = field(default_factory=dict)
    edit: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(
        cls,
        approve: list[str],
        deny: list[str],
        reason: str,
        settle: list[str],
        results: list[str],
        errors: list[str],
        edits: list[str],
    ) -> Self:
        if reason and not deny:
            raise UsageError("--reason goes with --deny.")
        settlements = dict(map(_settlement, settle))
        delivered = {call: typed_result(text) for call, text in _pairs("--result", results)}
        delivered |= {call: ToolError(text) for call, text in _pairs("--error", errors)}
        edited = {call: typed_result(text) for call, text in _pairs("--edit", edits)}
        if not all(isinstance(arguments, dict) for arguments in edited.values()):
            raise UsageError("--edit takes CALL=ARGUMENTS, with all of them as one JSON object.")
        given = sum(len(set(options)) for options in (settle, results, errors, edits))
        if len(settlements) + len(delivered) + len(edited) < given:
            raise UsageError("A call was given two different decisions.")
        return cls(approve, dict.fromkeys(deny, reason), settlements, delivered, edited)

    def spell_out_all(self, outcome: Outcome[Any]) -> None:
        """`all` stands for the calls that wait for approval and are not named."""
        named = {*self.approve, *self.deny, *self.edit}
        waits = (wait for call in outcome.calls for wait in call.waits)
        asked = (str(wait.ref) for wait in waits if wait.state == "awaiting_approval")
        rest = [call_id for call_id in asked if call_id not in named]
        if "all" in self.approve:
            self.approve = [call_id for call_id in self.approve if call_id != "all"] + rest
        if "all" in self.deny:
            self.deny |= dict.fromkeys(rest, self.deny["all"])
            del self.deny["all"]


def _pairs(name: str, options: list[str]) -> Iterator[tuple[str, str]]:
    for call_id, equals, text in (option.partition("=") for option in options):
        if not equals:
            raise UsageError(f"{name} takes a call's id, then =, and then the value.")
        yield call_id, text


def _settlement(option: str) -> tuple[str, Applied | NotApplied]:
    call_id, _, what = option.partition("=")
    verdict, has_result, text = what.partition(":")
    if what in ("not-applied", "not_applied"):
        return call_id, NotApplied()
    if verdict != "applied":
        raise UsageError("--settle takes CALL=applied, CALL=applied:RESULT or CALL=not-applied.")
    return call_id, Applied(typed_result(text) if has_result else None)


def ask_for_approvals(outcome: Outcome[Any]) -> Decisions | None:
    """None leaves the run waiting."""
    if outcome.state != "awaiting_approval" or not (sys.stdin.isatty() and sys.stderr.isatty()):
        return None
    decisions = Decisions()
    with suppress(EOFError, KeyboardInterrupt):
        for call in outcome.waiting:
            print(describe_call(call, None), file=sys.stderr)
            for broken in call.broken_rules:
                complain(broken_rule_text(broken))
            answer = None
            while answer not in ("y", "yes", "n", "no", ""):
                answer = _ask("Allow it? y(es), n(o), or Enter for later: ").lower()
            if answer in ("y", "yes"):
                decisions.approve.append(call.id)
            elif answer in ("n", "no"):
                decisions.deny[call.id] = _ask("Why not? (optional) ")
    return decisions if decisions.approve or decisions.deny else None


def _ask(question: str) -> str:
    if sys.platform != "win32":
        import termios

        # A key that was pressed before the call was shown is no answer to it.
        termios.tcflush(sys.stdin, termios.TCIFLUSH)
    print(question, end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip()
