"""The guards of `loop.yaml` and the protocols' machines. A guard only reads."""

import json
from itertools import pairwise, takewhile

from turnstate.journal import call_events as c
from turnstate.journal import records as r
from turnstate.journal.view_changes import Compacted
from turnstate.machine.spec import Guards
from turnstate.protocols import server_tools
from turnstate.protocols.reply import WireCall
from turnstate.run.call import Call
from turnstate.run.policy import missing_files
from turnstate.run.state import Run
from turnstate.run.update import Facts

# A server that asks for a longer wait is not coming back soon enough for an agent's caller.
MAX_RETRY_AFTER = 120
_MAX_RETRY_AFTER_WITH_FALLBACK = 5


GUARDS = Guards()
guard, spends = GUARDS.add, GUARDS.spending

# Each step about halves the view, so this is ample.
_MOST_IN_A_TURN = 24
_MOST_MENDS_IN_A_TURN = 16
_CHARACTERS_PER_TOKEN = 4


@spends("place in line")
def awaits_turn(facts: Facts) -> bool:
    return facts.run.awaits_turn


@guard
def prompt_was_blocked(facts: Facts) -> bool:
    return facts.run.start.is_blocked


@guard
def owner_is_leaving(facts: Facts) -> bool:
    return facts.is_leaving


@guard
def has_sent_messages(facts: Facts) -> bool:
    return any(message.sent_as is None for message in facts.messages)


@guard
def has_messages(facts: Facts) -> bool:
    """Whether a user's message can be taken now. It waits while a server's own call is open."""
    if not facts.messages:
        return False
    run, protocol = facts.run, facts.plan.protocol
    if not run.spent.turns:
        return bool(run.start.parts)
    kept = run.attempts[run.turn.first_attempt - 1]
    latest = kept.replies[-1].reply.history
    return kept.origin != run.origin or protocol.carried_over(latest, has_prompt=True) == latest


@spends("turns")
def turns_left(facts: Facts) -> bool:
    return facts.run.spent.turns < facts.plan.limits.turns


@guard
def tokens_left(facts: Facts) -> bool:
    limit = facts.plan.limits.total_tokens
    return limit is None or facts.run.spent.tokens < limit


@guard
def cost_left(facts: Facts) -> bool:
    limit = facts.plan.limits.cost
    return limit is None or facts.run.spent.cost < limit


@guard
def usage_is_known(facts: Facts) -> bool:
    """Whether the server reports what the limits count. If not, they would hold nothing back."""
    limits, run = facts.plan.limits, facts.run
    if limits.total_tokens is not None and run.spent.has_uncounted_turn:
        return False
    return limits.cost is None or not run.spent.has_unpriced_turn


@spends("shortening")
def was_shortened(facts: Facts) -> bool:
    return facts.run.attempt.request.is_shortened


@guard
def making_progress(facts: Facts) -> bool:
    return facts.run.spent.stale_rounds < facts.plan.limits.repeats


@spends("tool_calls")
def tool_calls_left(facts: Facts) -> bool:
    run = facts.run
    new = len(run.reply.calls) - sum(map(bool, early_reads_of(run)))
    return len(run.calls) + new <= facts.plan.limits.tool_calls


@spends("retries")
def retries_left(facts: Facts) -> bool:
    can_wait = (facts.fault.retry_after or 0) <= longest_wait(facts)
    return can_wait and facts.run.turn.retries < facts.plan.limits.retries


def longest_wait(facts: Facts) -> float:
    return _MAX_RETRY_AFTER_WITH_FALLBACK if may_fall_back(facts) else MAX_RETRY_AFTER


@spends("models")
def may_fall_back(facts: Facts) -> bool:
    """Whether another model can take over.

    It would not be shown what a server's own tools have done, and could do the same again.
    """
    if not facts.plan.has_fallback:
        return False
    return not any(
        run.has_approved_server_call or any(x.shows_server_write for x in run.attempts)
        for run in facts.run.at_this_task()
    )


@spends("repairs")
def repairs_left(facts: Facts) -> bool:
    return facts.run.spent.repairs < facts.plan.limits.repairs


