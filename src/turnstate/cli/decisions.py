"""Approvals, denials and settlements: from options, or from the person at the terminal."""

import sys
from contextlib import suppress
from typing import Any

from turnstate.choices import Decisions, is_asked_of
from turnstate.cli.display import describe_call, fact_lines
from turnstate.cli.streams import drop_typed_keys
from turnstate.errors import UsageError
from turnstate.machine.spec import USER
from turnstate.outcome.outcome import Outcome
from turnstate.run.call import as_call


def parse_decisions(
    approve: list[str], deny: list[str], reason: str, **valued: list[str] | None
) -> Decisions:
    """Read the options of `turnstate resume`. Those in `valued` have the form CALL=VALUE."""
    if reason and not deny:
        raise UsageError("--reason goes with --deny.")
    decisions, seen = Decisions(approve, dict.fromkeys(deny, reason)), set[str]()
    for name, options in valued.items():
        for option in dict.fromkeys(options or ()):
            ref, equals, text = option.partition("=")
            if name == "settle":
                _add_settlement(decisions, ref, text)
            elif equals:
                decisions.add(name, ref, text)
            else:
                raise UsageError(f"--{name} takes a call's id, then =, and then the value.")
            if ref in seen:
                raise UsageError("A call was given two different decisions.")
            seen.add(ref)
    if not all(isinstance(arguments, dict) for arguments in decisions.edit.values()):
        raise UsageError("--edit takes CALL=ARGUMENTS, with all of them as one JSON object.")
    return decisions


def _add_settlement(decisions: Decisions, ref: str, text: str) -> None:
    verdict, colon, result = text.partition(":")
    if text in ("not-applied", "not_applied"):
        decisions.add("not-applied", ref)
    elif verdict == "applied":
        decisions.add("applied", ref, result if colon else None)
    else:
        raise UsageError("--settle takes CALL=applied, CALL=applied:RESULT or CALL=not-applied.")


def expand_all(decisions: Decisions, outcome: Outcome[Any]) -> None:
    """Replace the word `all` with the calls that wait for someone to agree and are not named."""
    named = {*decisions.approve, *decisions.deny, *decisions.edit}
    waits = (wait for call in outcome.calls for wait in call.waits)
    asked = [as_call(wait) for wait in waits if wait.state == "awaiting_approval"]
    asked += (call for call in outcome.waiting if call.state == "awaiting_confirmation")
    rest = [call for call in asked if call.id not in named]
    if "all" in decisions.approve:
        # If the role fits none of them, `resume` says which role is needed.
        fitting = [call for call in rest if is_asked_of(call, decisions.role)] or rest
        decisions.approve = [ref for ref in decisions.approve if ref != "all"]
        decisions.approve += (call.id for call in fitting)
    if "all" in decisions.deny:
        decisions.deny |= dict.fromkeys((call.id for call in rest), decisions.deny.pop("all"))


def ask_for_approvals(outcome: Outcome[Any], by: str | None, role: str | None) -> Decisions | None:
    """Ask the person at the terminal about each call that waits for their role, or for anyone.

    None leaves the run waiting.
    """
    if outcome.state != "awaiting_approval" or not (sys.stdin.isatty() and sys.stderr.isatty()):
        return None
    decisions = Decisions(by=by, role=None if role == USER else role)
    with suppress(EOFError, KeyboardInterrupt):
        for call in (call for call in outcome.waiting if is_asked_of(call, decisions.role)):
            print(describe_call(call, None), *fact_lines(call), sep="\n", file=sys.stderr)
            answer = None
            while answer not in ("y", "yes", "n", "no", ""):
                answer = _ask("Allow it? y(es), n(o), or Enter for later: ").lower()
            if answer in ("y", "yes"):
                decisions.add("approve", call.id)
            elif answer in ("n", "no"):
                decisions.add("deny", call.id, _ask("Why not? (optional) "))
    return decisions if decisions.approve or decisions.deny else None


def _ask(question: str) -> str:
    drop_typed_keys()
    print(question, end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip()
