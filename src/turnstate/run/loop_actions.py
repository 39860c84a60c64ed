"""The actions of `loop.yaml` and the protocols' machines. An action records, or asks for I/O."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from turnstate.journal import call_events as c
from turnstate.journal import records as r
from turnstate.journal.task_records import TextRuled
from turnstate.journal.view_changes import (
    OF_HISTORY,
    Compacted,
    HandedOff,
    Mended,
    ModelChanged,
    Place,
)
from turnstate.machine.spec import USER, Action, Vocabulary
from turnstate.protocols.history.mends import MENDS
from turnstate.protocols.history.translation import not_carried
from turnstate.protocols.learnt import Tuning
from turnstate.protocols.media import Media
from turnstate.protocols.reply import WireCall
from turnstate.protocols.requests import Tuner
from turnstate.protocols.server_tools import may_have_effects
from turnstate.protocols.values import JSON
from turnstate.run import effects as fx
from turnstate.run.call import Call, fingerprint
from turnstate.run.consent import one_line, question_about, without_markup
from turnstate.run.ledger import news_for_model
from turnstate.run.loop_guards import GUARDS, early_reads_of, longest_wait, runs_in_background
from turnstate.run.policy import broken_by_text
from turnstate.run.requirements import requirements_of
from turnstate.run.state import WITH_REPLY, Run
from turnstate.run.update import Actions, RunUpdate
from turnstate.run.vetting import spec_of

ACTIONS = Actions()
action = ACTIONS.add


@action
def request_response(update: RunUpdate) -> None:
    run, builder = update.run, update.plan.requests
    switch(update)
    if news := news_for_model(run):
        update.record(news)
    if (tuning := update.plan.model.memory.added_to(run.server.tuning)) != run.server.tuning:
        update.record(r.Tuned(tuning))
    draft = builder.draft(
        tuning,
        run.server.container,
        is_first_turn=not run.spent.turns,
        wants_format=run.turn.wants_format,
    )
    # A second attempt cannot know what the first one left on the server.
    may_shorten = run.turn.first_attempt == len(run.attempts) and run.server.is_ahead_of_anchor
    anchor = run.server.anchor
    if not (may_shorten and anchor and anchor.basis == builder.basis):
        anchor = None
    update.record(
        r.Requested(
            update.at,
            draft.cap,
            draft.cap_field,
            draft.has_format,
            basis=builder.basis,
            is_shortened=anchor is not None,
            model=update.plan.model.name,
            fixed_size=draft.size,
            is_held_back=bool(update.plan.hooks.at("on_answer")) or update.plan.has_text_rules,
            may_write=any(map(may_have_effects, update.plan.model.server_tool_types)),
        )
    )
    update.effects.append(fx.Generate(draft, run.id_prefix, anchor, longest_wait(update)))


@action
def send_now(update: RunUpdate) -> None:
    update.fire("send")


@action
def take_turn(update: RunUpdate) -> None:
    if update.admission:
        update.record(update.admission)
        switch(update)


@action
def hear_messages(update: RunUpdate) -> None:
    for message in update.messages:
        update.record(message)
    update.messages = ()


@action
def retrieve_response(update: RunUpdate) -> None:
    attempt, reply = update.run.attempt, update.run.reply
    if attempt.fullest and (response_id := attempt.fullest.reply.response_id):
        can_resume = runs_in_background(update) and reply.cursor is not None
        tries = len(attempt.replies) - (reply.transport != "unfinished")
        resume_from = reply if can_resume else None
        update.effects.append(fx.Retrieve(response_id, update.run.id_prefix, tries, resume_from))


@action
def lose_response(update: RunUpdate) -> None:
    if reply := update.run.lost_reply():
        update.take_reply(reply)


@action
def cancel_remote_job(update: RunUpdate) -> None:
    fullest = update.run.attempt.fullest
    if runs_in_background(update) and fullest and fullest.reply.response_id:
        update.effects.append(fx.CancelRemoteJob(fullest.reply.response_id))


@action
def wait(update: RunUpdate) -> None:
    update.effects.append(
        fx.BackOff(update.run.turn.retries, update.fault.message, update.fault.retry_after)
    )


def _tune(change: Callable[[Tuner], Tuning | None]) -> Action:
    def tune(update: RunUpdate) -> None:
        update.record(r.Tuned(change(update.tuner) or update.run.server.tuning))

    return tune


@action
def keep_turn(update: RunUpdate) -> None:
    plan, run = update.plan, update.run
    # Only an answer is put to `on_answer`, so with that hook no other text is ever shown.
    is_no_answer = run.attempt.checked is None and not plan.hooks.at("on_answer")
    if plan.has_text_rules and is_no_answer and run.reply.text:
        update.record(TextRuled(broken_by_text(plan, run, run.reply.text, update.at)))
    update.record(r.TurnKept())
    update.enter_server_actions()


@action
def tell_user(update: RunUpdate) -> None:
    """Add to the reply what the task files have to tell, and the question if there is one."""
    run, question = update.run, None
    parts = [without_markup(one_line(notice)) for notice in _untold_notices(run)]
    if run.state == "awaiting_confirmation":
        quotes = [str(wait.quote) for wait in run.blocking_waits]
        parts.append(question_about(quotes, update.plan.consent))
        question = f"{run.id_prefix}-{len(run.attempt.told) + 1}"
    # An inner run has no user. Its quotes and notices go to the run around it.
    if parts and (question or run.start.parent is None):
        update.record(r.ToldUser(update.at, "\n\n".join(parts), question))


def _untold_notices(run: Run) -> list[str]:
    """Return them in order, also those of earlier runs that broke off before they had a reply."""
    untold: list[str] = []
    for each in run.back_to(
        lambda x: any(a.told for a in x.attempts) or (x is not run and x.state in WITH_REPLY)
    ):
        untold[:0] = each.task.notices[each.task.notices_told :]
    return list(dict.fromkeys(untold))


@action
def check_answer(update: RunUpdate) -> None:
    update.restate_tasks()
    update.effects.append(fx.CheckAnswer())


@action
def ask_for_repair(update: RunUpdate) -> None:
    update.record(r.RepairAsked())


def _open(update: RunUpdate, asked: int | WireCall, spec: c.CallSpec) -> Call:
    call_id = f"{update.run.start.nonce[:8]}-{len(update.run.calls) + 1}"
    update.record(r.CallOpened(call_id, asked, spec))
    call = update.run.calls[call_id]
    update.fire_call(call, update.plan.call_machine.spec.states[call.state].next)
    return call


@action
def open_calls(update: RunUpdate) -> None:
    run, asked = update.run, update.run.reply.calls

    def vetted(wire: WireCall) -> c.CallSpec:
        spec = spec_of(update.plan, wire, may_have_twin=len(asked) > 1)
        if spec.hands_to and any(call.spec.hands_to for call in run.attempt.calls):
            return c.CallSpec(
                spec.effect, "A response can hand the conversation to one agent only."
            )
        return spec

    calls = [
        early or _open(update, place, vetted(asked[place]))
        for place, early in enumerate(early_reads_of(run))
    ]
    update.record(r.CallsDue([call.id for call in calls]))


@action
def start_early_read(update: RunUpdate) -> None:
    if update.closed_call:
        update.fire_call(_open(update, *update.closed_call), "start")


@action
def supersede_calls(update: RunUpdate) -> None:
    for call in list(update.run.unended.values()):
        if update.plan.call_machine.accepts(call.state, "supersede"):
            role = USER if call.state == "awaiting_confirmation" else None
            decider = c.Decider(update.superseded_by, role)
            update.take_call_event(c.Superseded(call.id, decider=decider))


@action
def stop_calls(update: RunUpdate) -> None:
    run = update.run
    for call in list(run.unended.values()):
        update.fire_call(call, "stop")
    if update.stop_trigger and not run.stopping and run.kind != "final":
        update.record(r.Stopping(update.stop_trigger))


@action
def return_results(update: RunUpdate) -> None:
    update.record(r.ResultsReturned(fingerprint(update.run.due), update.plan.limits.result_chars))


@action
def compact(update: RunUpdate) -> None:
    update.effects.append(fx.Compact())


@action
def mend(update: RunUpdate) -> None:
    update.effects.append(fx.Mend())


@action
def ask_for_summary(update: RunUpdate) -> None:
    update.effects.append(fx.Summarise(update.run.edits.summaries[-1].asked))


@action
def keep_summary(update: RunUpdate) -> None:
    summary = update.run.edits.summaries[-1]
    asked = summary.asked
    left = asked.view_size - asked.size + len(summary.text or "")
    update.record(Compacted(round(left / asked.view_size, 3), summarised=asked.span))
    keep_compaction(update)


@action
def keep_compaction(update: RunUpdate) -> None:
    """Leave out reasoning that was signed for the old history, and let a lowered cap grow again."""
    if update.plan.protocol.signs_history and (signed := list(_with_reasoning(update))):
        update.record(Mended("drop_reasoning", update.run.origin, signed))
    tuning = update.run.server.tuning
    if (new := replace(tuning, cap=None, cap_ceiling=None)) != tuning:
        update.record(r.Tuned(new))


def _with_reasoning(update: RunUpdate) -> Iterator[Place]:
    """Yield the entries whose reasoning the model is still shown."""
    dropped: set[Place] = set()
    for run in update.run.since_summary():
        for mend in run.mends_in_force:
            if (mend.mend, mend.reader) == ("drop_reasoning", update.run.origin):
                dropped.update(mend.entries or ())
        for record, items in _vendors_items(run):
            place = Place(run.start.nonce, record)
            if (
                place not in dropped
                and MENDS["drop_reasoning"].change(items, update.plan.protocol) != items
            ):
                yield place


def _vendors_items(run: Run) -> Iterator[tuple[int, list[JSON]]]:
    yield OF_HISTORY, run.start.history
    kept = (x.replies[-1].reply.history for x in run.attempts if x.is_kept)
    places = (place for place, x in enumerate(run.journal) if isinstance(x, r.TurnKept))
    yield from zip(places, kept, strict=False)


@action
def switch(update: RunUpdate) -> None:
    """Record a change of agent or model, if the plan's is not the one that last spoke."""
    run, plan = update.run, update.plan
    is_handed_on = run.handoff is not None or plan.active_agent != run.active_agent
    if is_handed_on:
        update.record(HandedOff(plan.active_agent))
    if run.requirements and (plan.active_agent or run.requirements.holders):
        requirements = requirements_of(plan, run.requirements, has_deps=False)
        if requirements != run.requirements:
            update.record(r.RequirementsChanged(requirements))
    if plan.origin != run.origin:
        update.record(ModelChanged(plan.origin, sorted({*_left_out(update)})))
    if is_handed_on:
        keep_compaction(update)


def _left_out(update: RunUpdate) -> Iterator[str]:
    reader = update.plan.origin
    for run in update.run.since_summary():
        if not reader.is_like(run.first_origin):
            yield from not_carried(run.start.history)
        for attempt in (attempt for attempt in run.attempts if attempt.is_kept):
            if not reader.takes_as_it_is(reply := attempt.replies[-1].reply, attempt.origin):
                yield from not_carried(reply.history)
        for record in () if update.plan.protocol.reads_pdfs else run.journal:
            parts = record.parts if isinstance(record, r.Started | r.MessageReceived) else ()
            media = record.media if isinstance(record, c.WithResult) else parts
            yield from ("pdf" for part in media if isinstance(part, Media) and not part.is_image)


ACTIONS["raise_cap"] = _tune(Tuner.raised_cap)
ACTIONS["adjust_cap"] = _tune(Tuner.adjusted_cap)
ACTIONS["concede"] = _tune(Tuner.concession)
ACTIONS["widen_window"] = _tune(Tuner.wider_window)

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
