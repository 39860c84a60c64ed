"""What the run machines' `after` and `on_enter` name. An action records, and asks for effects."""

from collections.abc import Callable

from turnstate.journal import call_events as c
from turnstate.journal import records as r
from turnstate.journal.call_events import Terms
from turnstate.machine.spec import Action, Vocabulary
from turnstate.protocols.learnt import Tuning
from turnstate.protocols.reply import WireCall
from turnstate.protocols.requests import Tuner
from turnstate.protocols.server_tools import may_have_effects
from turnstate.run import effects as fx
from turnstate.run.call import Call, fingerprint
from turnstate.run.calls.vetting import terms_of
from turnstate.run.ledger.server_writes import news_for_model
from turnstate.run.loop.compaction import (
    ask_for_summary,
    compact,
    keep_compaction,
    keep_summary,
    mend,
)
from turnstate.run.loop.guards import GUARDS, early_reads_of, longest_wait, runs_in_background
from turnstate.run.loop.switching import switch
from turnstate.run.step import Step


def request_response(step: Step) -> None:
    run, builder = step.run, step.plan.requests
    switch(step)
    if news := news_for_model(run):
        step.record(news)
    if (tuning := step.plan.model.memory.added_to(run.tuning)) != run.tuning:
        step.record(r.Tuned(tuning))
    draft = builder.draft(
        tuning, run.container, is_first_turn=not run.turns, wants_format=run.wants_format
    )
    # A second attempt cannot know what the first one left on the server.
    may_shorten = run.turn_start == len(run.attempts) and run.is_ahead_of_anchor
    anchor = (
        run.anchor if may_shorten and run.anchor and run.anchor.basis == builder.basis else None
    )
    step.record(
        r.Requested(
            *(step.at, draft.cap, draft.cap_field, draft.has_format, builder.basis),
            *(anchor is not None, step.plan.model.name, draft.size),
            is_held_back=bool(step.plan.hooks.at("on_answer")),
            may_write=any(map(may_have_effects, step.plan.model.server_tool_types)),
        )
    )
    step.effects.append(fx.Generate(draft, run.id_prefix, anchor, longest_wait(step)))


def send_now(step: Step) -> None:
    step.fire("send")


def take_turn(step: Step) -> None:
    if step.admission:
        step.record(step.admission)
        switch(step)


def hear_messages(step: Step) -> None:
    for message in step.messages:
        step.record(message)
    step.messages = ()


def retrieve_response(step: Step) -> None:
    attempt, reply = step.run.attempt, step.run.reply
    if attempt.fullest and (response_id := attempt.fullest.reply.response_id):
        can_resume = runs_in_background(step) and reply.cursor is not None
        tries = len(attempt.replies) - (reply.transport != "unfinished")
        resume_from = reply if can_resume else None
        step.effects.append(fx.Retrieve(response_id, step.run.id_prefix, tries, resume_from))


def lose_response(step: Step) -> None:
    if reply := step.run.lost_reply():
        step.take_reply(reply)


def cancel_remote_job(step: Step) -> None:
    fullest = step.run.attempt.fullest
    if runs_in_background(step) and fullest and fullest.reply.response_id:
        step.effects.append(fx.CancelRemoteJob(fullest.reply.response_id))


def wait(step: Step) -> None:
    step.effects.append(fx.BackOff(step.run.retries, step.fault.message, step.fault.retry_after))


def _tune(change: Callable[[Tuner], Tuning | None]) -> Action:
    return lambda step: step.record(r.Tuned(change(step.tuner) or step.run.tuning))


def keep_turn(step: Step) -> None:
    step.record(r.TurnKept())
    step.enter_server_actions()


def check_answer(step: Step) -> None:
    step.restate_tasks()
    step.effects.append(fx.CheckAnswer())


def ask_for_repair(step: Step) -> None:
    step.record(r.RepairAsked())


def _open(step: Step, asked: int | WireCall, terms: Terms) -> Call:
    call_id = f"{step.run.start.nonce[:8]}-{len(step.run.calls) + 1}"
    step.record(r.CallOpened(call_id, asked, terms))
    call = step.run.calls[call_id]
    step.fire_call(call, step.plan.call_machine.spec.states[call.state].next)
    return call


def open_calls(step: Step) -> None:
    run, asked = step.run, step.run.reply.calls

    def vetted(wire: WireCall) -> Terms:
        terms = terms_of(step.plan, wire, may_have_twin=len(asked) > 1)
        if terms.hands_to and any(call.terms.hands_to for call in run.attempt.calls):
            return Terms(terms.effect, "A response can hand the conversation to one agent only.")
        return terms

    calls = [
        early or _open(step, place, vetted(asked[place]))
        for place, early in enumerate(early_reads_of(run))
    ]
    step.record(r.CallsDue([call.id for call in calls]))


def start_early_read(step: Step) -> None:
    if step.closed_call:
        step.fire_call(_open(step, *step.closed_call), "start")


def supersede_calls(step: Step) -> None:
    for call in list(step.run.unended.values()):
        if step.plan.call_machine.accepts(call.state, "supersede"):
            step.take_call_event(c.Superseded(call.id))


def stop_calls(step: Step) -> None:
    run = step.run
    for call in list(run.unended.values()):
        step.fire_call(call, "stop")
    if step.stop_trigger and not run.stopping and run.kind != "final":
        step.record(r.Stopping(step.stop_trigger))


def return_results(step: Step) -> None:
    step.record(r.ResultsReturned(fingerprint(step.run.due), step.plan.limits.result_chars))


ACTIONS: dict[str, Action] = {
    **{
        action.__name__: action
        for action in (
            *(request_response, retrieve_response, cancel_remote_job, wait, keep_turn),
            *(check_answer, ask_for_repair, open_calls, start_early_read, stop_calls),
            *(return_results, lose_response, send_now, supersede_calls, take_turn, hear_messages),
            *(compact, keep_compaction, ask_for_summary, keep_summary, mend, switch),
        )
    },
    "raise_cap": _tune(Tuner.raised_cap),
    "adjust_cap": _tune(Tuner.adjusted_cap),
    "concede": _tune(Tuner.concession),
    "widen_window": _tune(Tuner.wider_window),
}
DRAWS_ON = {
    "take_turn": "place in line",
    "keep_turn": "turns",
    "wait": "retries",
    "retrieve_response": "retrievals",
    "ask_for_repair": "repairs",
    "raise_cap": "cap",
    "adjust_cap": "objections",
    "concede": "objections",
    "widen_window": "window",
    "compact": "compactions",
    "mend": "mends",
    "switch": "models",
    "request_response": "shortening",  # Only a turn's first request is shortened.
}
# Limits that hold for one turn or one request, and so start afresh with the next.
REFILLS = {
    "keep_turn": ("retries", "objections", "shortening", "compactions", "mends"),
    "keep_compaction": ("cap",),
    "keep_summary": ("cap",),
    "switch": ("retries", "objections", "cap", "window"),
    "return_results": ("models",),  # An agent that is handed the conversation has its own.
    "request_response": ("retrievals",),
}
RUN_VOCABULARY = Vocabulary(GUARDS, ACTIONS, DRAWS_ON, REFILLS)