@guard
def can_be_repaired(facts: Facts) -> bool:
    return facts.run.verdict is not None and facts.run.verdict.can_be_repaired


@guard
def is_chat(facts: Facts) -> bool:
    return facts.run.start.is_chat


@guard
def lacks_only_evidence(facts: Facts) -> bool:
    return facts.run.verdict is not None and facts.run.verdict.lacks_only_evidence


@guard
def safe_to_regenerate(facts: Facts) -> bool:
    """Whether no tool that the server runs may have had effects, whether declared or only seen."""
    is_declared = any(map(server_tools.may_have_effects, facts.plan.model.server_tool_types))
    return not (is_declared or facts.run.attempt.shows_server_write)


@guard
def has_client_calls(facts: Facts) -> bool:
    return bool(facts.run.reply.calls)


@guard
def has_unhandled_calls(facts: Facts) -> bool:
    """Whether a real tool that has no handler was called. An invented name can be corrected."""
    plan = facts.plan
    return any(
        call.type != "function" or call.name in plan.model.server_tool_names
        for call in facts.run.reply.calls
        if not plan.handler(call) and not plan.protocol.runs_on_server(call)
    )


@guard
def has_refusal(facts: Facts) -> bool:
    return facts.run.reply.refusal is not None


@guard
def has_unknown_items(facts: Facts) -> bool:
    return bool(facts.run.reply.unknown_items)


@guard
def has_cut_items(facts: Facts) -> bool:
    return facts.run.reply.has_cut_items


def _counts_are_comparable(facts: Facts) -> bool:
    """Whether token counts can be compared between turns.

    With server tools or compaction, honest counts pass the cap and fall between turns.
    """
    plan, turn = facts.plan, facts.run.attempts[max(0, facts.run.turn.first_attempt - 1) :]
    if plan.model.server_tool_types or plan.model.edits_context:
        return False
    return plan.model.route.is_imitation and not any(
        x.reply.server_items for a in turn for x in a.replies
    )


@guard
def used_whole_cap(facts: Facts) -> bool:
    cap, reply = facts.run.attempt.request.cap, facts.run.reply
    if not (cap and reply.usage and reply.usage.output_tokens >= cap):
        return False
    plan = facts.plan
    return plan.model.route.is_imitation and not (
        reply.server_items or plan.model.server_tool_types
    )


@guard
def server_cut_prompt(facts: Facts) -> bool:
    return facts.run.reply.prompt_fit == "cut"


@guard
def prompt_was_cut(facts: Facts) -> bool:
    run = facts.run
    return server_cut_prompt(facts) or (not run.reply.prompt_fit and _input_fell(facts))


@guard
def prompt_may_be_cut(facts: Facts) -> bool:
    return facts.run.reply.prompt_fit == "unknown"


def _input_fell(facts: Facts) -> bool:
    """Whether the server counted less input than in the turn before.

    Within a tool loop the history only grows. If the rest did not shrink, nor can the count.
    """
    run = facts.run
    if not run.turn.first_attempt or run.edits.latest_at >= run.turn.first_attempt:
        return False
    then, now = run.attempts[run.turn.first_attempt - 1], run.attempt.request
    before, usage = then.replies[-1].reply, run.reply.usage
    if not (before.calls and before.usage and usage and usage.input_tokens):
        return False
    if now.model != then.request.model or (now.fixed_size or 0) < (then.request.fixed_size or 0):
        return False
    # Some servers leave what they read from their cache out of the count.
    counted = usage.input_tokens + usage.cached_tokens
    return counted < before.usage.input_tokens and _counts_are_comparable(facts)


@spends("cap")
def may_raise_cap(facts: Facts) -> bool:
    return facts.tuner.raised_cap() is not None


@spends("objections")
def may_adjust_cap(facts: Facts) -> bool:
    return facts.tuner.adjusted_cap() is not None


@spends("objections")
def may_concede(facts: Facts) -> bool:
    """Whether the server objects to something that we added, and the request can do without."""
    return facts.tuner.concession() is not None


