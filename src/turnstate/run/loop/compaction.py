"""The guards and actions that change what the model is shown: compaction and mending."""

import json
from collections.abc import Iterator
from dataclasses import replace

from turnstate.journal import call_events as c
from turnstate.journal import records as r
from turnstate.journal.view_changes import OF_HISTORY, Compacted, Mended, Place
from turnstate.protocols.history.mends import MENDS
from turnstate.protocols.values import JSON
from turnstate.run import effects as fx
from turnstate.run.facts import Facts
from turnstate.run.loop.guards import guard, spends
from turnstate.run.state import Run
from turnstate.run.step import Step

# Each step about halves the view, so this is ample.
_MOST_IN_A_TURN = 24
_MOST_MENDS_IN_A_TURN = 16
_CHARACTERS_PER_TOKEN = 4


@spends("compactions")
def may_compact(facts: Facts) -> bool:
    return bool(facts.plan.compaction) and facts.run.compaction_steps < _MOST_IN_A_TURN


@guard
def outgrows_context(facts: Facts) -> bool:
    run, limits = facts.run, facts.plan.limits
    if limits.context_tokens is None or run.is_compact:
        return False
    return _context_tokens(run, limits.result_chars) > limits.context_tokens


@guard
def must_compact(facts: Facts) -> bool:
    return facts.run.has_overflowed


@guard
def summary_is_whole(facts: Facts) -> bool:
    return any(summary.text is not None for summary in facts.run.summaries[-1:])


@guard
def summary_is_shorter(facts: Facts) -> bool:
    return any(len(x.text or "") < x.asked.size for x in facts.run.summaries[-1:])


@spends("mends")
def may_mend(facts: Facts) -> bool:
    return facts.run.mending_steps < _MOST_MENDS_IN_A_TURN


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
    if run.attempts or run.mends or not run.start.parts:
        return False
    return any(each.state == "refused" for each in run.since_latest_turn())


@guard
def follows_overflow(facts: Facts) -> bool:
    """Whether an earlier run could not be made to fit either, and nothing was answered since."""
    earlier = (each for each in facts.run.since_latest_turn() if each is not facts.run)
    return any(x.reply.error and x.reply.error.is_context_overflow for x in earlier)


def _context_tokens(run: Run, result_chars: int) -> float:
    """The server's latest count, and a guess for what has changed since."""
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
                case r.Started() | r.Heard():
                    characters += share * sum(len(str(part)) for part in record.parts)
        characters += share * len(json.dumps(each.start.history))
    return characters / _CHARACTERS_PER_TOKEN


def compact(step: Step) -> None:
    step.effects.append(fx.Compact())


def mend(step: Step) -> None:
    step.effects.append(fx.Mend())


def ask_for_summary(step: Step) -> None:
    step.effects.append(fx.Summarise(step.run.summaries[-1].asked))


def keep_summary(step: Step) -> None:
    summary = step.run.summaries[-1]
    asked = summary.asked
    left = asked.view_size - asked.size + len(summary.text or "")
    step.record(Compacted(round(left / asked.view_size, 3), summarised=asked.span))
    keep_compaction(step)


def keep_compaction(step: Step) -> None:
    """Leave out reasoning that was signed for the old history, and let a lowered cap grow again."""
    if step.plan.protocol.signs_history and (signed := list(_with_reasoning(step))):
        step.record(Mended("drop_reasoning", step.run.origin, signed))
    tuning = step.run.tuning
    if (new := replace(tuning, cap=None, cap_ceiling=None)) != tuning:
        step.record(r.Tuned(new))


def _with_reasoning(step: Step) -> Iterator[Place]:
    """Yield the entries whose reasoning the model is still shown."""
    dropped: set[Place] = set()
    for run in step.run.lineage():
        for mend in run.mends_in_force:
            if (mend.mend, mend.reader) == ("drop_reasoning", step.run.origin):
                dropped.update(mend.entries or ())
        for record, items in _vendors_items(run):
            place = Place(run.start.nonce, record)
            if (
                place not in dropped
                and MENDS["drop_reasoning"].change(items, step.plan.protocol) != items
            ):
                yield place


def _vendors_items(run: Run) -> Iterator[tuple[int, list[JSON]]]:
    yield OF_HISTORY, run.start.history
    kept = (x.replies[-1].reply.history for x in run.attempts if x.is_kept)
    places = (place for place, x in enumerate(run.journal) if isinstance(x, r.TurnKept))
    yield from zip(places, kept, strict=False)
