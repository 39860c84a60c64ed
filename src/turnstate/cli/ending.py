"""Report how a run ended."""

import json
import shlex
import sys
import traceback
from pathlib import Path
from typing import Any

import turnstate
from turnstate.cli import exit_status
from turnstate.cli.progress import describe_call
from turnstate.cli.streams import OutputLost, complain, complain_in_lines, deliver, one_line
from turnstate.errors import ToolError
from turnstate.outcome.outcome import Outcome
from turnstate.outcome.wording import as_json_text, broken_rule_text
from turnstate.support.escaping import harmless

_PACKAGE = str(Path(turnstate.__file__).parent)
_LONGEST_DOUBT = 300
_CHOICES = {
    "awaiting_approval": ["--approve {}", "--deny {}"],
    "awaiting_result": ["--result {}=RESULT", "--error {}=MESSAGE"],
    "unknown": ["--settle {}=applied", "--settle {}=not-applied"],
}
_FOR_DOUBT = {
    "effect": _CHOICES["unknown"],
    "result": ["--settle {}=applied:RESULT"],
    None: ["--settle {}=applied"],
}


def print_tracebacks(outcome: Outcome[Any]) -> None:
    for error in [*(call.exception for call in outcome.calls), outcome.exception]:
        if isinstance(error, Exception | SystemExit) and not isinstance(error, ToolError):
            _print_traceback(error)


def report_ending(outcome: Outcome[Any], *, as_json: bool, where: str) -> int:
    print_tracebacks(outcome)
    try:
        if as_json:
            deliver(json.dumps(outcome.to_dict()))
        elif outcome.reply is not None:
            deliver(output_text(outcome))
    except OutputLost as error:
        raise OutputLost(
            f"{error} The run is {outcome.state}; see it with: "
            f"turnstate show {shlex.quote(outcome.run_id)}{where}"
        ) from None
    if not outcome.ok:
        complain(f"{outcome.state}: {outcome.explanation} ({outcome.run_id})")
    elif not as_json:
        models = {turn.model for turn in outcome.turns}
        complain(f"completed{f' by {outcome.model}' * (len(models) > 1)} ({outcome.run_id})")
    for line in next_commands(outcome, where):
        complain_in_lines(line)
    return exit_status.BY_STATE.get(outcome.state, exit_status.OTHER)


def output_text(outcome: Outcome[Any]) -> str:
    output = outcome.output_json if outcome.ok else outcome.reply
    return output if isinstance(output, str) else as_json_text(output)


def next_commands(outcome: Outcome[Any], where: str) -> list[str]:
    """`where` stands for the options that find the run. A store's URL may hold a password."""
    command, lines = f"    turnstate resume {shlex.quote(outcome.run_id)}{where}", []
    for call in outcome.waiting:
        choices = [choice.format(call.id) for choice in _CHOICES[call.state]]
        lines += [
            f"  {describe_call(call, None)}",
            *(f"  {one_line(broken_rule_text(x))}" for x in call.broken_rules),
            *(f"{command} {x}" for x in choices),
        ]
    for doubt in () if outcome.waiting else outcome.doubts:
        lines.append(f"  {one_line(f'In doubt: {doubt.why}', _LONGEST_DOUBT)}")
        lines += (f"{command} {choice.format(doubt.id)}" for choice in _FOR_DOUBT[doubt.lacks])
    return lines


def _print_traceback(error: BaseException) -> None:
    trace = traceback.TracebackException.from_exception(error)
    trace.stack[:] = [frame for frame in trace.stack if not frame.filename.startswith(_PACKAGE)]
    print(harmless("".join(trace.format())), end="", file=sys.stderr)