@spends("window")
def may_widen_window(facts: Facts) -> bool:
    return facts.tuner.wider_window() is not None


@guard
def filled_window(facts: Facts) -> bool:
    return facts.tuner.filled_window()


@guard
def error_is_transient(facts: Facts) -> bool:
    return facts.fault.is_transient


@guard
def never_started(facts: Facts) -> bool:
    return facts.fault.was_turned_away


@guard
def context_overflowed(facts: Facts) -> bool:
    return facts.fault.is_context_overflow


@guard
def blocked_by_policy(facts: Facts) -> bool:
    return facts.fault.is_policy_block


@guard
def objects_to_cap(facts: Facts) -> bool:
    return facts.fault.objects_to_cap


@guard
def call_was_malformed(facts: Facts) -> bool:
    return facts.fault.is_malformed_call


@guard
def turn_was_lost(facts: Facts) -> bool:
    turn = facts.run.attempts[facts.run.turn.first_attempt :]
    return any(x.reply.transport == "lost" for attempt in turn for x in attempt.replies[:1])


@guard
def runs_in_background(facts: Facts) -> bool:
    return facts.plan.model.runs_in_background


@spends("retrievals")
def may_retrieve(facts: Facts) -> bool:
    """Whether the response can be read again by its id.

    A background job is followed for as long as it answers, up to `Limits.seconds`.
    """
    attempt, limit = facts.run.attempt, facts.plan.limits.retries
    if not (attempt.fullest and attempt.fullest.reply.response_id):
        return False
    if not runs_in_background(facts):
        return facts.plan.model.stores_responses and len(attempt.replies) <= limit + 1
    latest = [x.reply for x in attempt.replies[-limit - 2 :]]
    return len(latest) < limit + 2 or any(
        now.transport == "unfinished" or (now.cursor or 0) > (before.cursor or 0)
        for before, now in pairwise(latest)
    )


@guard
def may_read_early(facts: Facts) -> bool:
    if facts.closed_call is None or facts.is_leaving:
        return False
    (wire, spec), plan = facts.closed_call, facts.plan
    if spec.problem or spec.read_as or spec.needs_approval or wire.type != "function":
        return False
    if plan.hooks.at("before_call") or plan.asks_with_context(wire.name):
        return False
    if wire.name in plan.informing_tools or missing_files(plan, facts.run):
        return False
    names = wire.name, *plan.aliases_of(wire.name)
    if plan.confirms(wire.name) or not all(
        policy.always_allows(*names, is_write=False) for policy in plan.policies
    ):
        return False
    has_room = len(facts.run.calls) < plan.limits.tool_calls
    return plan.early_reads and spec.effect == "read" and has_room


@guard
def has_ending_call(facts: Facts) -> bool:
    return facts.run.ending_call is not None


@guard
def resume_brought_news(facts: Facts) -> bool:
    return facts.has_news


@guard
def has_inner_runs(facts: Facts) -> bool:
    return any(call.state == "held" for call in facts.run.due)


@guard
def has_unknown_effect(facts: Facts) -> bool:
    return any(wait.state == "unknown" for wait in facts.run.waits)


@guard
def has_unknown_server_write(facts: Facts) -> bool:
    return facts.run.has_server_work and bool(facts.run.unknown_server_writes())


@guard
def waited_for_server(facts: Facts) -> bool:
    return facts.run.waits_for_server


@guard
def server_write_did_not_happen(facts: Facts) -> bool:
    """Whether a server's write was settled as not applied since the model was last asked.

    The model's answer may then claim a write that did not happen.
    """
    since = takewhile(lambda x: not isinstance(x, r.Requested), reversed(facts.run.journal))
    return any(isinstance(x, r.ServerWriteSettled) and not x.is_applied for x in since)


@guard
def awaits_approval(facts: Facts) -> bool:
    return any(wait.state == "awaiting_approval" for wait in facts.run.waits)


@guard
def awaits_confirmation(facts: Facts) -> bool:
    return any(wait.state == "awaiting_confirmation" for wait in facts.run.waits)


