"""What a captured response establishes, read and decided exactly as in a live run."""

from collections.abc import Iterable
from dataclasses import dataclass

from turnstate.errors import UsageError
from turnstate.journal.records import Replied, Requested, Started
from turnstate.machine.firing import GuardFailure, Machine
from turnstate.protocols.base import Protocol
from turnstate.protocols.model_spec import ModelSpec
from turnstate.protocols.receiver import Receiver
from turnstate.protocols.reply import Reply, WireCall
from turnstate.run.folding import fold
from turnstate.run.machines import load_machine
from turnstate.run.plan import Plan
from turnstate.run.update import Facts, show_own_guards

_WHAT_MAY_FOLLOW = {
    "answered": "The answer goes to the agent's checks; only they can make the run completed.",
    "pending_tool": "Each call is validated and run, and its result goes back.",
    "paused_server_turn": "The turn is sent back unchanged. Nothing runs locally.",
    "in_progress": "The response is polled by its id.",
    "refused": "The run ends. Nothing is parsed, run or retried.",
    "incomplete": "No call runs and the text is no answer. It may be regenerated with more room.",
    "failed": "No call runs. A passing error is retried; any other ends the run.",
    "unknown_disconnect": "No call runs and the text is no answer. The original is read by id "
    "where the protocol allows; otherwise it may be regenerated.",
}
_WHAT_IS_ESTABLISHED = {
    "answered": "The response ended normally and asks for nothing.",
    "pending_tool": "The response ended normally, and calls are due.",
    "paused_server_turn": "The server's own tool loop paused.",
    "in_progress": "The server is still working on the response.",
}


@dataclass(frozen=True)
class Reading:
    state: str
    why: str
    next: str
    calls: list[WireCall]
    """Only those that are due."""
    reply: Reply


def explain_body(
    protocol: Protocol, chunks: Iterable[bytes], machine: Machine | None = None
) -> Reading:
    plan = Plan(
        ModelSpec(protocol, ""), machine or load_machine(protocol.name), load_machine("call")
    )
    receiver = Receiver(
        protocol.reader("unnamed"),
        event_bytes=plan.limits.event_bytes,
        response_bytes=plan.limits.response_bytes,
    )
    for chunk in chunks:
        receiver.feed(chunk)
        if receiver.has_given_up:
            break
    receiver.close()
    reply = receiver.reply("the body ends before the terminal signal")
    run = fold(
        [
            Started(0, "", "", protocol.name, "", protocol.name),
            Requested(0, None, None, has_format=False),
            Replied(0, reply, "unknown_disconnect"),
        ]
    )
    run.state = "generating"
    show_own_guards(plan.machine, reply.trigger, Facts(plan, run))
    try:
        row = plan.machine.peek("generating", reply.trigger, Facts(plan, run))
    except GuardFailure as failure:
        raise UsageError(str(failure)) from failure
    state = "in_progress" if reply.transport == "unfinished" else str(row.dest)
    return Reading(
        state,
        _WHAT_IS_ESTABLISHED.get(state, row.why),
        _WHAT_MAY_FOLLOW.get(state, "The run ends. No call runs and the text is no answer."),
        reply.calls if state == "pending_tool" else [],
        reply,
    )
