"""Look for a call that a new policy lets through, and that an old one stopped."""

from collections.abc import Iterator, Sequence
from functools import partial

from turnstate.checking.file_tests import about_rule
from turnstate.checking.proving.conversation import Business, Moment, Ruling
from turnstate.checking.proving.goals import Goal, Question
from turnstate.checking.proving.prover import Prover
from turnstate.checking.proving.search import Found
from turnstate.checking.proving.signatures import signature_of
from turnstate.checking.proving.terms import Term, all_of, any_of, negated
from turnstate.checking.tools import KnownTool, Tools
from turnstate.checking.trial import Played
from turnstate.checking.verdicts import NOTHING_LOOSER, Verdict
from turnstate.journal.task_records import BrokenRule
from turnstate.machine.spec import USER, Place, RuleSpec
from turnstate.support.progress import report_progress
from turnstate.task.policy import Governor, Policy


def against(new: Governor, old: Governor, tools: Tools, seconds: float) -> Verdict:
    def is_looser(tool: KnownTool, moment: Moment, _: Term) -> Term:
        now, then = map(moment.attempt(tool).ruling, (new, old))
        asked = [(then.is_approved, now.is_approved), (then.is_confirmed, now.is_confirmed)]
        asked += ((when, now.roles.get(role, False)) for role, when in then.roles.items())
        asked += _deadlines(now, then)
        not_asked = (all_of(before, negated(after)) for before, after in asked)
        shown_now, shown_then = (moment.attempt(tool).has_result(x, True) for x in (new, old))
        is_shown = all_of(shown_now, negated(shown_then))
        return all_of(now.is_allowed, any_of(negated(then.is_allowed), *not_asked, is_shown))

    def old_has_values(tool: KnownTool, moment: Moment, _: Term) -> Term:
        attempt = moment.attempt(tool)
        values = attempt.evaluated(old, "call") | attempt.evaluated(old, "result")
        return all_of(*(value.is_truth for value in values.values()))

    def is_met(_: object, last: Sequence[Played]) -> bool:
        return not last[0].is_forbidden and bool(_lost_stops(*last) or _lost_deadlines(*last))

    goals = [
        Goal(partial(is_looser, x), is_met, x, partial(old_has_values, x)) for x in tools.values()
    ]
    report_progress("Comparing with the older files")
    prover = Prover(Business([new, old], tools), seconds)
    settled = prover.settle(question := Question(goals))
    place = new.policy.tasks[0].spec.place
    if settled.found:
        return _refutation(settled.found, place)
    lost = set(_beside_calls(old.policy)) - set(_beside_calls(new.policy))
    changed = ", ".join(sorted({what for what, _ in lost}))
    doubts = [changed and f"Changed, and not compared: {changed}.", settled.why_unknown]
    if why := " ".join(filter(None, doubts)):
        return Verdict("against", NOTHING_LOOSER, place, "unknown", why)
    return Verdict("against", NOTHING_LOOSER, place, "proved", prover.premise(question, settled))


def _refutation(found: Found, place: Place) -> Verdict:
    now, then = found.played[-1]
    if stops := _lost_stops(now, then):
        lost, objections = repr(stops[0]), then.broken + then.withheld_by
        found = found.expecting(stops[0])
    else:
        objections = _lost_deadlines(now, then)[:1]
        lost = f"a deadline as short as {objections[0].within:g} s"
    why = f"For step {len(found.played)}, only the old policy has {lost}."
    return found.refutation(
        "against", NOTHING_LOOSER, place, " ".join([why, *map(about_rule, objections)])
    )


def _lost_stops(now: Played, then: Played) -> list[str]:
    """Return the verdicts and roles that held a call up under the old policy alone."""
    if then.is_forbidden or (then.withheld_by and not now.withheld_by):
        return then.verdicts[:1]
    stops = ["approval", "confirmation", *then.roles]
    return [word for word in stops if word in then.verdicts and word not in now.verdicts]


def _lost_deadlines(now: Played, then: Played) -> list[BrokenRule]:
    timed = (old for old in then.broken if old.within)
    return [old for old in timed if not any(_is_as_urgent(new, old) for new in now.broken)]


def _deadlines(now: Ruling, then: Ruling) -> Iterator[tuple[Term, Term]]:
    """Yield for each old deadline whether it is set, and whether a new one is that is as short."""
    for old, value in then.rules.items():
        if old.spec.within:
            kept = (y.is_false for x, y in now.rules.items() if _is_as_urgent(x.spec, old.spec))
            yield value.is_false, any_of(*kept)


def _is_as_urgent(new: RuleSpec | BrokenRule, old: RuleSpec | BrokenRule) -> bool:
    is_same_person = new.role == old.role or (old.role is None and new.role != USER)
    return bool(is_same_person and new.within and old.within and new.within <= old.within)


def _beside_calls(policy: Policy) -> Iterator[tuple[str, object]]:
    """Yield what a policy stops by other means than its verdict on a call, with how it is put."""
    for _, rule in policy.rules:
        spec = rule.spec
        if spec.about == "text":
            yield f"the rule {spec.name} on text", signature_of(rule.require, policy)
        elif spec.about == "quote" and "text" in policy.subjects:
            what = f"the quote for {', '.join(spec.tools)}, which rules on text judge"
            yield what, signature_of(rule.require, policy)
    for task in policy.tasks:
        for state in task.spec.states.values():
            if state.ends_run:
                yield f"the state {state.name}, which ends a run", signature_of(task, policy)
            if state.is_models_turn:
                yield f"the state {state.name}, which is the model's turn", task.name
            if not state.is_accepting:
                yield f"the state {state.name}, in which the task is not done", task.name
