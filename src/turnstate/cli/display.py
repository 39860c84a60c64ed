"""How endings, next commands, transcripts and calls read in a terminal."""

import json
import shlex
import sys
import textwrap
import traceback
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import turnstate
from turnstate.choices import Choice, choices_for_call, choices_for_doubt
from turnstate.cli import exit_status
from turnstate.cli.streams import OutputLost, one_line, print_err, print_err_lines, print_out
from turnstate.errors import ToolError
from turnstate.outcome.outcome import Outcome, explanation_of, run_of
from turnstate.outcome.wording import as_json_text, call_facts, call_text, message_text, reply_parts
from turnstate.protocols.history.messages import Message
from turnstate.run.call import Call
from turnstate.support.escaping import harmless

CALL_WIDTH = 100
_PACKAGE = str(Path(turnstate.__file__).parent)
_LONGEST_DOUBT = 300
_MARGIN = 11
_QUOTE = 200


def print_tracebacks(outcome: Outcome[Any]) -> None:
    for error in [*(call.exception for call in outcome.calls), outcome.exception]:
        if isinstance(error, Exception | SystemExit) and not isinstance(error, ToolError):
            _print_traceback(error)


def report_ending(outcome: Outcome[Any], *, as_json: bool, where: str) -> int:
    print_tracebacks(outcome)
    try:
        if as_json:
            print_out(json.dumps(outcome.to_dict()))
        elif outcome.reply is not None:
            print_reply(outcome)
    except OutputLost as error:
        raise OutputLost(
            f"{error} The run is {outcome.state}; see it with: "
            f"turnstate show {shlex.quote(outcome.run_id)}{where}"
        ) from None
    if not outcome.ok:
        print_err(f"{outcome.state}: {explanation_of(outcome, 'shell')} ({outcome.run_id})")
    elif not as_json:
        models = {turn.model for turn in outcome.turns}
        by_model = f" by {outcome.model}" if len(models) > 1 else ""
        print_err(f"completed{by_model} ({outcome.run_id})")
    for line in next_commands(outcome, where):
        print_err_lines(line)
    return exit_status.BY_STATE.get(outcome.state, exit_status.OTHER)


def print_reply(outcome: Outcome[Any]) -> None:
    """Print the output, and then turnstate's own words. After JSON those go to stderr."""
    output, (_, own_words) = output_text(outcome), reply_parts(outcome)
    if outcome.ok and not isinstance(outcome.output_json, str):
        print_out(output)
        if own_words:
            print_err_lines(own_words)
    else:
        print_out("\n\n".join(filter(None, [output, own_words])))


def output_text(outcome: Outcome[Any]) -> str:
    """Return the output or else the reply, without turnstate's own words."""
    output = outcome.output_json if outcome.ok else reply_parts(outcome)[0]
    return output if isinstance(output, str) else as_json_text(output)


def next_commands(outcome: Outcome[Any], where: str) -> list[str]:
    """List the commands that a person can run next. `where` holds the options that find the run."""
    resume = f"    turnstate resume {shlex.quote(outcome.run_id)}{where}"

    def commands(choices: list[Choice]) -> list[str]:
        # An edit would repeat all the arguments, which the line above it shows.
        return [f"{resume} {x.usage or x.option}" for x in choices if x.name != "edit"]

    lines = []
    for call in outcome.waiting:
        lines.append(f"  {describe_call(call, None)}")
        lines += fact_lines(call)
        lines += commands(choices_for_call(call))
    if outcome.state == "awaiting_confirmation" and run_of(outcome).start.is_chat:
        sender = sender_options(outcome.conversation_id, outcome.labels, outcome.given)
        lines += ["  Or answer in words:", f"    turnstate run yes {sender}{where}"]
    for doubt in () if outcome.waiting else outcome.doubts:
        lines.append(f"  {one_line(f'In doubt: {doubt.why}', _LONGEST_DOUBT)}")
        lines += commands(choices_for_doubt(doubt))
    return lines


def fact_lines(call: Call) -> list[str]:
    return [f"  {label}: {one_line(text)}" for label, text in call_facts(call, local_time)]


def local_time(at: float) -> str:
    return f"{datetime.fromtimestamp(at):%Y-%m-%d %H:%M:%S}"


def sender_options(conversation: str, labels: Mapping[str, str], given: object) -> str:
    """Return the options with which the same user speaks again. Only their yes counts."""
    words = ["--conversation", conversation]
    for name, value in labels.items():
        words += ["--label", f"{name}={value}"]
    if given:
        words += ["--given", json.dumps(given)]
    return shlex.join(words)


def _print_traceback(error: BaseException) -> None:
    trace = traceback.TracebackException.from_exception(error)
    trace.stack[:] = [frame for frame in trace.stack if not frame.filename.startswith(_PACKAGE)]
    print(harmless("".join(trace.format())), end="", file=sys.stderr)


def transcript_lines(messages: Iterable[Message]) -> Iterator[str]:
    """Yield each message with its lines indented, so that none can pass for another speaker's."""
    for message in messages:
        text = "\n".join(filter(None, [message_text(message), *map(str, message.media)]))
        if message.role == "tool":
            call = message.calls[0]
            text = one_line(f"{call.name}({as_json_text(call.arguments)})", _QUOTE)
            text += f" -> {one_line(message.text, _QUOTE)}"
        if text:
            speaker = (
                "(rejected)" if message.is_internal and message.role != "system" else message.role
            )
            indented = textwrap.indent(harmless(text), " " * _MARGIN)
            yield speaker.ljust(_MARGIN) + indented.removeprefix(" " * _MARGIN)


def describe_call(call: Call, limit: int | None = CALL_WIDTH) -> str:
    # In full, spaces and all, when a person is to decide on it.
    return one_line(call_text(call), limit) if limit else harmless(call_text(call))


def as_pairs(labels: Mapping[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in labels.items())
