"""What the run machines' `after` and `on_enter` name. An action records, and asks for effects."""

from collections.abc import Callable
from difflib import get_close_matches

from turnstate.protocols.reply import WireCall
from turnstate.run import events as e
from turnstate.run import records as r
from turnstate.run import tuning
from turnstate.run.call import Call
from turnstate.run.decision import Action, Decision
from turnstate.run.guards import early_reads_of, runs_in_background
from turnstate.run.plan import Plan
from turnstate.run.results import fingerprint, repair_request, result_for_model
from turnstate.run.state import Run


def _id_prefix(run: Run) -> str:
    return f"{run.start.nonce[:8]}_{len(run.attempts)}"


def request_response(step: Decision) -> None:
    requested, body = step.plan.request(step.run, step.at)
    step.record(requested)
    opens = step.plan.server_state == "conversation" and not requested.is_shortened
    step.effects.append(e.Generate(body, _id_prefix(step.run), opens and bool(requested.basis)))


def send_now(step: Decision) -> None:
    step.fire("send")


def retrieve_response(step: Decision) -> None:
    attempt, reply = step.run.attempt, step.run.reply
    if attempt.fullest and (response_id := attempt.fullest.reply.response_id):
        can_resume = runs_in_background(step.facts) and reply.cursor is not None
        tries = len(attempt.replies) - (reply.transport != "unfinished")
        resume_from = reply if can_resume else None
        step.effects.append(e.Retrieve(response_id, _id_prefix(step.run), tries, resume_from))


def lose_response(step: Decision) -> None:
    if reply := step.run.lost_reply():
        step.take_reply(reply)


def cancel_remote_job(step: Decision) -> None:
    fullest = step.run.attempt.fullest
    if runs_in_background(step.facts) and fullest and fullest.reply.response_id:
        step.effects.append(e.CancelRemoteJob(fullest.reply.response_id))


def wait(step: Decision) -> None:
    step.effects.append(e.Wait(step.run.retries, step.facts.fault.retry_after))


def _tune(change: Callable[[Plan, Run], r.Tuning | None]) -> Action:
    return lambda step: step.record(r.Tuned(change(step.plan, step.run) or step.run.tuning))


def keep_turn(step: Decision) -> None:
    step.record(r.TurnKept())


def check_answer(step: Decision) -> None:
    step.effects.append(e.CheckAnswer())


def ask_for_repair(step: Decision) -> None:
    problems = step.run.verdict.problems if step.run.verdict else []
    step.record(r.RepairAsked(step.plan.protocol.user_message(repair_request(problems))))


def vetted(plan: Plan, run: Run, wire: WireCall) -> r.CallOpened:
    call_id = f"{run.start.nonce[:8]}-{len(run.calls) + 1}"
    if wire.type == "mcp_approval_request":
        return r.CallOpened(call_id, wire, "write", needs_approval=True)
    if (tool := plan.handler(wire)) is None:
        known = get_close_matches(wire.name[:200], plan.tools, n=20, cutoff=0)
        hint = f"The tools are: {', '.join(known)}." if known else "There are no tools."
        return r.CallOpened(call_id, wire, None, f"There is no tool named {wire.name!r}. {hint}")
    if wire.problem:
        problem = f"Invalid arguments: {wire.problem}. They were: {wire.text[:2000]}"
        return r.CallOpened(call_id, wire, tool.effect, problem)
    # The provider wants a person to confirm these.
    is_flagged = wire.type == "computer_call" and "pending_safety_checks" in wire.arguments
    return tool.vet(r.CallOpened(call_id, wire, tool.effect, needs_approval=is_flagged))


def _open(step: Decision, opened: r.CallOpened) -> Call:
    step.record(opened)
    call = step.run.calls[opened.id]
    step.fire_call(call, step.plan.call_machine.spec.states[call.state].next)
    return call


def open_calls(step: Decision) -> None:
    run = step.run
    calls = [
        early or _open(step, vetted(step.plan, run, wire))
        for wire, early in zip(run.reply.calls, early_reads_of(run), strict=True)
    ]
    step.record(r.CallsDue([call.id for call in calls]))


def start_early_read(step: Decision) -> None:
    if step.facts.closed_call:
        step.fire_call(_open(step, step.facts.closed_call), "start")


def stop_calls(step: Decision) -> None:
    run = step.run
    for call in run.due:
        if step.plan.call_machine.accepts(call.state, "stop"):
            step.fire_call(call, "stop")
    if step.stop_trigger and not run.stopping and run.kind != "final":
        step.record(r.Stopping(step.stop_trigger))


def return_results(step: Decision) -> None:
    results = [result_for_model(call, step.plan.limits.result_chars) for call in step.run.due]
    step.record(r.ResultsReturned(step.plan.protocol.results(results), fingerprint(step.run.due)))


ACTIONS: dict[str, Action] = {
    **{
        action.__name__: action
        for action in (
            *(request_response, retrieve_response, cancel_remote_job, wait, keep_turn),
            *(check_answer, ask_for_repair, open_calls, start_early_read, stop_calls),
            *(return_results, lose_response, send_now),
        )
    },
    "raise_cap": _tune(tuning.raised_cap),
    "adjust_cap": _tune(tuning.adjusted_cap),
    "widen_window": _tune(tuning.wider_window),
}
DRAWS_ON = {
    "keep_turn": "turns",
    "wait": "retries",
    "retrieve_response": "retrievals",
    "ask_for_repair": "repairs",
    "raise_cap": "cap",
    "adjust_cap": "objections",
    "widen_window": "window",
    "request_response": "shortening",  # Only a turn's first request is shortened.
}
# Limits that hold for one turn or one request, and so start afresh with the next.
REFILLS = {
    "keep_turn": ("retries", "objections", "shortening"),
    "request_response": ("retrievals",),
}
