"""The guards and actions of compaction."""

import json
from dataclasses import replace

from turnstate.journal import call_events as c
from turnstate.journal import records as r
from turnstate.journal.view_changes import Compacted
from turnstate.protocols.history.mending import reasoning_digest
from turnstate.run import effects as fx
from turnstate.run.facts import Facts
from turnstate.run.loop.guards import guard, spends
from turnstate.run.state import Run
from turnstate.run.step import Step

# Each step about halves the view, so this is ample.
_MOST_IN_A_TURN = 24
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


def ask_for_summary(step: Step) -> None:
    step.effects.append(fx.Summarise(step.run.summaries[-1].asked))


def keep_summary(step: Step) -> None:
    summary = step.run.summaries[-1]
    asked = summary.asked
    left = asked.view_size - asked.size + len(summary.text or "")
    step.record(Compacted(round(left / asked.view_size, 3), summarised=asked.span))
    keep_compaction(step)


def keep_compaction(step: Step) -> None:
    """Signed reasoning holds only for the history that it was written after.

    And a cap that was lowered to make room may grow again.
    """
    tuning = step.run.tuning
    latest = next(filter(None, map(reasoning_digest, step.tuner.history)), None)
    if (new := replace(tuning, stale_reasoning=latest, cap=None, cap_ceiling=None)) != tuning:
        step.record(r.Tuned(new))
