"""Look for the shortest steps that reach a goal, and replay them through the real rules."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import z3

from turnstate.checking.proving.conversation import Attempt, Business, Moment, Step
from turnstate.checking.proving.goals import Goal, Question
from turnstate.checking.proving.signatures import texts_to_try
from turnstate.checking.proving.terms import Term, all_of, as_z3, implies, negated
from turnstate.checking.proving.unknowns import Reading
from turnstate.checking.proving.values import EPOCH, MICROSECOND, World
from turnstate.checking.tools import InvalidArguments, KnownTool
from turnstate.checking.trial import FIRST_MOMENT, Played, Trial
from turnstate.checking.verdicts import About, Verdict
from turnstate.machine.spec import FileTest, Place, StepSpec
from turnstate.task.policy import Governor

_MOST_RELAXATIONS = 40


class OutOfTime(Exception):
    pass


class Found(NamedTuple):
    test: FileTest
    played: list[list[Played]]
    """For each step, what each policy made of it."""

    def expecting(self, *words: str) -> "Found":
        """Have the last step expect what it should have got, so that the test fails until then."""
        *steps, last = self.test.steps
        steps.append(replace(last, expect=words) if last.call else last)
        return self._replace(test=replace(self.test, steps=tuple(steps)))

    def refutation(self, about: About, says: str, place: Place, why: str) -> Verdict:
        moves = [move for step in self.played for move in step[0].moves]
        return Verdict(about, says, place, "refuted", why, replace(self.test, says=says), moves)


class Search:
    """One conversation of some tools, which grows a step at a time, and serves many questions."""

    def __init__(self, business: Business, tools: Sequence[KnownTool], number: str) -> None:
        self._business, self._tools = business, tools
        texts = texts_to_try(business.bounds)
        self.world = World(business.codes, is_search=True, number=number, texts=texts)
        self.key = self.world.whole()
        self.steps: list[Step] = []
        self._first = Moment.first(business, self.world)
        self._solver = z3.Solver()
        self._assumed = 0
        self.has_found_in_vain = False
        """Whether steps were found which the real rules did not bear out."""

    def moment(self, depth: int) -> Moment:
        while len(self.steps) < depth:
            before = self.moment(len(self.steps))
            self.steps.append(step := before.step(self._tools))
            for attempt, is_made in step.calls.items():
                self.world.assume(implies(is_made, self._is_in_reach(attempt.tool, before)))
        return self.steps[depth - 1].then if depth else self._first

    def _is_in_reach(self, tool: KnownTool | None, moment: Moment) -> Term:
        """Return whether the model may call the inner agents that have the tool."""
        business = self._business
        agents = [business.tools[agent.name] for agent in (tool.inside if tool else ())]
        rulings = (moment.attempt(x).ruling(y) for x in agents for y in business.governors[:1])
        return all_of(*(ruling.is_allowed for ruling in rulings))

    def conditions(self, question: Question, depth: int) -> Iterator[Term]:
        self.moment(depth)
        for step in self.steps[:depth]:
            yield step.is_calm if question.is_calm else True
            yield negated(step.is_new_task) if question.is_one_task else True
        for step, tool in zip(self.steps, question.opening, strict=False):
            yield next(when for attempt, when in step.calls.items() if attempt.tool is tool)
        if question.after_opening:
            yield question.after_opening(self.moment(len(question.opening)), self.key)

    def is_possible(self, conditions: Sequence[Term], deadline: float) -> bool:
        if any(condition is False for condition in conditions):
            return False
        self._solver.add(self.world.assumptions[self._assumed :])
        self._assumed = len(self.world.assumptions)
        if (seconds := deadline - time.monotonic()) <= 0:
            raise OutOfTime
        self._solver.set(timeout=int(seconds * 1000) + 1)
        answer = self._solver.check(*(x for x in conditions if x is not True))
        if answer == z3.unknown:
            raise OutOfTime
        return bool(answer == z3.sat)

    def reading(self) -> Reading:
        return Reading(self.world, self._solver.model())

    def at(
        self, question: Question, depth: int, deadline: float, *, is_shown: bool
    ) -> Found | None:
        """Return steps that reach a goal after that many earlier ones. Raises `OutOfTime`.

        Steps that nobody will see need not be tidy.
        """
        moment = self.moment(depth)
        for goal in question.goals:
            needed = [goal.condition(moment, self.key), *self.conditions(question, depth)]
            needed.append(self._is_in_reach(goal.tool, moment))
            if not self.is_possible(needed, deadline):
                continue
            if not is_shown and (found := self._replayed(goal, depth, needed, deadline)):
                return found
            first = [goal.preferred(moment, self.key)] if goal.preferred else []
            calm = [x for y in self.steps[:depth] for x in (y.is_calm, negated(y.is_new_task))]
            for wishes in (first, calm, self.world.preferences):
                needed = self._with_wishes(needed, wishes, deadline)
            if found := self._replayed(goal, depth, needed, deadline):
                if not is_shown:
                    return found
                for each in filter(None, [self._plainer(goal, depth, needed, deadline), found]):
                    if self._passes_inner_agents(each.test):
                        return each
            self.has_found_in_vain = True
        return None

    def _passes_inner_agents(self, test: FileTest) -> bool:
        """Return whether the inner agents' own files have nothing against the steps."""
        tools = self._business.tools
        for policy in {policy for tool in tools.values() for policy in tool.inner_policies}:
            # They know their own tools as an agent does that stands alone.
            own = {name: replace(tool, is_inner=False) for name, tool in tools.items()}
            trial = Trial(Governor(policy), own, dict(test.given))
            for step in test.steps:
                is_own = step.call is None or policy in tools[step.call].inner_policies
                played = trial.play(step if is_own else StepSpec(now=step.now))
                if played.is_forbidden or played.withheld_by:
                    return False
                if step is test.steps[-1] and (played.broken or played.quote):
                    return False
        return True

    def _plainer(self, goal: Goal, depth: int, needed: list[Term], deadline: float) -> Found | None:
        """Return steps like those just found, with one value after another made plain."""
        with suppress(OutOfTime, OverflowError):
            # The second round is for the values that only the first has brought into the steps.
            for _ in range(2):
                self._test(goal, depth, reading := self.reading())
                for wishes in reading.plainer():
                    granted = (x for x in wishes if self.is_possible([*needed, x], deadline))
                    needed = [*needed, next(granted, True)]
                if not self.is_possible(needed, deadline):
                    return None
            return self._replayed(goal, depth, needed, deadline)
        return None

    def _with_wishes(
        self, needed: list[Term], wishes: Sequence[Term], deadline: float
    ) -> list[Term]:
        """Add as many of the wishes as can be granted without much ado."""
        kept = {x.get_id(): x for x in map(as_z3, wishes)}
        for _ in range(_MOST_RELAXATIONS):
            if self.is_possible([*needed, *kept.values()], deadline):
                return [*needed, *kept.values()]
            conflict = [x.get_id() for x in self._solver.unsat_core() if x.get_id() in kept]
            if not conflict:
                break
            del kept[max(conflict)]
        self.is_possible(needed, deadline)
        return needed

    def _replayed(
        self, goal: Goal, depth: int, needed: list[Term], deadline: float
    ) -> Found | None:
        try:
            test = self._test(goal, depth, self.reading())
            # Reading makes the fields that no expression has asked for, and they have bounds too.
            while self._assumed < len(self.world.assumptions):
                if not self.is_possible(needed, deadline):
                    return None
                test = self._test(goal, depth, self.reading())
        except OverflowError:  # It has picked a time past the year 9999.
            return None
        business = self._business
        trials = [Trial(each, business.tools, dict(test.given)) for each in business.governors]
        try:
            played = [[trial.play(step) for trial in trials] for step in test.steps]
        except InvalidArguments:
            return None
        made = played[:-1] if goal.tool else played
        if any(each.is_forbidden for step in made for each in step):
            return None
        return Found(test, played) if goal.is_met(trials, played[-1] if played else []) else None

    def _test(self, goal: Goal, depth: int, reading: Reading) -> FileTest:
        steps: list[StepSpec] = []
        given = reading.data(self._first.given)
        for step in self.steps[:depth]:
            if reading.holds(step.is_new_task):
                steps.append(StepSpec(is_new_task=True))
            ends = next(word for word, when in step.endings.items() if reading.holds(when))
            for attempt in (x for x, when in step.calls.items() if reading.holds(when)):
                steps += self._steps_of(attempt, ends, reading)
        if goal.tool:
            steps += self._steps_of(self.moment(depth).attempt(goal.tool), "succeeded", reading)
        return FileTest("", tuple(_without_repeated_times(steps)), given)

    def _steps_of(self, attempt: Attempt, ends: Any, reading: Reading) -> Iterator[StepSpec]:
        tool = attempt.tool
        assert tool
        said = [
            str(reading.data(x))
            for x, is_said in attempt.user_words.asked
            if reading.holds(is_said)
        ]
        if said:
            yield StepSpec(user=" ".join(dict.fromkeys(said)))
        has_result = ends == "succeeded" and tool in self._business.inputs.with_results_read
        yield StepSpec(
            tool.name_in_tests,
            reading.data(attempt.arguments),
            reading.data(attempt.result) if has_result else None,
            "failed" if ends == "lost" and not tool.is_write else ends,
            now=EPOCH + reading.number(attempt.moment.start) * MICROSECOND,
        )


def _without_repeated_times(steps: Sequence[StepSpec]) -> Iterator[StepSpec]:
    now = FIRST_MOMENT
    for step in steps:
        yield replace(step, now=None) if step.now == now else step
        now = step.now or now
