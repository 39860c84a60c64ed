"""`turnstate explain`."""

import json
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from turnstate.cli import exit_status
from turnstate.cli import options as o
from turnstate.cli.inputs import guards_in
from turnstate.cli.streams import one_line, print_err, print_out
from turnstate.errors import UsageError
from turnstate.outcome.captured import Reading, explain_body
from turnstate.outcome.outcome import Outcome
from turnstate.protocols import ALIASES, PROTOCOLS
from turnstate.run.machines import load_machine, machine_for

_CHUNK_BYTES = 2**16
_TEXT_WIDTH = 200


def explain(
    files: Annotated[
        list[Path], Argument(help="Response bodies: SSE, NDJSON or JSON. - is stdin.")
    ],
    protocol: Annotated[str | None, Option(help="responses, messages, chat or ollama.")] = None,
    machine: o.Machine = None,
    guards: o.Guards = None,
    as_json: o.AsJson = False,
) -> int:
    own_guards = guards_in(guards)
    name = protocol or (load_machine(machine, own_guards).spec.shipped_parent if machine else None)
    if name is None:
        raise UsageError(f"Name the --protocol: {', '.join(PROTOCOLS)}.")
    if (spoken := PROTOCOLS.get(ALIASES.get(name, name))) is None:
        raise UsageError(f"Unknown protocol {name!r}. Choose from: {', '.join(PROTOCOLS)}.")
    rows, status = machine_for(spoken.name, machine, own_guards, Outcome), 0
    for path in files:
        try:
            with nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as file:
                reading = explain_body(spoken, iter(partial(file.read, _CHUNK_BYTES), b""), rows)
        except OSError as error:
            print_err(f"error: cannot read {path}: {error.strerror}.")
            status = exit_status.OTHER
        else:
            lines = [_json_line(path, reading)] if as_json else _prose(path, reading)
            print_out("\n".join(lines))
    return status


def _json_line(path: Path, reading: Reading) -> str:
    reply = reading.reply
    return json.dumps(
        {
            "file": str(path),
            "state": reading.state,
            "stop_reason": reply.stop_reason,
            "calls": [
                {"id": c.id, "name": c.name, "arguments": c.arguments} for c in reading.calls
            ],
            "text": reply.text,
            "error": reply.error and reply.error.message,
        }
    )


def _prose(path: Path, reading: Reading) -> Iterator[str]:
    reply = reading.reply
    rows = [
        ("known", reading.why),
        ("reason", "/".join(filter(None, [reply.stop_reason, reply.detail]))),
        ("cause", reply.error.message if reply.error else ""),
        ("text", one_line(reply.text, _TEXT_WIDTH)),
        *(
            (
                "due" if reading.calls else "not due",
                one_line(f"{call.name}({call.text})", _TEXT_WIDTH)
                + (f" (invalid: {call.problem})" if call.problem and reading.calls else ""),
            )
            for call in reply.calls
        ),
        ("next", reading.next),
    ]
    yield one_line(f"{path}: {reading.state}")
    yield from (f"  {label:<8}{one_line(value)}" for label, value in rows if value)
