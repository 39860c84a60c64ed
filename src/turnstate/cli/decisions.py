"""Approvals, denials and settlements: from options, or from the person at the terminal."""

import sys
from contextlib import suppress
from typing import Any

from turnstate.choices import Decisions
from turnstate.cli.display import describe_call
from turnstate.cli.streams import print_err
from turnstate.errors import UsageError
from turnstate.outcome.outcome import Outcome
from turnstate.outcome.wording import broken_rule_text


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
    """Replace the word `all` with the calls that wait for approval and are not named."""
    named = {*decisions.approve, *decisions.deny, *decisions.edit}
    waits = (wait for call in outcome.calls for wait in call.waits)
    asked = (str(wait.ref) for wait in waits if wait.state == "awaiting_approval")
    rest = [ref for ref in asked if ref not in named]
    if "all" in decisions.approve:
        decisions.approve = [ref for ref in decisions.approve if ref != "all"] + rest
    if "all" in decisions.deny:
        decisions.deny |= dict.fromkeys(rest, decisions.deny.pop("all"))


def ask_for_approvals(outcome: Outcome[Any]) -> Decisions | None:
    """Ask the person at the terminal about each waiting call. None leaves the run waiting."""
    if outcome.state != "awaiting_approval" or not (sys.stdin.isatty() and sys.stderr.isatty()):
        return None
    decisions = Decisions()
    with suppress(EOFError, KeyboardInterrupt):
        for call in outcome.waiting:
            print(describe_call(call, None), file=sys.stderr)
            for broken in call.broken_rules:
                print_err(broken_rule_text(broken))
            answer = None
            while answer not in ("y", "yes", "n", "no", ""):
                answer = _ask("Allow it? y(es), n(o), or Enter for later: ").lower()
            if answer in ("y", "yes"):
                decisions.add("approve", call.id)
            elif answer in ("n", "no"):
                decisions.add("deny", call.id, _ask("Why not? (optional) "))
    return decisions if decisions.approve or decisions.deny else None


def _ask(question: str) -> str:
    if sys.platform != "win32":
        import termios

        # A key that was pressed before the call was shown is no answer to it.
        termios.tcflush(sys.stdin, termios.TCIFLUSH)
    print(question, end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip()
