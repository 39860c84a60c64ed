"""What a run's task files know at this moment, and so what they say of a call."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from turnstate.journal.beginnings import States
from turnstate.journal.receipts import Evidence, Receipt, as_given
from turnstate.journal.rulings import Ruled, TaskMoved
from turnstate.protocols.values import copied
from turnstate.run.call import Call
from turnstate.run.folding import has_evidence
from turnstate.run.plan import Outside, Plan
from turnstate.run.state import Run
from turnstate.task.policy import Policy, Standing
from turnstate.task.scope import Known

T = TypeVar("T")


def _folded(
    run: Run, whose: object, first: Callable[[], T], step: Callable[[T, Evidence], T], count: int
) -> T:
    """Over the run's first `count` receipts. It goes on from where it last got to."""
    run.learnt = learnt = WeakKeyDictionary() if run.learnt is None else run.learnt
    furthest = learnt.get(whose)
    done, value = furthest if furthest and furthest[0] <= count else (0, first())
    for evidence in run.evidence[done:count]:
        value = step(value, evidence)
    if count >= (furthest[0] if furthest else 0) and value is not whose:
        learnt[whose] = count, value
    return value


def _known(policy: Policy, run: Run, count: int) -> Known:
    def before() -> Known:
        # The oldest first, so that a long conversation needs no deep recursion.
        earlier = run.earlier.lineage() if run.earlier else ()
        for each in reversed(list(takewhile(lambda x: policy not in (x.learnt or ()), earlier))):
            _known(policy, each, len(each.evidence))
        return (
            _known(policy, run.earlier, len(run.earlier.evidence))
            if run.earlier
            else policy.at_first
        )

    def learn(known: Known, evidence: Evidence) -> Known:
        return policy.learn(known, evidence, run.start.given)

    return _folded(run, policy, before, learn, count) if policy.learns else policy.at_first


def _own(policy: Policy, run: Run, count: int) -> Standing:
    return Standing(policy, _known(policy, run, count), run.task_states, run.start.given)


def _outer(standing: Standing, run: Run, count: int) -> Standing:
    """An outer run waits for this one, and so has learnt nothing since."""
    return _folded(run, standing, lambda: standing, Standing.after, count)


def standings(plan: Plan, run: Run, count: int | None = None) -> list[Standing]:
    """Those of the outer runs, the outermost first, and then its own."""
    count = len(run.evidence) if count is None else count
    outer = [_outer(each, run, count) for each in plan.outside.standings]
    if plan.policy is None:
        return outer
    return [*outer, replace(_own(plan.policy, run, count), others=plan.team.others_tasks)]


def judge(plan: Plan, run: Run, call: Call, at: float) -> Ruled:
    ruled = Ruled(call.id, at)
    for place, standing in enumerate(standings(plan, run)):
        is_inner = place < len(plan.outside.standings)
        passed, broken = standing.judge(call.name, call.values, at, is_inner=is_inner)
        ruled = replace(ruled, passed=ruled.passed + passed, broken=ruled.broken + broken)
    return ruled


def moves_after(policy: Policy, run: Run, call: Call) -> Iterator[TaskMoved]:
    """For a call that has just ended. Each is to be recorded before the next is taken."""
    for count, evidence in enumerate(call.evidence, len(run.evidence) - len(call.evidence) + 1):
        if any(evidence.receipt.name in task.moving_tools for task in policy.tasks):
            yield from list(_own(policy, run, count).moves(evidence, call.id))
    first = call.repeats
    # A new task takes the first receipt for its own, and once.
    if first and not call.evidence and not has_evidence(run.at_this_task(), first):
        repeats = (x for each in run.at_this_task() for x in each.calls.values() if x is not call)
        if not any(other.repeats and other.repeats.id == first.id for other in repeats):
            again = Evidence(as_given(first, call.terms.defaults), call.path[-1].at)
            standing = _own(policy, run, len(run.evidence))
            yield from list(standing.moves(again, call.id, lambda task: not task.lasts))


def final_states(policy: Policy, run: Run) -> States:
    """With the moves that were missed while the files were not at hand."""
    if not run.not_followed:
        return run.task_states
    standing = _own(policy, run, len(run.evidence))
    for evidence in (evidence for call in run.not_followed for evidence in call.evidence):
        standing = standing.moved_by(evidence)
    return standing.states


class Knowledge:
    """For a tool or an inner run: what was known when it was started. It is worked out if asked."""

    def __init__(self, plan: Plan, run: Run) -> None:
        self._plan, self._run, self._count = plan, run, len(run.evidence)

    def facts(self) -> dict[str, Any]:
        known = (each.known.values for each in standings(self._plan, self._run, self._count))
        return dict(copied({fact.name: value for each in known for fact, value in each.items()}))

    def receipts(self) -> list[Receipt]:
        own, *earlier = self._run.lineage()
        evidence: Sequence[Evidence] = [x for run in reversed(earlier) for x in run.evidence]
        found = [each.receipt.copy() for each in [*evidence, *own.evidence[: self._count]]]
        return self._plan.outside.receipts() + found

    def for_inner_run(self) -> Outside:
        found = standings(self._plan, self._run, self._count)
        if self._plan.policy:
            receipts = (x.receipt for run in self._run.lineage() for x in run.evidence)
            counted = frozenset(receipt.id for receipt in receipts if receipt.key is not None)
            found[-1] = replace(found[-1], counted=counted)
        return Outside(found, self.receipts, self._plan.hooks.at("before_call", "after_call"))
