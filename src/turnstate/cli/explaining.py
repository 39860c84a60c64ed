"""`turnstate explain`."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from turnstate.cli import exit_status
from turnstate.cli.loading import guards_in
from turnstate.cli.text import complain, deliver, one_line
from turnstate.errors import UsageError
from turnstate.protocols import ALIASES, PROTOCOLS
from turnstate.run.explain import Finding, explain_body
from turnstate.run.machines import load_machine, machine_for

_CHUNK_BYTES = 2**16
_TEXT_WIDTH = 200


def explain_files(
    name: str | None,
    machine_file: Path | None,
    guards_file: Path | None,
    files: Sequence[Path],
    *,
    as_json: bool,
) -> int:
    guards = guards_in(guards_file)
    name = name or (
        load_machine(machine_file, guards).spec.shipped_parent if machine_file else None
    )
    if name is None:
        raise UsageError(f"Name the --protocol: {', '.join(PROTOCOLS)}.")
    if (protocol := PROTOCOLS.get(ALIASES.get(name, name))) is None:
        raise UsageError(f"Unknown protocol {name!r}. Choose from: {', '.join(PROTOCOLS)}.")
    machine, status = machine_for(protocol.name, machine_file, guards), 0
    for path in files:
        try:
            with nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as file:
                finding = explain_body(
                    protocol, iter(partial(file.read, _CHUNK_BYTES), b""), machine
                )
        except OSError as error:
            complain(f"error: cannot read {path}: {error.strerror}.")
            status = exit_status.OTHER
        else:
            lines = [_json_line(path, finding)] if as_json else _prose(path, finding)
            deliver("\n".join(lines))
    return status


def _json_line(path: Path, finding: Finding) -> str:
    reply = finding.reply
    return json.dumps(
        {
            "file": str(path),
            "state": finding.state,
            "stop_reason": reply.stop_reason,
            "calls": [
                {"id": c.id, "name": c.name, "arguments": c.arguments} for c in finding.calls
            ],
            "text": reply.text,
            "error": reply.error and reply.error.message,
        }
    )


def _prose(path: Path, finding: Finding) -> Iterator[str]:
    reply = finding.reply
    rows = [
        ("known", finding.why),
        ("reason", "/".join(filter(None, [reply.stop_reason, reply.detail]))),
        ("cause", reply.error.message if reply.error else ""),
        ("text", one_line(reply.text, _TEXT_WIDTH)),
        *(
            (
                "due" if finding.calls else "not due",
                one_line(f"{call.name}({call.text})", _TEXT_WIDTH)
                + (f" (invalid: {call.problem})" if call.problem and finding.calls else ""),
            )
            for call in reply.calls
        ),
        ("next", finding.next),
    ]
    yield one_line(f"{path}: {finding.state}")
    yield from (f"  {label:<8}{one_line(value)}" for label, value in rows if value)
