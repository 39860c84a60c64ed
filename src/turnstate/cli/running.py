"""Drive a run for the command line, and report how it ended."""

import asyncio
import json
import sys
import traceback
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import turnstate
from turnstate.agent import Agent
from turnstate.cli import exit_status
from turnstate.cli.progress import progress_display
from turnstate.cli.text import complain, deliver, harmless
from turnstate.errors import ToolError
from turnstate.run.outcome import Outcome

_PACKAGE = str(Path(turnstate.__file__).parent)


def run_agent(agent: Agent[Any], prompt: str, *, as_json: bool) -> int:
    # Stdout is for the answer alone, whatever a tool prints.
    with redirect_stdout(sys.stderr):
        outcome = asyncio.run(_watch(agent, prompt))
    return report(outcome, as_json=as_json)


async def _watch(agent: Agent[Any], prompt: str) -> Outcome[Any]:
    run_id = "command-line"
    try:
        with progress_display() as show:
            async for event in agent.stream(prompt, run_id=run_id):
                if isinstance(event, Outcome):
                    return event
                show(event)
    except asyncio.CancelledError:
        pass  # Ctrl-C. The run has wound down, and its outcome says what is known.
    return await agent.resume(run_id)


def report(outcome: Outcome[Any], *, as_json: bool) -> int:
    for error in [*(call.exception for call in outcome.calls), outcome.exception]:
        if isinstance(error, Exception | SystemExit) and not isinstance(error, ToolError):
            _print_traceback(error)
    if as_json:
        deliver(json.dumps(outcome.to_dict()))
    elif outcome.ok:
        output = outcome.to_dict()["output"]
        deliver(output if isinstance(output, str) else json.dumps(output, ensure_ascii=False))
    if not outcome.ok:
        complain(f"{outcome.state}: {outcome.explanation}")
    return exit_status.BY_STATE.get(outcome.state, exit_status.OTHER)


def _print_traceback(error: BaseException) -> None:
    trace = traceback.TracebackException.from_exception(error)
    trace.stack[:] = [frame for frame in trace.stack if not frame.filename.startswith(_PACKAGE)]
    print(harmless("".join(trace.format())), end="", file=sys.stderr)