@guard
def awaits_result(facts: Facts) -> bool:
    return any(wait.state == "awaiting_result" for wait in facts.run.waits)


@guard
def was_cancelled(facts: Facts) -> bool:
    return facts.run.stopping == "cancel"


@guard
def ran_out_of_time(facts: Facts) -> bool:
    return facts.run.stopping == "deadline"


def early_reads_of(run: Run) -> list[Call | None]:
    """Return, for each call of the latest reply, the early read that is the same call, or None."""
    spare = [call for call in run.attempt.calls if not call.took("recover")]

    def take(wire: WireCall) -> Call | None:
        for index, call in enumerate(spare):
            if (call.name, call.wire.text) == (wire.name, wire.text):
                return spare.pop(index)
        return None

    return [take(wire) for wire in run.reply.calls]


@spends("compactions")
def may_compact(facts: Facts) -> bool:
    return bool(facts.plan.compaction) and facts.run.turn.compaction_steps < _MOST_IN_A_TURN


@guard
def outgrows_context(facts: Facts) -> bool:
    run, limits = facts.run, facts.plan.limits
    if limits.context_tokens is None or run.turn.is_compact:
        return False
    return _context_tokens(run, limits.result_chars) > limits.context_tokens


@guard
def must_compact(facts: Facts) -> bool:
    return facts.run.edits.has_overflowed


@guard
def summary_is_whole(facts: Facts) -> bool:
    return any(summary.text is not None for summary in facts.run.edits.summaries[-1:])


@guard
def summary_is_shorter(facts: Facts) -> bool:
    return any(len(x.text or "") < x.asked.size for x in facts.run.edits.summaries[-1:])


@spends("mends")
def may_mend(facts: Facts) -> bool:
    return facts.run.turn.mending_steps < _MOST_MENDS_IN_A_TURN


@guard
def objects_to_history(facts: Facts) -> bool:
    return bool(facts.fault.remedies)


@guard
def too_many_bytes(facts: Facts) -> bool:
    return facts.fault.has_too_many_bytes


@guard
def follows_refusal(facts: Facts) -> bool:
    """Whether a new message comes after a refused one, which is still in the history."""
    run = facts.run
    if run.attempts or run.edits.mends or not run.start.parts:
        return False
    return any(each.state == "refused" for each in run.since_latest_turn())


@guard
def follows_overflow(facts: Facts) -> bool:
    """Whether an earlier run of the conversation could not be made to fit either."""
    return any(each.ended_in_overflow for each in facts.run.lineage())


def _context_tokens(run: Run, result_chars: int) -> float:
    """Estimate the context from the server's latest count, and what has changed since."""
    characters, share = 0.0, 1.0
    for each in run.lineage():
        is_kept = False
        for record in reversed(each.journal):
            match record:
                case Compacted():
                    share *= record.share_left
                case r.TurnKept():
                    is_kept = True
                case r.Replied(reply=reply) if is_kept:
                    if reply.was_compacted:
                        return characters / _CHARACTERS_PER_TOKEN
                    # With its own tools, a server adds up the counts of several requests.
                    if reply.usage and not reply.server_items:
                        return characters / _CHARACTERS_PER_TOKEN + share * reply.usage.total_tokens
                    is_kept = False
                    characters += share * len(json.dumps(reply.history))
                case c.WithResult():
                    text = json.dumps(record.result, ensure_ascii=False)
                    characters += share * min(len(text), result_chars)
                case r.Started() | r.MessageReceived():
                    characters += share * sum(len(str(part)) for part in record.parts)
        characters += share * len(json.dumps(each.start.history))
    return characters / _CHARACTERS_PER_TOKEN


@guard
def model_is_unavailable(facts: Facts) -> bool:
    return (facts.fault.is_transient or facts.fault.is_out_of_credit) and not has_refusal(facts)


@guard
def has_handoff(facts: Facts) -> bool:
    return facts.run.handoff is not None


@guard
def handoffs_left(facts: Facts) -> bool:
    return facts.run.spent.handoffs < facts.plan.limits.handoffs
